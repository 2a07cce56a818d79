"""The statistics that normalize one series: its moving average window, seasonal periods and magnitude."""

from dataclasses import dataclass

import numpy as np

from forecast.daily import find_day_steps
from forecast.grid import PrefixSums, get_actuals, make_cubic_grid, sample_stratified
from forecast.series import Floats
from forecast.settings import Settings

CLOCK_CYCLES_S = {"minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
MAX_LEAD_GROUPS = 4  # of a day-ahead forecast; at shorter horizons, separate shifts only add variance
MIN_CYCLES = 2  # a period is used only if the history contains this many cycles of it


@dataclass(frozen=True)
class Profile:
    """The statistics of one series. The field names are keys of the saved model format.

    Attributes:
        window: The length of the tuned moving average, in steps.
        period: The strongest seasonal period in steps, or 0 if there is none.
        cycles: The keys of `CLOCK_CYCLES_S` that are in use.
        typical: The mean absolute value.
        noise: The mean absolute difference between consecutive known values.
        counts: Whether all values are integers.
        signed: Whether any value is negative.
        day_steps: The number of steps in a day if the forecast is a day-ahead one, or else 0.
        lead_groups: The number of parts of the horizon that are calibrated separately.
        known_names: The known covariates of all series that were trained together, in column order.
        observed_names: The same for observed covariates.
        covariate_means: The mean of each known and then each observed covariate.
        covariate_scales: Their standard deviations, with 0 for one that is constant or that this series lacks.
    """

    window: int
    period: int = 0
    cycles: tuple[str, ...] = ()
    typical: float = 0.0
    noise: float = 0.0
    counts: bool = False
    signed: bool = False
    day_steps: int = 0
    lead_groups: int = 1
    known_names: tuple[str, ...] = ()
    observed_names: tuple[str, ...] = ()
    covariate_means: tuple[float, ...] = ()
    covariate_scales: tuple[float, ...] = ()

    def compute_periods(self, step_s: float) -> tuple[int, ...]:
        """Return the detected period and then that of each clock cycle, in steps, with 0 for an unused one."""
        periods = (length_s / step_s if name in self.cycles else 0 for name, length_s in CLOCK_CYCLES_S.items())
        # A rounded period drifts out of phase, so its relative rounding error must be at most 0.1%.
        return (self.period, *(round(steps) if abs(steps - round(steps)) <= steps / 1000 else 0 for steps in periods))


def tune_profile(values: Floats, step_s: float, settings: Settings) -> Profile:
    """Estimate the profile of `values`. A very short or constant series gets the default window and no periods."""
    known_values = values[~np.isnan(values)]
    if len(known_values) < 8:
        return Profile(settings.context)
    if (known_values == known_values[0]).all():  # constant values carry no information about later variation
        return Profile(settings.context, typical=abs(float(known_values[0])))
    max_cycle_s = len(known_values) * step_s / MIN_CYCLES
    day_steps = find_day_steps(step_s, settings.horizon)
    return Profile(
        window=_choose_window(known_values, settings),
        period=find_period(values, settings.context),
        cycles=tuple(name for name, length_s in CLOCK_CYCLES_S.items() if 4 * step_s <= length_s <= max_cycle_s),
        typical=float(np.abs(known_values).mean()),
        noise=float(np.abs(np.diff(known_values)).mean()),
        counts=bool((known_values == known_values.round()).all()),
        signed=bool((known_values < 0).any()),
        day_steps=day_steps,
        lead_groups=min(MAX_LEAD_GROUPS, settings.horizon) if day_steps else 1,
    )


def _choose_window(values: Floats, settings: Settings) -> int:
    """Choose the moving average length that minimizes the absolute error over the horizon."""
    all_origins = np.arange(min(settings.context, len(values) // 2), len(values))
    origins = sample_stratified(all_origins, 1 + 200_000 // settings.horizon)
    actual, sums = get_actuals(values, origins, settings.horizon), PrefixSums(values)
    lengths = make_cubic_grid(min(8 * settings.context, len(values) // 2), 24)
    errors = [np.nansum(np.abs(actual - sums.compute_means(origins - length, origins)[:, None])) for length in lengths]
    return int(lengths[np.argmin(errors)])


def find_period(values: Floats, detrend_steps: int) -> int:
    """Find the lag of the highest significant autocorrelation peak, or 0 if there is none.

    Among peaks of almost equal height, the shortest lag is chosen. `detrend_steps` is the radius of the moving
    average that is subtracted first.
    """
    steps = np.arange(len(values))
    stabilized = np.sqrt(values - min(0, np.nanmin(values)))
    # A trend masks a short period, and detrending with a small radius removes a long one, so two radii are tried.
    for radius in (detrend_steps, len(values) // (2 * MIN_CYCLES)):
        detrended = np.nan_to_num(stabilized - PrefixSums(stabilized).compute_means(steps - radius, steps + radius + 1))
        if detrended.std() > 1e-6 * np.nanmean(stabilized) and (period := _find_significant_peak(detrended)):
            return period
    return 0


def _find_significant_peak(detrended: Floats) -> int:
    limit = np.quantile(np.abs(detrended), 0.98) or np.inf  # winsorize, so that a few bursts do not produce a peak
    spectrum = np.fft.rfft(np.clip(detrended, -limit, limit), 2 << len(detrended).bit_length())
    correlation = np.fft.irfft(np.abs(spectrum) ** 2)[: len(detrended) // MIN_CYCLES + 1]
    correlation /= correlation[0]
    # Bartlett's formula: a smoother series has higher spurious peaks. The threshold is 5 standard errors, because
    # thousands of lags are tested.
    standard_error = np.sqrt((2 * np.cumsum(correlation**2) - 1) / len(detrended))
    is_after_zero_crossing = np.minimum.accumulate(correlation) < 0
    height = np.where(
        is_after_zero_crossing & (correlation > np.maximum(5 * np.roll(standard_error, 1), 0.02)), correlation, 0
    )
    peaks = np.flatnonzero((height > 0.9 * height.max()) & (height >= np.roll(height, -1)))
    return int(peaks[0] + np.argmax(height[peaks[0] : peaks[0] * 3 // 2])) if len(peaks) else 0
