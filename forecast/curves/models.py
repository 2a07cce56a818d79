"""The curve models that use only an application's own measurements.

Each function fits one quantity for all applications of a `SweepGroup`, and returns a predictor whose result has a
last axis for the applications.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forecast.curves.curve import QUANTITIES, Predictor, Sweep
from forecast.series import Floats

NON_BINDING_FRACTION = (
    0.7  # a cap is treated as non-binding if the application's maximum power is below this fraction of it
)


class SweepGroup(NamedTuple):
    """The sweeps of applications that were measured at the same caps."""

    cap_w: Floats  # (caps,), in ascending order
    power_w: Floats  # (caps, applications)
    runtime_s: Floats  # (caps, applications)

    @classmethod
    def stack_sweeps(cls, sweeps: Sequence[Sweep]) -> SweepGroup:
        """Stack sweeps with equal caps, one in each column."""
        matrices = (np.transpose([getattr(sweep, quantity) for sweep in sweeps]) for quantity in QUANTITIES)
        return cls(sweeps[0].cap_w, *matrices)

    def select_caps(self, caps_w: Floats) -> SweepGroup:
        """Return the rows of `caps_w`, each of which must be in `cap_w`."""
        rows = np.searchsorted(self.cap_w, caps_w)
        return SweepGroup(*(field[rows] for field in self))


def cubic(group: SweepGroup, quantity: str) -> Predictor:
    """Fit the paper's a + b P + c P^2 + d P^3 by least squares, with a lower degree for fewer than four caps.

    The result equals that of scikit-learn's `LinearRegression`, whose import would take a third of a small run.
    """
    values, exponents = getattr(group, quantity), np.arange(min(4, len(group.cap_w)))
    mean_cap_w, cap_range_w = group.cap_w.mean(), np.ptp(group.cap_w)

    def build_features(cap_w: Floats) -> Floats:
        return ((cap_w - mean_cap_w) / cap_range_w)[..., None] ** exponents

    coefficients = np.linalg.lstsq(build_features(group.cap_w), values)[0]
    # The lower bound is needed because a cubic can be negative between the measurements.
    return lambda cap_w: np.maximum(build_features(cap_w) @ coefficients, values.min(axis=0) / 2)


def spline(group: SweepGroup, quantity: str) -> Predictor:
    """Fit a piecewise cubic (PCHIP) that interpolates every measurement without overshoot."""
    return _interpolate_pchip(group.cap_w, _invert_if_runtime(getattr(group, quantity), quantity), quantity)


def shape(group: SweepGroup, quantity: str) -> Predictor:
    """Fit a spline in which power and speed are non-decreasing in the cap, and constant where it is non-binding."""
    from scipy.optimize import isotonic_regression

    values = _invert_if_runtime(getattr(group, quantity), quantity)
    is_non_binding = group.power_w.max(axis=0) < NON_BINDING_FRACTION * group.cap_w[:, None]
    plateau = (values * is_non_binding).sum(axis=0) / np.maximum(1, is_non_binding.sum(axis=0))
    monotone = [isotonic_regression(column).x for column in np.where(is_non_binding, plateau, values).T]
    return _interpolate_pchip(group.cap_w, np.transpose(monotone), quantity)


def _interpolate_pchip(caps_w: Floats, values: Floats, quantity: str) -> Predictor:
    from scipy.interpolate import PchipInterpolator

    interpolator = PchipInterpolator(caps_w, values)
    return lambda cap_w: _invert_if_runtime(interpolator(cap_w), quantity)


def _invert_if_runtime(values: Floats, quantity: str) -> Floats:
    """Convert runtime to speed, which is much closer to linear in the cap, or speed back to runtime."""
    return 1 / values if quantity == "runtime_s" else values
