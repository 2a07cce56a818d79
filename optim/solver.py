"""Calls any solver on a Pyomo model. The planners use HiGHS."""

import math
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import highspy
import numpy as np
from pyomo import environ
from pyomo.common.errors import InfeasibleConstraintException, PyomoException
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.core import Constraint, Objective, Var
from pyomo.solvers.plugins.solvers.persistent_solver import PersistentSolver

from optim.result import SolverError, SolverOutput
from simcore.arrays import Floats

# The solver's time limit does not cover the time and memory needed to build a model.
MAX_VARIABLES = 200_000

# Each solver's names for its time limit in seconds, its relative MIP gap and its random seed.
_OPTION_NAMES = {
    "highs": ("time_limit", "mip_rel_gap", "random_seed"),
    "gurobi": ("TimeLimit", "MIPGap", "Seed"),
    "cplex": ("timelimit", "mip_tolerances_mipgap", "randomseed"),
    "scip": ("limits/time", "limits/gap", "randomization/randomseedshift"),
    "cbc": ("sec", "ratio", None),
    "glpk": ("tmlim", "mipgap", "seed"),
}
_SEED_MODULI = {"gurobi": 2_000_000_001, "cplex": 2_100_000_001}  # the other solvers take any non-negative int32

# The names of the termination conditions in both of Pyomo's solver interfaces.
_CONVERGED_STATUSES = ("convergenceCriteriaSatisfied", "optimal", "globallyOptimal", "locallyOptimal")
_INFEASIBLE_STATUSES = {
    "provenInfeasible": "infeasible",
    "infeasible": "infeasible",
    "locallyInfeasible": "locally infeasible",
    "infeasibleOrUnbounded": "infeasible or unbounded",
}
_FAILURE_STATUSES = ("error", "unknown", "solverFailure", "internalSolverError", "invalidProblem", "licensingProblems")
_LOGICAL_COMPONENTS = ("Disjunction", "LogicalConstraint")

_lock = threading.Lock()  # concurrent solves deadlock on Pyomo's output capture


def get_skip_reason(variable_count: int, time_limit_s: float) -> str | None:
    """Return the reason not to build a model of this size with this time limit, or None if there is none."""
    if time_limit_s <= 0:
        return "the solver was given no time"
    if variable_count > MAX_VARIABLES:
        return f"the model would have {variable_count:,} variables, over the limit of {MAX_VARIABLES:,}"
    return None


class SolverOutcome(NamedTuple):
    """The outcome of `run_solver`.

    Attributes:
        has_solution: Whether a solution was loaded into the model's variables.
        bound: The solver's bound on the objective, or None.
        termination_reason: Why the solver stopped early, or None if it converged.
        is_infeasible: Whether the solver proved that the model has no optimum.
    """

    has_solution: bool
    bound: float | None
    termination_reason: str | None
    is_infeasible: bool = False


def create_solver(solver: Any) -> Any:
    """Return a new solver for a name, or `solver` itself if it is an instance.

    Raises:
        SolverError: The name is unknown, or the solver is not installed.
    """
    if isinstance(solver, str):
        factories = [factory for factory in (SolverFactory, environ.SolverFactory) if solver in factory]
        if not factories and not shutil.which(solver):  # Pyomo runs any other executable through its AMPL interface
            raise SolverError(
                f"solver {solver!r} is neither a Pyomo solver nor an executable; use 'highs', for example"
            )
        instances = (factory(solver) for factory in factories or [environ.SolverFactory])
    elif hasattr(solver, "solve") and hasattr(solver, "available"):
        instances = (instance for instance in [solver])
    else:
        raise SolverError(f"solver must be a name or a Pyomo solver, but is {solver!r}")
    for instance in instances:
        if instance.available() if _has_new_interface(instance) else instance.available(exception_flag=False):
            return instance
    raise SolverError(f"solver {getattr(solver, 'name', solver)!r} is not installed or has no license")


def run_solver(
    solver: Any,
    model: Any,
    time_limit_s: float,
    relative_gap: float,
    seed: int,
    options: Mapping[str, Any] | None = None,
    warm_start: bool = False,
) -> SolverOutcome:
    """Solve `model` with a result of `create_solver`, and load any solution. The arguments are `Formulation.solve`'s.

    Raises:
        SolverError: The solver fails, or the model is unbounded.
    """
    name = str(getattr(solver, "name", type(solver).__name__))
    run = _run_new_interface if _has_new_interface(solver) else _run_legacy_interface
    ignored = [kind.__name__ for kind in model.collect_ctypes(active=True) if kind.__name__ in _LOGICAL_COMPONENTS]
    if ignored and _identify_solver(solver) == "highs":
        raise SolverError(f"solver {name!r} cannot take a {ignored[0]}; apply a transformation such as gdp.bigm")
    if options and _identify_solver(solver) == "highs":
        _validate_highs_options(options)
    if warm_start and _identify_solver(solver) == "scip":  # Pyomo's interface fails on a partial start
        variables = model.component_data_objects(Var)
        warm_start = all(variable.value is not None for variable in variables if variable.is_integer())
    run_once = partial(run, solver, model, time_limit_s, relative_gap, seed, options or {})
    try:
        status, has_solution, bound = run_once(warm_start)
        if status == "infeasibleOrUnbounded":
            with _remove_objective(model):
                feasibility_status, is_feasible, _ = run_once(False)
            if is_feasible or feasibility_status in _INFEASIBLE_STATUSES:
                status = "unbounded" if is_feasible else "infeasible"
    except InfeasibleConstraintException as error:
        return SolverOutcome(False, None, f"the model is infeasible: {error}", True)
    except Exception as error:  # each solver interface has its own exception types
        raise SolverError(f"solver {name!r} failed: {type(error).__name__}: {error}") from error
    if status in _INFEASIBLE_STATUSES:
        return SolverOutcome(False, None, f"the model is {_INFEASIBLE_STATUSES[status]}", True)
    if status == "unbounded":
        raise SolverError("the model is unbounded; bound the variables of its objective")
    if status in _FAILURE_STATUSES or (status in _CONVERGED_STATUSES and not has_solution):
        raise SolverError(f"solver {name!r} returned no solution, with the status {status}")
    return SolverOutcome(has_solution, bound, _describe_termination(status, time_limit_s))


@contextmanager
def _remove_objective(model: Any) -> Iterator[None]:
    """Make the objective constant, so that a solve tests only feasibility."""
    (objective,) = model.component_data_objects(Objective, active=True)
    expression, objective.expr = objective.expr, 0
    try:
        yield
    finally:
        objective.expr = expression


def compute_duals(model: Any, time_limit_s: float) -> dict[str, Floats] | None:
    """Compute the duals of a solved MILP with HiGHS, from the LP in which the integer variables keep their values.

    Returns:
        The duals of each constraint component by its name, with 0 for an inactive constraint. None if HiGHS cannot
        solve that LP within `time_limit_s`.
    """
    integers = [
        (variable, variable.domain, variable.fixed)
        for variable in model.component_data_objects(Var)
        if variable.is_integer()
    ]
    try:
        for variable, _, _ in integers:
            variable.domain, variable.fixed = environ.Reals, True
        with _lock, isolate_highs_scheduler():
            results = SolverFactory("highs").solve(model, load_solutions=False, time_limit=time_limit_s, threads=1)
            duals = results.solution_loader.get_duals()
    except PyomoException, NotImplementedError:  # the latter is raised for an SOS constraint
        return None
    finally:
        for variable, domain, is_fixed in integers:
            variable.domain, variable.fixed = domain, is_fixed
    return {
        component.name: np.array([duals.get(constraint, 0.0) for constraint in component.values()])
        for component in model.component_objects(Constraint)
    }


def _validate_highs_options(options: Mapping[str, Any]) -> None:
    """Raise `SolverError` for an option that HiGHS rejects, because Pyomo ignores the rejection."""
    highs = create_highs()
    for name, value in options.items():
        if highs.setOptionValue(name, value) == highspy.HighsStatus.kError:
            raise SolverError(f"HiGHS has no option {name!r} that accepts {value!r}")


def _has_new_interface(solver: Any) -> bool:
    return isinstance(solver, SolverBase) and not isinstance(solver, LegacySolverWrapper)


def _identify_solver(solver: Any) -> str | None:
    """Return the solver's key in `_OPTION_NAMES`, or None."""
    names = " ".join([str(getattr(solver, "name", "")), *(base.__name__ for base in type(solver).__mro__)]).lower()
    return next((name for name in _OPTION_NAMES if name in names), None)


def _describe_termination(status: str, time_limit_s: float) -> str | None:
    if status in _CONVERGED_STATUSES:
        return None
    if status == "maxTimeLimit":
        return f"the solver reached its time limit of {time_limit_s:g} s"
    return f"the solver stopped with the status {status}"


def _translate_options(solver: Any, time_limit_s: float, relative_gap: float, seed: int) -> dict[str, Any]:
    """Return the three settings under the solver's own option names, where those are known."""
    name = _identify_solver(solver)
    if name is None:
        return {}
    limit = None if math.isinf(time_limit_s) else math.ceil(time_limit_s) if name == "glpk" else time_limit_s
    settings = zip(_OPTION_NAMES[name], (limit, relative_gap, seed % _SEED_MODULI.get(name, 1 << 31)), strict=True)
    options = {option: value for option, value in settings if option and value is not None}
    return options | ({"threads": 1} if name == "highs" else {})


def _run_new_interface(
    solver: Any,
    model: Any,
    time_limit_s: float,
    relative_gap: float,
    seed: int,
    options: Mapping[str, Any],
    warm_start: bool,
) -> tuple[str, bool, float | None]:
    """Run a solver of `pyomo.contrib.solver`. Return its status, whether it loaded a solution, and its bound."""
    settings: dict[str, Any] = {"warmstart_discrete_vars": warm_start}
    translated_options = _translate_options(solver, time_limit_s, relative_gap, seed)
    if not translated_options:
        settings |= {"time_limit": time_limit_s, "rel_gap": relative_gap}
    with _lock, isolate_highs_scheduler():
        results = solver.solve(
            model,
            load_solutions=False,
            raise_exception_on_nonoptimal_result=False,
            solver_options=translated_options | dict(options),
            **{name: value for name, value in settings.items() if name in solver.config},
        )
        has_solution = results.incumbent_objective is not None and math.isfinite(results.incumbent_objective)
        if has_solution := has_solution or results.solution_status.name == "optimal":
            results.solution_loader.load_vars()
    return results.termination_condition.name, has_solution, results.objective_bound


def _run_legacy_interface(
    solver: Any,
    model: Any,
    time_limit_s: float,
    relative_gap: float,
    seed: int,
    options: Mapping[str, Any],
    warm_start: bool,
) -> tuple[str, bool, float | None]:
    """Run a solver of `pyomo.environ.SolverFactory`. The result is that of `_run_new_interface`."""
    translated_options = _translate_options(solver, time_limit_s, relative_gap, seed)
    settings: dict[str, Any] = {} if translated_options or math.isinf(time_limit_s) else {"timelimit": time_limit_s}
    if warm_start and getattr(solver, "warm_start_capable", lambda: False)():
        settings["warmstart"] = True
    with _lock, isolate_highs_scheduler():
        if isinstance(solver, PersistentSolver):
            solver.set_instance(model)
        results = solver.solve(model, load_solutions=False, options=translated_options | dict(options), **settings)
    status = results.solver.termination_condition.name
    has_solution = len(results.solution) > 0 and status not in (*_INFEASIBLE_STATUSES, *_FAILURE_STATUSES, "unbounded")
    if has_solution:
        results.solver.status = environ.SolverStatus.ok  # otherwise Pyomo logs a warning after a time limit
        model.solutions.load_from(results)
    (objective,) = model.component_data_objects(Objective, active=True)
    bound = results.problem.lower_bound if objective.is_minimizing() else results.problem.upper_bound
    return status, has_solution, bound if isinstance(bound, int | float) else None


def create_highs(**options: float) -> Any:
    """Return a silent, single-threaded HiGHS instance with `options`."""
    highs = highspy.Highs()
    for name, value in {"output_flag": False, "threads": 1, **options}.items():
        highs.setOptionValue(name, value)
    return highs


@contextmanager
def isolate_highs_scheduler() -> Iterator[None]:
    """Give a HiGHS run its own task scheduler.

    The first run in a thread creates that thread's scheduler, and HiGHS refuses any later run whose `threads` option
    differs from the scheduler's. The first reset protects this run, and the second protects the caller's next run.
    """
    highspy.Highs.resetGlobalScheduler(True)
    try:
        yield
    finally:
        highspy.Highs.resetGlobalScheduler(True)


class Solver:
    """A persistent HiGHS instance for one Pyomo model.

    Args:
        model: The model.
        parameters_only: Whether only mutable parameters and initial values change between solves. If so, the model is
            not searched for other changes, which is faster.
    """

    def __init__(self, model: Any, parameters_only: bool = False) -> None:
        self._model = model
        self._highs = SolverFactory("highs")
        if parameters_only:
            updates = self._highs.config.auto_updates
            for name in updates:
                updates[name] = name == "update_parameters"

    def solve[Solution](
        self, read_solution: Callable[[], Solution], time_limit_s: float, relative_gap: float, seed: int, **options: Any
    ) -> SolverOutput[Solution]:
        """Solve the model, warm-started from the current values of its integer variables.

        Args:
            read_solution: Builds the solution. It is called after the incumbent is loaded into the variables.
            time_limit_s: The solver's time limit, in seconds.
            relative_gap: The relative MIP gap at which the solver stops.
            seed: The solver's random seed.
            **options: Further HiGHS options.

        Returns:
            The incumbent if there is one, the bound if it is finite, and the reason for any early termination.
        """
        status, has_solution, bound = _run_new_interface(
            self._highs, self._model, time_limit_s, relative_gap, seed, options, warm_start=True
        )
        return SolverOutput(
            read_solution() if has_solution else None,
            bound if bound is not None and math.isfinite(bound) else None,
            _describe_termination(status, time_limit_s),
        )
