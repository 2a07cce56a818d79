import numpy as np
import pytest

from simcore.arrivals import Workload, synthetic_counts
from simcore.ddc.center import Route
from simcore.ddc.queues import mdc_response_s, mmc_wait_s
from simcore.ddc.simulation import Outcome, Simulation

ROUTE = Route(memory=1, compute=0, inbound=(), paging=(1,), outbound=(0,))


def start_simulation(center, workload, workers_per_step) -> Simulation:
    simulation = Simulation(center, workload)
    simulation.place_queues([1] * len(center.steps))
    for step in list(range(len(center.steps))) * workers_per_step:
        simulation.add(step, ROUTE)
    return simulation


def run_to_end(simulation: Simulation) -> Outcome:
    while simulation.advance():
        pass
    return simulation.build_outcome()


def make_arrivals(*times_s, seconds=3):
    counts = np.bincount(np.array(times_s, int), minlength=seconds)
    return Workload(counts[None], 1.0, 0, [np.array(times_s, float)])


@pytest.mark.parametrize(("variation", "workers", "per_s"), [(1, 1, 60), (1, 5, 400), (0, 1, 70), (0, 4, 320)])
def test_waits_match_queueing_theory(make_center, variation, workers, per_s):
    workload = Workload(synthetic_counts(per_s, 2_000_000 // per_s, 1.0, 0)[None], 1.0)
    outcome = run_to_end(start_simulation(make_center(variation=variation), workload, workers))
    wait_s = np.average(outcome.latency_s, weights=outcome.requests) - 0.01
    expected_s = mmc_wait_s(per_s, workers, 0.01) if variation else mdc_response_s(per_s, workers, 0.01) - 0.01
    assert wait_s == pytest.approx(expected_s, rel=0.04)


def test_chain_latency_matches_manual_calculation(make_center):
    """Each step: 10 ms of clocks, 1,000 faults of 1 us a page and 1 us a hop, 1 ms in, and one hop out."""
    work = {"faults": 1000, "input_bytes": 1e6}
    center = make_center(work, {"chain": ["work", "work"], "limit_s": 0.03}, variation=0, page_bytes=1000)
    outcome = run_to_end(start_simulation(center, make_arrivals(0.5, 2.5, 2.5), 1))
    step_s = 0.013001
    assert outcome.latency_s[:, 0] == pytest.approx([0.001 + 2 * step_s, np.nan, 0.001 + 2.5 * step_s], nan_ok=True)
    assert outcome.violated[:, 0].tolist() == [False, False, True]


def test_power_and_resource_seconds_match_manual_calculation(make_center):
    simulation = start_simulation(make_center(variation=0), make_arrivals(0.5), 2)
    simulation.advance()
    simulation.release(0)
    outcome = run_to_end(simulation)
    assert outcome.resources == pytest.approx([5, 3, 3])
    assert outcome.compute_w == pytest.approx([2 * 4 + 6 + 6 * 0.010001, 4 + 7, 4 + 7])
    assert outcome.memory_w == pytest.approx([3 * 2 + 0.010001, 2 * 2, 2 * 2])


def test_released_worker_drains_before_resources_are_reused(make_center):
    simulation = start_simulation(
        make_center({"clocks": 1.5e9}, size=1, variation=0, start_s=0.25), make_arrivals(0.0, 1.1), 1
    )
    simulation.advance()
    simulation.release(0)
    simulation.add(0, ROUTE)
    outcome = run_to_end(simulation)
    assert outcome.latency_s[:2, 0] == pytest.approx([1.75, 1.75 + 0.25 + 1.5 - 1.1], abs=1e-5)
    assert outcome.resources == pytest.approx([3, 3, 3])


def test_traffic_increases_page_fault_latency_in_next_second(make_center):
    center = make_center({"faults": 10_000, "pages_per_fault": 0, "reads_per_s": 2.5e7}, variation=0)
    outcome = run_to_end(start_simulation(center, make_arrivals(0.5, 1.5), 1))  # 20 ms of reads load the link to 50%
    assert outcome.latency_s[:2, 0] == pytest.approx([0.02, 0.025], abs=1e-5)


def test_overloaded_step_drops_expired_requests(make_center):
    outcome = run_to_end(
        start_simulation(make_center(variation=0, give_up_s=1), Workload(np.full((1, 20), 200), 1.0), 1)
    )
    assert outcome.requests.sum() == 4000
    assert outcome.dropped.sum() == pytest.approx(4000 - 21 * 100, abs=5)
    assert outcome.violated.all() and outcome.latency_s.max() < 1.02


def test_rate_alarm_pauses_simulation(make_center):
    simulation = start_simulation(make_center(), make_arrivals(0.1, 0.5, 0.51, 0.52, 0.53), 1)
    simulation.services["alarm_per_s"], simulation.services["alarm_depth"] = 10, 2.5
    simulation.advance()
    assert (simulation.now_s, simulation.alarmed) == (0.52, 0)
    assert simulation.services["per_s"] == pytest.approx([100])


def test_mix_splits_one_series_between_services(torus):
    simulation = Simulation(torus, Workload(np.full((1, 100), 30), 1.0), mix=np.array([[0.75, 0, 0.25]]))
    simulation.place_queues([1] * 12)
    for step in range(12):
        simulation.add(step, Route(3, 0, torus.paths[1][3][0], torus.paths[3][0][0], torus.paths[0][1][0]))
    first, second, third = run_to_end(simulation).requests.sum(axis=0)
    assert (first + third, second) == (3000, 0) and first == pytest.approx(2250, abs=80)


def test_simulation_rejects_invalid_input(make_center):
    simulation = start_simulation(make_center(size=2), make_arrivals(0.5), 1)
    for route in (ROUTE._replace(paging=(0,)), ROUTE._replace(outbound=(99,)), ROUTE._replace(memory=0)):
        with pytest.raises(ValueError, match=r"do not lead|needs"):
            simulation.add(0, route)
    simulation.add(0, ROUTE)
    with pytest.raises(ValueError, match="no free resource"):
        simulation.add(0, ROUTE)
    with pytest.raises(ValueError, match="every step needs a worker"):
        start_simulation(make_center(), make_arrivals(0.5), 0).advance()
    with pytest.raises(ValueError, match="in order"):
        run_to_end(start_simulation(make_center(), make_arrivals(-0.5), 1))
