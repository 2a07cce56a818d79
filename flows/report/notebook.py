"""Shows a report in a notebook: its charts as self-contained Altair charts, and its answers as HTML."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from html import escape
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from flows.report.charts import HEIGHT, PALETTE, Spec
from flows.report.digest import build_headline_rows, list_overview_details, render_table
from flows.report.page import Chart, Section, Table

if TYPE_CHECKING:
    import altair as alt

_WIDTH = 640  # pixels


def build_altair_charts(sections: Sequence[Section]) -> dict[str, alt.LayerChart | alt.VConcatChart]:
    """Return the charts of `sections` by title. A title that repeats gets its section's title, and then a number."""
    import altair as alt  # slow to import

    blocks = [(section, block) for section in sections for block in section.blocks if isinstance(block, Chart)]
    title_counts = Counter(block.title for _, block in blocks)
    key_counts = Counter[str]()
    charts: dict[str, alt.LayerChart | alt.VConcatChart] = {}
    for section, block in blocks:
        key = block.title if title_counts[block.title] == 1 else f"{section.title}: {block.title}"
        key_counts[key] += 1
        key += f" ({key_counts[key]})" if key_counts[key] > 1 else ""
        options: Spec = {"title": block.title, "config": {"range": {"category": PALETTE}}}
        with alt.utils.schemapi.debug_mode(False):  # Altair validates a chart when it displays it
            panels = [*map(_build_panel, block.spec.get("vconcat", [block.spec]))]
            if "vconcat" in block.spec:
                options["vconcat"] = panels
                charts[key] = alt.VConcatChart(**block.spec | options)
            else:
                charts[key] = panels[0].properties(**options)
    return charts


def render_summary_html(sections: Sequence[Section], details: Sequence[str]) -> str:
    """Render the overview, answers, warnings and headline figures of `sections`, and then `details`, all escaped."""
    parts = []
    for overview in (section.overview for section in sections if section.overview):
        parts.append(f"<p><b>{escape(overview.verdict)}</b></p>")
        parts += [f"<p>{escape(text)}</p>" for text in list_overview_details(overview)]
    for section in sections:
        if section.answer and not (section.overview and section.overview.verdict == section.answer):
            parts.append(f"<p><b>{escape(section.title)}.</b> {escape(section.answer)}</p>")
        parts += [f"<p>Warning: {escape(warning)}</p>" for warning in section.warnings]
    if rows := build_headline_rows(sections):
        parts += render_table(Table("", "", list(rows[0]), [list(row.values()) for row in rows]))
    parts += [f"<p><small>{escape(text)}</small></p>" for text in details]
    return f"<div>{''.join(parts)}</div>"


def _build_panel(panel: Spec) -> alt.LayerChart:
    import altair as alt

    layers = [
        alt.Chart(
            alt.InlineData(values=layer["data"]["values"]),
            mark=layer["mark"],
            encoding=alt.FacetedEncoding(**layer["encoding"]),
        )
        for layer in map(_convert_clock_times, panel.get("layer", [panel]))
    ]
    return alt.LayerChart(layer=layers, width=_WIDTH, height=panel.get("height", HEIGHT))


def _convert_clock_times(layer: Spec) -> Spec:
    """Make each channel of `encode_time` temporal. Its values become local clock times, which a UTC scale shows."""
    zones: dict[str, tzinfo] = {}

    def convert_channel(name: str, channel: Spec) -> Spec:
        if "zone" not in channel:
            return channel
        zone_name, scale = channel["zone"], channel.get("scale", {})
        zones[channel["field"]] = zone = _parse_zone(zone_name)
        if end_field := layer["encoding"].get(f"{name}2", {}).get("field"):
            zones[end_field] = zone
        title = (channel.get("title") or "Time") + (f" ({zone_name})" if zone_name else "")
        converted = {"field": channel["field"], "type": "temporal", "title": title}
        if name == "tooltip":
            return converted | {"timeUnit": "utcyearmonthdatehoursminutesseconds"}
        domain = {"domain": [_format_time(time_s, zone) for time_s in scale["domain"]]} if "domain" in scale else {}
        return converted | {"scale": {"type": "utc"} | domain}

    encoding = {
        name: [convert_channel(name, item) for item in value]
        if isinstance(value, list)
        else convert_channel(name, value)
        for name, value in layer["encoding"].items()
    }
    rows = [
        row | {field: _format_time(row.get(field), zone) for field, zone in zones.items()}
        for row in layer["data"]["values"]
    ]
    mark: Any = {"type": layer["mark"]} if isinstance(layer["mark"], str) else layer["mark"]
    return {"data": {"values": rows}, "mark": mark | {"clip": True}, "encoding": encoding}


def _parse_zone(name: str | None) -> tzinfo:
    if name and name[0] in "+-":
        return datetime.strptime(name, "%z").tzinfo or UTC
    return ZoneInfo(name) if name else UTC


def _format_time(time_s: float | None, zone: tzinfo) -> str | None:
    if time_s is None:
        return None
    return datetime.fromtimestamp(time_s, zone).replace(tzinfo=UTC).isoformat(timespec="milliseconds")
