"""Routing methods, which turn a router's logits into each token's experts and their weights.

A routing method is a function from logits `[T, E]` to a `jmoe.Routing`, for T tokens and E experts.
Each of a token's k choices is an assignment, and an assignment with the id -1 is empty.

- `protocol.py`: `Routing`, and how the layer calls a routing method.
- `top_k.py`: `TopK`, which nearly every published model uses.
- `sparse_mixer.py`: `SparseMixer`.
- `batchwise.py`: `Sinkhorn` and `ExpertChoice`, which look at the whole batch.
- `fixed.py`: `Hash`, `Static` and `LoadBalanced`, which choose experts without the logits.
- `steps.py`: the base class and the steps that the built-in methods share.
- `gradient_check.py`: the warning for weights through which a router cannot learn.
- `ranking.py`: top-k and an expert's order of arrival, by counting in place of sorting.
- `capacity.py`: the optional limit on an expert's assignments.
- `stats.py`: `MoEStats`, with each expert's load and the auxiliary losses.
"""

from jmoe.routing.batchwise import ExpertChoice, Sinkhorn
from jmoe.routing.fixed import Hash, LoadBalanced, Static
from jmoe.routing.protocol import RoutingMethod
from jmoe.routing.sparse_mixer import SparseMixer
from jmoe.routing.top_k import TopK

__all__ = [
    "ExpertChoice",
    "Hash",
    "LoadBalanced",
    "RoutingMethod",
    "Sinkhorn",
    "SparseMixer",
    "Static",
    "TopK",
]
