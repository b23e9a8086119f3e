"""Which formats the GPU kernels multiply, and in which type.

The tensor cores multiply FP8 by FP8 if the scales change at most every 128 along K. Other codes are
widened to 16 bits with their scales folded in. With quantized activations that must round nothing,
because the result is quantized again, which would amplify the error.
"""

from jmoe.backends.pallas.operands import is_native_fp8
from jmoe.pallas_kernels.base import BLOCK
from jmoe.quant.formats import Format, has_global_scale
from jmoe.quant.scales import SCALE_KINDS

_SCALES = "float32", "ue8m0", "ue8m0_floor", "e4m3"  # The kinds of scale that the kernels read.


def multiplies_as_fp8(activations: Format | None, weights: Format | None) -> bool:
    """Returns whether a forward GEMM runs in FP8. INT4 codes are exact in e4m3."""
    if activations is None or weights is None or not is_native_fp8(activations):
        return False
    if weights.element == "int4":
        return is_native_fp8(Format("e4m3", weights.block, weights.scale))
    return is_native_fp8(weights)


def is_mx_fp8(format: Format | None, *, transpose: bool = False) -> bool:
    """Returns whether a format is MXFP8, or is once each exponent is repeated over its block.

    Args:
      format: The format of an operand, or `None` for floats.
      transpose: Whether the GEMM contracts the operand's rows, and not its columns.
    """
    if format is None or format.element not in ("e4m3", "e5m2"):
        return False
    block = format.block[::-1] if transpose else format.block
    is_exponent = format.scale in ("ue8m0", "ue8m0_floor")
    return is_exponent and (block == (1, 32) or is_native_fp8(format, transpose=transpose))


def can_widen(weights: Format) -> bool:
    """Returns whether a kernel can widen weights `[N, K]` in this format to 16 bits by itself."""
    rows, columns = weights.block
    if weights.scale not in _SCALES:
        return False
    if weights.element in ("e4m3", "e5m2") and weights.block in ((BLOCK, BLOCK), (None, None)):
        return True
    return rows == 1 and (
        columns in (16, 32, 64, BLOCK) or (columns is None and weights.element != "e2m1")
    )


def folds_exactly(format: Format | None) -> bool:
    """Returns whether each code times its block's scale is a bfloat16. A global scale stays out."""
    if format is None or format.scale not in _SCALES:
        return False
    is_short = has_global_scale(format) and format.element in ("e2m1", "int4")
    return is_short or SCALE_KINDS[format.scale].power_of_two


def quantizes_in_kernel(format: Format | None, block: tuple[int, int]) -> bool:
    """Returns whether `format` has this block, and codes and scales that the kernels can make."""
    if format is None or format.block != block:
        return False
    return format.element == "e4m3" and format.scale in ("float32", "ue8m0")
