"""The result of an inspection, and its text. The field names are the keys of `joulery inspect --json`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any, Self

from flows.errors import format_option
from flows.formatting import format_duration, format_energy, format_number, format_power
from flows.ingest.tables.times import TimeBase
from simcore.arrays import Floats

_MAX_LISTED_NAMES = 12
_FORMATTERS_BY_SUFFIX: dict[str, Callable[[float], str]] = {
    "_g_per_kwh": lambda value: f"{format_number(value)} g/kWh",
    "_per_kwh": lambda value: f"{format_number(value)} per kWh",
    "_w": format_power,
    "_j": format_energy,
    "_s": lambda value: format_duration(value) if value else "0 s",
}


@dataclass(frozen=True)
class Column:
    """A column of the file.

    Attributes:
        name: Its header.
        role: What the reader uses it for. None if it is unused.
        read_as: The type and unit that it was parsed as. None if it is unused.
    """

    name: str
    role: str | None = None
    read_as: str | None = None


@dataclass(frozen=True)
class TimeRange:
    """An interval of time.

    Attributes:
        start: An ISO date, or elapsed seconds.
        end: In the same form as `start`.
        length_s: The duration in seconds.
        zoned: Whether the dates have a time zone.
    """

    start: str | float
    end: str | float
    length_s: float
    zoned: bool = False

    @classmethod
    def from_seconds(cls, clock: TimeBase, start_s: float, end_s: float) -> Self:
        """Build the range between two times on `clock`."""
        start, end = clock.format_times([start_s, end_s]).tolist()
        return cls(start, end, float(end_s - start_s), clock.offset_s is not None)


@dataclass(frozen=True)
class Gaps:
    """The intervals in which the value is unknown: their number, their total seconds and the longest of them."""

    count: int = 0
    total_s: float = 0.0
    longest: TimeRange | None = None

    @classmethod
    def from_intervals(cls, clock: TimeBase, starts_s: Floats, ends_s: Floats) -> Self:
        """Summarize the intervals from `starts_s` to `ends_s` on `clock`."""
        if not len(starts_s):
            return cls()
        index = int((ends_s - starts_s).argmax())
        longest = TimeRange.from_seconds(clock, starts_s[index], ends_s[index])
        return cls(len(starts_s), float((ends_s - starts_s).sum()), longest)


@dataclass(frozen=True)
class Inspection:
    """How a file was parsed. A field that does not apply to its format, such as a sweep's `span`, is None.

    Attributes:
        path: The file.
        format: The name of its format.
        guessed: Whether the format was detected rather than specified.
        layout: The container, such as CSV with its delimiter.
        rows: The number of data rows.
        columns: Every column, including the unused ones.
        span: The time range of the data.
        step_s: The sampling interval in seconds.
        gaps: The intervals without data.
        left_out: The number of dropped rows, by reason.
        figures: Statistics of the parsed data. A name ends with its unit.
        notes: What the reader assumed, repaired or dropped.
        warnings: What the reader found suspect.
    """

    path: str = ""
    format: str = ""
    guessed: bool = False
    layout: str = ""
    rows: int | None = None
    columns: list[Column] = field(default_factory=list)
    span: TimeRange | None = None
    step_s: float | None = None
    gaps: Gaps | None = None
    left_out: dict[str, int] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = f"{len(self.notes)} notes, {len(self.warnings)} warnings"
        return f"Inspection(path={self.path!r}, format={self.format!r}, rows={self.rows}, {counts})"

    def _repr_html_(self) -> str:
        return f"<pre>{escape(format_inspection(self))}</pre>"


def format_inspection(inspection: Inspection) -> str:
    """Format the fields, the columns and the messages of `inspection` as three blocks of text."""
    fields = list(_iter_fields(inspection))
    width = max(len(label) for label, _ in fields)
    blocks = (
        [f"{label:<{width}}  {text}" for label, text in fields],
        _format_columns(inspection.columns),
        [*(f"Note: {note}" for note in inspection.notes), *(f"Warning: {text}" for text in inspection.warnings)],
    )
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _iter_fields(inspection: Inspection) -> Iterator[tuple[str, str]]:
    yield "File", inspection.path
    remark = f" (guessed; {format_option('format')} changes it)" if inspection.guessed else ""
    yield "Format", inspection.format + remark
    yield "Layout", inspection.layout
    if inspection.rows is not None:
        yield "Rows", f"{inspection.rows:,}"
        yield "Left out", ", ".join(f"{count:,} ({reason})" for reason, count in inspection.left_out.items()) or "none"
    if span := inspection.span:
        is_naive = isinstance(span.start, str) and not span.zoned
        yield "Span", _format_time_range(span) + (", with no time zone" if is_naive else "")
    if inspection.step_s:
        yield "Step", format_duration(inspection.step_s)
    if inspection.gaps:
        yield "Gaps", _format_gaps(inspection.gaps)
    yield from (_format_statistic(name, value) for name, value in inspection.figures.items())


def _format_time(time: str | float) -> str:
    return time.replace("T", " ") if isinstance(time, str) else f"{time:,} s"


def _format_time_range(span: TimeRange) -> str:
    start, end = map(_format_time, (span.start, span.end))
    return f"{start} to {end} ({_FORMATTERS_BY_SUFFIX['_s'](span.length_s)})"


def _format_gaps(gaps: Gaps) -> str:
    if gaps.longest is None:
        return "none"
    return f"{gaps.count:,}, {format_duration(gaps.total_s)} in all; the longest is {_format_time_range(gaps.longest)}"


def _format_statistic(name: str, value: Any) -> tuple[str, str]:
    if name == "now":
        return "Now", _format_time(value)
    suffix = next(filter(name.endswith, _FORMATTERS_BY_SUFFIX), "")
    default_formatter = "{:,}".format if isinstance(value, int) else format_number
    formatter = _format_names if isinstance(value, list) else _FORMATTERS_BY_SUFFIX.get(suffix, default_formatter)
    return name.removesuffix(suffix).replace("_", " ").capitalize(), formatter(value)


def _format_columns(columns: list[Column]) -> list[str]:
    used = [(column.name, str(column.role), column.read_as) for column in columns if column.read_as]
    if not used:
        return []
    rows = [("Column", "Taken for", "Read as"), *used]
    name_width, role_width = (max(len(row[index]) for row in rows) for index in (0, 1))
    unused = [column.name for column in columns if not column.read_as]
    lines = [f"{name:<{name_width}}  {role:<{role_width}}  {read_as}" for name, role, read_as in rows]
    return [*lines, f"Not used: {_format_names(unused)}"] if unused else lines


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f", and {omitted_count:,} more" if omitted_count > 0 else "")
