import numpy as np
import pytest

from optim.result import ViolationError
from optim.workflow import Problem, Schedule, StepPower, VmType, Workflow
from optim.workflow.checker import check

# VMs 0 and 1 are small, and 2 is large. The cap is 5 W from 20 to 22 s.
PROBLEM = Problem(
    Workflow("abc", 4, [(0, 1, 2)], cores=[1, 1, 2]),
    [VmType(watts=10), VmType(name="large", watts=15, cores=2)],
    StepPower([0, 20, 22], [25, 5, 25]),
    bytes_per_s=1,
)


def build_schedule(vms, starts_s, length_s=4):
    return Schedule(np.array(vms), np.array(starts_s, float), np.array(starts_s, float) + length_s)


def test_checker_returns_makespan_of_valid_schedule():
    assert check(PROBLEM, build_schedule([0, 0, 2], [0, 4, 0])) == 8
    assert check(PROBLEM, build_schedule([0, 1, 2], [0, 6, 16])) == 20


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (build_schedule([0, 0], [0, 4]), "one entry for each task"),
        (build_schedule([0, 0, 3], [0, 4, 0]), "does not exist"),
        (build_schedule([0, 0, 2], [-1, 4, 0]), "start_s >= 0"),
        (build_schedule([0, 0, 2], [0, 4, 0], 3.9), "its runtime"),
        (build_schedule([0, 0, 1], [0, 4, 0]), "too few cores"),
        (build_schedule([0, 1, 2], [0, 5.9, 0]), "before its inputs"),
        (build_schedule([0, 2, 2], [0, 6, 9]), "two tasks"),
        (build_schedule([0, 0, 2], [0, 4, 19]), "15 W at 20 s"),
    ],
)
def test_checker_rejects_invalid_schedule(schedule, message):
    with pytest.raises(ViolationError, match=message):
        check(PROBLEM, schedule)
