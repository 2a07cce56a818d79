"""Predicts the curves of new jobs in a background thread, so that training a model never delays a cycle."""

from collections.abc import Callable, Collection, Mapping, Sequence
from threading import Thread

from flows.control.power_model import JobFeatures
from optim.control.problem import JobCurve

_MAX_UNUSED_ENTRIES = 10_000


class CurveCache:
    """The curves that `predict_curves` has returned, by the features of the job.

    Attributes:
        fault: Why the last prediction failed, or None.
    """

    def __init__(self, predict_curves: Callable[[Sequence[JobFeatures]], list[JobCurve]]) -> None:
        self._predict_curves = predict_curves
        self._curves: dict[JobFeatures, JobCurve] = {}
        self._thread: Thread | None = None
        self.fault: str | None = None

    def fetch_curves(self, jobs: Collection[JobFeatures], timeout_s: float | None) -> Mapping[JobFeatures, JobCurve]:
        """Start a prediction for the unknown `jobs`, wait for at most `timeout_s`, and return the known curves."""
        if self._thread is None or not self._thread.is_alive():
            if len(self._curves) > len(jobs) + _MAX_UNUSED_ENTRIES:
                self._curves = {job: self._curves[job] for job in jobs if job in self._curves}
            if unknown := [job for job in dict.fromkeys(jobs) if job not in self._curves]:
                self._thread = Thread(target=self._add_curves, args=(unknown,), daemon=True)
                self._thread.start()
                self._thread.join(timeout_s)
        return self._curves

    def _add_curves(self, jobs: Sequence[JobFeatures]) -> None:
        try:
            self._curves = self._curves | dict(zip(jobs, self._predict_curves(jobs), strict=True))
            self.fault = None
        except Exception as error:  # the cycle reports it, and charges these jobs the maximum
            self.fault = f"the watts of new jobs cannot be predicted: {error}"
