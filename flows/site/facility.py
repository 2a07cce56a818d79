"""Converts the keys of `[power]` to the SI types of `simcore.facility`."""

from flows.ingest.formats.schedule import Schedule
from flows.site.config import PowerSettings
from flows.site.inputs import PowerInputs
from joulery_values.units import J_PER_KWH
from simcore.facility import NO_BATTERY, Battery, Tariff
from simcore.steps import StepPower


def build_battery(settings: PowerSettings) -> Battery:
    """Return the site's battery, or `NO_BATTERY`."""
    if not (keys := settings.active_battery):
        return NO_BATTERY
    capacity_j, wear_price_per_j = keys.capacity_kwh * J_PER_KWH, keys.wear_cost / J_PER_KWH
    return Battery(capacity_j, keys.power_w, keys.efficiency, keys.min_charge, keys.initial_charge, wear_price_per_j)


def build_tariff(inputs: PowerInputs, start_s: float = 0.0) -> Tariff:
    """Return the site's tariff with the site's time `start_s` as its time 0."""
    settings = inputs.settings
    return Tariff(
        price_per_j=convert_rate(inputs.get_rate_history("price"), start_s, 1 / J_PER_KWH),
        export_price_per_j=StepPower.constant(settings.export_price / J_PER_KWH),
        carbon_kg_per_j=convert_rate(inputs.get_rate_history("carbon"), start_s, 1e-3 / J_PER_KWH),
        carbon_price_per_kg=settings.carbon_price / 1e3,
        demand_charge_per_w=settings.demand_charge / 1e3,
        window_s=settings.billing_window_s,
        peak_so_far_w=settings.billing_peak_w,
        peak_time_s=inputs.timeline.now_s - start_s,
        start_epoch_s=inputs.calendar.origin_s + start_s,
        time_zone=inputs.calendar.time_zone,
    )


def convert_rate(rate: Schedule | None, start_s: float, factor: float = 1.0) -> StepPower:
    """Return `factor` times `rate` from the site's time `start_s` on. The first row also holds before its time."""
    if rate is None:
        return StepPower.constant(0)
    first_s = float(rate.times_s[0])
    return StepPower(rate.times_s - first_s, rate.values * factor).shift_origin(start_s - first_s)
