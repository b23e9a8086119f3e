"""The ring of stages through which a producer warpgroup hands operands to the consumers.

A tile of the output takes several steps, each of which multiplies one slice along K. The producer
copies a step's operands into a stage, which is one set of buffers in shared memory, and the
consumers multiply them. The stages form a ring, so that the producer can run ahead. Steps are
counted across all the tiles of a thread block, so the next tile's operands arrive during the
current tile's epilogue.

Step s uses stage `s % num_stages`. Two kinds of barrier hand each stage back and forth:

    producer: `Ring.fill`                     each consumer: `Ring.wait`, `Ring.release`

    wait on `empty[stage]` <----------------------------+
      (except on the first lap)                         |
    start the TMA copies, which                         |
      arrive on `full[stage]` ----> wait on `full[stage]`
                                    run the wgmmas, and wait until they have read the stage
                                    arrive on `empty[stage]`

A barrier completes when all its arrivals are in, and then starts over for the next lap. A waiter
tells the laps apart only by their parity, so it must wait for every completion exactly once. That
is why the producer and the consumers must take exactly the same steps. Three choices vary this:

- With `ping_pong`, a consumer takes the steps of only every other tile. So each consumer has `full`
  barriers of its own, and a stage is released by its one reader.
- With `multicast`, each thread block of a pair loads half of the lhs into the stages of both. So a
  release arrives in both, and `empty` completes when the consumers of both are done.
- With `gather`, the producer's own threads copy rows, and it arrives on `full` once more for them.

Ordinary loads and stores reach shared memory through the generic proxy, while TMA and wgmma use the
async proxy. The barriers do not order one proxy against the other. A warpgroup therefore needs the
fence `plgpu.commit_smem` after its own reads or writes of a buffer, before TMA or a wgmma uses it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas_kernels.base import Ref
from jmoe.pallas_kernels.gpu.chips import CHIPS
from jmoe.pallas_kernels.gpu.launch import PAIR_AXIS, PyTree, Shared, sync_warps
from jmoe.pallas_kernels.gpu.tiles import Buffer
from jmoe.pallas_kernels.hopper import gather
from jmoe.pallas_kernels.tuning import Choices

SHARED_MEMORY = CHIPS[90].shared_memory


class Copy(NamedTuple):
    """A TMA copy from global memory into a stage.

    Attributes:
      is_lhs: Whether both thread blocks of a pair need the same copy.
    """

    source: Ref
    destination: Shared
    is_lhs: bool = False


Loads = list[Copy | gather.Rows]


@dataclasses.dataclass(frozen=True)
class RingType:
    """All that is static about a ring.

    A stage may be split into parts, each with its own `full` barrier, so that a consumer can start
    on the first part while the others are still on their way. It is always released as a whole.

    Attributes:
      stage: The lhs buffer and the rhs buffer of one stage.
      num_stages: The length of the ring.
      copies_per_part: For each part of a stage, the number of TMA copies that fill it. Gathered
        rows belong to the first part.
      num_consumers: The number of consumer warpgroups, one or two.
      choices: The kernel's choices, all of which fit it.
    """

    stage: list[Buffer]
    num_stages: int
    copies_per_part: tuple[int, ...]
    num_consumers: int
    choices: Choices

    def scratch(self) -> PyTree:
        """Returns what to allocate for the fields of `Ring` from `lhs` to `empty`."""
        choices, (first, *others) = self.choices, self.copies_per_part
        num_turns = self.num_consumers if choices.ping_pong else 1
        full = [
            plgpu.Barrier(num_arrivals=count, num_barriers=num_turns * self.num_stages)
            for count in (first + choices.gather, *others)
        ]
        sizes = {"num_arrivals": self.num_consumers // num_turns, "num_barriers": self.num_stages}
        empty = (
            plgpu.ClusterBarrier(collective_axes=(PAIR_AXIS,), **sizes)
            if choices.multicast
            else plgpu.Barrier(**sizes)
        )
        return *(buffer.repeated(self.num_stages) for buffer in self.stage), full, empty


@dataclasses.dataclass(frozen=True)
class Ring:
    """The stages of one thread block, with their barriers.

    Attributes:
      type: The sizes.
      is_interpreted: Whether the kernel runs in the interpreter.
      lhs: The buffers of the lhs, `[num_stages, ...]`.
      rhs: The buffers of the rhs, `[num_stages, ...]`.
      full: For each part, the barriers that complete when its loads have landed.
      empty: Barriers `[num_stages]` that complete when every reader has released the stage.
      turn: With `ping_pong`, the consumer whose tile this is.
    """

    type: RingType
    is_interpreted: bool
    lhs: Shared
    rhs: Shared
    full: list[Ref]
    empty: Ref
    turn: Array | int = 0

    def fill(
        self, first: Array, count: Array, loads: Callable[[Array, Shared, Shared], Loads]
    ) -> None:
        """In the producer, starts the loads of `count` steps, each as soon as its stage is free.

        A step's gathered rows are announced only after the next step's have been started, so that
        two are in flight. A consumer may release a step only once it has the next, so that needs
        three stages.

        Args:
          first: The thread block's step at which to begin.
          count: The number of steps.
          loads: Maps a step's index from 0, and its stage's lhs and rhs buffers, to its loads. The
            copies are in the order of the parts.
        """
        gathers = self.type.choices.gather

        @pl.loop(0, count)
        def _(k: Array) -> None:
            step = first + k
            stage = self._stage(step)
            pl.when(step >= self.type.num_stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
            self._start(step, loads(k, self.lhs.at(stage), self.rhs.at(stage)))
            if gathers:
                pl.when(k > 0)(lambda: self._announce_rows(step - 1, later_steps=1))

        if gathers:
            pl.when(count > 0)(lambda: self._announce_rows(first + count - 1, later_steps=0))

    def drain(self, num_steps: Array) -> None:
        """In the producer, waits for the last release of each stage that was used.

        No `fill` follows those releases, and a kernel must not end with a completion unawaited. In
        a pair, this also keeps a thread block alive while the other can still arrive in it.
        """

        @pl.loop(0, jnp.minimum(num_steps, self.type.num_stages))
        def _(stage: Array) -> None:
            plgpu.barrier_wait(self.empty.at[stage])

    def wait(self, step: Array, part: int = 0) -> tuple[Ref, Ref]:
        """In a consumer, waits until one part of a step's stage is full, and returns lhs and rhs.

        Each consumer must wait once for every part of every step of its tiles.
        """
        plgpu.barrier_wait(self._full(step, part))
        stage = self._stage(step)
        return self.lhs.ref.at[stage], self.rhs.ref.at[stage]

    def release(self, step: Array) -> None:
        """In a consumer, lets the producer overwrite a step's stage.

        Every wgmma of this consumer that reads the stage must have finished. If the consumer also
        read the stage with ordinary loads, `plgpu.commit_smem` must have followed those.
        """
        if self.type.choices.multicast:
            # Only the first warp arrives on a pair's barrier, so it waits for the other three.
            sync_warps(self.is_interpreted)
        plgpu.barrier_arrive(self.empty.at[self._stage(step)])

    def _start(self, step: Array, loads: Loads) -> None:
        parts = [part for part, n in enumerate(self.type.copies_per_part) for _ in range(n)]
        for copy, part in zip((x for x in loads if isinstance(x, Copy)), parts, strict=True):
            pair = PAIR_AXIS if self.type.choices.multicast and copy.is_lhs else None
            barrier = self._full(step, part)
            plgpu.copy_gmem_to_smem(
                copy.source, copy.destination.tma, barrier, collective_axes=pair
            )
        if rows := [x for x in loads if isinstance(x, gather.Rows)]:
            gather.start(rows, self.is_interpreted)

    def _announce_rows(self, step: Array, *, later_steps: int) -> None:
        gather.wait(later_steps, self.is_interpreted)
        plgpu.commit_smem()  # The rows came through the generic proxy, and a wgmma will read them.
        plgpu.barrier_arrive(self._full(step, 0))

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.type.num_stages)

    def _full(self, step: Array, part: int) -> Ref:
        return self.full[part].at[self.turn * self.type.num_stages + self._stage(step)]
