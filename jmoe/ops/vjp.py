"""What the custom VJPs of the experts and of `grouped_matmul` share.

Both use `symbolic_zeros=True`. So a forward rule receives each array as a `CustomVJPPrimal`, whose
`perturbed` says whether the array is being differentiated.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal

from jmoe.quant.array import FROZEN_CODES, QuantizedArray
from jmoe.weights import BIASES, LORA_FACTORS, MATRICES

_FIELDS = MATRICES + BIASES + LORA_FACTORS


def primal_values(arguments: Any) -> Any:
    """Unwraps the arguments of a forward rule, and refuses to differentiate quantized weights."""
    for leaf in jax.tree.leaves(arguments, lambda x: isinstance(x, QuantizedArray)):
        if isinstance(leaf, QuantizedArray) and is_perturbed(leaf):
            raise TypeError(FROZEN_CODES)
    return jax.tree.map(lambda primal: primal.value, arguments, is_leaf=_is_primal)


def is_perturbed(argument: Any) -> bool:
    """Returns whether any array in an argument of a forward rule is being differentiated."""
    return any(primal.perturbed for primal in jax.tree.leaves(argument, _is_primal))


def _is_primal(x: object) -> bool:
    return isinstance(x, CustomVJPPrimal)


def pack_fields(names: Iterable[str]) -> np.ndarray:
    """Encodes names of fields of `ExpertWeights` in the shape of an empty array, for a residual.

    This is how a forward rule tells the backward rule which gradients are needed. Static data in
    the residuals' pytree would be wrong: JAX traces the forward rule once for each choice of
    perturbed arguments, but keeps only the pytree structure of the latest trace.
    """
    return np.zeros((1 + sum(1 << _FIELDS.index(name) for name in names), 0), bool)


def unpack_fields(packed: np.ndarray) -> frozenset[str]:
    """Returns the names that `pack_fields` encoded."""
    bits = packed.shape[0] - 1
    return frozenset(name for i, name in enumerate(_FIELDS) if bits >> i & 1)
