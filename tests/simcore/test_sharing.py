"""Tests of max-min fair link sharing against hand calculations, SimGrid and progressive filling."""

import json

import numpy as np
import pytest

from simcore.events import EventQueue, peek_time_s, pop_event
from simcore.jit import NONE, allocate_record, jit_entry_point
from simcore.sharing import MAX_EXACT_FLOWS, MAX_SLACK, Network, handle_flow_event, rebalance_links, start_flow


@jit_entry_point
def _replay_flows(networks, queues, starts_s, sizes, ends_s, peak_utilization):
    network, queue, next_flow = networks[0], queues[0], 0
    while next_flow < len(starts_s) or queue.size:
        if next_flow < len(starts_s) and starts_s[next_flow] <= peek_time_s(queue):
            now_s = starts_s[next_flow]
            start_flow(network, queue, next_flow, sizes[next_flow], now_s)
            next_flow += 1
        else:
            now_s = peek_time_s(queue)
            flow = pop_event(queue)
            if handle_flow_event(network, queue, flow, now_s):
                ends_s[flow] = now_s
        rebalance_links(network, queue, now_s)
        for index in range(len(peak_utilization)):
            peak_utilization[index] = max(
                peak_utilization[index], network.links[index].load / network.links[index].capacity
            )


def simulate_finish_times(capacities, flows):
    """Return each flow's finish time. `flows` are (start_s, size_bytes, links) tuples, sorted by start time."""
    networks, queues = allocate_record(Network), allocate_record(EventQueue)
    links = networks[0]["links"][: len(capacities)]
    links["capacity"], links["level"], links["first"] = capacities, capacities, NONE
    for index, (_, _, route) in enumerate(flows):
        flow = networks[0]["flows"][index]
        flow["event"], flow["length"], flow["hops"]["link"][: len(route)] = index, len(route), route
    starts_s, sizes = np.array([flow[:2] for flow in flows], float).T.copy()
    ends_s, peak_utilization = np.zeros(len(flows)), np.zeros(len(capacities))
    _replay_flows(networks, queues, starts_s, sizes, ends_s, peak_utilization)
    assert peak_utilization.max() <= 1 + 1e-9, "a link's load exceeded its capacity"
    return ends_s


def solve_progressive_filling(capacities, flows):
    """Return the reference finish times, recomputing all rates by progressive filling at every event."""
    starts_s, remaining_bytes = np.array([flow[:2] for flow in flows], float).T.copy()
    incidence = np.array([np.isin(np.arange(len(capacities)), flow[2]) for flow in flows], float)
    ends_s, now_s = np.full(len(flows), np.inf), 0.0
    while np.isinf(ends_s).any():
        is_unsaturated, rates = (starts_s <= now_s) & np.isinf(ends_s), np.zeros(len(flows))
        while is_unsaturated.any():
            with np.errstate(divide="ignore", invalid="ignore"):
                increments = np.where(
                    is_unsaturated @ incidence > 0,
                    (capacities - rates @ incidence) / (is_unsaturated @ incidence),
                    np.inf,
                )
            rates[is_unsaturated] += increments.min()
            is_unsaturated &= incidence[:, increments.argmin()] == 0
        next_s = min([*(now_s + remaining_bytes[rates > 0] / rates[rates > 0]), *starts_s[starts_s > now_s]])
        remaining_bytes -= rates * (next_s - now_s)
        ends_s[(rates > 0) & (remaining_bytes < 1e-9)] = now_s = next_s
    return ends_s


def build_random_flows(seed, flow_count, link_count, span_s):
    rng = np.random.default_rng(seed)
    routes = [rng.choice(link_count, rng.integers(1, 4), replace=False) for _ in range(flow_count)]
    flows = list(zip(np.sort(rng.uniform(0, span_s, flow_count)), rng.uniform(1, 10, flow_count), routes, strict=True))
    return rng.choice([1.0, 2.0, 5.0], link_count), flows


def test_single_link_finish_times_match_hand_calculation():
    # 0-1 s: flow 0 sends 60 B. 1-3 s: flows 0 and 1 send 30 B/s each, and flow 1 ends. Flow 0 then sends its last 60 B.
    assert simulate_finish_times([60.0], [(0, 180, [0]), (1, 60, [0]), (5, 30, [0])]) == pytest.approx([4, 3, 5.5])


def test_finish_times_match_simgrid(shared):
    for case in json.loads((shared / "reference" / "maxmin_cases.json").read_text())["cases"]:
        names, flows = list(case["links"]), sorted(case["flows"], key=lambda flow: flow["start_s"])
        routed = [(flow["start_s"], flow["size_bytes"], [*map(names.index, flow["route"])]) for flow in flows]
        expected = [flow["finish_s"] for flow in flows]
        assert simulate_finish_times(list(case["links"].values()), routed) == pytest.approx(expected, rel=1e-7), case[
            "name"
        ]


@pytest.mark.parametrize("seed", range(20))
def test_finish_times_match_progressive_filling(seed):
    capacities, flows = build_random_flows(seed, MAX_EXACT_FLOWS, 6, 30)
    assert simulate_finish_times(capacities, flows) == pytest.approx(
        solve_progressive_filling(capacities, flows), rel=1e-7
    )


def test_congested_link_error_stays_within_slack():
    capacities, flows = build_random_flows(0, 300, 4, 100)
    expected, actual = solve_progressive_filling(capacities, flows), simulate_finish_times(capacities, flows)
    assert 1e-6 < abs(actual / expected - 1).max() < 2 * MAX_SLACK
