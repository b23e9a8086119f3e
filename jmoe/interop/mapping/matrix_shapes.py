"""Works out the shapes of quantized matrices that no config describes, such as attention's."""

from collections.abc import Iterable

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.interop.mapping.declared import declared_layouts
from jmoe.interop.mapping.layouts import Layout
from jmoe.interop.mapping.quantized import fits
from jmoe.interop.mapping.slices import TensorSlice
from jmoe.quant.elements import ELEMENTS


def matrix_shapes(tensors: TensorSource, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Returns the float name and the shape `[N, K]` of each matrix whose codes are among `names`.

    If a matrix fits none of the config's layouts, it gets the shape that the first would give it,
    for which `find_quantization` says what is wrong.
    """
    layouts, shapes = declared_layouts(tensors).layouts, {}
    for name in names:
        module = name.rpartition(".")[0]
        weight = f"{module}.weight"
        named = [
            each for each in layouts if each.codes.format(tensor=weight, module=module) == name
        ]
        if not named or (codes := tensors.read(name)).ndim != 2:
            continue
        found = {
            layout: _shape(tensors, weight, layout)
            for layout in named
            if codes.dtype.name in layout.dtypes
        }
        fitting = (
            s for each, s in found.items() if fits(tensors, TensorSlice(weight, (1, *s)), each)
        )
        if found:
            shapes[weight] = next(fitting, next(iter(found.values())))
    return shapes


def _shape(tensors: TensorSource, weight: str, layout: Layout) -> tuple[int, int]:
    """Returns the shape that the codes of the float matrix `weight` stand for in a layout."""
    if (name := f"{weight}_shape") in tensors.names and tensors.read(name).shape == (2,):
        rows, columns = map(int, tensors.read(name))  # Words alone may be of 4 bits or of 8.
        return rows, columns
    codes = tensors.read(layout.codes.format(tensor=weight, module=weight.removesuffix(".weight")))
    rows, columns = codes.shape[:: -1 if layout.axes == "in, out" else 1]
    per_word = codes.itemsize * ELEMENTS[layout.element].per_byte
    is_along_rows = layout.packing is not None and layout.packing.along == "rows"
    return (rows * per_word, columns) if is_along_rows else (rows, columns * per_word)
