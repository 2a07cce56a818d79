"""Renders the live rate of a service's jobs as PromQL, over any window."""

import re
from dataclasses import dataclass

from flows.ingest.prometheus.promql import (
    Selector,
    find_selectors,
    format_matchers,
    normalize_query,
    quote_string,
    replace_selectors,
)
from flows.ingest.prometheus.query import Query
from flows.ingest.prometheus.semantics import infer_semantics
from flows.workloads.services.fleet.scale_target import ScaleTarget

RECORDED_COUNTER = "joulery:requests:total"


@dataclass(frozen=True)
class RateQuery:
    """The rate of one service.

    Attributes:
        target: The source of its requests.
        labels: The labels of its series of `RECORDED_COUNTER`.
        scale: The jobs for each request.
        interval_s: The control interval, which is the resolution of subqueries and the assumed scrape interval.
    """

    target: ScaleTarget
    labels: dict[str, str]
    scale: float
    interval_s: float

    @property
    def counter(self) -> str | None:
        """The selector of the request counter, or None if the rate derives from the demand query."""
        query, series = self.target.query, self.target.series
        if self.target.request_counter:
            return self.target.request_counter
        if query and (series is None or not infer_semantics(query, False).is_grouped or _find_group_label(query)):
            return None
        return RECORDED_COUNTER + format_matchers(self.labels)

    @property
    def is_smoothed(self) -> bool:
        """Whether the source is already a rate, whose own window cannot be changed and adds a delay."""
        query = self.target.query
        return bool(query and not self.counter and not _is_counter_based(query))

    def render(self, window_s: float) -> str:
        """Return an expression, with one series and no labels, for the mean jobs per second in the last `window_s`."""
        query, scale = self.target.query, self.scale
        # rate() uses the first and last samples within its range, which are one scrape interval less apart.
        window = f"{window_s + self.interval_s - 1:.0f}s"
        if self.counter or not query:
            rates = f"rate({self.counter}[{window}])"
        else:
            semantics = infer_semantics(query, False)
            scale *= semantics.scale
            rates = replace_selectors(query.query, lambda selector: selector.expression).strip()
            if self.is_smoothed:
                rates = f"avg_over_time(({rates})[{window_s - 1:.0f}s:{self.interval_s:.0f}s])"
            else:
                rates = replace_selectors(rates, lambda selector: _render_rate(selector, window, semantics.window_s))
            if self.target.series is not None and (label := _find_group_label(query)):
                value = quote_string(self.target.series.replace("$", "$$"))  # `$` refers to a group in label_replace
                rates = f'({rates}) and on ({label}) label_replace(vector(1), "{label}", {value}, "", "")'
        return f"sum({rates})" if scale == 1 else f"(sum({rates}) * {scale!r})"


def _is_counter_based(query: Query) -> bool:
    functions = {_get_function(selector) for selector in find_selectors(query.query)}
    return infer_semantics(query, False).is_counter or functions <= {"rate", "irate"} or functions == {"increase"}


def _get_function(selector: Selector) -> str:
    return selector.prefix.partition("(")[0].strip().lower()


def _render_rate(selector: Selector, window: str, original_window_s: float) -> str:
    """The result has the unit of `selector.expression`, or per second for a plain counter."""
    rate = f"rate({selector.text}[{window}]{selector.modifiers})"
    return f"({rate} * {original_window_s:g})" if _get_function(selector) == "increase" else rate


def _find_group_label(query: Query) -> str | None:
    """Return the label by which `query` groups, if there is exactly one. Its values are the names of the series."""
    groupings = set(re.findall(r"\b(by|without)\s*\(\s*([^()]*?)\s*\)", normalize_query(query.query)))
    if len(groupings) != 1:
        return None
    keyword, labels = groupings.pop()
    return labels if keyword == "by" and labels.isidentifier() else None
