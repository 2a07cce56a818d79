"""The saved model format, and the checks for reusing a saved model."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from forecast import MODELS, Forecaster, ForecastError, Series, fit, storage


@pytest.fixture(scope="module")
def saved_bytes(trained_forecaster):
    return trained_forecaster.to_bytes()


def patch_archive(saved_bytes, edit):
    arrays = dict(np.load(io.BytesIO(saved_bytes), allow_pickle=False))
    header = json.loads(arrays.pop("header").tobytes())
    edit(header, arrays)
    buffer = io.BytesIO()
    np.savez(buffer, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return buffer.getvalue()


def get_array_key(header, model, name):
    return f"{header['models'].index(model)}/{name}"


def test_round_trip_preserves_forecasts_without_pickle(saved_bytes, trained_forecaster, wave, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = Forecaster.from_bytes(saved_bytes)
    assert loaded.chosen("wave") == trained_forecaster.chosen("wave")
    for model in (None, *MODELS):
        assert_array_equal(loaded.predict(wave, [2500], model), trained_forecaster.predict(wave, [2500], model))


def test_unknown_format_version_is_reported(saved_bytes):
    with pytest.raises(ForecastError, match="format version 99"):
        Forecaster.from_bytes(patch_archive(saved_bytes, lambda header, arrays: header.update(format_version=99)))


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: b"time,watts\n",
        lambda data: pickle.dumps({"format_version": 1}),
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes(50) + data[5050:],
    ],
)
def test_corrupt_bytes_are_rejected(saved_bytes, corrupt_bytes):
    with pytest.raises(ForecastError, match="damaged"):
        Forecaster.from_bytes(corrupt_bytes(saved_bytes))


@pytest.mark.parametrize(
    "edit",
    [
        lambda header, arrays: header.pop("series"),
        lambda header, arrays: header["series"]["wave"].update(weights={"arima": 1.0}),
        lambda header, arrays: header["settings"].update(horizon=5),
        lambda header, arrays: arrays.update({get_array_key(header, "linear", "weights"): np.array([{}])}),
        lambda header, arrays: arrays.pop(get_array_key(header, "tft", "output_layer.bias")),
        lambda header, arrays: arrays[get_array_key(header, "tft", "output_layer.bias")].fill(np.nan),
        lambda header, arrays: arrays[get_array_key(header, "boosting", "nodes")]["left"].fill(0),
        lambda header, arrays: arrays[get_array_key(header, "boosting", "nodes")]["right"].fill(10**6),
        lambda header, arrays: arrays[get_array_key(header, "boosting", "nodes")]["feature_idx"].fill(10**6),
        lambda header, arrays: arrays[get_array_key(header, "boosting", "columns")].fill(3),
    ],
)
def test_inconsistent_archive_is_rejected(saved_bytes, edit):
    with pytest.raises(ForecastError, match="damaged"):
        Forecaster.from_bytes(patch_archive(saved_bytes, edit))


def test_model_becomes_stale_above_25_percent_new_data(trained_forecaster, wave, settings):
    assert trained_forecaster.retrain_reason([wave.before(2000)], settings) is None
    assert trained_forecaster.retrain_reason([wave.before(2500)], settings) is None
    assert "stale: 'wave' has 501 new steps" in trained_forecaster.retrain_reason([wave.before(2501)], settings)


def test_sliding_window_is_aligned_by_timestamps(trained_forecaster, wave, settings):
    def make_window(start):
        return Series("wave", wave.values[start : start + 2000], 3600, start * 3600)

    assert trained_forecaster.retrain_reason([make_window(300)], settings) is None
    assert "600 new steps" in trained_forecaster.retrain_reason([make_window(600)], settings)


def test_sliding_window_without_timestamps_is_aligned_by_values(wave, settings):
    settings = replace(settings, model="linear")
    forecaster = fit([Series("wave", wave.values[:1000], 3600)], settings)

    def get_retrain_reason(values):
        return forecaster.retrain_reason([Series("wave", values, 3600)], settings)

    assert get_retrain_reason(wave.values[100:1100]) is None
    assert "400 new steps" in get_retrain_reason(wave.values[400:1400])
    assert "does not continue" in get_retrain_reason(wave.values[1500:])


def test_loss_drift_requires_retraining(trained_forecaster, wave, settings):
    values = wave.values[:2200].copy()
    values[2000:] = np.random.default_rng(0).permutation(values[2000:])
    assert "error drifted" in trained_forecaster.retrain_reason([replace(wave, values=values)], settings)


def test_changed_data_or_settings_require_retraining(trained_forecaster, wave, settings):
    history = wave.before(2000)
    assert "horizon changed from 12 to 6" in trained_forecaster.retrain_reason([history], replace(settings, horizon=6))
    assert "step changed" in trained_forecaster.retrain_reason([replace(history, step_s=60)], settings)
    assert "'other' is new" in trained_forecaster.retrain_reason([history, replace(history, name="other")], settings)
    assert "later than the end" in trained_forecaster.retrain_reason([wave.before(1500)], settings)


def test_archive_above_uncompressed_size_limit_is_rejected(saved_bytes, monkeypatch):
    monkeypatch.setattr(storage, "MAX_UNCOMPRESSED_BYTES", len(saved_bytes) // 2)
    with pytest.raises(ForecastError, match="unpacks to over"):
        Forecaster.from_bytes(saved_bytes)


def test_corrupt_array_header_is_rejected_before_allocation(saved_bytes):
    uncompressed = patch_archive(saved_bytes, lambda header, arrays: arrays.update({"0/extra": np.zeros(10_000)}))
    with pytest.raises(ForecastError, match="damaged"):
        Forecaster.from_bytes(uncompressed.replace(b"(10000,), }" + b" " * 12, b"(10000" + b"0" * 12 + b",), }"))
