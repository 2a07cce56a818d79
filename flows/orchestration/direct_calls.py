"""Calls the steps of a run without Prefect's engine, which needs a server, with the cache and retries of a task."""

import operator
from collections.abc import Callable
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from flows import progress
from flows.errors import TransientError
from flows.orchestration.cache import call_cached

RETRY_DELAYS_S = [10, 30]


class DirectCaller:
    """Calls each step as a function, and again after each of `RETRY_DELAYS_S` while it raises `TransientError`.

    Attributes:
        use_cache: Whether the steps in `CACHED_STEPS` use the result cache.
    """

    def __init__(self, use_cache: bool) -> None:
        self.use_cache = use_cache

    def __call__(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            wait=wait_chain(*map(wait_fixed, RETRY_DELAYS_S)),
            stop=stop_after_attempt(len(RETRY_DELAYS_S) + 1),
            before_sleep=_log_retry,
            reraise=True,
        )
        return retrying(call_cached if self.use_cache else operator.call, step, *args, **kwargs)


def _log_retry(state: RetryCallState) -> None:
    progress.logger.info("A server is unavailable; retrying in %g s", state.upcoming_sleep)
