"""Summarizes report sections for Prefect's UI.

The Markdown consists of HTML blocks, inside which user-supplied names cannot become emphasis, images or links.
"""

import re
from collections.abc import Iterable, Sequence

from flows.report.page import Overview, Section, Table

_MAX_ITEMS = 20
_MARKUP = re.compile(r"[&<>\"\\`*_\[\]|\x00-\x1f\x85\u2028\u2029]")  # an empty line would end an HTML block


def build_headline_rows(sections: Sequence[Section]) -> list[dict[str, str]]:
    """Return the failures and metrics of all `sections` as rows of plain text."""
    return [
        {"Section": section.title, "Figure": label, "Value": value, "Detail": detail}
        for section in sections
        for label, value, detail in [
            *(("Validation", "failed", cause) for cause in section.failures),
            *(section.overview.metrics if section.overview else ()),
            *section.metrics,
        ]
    ]


def list_overview_details(overview: Overview) -> list[str]:
    """Return the sentences that follow the verdict: the next action, the validity and the uncertainty."""
    next_action = overview.next_action and f"Next action: {overview.next_action}"
    return [text for text in (next_action, overview.validity, overview.uncertainty) if text]


def render_markdown(section: Section) -> str:
    """Render the overview, answer, lists and first table of `section`."""
    blocks = [_render_tag("h2", section.title)]
    if overview := section.overview:
        texts = (overview.verdict, *list_overview_details(overview))
        blocks += [_render_tag("p", text) for text in texts if text and text != section.answer]
    blocks.append(_render_tag("p", section.answer))
    for title, items in [
        ("Why it failed", section.failures),
        ("What to do", section.actions),
        ("What it risks", section.risks),
        ("Warnings", section.warnings),
    ]:
        if items:
            blocks += [_render_tag("h3", title), f"<ul>{_render_tags('li', items[:_MAX_ITEMS])}</ul>"]
            blocks += _render_omitted_count(items)
    if table := next((block for block in section.blocks if isinstance(block, Table)), None):
        blocks += [_render_tag("h3", table.title), _render_tag("p", table.caption), *render_table(table)]
    return "\n\n".join(blocks)


def render_table(table: Table) -> list[str]:
    """Render the first rows of `table` as HTML blocks."""
    rows = "".join(f"<tr>{_render_tags('td', row)}</tr>" for row in table.rows[:_MAX_ITEMS])
    header = f"<thead><tr>{_render_tags('th', table.header)}</tr></thead>"
    return [f"<table>{header}<tbody>{rows}</tbody></table>", *_render_omitted_count(table.rows)]


def _render_omitted_count(items: Sequence[object]) -> list[str]:
    return [_render_tag("p", f"The report has {len(items) - _MAX_ITEMS:,} more.")] if len(items) > _MAX_ITEMS else []


def _render_tags(name: str, texts: Iterable[str]) -> str:
    return "".join(_render_tag(name, text) for text in texts)


def _render_tag(name: str, text: str) -> str:
    return f"<{name}>{_escape_text(text)}</{name}>"


def _escape_text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)
