"""What a command prints: progress while it works, then the overview, and each section's answer and first table."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable
from rich.text import Text

from flows import progress
from flows.formatting import escape_control_characters

if TYPE_CHECKING:
    from flows.outputs.run import Run

STARTING_PREFECT = "Starting Prefect"
_MAX_ROWS = 12


class _ProgressBarHandler(logging.Handler):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self._bars = bars
        self._task_ids: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        step = escape_control_characters(getattr(record, "step", record.getMessage()))
        if step not in self._task_ids:
            self._task_ids[step] = self._bars.add_task(step, total=1)
        self._bars.update(self._task_ids[step], completed=getattr(record, "fraction", 1.0))


@contextmanager
def display_progress() -> Iterator[None]:
    """Show progress on stderr: as bars on a terminal, and as a few lines otherwise."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        handler = _ProgressBarHandler(bars) if console.is_terminal else logging.StreamHandler()
        if not console.is_terminal:
            handler.addFilter(progress.RateLimitFilter())
            # The log of a run with invalid input is then its one error message.
            handler.addFilter(lambda record: getattr(record, "step", None) != STARTING_PREFECT)
        with progress.attach_handler(progress.logger, handler):
            yield


def print_run(run: Run, max_rows: int | None = _MAX_ROWS) -> None:
    """Print the result of `run`, with at most `max_rows` rows of each table, and the path of its report."""
    from flows.report.page import Table  # imports pandas, which --help does without

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 120

    def print_text(text: str, style: str | None = None) -> None:
        console.print(escape_control_characters(text), style=style)

    for overview in filter(None, (section.overview for section in run.sections)):
        print_text(f"\n{overview.verdict}", "bold" if overview.passed else "bold red")
        if overview.passed and overview.next_action:
            print_text(f"Next action: {overview.next_action}")
        for metric in overview.metrics:
            print_text(f"{metric.label}: {metric.value} ({metric.detail})")
        for text in filter(None, [overview.uncertainty, overview.validity]):
            print_text(text)
    for section in run.sections:
        print_text(f"\n{section.title}", "bold")
        print_text(section.answer, "bold red" if section.failures else None)
        for failure in section.failures:
            print_text(failure, "red")
        for number, action in enumerate(section.actions, 1):
            print_text(f"{number}. {action}")
        if table := next((block for block in section.blocks if isinstance(block, Table)), None):
            rich_table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
            for index, name in enumerate(table.header):
                title = Text(escape_control_characters(name))
                rich_table.add_column(title, justify="right" if index else "left", overflow="fold")
            for row in table.rows[:max_rows]:
                rich_table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
            console.print(rich_table)
        for warning in section.warnings:
            print_text(f"Warning: {warning}", "yellow")
    console.print(f"Report: {run.folder / 'report.html'}", soft_wrap=True)
