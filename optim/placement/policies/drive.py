"""The compiled loop that passes the engine's placement and routing requests to the policies."""

from optim.placement.policies.baselines import place_at_random, place_by_wasp
from optim.placement.policies.cns import place_by_cns
from optim.placement.policies.packing import apply_sleep_limits, place_by_plan
from optim.placement.policies.paths import route_transfer
from optim.placement.policies.state import CNS, PLAN, RANDOM, WASP, Dispatcher
from simcore.arrays import Ints
from simcore.jit import NONE, jit_entry_point
from simcore.ledger import get_power_state
from simcore.services.engine import (
    PAUSED,
    ROUTE,
    advance_time,
    assign_task,
    can_host,
    get_pending_service,
    launch_job,
    send_transfer,
)
from simcore.services.state import Engine


@jit_entry_point
def run_engine(memory: list[Engine], dispatchers: list[Dispatcher], until_s: float) -> int:
    """Run until `until_s`, and return NONE. With a user-defined placer, stop at each job and return its service."""
    engine, dispatcher = memory[0], dispatchers[0]
    while True:
        request = advance_time(engine, until_s)
        if request == PAUSED:
            return NONE
        if request == ROUTE:
            route_transfer(engine, dispatcher)
            send_transfer(engine)
            continue
        if dispatcher.placer == RANDOM:
            place_at_random(engine, dispatcher)
        elif dispatcher.placer == WASP:
            place_by_wasp(engine, dispatcher)
        elif dispatcher.placer == CNS:
            place_by_cns(engine, dispatcher)
        elif dispatcher.placer == PLAN:
            place_by_plan(engine, dispatcher)
        else:
            return engine.jobs[engine.job].service
        launch_job(engine)


@jit_entry_point
def launch_on_servers(memory: list[Engine], servers: Ints) -> int:
    """Launch the due job on `servers`, and return NONE or the position of the first task with an invalid server."""
    engine = memory[0]
    for position in range(get_pending_service(engine).tasks):
        if not (0 <= servers[position] < engine.server_count and can_host(engine, position, servers[position])):
            return position
        assign_task(engine, position, servers[position])
    launch_job(engine)
    return NONE


@jit_entry_point
def apply_schedule_event(memory: list[Engine], dispatchers: list[Dispatcher], now_s: float) -> None:
    """Set the clock to `now_s`, and apply the dispatcher's ready flags to the hardware."""
    memory[0].now_s = now_s
    apply_sleep_limits(memory[0], dispatchers[0])


@jit_entry_point
def read_sleep_states(memory: list[Engine], states: Ints) -> None:
    """Write each server's current sleep state to `states`."""
    engine = memory[0]
    for server in range(engine.server_count):
        states[server] = get_power_state(engine.ledger, engine.ledger.devices[server], engine.now_s)
