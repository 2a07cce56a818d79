"""The two ways to scale a pool: a fixed series of commands, and a closed-loop controller."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from joulery_values.arguments import convert_arguments
from joulery_values.display import format_record
from simcore.arrays import Floats, Ints


@dataclass(frozen=True, init=False)
class Commands:
    """Server counts, each of which holds until the next. The first also holds before its time.

    Args:
        times_s: The time of each command in seconds: finite and strictly increasing. The warm-up has negative times.
        servers: The number of servers that each command requests.

    Raises:
        ValueError: If the shapes differ, `times_s` is invalid, or `servers` is not a non-negative integer.
    """

    times_s: Floats
    servers: Ints

    __repr__ = format_record

    @convert_arguments
    def __init__(self, times_s: ArrayLike, servers: ArrayLike) -> None:
        times_s, counts = np.array(times_s, float, ndmin=1), np.array(servers, float, ndmin=1)
        if times_s.ndim != 1 or times_s.shape != counts.shape or not times_s.size:
            raise ValueError(
                "times_s and servers must be non-empty vectors of equal length, but have the shapes "
                f"{times_s.shape} and {counts.shape}"
            )
        if not (np.isfinite(times_s).all() and (np.diff(times_s) > 0).all()):
            raise ValueError(
                f"times_s must be finite and increase strictly; got {np.array2string(times_s, threshold=8)}"
            )
        if not (np.isfinite(counts) & (counts >= 0) & (counts == counts.round())).all():
            raise ValueError(f"servers must be non-negative integers; got {np.array2string(counts, threshold=8)}")
        object.__setattr__(self, "times_s", times_s)
        object.__setattr__(self, "servers", counts.astype(np.int64))

    @classmethod
    def constant(cls, server_count: int) -> Commands:
        """Return the single command for `server_count` servers."""
        return cls([0.0], [server_count])

    @convert_arguments
    def sample_servers(self, times_s: ArrayLike) -> Ints:
        """Return the commanded number of servers at each of `times_s`."""
        return self.servers[np.maximum(np.searchsorted(self.times_s, times_s, side="right") - 1, 0)]


class Observation(NamedTuple):
    """The metrics that a controller reads at the end of an interval."""

    commanded_servers: int
    ready_servers: int  # the commanded servers that had booted before now, and so have metrics
    utilization: float  # the mean over the ready servers of their busy fraction in the interval, from 0 to 1


class Controller(Protocol):
    """A closed-loop scaler. It is called at each multiple of `interval_s` after the start of the warm-up."""

    @property
    def interval_s(self) -> float:
        """The control interval in seconds."""

    @property
    def initial_servers(self) -> int:
        """The number of servers that are ready at the start of the warm-up."""

    def decide(self, now_s: float, observation: Observation) -> int:
        """Return the number of servers to command at `now_s`."""
