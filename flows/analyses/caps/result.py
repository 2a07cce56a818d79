"""The result of fitting cap curves."""

from flows.records import Frame, Record
from flows.sections import SectionResult


class CapsMetrics(Record):
    """The summary of `joulery caps`.

    Attributes:
        applications: The number of applications.
        leave_one_out_error: The mean relative error, by quantity and model.
        models: The selected model, by application and quantity.
        max_slowdown: The setting of that name.
        mean_energy_saving: The mean fraction of energy saved, by goal.
    """

    applications: int
    leave_one_out_error: dict[str, dict[str, float]]
    models: dict[str, dict[str, str]]
    max_slowdown: float
    mean_energy_saving: dict[str, float]


class CapsResult(SectionResult):
    """The fitted curves and the best caps.

    Attributes:
        curve_points: The data of the report's charts, from `sample_curves`.
        has_requested_caps: Whether curves.csv holds predictions at the caps in `at`.
        untested_count: The number of applications with too few caps for a leave-one-out test.
        unbound_applications: The applications that show an energy saving although no cap limits their power.
    """

    metrics: CapsMetrics
    curve_points: Frame
    has_requested_caps: bool
    untested_count: int
    unbound_applications: list[str]
