"""The state that the compiled policies keep between decisions."""

from typing import Annotated

import numpy as np

from simcore.cluster import MAX_CARDS, MAX_SERVERS, MAX_SWITCHES
from simcore.jit import draw_uniform, jit_kernel
from simcore.sharing import MAX_LINKS
from simcore.system import MAX_POOLS

RANDOM, WASP, CNS, PLAN, USER = range(5)  # placers
SHORTEST, ELASTIC, LIGHTEST, PLANNED = range(4)  # routers


class Pool:
    """The servers on which a role may run, in order of preference."""

    size: int
    active_count: int  # WASP and `plan` assign tasks to this prefix of `servers`
    servers: Annotated[list[int], MAX_SERVERS]
    # The `plan` policy
    planned_count: int  # the prefix of `servers` that the period's placement provides
    period_max_count: int  # the maximum of `active_count` in this period
    recent_max_count: int  # the maximum of `active_count` since spare servers were last released
    deadline_s: float  # the minimum over its services
    next_resize_s: float
    needs_next: Annotated[list[bool], MAX_SERVERS]  # by index in `servers`: alone in its rack without the next server
    is_active: Annotated[list[bool], MAX_SERVERS]  # by server
    ring_next: Annotated[list[int], MAX_SERVERS]  # by server: its successor in its rack's ring


class RackCandidates:
    """The two servers of minimum weight in a rack for one endpoint of a transfer.

    The second is needed when the other endpoint takes the first.
    """

    best: int
    best_weight: float
    second: int
    second_weight: float
    exit_offset: int  # in `Engine.exits`, of the rack's links towards the other endpoint
    min_exit_weight: float  # cached minimum over those links


class PairSearch:
    """CNS's search for the servers of two linked tasks, or of one task."""

    parent: int  # position of the sending task, or NONE
    child: int
    size_bytes: float
    max_delay_s: float
    include_all: bool  # whether sleeping and full servers are searched too
    min_source_weight: float  # lower bounds on the weights of the two endpoints
    min_target_weight: float
    weight: float  # of the best pair so far
    source: int  # its servers
    target: int


class SlowestFlow:
    """The flow that finishes last on a link, cached for one revision of the link."""

    revision: np.int64
    due_s: float
    rate: float


class SearchNode:
    """One switch in a path search."""

    search_id: np.int64  # of the last search that visited it
    weight: float  # of the best path to it
    link: int  # the last link of that path


class Dispatcher:
    """The parameters and the working state of one simulation's placer and router."""

    placer: int
    router: int
    max_tasks_per_core: float  # at which a server counts as full
    queue_delay_fraction: float  # of a job's slack that one queue may consume; for `plan`, of its deadline
    seed: np.int64
    draw_count: np.int64
    pools: Annotated[list[Pool], MAX_POOLS]
    # Path searches
    search_id: np.int64
    nodes: Annotated[list[SearchNode], MAX_SWITCHES]
    frontier: Annotated[list[int], MAX_SWITCHES]
    slowest_flows: Annotated[list[SlowestFlow], MAX_LINKS]
    min_ingress_byte_j: float  # lower bound on the weight of a byte on a link into a rack
    min_path_byte_j: float  # lower bound on the weight of a byte on a path between two racks
    # CNS
    min_run_w: float  # lower bound on the weight of one second of work on a server
    min_endpoint_byte_j: float  # lower bound on the weight of a byte at either endpoint of a transfer
    min_rack_w: float  # lower bound on the weight of one second on the cable of a server
    pair: PairSearch
    has_sleeping_server: bool  # whether a search has weighed one since `awake` was last updated
    awake_count: int
    awake: Annotated[list[int], MAX_SERVERS]  # the servers that were assigned a task and not since observed asleep
    is_awake: Annotated[list[bool], MAX_SERVERS]  # by server: whether it is in `awake`
    candidate_count: int
    candidates: Annotated[list[int], MAX_SERVERS]  # the used servers, and the next two of each range of identical ones
    identical_end: Annotated[list[int], MAX_SERVERS]  # by server: the exclusive end of its range of identical servers
    is_candidate: Annotated[list[bool], MAX_SERVERS]
    searched: Annotated[list[int], MAX_SERVERS]  # scratch space: the servers of the current search
    rack_servers: Annotated[list[int], MAX_SERVERS]  # all servers, sorted by rack
    rack_starts: Annotated[list[int], MAX_SWITCHES + 1]  # by rack: the start of its range in `rack_servers`
    rack_count: int
    racks: Annotated[list[int], MAX_SWITCHES]  # the racks whose targets the current search has weighed
    rack_search_id: Annotated[list[np.int64], MAX_SWITCHES]
    sources: Annotated[list[RackCandidates], MAX_SWITCHES]
    targets: Annotated[list[RackCandidates], MAX_SWITCHES]
    # The `plan` policy
    pool_count: int
    ring_tail: Annotated[list[int], MAX_SWITCHES]  # scratch space, by rack
    server_ready: Annotated[list[bool], MAX_SERVERS]
    usable_s: Annotated[list[float], MAX_SERVERS]  # when a server that was activated from deep sleep is awake
    server_sleep_limit: Annotated[list[int], MAX_SERVERS]  # the deepest state that it may enter while it is ready
    card_sleep_limit: Annotated[list[int], MAX_CARDS]
    card_count: int
    card_ready: Annotated[list[bool], MAX_CARDS]


@jit_kernel
def draw_index(dispatcher: Dispatcher, count: int) -> int:
    """Draw a uniformly random index in [0, count)."""
    dispatcher.draw_count += 1
    return int(draw_uniform(dispatcher.seed, dispatcher.draw_count) * count)
