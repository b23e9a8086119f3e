"""`Placement`, the expert in each slot of each rank, with its file format and its checks."""

import contextlib
import dataclasses
import glob
import json
import os
import reprlib
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_FORMAT, _VERSION = "jmoe.placement", 1
_FIELDS = ("num_experts", "num_ranks", "slot_experts")
_LARGEST_COUNT = 2**20  # Of experts, ranks or slots.
_MOST_BYTES, _MOST_BRACKETS = 16_000_000, 64
_DRAFT_SECONDS = 600
_RANKS_AT_EACH_END = 16  # A printed placement shows this many of its first and of its last ranks.


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Placement:
    """Says which expert each slot of each rank holds. It is an immutable, hashable value.

    A slot is a place for one expert on a rank. An expert that is in several slots has replicas,
    which share its tokens evenly. An expert may also have no slot, as after the death of the only
    rank that held it. `plan_placement` makes a placement, and `MoE.set_placement` applies one.

    Args:
      slot_experts: Integers `[num_slots]`: the expert in each slot, rank by rank, with -1 in every
        slot of a dead rank.
      num_experts: The number of experts in the layer.
      num_ranks: The number of ranks, dead ones included. All have the same number of slots.

    Raises:
      TypeError: If `slot_experts` does not hold integers.
      ValueError: If the slots do not divide over the ranks, an id is out of range, a rank is only
        partly dead, or no rank is alive.

    Example:
      >>> placement = jmoe.parallel.Placement([0, 1, 0, 2], num_experts=3, num_ranks=2)
      >>> print(placement)
      Placement of 3 experts in 4 slots on 2 ranks
        rank 0: 0 1
        rank 1: 0 2
      >>> placement.rank_load([10, 1, 2]).tolist()  # The two replicas of expert 0 share its load.
      [6.0, 7.0]
    """

    num_experts: int
    num_ranks: int
    # `slot_experts` as bytes, since a read-only array becomes writable when copied or pickled.
    _table: bytes

    def __init__(self, slot_experts: ArrayLike, *, num_experts: int, num_ranks: int) -> None:
        check_counts(num_experts=num_experts, num_ranks=num_ranks)
        slot_experts = np.asarray(slot_experts)
        _check_slot_experts(slot_experts, num_experts, num_ranks)
        object.__setattr__(self, "num_experts", int(num_experts))
        object.__setattr__(self, "num_ranks", int(num_ranks))
        object.__setattr__(self, "_table", slot_experts.astype(np.int32).tobytes())

    @property
    def slot_experts(self) -> np.ndarray:
        """The expert in each slot, as read-only int32 `[num_slots]`. A dead rank's slots are -1."""
        return np.frombuffer(self._table, np.int32)

    @property
    def num_slots(self) -> int:
        """The number of slots on all ranks, dead ones included."""
        return self.slot_experts.size

    @property
    def alive(self) -> np.ndarray:
        """Whether each rank holds experts, as bool `[num_ranks]`."""
        return by_rank(self)[:, 0] >= 0

    @property
    def missing(self) -> tuple[int, ...]:
        """The experts that have no slot, in ascending order."""
        return tuple(np.setdiff1d(np.arange(self.num_experts), self.slot_experts).tolist())

    def rank_load(self, load: ArrayLike) -> np.ndarray:
        """Computes each rank's load, with every expert's load split evenly over its replicas.

        Args:
          load: `[num_experts]`, each expert's tokens in any unit, such as `stats.expert_load`.

        Returns:
          Float64 `[num_ranks]`. The load of a missing expert falls on no rank.

        Raises:
          ValueError: If `load` has another shape, or holds a negative or non-finite number.
        """
        experts = by_rank(self)
        replicas = np.bincount(experts[experts >= 0], minlength=self.num_experts)
        shares = as_load(load, self.num_experts) / np.maximum(replicas, 1)
        return np.where(experts >= 0, shares[experts], 0).sum(axis=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the placement as versioned JSON.

        The write is atomic: a reader sees the old file or the new one, and never a part of either.

        Args:
          path: The file to write or replace.

        Raises:
          FileNotFoundError: If the file's folder does not exist.
        """
        path = Path(path)
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot save {path}: create the folder {path.parent} first")
        record = {
            "format": _FORMAT,
            "version": _VERSION,
            "num_experts": self.num_experts,
            "num_ranks": self.num_ranks,
            "slot_experts": self.slot_experts.tolist(),
        }
        # The draft has a unique name, since every host may save to a shared folder at once.
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _remove_old_drafts(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Placement":
        """Reads a placement from a file.

        Args:
          path: A file that `save` wrote.

        Returns:
          A placement equal to the one that was saved.

        Raises:
          ValueError: If the file is not a placement, is damaged, or is of a newer version.
        """
        record = _read_record(Path(path))
        if absent := [name for name in _FIELDS if name not in record]:
            raise _damaged(path, f"it has no {absent[0]!r}")
        slots = record["slot_experts"]
        # NumPy would take true for 1, and would pad every entry to the length of a long string.
        if not (isinstance(slots, list) and all(type(expert) is int for expert in slots)):
            raise _damaged(path, "slot_experts has dtypes other than int, or is no flat list")
        try:
            return cls(**{name: record[name] for name in _FIELDS})
        except (TypeError, ValueError) as error:
            raise _damaged(path, error) from error

    def __repr__(self) -> str:
        experts = np.array2string(
            self.slot_experts,
            max_line_width=10**6,
            separator=", ",
            formatter={"int": str},
            threshold=64,
            edgeitems=8,
        )
        return f"Placement({experts}, num_experts={self.num_experts}, num_ranks={self.num_ranks})"

    def __str__(self) -> str:
        digits, rank_digits = len(str(self.num_experts - 1)), len(str(self.num_ranks - 1))
        lines = [
            f"  rank {rank:>{rank_digits}}: "
            + ("dead" if row[0] < 0 else " ".join(f"{expert:>{digits}}" for expert in row))
            for rank, row in enumerate(by_rank(self))
        ]
        if len(lines) > 2 * _RANKS_AT_EACH_END:
            lines[_RANKS_AT_EACH_END:-_RANKS_AT_EACH_END] = ["  ..."]
        if self.missing:
            lines.append(f"  missing: {' '.join(map(str, self.missing))}")
        sizes = f"{self.num_experts} experts in {self.num_slots} slots on {self.num_ranks} ranks"
        return "\n".join([f"Placement of {sizes}", *lines])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Makes a notebook show one line for each rank."""
        printer.text(str(self))


def by_rank(placement: Placement) -> np.ndarray:
    """Returns the placement's `slot_experts` as `[num_ranks, slots_per_rank]`."""
    return placement.slot_experts.reshape(placement.num_ranks, -1)


def check_counts(**counts: object) -> None:
    """Raises ValueError unless every keyword argument is a positive integer within the limit."""
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name}={reprlib.repr(value)} must be an integer of at least 1")
        if value > _LARGEST_COUNT:
            raise ValueError(
                f"{name} is over the limit of {_LARGEST_COUNT:,}; check that it is meant"
            )


def as_load(load: ArrayLike, num_experts: int | None = None) -> np.ndarray:
    """Returns one layer's `load` as float64 `[num_experts]`, or raises if it is not a load."""
    values = np.asarray(load)
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(
            f"load must hold real numbers, not {values.dtype}; pass a step's stats.expert_load"
        )
    if values.ndim != 1 or not values.size or num_experts not in (None, values.size):
        raise ValueError(
            f"load has shape {list(values.shape)}; expected [{num_experts or 'E'}], one number "
            "for each expert of one layer"
        )
    values = values.astype(np.float64)
    if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise ValueError(
            f"load[{bad[0]}] is {values[bad[0]]}; a load must be finite and zero or more, "
            "such as a step's stats.expert_load"
        )
    return values


def _check_slot_experts(slot_experts: np.ndarray, num_experts: int, num_ranks: int) -> None:
    if slot_experts.ndim != 1 or not slot_experts.size or slot_experts.size % num_ranks:
        raise ValueError(
            f"slot_experts has shape {list(slot_experts.shape)}; expected a flat list with "
            f"equally many slots for each of the {num_ranks} ranks"
        )
    check_counts(num_slots=slot_experts.size)
    if slot_experts.dtype.kind not in "iu":
        raise TypeError(
            f"slot_experts has dtype {slot_experts.dtype}; use an integer dtype such as int32"
        )
    if (bad := slot_experts[(slot_experts < -1) | (slot_experts >= num_experts)]).size:
        raise ValueError(
            f"slot_experts holds {bad[0]}, but there are {num_experts} experts; "
            f"use ids from 0 to {num_experts - 1}, or -1 on a dead rank"
        )
    empty = slot_experts.reshape(num_ranks, -1) < 0
    if (partly := np.flatnonzero(empty.any(axis=1) & ~empty.all(axis=1))).size:
        raise ValueError(
            f"rank {partly[0]} has -1 in only some of its slots; fill a live rank with experts "
            "or replicas, and a dead rank with -1"
        )
    if empty.all():
        raise ValueError("every rank is dead; a placement needs at least one live rank")


def _remove_old_drafts(path: Path) -> None:
    """Removes the drafts of writers that were killed. A recent one may be another host's."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        with contextlib.suppress(OSError):
            if draft.stat().st_mtime < path.stat().st_mtime - _DRAFT_SECONDS:
                draft.unlink()


def _read_record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise _damaged(path, f"it is over the limit of {_MOST_BYTES:,} bytes")
    if sum(map(data.count, b"[{")) > _MOST_BRACKETS:
        raise _damaged(path, f"it is over the limit of {_MOST_BRACKETS} lists and objects")
    if data.count(b",") > 2 * _LARGEST_COUNT:
        raise _damaged(path, f"it is over the limit of {_LARGEST_COUNT:,} slots")
    try:
        record = json.loads(data.decode("utf-8"))
    except ValueError as error:
        raise _damaged(path, error) from error
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a placement; pass a file that Placement.save wrote")
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(path, f"its version is {reprlib.repr(version)}")
    if version > _VERSION:
        raise ValueError(
            f"{path} is a placement of version {reprlib.repr(version)}, and this jmoe reads up to "
            f"version {_VERSION}; upgrade jmoe"
        )
    return record


def _damaged(path: str | os.PathLike[str], cause: object) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}); plan the placement again and save it")
