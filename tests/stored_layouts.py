"""Quantized checkpoints in each tool's layout, packed here with shifts and without jmoe."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from helpers import normal
from small_checkpoint import write

from jmoe import quant
from jmoe.quant import Format

E, H, WIDTH, GROUP = 2, 128, 64, 32
CONFIG = {"model_type": "qwen3_moe", "hidden_size": H, "moe_intermediate_size": WIDTH}
CONFIG |= {"num_experts": E, "num_experts_per_tok": 2, "num_hidden_layers": 1}
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}
PREFIX, E4M3 = "model.layers.0.mlp.", ml_dtypes.float8_e4m3fn
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7  # The code that each nibble of a word holds.


def write_layer(folder, produce, quantization):
    """Writes a checkpoint of one layer, and returns the values `[E, N, K]` of each matrix.

    `produce(rng, n, k)` returns a matrix's tensors, by name within their module, and its values.
    """
    rng, tensors, expected = np.random.default_rng(0), {f"{PREFIX}gate.weight": normal(E, H)}, {}
    for matrix, shape in SHAPES.items():
        made = [produce(rng, *shape) for _ in range(E)]
        expected[matrix] = np.stack([values for _, values in made]).astype(np.float32)
        for e, (parts, _) in enumerate(made):
            tensors |= {f"{PREFIX}experts.{e}.{matrix}_proj.{n}": t for n, t in parts.items()}
    write(folder, tensors, CONFIG, quantization_config=quantization)
    return expected


def pack(codes, bits, dtype=np.int32, order=None):
    """Packs integers along the last axis, the first into a word's lowest bits."""
    count = 8 * np.dtype(dtype).itemsize // bits
    by_word = codes.astype(np.int64).reshape(*codes.shape[:-1], -1, count) % 2**bits
    words = sum(by_word[..., code] << (bits * i) for i, code in enumerate(order or range(count)))
    return words.astype(dtype)


class Integers(NamedTuple):
    """Unsigned `codes [N, K]`, their `zeros` and `scales [N, K / g]`, and each column's group."""

    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    groups: np.ndarray

    @property
    def centered(self):
        return self.codes - self.zeros[:, self.groups]

    @property
    def values(self):
        return np.float32(self.centered) * np.float32(self.scales)[:, self.groups]


def integers(rng, n, k, bits=4, *, symmetric=False, reordered=False, group=GROUP):
    grid, groups = (n, k // (group or k)), np.arange(k, dtype=np.int32) // (group or k)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    scales = np.float16(rng.uniform(0.5, 1.5, grid) / 2**bits)
    groups = rng.permutation(groups) if reordered else groups
    return Integers(rng.integers(0, 2**bits, (n, k)), zeros, scales, groups)


def awq(rng, n, k):
    m = integers(rng, n, k)
    qweight, qzeros = (pack(x.T, 4, order=AWQ_ORDER) for x in (m.codes, m.zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": m.scales.T}, m.values


def gptq(bits=4, *, version=1, **options):
    def produce(rng, n, k):
        m = integers(rng, n, k, bits, **options)
        qzeros = pack(m.zeros.T, bits) - (version == 1) * pack(np.ones_like(m.zeros.T), bits)
        parts = {"qweight": pack(m.codes, bits).T, "qzeros": qzeros, "scales": m.scales.T}
        return parts | {"g_idx": m.groups, "bias": np.zeros(n, np.float16)}, m.values

    return produce


def compressed(bits=4, **options):
    def produce(rng, n, k):
        m = integers(rng, n, k, bits, **options)
        parts = {"weight_packed": pack(m.codes, bits), "weight_scale": m.scales}
        parts |= {} if options.get("symmetric") else {"weight_zero_point": pack(m.zeros.T, bits).T}
        parts |= {"weight_g_idx": m.groups} if options.get("reordered") else {}
        return parts | {"weight_shape": np.int64([n, k])}, m.values

    return produce


def int8(rng, n, k):
    m = integers(rng, n, k, 8, symmetric=True, group=None)
    return {"weight": m.centered.astype(np.int8), "weight_scale": m.scales}, m.values


def w4afp8(rng, n, k):
    m = integers(rng, n, k, symmetric=True)
    parts = {"weight": pack(m.centered, 4, np.int8), "weight_scale_inv": np.float32(m.scales)}
    return parts | {"input_scale": np.float32([0.25])}, m.values


def modelopt_int4(rng, n, k):
    m = integers(rng, n, k, symmetric=True)
    weight = pack(m.centered.T, 4, np.uint8).T
    return {"weight": weight, "weight_scale": np.float32(m.scales)}, m.values


def nvfp4(group=16, input_scale="input_scale"):
    def produce(rng, n, k):
        codes, outer = rng.integers(0, 16, (n, k)), np.float32(3e-4)
        scales = rng.uniform(100, 448, (n, k // group)).astype(E4M3)
        parts = {"weight": pack(codes, 4, np.uint8), "weight_scale": scales}
        parts |= {"weight_scale_2": outer, input_scale: np.float32(0.25)}
        return parts, E2M1[codes] * np.float32(scales).repeat(group, 1) * outer

    return produce


def smoothed(produce):
    def with_factors(rng, n, k):
        (parts, values), factors = produce(rng, n, k), np.float16(rng.uniform(0.5, 2, k))
        return parts | {"pre_quant_scale": factors}, values * np.float32(factors)

    return with_factors


def quark_int4(order):
    def produce(rng, n, k):
        m, outer = integers(rng, n, k, symmetric=True, group=None), np.float32(0.7)
        parts = {"weight": pack(m.centered, 4, order=order), "weight_scale": outer}
        scales = np.float32(m.scales)
        return parts | {"weight_scale_2": scales[:, 0]}, np.float32(m.centered) * (scales * outer)

    return produce


def gptq_config(bits=4, sym=False, **settings):
    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": sym} | settings


def compressed_config(bits=4, format="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": bits, "group_size": GROUP, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def modelopt_config(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def quark_config(*steps, pack_method="reorder"):
    keys = "dtype", "qscheme", "group_size"
    weight = [dict(zip(keys, step, strict=False)) | {"symmetric": True} for step in steps]
    config = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    return config | {"export": {"pack_method": pack_method}}


class Case(NamedTuple):
    """A checkpoint, and the format that it loads in. `None` stands for floats."""

    config: dict
    produce: Callable
    format: Format | None


INT4, UINT4, INT8, UINT8 = (Format(e, (1, GROUP)) for e in ("int4", "uint4", "int8", "uint8"))
AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
AUTO_ROUND = gptq_config(quant_method="auto-round", data_type="int")
QUARK_INT4 = ("fp8_e4m3", "per_tensor"), ("int4", "per_channel")
CASES = {
    "AWQ": Case(AWQ_CONFIG | {"version": "gemm"}, awq, UINT4),
    "GPTQ": Case(gptq_config(), gptq(), UINT4),
    "GPTQ v2": Case(gptq_config(checkpoint_format="gptq_v2"), gptq(version=2), UINT4),
    "GPTQ, symmetric": Case(gptq_config(sym=True), gptq(symmetric=True), INT4),
    "GPTQ, reordered": Case(gptq_config(desc_act=True), gptq(reordered=True), None),
    "GPTQ INT8": Case(gptq_config(8), gptq(8), UINT8),
    "GPTQ INT8 for some modules": Case(
        gptq_config(sym=True, dynamic={"+:.*experts.*": {"bits": 8}, "-:.*gate": {}}),
        gptq(8, symmetric=True),
        INT8,
    ),
    "AutoRound as GPTQ": Case(
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, gptq(), UINT4
    ),
    "AutoRound as AWQ": Case(AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq, UINT4),
    "AutoRound": Case(AUTO_ROUND | {"packing_format": "auto_round"}, gptq(version=2), UINT4),
    "compressed INT4, zero points": Case(compressed_config(symmetric=False), compressed(), UINT4),
    "compressed INT4, reordered": Case(
        compressed_config(actorder="group"), compressed(symmetric=True, reordered=True), None
    ),
    "compressed W8A16": Case(compressed_config(8), compressed(8, symmetric=True), INT8),
    "compressed W8A8": Case(
        compressed_config(8, "int-quantized", group_size=None, strategy="channel"),
        int8,
        Format("int8", (1, None)),
    ),
    "w4afp8": Case({"quant_method": "w4afp8", "group_size": GROUP}, w4afp8, INT4),
    "W4A16_AWQ": Case(modelopt_config("W4A16_AWQ", group_size=GROUP), modelopt_int4, INT4),
    "W4A16_AWQ, smoothed": Case(
        modelopt_config("W4A16_AWQ", group_size=GROUP, pre_quant_scale=True, has_zero_point=False),
        smoothed(modelopt_int4),
        None,
    ),
    "NVFP4_AWQ": Case(modelopt_config("NVFP4_AWQ", pre_quant_scale=True), smoothed(nvfp4()), None),
    "W4A8_NVFP4_FP8": Case(
        modelopt_config("W4A8_NVFP4_FP8"), nvfp4(32), Format("e2m1", (1, 32), "e4m3")
    ),
    "Quark NVFP4": Case(
        quark_config(("fp4", "per_group", 16), ("fp8_e4m3", "per_tensor")),
        nvfp4(input_scale="input_scale_2"),
        quant.NVFP4,
    ),
    "Quark INT4": Case(quark_config(*QUARK_INT4), quark_int4(AWQ_ORDER), Format("int4", (1, None))),
    "Quark INT4, in order": Case(
        quark_config(*QUARK_INT4, pack_method="order"), quark_int4(None), Format("int4", (1, None))
    ),
}
