"""The site power model against hand calculations, synthetic sites with hidden watts, and the SURF trace."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.calibration_sites import BASE_W, IDLE_W, generate_site, read_surf_site, split_readings
from forecast.site_power import MeterReadings, SitePowerModel, detect_drift, evaluate_model, fit_site_power, labels
from forecast.site_power.readings import downsample_readings, sample_load


def generate_small_site(seed, **options):
    return generate_site(
        seed, **{"days": 6, "job_count": 900, "step_s": 300, "user_count": 6, "name_count": 1} | options
    )


def replace_watts(readings, watts):
    return MeterReadings(readings.start_s, readings.end_s, watts)


def compute_job_errors(model, jobs):
    return np.abs((model.predict_job_watts(jobs, at_submission=True) - model.idle_w + IDLE_W) / jobs["true_w"] - 1)


@pytest.fixture(scope="module")
def fitted_site():
    site = generate_small_site(1, days=12, job_count=1800)
    training, test = split_readings(site.readings)
    return site.jobs, test, fit_site_power(site.jobs, training, site.node_count)


def test_sampling_matches_a_hand_calculation():
    start_s, end_s, weights = np.array([5.0, 12.0]), np.array([25.0, 14.0]), np.array([2.0, 10.0])
    means = MeterReadings([0, 10, 20, 40], [10, 20, 30, 50], np.zeros(4))
    instants = MeterReadings([4, 5, 13, 25], [4, 5, 13, 25], np.zeros(4))
    assert sample_load(start_s, end_s, weights, means) == pytest.approx([1, 4, 1, 0])
    assert sample_load(start_s, end_s, weights, instants) == pytest.approx([0, 2, 12, 0])


def test_downsampling_does_not_average_across_a_gap():
    start_s = np.array([0, 1, 2, 10, 11, 12, 13, 14])
    rows = downsample_readings(MeterReadings(start_s, start_s + 1, np.arange(8)), 2)
    assert (rows.start_s.tolist(), rows.end_s.tolist(), rows.watts.tolist()) == ([0, 10, 11], [3, 11, 15], [1, 3, 5.5])


def test_every_users_watts_are_recovered(fitted_site):
    jobs, _, model = fitted_site
    assert compute_job_errors(model, jobs).max() < 0.015
    assert model.idle_site_w == pytest.approx(BASE_W + model.node_count * IDLE_W, rel=0.01)
    assert (model.clock_offset_s, model.base_w, model.features) == (0, 0, ("user",))
    assert any("Base power cannot be separated" in note for note in model.notes)


def test_an_unseen_user_gets_about_the_users_mean(fitted_site):
    jobs, _, model = fitted_site
    predicted_w = model.predict_job_watts(pd.DataFrame({"nodes": [1, 1], "user": ["new", None]}), at_submission=True)
    assert predicted_w - model.idle_w + IDLE_W == pytest.approx(jobs.groupby("user")["true_w"].mean().mean(), rel=0.02)


def test_the_bound_covers_the_later_half(fitted_site):
    jobs, test, model = fitted_site
    evaluation = evaluate_model(model, jobs, test)
    assert evaluation.exceedance_rate <= 0.02
    assert evaluation.mean_headroom < 0.035  # the 99th percentile of the noise is 2.3%


def test_a_json_round_trip_predicts_the_same_without_the_meter(fitted_site):
    jobs, test, model = fitted_site
    restored = SitePowerModel.model_validate_json(model.model_dump_json())
    assert (
        restored.predict_power(jobs, replace_watts(test, test.watts * np.nan)) == model.predict_power(jobs, test)
    ).all()


@pytest.mark.parametrize(("scale", "expected"), [(1, False), (1.05, True), (0.95, True), (0.1, True)])
def test_drift_is_flagged_when_the_meter_changes(fitted_site, scale, expected):
    jobs, test, model = fitted_site
    assert detect_drift(model, jobs, replace_watts(test, test.watts * scale)).drifted == expected


@pytest.mark.parametrize(("offset_s", "is_instantaneous"), [(-8 * 3600 - 95, False), (140, False), (19_800, True)])
def test_the_clock_offset_and_dropouts_are_found(offset_s, is_instantaneous):
    jobs, readings, node_count = generate_small_site(
        2, clock_offset_s=offset_s, dropout_rate=0.05, is_instantaneous=is_instantaneous
    )
    watts = readings.watts.copy()
    watts[500:520], watts[700:705] = 200, 1e6
    model = fit_site_power(jobs, replace_watts(readings, watts), node_count)
    assert model.clock_offset_s == pytest.approx(offset_s, abs=20)
    assert model.dropout_count == pytest.approx((watts <= 200).sum(), abs=3)
    assert compute_job_errors(model, jobs).mean() < 0.015


def test_conjugate_gradients_match_the_direct_solution(fitted_site, monkeypatch):
    jobs, readings, model = fitted_site
    direct = fit_site_power(jobs, readings, model.node_count, clock_offset_s=0)
    monkeypatch.setattr(labels, "MAX_DENSE_LABELS", 2)
    iterative = fit_site_power(jobs, readings, model.node_count, clock_offset_s=0)
    assert iterative.predict_job_watts(jobs) == pytest.approx(direct.predict_job_watts(jobs), rel=0.003)


def test_measured_energy_separates_base_from_idle_power():
    jobs, readings, node_count = generate_small_site(3, job_spread_w=40, noise=0.002)
    jobs["energy_j"] = jobs["true_w"] * jobs["nodes"] * (jobs["end_s"] - jobs["start_s"])
    model = fit_site_power(jobs, readings, node_count)
    assert model.idle_w == pytest.approx(IDLE_W, rel=0.03)
    assert model.base_w == pytest.approx(BASE_W, rel=0.08)
    assert model.get_bound(at_submission=True) > model.get_bound()
    submitted_w = model.predict_job_watts(jobs, at_submission=True)
    assert (model.predict_job_watts(jobs.drop(columns="energy_j")) == submitted_w).all()


def test_base_power_is_separated_if_users_explain_the_measured_energy():
    jobs, readings, node_count = generate_small_site(3, noise=0.002)
    jobs["energy_j"] = jobs["true_w"] * jobs["nodes"] * (jobs["end_s"] - jobs["start_s"])
    model = fit_site_power(jobs, readings, node_count)
    assert (model.idle_w, model.base_w) == (pytest.approx(IDLE_W, rel=0.03), pytest.approx(BASE_W, rel=0.08))


def test_shared_nodes_and_gpus_are_fitted():
    jobs, readings, _ = generate_small_site(4)
    generator = np.random.default_rng(0)
    jobs["node_share"] = generator.choice([0.25, 1], len(jobs))
    jobs["gpus"] = jobs["nodes"] * jobs["node_share"] * generator.choice([0, 4], len(jobs))
    job_w = 100 * jobs["nodes"] * jobs["node_share"] + 250 * jobs["gpus"]
    watts = 6000 + sample_load(jobs["start_s"].to_numpy(), jobs["end_s"].to_numpy(), job_w.to_numpy(), readings)
    model = fit_site_power(jobs, replace_watts(readings, watts), 100)
    queue = pd.DataFrame({"nodes": [1, 2], "node_share": [0.25, 1], "gpus": [1, 0]})
    assert model.predict_job_watts(queue, at_submission=True) == pytest.approx([1160, 160], rel=0.005)


def test_a_machine_that_is_always_full_is_reported():
    start_s = np.arange(100) * 3600.0
    jobs = pd.DataFrame({"start_s": start_s, "end_s": start_s + 3600, "nodes": 10})
    readings = MeterReadings(start_s, start_s + 3600, np.random.default_rng(0).normal(4000, 20, 100))
    model = fit_site_power(jobs, readings, 10)
    assert model.busy_w == pytest.approx(400, rel=0.01)
    assert 0 < model.idle_w < model.busy_w
    for expected in ("nearly constant", "no clock offset", "100 readings"):
        assert any(expected in note for note in model.notes)


def test_collinear_groups_are_reported():
    jobs, readings, node_count = generate_small_site(5, user_count=2)
    model = fit_site_power(jobs.assign(partition="for_" + jobs["user"]), readings, node_count)
    assert any("partition 'for_user0' and user 'user0'" in note for note in model.notes)
    assert compute_job_errors(model, jobs.assign(partition="for_" + jobs["user"])).max() < 0.015


def test_invalid_input_is_rejected(fitted_site):
    jobs, readings, _ = fitted_site
    for arguments, expected in [
        ((jobs, readings, 0), "node_count"),
        ((jobs.drop(columns="end_s"), readings, 9), "no column 'end_s'"),
        ((jobs.iloc[:0], readings, 9), "no job"),
        ((jobs, readings.select(slice(5)), 9), "5 readings"),
        ((jobs, readings.shift_times(1e9), 9), "0 readings above 0 W between"),
    ]:
        with pytest.raises(ValueError, match=expected):
            fit_site_power(*arguments)
    with pytest.raises(ValueError, match="ascending"):
        MeterReadings([2, 1], [2, 1], [5, 5])


def test_surf_is_predicted_within_three_percent(shared):
    jobs, readings, node_count = read_surf_site(shared / "data")
    training, test = split_readings(readings)
    evaluation = evaluate_model(fit_site_power(jobs, training, node_count), jobs, test)
    assert evaluation.mean_absolute_error <= 0.03
    assert evaluation.exceedance_rate <= 0.02
    assert evaluation.mean_headroom <= 0.12


def test_a_startup_phase_is_found():
    jobs, readings, node_count = generate_small_site(6)
    long_jobs = jobs[jobs["end_s"] - jobs["start_s"] > 900]
    start_s, dynamic_w = (
        long_jobs["start_s"].to_numpy(),
        (long_jobs["nodes"] * (long_jobs["true_w"] - IDLE_W)).to_numpy(),
    )
    watts = readings.watts - 0.5 * sample_load(start_s, start_s + 900, dynamic_w, readings)
    model = fit_site_power(jobs, replace_watts(readings, watts), node_count, clock_offset_s=0)
    assert model.completion.startup.duration_s == 900
    assert model.completion.startup.extra_fraction == pytest.approx(-0.5, abs=0.05)
