"""Selectors are located in any expression, and nothing else is taken for one."""

import pytest

from flows.ingest.prometheus.promql import find_selectors, normalize_query, replace_selectors


@pytest.mark.parametrize(
    "template",
    [
        "SUM BY (app) (<a>) OR vector(0)",
        'sum(<rate(a{path="/x,y)[1m]}"}[5m] offset 1h)>) without (pod) * 1e3',
        "<a offset 5m> * on (node) group_left (rack) <job:b:rate1m> > bool 0.5",
        'label_replace(<{__name__=~"a|b"}>, "c", "d{e}", "f", "(.*)")',
        "<quantile_over_time(0.5, a[1h])> + <predict_linear(b[1h], 60)>",
        "max_over_time(<rate(a[1m])>[1h:1m]) + avg_over_time(<b>[1h:])",
        "<order_total> unless <info @ 100>",
    ],
)
def test_only_selectors_are_replaced(template):
    query = template.replace("<", "").replace(" > ", " GREATER ").replace(">", "").replace("GREATER", ">")
    assert replace_selectors(query, lambda selector: f"<{selector.expression}>") == template


@pytest.mark.parametrize(
    ("query", "expected"), [("a", 'a{le="1"}'), ("a{ }", 'a{le="1"}'), ('a{b="c", } # d', 'a{b="c",le="1"}')]
)
def test_matcher_is_appended(query, expected):
    assert [selector.add_matcher('le="1"').text for selector in find_selectors(query)] == [expected]


def test_normalization_keeps_case_of_metric_names():
    assert normalize_query('SUM BY (a) (Rate({__name__="GPU_W", b="c"}[1m]))') == "sum by (a) (rate(GPU_W[1m]))"
