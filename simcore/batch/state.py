"""The batch engine's state. Policies may read all of it except `Engine.runtime_s`; only the engine writes it.

Work is measured in seconds at the highest cap. Reservations, loads and headroom are in watts above the floor, which is
the machine's power with no job running and with nodes asleep if they can sleep.
"""

from typing import Annotated

from simcore.batch.headroom import MAX_STEPS, HeadroomTree
from simcore.batch.limits import MAX_NODES as MAX_NODES
from simcore.events import EventQueue
from simcore.linked_list import LinkedList

MAX_JOBS = 4_000_000
MAX_POOLS = 8
MAX_CURVES = 1 << 14
MAX_LEVELS = 16
# A job causes up to four samples: at its arrival, boot completion, completion, and the suspension of its nodes.
MAX_POWER_SAMPLES = 4 * MAX_JOBS + MAX_STEPS + MAX_POOLS

# Watts are rounded down to multiples of this, so that their sums are exact and the limit needs no tolerance.
POWER_QUANTUM_W = 2.0**-24
MAX_WATTS = 2.0**28

UNSUBMITTED, WAITING, BOOTING, RUNNING, DONE, REJECTED = range(6)


class Level:
    """An application's power and relative speed at one power cap."""

    cap_w: float
    power_w: float  # of one node
    speed: float


class Curve:
    """The levels of one application."""

    count: int
    levels: Annotated[list[Level], MAX_LEVELS]  # in order of increasing cap


class IdleGroup:
    """Nodes that became idle at the same time."""

    nodes: int
    since_s: float


class Pool:
    """The nodes of one type."""

    nodes: int
    free: int
    awake: int  # number of free nodes that are awake
    idle_w: float
    base_w: float  # one node's contribution to the floor
    boot_w: float
    boot_s: float
    sleep_after_s: float
    oldest_group: int  # head of the ring buffer of awake idle groups
    idle_group_count: int
    idle_groups: Annotated[list[IdleGroup], MAX_NODES]


class Job:
    """A job's request, reservation and progress."""

    nodes: int
    pool: int
    curve: int
    after: int  # indices of its neighbours in the queue
    before: int
    phase: int
    limit_s: float
    scale: float  # factor on its curve's power
    submit_s: float
    slot: int  # index in Engine.running
    level: int
    reserved_level: int  # the level that it can always return to, and its slowest allowed level
    last_step: int  # the last limit step that it can reach at that level
    due_s: float  # its latest completion time
    reserved_w: float  # watts reserved until due_s
    boot_w: float  # its power until start_s
    start_s: float
    since_s: float  # last update of the next three totals; its completion time once it is done
    done_s: float  # completed work
    energy_j: float
    cap_ws: float  # time integral of its cap


class PowerSample:
    """The total power from `time_s` until the next sample."""

    time_s: float
    total_w: float


class Engine:
    """The complete state of a batch simulation."""

    now_s: float
    step: int
    step_count: int
    job_count: int
    pool_count: int
    arrived: int
    queue: LinkedList  # in order of arrival
    waiting: int
    running_count: int
    floor_w: float
    capacity_w: float  # current limit minus the floor
    reserved_w: float
    load_w: float  # watts allocated to the jobs at their current levels
    power_w: float  # actual power of the jobs, which can be below load_w while nodes boot
    # The events at the current time.
    first_new: int  # index of the first job that arrived
    ended_count: int
    has_capacity_event: bool  # whether any event other than an arrival occurred
    sample_count: int
    pools: Annotated[list[Pool], MAX_POOLS]
    curves: Annotated[list[Curve], MAX_CURVES]
    jobs: Annotated[list[Job], MAX_JOBS]
    runtime_s: Annotated[list[float], MAX_JOBS]
    running: Annotated[list[int], MAX_NODES]
    ended: Annotated[list[int], MAX_NODES]
    step_s: Annotated[list[float], MAX_STEPS]  # INFINITE_TIME for padding leaves
    limit_tree: HeadroomTree  # the limit minus the floor
    headroom_tree: HeadroomTree  # the limit minus the floor and the reservations
    events: EventQueue  # each job's boot completion or end
    samples: Annotated[list[PowerSample], MAX_POWER_SAMPLES]
