"""The paper's two queueing formulas, callable from compiled code and from Python."""

import math

from simcore import queueing
from simcore.jit import jit_entry_point, jit_kernel

compute_erlang_c = jit_kernel(queueing.compute_erlang_c)


@jit_entry_point
def mmc_wait_s(arrivals_per_s: float, server_count: int, service_s: float) -> float:
    """Return the mean wait in seconds of an M/M/c queue (Eq. 8), or infinity if it is overloaded."""
    offered_load = arrivals_per_s * service_s
    if offered_load >= server_count:
        return math.inf
    return compute_erlang_c(server_count, offered_load) * service_s / (server_count - offered_load)


@jit_entry_point
def mdc_response_s(arrivals_per_s: float, server_count: int, service_s: float) -> float:
    """Return the mean response time in seconds of an M/D/c queue: Kimura's approximate wait plus service (Eq. 5)."""
    wait_s = mmc_wait_s(arrivals_per_s, server_count, service_s)
    if server_count > 1 and 0 < wait_s < math.inf:
        offered_load = arrivals_per_s * service_s
        f = (
            (1 - offered_load / server_count)
            * (server_count - 1)
            * (math.sqrt(4 + 5 * server_count) - 2)
            / (16 * offered_load)
        )
        wait_s *= 1 - f * math.expm1(-(server_count - 1) / ((server_count + 1) * f))
    return service_s + wait_s / 2
