"""Gradient-boosted quantile trees, trained by scikit-learn and then stored and evaluated as plain arrays."""

import time
from concurrent.futures import Future
from dataclasses import dataclass

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from forecast.background import start_in_background
from forecast.series import Floats, Indexes
from forecast.windows import Examples, Windows, sample_origin_leads
from joulery_values.memory import release_free_memory

MAX_TREES = 150
REGRESSOR_OPTIONS = {
    "loss": "quantile",
    "learning_rate": 0.1,
    "max_leaf_nodes": 16,
    "min_samples_leaf": 200,
    "max_features": 0.4,
    "max_bins": 63,
    "early_stopping": True,
}
BLOCK_ROWS = 64  # whose features stay in the CPU's cache while every tree visits them
NODE_DTYPE = np.dtype(
    [
        ("feature_idx", "u4"),
        ("left", "u4"),
        ("right", "u4"),
        ("is_leaf", "?"),
        ("num_threshold", "f8"),
        ("value", "f8"),
    ]
)


@dataclass(frozen=True)
class Boosting:
    """One forest for each quantile. The field names are array names of the saved model format.

    Attributes:
        nodes: The concatenated nodes of all trees, of `NODE_DTYPE`. `left` and `right` are offsets from the root.
        roots: The index in `nodes` of each tree's root.
        columns: The index of the quantile to which each tree contributes.
        start: The baseline prediction of each quantile, to which the trees are added.
    """

    nodes: np.ndarray
    roots: Indexes
    columns: Indexes
    start: Floats

    def __post_init__(self) -> None:
        """Validate the indexes, which may come from a file, because `_traverse_trees` has no bounds checks."""
        sizes = np.diff(self.roots, append=len(self.nodes))
        offsets = np.arange(len(self.nodes)) - np.repeat(self.roots, sizes)
        children = np.stack([self.nodes["left"], self.nodes["right"]])
        is_valid = self.nodes["is_leaf"] | ((offsets < children) & (children < np.repeat(sizes, sizes))).all(axis=0)
        if not (
            is_valid.all()
            and sizes.all()
            and np.isin(self.columns[np.arange(len(sizes))], range(len(self.start))).all()
        ):
            raise ValueError("A tree is empty, or an index in nodes or columns is out of bounds.")

    @classmethod
    def start_training(
        cls, training: Examples, validation: Examples, rng: np.random.Generator, deadline_s: float, levels: Floats
    ) -> Future[Boosting]:
        """Train one regressor for each quantile in a background thread, with early stopping on `validation`.

        The future raises `TimeoutError` if `time.monotonic()` exceeded `deadline_s` before the last regressor started.
        """
        from sklearn.ensemble import HistGradientBoostingRegressor

        training_rows, (validation_features, validation_target) = (
            _sample_rows(training, rng),
            _sample_rows(validation, rng),
        )
        release_free_memory()
        # Listing the libraries in the background could deadlock with this thread's loading of one.
        thread_pools = ThreadpoolController().select(user_api="openmp")

        def train_regressors() -> Boosting:
            regressors = []
            for level in levels.tolist():
                if time.monotonic() > deadline_s:
                    raise TimeoutError
                seed = int(rng.integers(2**31))
                regressor = HistGradientBoostingRegressor(
                    quantile=level, max_iter=MAX_TREES, random_state=seed, **REGRESSOR_OPTIONS
                )
                with thread_pools.limit(limits=1):  # on shared cores, busy-waiting threads are much slower than one
                    regressors.append(regressor.fit(*training_rows, X_val=validation_features, y_val=validation_target))
            return cls.copy_regressors(regressors)

        return start_in_background(train_regressors)

    @classmethod
    def copy_regressors(cls, regressors: list) -> Boosting:
        """Copy the trees of fitted scikit-learn regressors, which scikit-learn can serialize only with pickle."""
        forests = [
            [tree.nodes[list(NODE_DTYPE.names or ())] for (tree,) in regressor._predictors] for regressor in regressors
        ]
        trees = [tree.astype(NODE_DTYPE) for forest in forests for tree in forest]
        return cls(
            nodes=np.concatenate(trees, dtype=NODE_DTYPE),
            roots=np.cumsum([0] + [len(tree) for tree in trees[:-1]]),
            columns=np.repeat(np.arange(len(forests)), [len(forest) for forest in forests]),
            start=np.array([regressor._baseline_prediction.item() for regressor in regressors]),
        )

    def evaluate_trees(self, features: Floats) -> Floats:
        """Map `features` of shape (rows, features) to raw predictions of shape (rows, quantiles).

        Raises:
            ValueError: A node splits on a column that `features` does not have.
        """
        if (max_index := self.nodes["feature_idx"].max()) >= features.shape[1]:
            raise ValueError(f"A node has feature_idx {max_index}, but there are {features.shape[1]} features.")
        nodes, roots = self.nodes, self.roots
        children = np.c_[nodes["left"], nodes["right"]] + np.repeat(roots, np.diff(roots, append=len(nodes)))[:, None]
        children = np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children).astype(np.uint32)
        indexes, thresholds, values = (nodes[name].copy() for name in ("feature_idx", "num_threshold", "value"))
        totals, row_nodes = np.tile(self.start, (len(features), 1)), np.empty(BLOCK_ROWS, np.uint32)
        _traverse_trees(indexes, thresholds, values, children, roots, self.columns, features, totals, row_nodes)
        return totals

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles)."""
        features = _build_features(windows, np.tile(np.arange(windows.horizon), (len(windows), 1)))
        return np.sinh(self.evaluate_trees(features)).reshape(len(windows), windows.horizon, -1)

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, by field name."""
        return dict(vars(self))


def _build_features(windows: Windows, leads: Indexes) -> Floats:
    """Build one feature row for each element of `leads`, which has shape (origins, leads)."""
    origin_features = np.hstack(
        [
            windows.compute_recent_means(),
            windows.past[:, 1::2],
            windows.past.max(axis=1, keepdims=True),
            windows.past.min(axis=1, keepdims=True),
            windows.roughness[:, :8].mean(axis=1, keepdims=True),
            windows.summary,
            windows.seasonal_level,
            windows.get_past_covariates(),
        ]
    )
    shapes = np.take_along_axis(windows.shapes, leads[..., None], axis=1)
    known = np.take_along_axis(windows.known, leads[..., None], axis=1)
    covariates = [known, known - windows.known_past[:, None]]
    lead_features = np.concatenate([leads[..., None], shapes, windows.encode_clock(leads), *covariates], axis=-1)
    features = np.hstack([origin_features.repeat(leads.shape[1], axis=0), lead_features.reshape(leads.size, -1)])
    # Rounding prevents the floating-point error of a cumulative sum from changing the branch that a row takes.
    return features.round(5, out=features)


def _sample_rows(examples: Examples, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Sample (origin, lead) pairs, and return the features and the target of those with a known target."""
    origins, leads = sample_origin_leads(examples, rng)
    target = examples.target[origins[:, None], leads].ravel()
    is_known = np.isfinite(target)
    # Quantiles commute with an increasing transform, and arcsinh lets the trees reach large values in few iterations.
    return _build_features(examples.windows[origins], leads)[is_known], np.arcsinh(target[is_known])


@numba.njit
def _traverse_trees(
    feature_indexes: np.ndarray,
    thresholds: Floats,
    values: Floats,
    children: np.ndarray,
    roots: Indexes,
    columns: Indexes,
    features: Floats,
    totals: Floats,
    row_nodes: np.ndarray,
) -> None:
    """Add each tree's leaf value for each row of `features` to `totals`.

    `children` has shape (nodes, 2), and a leaf is its own child. A block of rows therefore descends one level at a time
    without a branch, which would be unpredictable. `row_nodes` is a buffer for the current node of each of them.
    """
    for start in range(0, len(features), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(features) - start)
        for tree in range(len(roots)):
            for row in range(row_count):
                row_nodes[row] = roots[tree]
            has_moved = True
            while has_moved:
                has_moved = False
                for row in range(row_count):
                    node = row_nodes[row]
                    is_right = not features[np.uint64(start + row), feature_indexes[node]] <= thresholds[node]
                    row_nodes[row] = child = children[node, np.uint64(is_right)]
                    has_moved |= child != node
            for row in range(row_count):
                totals[start + row, columns[tree]] += values[row_nodes[row]]
