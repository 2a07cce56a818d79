"""A scaling rule in Prometheus: its parameters as gauges, and the query that evaluates it on the live request rate.

Each run replaces the gauges. The query has none of the fitted values, so that KEDA's manifest outlives a plan.
"""

from collections.abc import Iterator
from textwrap import indent

from flows.ingest.prometheus.promql import format_matchers
from flows.workloads.exports import EXPIRY_METRIC, MetricSample
from flows.workloads.services.fleet.rate_query import RateQuery
from optim.fleet.autoscaler import AutoscalerSettings
from optim.fleet.rule import ScalingRule, Signal

_REACTIVE_WINDOW_S = 60
_ROUNDING_ERROR = 1e-9  # servers; keeps `ceil` from rounding up a whole count
_HELP = {
    "weight": "The weight of a signal in a term of the scaling rule.",
    "offset": "The constant of a term during a slot, in jobs per second.",
    "slot_start_timestamp_seconds": "When a slot starts.",
    "slot_end_timestamp_seconds": "When a slot ends.",
    "tier_start": "The capacity of the servers that precede a tier, in jobs per second.",
    "tier_server_capacity": "The capacity of one server of a tier, in jobs per second.",
    "tier_servers": "The number of servers in a tier.",
    "max_servers": "The most servers that the scaling rule may request.",
}


def iter_rule_samples(rule: ScalingRule, pool: str, start_s: float, expiry_s: float) -> Iterator[MetricSample]:
    """Yield the gauges of `rule`, whose first slot starts at `start_s`. Both times are in seconds since 1970."""

    def build_sample(name: str, value: float, **labels: int) -> MetricSample:
        return MetricSample(f"joulery_rule_{name}", _HELP[name], {"pool": pool, **labels}, float(value))

    yield build_sample("max_servers", rule.max_servers)
    for term, weights in enumerate(rule.weights):
        for signal, weight in enumerate(weights):
            yield build_sample("weight", weight, term=term, signal=signal)
    for index, tier in enumerate(rule.tiers):
        yield build_sample("tier_start", tier.start_per_s, tier=index)
        yield build_sample("tier_server_capacity", tier.server_per_s, tier=index)
        yield build_sample("tier_servers", tier.count, tier=index)
    for slot, offsets_per_s in enumerate(rule.offsets_per_s):
        if (slot_start_s := start_s + slot * rule.slot_s) >= expiry_s:
            break
        is_last = slot == len(rule.offsets_per_s) - 1
        yield build_sample("slot_start_timestamp_seconds", slot_start_s, slot=slot)
        yield build_sample("slot_end_timestamp_seconds", expiry_s if is_last else slot_start_s + rule.slot_s, slot=slot)
        for term, offset_per_s in enumerate(offsets_per_s):
            yield build_sample("offset", offset_per_s, slot=slot, term=term)


def render_expiry_selector(site_title: str) -> str:
    """Return the selector of the expiry of the site's `[services]`."""
    return EXPIRY_METRIC + format_matchers({"site": site_title, "section": "services"})


def render_scaling_query(rule: ScalingRule, autoscaler: AutoscalerSettings, rate: RateQuery) -> str:
    """Return the query for the desired server count: that of `rule` until it expires, and then that of `autoscaler`.

    The result is empty if the request rate is unknown. The HPA applies `rule.hold_s`.
    """
    is_valid = f"{render_expiry_selector(rate.labels['site'])} > time()"
    if rate.counter:  # rate() underestimates a counter that is younger than its window, as a new recording rule's is
        history_s = max(signal.window_s + signal.peak_s for signal in rule.signals)
        is_valid += f"\nand on () {rate.counter} offset {history_s:.0f}s"
    planned, reactive = _render_planned_count(rule, rate), _render_reactive_count(rule, autoscaler, rate)
    return _render_call("clamp_min", f"{planned}\nand on () {is_valid}\nor {reactive},\n{rule.min_servers}")


def _render_planned_count(rule: ScalingRule, rate: RateQuery) -> str:
    """`ScalingRule.compute_desired`. The aggregations drop target labels, and the duplicates of a second exporter."""

    def select_gauge(name: str, **labels: str) -> str:
        return f"joulery_rule_{name}{format_matchers(rate.labels | labels)}"

    offset = _render_call(
        "max by (term) ",
        f"{select_gauge('offset')}\n"
        f"and on (slot) {select_gauge('slot_start_timestamp_seconds')} <= time()\n"
        f"and on (slot) {select_gauge('slot_end_timestamp_seconds')} > time()",
    )
    products = [
        f"max by (term) ({select_gauge('weight', signal=str(index))})\n"
        f"  * on () group_left () {_render_signal(signal, rate)}"
        for index, signal in enumerate(rule.signals)
    ]
    required = _render_call("max", "\n+ ".join([offset, *products]))
    start, capacity, count = (
        f"max by (tier) ({select_gauge(f'tier_{name}')})" for name in ("start", "server_capacity", "servers")
    )
    # PromQL has no elementwise minimum, so each tier is clamped as a fraction of its size.
    excess = _render_call("", f"{required}\n- on () group_right () {start}")
    fraction = _render_call("clamp", f"{excess}\n/ {capacity}\n/ {count},\n0, 1")
    servers = _render_call("sum", f"{fraction}\n* {count}")
    return _render_call(
        "clamp_max", f"ceil({servers} - {_ROUNDING_ERROR}),\nscalar(max({select_gauge('max_servers')}))"
    )


def _render_reactive_count(rule: ScalingRule, autoscaler: AutoscalerSettings, rate: RateQuery) -> str:
    """The count at the target utilization, held for the part of the scale-down delay that exceeds the HPA's window."""
    jobs_per_s = autoscaler.target_utilization * min(tier.server_per_s for tier in rule.tiers)
    signal = Signal(_REACTIVE_WINDOW_S, max(autoscaler.scale_down_delay_s - rule.hold_s, 0))
    return f"ceil({_render_signal(signal, rate)} / {float(jobs_per_s)!r})"


def _render_signal(signal: Signal, rate: RateQuery) -> str:
    """A subquery's range is one second short, because Prometheus 2 includes its start and Prometheus 3 does not."""
    mean = rate.render(signal.window_s)
    if signal.peak_s <= rate.interval_s:
        return mean
    return f"max_over_time({mean}[{signal.peak_s - 1:.0f}s:{rate.interval_s:.0f}s])"


def _render_call(function: str, arguments: str) -> str:
    return f"{function}(\n{indent(arguments, '  ')}\n)"
