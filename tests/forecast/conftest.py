import numpy as np
import pytest

from forecast import Series, Settings, fit


@pytest.fixture(scope="session")
def settings():
    return Settings(context=24, horizon=12, train_steps=60, train_limit_s=1e6)


@pytest.fixture(scope="session")
def true_rate():
    """The expected requests in each of 3,000 hours, a sinusoid with a period of one day."""
    return 100 + 60 * np.sin(2 * np.pi * np.arange(3000) / 24)


@pytest.fixture(scope="session")
def wave(true_rate):
    """Poisson counts with the mean `true_rate`."""
    return Series("wave", np.random.default_rng(0).poisson(true_rate), 3600, clock_s=0)


@pytest.fixture(scope="session")
def trained_forecaster(wave, settings):
    """A forecaster with every model, trained on the first 2,000 hours of `wave`."""
    return fit([wave.before(2000)], settings)
