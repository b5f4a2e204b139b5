"""Looking at graphs and plans, and finding faults and time in them. See docs/debugging.md."""

from hetu_bn.debug.dead import DeadLayer
from hetu_bn.debug.dot import draw, to_dot
from hetu_bn.debug.health import HealthReport, LayerHealth, batch_norm_health
from hetu_bn.debug.logs import log_to_tensorboard
from hetu_bn.debug.statistics import recompute_running_statistics
from hetu_bn.debug.tables import summary
from hetu_bn.debug.timing import Profile, Timing, profile
from hetu_bn.debug.watching import watch

__all__ = [
    "DeadLayer",
    "HealthReport",
    "LayerHealth",
    "Profile",
    "Timing",
    "batch_norm_health",
    "draw",
    "log_to_tensorboard",
    "profile",
    "recompute_running_statistics",
    "summary",
    "to_dot",
    "watch",
]
