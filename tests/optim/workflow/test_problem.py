"""Input validation of the workflow problem."""

import pytest

from optim.workflow import Problem, StepPower, VmType, Workflow
from simcore.steps import CapError


@pytest.mark.parametrize("cap", [StepPower.constant(-5), StepPower([0, 10, 20], [100, -5, 100])])
def test_problem_rejects_negative_cap(cap):
    with pytest.raises(CapError, match=r"cap.*negative.*-5 W"):
        Problem(Workflow("ab", 4), [VmType(watts=10)], cap)
