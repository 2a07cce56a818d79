"""`max_delay` through a site file, and the forecast of a batch queue's power."""

import numpy as np
import pytest

from flows.run_config import configure_site_run
from flows.runner import compute_results
from flows.workloads.batch.flexible_load import forecast_flexible_load
from simcore.steps import StepPower

SECTIONS = {
    "batch": 'jobs = "jobs.csv"\nnodes = 1\nbusy_w = 1000\nidle_w = 0\ncompare = false\nshed = false',
    "workflows": 'workflow = "tasks.csv"\nvm_watts = 1000\nmethod = "heft"\nreplays = 2',
}


@pytest.mark.parametrize("name", SECTIONS)
def test_one_kwh_is_deferred_to_low_price(tmp_path, name):
    (tmp_path / "jobs.csv").write_text("job,submit_s,runtime_s,limit_s,nodes\n1,0,3600,3660,1\n")
    (tmp_path / "tasks.csv").write_text("task,runtime_s,parents\nonly,3600,\n")
    (tmp_path / "price.csv").write_text("time_s,price\n0,0.4\n14400,0.1\n36000,0.4\n400000,0.4\n")
    site = f'[power]\nprice = "price.csv"\n[{name}]\n{SECTIONS[name]}\nmax_delay = "6h"\n'
    (tmp_path / "site.toml").write_text(site)
    result = compute_results(configure_site_run(tmp_path / "site.toml", tmp_path / "out")).results[name]
    deferral = result.deferral
    assert (deferral.deferred_count, deferral.added_wait_s) == (1, 14400)
    assert (deferral.energy_cost, deferral.undeferred_energy_cost) == pytest.approx((0.1, 0.4))
    assert result.metrics.deferral == deferral


def test_flexible_load_uses_only_earlier_days():
    start_s = np.array([0.0, 86400, 2 * 86400])
    load = forecast_flexible_load(
        start_s,
        start_s + 3600,
        np.array([100.0, 300, 800]),
        floor_w=50,
        committed_power=StepPower.constant(50),
        max_power_w=2000,
        now_s=3 * 86400,
        horizon_s=86400,
        is_deferrable=True,
    )
    assert load.expected.validation.sample_watts(start_s).tolist() == [50, 150, 250]
    assert load.deferrable.horizon.sample_watts([0, 3600]).tolist() == [400, 0]
    assert load.upper.validation.sample_watts(start_s) == pytest.approx([2000, 2000, 250 + 164.5])
