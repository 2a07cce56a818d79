"""The lags, regularization and calibration of day-ahead forecasts are disabled at short horizons."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from forecast import Series, Settings, fit
from forecast.history import History
from forecast.models.tft_training import Trainer
from forecast.windows import make_windows

SHORT_HORIZON, DAY_AHEAD_HORIZON = 2, 24  # in hourly steps


def test_burst_on_previous_day_is_a_regressor_only_at_day_ahead(wave):
    values = wave.values.copy()
    values[2000 - 24] = 500
    series = Series("burst", values, 3600, clock_s=0)
    short, day_ahead = (
        make_windows(series, np.array([2000]), History(series, settings).profile, settings)
        for settings in (Settings(context=12, horizon=horizon) for horizon in (SHORT_HORIZON, DAY_AHEAD_HORIZON))
    )
    assert not short.baselines.any()
    assert_allclose(day_ahead.level + day_ahead.scale * day_ahead.baselines[0, 0, 0], 500, rtol=1e-5)


@pytest.mark.parametrize(
    ("horizon", "epoch_count", "has_noise", "lead_groups"),
    [(SHORT_HORIZON, 30, False, 1), (DAY_AHEAD_HORIZON, 10, True, 4)],
)
def test_regularization_and_lead_groups_depend_on_horizon(
    wave, monkeypatch, horizon, epoch_count, has_noise, lead_groups
):
    trainer_spy = Mock(wraps=Trainer)
    monkeypatch.setattr("forecast.models.tft_training.Trainer", trainer_spy)
    monkeypatch.setattr("forecast.models.tft_training.Optimizer.run_step", lambda self: None)
    monkeypatch.setattr("forecast.models.boosting.MAX_TREES", 2)
    settings = Settings(context=12, horizon=horizon, model="tft", train_limit_s=1e6, tft_early_stopping_rounds=1)
    forecaster = fit([wave.before(1300)], settings)
    _, examples, _, step_count, _, noise_scale = trainer_spy.call_args.args
    assert step_count == epoch_count * len(examples) // Settings.tft_batch_size
    assert (noise_scale > 0) == has_noise
    assert forecaster.fitted["wave"].profile.lead_groups == lead_groups
