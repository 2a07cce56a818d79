"""Meter readings, and their effect on the limit."""

import pytest

from flows.control.feedback import MeterFeedback
from flows.control.meter import TAIL_BYTES, Reading, read_latest_reading
from flows.control.state import FeedbackState
from flows.errors import InputError
from flows.ingest.tables.times import TimeFormat
from flows.workloads.batch.control_config import ControlConfig
from simcore.steps import StepPower

NOW_S = 1_800_000_000


def create_feedback(offset_w=0.0):
    return MeterFeedback(
        ControlConfig(meter_max_age=60), floor_w=800, max_w=4000, state=FeedbackState(offset_w=offset_w)
    )


def apply_reading(feedback, now_s, power_w, age_s=0, model_w=3000):
    feedback.record_model(now_s, model_w)
    return feedback.update_offset(Reading(now_s - age_s, now_s - age_s + 1, power_w), now_s, 4000, is_idle=False)


def test_excess_applies_at_once_and_headroom_slowly_up_to_its_bound():
    feedback, offsets_w = create_feedback(), []
    assert apply_reading(feedback, 0, 3200) is None
    assert feedback.correct_limit(StepPower([0, 9], [4000, 2000])).watts.tolist() == [3800, 1800]
    for time_s in range(1, 30):
        apply_reading(feedback, time_s, 2000 + time_s)
        offsets_w.append(feedback.offset_w)
    assert offsets_w[:5] == [200, 200, 160, 120, 80]
    assert feedback.correct_limit(StepPower([0, 9], [4000, 2000])).watts.tolist() == [4400, 2000]
    apply_reading(feedback, 30, 2900)
    assert feedback.offset_w == -100


@pytest.mark.parametrize(("power_w", "age_s"), [(0, 0), (700, 0), (1e6, 0), (2000, 100), (2000, -3600)])
@pytest.mark.parametrize(("initial_w", "expected_w"), [(300, 300), (-300, 0)])
def test_implausible_reading_never_frees_power(power_w, age_s, initial_w, expected_w):
    feedback = create_feedback(initial_w)
    assert all(apply_reading(feedback, time_s, power_w + time_s, age_s) for time_s in range(10))
    assert feedback.offset_w == expected_w


def test_frozen_meter_never_frees_power():
    feedback = create_feedback(300)
    faults = [apply_reading(feedback, time_s, 2000) for time_s in range(0, 100, 10)]
    assert [bool(fault) for fault in faults] == [False] * 7 + [True] * 3
    assert feedback.offset_w == 300


def test_late_reading_is_compared_with_the_model_of_its_time():
    feedback = create_feedback()
    apply_reading(feedback, 0, 3000)
    apply_reading(feedback, 10, 2990, age_s=8, model_w=1000)
    assert feedback.offset_w == 0


def test_only_header_and_complete_tail_are_parsed(tmp_path):
    rows = "".join(f"{NOW_S + index},{1000 + index}\n" for index in range(TAIL_BYTES // 10))
    (path := tmp_path / "meter.csv").write_text(f"time,watts\nnot,a,row\n{rows}{NOW_S + TAIL_BYTES},1")
    reading = read_latest_reading(path, TimeFormat())
    assert (reading.start_s - NOW_S, reading.power_w - 1000) == (TAIL_BYTES // 10 - 1,) * 2


def test_meter_with_elapsed_times_is_rejected(tmp_path):
    (path := tmp_path / "meter.csv").write_text("time,watts\n0,1000\n10,1100\n")
    with pytest.raises(InputError, match="elapsed") as error:
        read_latest_reading(path, TimeFormat())
    assert error.value.file == path
