import subprocess
import sys

import altair as alt
import numpy as np
import pandas as pd
import pytest

from flows.report import charts
from flows.report.chart_encoding import encode_panels
from flows.report.vega_modules import ENTRY_MODULES

RENDER_UNDER_LIMIT = """import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from flows.report import charts, page
chart = page.Chart("", "", charts.build_chart(charts.build_line_layer({"a": ([0, 1], [0, 1])}, "x", "y")))
assert len(page.render_page("", [page.Section("", "", [], [chart])], "")) > 200_000
assert "vl_convert" not in sys.modules
"""


@pytest.mark.parametrize("point_count", [2001, 3997, 525_600])
def test_downsampling_keeps_peaks_ends_and_gaps(point_count):
    values = np.random.default_rng(point_count).random(point_count)
    values[[700, 1300, 1900]] = [9, -9, np.nan]
    x, y = charts.downsample_peaks(np.arange(point_count), values)
    assert len(x) <= charts.MAX_POINTS
    assert {0, 700, 1300, 1900, point_count - 1} <= set(x)
    assert (np.diff(x) > 0).all()
    np.testing.assert_array_equal(y, values[x])


def test_columns_are_rounded_but_times_keep_milliseconds():
    frame = pd.DataFrame({"x": [1_800_000_000.125, 1_800_000_001], "y": [1 / 3, np.inf], "unused": 1})
    layer = charts.build_layer(frame, "line", x=charts.encode_time("x", "UTC"), y=charts.encode_number("y"))
    (panel,) = encode_panels(charts.build_chart(layer))
    assert panel["layers"][0]["columns"] == {"x": [1_800_000_000.125, 1_800_000_001], "y": [0.333333, None]}


def test_specification_matches_schema_of_embedded_vega_lite():
    frame = pd.DataFrame({"x": [0.0, 60], "actual": 2, "p10": 1, "p50": 2, "p90": 3})
    (panel,) = encode_panels(charts.build_fan_chart(frame, "", "kW", charts.encode_time("x", "Europe/Berlin")))
    alt.LayerChart.validate(panel["spec"])
    assert f"vega-lite@{alt.VEGALITE_VERSION}" in ENTRY_MODULES


def test_page_renders_under_address_space_limit():
    subprocess.run([sys.executable, "-c", RENDER_UNDER_LIMIT], check=True)
