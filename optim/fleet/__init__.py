"""Controllers that choose the number of servers in a pool, and the interface for a user's own."""

from optim.fleet.custom import PoolView, ScalingPolicy

__all__ = ["PoolView", "ScalingPolicy"]
