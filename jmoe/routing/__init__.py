"""Routing methods: from a router's logits to each token's experts and weights."""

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
