"""What a planner knows at each replanning time: forecasts from the past, the cap schedule and published prices."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from joulery_values.arguments import convert_arguments
from joulery_values.units import DAY_S
from optim.site.rolling_inputs import RollingSettings, SiteHistory
from simcore.arrays import Floats, Ints
from simcore.steps import StepPower

MAX_HISTORY_S = 28 * DAY_S
SPREAD_HISTORY_S = 7 * DAY_S
UPPER_Z_SCORE = 1.645  # of a 95% quantile, if errors are normal

type Forecaster = Callable[[Floats, float, int], tuple[Floats, Floats]]
"""Maps the means of the past steps, `step_s` and a step count to the expected value and 95% quantile of each step."""


@dataclass(frozen=True)
class Outlook:
    """The knowledge at one replanning time. Arrays have a value for each step of the horizon.

    Attributes:
        time_s: The replanning time, on the clock of the `SiteHistory`.
        step_s: The length of a step.
        has_history: Whether any load was measured before `time_s`. If not, the load forecast is meaningless.
        load_w: The expected load.
        upper_load_w: The load's 95% quantile.
        spread_w: The mean excess of the highest load in a step over the step's mean, during the past week.
        solar_w: The expected solar power.
        lower_solar_w: Its 5% quantile.
        cap_w: The lowest cap in each step.
        price_per_j: The published price, followed by its forecast.
        export_price_per_j: The same for exported energy.
        carbon_kg_per_j: The expected carbon intensity.
        marginal_cost_per_j: The price plus the carbon cost.
        published_count: The number of leading steps whose price is published.
        recent_price_per_j: The published prices of up to 28 past days, followed by those `published_count` steps.
        recent_load_w: The mean load of each step of those past days.
        recent_solar_w: The same for the available solar power.
    """

    time_s: float
    step_s: float
    has_history: bool
    load_w: Floats
    upper_load_w: Floats
    spread_w: float
    solar_w: Floats
    lower_solar_w: Floats
    cap_w: Floats
    price_per_j: Floats
    export_price_per_j: Floats
    carbon_kg_per_j: Floats
    marginal_cost_per_j: Floats
    published_count: int
    recent_price_per_j: Floats
    recent_load_w: Floats
    recent_solar_w: Floats


def compute_step_means(series: StepPower, edges_s: Floats) -> Floats:
    """Return the mean of `series` between consecutive `edges_s`. Each mean depends on its own interval only."""
    times_s = _merge_edges(series, edges_s)
    areas = series.sample_watts(times_s) * np.diff(times_s, append=edges_s[-1])
    return np.add.reduceat(areas, np.searchsorted(times_s, edges_s[:-1])) / np.diff(edges_s)


def reduce_steps(function: np.ufunc, series: StepPower, edges_s: Floats) -> Floats:
    """Reduce the values of `series` between consecutive `edges_s` with `np.minimum` or `np.maximum`."""
    times_s = _merge_edges(series, edges_s)
    return np.asarray(function.reduceat(series.sample_watts(times_s), np.searchsorted(times_s, edges_s[:-1])))


def _merge_edges(series: StepPower, edges_s: Floats) -> Floats:
    """Return the start times of the intervals into which `edges_s` and the steps of `series` cut each other."""
    first, last = np.searchsorted(series.times_s, [edges_s[0], edges_s[-1]])
    return np.union1d(edges_s[:-1], series.times_s[first:last])


def split_cap(cap: StepPower, edges_s: Floats) -> tuple[Floats, Floats, Ints]:
    """Return the watts, the length in steps and the step index of each interval of constant cap within a step."""
    times_s = _merge_edges(cap, edges_s)
    indices = np.searchsorted(edges_s, times_s, side="right") - 1
    return cap.sample_watts(times_s), np.diff(times_s, append=edges_s[-1]) / np.diff(edges_s)[indices], indices


class _PriceSource:
    """Joins the published prices to a forecast, which is reused until the next publication."""

    def __init__(self, prices: Floats, forecaster: Forecaster, settings: RollingSettings) -> None:
        self.prices, self._forecaster, self._settings = prices, forecaster, settings
        self._published_end, self._forecast = -1, np.empty(0)

    def build_horizon(self, index: int, published_end: int) -> Floats:
        """Return the prices from step `index` on, of which those before step `published_end` are published."""
        step_s, count = self._settings.step_s, self._settings.step_count
        if self._published_end != published_end or published_end + len(self._forecast) < index + count:
            history = self.prices[max(published_end - math.ceil(MAX_HISTORY_S / step_s), 0) : published_end]
            self._forecast = self._forecaster(history, step_s, index + 2 * count - published_end)[0]
            self._published_end = published_end
        unpublished = self._forecast[max(index - published_end, 0) : index + count - published_end]
        return np.concatenate([self.prices[index:published_end], unpublished])


class OutlookSource:
    """Builds the outlooks of a site on a grid whose step 0 starts at `origin_s`.

    Only this class reads the true series on the planner's behalf, and it slices off the future.
    """

    def __init__(
        self, history: SiteHistory, forecaster: Forecaster, settings: RollingSettings, origin_s: float
    ) -> None:
        site, tariff, step_s = history.site, history.site.tariff, settings.step_s
        self._forecaster, self._settings, self._carbon_price_per_kg = forecaster, settings, tariff.carbon_price_per_kg
        self._forecasters = history.forecasters
        self._history_count = math.ceil(MAX_HISTORY_S / step_s)
        self._past_count = min(int(origin_s // step_s), self._history_count)
        future_count = math.ceil((site.end_s - origin_s) / step_s) + settings.step_count
        self._edges_s = edges_s = origin_s + step_s * np.arange(-self._past_count, future_count + 1)
        self._load_w, self._solar_w, self._carbon_kg_per_j = (
            compute_step_means(series, edges_s) for series in (site.load, site.solar, tariff.carbon_kg_per_j)
        )
        self._price, self._export_price = (
            _PriceSource(compute_step_means(series, edges_s), forecaster, settings)
            for series in (tariff.price_per_j, tariff.export_price_per_j)
        )
        self._spread_w = reduce_steps(np.maximum, site.load, edges_s) - self._load_w
        self._cap_w = reduce_steps(np.minimum, site.cap, edges_s)
        self._published_ends = (np.searchsorted(edges_s, history.list_published_ends(edges_s), "right") - 1).clip(0)

    def build_outlook(self, step_index: int) -> Outlook:
        """Return the knowledge at the start of step `step_index`."""
        index, count, step_s = self._past_count + step_index, self._settings.step_count, self._settings.step_s
        past = slice(max(index - self._history_count, 0), index)
        time_s = float(self._edges_s[index])
        load_w, upper_load_w = self._forecast_series("load", self._load_w[past], time_s)
        solar_w, upper_solar_w = self._forecast_series("solar", self._solar_w[past], time_s)
        carbon_kg_per_j = self._forecast_series("carbon", self._carbon_kg_per_j[past], time_s)[0]
        published_end = min(int(self._published_ends[index]), index + count)
        price_per_j = self._price.build_horizon(index, published_end)
        spreads_w = self._spread_w[past][-math.ceil(SPREAD_HISTORY_S / step_s) :]
        return Outlook(
            time_s=time_s,
            step_s=step_s,
            has_history=index > 0,
            load_w=load_w,
            upper_load_w=upper_load_w,
            spread_w=max(float(spreads_w.mean()), 0.0) if index else 0.0,
            solar_w=solar_w,
            lower_solar_w=np.clip(2 * solar_w - upper_solar_w, 0, solar_w),
            cap_w=self._cap_w[index : index + count],
            price_per_j=price_per_j,
            export_price_per_j=self._export_price.build_horizon(index, published_end),
            carbon_kg_per_j=carbon_kg_per_j,
            marginal_cost_per_j=price_per_j + self._carbon_price_per_kg * carbon_kg_per_j,
            published_count=max(published_end - index, 0),
            recent_price_per_j=self._price.prices[past.start : published_end],
            recent_load_w=self._load_w[past],
            recent_solar_w=self._solar_w[past],
        )

    def _forecast_series(self, name: str, past: Floats, time_s: float) -> tuple[Floats, Floats]:
        """Return the expected and upper path of the non-negative series `name`, whose `past` ends at `time_s`."""
        if not past.any():
            return np.zeros(self._settings.step_count), np.zeros(self._settings.step_count)
        if name in self._forecasters:
            expected, upper = self._forecasters[name](past, time_s)
        else:
            expected, upper = self._forecaster(past, self._settings.step_s, self._settings.step_count)
        expected = np.maximum(expected, 0.0)
        return expected, np.maximum(upper, expected)


@convert_arguments
def iter_outlooks(
    history: SiteHistory, forecaster: Forecaster, settings: RollingSettings, every_s: float | None = None
) -> Iterator[Outlook]:
    """Yield the outlook at each replanning time in the window, and last the outlook at the window's end.

    Args:
        history: The true series.
        forecaster: Forecasts each series from its past.
        settings: The step and the horizon.
        every_s: The interval between outlooks, rounded to whole steps. The default is one step.
    """
    source, end_s = OutlookSource(history, forecaster, settings, history.start_s), history.site.end_s
    stride = max(round((every_s or 0) / settings.step_s), 1)
    for step_index in range(0, math.ceil((end_s - history.start_s) / settings.step_s), stride):
        yield source.build_outlook(step_index)
    yield OutlookSource(history, forecaster, settings, end_s).build_outlook(0)
