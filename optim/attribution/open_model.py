"""The Frontier LP as the poster states it, with a variable for each process p and reading t in which p is alive.

    minimize    sum of change[p, t]                               variation
    subject to  sum over p of power[p, t] = the dynamic power     meter
                change[p, t] >= power[p, t] - power[p, t - 1]     increase
                change[p, t] >= power[p, t - 1] - power[p, t]     decrease

The reduced LP in `model.py` has the same optimum and is faster, but it has no variables for individual readings.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyomo.environ as pyo

from optim.attribution.windows import Window
from simcore.arrays import Floats

VARIABLES_PER_CELL = 2


def build_published_lp(window: Window) -> Any:
    """Return the LP of `window`. Processes have their indices in the problem, and `power` is in the cells' order."""
    cells = list(zip(window.processes[window.process].tolist(), window.reading.tolist(), strict=True))
    processes_by_reading, readings_by_process = defaultdict(list), defaultdict(list)
    for process, reading in cells:
        processes_by_reading[reading].append(process)
        readings_by_process[process].append(reading)
    duration_s, usable_w = window.duration_s.tolist(), window.usable_w.tolist()
    m = pyo.ConcreteModel(name="attribution")
    m.cells = pyo.Set(initialize=cells, dimen=2)
    m.transitions = pyo.Set(initialize=[(p, t) for p, t in cells if (p, t - 1) in m.cells], dimen=2)
    m.power = pyo.Var(m.cells, domain=pyo.NonNegativeReals)
    m.change = pyo.Var(m.transitions, domain=pyo.NonNegativeReals)
    m.energy_j = pyo.Expression(
        sorted(readings_by_process),
        rule=lambda _, p: sum(duration_s[t] * m.power[p, t] for t in readings_by_process[p]),
    )
    m.meter = pyo.Constraint(
        list(processes_by_reading), rule=lambda _, t: sum(m.power[p, t] for p in processes_by_reading[t]) == usable_w[t]
    )
    m.increase = pyo.Constraint(m.transitions, rule=lambda _, p, t: m.change[p, t] >= m.power[p, t] - m.power[p, t - 1])
    m.decrease = pyo.Constraint(m.transitions, rule=lambda _, p, t: m.change[p, t] >= m.power[p, t - 1] - m.power[p, t])
    m.variation = pyo.Objective(expr=sum(m.change.values()))
    return m


def assign_power(model: Any, cell_w: Floats) -> None:
    """Set the model's variables from the power of each cell, in watts."""
    for variable, power_w in zip(model.power.values(), cell_w.tolist(), strict=True):
        variable.value = power_w
    for (process, reading), variable in model.change.items():
        variable.value = abs(model.power[process, reading].value - model.power[process, reading - 1].value)


def read_power(model: Any) -> Floats:
    """Return the power of each cell that the model's variables hold, in watts."""
    return np.array([variable.value for variable in model.power.values()], float)
