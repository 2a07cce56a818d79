"""The KEDA ScaledObjects and the Prometheus alerting rules, as YAML."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from flows.workloads.services.fleet.result import PoolSetpoints
from flows.workloads.services.fleet.rule_query import render_expiry_selector
from flows.workloads.services.fleet.scale_target import derive_object_name

AUTHENTICATION = "joulery-prometheus"  # the TriggerAuthentication that the user creates
_FAILURE_THRESHOLD = 3

type Document = dict[str, Any]


def build_plan_scaler(pool: PoolSetpoints, query: str) -> Document:
    """Build the ScaledObject whose replica count is the highest value of `query` in the last `pool.rule.hold_s`.

    With an average value of 1 as its target, the HPA's desired count is the metric itself. The behavior removes the
    HPA's default tolerance and rate limits, which the simulation of the rule does not have.
    """
    metadata = {"serverAddress": pool.target.prometheus, "threshold": "1", "ignoreNullValues": "false", "query": query}
    trigger: Document = {"type": "prometheus", "metricType": "AverageValue", "metadata": metadata}
    if (source := pool.target.query) and source.token_env:
        metadata["authModes"] = "basic" if source.user else "bearer"
        trigger["authenticationRef"] = {"name": AUTHENTICATION}
    behavior = {
        direction: {
            "stabilizationWindowSeconds": round(window_s),
            "tolerance": "0",
            "policies": [{"type": "Pods", "value": pool.max_servers, "periodSeconds": round(pool.rule.interval_s)}],
        }
        for direction, window_s in [("scaleUp", 0), ("scaleDown", pool.rule.hold_s)]
    }
    fallback = {"failureThreshold": _FAILURE_THRESHOLD, "replicas": pool.max_servers}
    return _build_scaled_object(pool, trigger, behavior, fallback=fallback)


def build_reactive_scaler(pool: PoolSetpoints) -> Document:
    """Build the ScaledObject of `pool.autoscaler`: an HPA on CPU utilization, with the default tolerance and limits."""
    percentage = str(max(round(100 * pool.autoscaler.target_utilization), 1))
    trigger = {"type": "cpu", "metricType": "Utilization", "metadata": {"value": percentage}}
    behavior = {"scaleDown": {"stabilizationWindowSeconds": round(pool.autoscaler.scale_down_delay_s)}}
    return _build_scaled_object(pool, trigger, behavior)


def build_alerting_rules(site_title: str) -> Document:
    """Build the rule file that alerts when the site's plan has expired, or is not scraped."""
    expiry = render_expiry_selector(site_title)
    rules = [
        {
            "alert": name,
            "expr": expression,
            "for": "2m",
            "labels": {"severity": "warning"},
            "annotations": {"summary": "The plan of {{ $labels.site }} " + problem},  # never the title as a template
        }
        for name, expression, problem in [
            ("JouleryPlanStale", f"{expiry} <= time()", "has expired. Check joulery serve."),
            ("JouleryPlanMissing", f"absent({expiry})", "is missing. Check joulery serve and node_exporter."),
        ]
    ]
    return {"groups": [{"name": "joulery", "rules": rules}]}


def render_yaml(documents: Sequence[Document]) -> str:
    """Render `documents` as one YAML stream."""
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 30))


def _build_scaled_object(pool: PoolSetpoints, trigger: Document, behavior: Document, **fields: Document) -> Document:
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": derive_object_name(pool.target.deployment)},
        "spec": {
            "scaleTargetRef": {"name": pool.target.deployment},
            "minReplicaCount": pool.min_servers,
            "maxReplicaCount": pool.max_servers,
            **fields,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": [trigger],
        },
    }


class _Dumper(yaml.SafeDumper):
    """Quotes strings such as "y" and "1e3", which PyYAML leaves plain and Kubernetes parses as other types."""


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    style = "|" if "\n" in text else None if re.fullmatch(r"[A-Za-z][\w./-]+", text) else "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_string)
