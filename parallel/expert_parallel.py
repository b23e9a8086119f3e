"""The user's description of how a layer is spread over a mesh."""

import dataclasses
import math

from jax.sharding import Mesh

from jmoe.parallel.dispatch import AllToAll, Dispatcher, Local

_DISPATCHES = ("auto", "all_to_all")


@dataclasses.dataclass(frozen=True)
class ExpertParallel:
    """Spreads experts over one mesh axis, and tokens over that axis and the data axes.

    Rank r of `expert_axis` holds the r-th consecutive share of the experts. The router and a shared
    expert are replicated. The mesh's axes may be Explicit or Auto.

    Attributes:
      mesh: The devices.
      expert_axis: The axis that experts are sharded over.
      data_axes: Further axes that tokens are sharded over, and experts replicated over.
      dispatch: How tokens reach their experts: `"all_to_all"`, or `"auto"` to let jmoe choose.
    """

    mesh: Mesh
    expert_axis: str = "expert"
    _: dataclasses.KW_ONLY
    data_axes: tuple[str, ...] = ()
    dispatch: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, not {type(self.mesh).__name__}; "
                "make one with jax.make_mesh((jax.device_count(),), ('expert',))"
            )
        data_axes = (self.data_axes,) if isinstance(self.data_axes, str) else self.data_axes
        object.__setattr__(self, "data_axes", tuple(data_axes))
        axes = token_axes(self)
        for axis in axes:
            if axis not in self.mesh.axis_names:
                raise ValueError(
                    f"the mesh has no axis {axis!r}; choose from {self.mesh.axis_names}"
                )
            if axes.count(axis) > 1:
                raise ValueError(f"axis {axis!r} is named twice; give each axis one role")
        if self.dispatch not in _DISPATCHES:
            raise ValueError(f"unknown dispatch {self.dispatch!r}; choose from {_DISPATCHES}")


def token_axes(parallel: ExpertParallel) -> tuple[str, ...]:
    """The axes that tokens are sharded over, major to minor."""
    return (*parallel.data_axes, parallel.expert_axis)


def num_token_shards(parallel: ExpertParallel) -> int:
    """Into how many parts the tokens are cut."""
    return math.prod(parallel.mesh.shape[axis] for axis in token_axes(parallel))


def check_num_experts(parallel: ExpertParallel, num_experts: int) -> None:
    """Requires that every rank can hold as many experts as the others."""
    num_ranks = parallel.mesh.shape[parallel.expert_axis]
    if num_experts % num_ranks:
        raise ValueError(
            f"num_experts={num_experts} does not divide over the {num_ranks} ranks of mesh axis "
            f"{parallel.expert_axis!r}; give that axis {math.gcd(num_experts, num_ranks)} ranks "
            "and put the other devices in data_axes"
        )


def choose_dispatcher(parallel: ExpertParallel, num_experts: int) -> Dispatcher:
    """The dispatcher for experts that are sharded over the expert axis."""
    check_num_experts(parallel, num_experts)
    num_ranks = parallel.mesh.shape[parallel.expert_axis]
    if num_ranks == 1:
        return Local()
    return AllToAll(parallel.expert_axis, num_ranks, num_experts // num_ranks)
