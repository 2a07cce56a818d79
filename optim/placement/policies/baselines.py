"""The placers that ignore the network: random, and WASP."""

from optim.placement.policies.state import Dispatcher, Pool, draw_index
from simcore.jit import INFINITE_TIME, NONE, jit_kernel
from simcore.services.engine import assign_task, can_host, get_pending_service
from simcore.services.state import Engine


@jit_kernel
def place_at_random(engine: Engine, dispatcher: Dispatcher) -> None:
    """Assign each task of the due job to a uniformly random eligible server."""
    service = get_pending_service(engine)
    for position in range(service.tasks):
        pool = dispatcher.pools[service.specs[position].pool]
        server = pool.servers[draw_index(dispatcher, pool.size)]
        while not can_host(engine, position, server):
            server = pool.servers[draw_index(dispatcher, pool.size)]
        assign_task(engine, position, server)


@jit_kernel
def place_by_wasp(engine: Engine, dispatcher: Dispatcher) -> None:
    """Assign each task to the least loaded server of an active set that scales with the load.

    The other servers remain idle, and so enter sleep states.
    """
    service = get_pending_service(engine)
    for position in range(service.tasks):
        pool = dispatcher.pools[service.specs[position].pool]
        server, tasks_per_core = _find_least_loaded(engine, pool, position)
        while server == NONE:
            pool.active_count += 1
            server, tasks_per_core = _find_least_loaded(engine, pool, position)
        assign_task(engine, position, server)
        if tasks_per_core > dispatcher.max_tasks_per_core:
            pool.active_count = min(pool.active_count + 1, pool.size)
        elif tasks_per_core < dispatcher.max_tasks_per_core / 2:
            pool.active_count = max(pool.active_count - 1, 1)


@jit_kernel
def _find_least_loaded(engine: Engine, pool: Pool, position: int) -> tuple[int, float]:
    """Return the least loaded active server that may host a task, and the active set's tasks per core."""
    best, min_load, task_count, core_count = NONE, INFINITE_TIME, 0, 0
    for index in range(pool.active_count):
        server = engine.servers[pool.servers[index]]
        task_count += server.tasks
        core_count += server.cores
        if server.tasks < min_load * server.cores and can_host(engine, position, pool.servers[index]):
            best, min_load = pool.servers[index], server.tasks / server.cores
    return best, task_count / core_count
