"""A PUE series and a calibrated upper bound, against hand calculations."""

import pandas as pd
import pytest
import whole_site

from flows import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs
from flows.site.overview import build_overview
from flows.site.tables import POWER_FILE, build_site_tables
from flows.site.verdict import validate_site
from flows.workloads.exports import Exports
from simcore.steps import StepPower


def configure_site(directory, pue):
    """One job of 1,000 W for an hour, on a machine that idles at 200 W, under a cap of 1,800 W."""
    site = whole_site.write_site(
        directory,
        cap={0: 1800},
        power={"pue": "pue.csv", "price": 0.1, "carbon": 500},
        batch={"jobs": "jobs.csv", "nodes": 2, "busy_w": 500},
        **dict.fromkeys(["attribution", "services", "ddc", "workflows"]),
    )
    (directory / "jobs.csv").write_text("job,submit,runtime_s,limit_s,nodes\n1,2026-03-03 16:00,3600,4000,2\n")
    table = pd.DataFrame({"time": whole_site.convert_to_timestamps([*pue]), "pue": pue.values()})
    table.to_csv(directory / "pue.csv", index=False)
    return configure_site_run(site, directory / "out", 0)


def test_pue_series_matches_hand_calculation(tmp_path):
    """The PUE of 2 delays the job by 1,800 s. The file ends at 9,000 s, after which its maximum applies."""
    run = execute_run(configure_site(tmp_path, {0: 2, 1800: 1.5, 3600: 1.25, 5400: 1.25, 7200: 1.2}))
    summary, power = run.summary["power"], run.table("power.csv").set_index("time_s")
    assert run.passed
    assert power["total_w"][[0, 1800, 3600]].tolist() == [400, 1500, 1250]
    assert power["overhead_w"][[0, 1800, 3600]].tolist() == [200, 500, 250]
    assert summary["energy_kwh"] == pytest.approx((0.4 + 1.5 + 1.25) / 2)
    assert summary["usual_energy_kwh"] == pytest.approx((2 + 1.5 + 0.25) / 2)
    assert (summary["cost"], summary["co2_kg"]) == pytest.approx((0.1575, 0.7875))
    assert (summary["usual_over_cap_s"], summary["usual_most_over_cap_w"]) == (1800, 200)
    plan = run.table("power/plan.csv")
    it_cap = StepPower(plan["time_s"], plan["it_cap_w"])
    assert it_cap.sample_watts([8999 - summary["now_s"], 9000 - summary["now_s"]]).tolist() == [1500, 900]
    assert "the PUE is its maximum, 2." in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("pue", "message"),
    [
        ({0: 1.2, 1800: 0.9}, "not a PUE from 1 to 10"),
        ({600: 1.2, 1800: 1.3}, "after the validation window"),
        ({-7200: 1.2, -5400: 1.3}, "before the validation window"),
    ],
)
def test_invalid_pue_file_is_rejected(tmp_path, pue, message):
    with pytest.raises(InputError, match=message):
        ingest_inputs(configure_site(tmp_path, pue))


@pytest.mark.parametrize(("bound_w", "over_cap_s"), [(1150, 0), (1250, 3600)])
def test_cap_uses_bound_and_energy_uses_mean(tmp_path, bound_w, over_cap_s):
    run = compute_results(configure_site(tmp_path, {0: 1.5}))
    batch = run.results["batch"]
    reservation = batch.reservation.model_copy(update={"upper_power": StepPower([0, 3600], [bound_w, 0])})
    batch = batch.model_copy(update={"reservation": reservation, "model_error": 0.025})
    verdict = validate_site(run.verdict.inputs, {}, {"batch": batch}, {})
    tables = build_site_tables(verdict)
    assert verdict.plan.totals.energy_kwh == pytest.approx(1.5)
    assert tables[POWER_FILE].loc[0, ["total_w", "bound_total_w"]].tolist() == [1500, 1.5 * bound_w]
    assert (verdict.bound.reading.over_cap_s, bool(verdict.failures)) == (over_cap_s, bool(over_cap_s))
    overview = build_overview({"batch": batch}, verdict, Exports(), [], 0.0)
    expected = "calibrated upper bound" if over_cap_s else "is within its model's error against the meter, 2.5%"
    assert expected in (overview.next_action if over_cap_s else overview.uncertainty)


def test_energy_tile_states_simulator_error_and_ignores_rounding(tmp_path):
    run = compute_results(configure_site(tmp_path, {0: 1.5}))
    batch = run.results["batch"]
    baseline_power = StepPower(batch.power.times_s, batch.power.watts * (1 - 1e-13))
    reservation = batch.reservation.model_copy(update={"baseline_power": baseline_power})
    batch = batch.model_copy(update={"reservation": reservation, "simulator_saving": 0.04})
    verdict = validate_site(run.verdict.inputs, {}, {"batch": batch}, {})
    assert verdict.plan.totals.energy_kwh > verdict.baseline.totals.energy_kwh
    overview = build_overview({"batch": batch}, verdict, Exports(), [], 0.0)
    metric = next(metric for metric in overview.savings if metric.label.startswith("Energy"))
    assert metric[:2] == ("Energy saved", "0 kWh")
    assert "Uncalibrated: the simulated power of [batch]" in overview.uncertainty
    assert "already uses 4.0% less energy than its recorded schedule" in overview.uncertainty
