"""The batch and the config that the layer's tests share, so that they share compilations too."""

import numpy as np
from helpers import normal

X = normal(3, 7, 48)  # Three sequences of seven tokens.
MASK = np.arange(7) < np.array([[7], [4], [0]])  # One is whole, one padded and one all padding.
# Every optional part of a layer at once.
EVERYTHING = {
    "expert_bias": True,
    "router_bias": True,
    "selection_bias": True,
    "shared_intermediate_size": 12,
    "shared_gate": True,
    "num_zero_experts": 2,
    "capacity_factor": 1.0,
}
