"""The table in docs/formats.md is the one that the layouts give. Run this file to print it."""

from helpers import ROOT

from jmoe.interop.mapping.layouts import LAYOUTS
from jmoe.quant.elements import ELEMENTS

HEADER = ["Layout", "Codes", "Scales", "Other tensors", "Element", "Usual blocks", "Kind of scale"]
SHORT = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
BLOCKS = {(None, None): "tensor", (1, None): "row"}
STACKED = "{tensor}_weight_scale"  # ModelOpt's name for the scales of a stack of experts.


def name(pattern):
    tensor = "down_proj" if pattern == STACKED else "weight"
    return f"`{pattern.format(tensor=tensor, module='').lstrip('.')}`"


def codes(layout):
    """Returns the name, the dtypes and the shape of a layout's codes."""
    dtypes = [SHORT.get(dtype, dtype) for dtype in layout.dtypes]
    per_word = ELEMENTS[layout.element].per_byte * (4 if dtypes == ["int32"] else 1)
    shape = ["N", "K"]
    if per_word > 1:
        shape[not layout.packing or layout.packing.along == "columns"] += f"/{per_word}"
    if layout.scales == (STACKED,):
        return f"`down_proj`, {' or '.join(dtypes)} `[E, {shape[1]}, {shape[0]}]`"
    shape = ", ".join(shape[:: -1 if layout.axes == "in, out" else 1])
    return f"{name(layout.codes)}, {' or '.join(dtypes)} `[{shape}]`"


def in_jmoe(layout):
    """Returns the elements, the usual blocks and the kind of scale that a layout loads as."""
    elements = layout.element
    if ELEMENTS[elements].has_zero_point:
        elements = f"{elements.removeprefix('u')} or {elements}"
    blocks = ", ".join(BLOCKS.get(block, "{}x{}".format(*block)) for block in layout.blocks)
    return elements, blocks, layout.scale_kinds[0]


def table():
    rows = [HEADER]
    for layout in LAYOUTS:
        if layout.element != "e5m2":  # The page says that each FP8 layout may have these codes.
            others = layout.zero_points, layout.groups, layout.column_scales, layout.outer_scale
            scales, others = (
                ", ".join(map(name, filter(None, n))) for n in (layout.scales, others)
            )
            rows.append([layout.name, codes(layout), scales, others, *in_jmoe(layout)])
    lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in rows]
    return "\n".join([lines[0], "|---" * len(HEADER) + "|", *lines[1:]])


def test_the_table_of_layouts_is_current():
    assert f"\n\n{table()}\n\n" in (ROOT / "docs/formats.md").read_text()


if __name__ == "__main__":
    print(table())
