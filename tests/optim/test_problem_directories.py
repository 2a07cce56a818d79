"""The problem packages have the same structure."""

import ast
import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from service_systems import build_system

from optim import attribution, caps, control, ddc, fleet, placement, site, workflow
from optim.caps.problem import Candidate, Option
from optim.result import Result

PACKAGES = [attribution, caps, ddc, placement, site, workflow]
CONTROLLER_PACKAGES = [control, fleet]  # feedback controllers have no model to solve
ROOT = Path(caps.__file__).parents[2]


def list_imports(file):
    """Yield the dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


def test_package_list_is_complete():
    expected_files = {package.__file__ for package in PACKAGES + CONTROLLER_PACKAGES}
    assert {str(file) for file in ROOT.glob("optim/*/__init__.py")} == expected_files


@pytest.mark.parametrize("package", PACKAGES)
def test_package_has_standard_modules_and_entry_point(package):
    problem, _, _, checker, planner = (
        importlib.import_module(f"{package.__name__}.{name}")
        for name in ("problem", "model", "heuristic", "checker", "planner")
    )
    assert (package.Problem, package.solve) == (problem.Problem, planner.solve)
    assert {"Problem", "solve"} <= set(package.__all__)
    assert package.Problem.__dataclass_params__.frozen
    hints, (first, *options) = typing.get_type_hints(package.solve), inspect.signature(package.solve).parameters
    assert (hints[first], typing.get_origin(hints["return"])) == (package.Problem, Result)
    assert {"time_limit_s", "seed"} <= set(options)
    assert typing.get_type_hints(checker.check)["return"] is float
    sibling_modules = {
        name.split(".")[2] for name in list_imports(Path(checker.__file__)) if name.startswith(f"{package.__name__}.")
    }
    assert sibling_modules <= {"problem", "windows"}  # attribution splits its problem into windows


def test_pyomo_imports_are_limited_to_models_and_solver():
    for file in ROOT.glob("optim/**/*.py"):
        pyomo = {name for name in list_imports(file) if name.startswith(("pyomo", "highspy"))}
        allowed = dict.fromkeys(("model.py", "open_model.py", "model_state.py"), ("pyomo.environ", "pyomo.core"))
        allowed["solver.py"] = allowed["parametric_solver.py"] = ("pyomo", "highspy")
        assert all(name.startswith(allowed.get(file.name, ())) for name in pyomo), file


def test_package_import_does_not_load_solver():
    code = f"import sys, {', '.join(package.__name__ for package in PACKAGES)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not {"pyomo", "sklearn", "torch"} & set(loaded.split())


def test_caps_solve_allocates_power_to_higher_gain():
    candidates = [
        Candidate([Option(0, 1, 0), Option(1, 2, gain_w)], current_option=int(gain_w == 3)) for gain_w in (3, 5)
    ]
    result = caps.solve(caps.Problem(candidates, headroom_w=3, reservable_w=0, free_nodes=[0]))
    assert (result.solution, result.objective, result.method) == ((0, 1), 3, "milp")


def test_attribution_solve_assigns_meter_steps_to_processes():
    meter = attribution.Meter.from_readings(range(8), [5, 15, 15, 45, 45, 35, 35, 5])
    processes = attribution.Processes(["gzip", "make"], start_s=[1, 3], end_s=[5, 7])
    result = attribution.solve(attribution.Problem(meter, processes, static_w=5, lag_s=0))
    assert result.solution.processes.energy_j == pytest.approx([40, 120])
    assert (result.objective, result.bound, result.fallback) == (pytest.approx(0), pytest.approx(0), None)


def test_placement_solve_puts_linked_tasks_on_two_servers():
    result = placement.solve(placement.Problem(placement.Resources(build_system()), (0.1,), 60.0))
    assert (result.solution.servers.sum(), result.solution.active_cards.sum()) == (2, 1)
    assert result.gap < 0.01
