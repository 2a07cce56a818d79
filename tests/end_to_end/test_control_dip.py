"""Sixty jobs on real Slurm daemons through a dip, with the controller killed before it and restarted inside it."""

import pytest
from slurm_cluster import NODE_COUNT

from benchmarks.control_dip import JOB_COUNT, SCENARIOS


def test_cap_holds_and_simulator_predicts_run(dip_figures):
    scenario = SCENARIOS["short"]
    assert dip_figures["killed_s"] < scenario.dip_start_s < dip_figures["recovered_s"] < scenario.dip_end_s
    assert dip_figures["max_excess_w"] <= 0
    assert dip_figures["max_busy_nodes_before"] == dip_figures["max_busy_nodes_after"] == NODE_COUNT
    assert dip_figures["mean_busy_nodes_in_dip"] > 2, "the dip has the power for three nodes"
    assert dip_figures["recorded_jobs"] == dip_figures["completed_jobs"] == JOB_COUNT
    for name in ("mean_wait_s", "energy_j"):
        assert dip_figures[f"simulated_{name}"] == pytest.approx(dip_figures[name], rel=0.1), name
