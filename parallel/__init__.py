"""Expert parallelism: where experts live, and how rows travel to them and back."""

from jmoe.parallel.balancer import Balancer
from jmoe.parallel.eplb.planner import plan_placement
from jmoe.parallel.expert_parallel import ExpertParallel
from jmoe.parallel.placement import Placement
from jmoe.parallel.protocol import Dispatcher, Traffic
from jmoe.parallel.recovery import Survivors

__all__ = [
    "Balancer",
    "Dispatcher",
    "ExpertParallel",
    "Placement",
    "Survivors",
    "Traffic",
    "plan_placement",
]
