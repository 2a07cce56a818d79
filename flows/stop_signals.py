"""Defers the signals that stop a long-running command, so that none interrupts a write."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals(*other_signals: signal.Signals) -> Iterator[list[int]]:
    """Yield a list to which SIGINT, SIGTERM and `other_signals` are appended, in place of their handlers.

    One of `other_signals` that is ignored, like SIGHUP under nohup, stays ignored. Only the main thread gets signals.
    """
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [number for number in other_signals if signal.getsignal(number) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous_handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
