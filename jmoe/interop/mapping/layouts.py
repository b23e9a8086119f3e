"""The layouts in which tools store a quantized matrix: its tensors' names, dtypes and packing.

A name is a pattern, in which `{tensor}` is the name that the float matrix would have, and
`{module}` is that name without its final ".weight".
"""

import dataclasses
from dataclasses import replace
from typing import Literal

from jmoe.interop.mapping.packing import Packing
from jmoe.quant.blocks import Block

PER_TENSOR, PER_CHANNEL, SQUARE = (None, None), (1, None), (128, 128)
MX_BLOCK, GROUP = (1, 32), (1, 128)


@dataclasses.dataclass(frozen=True)
class Layout:
    """One way of storing a quantized matrix `[N, K]`.

    Attributes:
      name: What errors and the documentation call it.
      element: `Format.element`.
      codes: The name of the codes.
      dtypes: The dtypes that the codes may be stored in.
      scales: The names that the scales may have.
      blocks: The values that `Format.block` may have, of which the scales' shape picks the first
        that fits. A config that states its blocks replaces these.
      scale_kinds: The values that `Format.scale` may have, of which the scales' dtype picks one.
      packing: How the codes are packed, or `None` if their bytes are jmoe's.
      axes: The order of the tensors' axes, or `None` for that of the float matrix.
      zero_points: The name of the zero points. If the element has none, the tensor is optional,
        and must hold the middle of the codes' range.
      zero_point_packing: How the zero points are packed.
      groups: The name of an optional tensor `[K]` that says which block each column belongs to.
      is_reordered: Whether the config says that this tensor is needed.
      column_scales: The name of an optional tensor `[K]` that multiplies the matrix's input.
      outer_scale: The name of a scalar that multiplies all the scales.
      input_element: The element of the activations that a static scale is for, if it is not that
        of the codes.
    """

    name: str
    element: str
    codes: str
    dtypes: tuple[str, ...]
    scales: tuple[str, ...]
    blocks: tuple[Block, ...]
    scale_kinds: tuple[str, ...] = ("float32",)
    packing: Packing | None = None
    axes: Literal["out, in", "in, out"] | None = None
    zero_points: str | None = None
    zero_point_packing: Packing | None = None
    groups: str | None = None
    is_reordered: bool = False
    column_scales: str | None = None
    outer_scale: str | None = None
    input_element: str | None = None


def symmetric(layout: Layout) -> Layout:
    """Returns a layout that has zero points, for a checkpoint whose zero points change nothing."""
    if layout.element == "uint4":  # An INT4 code is stored with 8 added to it.
        return replace(layout, element="int4")
    assert layout.packing is not None
    packing = replace(layout.packing, flips_top_bit=not layout.packing.flips_top_bit)
    return replace(layout, element="int8", packing=packing)


_SCALE, _STACKED_SCALE = ("{tensor}_scale",), ("{tensor}_weight_scale",)
# Those of transformers, of vLLM, ModelOpt and Quark, of DeepSeek-V4, and of ModelOpt's stacks.
_ANY_SCALE = ("{tensor}_scale_inv", *_SCALE, "{module}.scale", *_STACKED_SCALE)
_BYTES, _WORDS, _SMOOTHING = ("uint8", "int8"), ("int32",), "{module}.pre_quant_scale"

FP8 = Layout(
    "FP8", "e4m3", "{tensor}", ("float8_e4m3fn",), _ANY_SCALE, (PER_TENSOR, PER_CHANNEL, SQUARE)
)
MXFP8 = replace(
    FP8, name="FP8 with UE8M0 scales", blocks=(MX_BLOCK, SQUARE), scale_kinds=("ue8m0",)
)
FP8_LAYOUTS = (
    FP8,
    MXFP8,
    *(replace(each, element="e5m2", dtypes=("float8_e5m2",)) for each in (FP8, MXFP8)),
)

MXFP4 = Layout("MXFP4", "e2m1", "{tensor}", _BYTES, _ANY_SCALE, (MX_BLOCK,), ("ue8m0", "float32"))
GPT_OSS_MXFP4 = replace(
    MXFP4,
    name="gpt-oss MXFP4",
    codes="{tensor}_blocks",
    dtypes=("uint8",),
    scales=("{tensor}_scales",),
    axes="out, in",
)
NVFP4 = Layout("NVFP4", "e2m1", "{tensor}", _BYTES, _ANY_SCALE[:3], ((1, 16),), ("e4m3",))

CT_MXFP4, CT_NVFP4 = (
    replace(
        each,
        name=f"compressed-tensors {each.name}",
        codes="{tensor}_packed",
        dtypes=("uint8",),
        scales=_SCALE,
    )
    for each in (MXFP4, NVFP4)
)
CT_INT4 = Layout(
    "compressed-tensors INT4",
    "uint4",
    "{tensor}_packed",
    _WORDS,
    _SCALE,
    (GROUP, PER_CHANNEL),
    zero_points="{tensor}_zero_point",
    zero_point_packing=Packing(4, "rows"),
    groups="{tensor}_g_idx",
)
CT_PACKED_INT8 = replace(
    CT_INT4,
    name="compressed-tensors W8A16",
    element="uint8",
    packing=Packing(8),
    zero_point_packing=Packing(8, "rows"),
)
INT8 = Layout(
    "INT8",
    "uint8",
    "{tensor}",
    ("int8",),
    _SCALE,
    (PER_CHANNEL,),
    packing=Packing(8, flips_top_bit=True),
    zero_points="{tensor}_zero_point",
    zero_point_packing=Packing(8, flips_top_bit=True),
)

AWQ = Layout(
    "AWQ",
    "uint4",
    "{module}.qweight",
    _WORDS,
    ("{module}.scales",),
    (GROUP,),
    packing=Packing(4, "rows", is_interleaved=True),
    axes="in, out",
    zero_points="{module}.qzeros",
    zero_point_packing=Packing(4, "rows", is_interleaved=True),
)
GPTQ_INT4, GPTQ_INT8 = (
    replace(
        AWQ,
        name=f"GPTQ INT{bits}",
        element=f"uint{bits}",
        packing=Packing(bits),
        zero_point_packing=Packing(bits, "rows", is_less_one=True),
        groups="{module}.g_idx",
    )
    for bits in (4, 8)
)
W4AFP8 = Layout(
    "w4afp8",
    "int4",
    "{tensor}",
    ("int8",),
    ("{tensor}_scale_inv",),
    (GROUP,),
    packing=Packing(4, flips_top_bit=True),
    input_element="e4m3",
)

MODELOPT_STACKED_NVFP4 = replace(
    NVFP4, name="ModelOpt NVFP4, stacked", scales=_STACKED_SCALE, packing=Packing(4)
)
MODELOPT_NVFP4_AWQ = replace(
    NVFP4, name="ModelOpt NVFP4_AWQ", scales=_SCALE, column_scales=_SMOOTHING
)
MODELOPT_NVFP4_FP8 = replace(
    NVFP4, name="ModelOpt W4A8_NVFP4_FP8", scales=_SCALE, blocks=(MX_BLOCK,), input_element="e4m3"
)
MODELOPT_INT4_AWQ = Layout(
    "ModelOpt W4A16_AWQ",
    "int4",
    "{tensor}",
    ("uint8",),
    _SCALE,
    (GROUP,),
    packing=Packing(4, "rows", flips_top_bit=True),
    column_scales=_SMOOTHING,
)
QUARK_INT4_FP8 = Layout(
    "Quark INT4 under FP8",
    "int4",
    "{tensor}",
    _WORDS,
    ("{tensor}_scale_2",),
    (PER_CHANNEL,),
    packing=Packing(4, is_interleaved=True, flips_top_bit=True),
    outer_scale="{tensor}_scale",
    input_element="e4m3",
)

# Every layout that a config can call for is one of these, with some of its fields replaced.
LAYOUTS = (
    *FP8_LAYOUTS,
    *(MXFP4, GPT_OSS_MXFP4, CT_MXFP4),
    *(NVFP4, CT_NVFP4, MODELOPT_STACKED_NVFP4, MODELOPT_NVFP4_AWQ, MODELOPT_NVFP4_FP8),
    *(AWQ, GPTQ_INT4, CT_INT4, W4AFP8, MODELOPT_INT4_AWQ, QUARK_INT4_FP8),
    *(INT8, GPTQ_INT8, CT_PACKED_INT8),
)
