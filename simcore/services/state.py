"""The services engine's state. Policies read it; only the engine writes it."""

from typing import Annotated

import numpy as np

from simcore.cluster import MAX_CABLES, MAX_CARDS, MAX_EXITS, MAX_SERVERS, MAX_SWITCHES, MAX_TYPES
from simcore.events import MAX_EVENTS, EventQueue
from simcore.jobs import MAX_TASKS, MAX_TRANSFERS
from simcore.ledger import Ledger
from simcore.linked_list import LinkedList
from simcore.sharing import MAX_FLOWS, Network
from simcore.system import MAX_SERVICES

MAX_LIVE_TASKS = MAX_EVENTS // 2 - 1
MAX_ARRIVALS = 1 << 16
ROUTE_BLOCK_BITS = 4  # a block of the routing table has the entries of 16 switches for one rack
_MAX_ROUTE_BLOCKS = MAX_SWITCHES * ((MAX_SWITCHES >> ROUTE_BLOCK_BITS) + 1)

# Latencies are counted in bins that are 0.1% wide, from a microsecond to four months.
MIN_LATENCY_S = 1e-6
BINS_PER_E = 1000
LATENCY_BINS = 30 * BINS_PER_E


class Server:
    """One server and its load. Its ledger device and its cable have the same index."""

    rack: int
    type_index: int  # index of its server type
    pools: int  # bit mask of the pools that contain it
    cores: int
    busy: int  # busy core count
    queue: LinkedList  # of tasks whose inputs have arrived
    tasks: int  # number of assigned, unfinished tasks
    work_s: float  # total nominal run time of those tasks
    sending_bytes: float  # bytes that remain to be sent
    receiving_bytes: float  # bytes that remain to be received
    speed: float
    nic_rate: float
    peak_w: float
    core_w: float  # power of one busy core
    path_ready_s: float  # while it has work: the time from which its path to the core is powered


class Cable:
    """A cable, whose ports at both ends form one ledger device."""

    device: int
    cards: Annotated[list[int], 2]  # at each end; NONE at a server
    switches: Annotated[list[int], 2]
    low_traffic_since_s: float  # time since which its flow count has been low enough for its timer to run


class Card:
    """A line card."""

    device: int
    chassis: int  # ledger device index of its chassis
    active_w: float  # power of its switch's chassis with one active card
    off_state: int  # index of its deepest state
    sleep_limit: int  # the deepest state that the policy allows
    path_users: int  # reference count of the paths to the core that keep it powered
    powered_s: float  # while it has path users: the end of its wake-up


class Switch:
    """A switch. Only a rack has servers."""

    uplink: int  # its entry of Cluster.uplinks
    working_servers: int  # number of its servers that have a task or a transfer
    path_ready_s: float  # while it has working servers: the time from which its path to the core is powered


class TaskSpec:
    """The static description of one task of a service's job."""

    run_s: float
    max_speed: float
    pool: int
    first_input: int  # start of its range in ServiceSpec.edges
    inputs: int
    first_output: int  # start of its range in ServiceSpec.outputs
    outputs: int
    sent_bytes: float
    children_s: float  # run time of its children that share its pool
    total_s: float  # run time of all its scored instances


class EdgeSpec:
    """A transfer between two task positions of a service's job."""

    source: int
    target: int
    size_bytes: float
    min_transfer_s: float


class ServiceSpec:
    """The task graph of a service's job."""

    tasks: int
    spread: bool
    exponential: bool
    jitter: float
    deadline_factor: float
    slack_s: float
    specs: Annotated[list[TaskSpec], MAX_TASKS]  # in topological order
    edges: Annotated[list[EdgeSpec], MAX_TRANSFERS]  # sorted by target
    outputs: Annotated[list[int], MAX_TRANSFERS]  # indices of edges, sorted by source


class LatencyStats:
    """The latency statistics of one service's scored jobs."""

    jobs: np.int64
    missed: np.int64
    total_latency_s: float
    max_deadline_ratio: float  # maximum of latency / deadline
    bins: Annotated[list[np.int64], LATENCY_BINS]


class Job:
    """A job in flight."""

    arrival_s: float
    deadline_s: float  # relative to arrival_s
    service: int
    unfinished: int
    next_free: int


class Task:
    """A task in flight. The tasks of job `j` start at index `j * stride`."""

    run_s: float
    end_s: float  # before it runs: its earliest possible end, relative to its job's arrival
    running: bool
    job: int
    position: int
    server: int
    pending_inputs: int
    before: int  # neighbours in its server's queue
    after: int


class Transfer:
    """A transfer in flight. Its flow has the same index."""

    size_bytes: float
    start_s: float
    started: bool
    source: int  # server index
    target: int  # task index
    next_free: int


class Arrival:
    """A job arrival that is buffered for the engine."""

    time_s: float
    service: int


class Engine:
    """The complete state of a services simulation."""

    now_s: float
    seed: np.int64
    admitted: np.int64
    overflowed: bool
    stride: int
    blocks_per_rack: int  # in `route_blocks`
    server_count: int
    wake_above_flows: int
    quiet_below_flows: int
    # The pending decision: a job to place, or a transfer to route.
    job: int
    transfer: int
    choice: Annotated[list[int], MAX_TASKS]  # the server of each of the job's tasks, NONE until assigned
    sender: int  # the finished task whose outputs are being sent
    sent: int  # number of its outputs already sent
    # The high-water marks of the job and transfer slots, and the heads of their free lists.
    job_slot_count: int
    free_job: int
    used_transfer_slots: int  # slots of `transfers` that have ever been allocated
    free_transfer: int
    next_arrival: int
    arrival_count: int
    started_core_s: Annotated[list[float], MAX_TYPES]  # by server type: total run time of all started tasks
    done_core_s: Annotated[list[float], MAX_TYPES]  # the part of it that had elapsed at the last ledger read
    arrivals: Annotated[list[Arrival], MAX_ARRIVALS]
    services: Annotated[list[ServiceSpec], MAX_SERVICES]
    latency_stats: Annotated[list[LatencyStats], MAX_SERVICES]
    servers: Annotated[list[Server], MAX_SERVERS]
    cables: Annotated[list[Cable], MAX_CABLES]
    cards: Annotated[list[Card], MAX_CARDS]
    switch_states: Annotated[list[Switch], MAX_SWITCHES]
    # The offsets of Cluster.routes. Most blocks are equal in a regular topology, and are stored once to fit the cache.
    route_blocks: Annotated[list[int], _MAX_ROUTE_BLOCKS]  # by rack and block: its start in `route_offsets`
    route_offsets: Annotated[list[int], _MAX_ROUTE_BLOCKS << ROUTE_BLOCK_BITS]
    exits: Annotated[list[int], MAX_EXITS]  # next_hops of Cluster.routes
    exit_heads: Annotated[list[int], MAX_EXITS]  # the target switch of each of those links
    jobs: Annotated[list[Job], MAX_LIVE_TASKS]
    tasks: Annotated[list[Task], MAX_LIVE_TASKS]
    transfers: Annotated[list[Transfer], MAX_FLOWS]
    queue: EventQueue
    ledger: Ledger
    network: Network
