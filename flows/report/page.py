"""The elements of a report, and the offline page that shows them. All text in them is escaped."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple, Self
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from flows.report import charts
from flows.report.chart_encoding import encode_panels
from flows.report.vega_modules import read_vega_modules

_SCRIPT_FILES = ("formatting.js", "tables.js", "tooltips.js", "panel.js", "figure.js", "report.js")
_NUMERIC_CELL = re.compile(r"[-+\u2212]?\d[\d,.]*+(?![A-Za-z])|n/a$|$")


class Metric(NamedTuple):
    """A formatted headline number."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Chart:
    """A titled specification from `flows.report.charts`. `csv_path` is its data's file, relative to the page."""

    title: str
    caption: str
    spec: charts.Spec
    csv_path: str = ""


class Link(str):
    """A table cell that links to `url`, which is relative to the page and already percent-encoded."""

    url: str

    def __new__(cls, text: str, url: str = "") -> Self:
        link = super().__new__(cls, text)
        link.url = url
        return link


class Table(NamedTuple):
    """A table of formatted cells.

    Attributes:
        title: The heading.
        caption: The text below the heading.
        header: The column names.
        rows: The cells of each row, of which any may be a `Link`.
        csv_path: The file with its data, relative to the page.
    """

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    csv_path: str = ""


@dataclass(frozen=True)
class Overview:
    """The first screen of a report.

    Attributes:
        verdict: Whether the plan can be acted on, in a sentence.
        passed: Whether the plan passed its validation.
        next_action: The next action, with its time.
        metrics: The saving and its cost.
        valid_until_s: The time, in seconds since 1970, after which the page shows that the plan has expired.
        validity: The plan's period of validity, in a sentence.
        uncertainty: The uncertainty of the metrics, in a sentence.
    """

    verdict: str
    passed: bool = True
    next_action: str = ""
    metrics: Sequence[Metric] = ()
    valid_until_s: float | None = None
    validity: str = ""
    uncertainty: str = ""


@dataclass(frozen=True)
class Section:
    """One section of the report. The terminal shows all but the charts, the later tables and the notes.

    Attributes:
        title: The heading.
        answer: The result in one or two sentences.
        metrics: The headline numbers.
        blocks: The evidence.
        warnings: What the reader must know before acting, such as a fallback.
        notes: What was assumed, repaired or dropped.
        actions: What to do.
        risks: What acting on the plan risks.
        failures: Why the plan must not be acted on.
        overview: The first screen of the page, which shows the first one that a section has.
    """

    title: str
    answer: str
    metrics: Sequence[Metric]
    blocks: Sequence[Chart | Table]
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    actions: Sequence[str] = ()
    risks: Sequence[str] = ()
    failures: Sequence[str] = ()
    overview: Overview | None = None


def render_page(title: str, sections: Sequence[Section], footer: str) -> str:
    """Render `sections` as one HTML page that needs no network. Only its charts and sorting need JavaScript."""
    figures = [
        {"section": index, "panels": encode_panels(block.spec)}
        for index, section in enumerate(sections)
        for block in section.blocks
        if isinstance(block, Chart)
    ]
    return _load_template().render(
        title=title,
        sections=sections,
        footer=footer,
        overview=next((section.overview for section in sections if section.overview), None),
        figure_data=_compress_json(figures),
        vega_modules=_compress_vega_modules() if figures else "",
    )


@cache
def _load_template() -> Template:
    directory = files("flows.report") / "templates"
    environment = Environment(
        loader=PackageLoader("flows.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"csp_hash": _hash_source, "relative_url": _quote_path, "alignments": _list_alignments}
    assets = {
        "script": "\n".join((directory / name).read_text("utf-8") for name in _SCRIPT_FILES),
        "style": (directory / "report.css").read_text("utf-8"),
    }
    return environment.get_template("report.html", globals=assets)


@cache
def _compress_vega_modules() -> str:
    return _compress_json(read_vega_modules())


def _compress_json(value: object) -> str:
    """Return `value` as JSON in gzip and Base64, in which no text can end a script element."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def _hash_source(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _quote_path(path: str) -> str:
    """Return `path` as a URL without a scheme or a host."""
    return quote(path.lstrip("/"), errors="replace")


def _list_alignments(table: Table) -> list[str]:
    """Return each column's CSS class: "number" if it is not the first and most of its cells are numbers."""
    counts = [
        sum(bool(_NUMERIC_CELL.match(str(row[index]))) for row in table.rows if index < len(row))
        for index in range(len(table.header))
    ]
    return ["number" if index and 2 * count >= len(table.rows) else "text" for index, count in enumerate(counts)]
