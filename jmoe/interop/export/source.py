"""Reads the tensors of the checkpoint that an export starts from, and decodes those with scales."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.interop.family import Naming, block_prefix, layer_place
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import MODELOPT_CONFIG
from jmoe.interop.files.side_files import ASCEND_CONFIG
from jmoe.interop.mapping.derived import DecodedMatrix, read_expert, read_floats
from jmoe.interop.mapping.find import StoredLayer, all_moe_layers
from jmoe.interop.mapping.matrix_shapes import matrix_shapes
from jmoe.interop.mapping.publish import published_tensors
from jmoe.interop.mapping.quantized import find_quantization
from jmoe.interop.mapping.scale_values import check_weight_scales
from jmoe.interop.mapping.slices import LazyArray, TensorSlice, make_slice
from jmoe.interop.pytorch.arrays import AnyArray
from jmoe.quant.array import QuantizedArray
from jmoe.utils.checks import FLOAT_DTYPES
from jmoe.weights import MATRICES

# The files and the keys of config.json that describe the source's own codes.
QUANTIZER_FILES = (MODELOPT_CONFIG, ASCEND_CONFIG, "quantize_config.json", "quant_config.json")
_QUANTIZER_KEYS = ("quantization_config", "compression_config", "expert_dtype")
# The static scales of attention and its cache, which mean nothing without the source's config.
_CACHE_SCALE = re.compile(r".*\.([qkv]|kv|prob|prob_output|[qkv]_proj\.output)_(scale|zero_point)")
# The last part of a name that only a quantizer writes.
_QUANTIZER_TENSOR = re.compile(
    r"(weight|input)_(\w*scale\w*|packed|zero_point|g_idx)|\w+_scale_inv|qweight|qzeros|g_idx"
)

Matrix = LazyArray | QuantizedArray
_Read = Callable[[], Iterator[tuple[str, AnyArray]]]


@dataclasses.dataclass(frozen=True)
class Decoded:
    """One matrix that the source stores quantized.

    Attributes:
      floats: Its values, in float32, so that they are rounded only once more.
      dtype: The dtype of the model's floats, which it takes if it is not quantized again.
      codes: The stored codes and scales, if those are all that the values depend on.
    """

    floats: np.ndarray
    dtype: np.dtype
    codes: QuantizedArray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.floats.shape

    @property
    def ndim(self) -> int:
        return self.floats.ndim

    def copy(self) -> "Decoded":
        """Returns itself, since nothing writes to it."""
        return self


def as_floats(tensor: AnyArray | Decoded) -> AnyArray:
    """Returns a decoded matrix in the model's dtype, and any other tensor as it is."""
    return tensor.floats.astype(tensor.dtype) if isinstance(tensor, Decoded) else tensor


class FloatSource:
    """A checkpoint, with each set of codes and scales replaced by the matrix that it stands for.

    Building one checks every MoE layer and every quantized matrix, before any work is done.

    Args:
      checkpoint: The source.
      naming: The naming under which to give the quantized matrices of MoE layers.

    Attributes:
      names: The names of the tensors outside the MoE layers, as a float checkpoint would have them.
      namings: The naming that each MoE layer is stored in, by the prefix of its decoder layer.
      size: The bytes of all stored tensors.
    """

    def __init__(self, checkpoint: Checkpoint, naming: Naming) -> None:
        self._checkpoint, self._naming = checkpoint, naming
        shards = checkpoint.shards().values()
        self.size = sum(shard.nbytes(name) for shard in shards for name in shard.names)
        # What to read in place of a stored tensor. A matrix comes with the first of its tensors.
        self._reads: dict[str, list[_Read]] = {}
        self.namings: dict[str, Naming] = {}
        self._dtype = _float_dtype(checkpoint)
        others = set(checkpoint.names)
        for index in all_moe_layers(checkpoint):
            others -= self._add_layer(StoredLayer(checkpoint, index))
        decoded = self._add_other_matrices(others)
        others -= self._reads.keys()
        if checkpoint.quantization or self._reads:
            self._reads |= {name: [] for name in others if _CACHE_SCALE.fullmatch(name)}
            self._check_no_codes_left(others - self._reads.keys())
        self.names = (others - self._reads.keys()) | decoded

    def read_shard(
        self, file: str, advance: Callable[[int], object]
    ) -> Iterator[tuple[str, np.ndarray | Decoded]]:
        """Yields the named tensors that stand for a shard. `advance` counts its bytes."""
        shard = self._checkpoint.shard(file)
        for name in shard.names:
            if name not in self._reads:
                yield name, shard.read(name)
            for read in self._reads.get(name, ()):
                yield from read()
            advance(shard.nbytes(name))

    def _add_layer(self, stored: StoredLayer) -> set[str]:
        """Notes how to read the quantized matrices of a layer. Returns all its tensors' names."""
        stored.check_scales()
        layer_prefix = stored.prefix.removesuffix(block_prefix(stored.naming))
        self.namings[layer_prefix] = stored.naming
        # The decoder of an encoder-decoder model has namings of its own.
        namings = layer_place(self._checkpoint.hf_config, stored.index)[1]
        naming = self._naming if self._naming in namings else namings[0]
        prefix = layer_prefix + block_prefix(naming)

        floats = {path for path, array in stored.arrays.items() if _codes_of(array) is None}
        is_stacked = "{expert}" not in naming.tensors["experts.up"]
        if is_stacked and stored.slices["experts.up"].is_per_expert:
            floats -= {f"experts.{matrix}" for matrix in MATRICES}  # They are joined like the rest.
        kept = {name for path in floats for name in stored.slices[path].names}
        kept.add(stored.prefix + stored.naming.tensors.get("router.table", ""))
        self._reads |= {name: [] for name in stored.names - kept}
        joined: dict[str, dict[str, Matrix]] = {}
        for path, matrix in stored.arrays.items():
            if path in floats:
                continue
            where = make_slice(naming, path, matrix.shape, prefix)
            if where.half is None and not where.transposed and len(where.names) == matrix.shape[0]:
                for expert, name in enumerate(where.names):
                    self._add_matrix(name, matrix, expert)
            else:
                joined.setdefault(where.name, {})[path] = matrix
        for matrices in joined.values():
            first = _first_tensor(next(iter(matrices.values())), 0)
            self._reads[first].append(
                functools.partial(self._read_joined, matrices, naming, prefix)
            )
        return stored.names

    def _add_other_matrices(self, names: set[str]) -> set[str]:
        """Notes how to read the quantized matrices among `names`. Returns their float names."""
        decoded: set[str] = set()
        for name, shape in matrix_shapes(self._checkpoint, names).items():
            found = find_quantization(self._checkpoint, TensorSlice(name, (1, *shape)))
            if found and (codes := _codes_of(found.matrix)):
                check_weight_scales(codes)
                self._reads |= {each: [] for each in found.names}
                self._add_matrix(name, found.matrix, 0)
                decoded.add(name)
        return decoded

    def _add_matrix(self, name: str, matrix: Matrix, expert: int) -> None:
        def read() -> Iterator[tuple[str, Decoded]]:
            yield name, _decode(matrix, expert, self._dtype)

        self._reads[_first_tensor(matrix, expert)].append(read)

    def _read_joined(
        self, matrices: dict[str, Matrix], naming: Naming, prefix: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensor that holds all experts of `matrices`, in the model's dtype."""
        arrays = {path: np.empty(matrix.shape, self._dtype) for path, matrix in matrices.items()}
        for path, array in arrays.items():
            for expert in range(len(array)):
                array[expert] = read_floats(matrices[path], expert)
        yield from published_tensors(arrays, naming, prefix)

    def _check_no_codes_left(self, names: set[str]) -> None:
        """Refuses codes or scales that were not decoded, which a copy would pass off as floats."""
        for name in sorted(names):
            dtype, last = self._checkpoint.read(name).dtype.name, name.rpartition(".")[2]
            is_codes = dtype.startswith("float8") or (last == "weight" and "int" in dtype)
            if is_codes or _QUANTIZER_TENSOR.fullmatch(last):
                raise ValueError(
                    f"{self._checkpoint.source} has {name!r} of dtype {dtype}, which belongs to no "
                    "quantized matrix that jmoe can decode; dequantize the model with the tool "
                    "that made it"
                )


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a config.json without what describes the source's codes."""
    config = {key: value for key, value in config.items() if key not in _QUANTIZER_KEYS}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = without_quantization(text)
    return config


def _float_dtype(checkpoint: Checkpoint) -> np.dtype:
    """Returns the dtype that the config gives the model's floats, or else bfloat16."""
    given = (checkpoint.hf_config.get(key) for key in ("dtype", "torch_dtype"))
    return jnp.dtype(next((name for name in given if name in FLOAT_DTYPES), "bfloat16"))


def _codes_of(array: Matrix) -> QuantizedArray | None:
    """Returns the stored codes and scales of an array, or `None` if it is stored as floats."""
    if isinstance(array, DecodedMatrix):
        return array.codes
    return array if isinstance(array, QuantizedArray) else None


def _first_tensor(matrix: Matrix, expert: int) -> str:
    """Returns the name of the tensor that holds one expert's codes or floats."""
    where = jax.tree.leaves(_codes_of(matrix) or matrix)[0].where
    return where.name.replace("{expert}", str(expert))


@jax.transfer_guard("allow")
def _decode(matrix: Matrix, expert: int, dtype: np.dtype) -> Decoded:
    if not isinstance(matrix, QuantizedArray):
        return Decoded(read_floats(matrix, expert), dtype, None)
    codes = jax.device_put(read_expert(matrix, expert))
    return Decoded(np.asarray(codes.dequantize()), dtype, codes)
