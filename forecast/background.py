"""Calls a function in a second thread, which does not delay the exit after Ctrl-C."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def start_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in a daemon thread, and return the future of its result or exception.

    The interpreter would join the threads of a `ThreadPoolExecutor` before it exits.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, name="joulery-background", daemon=True).start()
    return future
