"""One decision of `plan`, as a multiple-choice knapsack: the level of each running job and of each job to start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record

Choices = tuple[int | None, ...]  # an option index for each job, or None if it keeps waiting


class Option(NamedTuple):
    """One cap level that a job can use.

    Attributes:
        level: The index in the job's curve.
        held_w: The power that counts against the limit, in watts above the floor.
        gain_w: The value of the job's progress minus its power, in watts.
    """

    level: int
    held_w: float
    gain_w: float


@dataclass(frozen=True)
class Candidate:
    """A running or waiting job in the decision.

    Attributes:
        options: The levels that it can use.
        waiting: Whether it is waiting, and so may get no option.
        pool: The index of a waiting job's node type.
        nodes: The nodes that a waiting job needs. 0 for a running job, which already has them.
        reserved_w: The power that a waiting job reserves when it starts, in watts. 0 for a running job.
        current_option: The index of a running job's current option.
    """

    options: Sequence[Option]
    waiting: bool = False
    pool: int = 0
    nodes: int = 0
    reserved_w: float = 0.0
    current_option: int = 0


@dataclass(frozen=True)
class Problem:
    """The candidates of one decision, and the capacity that they share.

    Attributes:
        candidates: The jobs.
        headroom_w: The power available to these jobs now, in watts.
        reservable_w: The power available to new reservations, now and in every limit step that they overlap, in watts.
        free_nodes: The number of free nodes of each node type.
    """

    candidates: Sequence[Candidate]
    headroom_w: float
    reservable_w: float
    free_nodes: Sequence[int]

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)

    @property
    def current_choices(self) -> Choices:
        """The solution that changes nothing."""
        return tuple(None if job.waiting else job.current_option for job in self.candidates)
