"""Expert parallelism: how rows travel to the ranks that hold their experts, and back."""

from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.parallel.placement import Placement

__all__ = ["ExpertParallel", "Placement"]
