"""Counts a trace's individual requests in each step."""

import numpy as np

from flows.errors import InputError
from flows.formatting import format_duration
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.formats.demand_rows import TraceRows
from flows.ingest.tables import dst, sampling
from flows.ingest.tables.times import TimeBase
from simcore.arrays import Floats, Ints

_REQUEST_STEPS_S = (1.0, 10.0, 60.0, 600.0, 3600.0)


class RequestRows(TraceRows):
    """Rows that are one request each."""

    def bin_requests(self, step_s: float | None, until_s: float) -> Demand:
        """Count individual requests in each step. If `step_s` is None, infer it."""
        self._reject_dst_transition()
        resolution_s = sampling.infer_resolution_s(self.seconds[:100_000] + (self.clock.offset_s or 0))
        step_s, is_batched = self._choose_request_step_s(step_s, resolution_s)
        start_s = float(self.seconds[0] if is_batched else self.seconds[0] // step_s * step_s)
        from_s = start_s - step_s / 2 if is_batched else start_s  # a batch may be slightly early
        step_count = int((self.seconds[-1] - from_s) // step_s)
        # The last step is complete only if it ends at `until`.
        step_count += until_s - start_s - step_count * step_s == step_s
        names = self._series[1]
        self._check_size(step_count, step_s, len(names))
        counts, requests_s = {}, {}
        for name, arrivals_s in zip(names, self._split_by_series(self.seconds - from_s), strict=True):
            boundaries = _find_step_boundaries(arrivals_s, step_s, step_count)
            counts[name or "requests"], requests_s[name or "requests"] = (
                np.diff(boundaries) * 1.0,
                arrivals_s[: boundaries[-1]],
            )
        dropped_count = len(self.seconds) - sum(map(len, requests_s.values()))
        self.table.record_dropped_rows(dropped_count, "it is in the unfinished last step")
        self.table.add_note(
            f"each row was read as one request; {dropped_count:,} in the unfinished last step were left out"
        )
        # Truncated or batched times would replay as artificial bursts.
        return Demand(
            counts, start_s, step_s, self.clock, self.table.notes, {} if resolution_s or is_batched else requests_s
        )

    def _reject_dst_transition(self) -> None:
        if self.clock != TimeBase(True):
            return
        row = None if self.unsorted_s is None else dst.find_dst_overlap(self.unsorted_s)
        if row is None and (index := dst.find_dst_gap(self.seconds)) is not None:
            row = self.row_indices[index]
        if row is not None:
            hint = "Set the time zone, such as Europe/Berlin, or UTC if there was none"
            raise self.table.make_cell_error(
                row, self.time_column, f"is an hour from the previous row, like a DST transition. {hint}", "time_zone"
            )

    def _choose_request_step_s(self, configured_s: float | None, resolution_s: float) -> tuple[float, bool]:
        """Return the step, and whether it is the period at which the requests are batched."""
        if configured_s and configured_s < resolution_s:
            raise InputError(
                f"step is {configured_s:g} s, but the times have a resolution of {format_duration(resolution_s)}. Use "
                f"at least that.",
                file=self.table.path,
                setting="step",
            )
        span_s, period_s = self.seconds[-1] - self.seconds[0], sampling.infer_batch_period_s(self.seconds)
        default_s = next(
            (step for step in _REQUEST_STEPS_S if len(self.seconds) * step >= span_s), _REQUEST_STEPS_S[-1]
        )
        step_s = configured_s or max(resolution_s, default_s)
        if period_s <= step_s:
            return step_s, False
        self.table.add_note(
            f"its requests are bunched every {format_duration(period_s)}, so a shorter step shows a false beat"
        )
        return (step_s, False) if configured_s else (period_s, True)


def _find_step_boundaries(times_s: Floats, step_s: float, step_count: int) -> Ints:
    """Count the sorted `times_s` before the start of each step, and before the end of the last."""
    if step_s % 1:  # multiples of such a step are rounded, and would disagree with `times_s // step_s`
        return np.searchsorted(times_s // step_s, np.arange(step_count + 1))
    return np.searchsorted(times_s, np.arange(step_count + 1) * step_s)
