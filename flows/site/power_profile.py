"""The site's total power under one way of running it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from flows.site.facility import build_battery, build_tariff
from flows.site.inputs import PowerInputs
from flows.site.metering import TOLERANCE, MeterReading, measure_power
from joulery_values.units import J_PER_KWH
from simcore.arrays import Floats
from simcore.facility import Replay, Setpoints, Site, check_replay, compute_bill, replay_setpoints
from simcore.steps import StepPower, combine_powers, merge_step_times

_MIN_LENGTH_S = 1e-6  # a `Site` cannot be empty
_COST_COLUMNS = ["cost", "demand_cost", "carbon_cost", "wear_cost"]


class Totals(NamedTuple):
    """One row of power/totals.csv. Every value is at the meter, so it includes PUE and idle hardware.

    `energy_kwh` is the import, and `cost` its price less the revenue for the export. `storage_cost` is the value of the
    charge that the battery lost during the window. `total_cost` sums all five costs; it is None if nothing has a price.
    """

    energy_kwh: float
    cost: float | None
    co2_kg: float | None
    peak_w: float
    over_cap_s: float
    most_over_cap_w: float
    demand_cost: float
    carbon_cost: float
    wear_cost: float
    storage_cost: float
    total_cost: float | None


@dataclass(frozen=True)
class SitePowerProfile:
    """The power flows behind the meter over an interval, whose start is time 0 of each.

    Attributes:
        inputs: The cap, the tariffs and the time axis.
        workloads: The IT power of each.
        end_s: The length of the interval.
        start_s: Its start on the site's time axis.
        load: The power of everything else, at the meter.
        solar: The available solar power.
        replay: The battery's operation. Without it, the battery is idle.
    """

    inputs: PowerInputs
    workloads: Mapping[str, StepPower]
    end_s: float
    start_s: float = 0.0
    load: StepPower | None = None
    solar: StepPower | None = None
    replay: Replay | None = None

    @cached_property
    def cap(self) -> StepPower:
        """The cap at the meter."""
        return self.inputs.cap.shift_origin(self.start_s)

    @cached_property
    def pue(self) -> StepPower:
        """The ratio of metered power to IT power."""
        return self.inputs.pue.shift_origin(self.start_s)

    @cached_property
    def consumption(self) -> StepPower:
        """The power of the workloads, their overhead and the load."""
        return combine_powers(
            lambda load_w, pue, *it_w: sum(it_w) * pue + load_w,
            self.load or StepPower.constant(0),
            self.pue,
            *self.workloads.values(),
        )

    @cached_property
    def site(self) -> Site:
        """The same interval for `simcore.facility`."""
        settings = self.inputs.settings
        return Site(
            load=self.consumption,
            end_s=max(self.end_s, _MIN_LENGTH_S),
            solar=self.solar or StepPower.constant(0),
            cap=self.cap,
            battery=build_battery(settings),
            export_limit_w=settings.export_limit_w,
            tariff=build_tariff(self.inputs, self.start_s),
        )

    def apply_setpoints(self, setpoints: Setpoints, stored_j: float | None = None) -> SitePowerProfile:
        """Return this profile with the battery under `setpoints`, from the charge `stored_j` or else the initial one.

        Raises:
            ReplayError: If the independent checker rejects the replay.
        """
        site, battery = self.site, self.site.battery
        if stored_j is not None:
            charge = min(max(stored_j / battery.capacity_j, battery.min_charge), 1.0)
            site = replace(site, battery=replace(battery, initial_charge=charge))
        replay = replay_setpoints(site, setpoints)
        check_replay(site, replay)
        return replace(self, replay=replay)

    def sample_stored_j(self, times_s: Floats) -> Floats:
        """Return the energy in the battery at `times_s`."""
        if self.replay:
            return np.interp(times_s, self.replay.times_s, self.replay.stored_j)
        return np.full(len(times_s), build_battery(self.inputs.settings).initial_j)

    def build_table(self, times_s: Floats) -> pd.DataFrame:
        """Tabulate the cap and the power at `times_s`. A row at `end_s` repeats the last values."""
        settings, sample_times_s = self.inputs.settings, times_s.clip(max=np.nextafter(self.end_s, 0))
        columns = {f"{name}_w": power.sample_watts(sample_times_s) for name, power in self.workloads.items()}
        it_w, cap_w = sum(columns.values(), np.zeros(len(times_s))), self.cap.sample_watts(sample_times_s)
        pue = self.pue.sample_watts(sample_times_s)
        total_w = it_w * pue
        columns["overhead_w"] = it_w * (pue - 1)
        if self.load:
            columns["load_w"] = self.load.sample_watts(sample_times_s)
            total_w += columns["load_w"]
        battery_w = np.zeros(len(times_s))
        if self.solar:
            columns["solar_w"] = self.solar.sample_watts(sample_times_s)
            columns["curtailed_w"] = (columns["solar_w"] - total_w - settings.export_limit_w).clip(0)
            total_w = np.maximum(total_w - columns["solar_w"], 0.0 - settings.export_limit_w)
        if self.replay:
            rows = np.searchsorted(self.replay.times_s, sample_times_s, side="right") - 1
            total_w, battery_w = self.replay.grid_w[rows], self.replay.battery_w[rows]
            columns |= {"curtailed_w": self.replay.curtailed_w[rows]} if self.solar else {}
        if settings.battery:
            columns |= {"battery_w": battery_w + 0.0, "battery_kwh": self.sample_stored_j(times_s) / J_PER_KWH}
        if price := self.inputs.price:
            columns["price"] = StepPower(price.times_s, price.values).sample_watts(self.start_s + sample_times_s)
        total_w = np.where(total_w <= cap_w * (1 + TOLERANCE), np.minimum(total_w, cap_w), total_w)
        return pd.DataFrame({"time_s": times_s, "cap_w": cap_w, "total_w": total_w, **columns}, copy=False)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for every step of the cap, of the PUE, of the price or of a power, and a closing row."""
        powers = [self.cap, self.pue, *self.workloads.values(), *filter(None, [self.load, self.solar])]
        times_s = merge_step_times(powers)
        if self.replay:
            columns = np.c_[self.replay.grid_w, self.replay.battery_w, self.replay.curtailed_w]
            times_s = np.union1d(times_s, self.replay.times_s[1:-1][np.diff(columns, axis=0).any(axis=1)])
        if price := self.inputs.price:
            times_s = np.union1d(times_s, (price.times_s - self.start_s).clip(0))
        return self.build_table(np.append(times_s[times_s < self.end_s], self.end_s))

    @cached_property
    def total(self) -> StepPower:
        """The power at the meter. It is negative while the site exports."""
        return StepPower(self.table["time_s"], self.table["total_w"])

    @cached_property
    def reading(self) -> MeterReading:
        """How the metered power compares with the cap."""
        return measure_power(self.total, self.cap, self.end_s, self.inputs.settings.cap_window)

    @cached_property
    def bill(self) -> pd.DataFrame:
        """The bill by calendar month, of a profile that starts at the site's time 0. `peak_w` is the billed peak."""
        bill = compute_bill(self.site, self.replay or self._build_idle_replay())
        months = [f"month {number + 1}" for number in range(len(bill.months))]
        table = pd.DataFrame(
            {
                "month": bill.months if self.inputs.calendar.is_dated else months,
                "energy_kwh": bill.import_j / J_PER_KWH,
                "export_kwh": bill.export_j / J_PER_KWH,
                "peak_w": bill.peak_w,
                "co2_kg": bill.carbon_kg,
                "cost": bill.energy_cost - bill.export_revenue,
                "demand_cost": bill.demand_cost,
                "carbon_cost": bill.carbon_cost,
                "wear_cost": bill.wear_cost,
            }
        )
        return table.assign(total_cost=table[_COST_COLUMNS].sum(axis=1))

    @cached_property
    def totals(self) -> Totals:
        """The totals of a profile that starts at the site's time 0."""
        inputs, settings, storage_cost = self.inputs, self.inputs.settings, self._compute_storage_cost()
        sums = {str(name): float(column.sum()) for name, column in self.bill.drop(columns="month").items()}
        has_price = inputs.price is not None or bool(settings.export_price)
        has_cost = has_price or settings.demand_charge or settings.carbon_price
        return Totals(
            energy_kwh=sums["energy_kwh"],
            cost=sums["cost"] if has_price else None,
            co2_kg=sums["co2_kg"] if inputs.carbon else None,
            peak_w=self.reading.peak_w,
            over_cap_s=self.reading.over_cap_s,
            most_over_cap_w=self.reading.max_excess_w,
            demand_cost=sums["demand_cost"],
            carbon_cost=sums["carbon_cost"],
            wear_cost=sums["wear_cost"],
            storage_cost=storage_cost,
            total_cost=sums["total_cost"] + storage_cost if has_cost else None,
        )

    @property
    def recharge_kwh(self) -> float:
        """The metered energy that would restore the battery's initial charge. It is negative for a surplus."""
        if not self.replay:
            return 0.0
        deficit_j, efficiency = self.replay.stored_j[0] - self.replay.stored_j[-1], self.site.battery.one_way_efficiency
        return float(deficit_j / efficiency if deficit_j > 0 else deficit_j * efficiency) / J_PER_KWH

    def compute_energy_kwh(self, name: str) -> float:
        """Return the energy of the workload `name`, including PUE and its idle hardware."""
        power = combine_powers(np.multiply, self.workloads[name], self.pue)
        return float(power.integrate_energy_j(self.end_s)) / J_PER_KWH

    def _compute_storage_cost(self) -> float:
        """Value `recharge_kwh` at the window's mean price and carbon cost, and a surplus at most at its own cost."""
        tariff, end_s = self.site.tariff, self.site.end_s
        rate = combine_powers(
            lambda price, carbon: price + tariff.carbon_price_per_kg * carbon,
            tariff.price_per_j,
            tariff.carbon_kg_per_j,
        )
        value = self.recharge_kwh * J_PER_KWH * max(float(rate.integrate_energy_j(end_s)) / end_s, 0.0)
        if not self.replay or value >= 0:
            return value
        # The surplus is the energy that was charged last: it lies below the minimum of all later charges.
        retained_j = np.minimum.accumulate(self.replay.stored_j[::-1])[::-1].clip(self.replay.stored_j[0])
        cost = np.diff(retained_j) @ rate.sample_watts(self.replay.times_s[:-1]) / self.site.battery.one_way_efficiency
        return max(value, -max(float(cost), 0.0))

    def _build_idle_replay(self) -> Replay:
        """Describe `total` with an idle battery, without compiling the engine. A bill reads only the meter's power."""
        starts_s = self.total.times_s[self.total.times_s < self.site.end_s]
        zeros, grid_w = np.zeros(len(starts_s)), self.total.sample_watts(starts_s)
        return Replay(np.r_[starts_s, self.site.end_s], zeros, zeros, zeros, zeros, grid_w, np.r_[zeros, 0])
