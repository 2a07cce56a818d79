"""Tests that the shortened compiler pipeline and its lowering keep Python's semantics."""

import gc
import math
from itertools import product
from typing import Annotated

import numba
import numpy as np
import pytest

from simcore.jit import allocate_record, jit_entry_point, jit_kernel

requires_bounds_checks = pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")


class Item:
    value: float


class Table:
    before: int
    counts: Annotated[list[int], 4]
    items: Annotated[list[Item], 4]


@jit_entry_point
def _apply_operators(first, second, real):
    return (
        first // second,
        first % second,
        first / second,
        first >> 1,
        real * first,
        real**2,
        min(first, second, 2),
        max(first, real),
        min(real, 1.0),
        max(1.0, real),
        1 if real else 0,
        1 if first < real else 0,
    )


@jit_kernel
def _read_count(table, index):
    return table.counts[index]


@jit_kernel
def _increment_count(table, index):
    table.counts[index] = _read_count(table, index) + 1


@jit_entry_point
def _increment_twice(tables, index):
    _increment_count(tables[0], index)
    _increment_count(tables[0], index)
    return _read_count(tables[0], index)


@jit_entry_point
def _swap_elements(values, first, second):
    values[first], values[second] = values[second], values[first]


@jit_entry_point
def _write_through_aliases(tables, counts, first, second):
    table = tables[0]
    table.items[first].value = 1.0
    table.items[second].value = 2.0
    table.counts[first] = 1
    counts[first] = 5
    table.items[3] = table.items[first]
    return table.items[3].value, table.counts[first]


@jit_entry_point
def _add_to_record(tables):
    return tables[0] + 1


def test_operators_equal_python():
    for arguments in product((-7, 0, 7), (-2, 3), (-0.5, 0.0, 2.5, math.inf, math.nan)):
        np.testing.assert_array_equal(_apply_operators(*arguments), _apply_operators.py_func(*arguments))


def test_kernel_that_two_callers_share_is_linked():
    tables = allocate_record(Table)
    assert _increment_twice(tables, 3) == 2
    assert tables[0]["counts"].tolist() == [0, 0, 0, 2]


@requires_bounds_checks
@pytest.mark.parametrize("index", [-1, 4])
def test_record_array_index_error_propagates_from_nested_kernel(index):
    tables = allocate_record(Table)
    with pytest.raises(IndexError, match="out of bounds"):
        _increment_twice(tables, index)
    assert not tables.view(np.uint8).any()


def test_negative_index_of_plain_array_counts_from_end():
    _swap_elements(values := np.arange(4.0), -1, -4)
    assert values.tolist() == [3, 1, 2, 0]


@requires_bounds_checks
@pytest.mark.parametrize("index", [-5, 4])
def test_plain_array_index_out_of_bounds_raises(index):
    with pytest.raises(IndexError, match="out of bounds"):
        _swap_elements(np.arange(4.0), 0, index)


@pytest.mark.parametrize(("second", "expected_value"), [(1, 2.0), (2, 1.0)])
def test_store_is_visible_through_every_alias(second, expected_value):
    tables = allocate_record(Table)
    assert _write_through_aliases(tables, tables[0]["counts"], 1, second) == (expected_value, 5)


def test_typing_error_names_the_operator_and_restores_garbage_collection():
    with pytest.raises(numba.TypingError, match="add"):
        _add_to_record(allocate_record(Table))
    assert gc.isenabled()
