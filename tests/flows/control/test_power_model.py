"""The curves of jobs in Slurm."""

import threading

import pytest

from flows.calibration_file import Calibration
from flows.control.curve_cache import CurveCache
from flows.control.power_model import JobFeatures, PowerModel
from flows.errors import SettingError
from flows.settings import parse_settings
from flows.workloads.batch.config import BatchSettings
from forecast.site_power.model import Regression, SitePowerModel


def create_model(directory, **keys):
    keys = {"jobs": "jobs.csv", "idle_w": 100} | keys
    return PowerModel(parse_settings(BatchSettings, keys, base_directory=directory))


def test_node_types_without_a_job_log(tmp_path):
    node_types = [
        {"name": "cpu", "count": 4, "busy_w": 300},
        {"name": "gpu", "count": 2, "busy_w": 1100, "partitions": ["gpu"]},
    ]
    model = create_model(tmp_path, node_type=node_types)
    curves = model.predict_curves([JobFeatures(partition="gpu", nodes=2), JobFeatures(partition="debug", nodes=3)])
    assert [curve.watts for curve in curves] == [pytest.approx([2000]), pytest.approx([600])]
    assert (model.license_total_w, model.idle_w, model.select_partition("debug,gpu")) == (2800, 600, "gpu")
    with pytest.raises(SettingError, match="partitions"):
        create_model(tmp_path, node_type=[node_types[0], node_types[0] | {"name": "other"}])


@pytest.mark.parametrize("content", ["", "\n", "job,submit,runtime,nodes\n", "; MaxNodes: 8\n"])
def test_log_without_rows_is_empty(tmp_path, content):
    (tmp_path / "jobs.csv").write_text(content)
    model = create_model(tmp_path, nodes=2, busy_w=500)
    assert model.license_total_w == 800 and "empty" in model.warnings[0]


def test_measured_log_gives_the_maximum_of_each_name(tmp_path):
    rows = [
        f"{index},{index},100,200,1,{energy_j},{name}"
        for index, (name, energy_j) in enumerate([("a", 30_000), ("a", 35_000), ("b", 60_000)])
    ]
    (tmp_path / "jobs.csv").write_text(
        "\n".join(["JobID,Submit,ElapsedRaw,Timelimit,NNodes,ConsumedEnergyRaw,JobName", *rows, ""])
    )
    model = create_model(tmp_path, nodes=4)
    watts = [curve.watts[-1] for curve in model.predict_curves([JobFeatures(name) for name in ("b", "new")])]
    assert (watts, model.license_total_w) == (pytest.approx([500, 500]), 2000)


def test_catalogue_without_a_job_log(tmp_path):
    (tmp_path / "catalogue.csv").write_text("program,watts\nlight,50\nheavy,700\n")
    model = create_model(tmp_path, nodes=2, busy_w=500, catalogue="catalogue.csv")
    curves = model.predict_curves([JobFeatures("light"), JobFeatures("unknown")])
    assert ([curve.watts[-1] for curve in curves], model.license_total_w) == (pytest.approx([50, 400]), 1400)


def test_calibration_gives_the_watts_the_bound_and_the_license_total(tmp_path):
    regression = Regression(dynamic_w=310, effects_w={"name": {"a": 50}}, bound_scale=1.1)
    fitted = SitePowerModel(node_count=8, base_w=200, idle_w=100, busy_w=410, submission=regression)
    calibration = Calibration(nodes=8, error=0.1, bias=0, exceedance=0, headroom=0, model=fitted)
    (tmp_path / "calibration.json").write_bytes(calibration.serialize_json())
    model = create_model(tmp_path, calibration="calibration.json")
    curves = model.predict_curves([JobFeatures("a"), JobFeatures("b")])
    assert [curve.watts[-1] for curve in curves] == pytest.approx([360, 310])
    assert (model.license_total_w, model.bound.compute_upper_w(800.0)) == pytest.approx((2880, 1100))


def test_unmatched_job_gets_the_application_of_highest_power(tmp_path):
    rows = [
        f"{name},{cap_w},{cap_w * factor},{100 + (300 - cap_w) / 4}\n"
        for name, factor in (("light", 0.7), ("heavy", 1.0), ("medium", 0.8))
        for cap_w in (150, 200, 250, 300)
    ]
    (tmp_path / "sweep.csv").write_text("application,cap_w,power_w,runtime_s\n" + "".join(rows))
    model = create_model(tmp_path, nodes=2, sweep="sweep.csv", base_w=100, device="gpu")
    curves = model.predict_curves([JobFeatures(name) for name in ("light", *"abcdef")])
    assert [curve.watts[-1] for curve in curves] == pytest.approx([210] + [300] * 6, rel=0.01)
    assert (curves[0].cap_w[0], curves[0].slowdown[0]) == pytest.approx((150, 1.375), rel=0.01)


def test_slow_prediction_does_not_block_and_a_failed_one_is_retried():
    is_released, job = threading.Event(), JobFeatures("a")

    def predict_curves(jobs):
        if not is_released.is_set():
            is_released.wait(10)
            raise ValueError("invalid sweep")
        return ["curve"] * len(jobs)

    cache = CurveCache(predict_curves)
    assert cache.fetch_curves([job], 0.05) == {}
    is_released.set()
    cache._thread.join()
    assert "invalid sweep" in cache.fault
    assert (cache.fetch_curves([job], None), cache.fault) == ({job: "curve"}, None)
