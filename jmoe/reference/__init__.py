"""A plain, slow statement of what jmoe computes, which shares no arithmetic with the fast path.

It works in float32, one expert at a time, and leaves gradients to autodiff. It rounds where jmoe
does: the input, unquantized weights, the products of gate and up and the hidden activation to the
dtype of the computation, and the operands of each product to the recipe's formats.
"""

from jmoe.reference.experts import fused_moe, grouped_matmul
from jmoe.reference.layer import moe
from jmoe.reference.rounding import fake_quantize

__all__ = ["fake_quantize", "fused_moe", "grouped_matmul", "moe"]
