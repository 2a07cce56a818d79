"""Progress as log records. A command renders them as bars, and a flow forwards them to Prefect."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("joulery")
logger.setLevel(logging.INFO)
run_logger = logging.Logger("joulery-run", logging.INFO)  # outside the logger hierarchy, so that no log has its records
run_logger.addHandler(logging.NullHandler())

_REPORT_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 10.0
_last_report_s: dict[str, float] = {}


def report_progress(step: str, completed: float = 0, total: float = 1) -> None:
    """Report that `step` has done `completed` of `total` units. This is cheap enough to call in a loop."""
    now_s = time.monotonic()
    if completed >= total or now_s - _last_report_s.get(step, -_REPORT_INTERVAL_S) >= _REPORT_INTERVAL_S:
        _last_report_s[step] = now_s
        fraction = min(completed / total, 1.0) if total else 1.0
        logger.info("%s: %.0f%%", step, 100 * fraction, extra={"step": step, "fraction": fraction})


def report_run_progress(completed: float, total: float) -> None:
    """Report the progress of the whole run, which only Prefect's UI shows."""
    run_logger.info("%.0f%%", 100 * completed / total, extra={"fraction": completed / total})


@contextmanager
def attach_handler(source: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    """Send the records of `source` to `handler` within the block."""
    source.addHandler(handler)
    try:
        yield
    finally:
        source.removeHandler(handler)


class RateLimitFilter(logging.Filter):
    """Passes a step's first and last record, and one every ten seconds between them."""

    def __init__(self) -> None:
        super().__init__()
        self._last_record_s: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        step, fraction = getattr(record, "step", record.getMessage()), getattr(record, "fraction", 1.0)
        if fraction < 1 and record.created - self._last_record_s.get(step, 0.0) < _LOG_INTERVAL_S:
            return False
        self._last_record_s[step] = record.created
        return True
