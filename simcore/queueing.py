"""Steady-state queueing formulas."""

import math

from joulery_values.arguments import convert_arguments


def compute_erlang_c(server_count: int, offered_load: float) -> float:
    """Return the probability of waiting in an M/M/c queue with `offered_load` erlangs.

    It uses the Erlang B recurrence, which cannot overflow.
    """
    if offered_load >= server_count:
        return 1.0
    blocking_probability = 1.0
    for count in range(1, server_count + 1):
        blocking_probability = offered_load * blocking_probability / (count + offered_load * blocking_probability)
    return blocking_probability / (1 - offered_load / server_count * (1 - blocking_probability))


@convert_arguments
def find_max_utilization(server_count: int, service_s: float, wait_s: float, risk: float) -> float:
    """Return the highest utilization at which an M/M/c queue meets a waiting time objective.

    Args:
        server_count: The number of servers, c.
        service_s: The mean service time in seconds.
        wait_s: The waiting time threshold in seconds.
        risk: The maximum fraction of arrivals that may wait longer than `wait_s`.
    """
    from scipy.optimize import brentq

    def compute_excess_risk(utilization: float) -> float:
        """Return the probability of a wait longer than `wait_s`, minus `risk`."""
        tail = math.exp(-server_count * (1 - utilization) * wait_s / service_s)
        return compute_erlang_c(server_count, server_count * utilization) * tail - risk

    return float(brentq(compute_excess_risk, 0.0, 1.0))
