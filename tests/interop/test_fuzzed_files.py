"""Any file gives the right result or a `ValueError` that names the cause, and does so cheaply.

Each test damages a sound file: it replaces values of the JSON, or bytes of the text. `make fuzz`
runs as many new files as it is asked for.
"""

import collections
import contextlib
import copy
import json
import re
import resource
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save
from small_checkpoint import FP8, INDEX

from jmoe.interop.families.builtin import BUILTIN_FAMILIES
from jmoe.interop.families.passed_over import warn_of_passed_over_keys
from jmoe.interop.family import FAMILIES, family_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.hf_config import HFConfig
from jmoe.interop.files.safetensors import Shard
from jmoe.interop.mapping.find import StoredLayer, decoder_moe_layers
from jmoe.parallel import Placement

pytestmark = pytest.mark.filterwarnings("ignore:.*passes over")

NUM_READERS, QUICK_FILES, SECONDS, BYTES = 5, 250, 2, 2**30
DEEP = "a list within 100,000 lists"  # It stands in for a value that `json` cannot write.
SCALARS = st.one_of(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 3, 4, 1e-50, 1e39, 2**31, 2**63, 10**400]),
    st.sampled_from(
        [1024, 65_536, 2**24, 10**9, DEEP, [10**18] * 10**4, "x" * 300, "\0", "\ud800"]
    ),
    st.sampled_from(["F32", "BF16", "F4", "moe", "sigmoid", "FP8", "..", "/", "b.safetensors"]),
    st.integers(-2, 300),
    st.floats(),
    st.text(max_size=3),
)
KEYS = st.sampled_from(["name", "weights", "num_bits", "dtype", "model_type", "apply", ""])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(KEYS, SCALARS, max_size=2)


def places(value):
    """Yields each container within a JSON value, with each of its first keys."""
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 8)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def damaged(draw, content, extra_keys=()):
    """Draws the text of `content` after up to three changes."""
    root = [copy.deepcopy(content)]
    for _ in range(draw(st.sampled_from([0, 1, 1, 1, 2, 3]))):
        extra = [(root[0], key) for key in extra_keys if isinstance(root[0], dict)]
        container, key = draw(st.sampled_from([*list(places(root))[1:], *extra, (root, 0)]))
        container[key] = copy.deepcopy(draw(VALUES))
        if container is not root and draw(st.integers(0, 5)) == 5:
            del container[key]
    text = json.dumps(root[0]).replace(json.dumps(DEEP), "[" * 10**5 + "]" * 10**5).encode()
    if draw(st.integers(0, 7)) == 7:
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(st.binary(max_size=3)) + text[start + draw(st.integers(0, 3)) :]
    return text


@contextlib.contextmanager
def capped():
    """Fails a reader that takes over `SECONDS` of CPU time or, on Linux, `BYTES` of memory."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("the reader ran on"))
    if sys.platform == "linux":
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture
def fuzz(request):
    """A function that gives each of some `files` to `read`, and each result to `check`.

    A refusal must match the regex `cause`.
    """
    count, outcomes = request.config.getoption("fuzzed_files"), collections.Counter()

    def run(files, read, check, cause, errors=ValueError):
        @settings(max_examples=(count or QUICK_FILES) // NUM_READERS, derandomize=not count)
        @given(files)
        def test(data):
            refusal = None
            try:
                with capped():
                    result = read(data)
            except errors as error:
                refusal = str(error)
            outcomes["read" if refusal is None else "refused"] += 1
            if refusal is None:
                check(data, result)
            else:
                assert re.search(cause, refusal), refusal
                assert len(refusal) < 2000

        test()
        print(dict(outcomes))
        assert outcomes.keys() == {"read", "refused"}

    return run


def test_safetensors_headers(fuzz, tmp_path):
    tensors = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.arange(4, dtype="u1")}
    sound = save(tensors | {"empty": np.zeros((0, 2), "f2")}, {"format": "pt"})
    length, path = int.from_bytes(sound[:8], "little"), tmp_path / "shard"
    body = sound[8 + length :]

    @st.composite
    def files(draw):
        header = draw(damaged(json.loads(sound[8 : 8 + length])))
        claimed = draw(st.sampled_from([len(header)] * 8 + [0, len(header) + 1, 2**64 - 1]))
        return claimed.to_bytes(8, "little") + header + body[: draw(st.sampled_from([99, 99, 25]))]

    def read(data):
        path.write_bytes(data)
        shard = Shard(path)
        return {name: np.array(shard.read(name)) for name in shard.names}

    def check(data, found):
        # jmoe allows unused bytes after the last tensor, which safetensors does not.
        end = 8 + int.from_bytes(data[:8], "little") + sum(t.nbytes for t in found.values())
        expected = {n: (t["shape"], t["data"]) for n, t in safetensors.deserialize(data[:end])}
        assert {n: (list(t.shape), t.tobytes()) for n, t in found.items()} == expected

    fuzz(files(), read, check, "shard")


PREFIX = "model.layers.0.mlp."
CONFIG = {"model_type": "qwen3_moe", "hidden_size": 4, "moe_intermediate_size": 4}
CONFIG |= {"num_experts": 1, "num_experts_per_tok": 1, "num_hidden_layers": 1}
CODES = np.arange(16).reshape(4, 4).astype(FP8)
SCALES = np.float32([[1, 2], [3, 4]])
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [2, 2], "scale_fmt": "ue8m0"}


def write_layer(folder):
    """Writes one quantized layer in two shards, and returns the content of its index."""
    names = [f"{PREFIX}experts.0.{matrix}_proj.weight" for matrix in ("gate", "up", "down")]
    shards = {
        "a.safetensors": dict.fromkeys(names, CODES)
        | {f"{PREFIX}gate.weight": np.ones((1, 4), "f4")}
    }
    shards["b.safetensors"] = {f"{name}_scale_inv": SCALES for name in names}
    for file, tensors in shards.items():
        (folder / file).write_bytes(save(tensors))
    index = {"metadata": {}, "weight_map": {n: f for f, held in shards.items() for n in held}}
    (folder / INDEX).write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": BLOCKS}))
    return index


def read_up(folder):
    stored = StoredLayer(Checkpoint(folder), 0)
    stored.check_scales()
    return jax.tree.map(lambda lazy: lazy.materialize(), stored.arrays["experts.up"])


def check_up(_, up):
    assert (up.values.tobytes(), up.scales.tobytes()) == (CODES.tobytes(), SCALES.tobytes())
    assert [-(-4 // extent) for extent in up.format.block] == [2, 2]


def test_indexes(fuzz, tmp_path):
    def read(data):
        (tmp_path / INDEX).write_bytes(data)
        return read_up(tmp_path)

    # An index may be sound, and name a shard that is not there.
    errors, cause = (ValueError, FileNotFoundError), rf"{INDEX}|model\.layers|has no "
    fuzz(damaged(write_layer(tmp_path)), read, check_up, cause, errors)


def test_quantization_configs(fuzz, tmp_path):
    write_layer(tmp_path)
    weights = {"num_bits": 8, "symmetric": True, "block_structure": [2, 2], "group_size": None}
    grouped = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    extra = [
        "quantization",
        "quantized_layers",
        "quant_algo",
        "transform_config",
        "sparsity_config",
    ]

    def read(data):
        text = json.dumps(CONFIG)[:-1].encode() + b', "quantization_config": ' + data + b"}"
        (tmp_path / "config.json").write_bytes(text)
        return read_up(tmp_path)

    files = damaged(BLOCKS, extra) | damaged(grouped, extra)
    fuzz(files, read, check_up, r"config\.json|quantization.config")


SIZES = ["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"]
SIZES += ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"]
SIZES += ["shared_intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"]
ANY_FAMILY = dict.fromkeys(SIZES, 8) | {"num_experts": 16, "num_experts_per_tok": 2}
ANY_FAMILY |= {"num_hidden_layers": 4, "hybrid_override_pattern": "MEME", "enable_moe_block": True}
ANY_FAMILY["ffn_config"] = {"ffn_hidden_size": 8, "moe_num_experts": 16, "moe_top_k": 2}
ANY_FAMILY["ffn_config"] |= {"ffn_act_fn": {"name": "silu"}, "moe_normalize_expert_weights": 2}
_OWN_KEYS = {"ernie4_5_vl_moe": {"moe_intermediate_size": [8, 4]}}


def keys_that_are_read(family):
    """Returns a sound config of a family, and every key that reading it asks for."""
    content = ANY_FAMILY | _OWN_KEYS.get(family, {}) | {"model_type": family}
    asked = {"text_config", "n_routed_experts"}

    class Recording(HFConfig):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

    FAMILIES[family].sparse_layers(Recording(content))
    for layer in (0, 3):
        FAMILIES[family].config(Recording(content), layer)
    return {key: content[key] for key in content if key in asked | {"model_type"}}, sorted(asked)


def test_configs(fuzz, tmp_path):
    def read(data):
        (tmp_path / "config.json").write_bytes(data)
        checkpoint = Checkpoint(tmp_path)
        hf, layers = checkpoint.hf_config, decoder_moe_layers(checkpoint)
        configs = [family_of(hf).config(hf, layer) for layer in layers[:1] + layers[-1:]]
        for config in configs:
            warn_of_passed_over_keys("model", hf, config)
        return configs

    def check(data, configs):
        content = json.loads(data)
        text = content.get("text_config")
        for config in configs:
            assert config.hidden_size == content["hidden_size"]
            assert isinstance(text, dict) or f": {config.intermediate_size}".encode() in data
            assert 0 < np.float32(getattr(config.routing, "scale", 1)) < np.inf

    files = st.one_of(damaged(*keys_that_are_read(family)) for family in BUILTIN_FAMILIES)
    fuzz(files, read, check, r"config\.json")


def test_placements(fuzz, tmp_path):
    path = tmp_path / "placement.json"
    Placement([3, 0, -1, -1, 2, 1], num_experts=4, num_ranks=3).save(path)

    def read(data):
        path.write_bytes(data)
        placement = Placement.load(path)
        str(placement)  # It lists the missing experts, so takes time for each.
        return placement

    def check(data, placement):
        record = json.loads(data)
        assert repr(placement.slot_experts.tolist()) == repr(record["slot_experts"])
        assert placement.num_experts == record["num_experts"] > placement.slot_experts.max()
        assert placement.num_ranks == record["num_ranks"]

    fuzz(damaged(json.loads(path.read_text())), read, check, r"placement\.json")
