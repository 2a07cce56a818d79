"""Accumulation of the energy of each process and program over the windows of a trace."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from joulery_values.display import format_record
from optim.attribution.bayes import WindowFit
from optim.attribution.calibration import StaticPower
from optim.attribution.problem import Problem
from optim.attribution.ranges import NOT_TIED, compute_ranges
from optim.attribution.windows import Window
from simcore.arrays import Floats, Ints

TIED_WITH_STATIC = -2  # a value of `Energies.tied_with`


class Energies(NamedTuple):
    """The energy above static power, with one element for each process or for each program.

    Attributes:
        energy_j: The attributed energy, in joules.
        low_j: The lower bound of its 90% interval, in joules.
        high_j: The upper bound of its 90% interval, in joules.
        metered_s: The running time that the meter covers, summed over processes, in seconds.
        tied_with: The index of an element that is indistinguishable in the readings, `TIED_WITH_STATIC` (-2) if it is
            indistinguishable from static power, or `NOT_TIED` (-1).
    """

    energy_j: Floats
    low_j: Floats
    high_j: Floats
    metered_s: Floats
    tied_with: Ints

    def __repr__(self) -> str:
        return format_record(self)

    @property
    def watts(self) -> Floats:
        """The mean power of one running process, or NaN where `metered_s` is zero."""
        return self.energy_j / np.where(self.metered_s > 0, self.metered_s, np.nan)


class EnergyAccumulator:
    """The running totals of an attribution.

    Attributes:
        processes: The totals by process.
        programs: The totals by program.
        program_w: For each window so far, a (readings, programs) matrix of power in watts.
    """

    def __init__(self, problem: Problem, static: StaticPower) -> None:
        self.problem, self.static = problem, static
        self.processes, self.programs = (
            Energies._make([*np.zeros((4, count)), np.full(count, NOT_TIED)])
            for count in (len(problem.processes), len(problem.processes.programs))
        )
        self.program_w: list[sparse.csr_array] = []

    def add_energy(self, window: Window, cell_w: Floats) -> None:
        """Add the energy of `window`, given the power of each of its cells in watts."""
        duration_s = window.duration_s[window.reading]
        for totals, rows, group in self._list_groupings(window):
            totals.energy_j[rows] += np.bincount(group, cell_w * duration_s, len(rows))
            totals.metered_s[rows] += np.bincount(group, window.alive * duration_s, len(rows))
        shape = len(window.duration_s), len(self.programs.energy_j)
        self.program_w.append(sparse.csr_array((cell_w, (window.reading, window.programs[window.program])), shape))

    def add_ranges(self, fit: WindowFit) -> None:
        """Add the intervals of one window's fit, and record its ties."""
        for totals, rows, group in self._list_groupings(fit.window):
            if totals is self.processes or not np.array_equal(group, fit.window.process):  # else the same groups
                low_j, high_j, tied_with = compute_ranges(fit, group, len(rows), self.static.sd_w)
            totals.low_j[rows] += low_j
            totals.high_j[rows] += high_j
            totals.tied_with[rows[tied_with != NOT_TIED]] = rows[tied_with[tied_with != NOT_TIED]]

    def finalize_ranges(self) -> None:
        """Record the ties with static power, and widen each interval to contain the attributed energy."""
        if self.static.source == "regression" and self.problem.cpu is None:
            self._mark_static_ties()
        for totals in (self.processes, self.programs):
            np.minimum(totals.low_j, totals.energy_j, out=totals.low_j)
            np.maximum(totals.high_j, totals.energy_j, out=totals.high_j)

    def _list_groupings(self, window: Window) -> list[tuple[Energies, Ints, Ints]]:
        """List, for processes and for programs: the totals, the window's rows in them, and each cell's group."""
        return [(self.processes, window.processes, window.process), (self.programs, window.programs, window.program)]

    def _mark_static_ties(self) -> None:
        """A process that is alive in every reading can account for anything from none to all of the static power."""
        meter, (start, stop) = self.problem.meter, self.problem.find_reading_spans()
        always_alive = np.flatnonzero((start == 0) & (stop == len(meter)))
        if self.problem.gpu:  # GPU time distinguishes a process from static power
            always_alive = np.setdiff1d(always_alive, self.problem.gpu.process)
        for totals, rows in [
            (self.processes, always_alive),
            (self.programs, self.problem.processes.program_index[always_alive]),
        ]:
            totals.low_j[rows] = 0
            totals.high_j[rows] += self.static.watts * meter.seconds.sum()
            totals.tied_with[rows] = TIED_WITH_STATIC
