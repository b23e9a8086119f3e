"""Layers whose weights are drawn in NumPy, for tests that are not about creating a layer.

Creating a real layer compiles a random draw for each shape on each mesh, which can take as long as
compiling the call that is being tested.
"""

import dataclasses
import zlib

import jax
from flax import nnx
from helpers import CONFIG, normal

import jmoe


def abstract_layer(**keywords):
    """Returns a layer that has shapes and no values. Keywords go to the config or the layer."""
    fields = {field.name for field in dataclasses.fields(CONFIG)} & set(keywords)
    config = dataclasses.replace(CONFIG, **{name: keywords.pop(name) for name in fields})
    return nnx.eval_shape(lambda: jmoe.MoE(config, rngs=nnx.Rngs(0), **keywords))


def numpy_parameters(layer, kinds=nnx.Param):
    """Draws a NumPy array for each of a layer's variables of some kinds, seeded by its name."""

    def draw(path, x):
        name = jax.tree_util.keystr(path)
        scale = 0.3 if "bias" in name else x.shape[-1] ** -0.5
        return normal(*x.shape, seed=zlib.crc32(name.encode()), dtype=x.dtype, scale=scale)

    return jax.tree.map_with_path(draw, nnx.state(layer, kinds))


def numpy_layer(parallel=None, **keywords):
    """Returns a layer with the same weights on any mesh, and with biases that are not zero."""
    layer = abstract_layer(**keywords)
    parameters = numpy_parameters(layer)
    if parallel is None:
        nnx.update(layer, jax.device_put(parameters))
    else:
        layer = abstract_layer(parallel=parallel, **keywords)
        nnx.update(layer, jmoe.by_slot(layer, parameters))
    return layer
