"""What a release promises to keep: its public signatures, and the files that users saved with it.

`PYTHONPATH=.:tests python tests/project/test_compatibility.py` prints the signatures. Lines and
arguments with a default may be added to `tests/data/api.txt`. The files in `tests/data/0.1` are
never regenerated.
"""

import inspect

import jax
import pytest
from documented import public_members, public_objects
from flax import nnx, serialization
from helpers import ROOT, assert_close

import jmoe
from jmoe import cli

DATA = ROOT / "tests/data"

pytestmark = pytest.mark.newest


class Opaque:
    def __repr__(self):
        return "..."


def signature(function):
    def bare(parameter):
        is_plain = isinstance(parameter.default, str | int | float | tuple | type | None)
        default = parameter.default if is_plain else Opaque()
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(bare, inspect.signature(function).parameters.values())))


def members(cls):
    for name in public_members(cls):
        value = getattr(cls, name)
        yield f".{name}{signature(value) if inspect.isroutine(value) else ''}"


def public_api():
    for path, value in public_objects():
        is_class = inspect.isclass(value) and not issubclass(value, nnx.Variable)
        made_by = value.__init__ if value is jmoe.MoE else value  # Flax hides its signature.
        yield path + (signature(made_by) if is_class or inspect.isfunction(value) else "")
        yield from (path + member for member in (members(value) if is_class else ()))
    for name, command in cli._parser()._actions[-1].choices.items():
        words = (action.option_strings or [action.dest] for action in command._actions[1:])
        yield " ".join(["jmoe", name, *("/".join(each) for each in words)])


def test_public_names_and_signatures_are_pinned():
    assert list(public_api()) == (DATA / "api.txt").read_text().splitlines()


def released_layer(recipe):
    config = jmoe.MoEConfig(
        hidden_size=32,
        intermediate_size=17,
        num_experts=4,
        routing=jmoe.routing.TopK(k=2, score="sigmoid"),
        expert_bias=True,
        router_bias=True,
        selection_bias=True,
        shared_intermediate_size=8,
        shared_gate=True,
    )
    layer = jmoe.MoE(config, recipe=recipe, rngs=nnx.Rngs(0))
    if recipe == "nvfp4":
        layer.calibrate(jax.numpy.ones((1, 32)))
    if recipe:
        layer.quantize()
    return layer


@pytest.mark.parametrize("recipe", [None, "mxfp8", "nvfp4"])
def test_a_layer_saved_by_the_first_release_opens_whole(recipe):
    saved = serialization.msgpack_restore((DATA / f"0.1/{recipe or 'floats'}.msgpack").read_bytes())
    graph, state = nnx.split(nnx.eval_shape(lambda: released_layer(recipe)))
    types = [
        jax.tree.map(lambda a: (a.shape, a.dtype), t)
        for t in (nnx.to_pure_dict(state), saved["state"])
    ]
    assert types[0] == types[1]
    nnx.replace_by_pure_dict(state, saved["state"])
    assert_close(nnx.merge(graph, state)(saved["x"])[0], saved["y"])


def test_a_placement_saved_by_the_first_release_opens_whole():
    placement = jmoe.parallel.Placement.load(DATA / "0.1/placement.json")
    assert placement.slot_experts.tolist() == [3, 0, 1, -1, -1, -1, 2, 0, 4]
    assert (placement.num_experts, placement.num_ranks) == (5, 3)


if __name__ == "__main__":
    print(*public_api(), sep="\n")
