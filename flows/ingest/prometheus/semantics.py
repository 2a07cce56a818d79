"""Infers the type and unit of a query's values from its text. If the text is ambiguous, `unit` is required."""

import re
from typing import NamedTuple

from flows.errors import SettingError, wrap_setting_errors
from flows.ingest.prometheus.promql import normalize_query
from flows.ingest.prometheus.query import Query
from flows.ingest.tables import units

LOOKBACK_S = 300  # how long Prometheus repeats a sample that no staleness marker follows

_REQUEST_UNITS = {"requests/s": 1.0, "requests/min": 1 / 60, "requests/h": 1 / 3600, "requests": 1.0}
_DCGM_UNITS = {
    "DCGM_FI_DEV_POWER_USAGE": "W",
    "DCGM_FI_DEV_POWER_USAGE_INSTANT": "W",
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": "mJ",
}
_UNIT_SYMBOLS = {"microwatts": "uW", "microjoules": "uJ", "millijoules": "mJ"}
_NON_REQUEST_SUFFIXES = ("_sum", "_seconds_total", "_bytes_total")
_DURATION_UNITS_S = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_536_000}

_GROUPING = r"\b(by|without)\s*\(([^()]*)\)"
# After removing matchers, groupings and whitespace: aggregations around at most one function of one metric.
_SIMPLE_QUERY = re.compile(
    r"(?:(?:sum|avg|min|max)?\()*(?:(?P<function>rate|irate|increase|(?:avg|min|max)_over_time)\()?"
    r"(?P<metric>[a-zA-Z_:][\w:]*)(?:\[\w+\])?\)*(?:or(?:on\(\))?vector\(0\))?"
)


class MetricSemantics(NamedTuple):
    """How to interpret the values of a query.

    Attributes:
        scale: The conversion to requests per second or watts; for a counter, to requests or joules.
        is_counter: Whether the values are cumulative.
        window_s: The length of the window that ends at each value's time; 0 for an instantaneous reading.
        is_selector: Whether the query is a plain selector, whose sample timestamps can be queried.
        is_grouped: Whether the query has a `by` or `without` clause, so that its series are not summed.
        has_zero_default: Whether the query has `or vector(0)`, so that an absent series means zero.
    """

    scale: float
    is_counter: bool
    window_s: float
    is_selector: bool
    is_grouped: bool
    has_zero_default: bool


def infer_semantics(query: Query, is_power: bool) -> MetricSemantics:
    """Infer the semantics of `query`, which is a meter if `is_power` and demand otherwise.

    Raises:
        SettingError: If the unit is unknown, or the query aggregates counters without taking their rate.
    """
    skeleton = normalize_query(query.query)
    is_selector = bool(re.fullmatch(r"\s*[a-zA-Z_:][\w:]*\s*", skeleton))
    windows_s = {_parse_window_s(window) for window in re.findall(r"\[([^\]:]*)", skeleton)}
    scale, is_rate = _parse_unit(query.unit, is_power) if query.unit else _infer_unit(skeleton, is_power)
    if not is_rate and not is_selector:
        if len(windows_s) != 1 or not re.search(r"\b(increase|delta|sum_over_time|count_over_time)\b", skeleton):
            raise SettingError(
                "a summed or scaled counter is discontinuous at every counter reset. Use the plain selector, or take "
                f"its rate first, as in sum(rate(METRIC[{int(query.step)}s])).",
                setting="query",
            )
        scale /= max(windows_s)
    window_s = min(query.step, *windows_s) if re.search(r"\birate\b", skeleton) else max(windows_s, default=0.0)
    is_grouped = bool(re.search(_GROUPING, skeleton))
    has_zero_default = bool(re.search(r"\bvector\s*\(\s*0\.?0*\s*\)", skeleton))
    return MetricSemantics(scale, is_selector and not is_rate, window_s, is_selector, is_grouped, has_zero_default)


def _parse_window_s(window: str) -> float:
    parts = re.findall(r"([\d.]*\d)(ms|[smhdwy]|)", window)
    with wrap_setting_errors("query"):
        seconds = sum(float(number) * _DURATION_UNITS_S.get(unit, 1) for number, unit in parts)
    if not seconds:
        raise SettingError(f"[{window}] is not a duration. Write it like [5m].", setting="query")
    return seconds


def _parse_unit(unit: str, is_power: bool) -> tuple[float, bool]:
    """Return the scale of `unit`, and whether it is a rate."""
    if not is_power and unit in _REQUEST_UNITS:
        return _REQUEST_UNITS[unit], "/" in unit
    if is_power and (base_unit := units.get_si_unit(unit)) in ("W", "J"):
        with wrap_setting_errors("unit"):
            return units.get_si_factor(unit, str(base_unit)), base_unit == "W"
    raise SettingError(f"unknown unit '{unit}'. {_get_unit_hint(is_power)}", setting="unit")


def _infer_unit(skeleton: str, is_power: bool) -> tuple[float, bool]:
    match = _SIMPLE_QUERY.fullmatch(re.sub(rf"{_GROUPING}|\s", "", skeleton))
    if match and (is_power or not match["metric"].endswith(_NON_REQUEST_SUFFIXES)):
        function = match["function"] or ""
        is_counter_function = function in ("rate", "irate", "increase")
        if unit := infer_metric_unit(match["metric"], is_power) or (
            "requests" if is_counter_function and not is_power else None
        ):
            scale, is_rate = _parse_unit(unit, is_power)
            if not (is_counter_function and is_rate):
                return scale, is_rate or function.endswith("rate")
    raise SettingError(f"the unit cannot be inferred from the query. {_get_unit_hint(is_power)}")


def infer_metric_unit(metric: str, is_power: bool) -> str | None:
    """Return the unit that Prometheus's naming conventions give `metric`, if any."""
    if re.search(r":(\w+_)?i?rate(\d+[smhd])?$", metric):  # a recording rule
        return None if is_power else "requests/s"
    if not is_power:
        return "requests" if metric.endswith("_total") else None
    suffix = metric.removesuffix("_total").rpartition("_")[2]
    unit = _DCGM_UNITS.get(metric) or _UNIT_SYMBOLS.get(suffix, suffix)
    return unit if units.get_si_unit(unit) in ("W", "J") else None


def _get_unit_hint(is_power: bool) -> str:
    if is_power:
        return 'Set unit to a power unit, such as "W" or "kW", or for a counter an energy unit, such as "J" or "kWh".'
    return 'Set unit to "requests/s", "requests/min" or "requests/h", or for a counter to "requests".'
