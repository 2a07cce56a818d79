"""Every public argument that takes a time or a duration converts pandas and NumPy types, or rejects them by name."""

import dataclasses
from datetime import UTC, date, datetime, timedelta
from functools import cache

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel
from service_systems import build_system

from forecast.curves import Sweep
from forecast.job_power import predict_job_power
from forecast.site_power import MeterReadings, evaluate_model, fit_site_power
from joulery_values.times import convert_durations, convert_times
from optim import attribution, caps, control, ddc, placement, site, workflow
from optim.attribution import CpuTime, Meter, Processes
from optim.caps.recorded import replay_recorded
from optim.cost_signal import CostSignal
from optim.fleet.autoscaler import AutoscalerSettings
from optim.fleet.forecasts import Forecasts
from optim.site.rolling_inputs import RollingSettings, SiteHistory
from simcore import facility
from simcore.arrivals import Workload, synthetic_counts
from simcore.fleet.control import Commands
from simcore.hardware import SleepState, Timers
from simcore.jobs import Role
from simcore.steps import StepPower

ORIGIN = pd.Timestamp("2024-03-31 00:59:58")  # in UTC, two seconds before Berlin's clocks change
ORIGIN_S = 1711846798
WATTS = [5, 15, 15, 45, 45, 35, 35, 5]
POWER = StepPower([0, 60], [100, 200])
METER, PROCESSES = Meter.from_readings(range(8), WATTS), Processes(["gzip", "make"], [1, 3], [5, 7])
GRAPH, VM_TYPES = workflow.Workflow("ab", 5), [workflow.VmType(watts=50)]
JOB = control.Job("1", "pending", "node", 1, control.JobCurve([200], [200], [1]), 0, 600)
SITE = facility.Site(POWER, 7200)
SNAPSHOT = control.Snapshot(0, [JOB], {"node": 1}, POWER, 200)
UNCAPPED = [caps.Levels.create_uncapped(100)]


@cache
def build_resources():
    return placement.Resources(build_system())


def list_cases(build, **arguments):
    """Return one (name, function of the argument, seconds) for each keyword that ends in `_s` and is not a rate."""
    return [
        pytest.param(
            name,
            lambda value, name=name: build(**arguments | {name: value}),
            seconds,
            id=f"{getattr(build, '__qualname__', type(build).__name__)}.{name}",
        )
        for name, seconds in arguments.items()
        if name.endswith("_s") and not name.endswith("per_s")
    ]


def replace_fields(record, **fields):
    return list_cases(lambda **values: dataclasses.replace(record, **values), **fields)


DURATION_CASES = [
    *list_cases(StepPower, times_s=[0, 60], watts=[1, 2]),
    *list_cases(POWER.sample_watts, times_s=[30, 90]),
    *list_cases(POWER.integrate_energy_j, until_s=[30, 90]),
    *list_cases(POWER.shift_origin, start_s=30),
    *list_cases(POWER.truncate_at, end_s=90),
    *list_cases(Workload, counts=np.ones((1, 2), int), step_s=60),
    *list_cases(lambda times_s: Workload(np.ones((1, 2), int), 60, times_s=[times_s]), times_s=np.array([1, 70])),
    *list_cases(synthetic_counts, rate_per_s=1, steps=9, step_s=2, seed=0, burst_factor=9, burst_s=3, calm_s=4),
    *list_cases(Role, run_s=2),
    *list_cases(SleepState, name="off", power_w=1, enter_s=3, wake_s=8),
    *list_cases(Timers, server_s=[1, 2, 3], card_s=[1, 2, 3, 4], port_s=5, card_hold_off_s=6, port_hold_off_s=7),
    *list_cases(Commands, times_s=[0, 60], servers=[1, 2]),
    *list_cases(Commands([0, 60], [1, 2]).sample_servers, times_s=[30, 90]),
    *list_cases(AutoscalerSettings, scale_down_delay_s=600, interval_s=30),
    *list_cases(Forecasts, origins_s=[0, 60], quantiles=np.ones((2, 1, 3))),
    *list_cases(facility.Site, load=POWER, end_s=90),
    *list_cases(facility.Setpoints, times_s=[0, 60], battery_w=1),
    *list_cases(facility.Tariff, window_s=600, peak_time_s=60),
    *list_cases(facility.Tariff().list_window_edges, end_s=3600),
    *list_cases(caps.NodeType, count=1, idle_w=1, sleep_after_s=60, boot_s=30),
    *list_cases(lambda **times: caps.Jobs([0, 5], nodes=1, **times), runtime_s=[10, 20], limit_s=60),
    *list_cases(
        lambda runtime_s: caps.Scenario(
            [caps.NodeType(1, 1)], [caps.Levels([1, 2], [1, 2], runtime_s)], caps.Jobs(0, 1, 2, 1)
        ),
        runtime_s=[20, 10],
    ),
    *list_cases(caps.Window, start_s=60, length_s=120, every_s=600),
    pytest.param("solve_time_limit", lambda value: caps.Tuning(solve_time_limit=value), 3, id="Tuning"),
    *list_cases(control.ControlSettings, interval_s=20, overdue_after_s=600, backfill_interval_s=60, max_delay_s=60),
    *replace_fields(JOB, submit_s=1, requested_limit_s=60, time_limit_s=90, start_s=2, begin_s=3, max_begin_s=4),
    *replace_fields(SNAPSHOT, now_s=60),
    *list_cases(
        lambda **times: dataclasses.replace(SNAPSHOT, finished=[control.FinishedJob("", "", 1, **times)]),
        requested_limit_s=60,
        runtime_s=30,
    ),
    *list_cases(CostSignal, issued_s=[0, 60], step_s=60, cost=np.ones((2, 2))),
    *list_cases(lambda max_gap_s: Meter.from_readings([0, 1, 2, 6, 20], WATTS[:5], max_gap_s), max_gap_s=4),
    *list_cases(lambda cpu_s: CpuTime([0, 1], [0, 0], [9, 9], cpu_s), cpu_s=[1, 2]),
    *list_cases(METER.find_overlapping_readings, start_s=np.array([1]), end_s=np.array([3])),
    *list_cases(CpuTime([0], [0], [9], [1]).find_rows, start_s=1, end_s=3),
    *list_cases(attribution.Problem, meter=METER, processes=PROCESSES, lag_s=1),
    *list_cases(ddc.Outlook, times_s=[0, 60], peak_per_s=np.ones((2, 1)), upper_per_s=np.ones((2, 1))),
    *list_cases(lambda period_s: placement.Problem(build_resources(), (1.0,), period_s).period_s, period_s=60),
    *list_cases(lambda time_limit_s: placement.Planner(build_resources(), time_limit_s).time_limit_s, time_limit_s=2),
    *list_cases(workflow.Workflow, names="ab", runtime_s=[5, 7]),
    *list_cases(
        lambda runtimes_s: (
            workflow.Problem(GRAPH, VM_TYPES, POWER, runtimes_s=[[value] for value in runtimes_s]).duration_s
        ),
        runtimes_s=[5, 7],
    ),
    *list_cases(site.Problem, step_s=[60, 120], load_w=1.0),
    *list_cases(site.FlexibleLoad, arrival_j=1, max_delay_s=60, backlog_j=[1, 1], backlog_due_s=[60, 120]),
    *list_cases(RollingSettings, step_s=900, horizon_s=7200),
    *list_cases(SiteHistory, site=SITE, start_s=60, price_end_s=600, publication_time_s=3600, step_offset_s=30),
    *list_cases(Sweep, application="a", cap_w=[100, 200], power_w=[90, 180], runtime_s=[20, 10]),
    *list_cases(MeterReadings([0, 1], [1, 2], [5, 5]).shift_times, offset_s=60),
]


def list_durations(seconds):
    """Return `seconds` in every type of a duration."""
    if np.ndim(seconds) == 0:
        return [timedelta(seconds=seconds), pd.Timedelta(seconds=seconds), np.timedelta64(seconds * 10**9, "ns")]
    index = pd.to_timedelta(seconds, "s")
    units = [index.as_unit(unit).to_numpy() for unit in ("s", "ms", "us", "ns")]
    return [index, pd.Series(index), list(index), list(index.to_pytimedelta()), *units]


def flatten_values(value):
    """Return the numbers and strings of a nested object, in order."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value) or isinstance(value, caps.Jobs):
        return flatten_values(list(vars(value).values()) if hasattr(value, "__dict__") else dataclasses.astuple(value))
    if isinstance(value, list | tuple | np.ndarray):
        return [
            leaf
            for item in (value.ravel() if isinstance(value, np.ndarray) else value)
            for leaf in flatten_values(item)
        ]
    assert not isinstance(value, timedelta | np.timedelta64 | pd.Series | pd.Index)
    return [value if value == value else "NaN"]


@pytest.mark.parametrize(("name", "build", "seconds"), DURATION_CASES)
def test_duration_equals_its_seconds_and_rejects_dates_and_nat(name, build, seconds):
    expected = flatten_values(build(seconds))
    for durations in list_durations(seconds):
        assert flatten_values(build(durations)) == expected
    dates = ORIGIN + pd.to_timedelta(seconds, "s")
    for invalid in (dates, dates.to_numpy(), dates.tz_localize(UTC), np.full(np.shape(seconds), "NaT", "m8[s]")[()]):
        with pytest.raises(ValueError, match=name):
            build(invalid)


@pytest.mark.parametrize(
    "function",
    [attribution.attribute, attribution.solve, caps.solve, ddc.solve, placement.solve, site.solve, workflow.solve],
)
def test_solver_time_limit_rejects_a_date(function):
    with pytest.raises(ValueError, match="time_limit_s must be seconds or durations"):
        function(None, time_limit_s=ORIGIN)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("watts", lambda values: StepPower([0, 1], values)),
        ("watts", lambda values: Meter.from_readings([0, 1], values)),
        ("watts", lambda values: MeterReadings([0, 1], [1, 2], values)),
        ("process", lambda values: CpuTime(values, [0, 0], [1, 1], [1, 1])),
        ("nodes", lambda values: caps.Jobs([0, 1], 1, 2, values)),
        ("cores", lambda values: workflow.Workflow("ab", 1, cores=values)),
        ("load_w", lambda values: site.Problem([1, 1], values)),
        ("servers", lambda values: Commands([0, 1], values)),
        ("battery_w", lambda values: facility.Setpoints([0, 1], values)),
        ("power_w", lambda values: Sweep("a", [1, 2], values, [1, 1])),
        ("watts", lambda values: workflow.VmType(watts=values.to_numpy()[1])),
        ("jobs.node_w", lambda values: predict_job_power(pd.DataFrame({"submit_s": 0, "end_s": 1, "node_w": values}))),
    ],
)
def test_other_quantity_rejects_dates_and_durations(name, build):
    durations = pd.to_timedelta([1, 2], "s").as_unit("ns")
    for values in (durations, ORIGIN + durations):
        with pytest.raises(ValueError, match=name):
            build(values)


def build_dates(seconds, time_zone=None):
    dates = ORIGIN + pd.to_timedelta(list(seconds), "s")
    return dates.tz_localize(UTC).tz_convert(time_zone) if time_zone else dates


DATE_FORMS = {
    **{unit: lambda seconds, unit=unit: build_dates(seconds).as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    "numpy": lambda seconds: build_dates(seconds).to_numpy(),
    "timestamps": lambda seconds: list(build_dates(seconds)),
    "aware series": lambda seconds: pd.Series(build_dates(seconds, "Europe/Berlin")),
    "aware datetimes": lambda seconds: list(build_dates(seconds, "Europe/Berlin").to_pydatetime()),
    "arrow": lambda seconds: pd.Series(build_dates(seconds, "Asia/Tokyo")).convert_dtypes(dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("convert", DATE_FORMS.values(), ids=DATE_FORMS)
def test_dates_give_the_energies_of_a_hand_calculation(convert):
    meter = Meter.from_readings(convert(range(8)), WATTS)
    processes = Processes(["gzip", "make"], convert([1, 3]), convert([5, 7]))
    cpu = CpuTime([0, 1], convert([1, 3]), convert([5, 7]), [4, 4])
    assert meter.start_s[0] == MeterReadings(convert([0]), convert([1]), [5]).start_s[0] == ORIGIN_S
    result = attribution.attribute(attribution.Problem(meter, processes, cpu, static_w=5))
    assert result.processes.energy_j == pytest.approx([4 * 10, 4 * 30], rel=0.01)
    assert caps.Jobs(convert([3, 10]), 1, 2, 1).submit_s.tolist() == [0, 7]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: attribution.Problem(METER, Processes(["a"], build_dates([1]), build_dates([5]))), "meter has seconds"),
        (lambda: Processes(["a"], build_dates([1]), [5]), "start_s has naive dates, but end_s has seconds"),
        (lambda: Meter(build_dates([1]), build_dates([5], "UTC"), [1]), "end_s has timezone-aware dates"),
        (lambda: Meter.from_readings([ORIGIN, 5], [1, 1]), r"times_s\[1\] has seconds"),
        (lambda: Meter.from_readings([ORIGIN, pd.NaT], [1, 1]), "times_s must not contain NaT"),
        (lambda: Meter.from_readings(pd.period_range("2024", periods=2), [1, 1]), "times_s must be numeric"),
        (lambda: Processes(["a", "b"], pd.Series([1, 2]), pd.Series([5, 6], [1, 0])), "different indexes"),
        (lambda: caps.Jobs(build_dates([1]), 1, 2, 1, origin=ORIGIN.tz_localize(UTC)), "origin has timezone-aware"),
        (lambda: caps.Jobs([1], 1, 2, 1, origin=5), "origin must be a date"),
        (lambda: caps.Scenario([caps.NodeType(1, 1)], UNCAPPED, caps.Jobs(ORIGIN, 1, 2, 1), POWER), "origin=date"),
        (lambda: facility.Tariff(start_epoch_s=ORIGIN, time_zone="Europe/Berlin"), "start_epoch_s is a naive date"),
        (lambda: convert_durations(np.timedelta64(1, "M"), "step_s"), "step_s has the timedelta64 unit 'M'"),
        (lambda: predict_job_power(pd.DataFrame({"submit_s": [ORIGIN], "end_s": 9, "node_w": 1})), "jobs.end_s has"),
    ],
)
def test_mixed_or_ambiguous_times_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_scalars_and_mixed_lists_keep_their_own_units():
    assert convert_durations([2, np.timedelta64(5, "ms"), timedelta(minutes=1)], "step_s").tolist() == [2, 0.005, 60]
    assert convert_times(date(1970, 1, 2), "start_s")[0] == 86400
    assert facility.Tariff(start_epoch_s=datetime(1970, 1, 2, tzinfo=UTC)).start_epoch_s == 86400


def test_attribution_frames_keep_the_index_and_the_dates():
    watts = pd.Series(WATTS, build_dates(range(8), "Europe/Berlin"))
    table = pd.DataFrame(
        {"program": ["gzip", "make"], "start": watts.index[[1, 3]], "end": watts.index[[5, 7]]}, [907, 31]
    )
    meter, processes = Meter.from_readings(watts.index, watts), Processes(table.program, table.start, table.end)
    result = attribution.attribute(attribution.Problem(meter, processes, static_w=5))
    pd.testing.assert_frame_equal(result.to_frame()[list(table)], table, check_dtype=False)
    assert result.to_frame().energy_j.round().to_dict() == {907: 40, 31: 120}
    assert result.to_frame("program").watts.round().to_dict() == {"gzip": 10, "make": 30}
    pd.testing.assert_series_equal(result.to_frame("reading").sum(axis=1), watts - 5.0, atol=0.1)


def test_replay_frame_keeps_the_index_and_the_dates():
    table = pd.DataFrame({"submit": build_dates([10, 20, 30], "Europe/Berlin"), "nodes": [1, 1, 9]}, ["c", "a", "b"])
    jobs = caps.Jobs(table.submit, timedelta(minutes=1), 120, table.nodes, origin=ORIGIN.tz_localize(UTC))
    scenario = caps.Scenario([caps.NodeType(1, 0)], UNCAPPED, jobs, StepPower([0, 15], [0, 100]))
    frame = caps.replay(scenario, "fcfs").to_frame()
    assert frame.index.equals(table.index)
    assert frame.start[:2].tolist() == list(build_dates([15, 75], "Europe/Berlin"))
    assert frame.start["b"] is pd.NaT
    assert replay_recorded(scenario, frame.start).outcome.start_s.tolist() == [15, 75, 30]


def test_shed_curve_accepts_dated_jobs_without_an_origin():
    curves = [
        caps.compute_shed_curve(
            caps.Scenario([caps.NodeType(2, 0)], UNCAPPED, caps.Jobs(submit, 60, 90, 1)), caps.Window(10, 30), "fcfs"
        )
        for submit in ([0, 20], build_dates([5, 25]))
    ]
    assert curves[0] == curves[1] != []


def test_site_power_and_job_power_are_equal_with_dates():
    rng = np.random.default_rng(0)
    start_s, edges_s = np.sort(rng.integers(0, 20_000, 60)), np.arange(0, 20_000, 100)
    jobs = pd.DataFrame({"start_s": start_s, "end_s": start_s + 900, "nodes": rng.integers(1, 5, 60), "limit_s": 999})
    jobs = jobs.assign(submit_s=start_s, node_w=rng.uniform(100, 200, 60))
    watts = [1000 + 200 * jobs.nodes[(jobs.start_s <= time_s) & (time_s < jobs.end_s)].sum() for time_s in edges_s]
    dated_jobs = jobs.assign(**{name: build_dates(jobs[name]) for name in ("submit_s", "start_s", "end_s")})
    dated_jobs["limit_s"] = timedelta(seconds=999)
    np.testing.assert_allclose(predict_job_power(dated_jobs).mean_w, predict_job_power(jobs).mean_w)

    dates = build_dates(edges_s)
    readings = MeterReadings(dates, dates, pd.Series(watts, dates))
    model = fit_site_power(dated_jobs, readings, 40, clock_offset_s=timedelta(0))
    table = evaluate_model(model, dated_jobs, readings).table
    assert table.index.equals(dates) and table.start.tolist() == list(dates)
    assert table.model_w.tolist() == pytest.approx(watts, rel=0.01)
    with pytest.raises(ValueError, match="start_s has seconds or durations, but readings has naive dates"):
        model.predict_power(jobs, readings)


def test_inputs_and_results_print_briefly():
    count = 900  # NumPy itself abbreviates only above 1,000 elements
    meter = Meter.from_readings(range(count), np.resize(WATTS, count))
    problem = attribution.Problem(meter, PROCESSES, static_w=5, lag_s=0)
    scenario = caps.Scenario([caps.NodeType(1, 0)], UNCAPPED, caps.Jobs(range(count), 1, 2, 1))
    graph = workflow.Workflow(map(str, range(count)), 1)
    assert repr(meter) == "Meter(start_s=<900 float64>, end_s=<900 float64>, watts=<900 float64>)"
    for value in (
        problem,
        attribution.attribute(problem),
        scenario,
        caps.replay(scenario, "fcfs"),
        workflow.Problem(graph, VM_TYPES, POWER),
        site.Problem(np.ones(count), 1.0),
        facility.replay_setpoints(facility.Site(StepPower(range(count), range(count)), count)),
    ):
        assert len(repr(value)) < 800
