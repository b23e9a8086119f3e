"""The weights and tokens of a case, as bfloat16 NumPy arrays that are the same in every process."""

import math

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.gpu.case import Case

LOADS = "even", "skewed", "empty experts", "NaN tokens"  # Only the first is timed.
# A token's last chosen logit leads the next by this much, so that a peer that rounds its logits to
# bfloat16 chooses the same experts.
_MARGIN = 1 / 32


def weights(case: Case) -> dict[str, np.ndarray]:
    """Returns `router [E, H]`, `gate` and `up [E, I, H]`, `down [E, H, I]`, and any biases."""
    config = case.config
    h, i = config.hidden_size, config.intermediate_size
    shapes = {"gate": (i, h), "up": (i, h), "down": (h, i)}
    if config.expert_bias:
        shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}

    def stack(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        # Drawing every expert would take seconds. Windows that are one value apart are as unlike.
        size = math.prod(shape)
        values = _normal(seed, size + config.num_experts - 1) * shape[-1] ** -0.5
        return np.array(sliding_window_view(values.astype(bfloat16), size)).reshape(-1, *shape)

    stacks = {name: stack(seed, shape) for seed, (name, shape) in enumerate(shapes.items(), 10)}
    return {"router": _router(case), **stacks}


def tokens(case: Case, load: str = "even") -> np.ndarray:
    """Returns tokens `[T, H]` to which the router of `weights` gives one of `LOADS`."""
    router, k = _router(case).astype(np.float32), case.config.routing.k
    experts = np.arange(len(router))
    offsets = {"skewed": -1.5 * np.log1p(experts), "empty experts": -10.0 * (experts % 4 == 0)}
    shift = np.linalg.pinv(router) @ offsets[load].astype(np.float32) if load in offsets else 0
    kept: list[np.ndarray] = []
    while sum(map(len, kept)) < case.num_tokens:
        x = (_normal(100 + len(kept), 512, case.config.hidden_size) + shift).astype(bfloat16)
        logits = np.sort(x.astype(np.float32) @ router.T)
        kept.append(x[logits[:, -k] - logits[:, -k - 1] > _MARGIN])
    x = np.concatenate(kept)[: case.num_tokens]
    if load == "NaN tokens":
        x[1::7, -1] = np.nan
    return x


def cotangent(case: Case) -> np.ndarray:
    """Returns the cotangent `[T, H]` of the output."""
    return _normal(1, case.num_tokens, case.config.hidden_size).astype(bfloat16)


def _router(case: Case) -> np.ndarray:
    h = case.config.hidden_size
    return (_normal(0, case.config.num_experts, h) * h**-0.5).astype(bfloat16)


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
