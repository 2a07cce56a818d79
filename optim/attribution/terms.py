"""The terms of the Bayesian regression.

In a cell, the power of process p of program g is

    load * (common + level[g] + run[p] + shape[g](age)) + alive * presence[g] + host_load * host[g]

and a reading is static power, plus an offset, plus the sum of its cells. Only a program with GPU time has a
host term, which makes its watts per core independent of its watts per GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from optim.attribution.linear import build_row_matrix
from optim.attribution.windows import Window
from simcore.arrays import Floats, Ints

OFFSET_COLUMN, COMMON_COLUMN = 0, 1
_READINGS_PER_KNOT = 4
_MAX_KNOTS_PER_PROGRAM = 24
_MAX_KNOTS_PER_WINDOW = 320


class TermGroup(NamedTuple):
    """The terms of one type: level, presence, run, shape or host."""

    columns: slice  # of `Terms.matrix`
    program: Ints  # of each term


class _ColumnBlock(NamedTuple):
    entries: list[tuple[Ints, Floats]]  # each element has one column and one value for each cell
    program: Ints  # of each term


@dataclass(frozen=True)
class Terms:
    """The (cells, terms) matrix that maps the coefficients to each cell's power, and its groups of columns."""

    matrix: sparse.csr_array
    level: TermGroup
    presence: TermGroup
    run: TermGroup
    shape: TermGroup
    host: TermGroup

    @property
    def count(self) -> int:
        """The number of terms, including the offset and the common term."""
        return self.matrix.shape[1]


def build_terms(window: Window) -> Terms:
    """Build the terms of `window`. Only a program with several runs under load has run and shape terms."""
    has_load = window.sum_by_process(window.load) > 0
    run_counts = np.bincount(window.program_by_process[has_load], minlength=len(window.programs))
    programs = np.arange(len(window.programs))
    # Presence is power that CPU time does not explain, such as a GPU's. If a process is always alive, it is static.
    presence = np.where(window.is_transient[window.process] & (window.busy_cores is not None), window.alive, 0.0)
    has_gpu_load = window.sum_by_program(window.load - window.host_load) > 0
    blocks = [
        _build_group_columns(window.program, window.load, programs),
        _build_group_columns(window.program, presence, programs),
        _build_group_columns(window.process, window.load * (run_counts > 1)[window.program], window.program_by_process),
        _build_shape_columns(window, run_counts),
        _build_group_columns(window.program, window.host_load * has_gpu_load[window.program], programs),
    ]
    edges = COMMON_COLUMN + 1 + np.cumsum([0, *(len(block.program) for block in blocks)])
    groups = [TermGroup(slice(edges[index], edges[index + 1]), block.program) for index, block in enumerate(blocks)]
    entries = [(start, *entry) for start, block in zip(edges, blocks, strict=False) for entry in block.entries]
    columns = np.full((1 + len(entries), len(window.load)), COMMON_COLUMN, np.int32)
    for row, (start, column, _) in zip(columns[1:], entries, strict=True):
        np.add(start, column, out=row)
    values = np.stack([window.load, *(values for _, _, values in entries)], axis=1)
    return Terms(build_row_matrix(columns.T, values, edges[-1]), *groups)


def _build_group_columns(group: Ints, cell_values: Floats, program_by_group: Ints) -> _ColumnBlock:
    """Build one column for each group that has a positive value. `group` is the group index of each cell."""
    if not cell_values.any():
        return _ColumnBlock([], program_by_group[:0])
    is_used = np.bincount(group, cell_values, len(program_by_group)) > 0
    column = np.maximum(np.cumsum(is_used) - 1, 0)[group]  # an unused group has zeros in another's column
    return _ColumnBlock([(column, cell_values)], program_by_group[is_used])


def _build_shape_columns(window: Window, run_counts: Ints) -> _ColumnBlock:
    """Build a piecewise linear basis over age for each program. A shape is identifiable only with two or more runs."""
    cell_counts = window.sum_by_program(np.where(window.is_transient[window.process] & (window.load > 0), 1.0, 0.0))
    knot_counts = np.minimum(
        cell_counts // (np.maximum(run_counts, 1) * _READINGS_PER_KNOT), _MAX_KNOTS_PER_PROGRAM
    ).astype(int)
    knot_counts[(run_counts < 2) | (knot_counts < 2)] = 0
    by_descending_load = np.argsort(-window.sum_by_program(window.load), kind="stable")
    knot_counts[by_descending_load[np.cumsum(knot_counts[by_descending_load]) > _MAX_KNOTS_PER_WINDOW]] = 0
    program_by_knot, has_shape = np.repeat(np.arange(len(knot_counts)), knot_counts), knot_counts > 0
    if not has_shape.any():
        return _ColumnBlock([], program_by_knot)
    # A program without a shape has zeros in the first two columns.
    load, segment_counts = window.load * has_shape[window.program], np.maximum(knot_counts - 1, 1)[window.program]
    position = window.age * segment_counts
    left_knot = np.minimum(position.astype(int), segment_counts - 1)
    column = ((np.cumsum(knot_counts) - knot_counts) * has_shape)[window.program] + left_knot
    fraction = position - left_knot
    return _ColumnBlock([(column, load * (1 - fraction)), (column + 1, load * fraction)], program_by_knot)
