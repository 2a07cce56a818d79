"""The TFT's optimizer, covariates, warm start and GPU path."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from forecast import Series, Settings
from forecast.history import History
from forecast.models.tft import Tft
from forecast.models.tft_optimizer import BETAS, Optimizer
from forecast.models.tft_training import WARM_START_STEP_DIVISOR, train_tft
from forecast.pinball import LEVELS, compute_mean_pinball_loss

SETTINGS = Settings(context=8, horizon=4, train_steps=72)


def make_datasets(series):
    history = History(series, SETTINGS, tuple(sorted(series.known)), tuple(sorted(series.observed)))
    return history.make_training_examples(1000), history.make_validation_examples(100)


def train_model(datasets, settings=SETTINGS, previous=None):
    """Return the trained TFT and the planned number of optimizer steps."""
    totals = []
    tft, _ = train_tft(*datasets, settings, math.inf, lambda _, __, total: totals.append(total), previous)
    return tft, totals[-1]


def compute_loss(tft, examples):
    return compute_mean_pinball_loss(examples.target, tft.predict(examples.windows))


@pytest.fixture(scope="module")
def datasets():
    """Demand that depends on covariate 0 of each kind, and not on covariate 1."""
    known, observed = np.random.default_rng(0).normal(size=(2, 2, 1200))
    values = 100 + 10 * known[0] + 10 * np.roll(observed[0], 1)
    covariates = {"known": {"a": known[0], "b": known[1]}, "observed": {"c": observed[0], "d": observed[1]}}
    return make_datasets(Series("load", values, 7, **covariates))


@pytest.fixture(scope="module")
def trained_tft(datasets):
    return train_model(datasets)[0]


def test_optimizer_matches_pytorch_adam():
    inputs = torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))
    network = torch.nn.Linear(3, 2)
    reference, learning_rates = copy.deepcopy(network), torch.linspace(0.1, 0.01, 6)
    optimizer = Optimizer(network, lambda index: network(inputs[index]).square().sum(), learning_rates)
    adam = torch.optim.Adam(reference.parameters(), betas=BETAS)
    for batch, learning_rate in zip(inputs, learning_rates.tolist(), strict=True):
        optimizer.run_step()
        adam.zero_grad()
        reference(batch).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        adam.param_groups[0]["lr"] = learning_rate
        adam.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


def test_covariates_reduce_loss_below_unconditional_quantiles(trained_tft, datasets):
    _, validation = datasets
    unconditional = compute_mean_pinball_loss(validation.target, np.nanquantile(validation.target, LEVELS))
    assert compute_loss(trained_tft, validation) < 0.8 * unconditional


def test_importance_ranks_causal_covariates_above_irrelevant_ones(trained_tft, datasets):
    _, importance = trained_tft.compute_attention(datasets[1].windows)
    assert max(importance, key=importance.get) == "known covariate 0"
    assert importance["known covariate 0"] > 5 * importance["known covariate 1"]
    assert importance["observed covariate 0 (latest)"] > 2 * importance["observed covariate 1 (latest)"]


def test_warm_start_takes_fewer_steps_and_does_not_modify_previous_model(trained_tft, datasets):
    arrays = copy.deepcopy(trained_tft.export_arrays())
    tft, step_count = train_model(datasets, previous=trained_tft)
    assert step_count == SETTINGS.train_steps // WARM_START_STEP_DIVISOR
    assert compute_loss(tft, datasets[1]) < 1.02 * compute_loss(trained_tft, datasets[1])
    for name, array in trained_tft.export_arrays().items():
        assert_array_equal(array, arrays[name])


def test_previous_model_with_other_variables_is_ignored(trained_tft, wave):
    datasets, settings = make_datasets(wave), replace(SETTINGS, train_steps=2)
    (expected, _), (actual, _) = train_model(datasets, settings), train_model(datasets, settings, trained_tft)
    assert_array_equal(actual.predict(datasets[1].windows), expected.predict(datasets[1].windows))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
@pytest.mark.filterwarnings("error:RNN module weights")
def test_gpu_training_matches_cpu_and_restores_on_cpu(trained_tft, datasets, monkeypatch):
    _, validation = datasets
    assert trained_tft.network.device.type == "cuda"
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    restored = Tft(SETTINGS, **trained_tft.export_arrays())
    assert restored.network.device.type == "cpu"
    assert_allclose(restored.predict(validation.windows), trained_tft.predict(validation.windows), atol=0.01)
    cpu_loss = compute_loss(train_model(datasets)[0], validation)
    assert compute_loss(restored, validation) == pytest.approx(cpu_loss, rel=0.03)
