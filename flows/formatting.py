"""Formats quantities for reports and messages."""

import math
import re
from collections.abc import Sequence

from joulery_values.units import J_PER_KWH

_DURATION_UNITS = [(86400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")]


def format_number(value: float) -> str:
    """Format `value` with three significant figures or as an integer, without an exponent."""
    if value == 0 or not math.isfinite(value):
        return "0" if value == 0 else "n/a"
    return f"{value:,.{min(6, max(0, 2 - math.floor(math.log10(abs(value)))))}f}"


def format_energy(energy_j: float) -> str:
    """Format joules in J, Wh, kWh or MWh."""
    return _format_scaled(energy_j, [(1e3 * J_PER_KWH, "MWh"), (J_PER_KWH, "kWh"), (3600, "Wh"), (1, "J")])


def format_power(power_w: float) -> str:
    """Format watts in mW, W, kW or MW."""
    return _format_scaled(power_w, [(1e6, "MW"), (1e3, "kW"), (1, "W"), (1e-3, "mW")])


def format_duration(duration_s: float) -> str:
    """Format seconds in ms to days, preferring a unit in which the value is an integer below 100."""
    for unit_s, unit in _DURATION_UNITS:
        if unit_s <= duration_s < 100 * unit_s and duration_s % unit_s == 0:
            return f"{duration_s / unit_s:.0f} {unit}"
    return _format_scaled(duration_s, _DURATION_UNITS)


def format_signed_duration(duration_s: float) -> str:
    """Format a difference in seconds like `format_duration`, always with a sign."""
    return ("-" if duration_s < 0 else "+") + format_duration(abs(duration_s))


def format_money(amount: float, currency: str = "") -> str:
    """Format `amount` with two decimals, followed by `currency` if there is one."""
    return f"{amount:z,.2f} {currency}".strip() if math.isfinite(amount) else "n/a"


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage with one decimal."""
    return f"{fraction:.1%}" if math.isfinite(fraction) else "n/a"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: str) -> str:
    """Replace the characters with which user-supplied `text` could control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _format_scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    if not math.isfinite(value):
        return "n/a"
    # A value just below a unit's size would round to "1,000 ms" instead of "1.00 s".
    value = next((math.copysign(size, value) for size, _ in units if 0.9995 * size <= abs(value) < size), value)
    size, name = next((unit for unit in units if abs(value) >= unit[0] or value == 0 == unit[0] - 1), units[-1])
    return f"{format_number(value / size)} {name}"
