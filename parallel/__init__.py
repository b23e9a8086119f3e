"""Expert parallelism: how rows travel to the ranks that hold their experts, and back."""

from jmoe.parallel.expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
