"""The Deployment that the exports scale for each service, and the source of its live request rate."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from flows.errors import SettingError
from flows.ingest.prometheus.query import Query
from flows.records import Record
from flows.workloads.services.config import ServiceSettings

DEFAULT_PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"
MAX_NAME_LENGTH = 54  # KEDA prefixes "keda-hpa-" to a ScaledObject's name, and limits the result to 63 characters


class ScaleTarget(Record):
    """How one service appears in Kubernetes and in Prometheus.

    Attributes:
        deployment: The name of its Deployment.
        prometheus: The address at which KEDA queries Prometheus.
        request_counter: The selector of the counter of its requests, if the site file gives one.
        query: The query that its trace came from, if any.
        series: The series of that trace that it serves. None for all of the trace.
    """

    deployment: str
    prometheus: str = DEFAULT_PROMETHEUS
    request_counter: str | None = None
    query: Query | None = None
    series: str | None = None


def build_scale_targets(entries: Sequence[ServiceSettings], entry_indices: Mapping[str, int]) -> dict[str, ScaleTarget]:
    """Return the target of each service, by name.

    Args:
        entries: The entries of the section.
        entry_indices: The index in `entries` of each service. The series of one trace share an index.

    Raises:
        SettingError: If two services have the same `deployment` or `request_counter`.
    """
    service_counts, targets = Counter(entry_indices.values()), {}
    names = {name: derive_object_name(name) for name in entry_indices}
    name_counts = Counter(names.values())
    for name, index in entry_indices.items():
        entry, is_split = entries[index], service_counts[index] > 1
        is_unique = name_counts[names[name]] == 1 or names[name] == name
        query = entry.demand_query
        targets[name] = ScaleTarget(
            deployment=entry.deployment or (names[name] if is_unique else _append_digest(names[name], name)),
            prometheus=entry.prometheus or (query.prometheus if query else DEFAULT_PROMETHEUS),
            request_counter=entry.request_counter,
            query=query,
            series=name.removeprefix(f"{entry.name} " if entry.name else "") if is_split else entry.series,
        )
    for key in ("deployment", "request_counter"):
        for value, count in Counter(getattr(target, key) for target in targets.values()).items():
            if value and count > 1:
                raise SettingError(
                    f"{count} services have the value {value!r}. Set it in each [[services.service]].", setting=key
                )
    return targets


def derive_object_name(text: str) -> str:
    """Convert `text` to an RFC 1123 label of at most `MAX_NAME_LENGTH` characters."""
    name = "-".join(re.findall("[a-z0-9]+", text.lower()))
    return name if 0 < len(name) <= MAX_NAME_LENGTH else _append_digest(name or "service", text)


def _append_digest(name: str, text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{name[: MAX_NAME_LENGTH - len(digest) - 1]}-{digest}"
