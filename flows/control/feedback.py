"""Corrects the limit by the difference between the meter and the power model."""

from collections import deque

import numpy as np

from flows.control.meter import Reading
from flows.control.state import FeedbackState
from flows.formatting import format_duration, format_power
from flows.workloads.batch.control_config import ControlConfig
from simcore.steps import StepPower

RELEASE_FRACTION = 0.01  # of the limit, for each new reading below the model
MIN_READINGS_BELOW = 3  # consecutive ones, before any power is released
_MAX_CLOCK_SKEW_S = 5.0
_MAX_PLAUSIBLE_FACTOR = 10.0  # times the machine's maximum power
_MIN_IDLE_FRACTION = 0.5  # of the floor; the meter of an idle machine scatters around it


class MeterFeedback:
    """The offset of the limit: positive after the meter exceeded the model, negative while it stays below.

    Args:
        settings: The keys of `[batch.control]`.
        floor_w: The meter's expected reading with no job.
        max_w: The modelled power with every node busy.
        state: The state from before a restart, which is updated in place.
    """

    def __init__(self, settings: ControlConfig, floor_w: float, max_w: float, state: FeedbackState) -> None:
        self._settings, self._floor_w, self._max_w = settings, floor_w, max_w
        self._state = state
        self._model_history: deque[tuple[float, float]] = deque()

    @property
    def offset_w(self) -> float:
        """What is subtracted from the limit now."""
        return self._state.offset_w

    def record_model(self, now_s: float, model_w: float) -> None:
        """Record the model's upper bound at `now_s`, for comparison with readings that arrive later."""
        history = self._model_history
        history.append((now_s, model_w))
        while len(history) > 2 and history[1][0] < now_s - 2 * self._settings.meter_max_age:
            history.popleft()

    def discard_headroom(self) -> None:
        """Withdraw what the meter has added to the limit, and keep what it has subtracted."""
        self._state.offset_w, self._state.below_count = max(self.offset_w, 0.0), 0

    def update_offset(self, reading: Reading, now_s: float, limit_w: float, is_idle: bool) -> str | None:
        """Update the offset from the newest `reading`, after `record_model`. Return why it is implausible, if it is.

        Args:
            reading: The newest reading, which may be that of the previous call.
            now_s: The time, in seconds since 1970.
            limit_w: The current limit, before feedback.
            is_idle: Whether no job is running.
        """
        if fault := self._find_fault(reading, now_s, is_idle):
            self.discard_headroom()
            return fault
        state, scale_w = self._state, min(limit_w, self._max_w)
        is_changed, is_newer = reading.power_w != state.reading_w, reading.start_s > state.reading_s
        state.reading_s, state.reading_w = reading.start_s, reading.power_w
        if is_changed:
            state.unchanged_since_s = now_s
        # A job that started or ended during the reading neither lowers nor raises the limit.
        low_w, high_w = self._get_model_range_w(reading)
        min_offset_w = -self._settings.max_headroom * scale_w
        state.offset_w = max(state.offset_w, reading.power_w - high_w, min_offset_w)
        if now_s - state.unchanged_since_s > self._settings.meter_max_age:
            self.discard_headroom()
            return f"its reading has been {format_power(reading.power_w)} for longer than meter_max_age."
        target_w = max(reading.power_w - low_w, min_offset_w)
        if target_w >= state.offset_w:
            state.below_count = 0
        elif is_changed and is_newer:
            state.below_count += 1
            if state.below_count >= MIN_READINGS_BELOW:
                state.offset_w = max(target_w, state.offset_w - RELEASE_FRACTION * scale_w)
        return None

    def correct_limit(self, limit: StepPower) -> StepPower:
        """Subtract the offset from `limit`. Headroom applies only until the limit's next step."""
        offsets_w = np.full(len(limit.watts), max(self.offset_w, 0.0))
        offsets_w[0] = self.offset_w
        return StepPower(limit.times_s, (limit.watts - offsets_w).clip(0))

    def _find_fault(self, reading: Reading, now_s: float, is_idle: bool) -> str | None:
        power_w, max_age_s = reading.power_w, self._settings.meter_max_age
        if reading.start_s > now_s + _MAX_CLOCK_SKEW_S:
            return "its last reading is in the future. Check its clock and time_zone."
        if now_s - (reading.start_s + reading.end_s) / 2 > max_age_s:
            return f"its last reading is older than meter_max_age, {format_duration(max_age_s)}."
        if power_w <= 0 or power_w < self._floor_w * (_MIN_IDLE_FRACTION if is_idle else 1.0):
            return f"its reading is 0 W or below the {format_power(self._floor_w)} of the machine with no job."
        if power_w > _MAX_PLAUSIBLE_FACTOR * self._max_w:
            return f"its reading is far above the machine's maximum of {format_power(self._max_w)}. Check its unit."
        return None

    def _get_model_range_w(self, reading: Reading) -> tuple[float, float]:
        """Return the extremes of the model over the cycles that enclose `reading`."""
        times_s, model_w = np.array(self._model_history).T
        first = max(int(np.searchsorted(times_s, reading.start_s, side="right")) - 1, 0)
        enclosing_w = model_w[first : int(np.searchsorted(times_s, reading.end_s)) + 1]
        return float(enclosing_w.min()), float(enclosing_w.max())
