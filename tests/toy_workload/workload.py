"""A heater that needs `energy_j`, and draws the most that its budget always allows."""

import pandas as pd

from flows.records import Record
from flows.report.page import Section
from flows.workloads.advice import Advice
from flows.workloads.base import (
    BudgetPair,
    LoadForecast,
    PowerReservation,
    SimulationWindow,
    WorkloadResult,
    WorkloadType,
)
from simcore.frozen import Frozen
from simcore.steps import StepPower


class HeaterSettings(Frozen):
    energy_j: float
    min_power_w: float = 0


class HeaterMetrics(Record):
    power_w: float


class HeaterResult(WorkloadResult):
    metrics: HeaterMetrics


class HeaterWorkload(WorkloadType):
    config_type = HeaterSettings
    title = label = "Heater"
    baseline_label = "always 1 kW"
    output_files = ("plan.csv",)
    is_flexible = True

    def read_traces(self, config):
        return Record()

    def load_inputs(self, config, traces):
        return config

    def get_window(self, inputs):
        return SimulationWindow()

    def forecast_load(self, inputs, site, context):
        return LoadForecast()

    def optimize_plan(self, inputs, forecast, budget, seed):
        return max(budget.limit.validation.watts.min(), inputs.min_power_w)

    def simulate_policies(self, inputs, plan, seed):
        return [StepPower([0, inputs.energy_j / power_w], [power_w, 0]) for power_w in (plan, 1000)]

    def build_result(self, inputs, forecast, plan, simulations):
        power, baseline_power = simulations
        return HeaterResult(
            metrics=HeaterMetrics(power_w=plan),
            tables={"plan.csv": pd.DataFrame({"power_w": [plan]})},
            power=power,
            reservation=PowerReservation(reserve=BudgetPair(power, power), baseline_power=baseline_power),
        )

    def build_section(self, result):
        return Section("Heater", f"It draws {result.metrics.power_w:g} W.", [], [])

    def build_advice(self, result):
        return Advice(["Heater: switch it on."])
