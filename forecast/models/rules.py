"""Baseline rules: a point forecast plus the quantiles of its training errors."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from forecast.series import Floats
from forecast.windows import Examples, Model, Windows, build_lead_interpolation

RULES: dict[str, Callable[[Windows], Floats]] = {
    "moving-average": lambda windows: np.zeros((len(windows), 1)),  # windows are centered on the moving average
    "last-value": lambda windows: windows.past[:, :1],
    "seasonal-naive": lambda windows: windows.last_cycle,
}
MIN_ERROR_COUNT = 20  # a smaller sample cannot estimate the 90th percentile


@dataclass(frozen=True)
class Rule:
    """A point forecast with error quantiles. `spread` and `still_spread` are array names of the saved model format.

    Attributes:
        name: A key of `RULES`.
        spread: The quantiles of the normalized error, of shape (horizon, quantiles).
        still_spread: The same for constant windows, or None if the training set had none.
    """

    name: str
    spread: Floats
    still_spread: Floats | None = None

    @classmethod
    def fit(cls, name: str, examples: Examples, levels: Floats) -> Rule:
        """Estimate the error quantiles of the rule `name`, separately for constant and other windows."""
        errors, is_constant = examples.target - RULES[name](examples.windows), examples.windows.is_constant
        spread = _estimate_spread(errors[~is_constant], levels)
        return cls(name, spread, _estimate_spread(errors[is_constant], levels) if is_constant.any() else None)

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles)."""
        constant_spread = self.spread if self.still_spread is None else self.still_spread
        spread = np.where(windows.is_constant[:, None, None], constant_spread, self.spread)
        return RULES[self.name](windows)[..., None] + spread

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save, by field name."""
        return {"spread": self.spread} | ({} if self.still_spread is None else {"still_spread": self.still_spread})


def make_untrained_rules(horizon: int, levels: Floats) -> dict[str, Model]:
    """Make every rule with normally distributed errors. Calibration corrects them as errors are observed."""
    return {name: Rule(name, np.tile(_compute_default_spread(levels), (horizon, 1))) for name in RULES}


def _compute_default_spread(levels: Floats) -> Floats:
    """Compute normal quantiles in units of `Windows.scale`, which for white noise is about 2/3 standard deviations."""
    return np.array([NormalDist(sigma=1.5).inv_cdf(level) for level in levels])


def _estimate_spread(errors: Floats, levels: Floats) -> Floats:
    """Estimate the quantiles of `errors`, of shape (origins, horizon), at each lead.

    A knot with too few errors uses the quantiles of the previous knot, or the default spread if it is the first.
    """
    interpolation = build_lead_interpolation(errors.shape[1])
    spread, knot_spreads = _compute_default_spread(levels), []
    for lead_weights in interpolation.T:
        knot_errors = errors[:, lead_weights >= 0.5]
        if np.isfinite(knot_errors).sum() >= MIN_ERROR_COUNT:
            spread = np.nanquantile(knot_errors, levels)
        knot_spreads.append(spread)
    return interpolation @ knot_spreads
