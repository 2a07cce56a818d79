"""The background thread in which the boosted trees are trained."""

import threading

import pytest

from forecast.background import start_in_background


def test_function_runs_concurrently_in_a_daemon_thread():
    event = threading.Event()
    future = start_in_background(lambda: event.wait(10) and threading.current_thread().daemon)
    assert not future.done()
    event.set()
    assert future.result(10) is True


def test_exception_is_raised_by_the_future():
    with pytest.raises(ZeroDivisionError):
        start_in_background(lambda: 1 / 0).result(10)
