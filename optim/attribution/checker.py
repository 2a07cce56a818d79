"""Validation of an allocation against the Frontier LP as the poster states it. It shares no code with the model."""

import numpy as np

from optim.attribution.windows import Window
from optim.result import ViolationError
from simcore.arrays import Floats


def check(window: Window, cell_w: Floats) -> float:
    """Check the constraints, and compute the poster's objective.

    Args:
        window: The readings and processes.
        cell_w: The power of each cell, in watts.

    Returns:
        The total variation of each process's power, summed over processes, in watts.

    Raises:
        ViolationError: A power is negative, or the cells of a reading do not sum to its dynamic power.
    """
    tolerance_w = 1e-6 * max(1.0, float(window.dynamic_w.max()))
    if not (cell_w >= -tolerance_w).all():
        raise ViolationError(f"cell_w contains {cell_w.min():g} W, but must be non-negative")
    reading_w = np.zeros(len(window.duration_s))
    np.add.at(reading_w, window.reading, cell_w)
    error_w = abs(reading_w - window.dynamic_w.clip(0))[np.unique(window.reading)]
    if not (error_w <= tolerance_w).all():
        raise ViolationError(f"the sum of cell_w in a reading differs from its dynamic power by {error_w.max():g} W")
    order = np.lexsort((window.reading, window.process))
    is_same_process = np.diff(window.process[order]) == 0
    return float(abs(np.diff(cell_w[order]))[is_same_process].sum())
