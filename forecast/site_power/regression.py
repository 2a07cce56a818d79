"""One regression of the meter on the running jobs. Blocked cross-validation selects its terms and penalties."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from forecast.site_power.features import LABEL_COLUMNS, JobIntervals, compute_feature
from forecast.site_power.labels import LabelColumns
from forecast.site_power.model import Regression, Startup, Term
from forecast.site_power.readings import Floats, Indices, MeterReadings
from forecast.site_power.solver import Design, estimate_noise

FOLD_COUNT = 6
UTILIZATION_KNEES = (0.03, 0.1, 0.3, 0.6)  # power is concave in utilization, because the first load ends deep sleep
STARTUPS = tuple(
    Startup(duration_s=duration_s, min_runtime_s=factor * duration_s)
    for duration_s in (120, 300, 900, 1800, 3600, 7200, 14400)
    for factor in (1, 4)
)
MIN_SHAPE_GAIN = 0.03  # relative reduction in validation error that admits a knee or a start-up phase
MIN_SHAPE_ERROR = 1e-4  # of the mean watts: smaller errors count as equal
MIN_PENALTY_GAIN = 0.005
EXCLUDED = 1e12  # the penalty factor that removes a group of labels
PENALTY_FACTORS = (1e4, 1e3, 1e2, 10.0, 1.0, 0.03, 1e-3)
MAX_SEARCH_ENTRIES = 3_000_000  # label entries times folds: a larger design selects its penalties on fewer folds
MAX_SHAPE_ROWS = 8192


@dataclass(frozen=True)
class TrainingData:
    """The inputs that both regressions share.

    Attributes:
        jobs: The job frame.
        intervals: Its intervals.
        node_time: Each job's node seconds within the span of the readings.
        rows: The readings of the regression, on the log's clock and without gaps.
        labels: The label columns at `rows`.
    """

    jobs: pd.DataFrame
    intervals: JobIntervals
    node_time: Floats
    rows: MeterReadings
    labels: LabelColumns


@dataclass(frozen=True)
class RegressionFit:
    """A regression and the idle site's watts, and the same pair fitted without each fold."""

    regression: Regression
    idle_site_w: float
    folds: list[tuple[Regression, float]]


@dataclass(frozen=True)
class _Column:
    """A design column, and the prior standard deviation of its coefficient relative to a busy node's watts."""

    source: Term | Startup
    values: Floats
    prior_scale: float


def assign_folds(time_s: Floats, rows: MeterReadings) -> Indices:
    """Return the fold of each time. The folds are contiguous, with equal numbers of `rows`."""
    boundaries_s = rows.end_s[np.arange(1, FOLD_COUNT) * len(rows) // FOLD_COUNT - 1]
    return np.searchsorted(boundaries_s, time_s)


def _build_term_column(data: TrainingData, column: str, knee: float = np.inf) -> _Column | None:
    """Return the column of a job feature clipped at `knee`, or None if the feature is absent or constant."""
    values = np.minimum(compute_feature(data.jobs, column), knee)
    known = np.isfinite(values) & (data.node_time > 0)
    if not known.any():
        return None
    values, weights = values[known], data.node_time[known]
    low, high = np.quantile(values, [0.001, 0.999], weights=weights, method="inverted_cdf")
    if high - low <= 1e-6 * high:
        return None
    center = np.average(np.clip(values, low, high), weights=weights)
    term = Term.model_validate({"column": column, "low": low, "high": high, "center": center})
    return _Column(term, data.intervals.sample_load(term.compute_deviation(data.jobs), data.rows), 1 / (high - low))


class _Problem:
    """The regression of one `TrainingData`. Its coefficients are: constant, busy nodes, `columns`, labels."""

    def __init__(self, data: TrainingData, columns: list[_Column], idle_site_w: float | None) -> None:
        self.data, self.columns, self.fixed_idle_w = data, columns, idle_site_w
        self.busy_nodes = data.intervals.sample_load(1.0, data.rows)
        self.folds = assign_folds(data.rows.end_s, data.rows)
        # The prior decides only where the busy node count hardly varies: jobs then draw half of the power.
        self.prior_w = 0.5 * float(data.rows.watts.mean()) / max(float(self.busy_nodes.mean()), 1e-9)
        self.target = data.rows.watts - self.prior_w * self.busy_nodes - (idle_site_w or 0.0)
        self.factors = np.full(len(LABEL_COLUMNS), EXCLUDED)
        self.weights, self.noise_w = np.ones(len(data.rows)), 0.01 * float(data.rows.watts.mean())
        self.label_noise_w = self.noise_w
        self.label_load_w = np.zeros(len(data.rows))

    def build_dense(self, columns: list[_Column]) -> tuple[Floats, Floats]:
        """Return the design without labels, and its penalties."""
        constant = np.full(len(self.target), float(self.fixed_idle_w is None))
        dense = np.column_stack([constant, self.busy_nodes, *(column.values for column in columns)])
        prior_scales = np.array([np.inf, 0.3, *(column.prior_scale for column in columns)])
        return dense, (self.noise_w / (self.prior_w * prior_scales)) ** 2

    def build_design(self, factors: Floats) -> tuple[Design, Floats]:
        """Return the design and its penalties, with the labels unless `factors` exclude them all."""
        dense, penalties = self.build_dense(self.columns)
        labels = self.data.labels
        if (factors[labels.groups] >= EXCLUDED).all():
            return Design(dense), penalties
        label_penalties = factors[labels.groups] * (self.label_noise_w / self.prior_w) ** 2
        return Design(np.hstack([dense, labels.dense]), labels.differences), np.append(penalties, label_penalties)

    def fit_coefficients(self) -> Floats:
        """Fit all rows, and update the row weights, the noise and the labels' part of the prediction."""
        design, penalties = self.build_design(self.factors)
        step_count = 6 if design.differences is None else 2
        coefficients, self.weights = design.solve_robustly(self.target, self.weights, penalties, step_count)
        prediction = design.multiply(coefficients)
        self.noise_w = estimate_noise(self.target - prediction, self.data.rows.watts)
        count = 2 + len(self.columns)
        self.label_load_w = prediction - design.dense[:, :count] @ coefficients[:count]
        return coefficients

    def build_startup_column(self, startup: Startup, dynamic_w: Floats) -> _Column:
        """Return the column of `startup`, given each job's watts per node above idle."""
        values = self.data.intervals.sample_startups(
            dynamic_w, startup.duration_s, startup.min_runtime_s, self.data.rows
        )
        return _Column(startup, values, 1 / self.prior_w)

    def select_column(self, candidates: list[_Column]) -> bool:
        """Add the candidate with the lowest validation error if it gains `MIN_SHAPE_GAIN`. Return True if so."""
        rows = slice(None, None, -(-len(self.target) // MAX_SHAPE_ROWS))
        target, folds = (self.target - self.label_load_w)[rows], self.folds[rows]

        def compute_error(columns: list[_Column]) -> float:
            dense, penalties = self.build_dense(columns)
            design, error = Design(np.ascontiguousarray(dense[rows])), 0.0
            for fold in range(FOLD_COUNT):
                coefficients, _ = design.solve_robustly(target, (folds != fold).astype(float), penalties, 3)
                error += np.abs(target - design.multiply(coefficients))[folds == fold].sum()
            return max(error / len(target), MIN_SHAPE_ERROR * float(self.data.rows.watts.mean()))

        errors = [compute_error([*self.columns, candidate]) for candidate in candidates]
        if not errors or min(errors) >= (1 - MIN_SHAPE_GAIN) * compute_error(self.columns):
            return False
        self.columns = [*self.columns, candidates[int(np.argmin(errors))]]
        return True

    def select_penalties(self) -> None:
        """Search for one penalty for all labels, then for each job column's own."""
        labels, self.label_noise_w = self.data.labels, self.noise_w
        if not labels.labels:
            return
        entry_count = labels.dense.size + (0 if labels.differences is None else labels.differences.nnz)
        folds = range(FOLD_COUNT)[-max(MAX_SEARCH_ENTRIES // entry_count, 1) :]
        solutions: dict[int, Floats] = {}

        def compute_error(factors: Floats) -> float:
            design, penalties = self.build_design(factors)
            error = 0.0
            for fold in folds:
                is_held_out = self.folds == fold
                coefficients = design.solve(self.target, self.weights * ~is_held_out, penalties, solutions.get(fold))
                error += np.abs(self.target - design.multiply(coefficients))[is_held_out].sum()
                if design.differences is not None and (factors < EXCLUDED).all():
                    solutions[fold] = coefficients
            return error

        best_error = compute_error(self.factors)

        def try_factors(factors: Floats) -> None:
            nonlocal best_error
            if (error := compute_error(factors)) < (1 - MIN_PENALTY_GAIN) * best_error:
                best_error, self.factors = error, factors

        for factor in PENALTY_FACTORS:
            try_factors(np.full(len(LABEL_COLUMNS), factor))
        if len(groups := np.unique(labels.groups)) > 1:
            for group in groups[::-1]:
                current = min(self.factors[group], PENALTY_FACTORS[0])
                for factor in (EXCLUDED, current * 30, current / 30):
                    try_factors(np.where(np.arange(len(LABEL_COLUMNS)) == group, factor, self.factors))

    def build_regression(self, coefficients: Floats) -> tuple[Regression, float]:
        """Return the regression and the idle site's watts that `coefficients` describe."""
        count = 2 + len(self.columns)
        terms, startup = [], None
        for column, coefficient in zip(self.columns, coefficients[2:count].tolist(), strict=True):
            if isinstance(column.source, Term):
                terms.append(column.source.model_copy(update={"slope_w": coefficient}))
            else:
                startup = column.source.model_copy(update={"extra_fraction": coefficient})
        regression = Regression(
            dynamic_w=self.prior_w + coefficients[1],
            terms=tuple(terms),
            effects_w=self.data.labels.build_effects(coefficients[count:], (self.factors < EXCLUDED).tolist()),
            startup=startup,
        )
        return regression, float(coefficients[0]) if self.fixed_idle_w is None else self.fixed_idle_w


def fit_regression(
    data: TrainingData, job_columns: tuple[str, ...], *, select_shape: bool, idle_site_w: float | None = None
) -> RegressionFit:
    """Fit the meter to the busy nodes, the numeric `job_columns` and the labels.

    Args:
        data: The training data.
        job_columns: The numeric columns to use where they vary.
        select_shape: Also try a knee in utilization and a start-up phase.
        idle_site_w: Fix the constant at this value. A fitted constant is never negative.
    """
    columns = [column for name in job_columns if (column := _build_term_column(data, name))]
    problem = _Problem(data, columns, idle_site_w)
    problem.fit_coefficients()
    problem.select_penalties()
    coefficients = problem.fit_coefficients()
    if select_shape:
        knees = [_build_term_column(data, "utilization", knee) for knee in UTILIZATION_KNEES]
        if problem.select_column([column for column in knees if column]):
            coefficients = problem.fit_coefficients()
        dynamic_w = problem.build_regression(coefficients)[0].predict_dynamic_watts(data.jobs)
        if problem.select_column([problem.build_startup_column(startup, dynamic_w) for startup in STARTUPS]):
            coefficients = problem.fit_coefficients()
    fit = RegressionFit(*problem.build_regression(coefficients), folds=[])
    if fit.idle_site_w < 0:
        return fit_regression(data, job_columns, select_shape=select_shape, idle_site_w=0.0)
    design, penalties = problem.build_design(problem.factors)
    fold_weights = (problem.weights * (problem.folds != fold) for fold in range(FOLD_COUNT))
    return replace(
        fit, folds=[problem.build_regression(design.solve(problem.target, w, penalties)) for w in fold_weights]
    )
