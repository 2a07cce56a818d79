"""Renders metrics as a textfile for Prometheus's node_exporter."""

import math
from collections.abc import Sequence

from flows.workloads.exports import EXPIRY_METRIC, MetricSample

_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render_textfile(samples: Sequence[MetricSample], site_title: str) -> str:
    """Render `samples` grouped by metric, without timestamps: node_exporter skips a file that has them."""
    families: dict[str, list[str]] = {}
    for metric, help_text, labels, value in sorted(samples, key=lambda sample: sample.metric == EXPIRY_METRIC):
        labels = {"site": site_title, **labels}
        pairs = ",".join(f'{key}="{str(label).translate(_LABEL_ESCAPES)}"' for key, label in labels.items())
        lines = families.setdefault(metric, [f"# HELP {metric} {help_text}", f"# TYPE {metric} gauge"])
        lines.append(f"{metric}{{{pairs}}} {_format_value(float(value))}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _format_value(value: float) -> str:
    if value == math.inf:
        return "+Inf"
    return str(int(value) if value.is_integer() else value)
