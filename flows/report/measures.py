"""How a quantity from a summary is titled and formatted."""

from collections.abc import Callable
from typing import NamedTuple

from flows.formatting import format_duration, format_energy, format_number, format_power
from flows.report.charts import select_time_unit
from joulery_values.units import J_PER_KWH


class Measure(NamedTuple):
    """A quantity that a sweep compares.

    Attributes:
        title: Its name in tables and charts.
        format_value: Formats a value with its unit.
        select_unit: Returns the size and name of the unit for an axis that reaches the given value.
    """

    title: str
    format_value: Callable[[float], str] = format_number
    select_unit: Callable[[float], tuple[float, str]] = lambda _: (1.0, "")


def build_duration_measure(title: str) -> Measure:
    """Build the measure of a value in seconds."""
    return Measure(title, format_duration, select_time_unit)


def build_energy_measure(title: str, unit_j: float = 1.0) -> Measure:
    """Build the measure of a value in units of `unit_j` joules."""
    return Measure(title, lambda value: format_energy(value * unit_j), lambda _: (J_PER_KWH / unit_j, "kWh"))


def build_power_measure(title: str) -> Measure:
    """Build the measure of a value in watts."""
    return Measure(title, format_power, lambda _: (1e3, "kW"))
