"""The measurements of one application at several power caps, and the curve that is fitted to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from forecast.series import Bools, Floats
from joulery_values.arguments import convert_arguments
from joulery_values.display import format_record
from joulery_values.times import Durations, convert_durations, convert_numbers

Predictor = Callable[[Floats], Floats]  # maps caps in watts to one quantity

QUANTITIES = ("power_w", "runtime_s")
MODELS = ("spline", "shape", "peers", "cubic")  # in order of preference when errors are equal
MAX_APPLICATIONS = 2000
MAX_CAPS = 500


@dataclass(frozen=True, init=False)
class Sweep:
    """The measured power and runtime of one application at each cap.

    The measurements are sorted by cap, and repeated measurements at one cap are replaced by their median.

    Attributes:
        application: The name of the application.
        cap_w: The distinct caps in ascending order, in watts.
        power_w: The mean power at each cap, in watts.
        runtime_s: The runtime at each cap, in seconds. The constructor also accepts durations.

    Raises:
        ValueError: There is no measurement, a value is not finite and positive, or there are over `MAX_CAPS` caps.
    """

    application: str
    cap_w: Floats
    power_w: Floats
    runtime_s: Floats

    __repr__ = format_record

    def __init__(self, application: str, cap_w: ArrayLike, power_w: ArrayLike, runtime_s: Durations) -> None:
        watts = convert_numbers(cap_w, "cap_w"), convert_numbers(power_w, "power_w")
        rows = np.array([*watts, convert_durations(runtime_s, "runtime_s")]).reshape(3, -1)
        invalid_values = rows[~(np.isfinite(rows) & (rows > 0))]
        if not rows.size or len(invalid_values):
            raise ValueError(
                f"cap_w, power_w and runtime_s of application '{application}' must be finite and positive, but "
                + (f"contain {invalid_values[0]:g}" if rows.size else "are empty")
            )
        rows = rows[:, np.argsort(rows[0])]
        caps_w, group_starts = np.unique(rows[0], return_index=True)
        if len(caps_w) > MAX_CAPS:
            raise ValueError(
                f"application '{application}' has {len(caps_w):,} caps. "
                f"Check the cap column, or keep at most {MAX_CAPS}"
            )
        if len(caps_w) < rows.shape[1]:
            rows = np.transpose([np.median(group, axis=1) for group in np.split(rows, group_starts[1:], axis=1)])
        for field, value in zip(("application", "cap_w", *QUANTITIES), (application, *rows), strict=True):
            object.__setattr__(self, field, value)


@dataclass(frozen=True)
class Curve:
    """The power and runtime of one application as functions of the cap. It does not extrapolate.

    Attributes:
        sweep: The measurements.
        models: The name of the chosen model, by quantity.
        predictors: The fitted function, by quantity.
    """

    sweep: Sweep
    models: Mapping[str, str]
    predictors: Mapping[str, Predictor]

    __repr__ = format_record

    @convert_arguments
    def contains_cap(self, cap_w: ArrayLike) -> Bools:
        """Return whether each cap, in watts, is within the measured range."""
        return np.greater_equal(cap_w, self.sweep.cap_w[0]) & np.less_equal(cap_w, self.sweep.cap_w[-1])

    @convert_arguments
    def power_w(self, cap_w: ArrayLike) -> Floats:
        """Predict the mean power in watts at each cap in watts.

        Raises:
            ValueError: A cap is outside the measured range.
        """
        return self._predict_quantity("power_w", cap_w)

    @convert_arguments
    def runtime_s(self, cap_w: ArrayLike) -> Floats:
        """Predict the runtime in seconds at each cap in watts.

        Raises:
            ValueError: A cap is outside the measured range.
        """
        return self._predict_quantity("runtime_s", cap_w)

    def _predict_quantity(self, quantity: str, cap_w: ArrayLike) -> Floats:
        if not (is_in_range := self.contains_cap(cap_w)).all():
            raise ValueError(
                f"cap_w is {np.extract(~is_in_range, cap_w)[0]:g} W, but application '{self.sweep.application}' was "
                f"only measured from {self.sweep.cap_w[0]:g} to {self.sweep.cap_w[-1]:g} W"
            )
        return self.predictors[quantity](np.asarray(cap_w, float))
