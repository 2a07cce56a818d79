"""Joins a column of dates with its column of times of day."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flows.ingest.tables.cells import matches_most_cells, nullify_missing
from flows.ingest.tables.units import separate_words, split_header

_DATE_WORD = re.compile(r"date|datum|fecha|(?<![a-z])day(?![a-z])")
_HOUR_WORD = re.compile(r"time_of_day|timestamp|time|hour(?:_ending)?|uhrzeit|zeit|heure|hora")
_MIDNIGHT = r"[ T]00:00(:00(\.0+)?)?$"
_DATE = r"^(\d{8}|\d+[/.-]\w+[/.-]\d+|\d+ \pL+ \d+|\pL+ \d+,? \d+)$"
TIME_OF_DAY = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d:?\d\d|- \d\d?:\d\d)?$"
_START_WORD = re.compile(r"start|begin|\b(from|von)\b")
_END_WORD = re.compile(r"(\b|interval|period|hour)end(ing|e|time|date)?\b|\b(to|until|bis)\b")
_WHOLE_HOUR = r"^([01]?\d|2[0-4])$"


def is_start_header(header: str) -> bool:
    """Return whether a time column's `header` names the start of an interval."""
    return bool(_START_WORD.search(separate_words(header).lower()))


def is_end_header(header: str) -> bool:
    """Return whether a time column's `header` names the end of an interval, and not its start."""
    return bool(_END_WORD.search(separate_words(header).lower())) and not is_start_header(header)


def find_column_pair(column: str, columns: Sequence[str], get_head: Callable[[str], Any]) -> tuple[str, str] | None:
    """Return the date and time-of-day columns if `column` is one of them, or None.

    Their names differ only in the word for date or time, or a plain "date" has a start time beside it. `get_head`
    returns a column's first cells.
    """
    stem = _extract_stem(column)
    if stem is None and is_start_header(column):
        stem = ""
    candidates = [name for name in columns if _extract_stem(name) == stem] if stem is not None else []
    starts = [name for name in columns if is_start_header(name)] if stem == "" else []
    if len(candidates) + len(starts) < 2:
        return None
    dates = [name for name in candidates if matches_most_cells(_strip_midnight(get_head(name)), _DATE)]
    hours = (
        [name for name in candidates if matches_most_cells(get_head(name), TIME_OF_DAY)]
        or [name for name in candidates if "hour" in name.lower() and matches_most_cells(get_head(name), _WHOLE_HOUR)]
        or [name for name in starts if matches_most_cells(get_head(name), TIME_OF_DAY)]
    )
    return (dates[0], hours[0]) if dates and hours and column in (dates[0], hours[0]) else None


def join_columns(dates: Any, hours: Any, hour_column: str) -> tuple[Any, bool]:
    """Return the joined timestamps as text, and whether hours numbered from 1 were converted to their starts."""
    hours, is_shifted, is_hour_ending = nullify_missing(hours), False, "ending" in hour_column.lower()
    whole_hours = pc.replace_substring_regex(hours, r"^(\d\d?):00$", r"\1") if is_hour_ending else hours
    if pc.all(pc.match_substring_regex(whole_hours, _WHOLE_HOUR)).as_py():
        numbers = pc.cast(whole_hours, pa.int8())
        if is_shifted := pc.min(numbers).as_py() > 0 and (is_hour_ending or pc.max(numbers).as_py() == 24):
            numbers = pc.subtract(numbers, 1)
        hours = pc.binary_join_element_wise(pc.cast(numbers, pa.string()), "00", ":")
    days = pc.replace_substring_regex(_strip_midnight(dates), r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
    return pc.binary_join_element_wise(days, pc.replace_substring_regex(hours, r"^(\d:)", r"0\1"), " "), is_shifted


def _extract_stem(column: str) -> str | None:
    """Return a name like "Start date" or "start_time" without its date or time word, or None if it has none."""
    name = split_header(column).names[-1]
    stem, hour_word_count = _HOUR_WORD.subn("", name)
    stem, date_word_count = _DATE_WORD.subn("", stem)
    return re.sub("utc|gmt|local|_", "", stem) if hour_word_count + date_word_count else None


def _strip_midnight(text: Any) -> Any:
    return pc.replace_substring_regex(nullify_missing(text), _MIDNIGHT, "")
