"""The input features of every model: the data before each origin, normalized by its level and scale."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol, runtime_checkable

import numpy as np

from forecast.covariates import compute_covariate_features
from forecast.grid import (
    PrefixSums,
    compute_floors,
    compute_nan_median,
    compute_nan_quantiles,
    get_actuals,
    make_cubic_grid,
    sample_stratified,
    take_or_nan,
)
from forecast.pinball import LEVELS
from forecast.profile import CLOCK_CYCLES_S, Profile
from forecast.seasons import estimate_season
from forecast.series import Bools, Floats, Indexes, Series
from forecast.settings import Settings

MAX_CONTEXT_BINS = 16
MAX_LEAD_KNOTS = 10
MAX_ROWS = 80_000  # of a tabular model's training set
LEADS_PER_ORIGIN = 4  # training rows that are sampled at one origin
MEAN_SPANS = (1, 2, 4, 16, 64)  # lengths of the long-term means, in contexts
QUANTILE_SPANS = (1, 8)  # lengths of the intervals whose quantiles are features, in contexts
QUANTILE_SAMPLE_SIZE = 120
CYCLES_BY_SEASON = {"season": 21, "minute": 21, "hour": 21, "day": 7, "week": 4}  # earlier cycles that are averaged
MAX_TARGET = 100  # in units of `Windows.scale`, so that a jump after constant demand does not dominate the loss
# The feature names are part of the saved model format, because they are the TFT's variable names.
SHAPE_NAMES = (*(f"usual change by {season}" for season in CYCLES_BY_SEASON), "usual spread by season")
BASELINE_NAMES = ("same time yesterday", "median of 7 days", "same time last week")
SUMMARY_NAMES = (
    *(f"mean of {span} {'contexts' if span > 1 else 'context'}" for span in MEAN_SPANS),
    *(
        f"P{100 * level:.0f} of {span} {'contexts' if span > 1 else 'context'}"
        for span in QUANTILE_SPANS
        for level in LEVELS
    ),
    "noise",
    "long-run noise",
    "scale",
    "level",
    "gap before the origin",
)


@dataclass(frozen=True)
class Windows:
    """The features of a set of origins, one row for each. Demand is normalized as (demand - level) / scale."""

    level: Floats  # the tuned moving average, in units of demand
    scale: Floats  # the recent variability, in units of demand
    past: Floats  # (origins, bins): the mean of each context bin, starting with the newest and narrowest
    roughness: Floats  # (origins, bins): the mean absolute difference between consecutive values
    summary: Floats  # (origins, SUMMARY_NAMES)
    last_cycle: Floats  # (origins, horizon): the latest seasonal cycle, repeated
    seasonal_level: Floats  # (origins, CYCLES_BY_SEASON): the expected level at this phase
    shapes: Floats  # (origins, horizon, SHAPE_NAMES): the expected change of demand from this phase on
    phase: Floats  # (origins, clock cycles): the origin's angle in radians, NaN for an unused cycle
    phase_step: Floats  # (origins, clock cycles): the angle of one step in radians
    known: Floats  # (origins, horizon, known covariates): the z-score at each lead
    known_past: Floats  # (origins, known covariates): the mean z-score in the context
    observed: Floats  # (origins, observed covariates, 2): the latest z-score, and the mean in the context
    baselines: Floats  # (origins, horizon, BASELINE_NAMES), 0 where unknown and unless the forecast is day-ahead
    floor: Floats  # (origins,): the lower bound of the forecast, in units of demand

    def __len__(self) -> int:
        return len(self.level)

    @property
    def horizon(self) -> int:
        """The number of steps to forecast."""
        return self.last_cycle.shape[1]

    @property
    def is_constant(self) -> Bools:
        """Whether demand was constant in each context. The errors of such windows have a distribution of their own."""
        return self.summary[:, SUMMARY_NAMES.index("noise")] == 0

    def __getitem__(self, rows: Indexes | slice) -> Windows:
        return Windows(*(getattr(self, field.name)[rows] for field in fields(self)))

    def compute_recent_means(self) -> Floats:
        """Compute the means of the newest 1, 4, 7, ... bins. They overlap, so equal weights form a smooth filter."""
        return (np.cumsum(self.past, axis=1) / np.arange(1, self.past.shape[1] + 1))[:, ::3]

    def get_past_covariates(self) -> Floats:
        """Return the covariate features that do not depend on the lead, of shape (origins, features)."""
        return np.hstack([self.known_past, self.observed[..., 0], self.observed[..., 1]])

    def encode_clock(self, leads: Indexes) -> Floats:
        """Return the sines and then the cosines of the clock cycles, of shape (origins, leads, 2 * cycles)."""
        angle = (self.phase[:, None] + leads[..., None] * self.phase_step[:, None]).astype(np.float32)
        return np.nan_to_num(np.concatenate([np.sin(angle), np.cos(angle)], axis=-1))

    def denormalize_quantiles(self, quantiles: Floats) -> Floats:
        """Convert normalized quantiles, (origins, horizon, quantiles), to sorted demand, at least `floor`."""
        demand = self.level[:, None, None] + self.scale[:, None, None] * np.sort(quantiles)
        return np.maximum(demand, self.floor[:, None, None])


class Model(Protocol):
    """The interface of the models in `forecast.models`."""

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles)."""

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, each under the name of the constructor argument that restores it."""


@runtime_checkable
class SeriesModel(Protocol):
    """The interface of the models that read the series itself instead of `Windows`."""

    def forecast(self, series: Series, origins: Indexes) -> Floats:
        """Return quantiles in the unit of `series`, (origins, horizon, quantiles), from the data before each origin."""

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, each under the name of the constructor argument that restores it."""


@dataclass(frozen=True)
class Examples:
    """Windows with the normalized demand that followed them."""

    windows: Windows
    target: Floats  # (origins, horizon), NaN where unknown
    weight: Floats  # (origins,): the scale over the series' mean scale, which makes the loss proportional to demand

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Indexes | slice) -> Examples:
        return Examples(self.windows[rows], self.target[rows], self.weight[rows])


def make_examples(series: Series, origins: Indexes, profile: Profile, settings: Settings) -> Examples:
    """Make one example for each origin."""
    windows = make_windows(series, origins, profile, settings)
    target = (get_actuals(series.values, origins, settings.horizon) - windows.level[:, None]) / windows.scale[:, None]
    return Examples(windows, np.clip(target, -MAX_TARGET, MAX_TARGET), windows.scale / windows.scale.mean())


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    """Concatenate the examples of several series."""
    columns = (np.concatenate([getattr(part.windows, field.name) for part in parts]) for field in fields(Windows))
    targets, weights = [part.target for part in parts], [part.weight for part in parts]
    return Examples(Windows(*columns), np.concatenate(targets), np.concatenate(weights))


def sample_origin_leads(examples: Examples, rng: np.random.Generator) -> tuple[Indexes, Indexes]:
    """Sample the rows of a tabular model: example indexes, and their leads of shape (indexes, `LEADS_PER_ORIGIN`)."""
    origin_count = min(MAX_ROWS, 8 * len(examples)) // LEADS_PER_ORIGIN
    sampling_weights = np.sqrt(examples.weight)
    origins = rng.choice(len(examples), origin_count, p=sampling_weights / sampling_weights.sum())
    return origins, rng.integers(examples.windows.horizon, size=(origin_count, LEADS_PER_ORIGIN))


def compute_bin_edges(context: int) -> Indexes:
    """Compute the edges of the bins of `Windows.past`, as lags from 0 to `context`."""
    return np.concatenate([[0], make_cubic_grid(context, MAX_CONTEXT_BINS)])


def build_lead_interpolation(horizon: int) -> Floats:
    """Build the (horizon, knots) matrix that interpolates linearly between the leads at which a model is fitted."""
    knots = make_cubic_grid(horizon, MAX_LEAD_KNOTS) - 1
    return np.stack([np.interp(np.arange(horizon), knots, basis) for basis in np.eye(len(knots))], axis=1)


def make_windows(series: Series, origins: Indexes, profile: Profile, settings: Settings) -> Windows:
    """Compute the features of each origin. Row `i` depends only on `series.values[:origins[i]]`."""
    lags = _LagStatistics(series.values, origins, max(MEAN_SPANS[-1] * settings.context, profile.window))
    edges, spans = compute_bin_edges(settings.context), settings.context * np.array(MEAN_SPANS)
    level = np.nan_to_num(lags.compute_means(0, np.array([profile.window])))
    past = np.nan_to_num(lags.compute_means(edges[:-1], edges[1:]) - level)
    long_means = np.nan_to_num(lags.compute_means(0, spans) - level)
    noise = np.nan_to_num(lags.compute_roughness(0, settings.context * np.array([1, 8])))
    deviation = (np.abs(past - long_means[:, :1]) * np.diff(edges)).sum(axis=1, keepdims=True) / settings.context
    scale = deviation + noise.mean(axis=1, keepdims=True) / 2 + 0.02 * profile.noise + 1e-6 * np.abs(level) + 1e-12

    summary = [
        long_means / scale,
        *(np.nan_to_num(lags.compute_quantiles(span * settings.context) - level) / scale for span in QUANTILE_SPANS),
        noise / scale,
        np.log(scale / (np.abs(level) + scale)),
        np.log((np.abs(level) + scale) / (profile.typical + scale)),
        np.log1p(lags.gap_steps[:, None]),
    ]
    seasonal_level, shapes = _compute_seasonal_features(series, origins, profile, settings)
    baselines = _compute_baselines(series, origins, profile, settings) - level[..., None]
    last_cycle = _get_last_cycle(series, origins, profile, settings)
    return Windows(
        level[:, 0],
        scale[:, 0],
        past / scale,
        np.nan_to_num(lags.compute_roughness(edges[:-1], edges[1:])) / scale,
        np.hstack(summary),
        np.nan_to_num((last_cycle - level) / scale),
        np.nan_to_num((seasonal_level - level) / scale),
        np.clip(shapes / scale[..., None], -MAX_TARGET, MAX_TARGET).astype(np.float32),
        *_compute_phases(series, origins, profile),
        *compute_covariate_features(series, origins, profile, settings),
        np.nan_to_num(baselines / scale[..., None]).clip(-MAX_TARGET, MAX_TARGET).astype(np.float32),
        compute_floors(series.values, origins),
    )


class _LagStatistics:
    """Statistics of the values before each origin. Lags count known values only: gaps are skipped, not imputed."""

    def __init__(self, values: Floats, origins: Indexes, max_lag: int) -> None:
        known_steps = np.flatnonzero(~np.isnan(values[: origins.max()]))
        known_steps = known_steps[max(0, np.searchsorted(known_steps, origins.min()) - max_lag - 1) :]
        known_counts = np.searchsorted(known_steps, origins)
        self.gap_steps = origins - 1 - np.concatenate([[-1], known_steps])[known_counts]
        self._ends = known_counts[:, None]
        self._values = values[known_steps]
        self._value_sums = PrefixSums(self._values)
        self._difference_sums = PrefixSums(np.abs(np.diff(self._values, prepend=np.nan)))

    def compute_means(self, min_lag: Indexes | int, max_lag: Indexes) -> Floats:
        """Compute the mean of the values with `min_lag < lag <= max_lag`."""
        return self._value_sums.compute_means(self._ends - max_lag, self._ends - min_lag)

    def compute_quantiles(self, max_lag: int) -> Floats:
        """Compute the quantiles of a sample of the last `max_lag` values."""
        lags = sample_stratified(np.arange(1, max_lag + 1), QUANTILE_SAMPLE_SIZE)
        return compute_nan_quantiles(take_or_nan(self._values, self._ends - lags), LEVELS)

    def compute_roughness(self, min_lag: Indexes | int, max_lag: Indexes) -> Floats:
        """Compute the mean absolute first difference of the values with `min_lag < lag <= max_lag`."""
        return self._difference_sums.compute_means(self._ends - max_lag, self._ends - min_lag)


def _get_last_cycle(series: Series, origins: Indexes, profile: Profile, settings: Settings) -> Floats:
    detected_period, *clock_periods = profile.compute_periods(series.step_s)
    period = detected_period or max(clock_periods) or settings.context
    return take_or_nan(series.values, origins[:, None] - period + np.arange(settings.horizon) % period)


def _compute_baselines(series: Series, origins: Indexes, profile: Profile, settings: Settings) -> Floats:
    """Compute `Windows.baselines` before normalization, with NaN where unknown.

    Only day-ahead forecasts have them. At a shorter horizon, a burst on an earlier day can be far larger than any
    change within the horizon, so even a small gain on it dominates the forecast error.
    """
    day_steps = profile.day_steps
    if not day_steps or "day" not in profile.cycles:
        return np.full((len(origins), settings.horizon, len(BASELINE_NAMES)), np.nan)
    leads = np.arange(settings.horizon)
    steps, indexes = np.unique(origins[:, None] + leads % day_steps, return_inverse=True)
    days = take_or_nan(series.values, steps[:, None] - day_steps * np.arange(1, 8))
    last_week = take_or_nan(series.values, origins[:, None] - 7 * day_steps + leads % (7 * day_steps))
    return np.stack([days[indexes, 0], compute_nan_median(days)[indexes], last_week], axis=-1)


def _compute_seasonal_features(
    series: Series, origins: Indexes, profile: Profile, settings: Settings
) -> tuple[Floats, Floats]:
    """Compute `Windows.seasonal_level` and `Windows.shapes`, before normalization."""
    levels = np.full((len(origins), len(CYCLES_BY_SEASON)), np.nan)
    shapes = np.zeros((len(origins), settings.horizon, len(SHAPE_NAMES)))
    for index, (period, cycle_count) in enumerate(
        zip(profile.compute_periods(series.step_s), CYCLES_BY_SEASON.values(), strict=True)
    ):
        if period and len(series.values):
            estimate = estimate_season(series.values, origins, period, cycle_count, profile.window, settings)
            levels[:, index], shapes[..., index] = estimate.level, estimate.change
            if index == 0:  # only the detected period has a spread feature
                shapes[..., -1] = estimate.spread
    return levels, shapes


def _compute_phases(series: Series, origins: Indexes, profile: Profile) -> tuple[Floats, Floats]:
    """Compute `Windows.phase` and `Windows.phase_step`."""
    cycles_s = np.array([length_s if name in profile.cycles else np.nan for name, length_s in CLOCK_CYCLES_S.items()])
    time_s = (series.clock_s or 0) + origins[:, None] * series.step_s
    phase = 2 * np.pi * (time_s / cycles_s % 1)
    return phase, np.broadcast_to(2 * np.pi * series.step_s / cycles_s, phase.shape)
