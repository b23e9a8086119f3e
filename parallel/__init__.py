"""Expert parallelism: where experts live, and how rows travel to them and back."""

from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.parallel.placement import Placement
from jmoe.parallel.protocol import Dispatcher, Traffic

__all__ = ["Dispatcher", "ExpertParallel", "Placement", "Traffic"]
