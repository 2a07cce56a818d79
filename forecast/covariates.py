"""Known and observed covariates: their standardization, and their features at each origin."""

from dataclasses import replace

import numpy as np

from forecast.grid import PrefixSums, get_actuals
from forecast.profile import Profile
from forecast.series import Floats, ForecastError, Indexes, Series
from forecast.settings import Settings

MAX_Z_SCORE = 10


def add_covariate_statistics(
    profile: Profile, series: Series, known_names: tuple[str, ...], observed_names: tuple[str, ...]
) -> Profile:
    """Return `profile` with the named covariates' means and standard deviations over the steps of `series.values`."""
    profile = replace(profile, known_names=known_names, observed_names=observed_names)
    means, scales = [], []
    for _, values in _list_covariates(series, profile):
        sample = np.empty(0) if values is None else values[: len(series.values)]
        sample = sample[~np.isnan(sample)]
        varies = len(sample) and np.ptp(sample)
        means.append(float(sample.mean()) if varies else 0.0)
        scales.append(float(sample.std()) if varies else 0.0)
    return replace(profile, covariate_means=tuple(means), covariate_scales=tuple(scales))


def find_missing_covariate(series: Series, profile: Profile) -> str | None:
    """Return the name of a covariate that the models use and `series` lacks, or None."""
    covariates = zip(_list_covariates(series, profile), profile.covariate_scales, strict=True)
    return next((name for (name, values), scale in covariates if scale and values is None), None)


def check_covariates(series: Series, profile: Profile) -> None:
    """Raise a `ForecastError` if `series` lacks a covariate that the models use."""
    if (name := find_missing_covariate(series, profile)) is not None:
        raise ForecastError(
            f"Series '{series.name}' has no covariate '{name}', which the model was trained on. "
            "Provide the covariate, or retrain the model."
        )


def standardize_covariates(series: Series, profile: Profile) -> list[Floats]:
    """Return the z-scores of each known and then each observed covariate. An unused covariate is an empty array."""
    return [
        np.empty(0) if values is None or not scale else np.clip((values - mean) / scale, -MAX_Z_SCORE, MAX_Z_SCORE)
        for (_, values), mean, scale in zip(
            _list_covariates(series, profile), profile.covariate_means, profile.covariate_scales, strict=True
        )
    ]


def compute_covariate_features(
    series: Series, origins: Indexes, profile: Profile, settings: Settings
) -> tuple[Floats, Floats, Floats]:
    """Compute `Windows.known`, `Windows.known_past` and `Windows.observed`. An unknown value is 0, the mean."""
    known_count = len(profile.known_names)
    known = np.zeros((len(origins), settings.horizon, known_count), np.float32)
    known_past = np.zeros((len(origins), known_count))
    observed = np.zeros((len(origins), len(profile.observed_names), 2))
    for column, values in enumerate(standardize_covariates(series, profile)):
        context_means = PrefixSums(values).compute_means(origins - settings.context, origins)
        if column < known_count:
            known[..., column], known_past[:, column] = get_actuals(values, origins, settings.horizon), context_means
        else:
            known_steps = np.flatnonzero(~np.isnan(values))
            latest = np.append(0, values[known_steps])[np.searchsorted(known_steps, origins)]
            observed[:, column - known_count] = np.column_stack([latest, context_means])
    return np.nan_to_num(known), np.nan_to_num(known_past), np.nan_to_num(observed)


def _list_covariates(series: Series, profile: Profile) -> list[tuple[str, Floats | None]]:
    known = [(name, series.known.get(name)) for name in profile.known_names]
    return known + [(name, series.observed.get(name)) for name in profile.observed_names]
