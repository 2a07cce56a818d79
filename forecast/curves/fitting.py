"""Model selection by leave-one-out cross-validation over the caps, and fitting of the selected models."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from forecast.curves import models
from forecast.curves.curve import MAX_APPLICATIONS, MODELS, QUANTITIES, Curve, Predictor, Sweep
from forecast.curves.models import SweepGroup
from forecast.curves.peers import impute_from_peers, impute_missing_caps
from joulery_values.display import format_record

MAX_FOLDS = 16  # held-out caps per application, evenly spaced
_MIN_ERROR_RATIO = 3.0  # an application overrides the overall best model if another's error is this many times lower
_MIN_CAPS_FOR_CUBIC = 5  # with fewer, the caps that remain in a fold do not determine a cubic
# The model "peers" is `shape`, fitted to the measured and the imputed caps.
_FIT_FUNCTIONS = {"spline": models.spline, "shape": models.shape, "peers": models.shape, "cubic": models.cubic}


@dataclass(frozen=True)
class Fit:
    """The result of `fit_curves`.

    Attributes:
        curves: One curve for each sweep, in the order of the sweeps.
        errors: The columns `application`, `quantity`, `model`, `cap_w` and `error`. The error is
            |predicted / measured - 1| at the held-out cap.
    """

    curves: Sequence[Curve]
    errors: pd.DataFrame

    __repr__ = format_record

    def compute_mean_errors(self) -> dict[str, dict[str, float]]:
        """Compute the mean relative error by quantity and then by model. It is NaN if no cap was held out."""
        means = self.errors.groupby(["quantity", "model"])["error"].mean()
        return {name: {model: float(means.get((name, model), np.nan)) for model in MODELS} for name in QUANTITIES}


def fit_curves(sweeps: Sequence[Sweep], model: str = "auto") -> Fit:
    """Cross-validate every model, and fit a power curve and a runtime curve to each sweep.

    Args:
        sweeps: One sweep for each application. They should be of one device type, because "peers" compares them.
        model: "auto" to select by cross-validation error, or a name in `MODELS` to force that model.

    Returns:
        The curves, and the cross-validation errors of all models.

    Raises:
        ValueError: `model` is unknown, or `check_sweeps` rejects `sweeps`.
    """
    check_sweeps(sweeps)
    if model not in ("auto", *MODELS):
        raise ValueError(f"there is no model {model!r}; set model to auto or one of {', '.join(MODELS)}")
    sweeps_by_caps: dict[frozenset[float], list[Sweep]] = defaultdict(list)
    for sweep in sweeps:
        sweeps_by_caps[frozenset(sweep.cap_w.tolist())].append(sweep)
    groups = {caps: SweepGroup.stack_sweeps(members) for caps, members in sweeps_by_caps.items()}
    peers = {caps: [group for peer_caps, group in groups.items() if caps < peer_caps] for caps in groups}
    rows = [
        row for caps, group in groups.items() for row in _run_cross_validation(sweeps_by_caps[caps], group, peers[caps])
    ]
    errors = pd.DataFrame(rows, columns=["application", "quantity", "model", "cap_w", "error"])
    selected = {
        quantity: _select_models(sweeps, errors[errors["quantity"] == quantity], model) for quantity in QUANTITIES
    }
    curves = {}
    for caps, group in groups.items():
        imputed_group = impute_missing_caps(group, peers[caps])
        for column, sweep in enumerate(sweeps_by_caps[caps]):
            model_names = {quantity: selected[quantity][sweep.application] for quantity in QUANTITIES}
            predictors = {
                quantity: _fit_predictor(imputed_group if name == "peers" else group, column, name, quantity)
                for quantity, name in model_names.items()
            }
            curves[sweep.application] = Curve(sweep, model_names, predictors)
    return Fit([curves[sweep.application] for sweep in sweeps], errors)


def check_sweeps(sweeps: Sequence[Sweep]) -> None:
    """Check that `sweeps` can be fitted together.

    Raises:
        ValueError: The number of sweeps is not from 1 to `MAX_APPLICATIONS`, or two have the same application.
    """
    if not 1 <= len(sweeps) <= MAX_APPLICATIONS:
        raise ValueError(f"there are {len(sweeps):,} applications, but there must be from 1 to {MAX_APPLICATIONS:,}")
    application, sweep_count = Counter(sweep.application for sweep in sweeps).most_common(1)[0]
    if sweep_count > 1:
        raise ValueError(f"{sweep_count} sweeps have the application name '{application}'. Merge or rename them")


def _run_cross_validation(sweeps: Sequence[Sweep], group: SweepGroup, peers: Sequence[SweepGroup]) -> Iterator[tuple]:
    """Yield the rows of `Fit.errors`. Only interior caps are held out, because curves do not extrapolate."""
    interior_count = len(group.cap_w) - 2
    for row in np.linspace(1, interior_count, min(max(interior_count, 0), MAX_FOLDS)).round().astype(int):
        cap_w, training = float(group.cap_w[row]), group.select_caps(np.delete(group.cap_w, row))
        for quantity in QUANTITIES:
            for name in MODELS:
                if name == "peers":
                    predicted = impute_from_peers(training, [group, *peers], cap_w, quantity, exclude_self=True)
                else:
                    predicted = _FIT_FUNCTIONS[name](training, quantity)(np.array([cap_w]))[0]
                for sweep, error in zip(sweeps, abs(predicted / getattr(group, quantity)[row] - 1), strict=True):
                    yield sweep.application, quantity, name, cap_w, error


def _select_models(sweeps: Sequence[Sweep], errors: pd.DataFrame, model: str) -> dict[str, str]:
    """Select a model for each application, given the `errors` of one quantity.

    The few errors of one application are noisy, so the default is the model with the lowest error over all of them.
    """
    if model != "auto" or errors.empty:
        return {sweep.application: MODELS[0] if model == "auto" else model for sweep in sweeps}
    overall_errors = errors.groupby("model")["error"].mean().round(12)
    application_errors = errors.groupby(["application", "model"])["error"].mean().round(12).to_dict()
    selected = {}
    for sweep in sweeps:
        eligible = [name for name in MODELS if name != "cubic" or len(sweep.cap_w) >= _MIN_CAPS_FOR_CUBIC]
        default = min(eligible, key=overall_errors.get)
        model_errors = {name: application_errors.get((sweep.application, name), np.inf) for name in eligible}
        best = min(model_errors, key=model_errors.__getitem__)
        selected[sweep.application] = (
            best if _MIN_ERROR_RATIO * model_errors[best] < model_errors[default] or len(sweep.cap_w) < 3 else default
        )
    return selected


def _fit_predictor(group: SweepGroup, column: int, model: str, quantity: str) -> Predictor:
    """Fit `model` to the application in `column` of `group`. A single cap gives a constant."""
    application = SweepGroup(group.cap_w, group.power_w[:, [column]], group.runtime_s[:, [column]])
    if len(group.cap_w) == 1:
        return lambda cap_w: np.full(cap_w.shape, getattr(application, quantity).item())
    predict = _FIT_FUNCTIONS[model](application, quantity)
    return lambda cap_w: predict(cap_w)[..., 0]
