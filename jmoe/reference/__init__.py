"""A plain, slow second implementation of what jmoe computes, to test the fast path against.

It shares no arithmetic with the fast path. It works in float32, one expert at a time, and leaves
gradients to autodiff, except that a recipe states its own backward GEMMs. It rounds at the same
points as jmoe. The input, unquantized weights, the outputs of the gate and up GEMMs and the hidden
activation are rounded to the dtype of the computation, and the operands of each GEMM to the
recipe's formats.

- `layer.py`: `moe`, the whole layer: the router, capacity, and the zero and shared experts.
- `surroundings.py`: the norms, the router's logits and the learned parts of its weights.
- `experts.py`: `fused_moe`, `grouped_matmul` and the activations.
- `linear.py`: one expert's GEMM under a recipe, forward and backward.
- `rounding.py`: `fake_quantize`, the formats in NumPy.
- `stats.py`: the balance losses, also of packed sequences.
- `tolerances.py`: how far the fast path may be from the reference.
"""

from jmoe.reference.experts import fused_moe, grouped_matmul
from jmoe.reference.layer import moe
from jmoe.reference.rounding import fake_quantize

__all__ = ["fake_quantize", "fused_moe", "grouped_matmul", "moe"]
