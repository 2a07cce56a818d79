import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from flows.ingest.formats.sweep import read_sweep
from forecast.curves import Sweep, best_cap, fit_curves

CAPS_W = np.linspace(100, 300, 9)


def fit_synthetic_curve(power_w, runtime_s, caps_w=CAPS_W, model="auto"):
    return fit_curves([Sweep("synthetic", caps_w, power_w, runtime_s)], model).curves[0]


def test_cubic_data_selects_and_recovers_cubic_model():
    power = np.polynomial.Polynomial([20, 0.9, -2e-3, 4e-6])
    curve = fit_synthetic_curve(power(CAPS_W), 1e4 / CAPS_W)
    assert curve.models["power_w"] == "cubic"
    assert curve.power_w(187.0) == pytest.approx(power(187.0))
    assert curve.runtime_s(187.0) == pytest.approx(1e4 / 187)


def test_cubic_model_matches_scikit_learn():
    runtime_s, query_caps_w = np.random.default_rng(1).uniform(5, 7, 9), np.array([110.0, 187.0, 290.0])
    pipeline = make_pipeline(StandardScaler(), PolynomialFeatures(3), LinearRegression()).fit(
        CAPS_W[:, None], runtime_s
    )
    assert fit_synthetic_curve(CAPS_W, runtime_s, model="cubic").runtime_s(query_caps_w) == pytest.approx(
        pipeline.predict(query_caps_w[:, None])
    )


def test_cubic_error_matches_leave_one_out_refit():
    runtime_s = np.random.default_rng(0).uniform(5, 7, 9)
    relative_errors = [
        np.polyval(np.polyfit(np.delete(CAPS_W, index), np.delete(runtime_s, index), 3), CAPS_W[index])
        / runtime_s[index]
        - 1
        for index in range(1, 8)
    ]
    errors = fit_curves([Sweep("synthetic", CAPS_W, CAPS_W, runtime_s)]).compute_mean_errors()
    assert errors["runtime_s"]["cubic"] == pytest.approx(np.abs(relative_errors).mean())


def test_cross_validation_excludes_held_out_point():
    sweeps = [
        Sweep(str(index), CAPS_W, CAPS_W, np.where(np.arange(9) == 4, 1 + (index == 0), 1.0)) for index in range(4)
    ]
    errors = fit_curves(sweeps).errors.query("application == '0' and quantity == 'runtime_s' and cap_w == 200")
    assert errors["error"].tolist() == pytest.approx([0.5] * 4)


def test_sparse_sweep_is_imputed_from_peers():
    runtime_s = np.maximum(1, (175 / CAPS_W) ** 2)
    sweeps = [Sweep(str(index), CAPS_W, CAPS_W, index * runtime_s) for index in (1, 2, 3)]
    sweeps.append(Sweep("sparse", CAPS_W[::4], CAPS_W[::4], 7 * runtime_s[::4]))
    assert fit_curves(sweeps).curves[-1].runtime_s(150.0) == pytest.approx(7 * runtime_s[2], rel=0.01)


def test_fit_supports_runtime_increasing_with_cap():
    assert fit_synthetic_curve(CAPS_W, 5 + np.sqrt(CAPS_W)).runtime_s([110, 290]) == pytest.approx(
        5 + np.sqrt([110, 290]), rel=1e-3
    )


@pytest.mark.parametrize("unit_w", [1, 1e-3])
def test_best_cap_matches_analytic_optimum(unit_w):
    """The power equals the cap, and the runtime is 1 + (160 / cap)^2."""
    caps_w = np.linspace(100, 300, 41)
    curve = fit_synthetic_curve(caps_w * unit_w, 1 + (160 / caps_w) ** 2, caps_w * unit_w)
    constrained_w = 160 / np.sqrt(1.1 * (1 + (160 / 300) ** 2) - 1)
    best_caps_w = [best_cap(curve), best_cap(curve, "energy-delay"), best_cap(curve, max_slowdown=0.1)]
    assert np.divide(best_caps_w, unit_w) == pytest.approx([160, 160 * np.sqrt(3), constrained_w], rel=2e-3)


@pytest.mark.parametrize("seed", range(10))
def test_best_cap_finds_global_minimum_of_nonconvex_curve(seed):
    rng = np.random.default_rng(seed)
    curve = fit_synthetic_curve(rng.uniform(80, 120, 9), rng.uniform(5, 7, 9), model="spline")
    caps_w = np.linspace(100, 300, 20_001)
    energy_j, relative_runtime = (
        curve.power_w(caps_w) * curve.runtime_s(caps_w),
        curve.runtime_s(caps_w) / curve.runtime_s(300),
    )
    for slowdown in (np.inf, 0.02):
        cap_w = best_cap(curve, max_slowdown=slowdown)
        assert curve.runtime_s(cap_w) <= (1 + slowdown + 1e-8) * curve.runtime_s(300)
        assert curve.power_w(cap_w) * curve.runtime_s(cap_w) <= energy_j[relative_runtime <= 1 + slowdown].min() * (
            1 + 1e-6
        )


def test_curve_rejects_cap_outside_measured_range():
    with pytest.raises(ValueError, match="only measured from 100 to 300 W"):
        fit_synthetic_curve(CAPS_W, 1 / CAPS_W).power_w(301)


def test_peers_model_has_lower_error_than_cubic_on_zeus(shared):
    fits = [fit_curves(read_sweep(path).sweeps) for path in sorted((shared / "data" / "caps" / "zeus").glob("*.csv"))]
    assert [len(fit.curves) for fit in fits] == [53, 68]
    all_errors = [fit.compute_mean_errors() for fit in fits]
    assert all(errors["power_w"]["peers"] < errors["power_w"]["cubic"] for errors in all_errors)
    assert sum(errors["runtime_s"]["peers"] for errors in all_errors) < 0.6 * sum(
        errors["runtime_s"]["cubic"] for errors in all_errors
    )
