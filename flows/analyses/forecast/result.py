"""The result of a forecast."""

from typing import Literal

from flows.records import Frame, Record
from flows.sections import SectionResult
from simcore.arrays import Floats


class ForecastMetrics(Record):
    """The summary of `joulery forecast`.

    `test_start` is an ISO date or elapsed seconds. `peak_p90_by_series` is the P90 of the horizon's largest step.
    `aggregation` says whether a step has the sum of counts or the mean of a gauge.
    """

    chosen: str
    chosen_by_series: dict[str, str]
    peak_p90_by_series: dict[str, float]
    aggregation: Literal["sum", "mean"]
    step_s: float
    test_start: str | int | float
    model_reused: bool
    scores: list[dict[str, str | int | float]]


class SeriesChartData(Record):
    """The data of one series' charts.

    Attributes:
        name: The series.
        fan: The last backtests and the forecast: offset (in steps from the end of the trace), actual, p10, p50, p90.
        horizon_scores: By model and lead (in steps): the mean pinball loss, and in the columns p10, p50 and p90 the
            coverage in percent. It is empty if no demand in the test window is known.
        attention_by_lag: The TFT's mean attention on each step of the context, latest first. None without a TFT.
        input_weights: The weight of each of the TFT's input variables.
    """

    name: str
    fan: Frame
    horizon_scores: Frame
    attention_by_lag: Floats | None
    input_weights: dict[str, float]


class ForecastResult(SectionResult):
    """The forecast and the backtest. `chart_data` covers the series with the largest total demand, largest first."""

    metrics: ForecastMetrics
    horizon_s: float
    chart_data: list[SeriesChartData]
