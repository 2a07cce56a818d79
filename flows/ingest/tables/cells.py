"""Parses a column of text as numbers, with any decimal mark, thousands separator and unit."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from simcore.frozen import Frozen

MISSING = [
    *("", "nan", "n/a", "[n/a]", "na", "#n/a", "null", "none", "unknown", "undefined", "-", "[not supported]"),
    *("unavailable", "not available", "no data", "missing", "n/e", "n.a.", "<na>", "<nil>", "\\n", "--", "\u2013"),
    *("\u2014", "[unknown error]", "[insufficient permissions]", "[gpu is lost]"),
]

_EXPONENT = r"([eE][+-]?\d+)?$"
_POINT = r"^[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)" + _EXPONENT
_COMMA = r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)" + _EXPONENT
_WITH_UNIT = r"^(?P<number>.*?[\d.,]) ?(?P<unit>(?:[kKM] )?(?:[\pL%\p{Sc}/]|[oO]2| ?/ ?)*)$"
_UNAMBIGUOUS_DECIMALS = {  # numbers in which the mark cannot be a thousands separator
    "point": r"^\s*-?(0\.\d+|\d{4,}\.\d+|[\d,]+\.(\d\d?|\d{4,}))\s*$",
    "comma": r"^\s*-?(0,\d+|\d{4,},\d+|[\d.]+,(\d\d?|\d{4,}))\s*$",
}
NUMBER_LIKE = r"^[+-]?\p{Sc}?[\pN.,][\pN,'\pZ]*\.?[\pN,]*([eE][+-]?\d+)? ?([kKM] )?[\pL%\p{Sc}]{0,4}(/\pL{1,4})?$"
_DURATION = r"^(?:(?P<days>\d{1,9})(?:-| days?,? ))?(?P<h>\d{1,9}):(?P<min>[0-5]\d):(?P<s>[0-5]\d(?:\.\d+)?)$"
_ASCII_RANGES = {r"\pL": "A-Za-z", r"\pN": "0-9", r"\pZ": " ", r"\p{Sc}": "$"}  # of each Unicode class
_UNICODE_CLASS = re.compile("|".join(map(re.escape, _ASCII_RANGES)))
_CHARACTER_CLASS = re.compile(rf"\[([^\]]+)\]|{_UNICODE_CLASS.pattern}")

DecimalMark = Literal["point", "comma"]


class NumberFormat(Frozen):
    """The option that resolves ambiguous numbers in a file."""

    decimal_mark: DecimalMark | None = None


class CellError(ValueError):
    """A cell cannot be parsed. `Table` converts this to an `InputError` with the cell's location.

    Attributes:
        row: The index of the data row.
        problem: The text that follows the cell's value in the message, without a final period.
        setting: The key that resolves the problem, if any.
    """

    def __init__(self, row: int, problem: str, setting: str | None = None) -> None:
        super().__init__(problem)
        self.row, self.problem, self.setting = int(row), problem, setting


class AmbiguousDecimalError(CellError):
    """A number like 1,234 is in a column whose decimal mark cannot be inferred."""


def nullify_missing(text: Any) -> Any:
    """Trim the cells, and replace missing-value markers with null."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)), None, text)


def narrow_pattern(text: Any, pattern: str) -> str:
    """Return `pattern`, with its Unicode classes restricted to ASCII if `text` is ASCII. It matches the same cells.

    Arrow compiles a pattern at every call, which takes milliseconds for a Unicode class.
    """
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return pattern
    bracketed = _CHARACTER_CLASS.sub(lambda match: f"[{match[1] or match[0]}]", pattern)
    return _UNICODE_CLASS.sub(lambda match: _ASCII_RANGES[match[0]], bracketed)


def matches_most_cells(text: Any, pattern: str) -> bool:
    """Return whether over 90% of the non-missing cells match `pattern`."""
    return (pc.mean(pc.match_substring_regex(nullify_missing(text), narrow_pattern(text, pattern))).as_py() or 0) > 0.9


def find_first_true(mask: Any) -> int | None:
    """Return the index of the first true value in an Arrow mask, or None."""
    index = pc.index(mask, True).as_py()
    return index if index >= 0 else None


def parse_numbers(
    text: Any, separator: str, decimal_mark: DecimalMark | None = None
) -> tuple[NDArray[np.float64], Any]:
    """Return the values, with NaN where missing, and each cell's unit (None if all cells are plain numbers).

    `separator` is the file's column separator, which determines whether a point or a comma is ambiguous.
    """
    if separator == ";" and not decimal_mark:
        _reject_ambiguous_points(text)
    if decimal_mark != "comma":
        with suppress(pa.ArrowInvalid):
            return _cast_to_float(text), None
    text = nullify_missing(pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-"))
    text = pc.replace_substring_regex(text, r"^(?:\((.*\d.*)\)|(.*\d)-)$", r"-\1\2")  # accounting-style negatives
    parts = _split_unit(pc.replace_substring_regex(text, r"^(-?)(\p{Sc}) ?(.*)$", r"\1\3\2"))
    number = pc.coalesce(pc.struct_field(parts, "number"), text)
    number = pc.replace_substring_regex(number, r"(\d)[ '\x{2019}](\d{3})", r"\1\2")
    number = pc.replace_substring_regex(number, r"(\d{4})[ '\x{2019}](\d{3})", r"\1\2")
    if _has_decimal_comma(number, separator, decimal_mark):
        number = pc.replace_substring(pc.replace_substring(number, ".", ""), ",", ".")
    return _cast_to_float(pc.replace_substring(number, ",", "")), pc.struct_field(parts, "unit")


def infer_decimal_separator(columns: Iterable[Any]) -> DecimalMark | None:
    """Return the decimal mark that the text columns use unambiguously, or None if they use both or neither."""
    texts = [column for column in columns if pa.types.is_string(column.type)]
    point, comma = (
        any(pc.any(pc.match_substring_regex(text, pattern)).as_py() for text in texts)
        for pattern in _UNAMBIGUOUS_DECIMALS.values()
    )
    return None if point == comma else "point" if point else "comma"


def extract_first_unit(text: Any) -> str:
    """Return the unit of the first numeric cell, or an empty string."""
    cell_units = pc.struct_field(_split_unit(nullify_missing(text)), "unit").drop_null()
    return cell_units[0].as_py() if len(cell_units) else ""


def _split_unit(text: Any) -> Any:
    return pc.extract_regex(text, narrow_pattern(text, _WITH_UNIT))


def is_duration(text: Any) -> bool:
    """Return whether all cells are durations like 1:05:00, with optional days in Slurm or pandas format."""
    return bool(pc.all(pc.match_substring_regex(nullify_missing(text), _DURATION)).as_py())


def parse_durations_s(text: Any) -> NDArray[np.float64]:
    """Parse durations like 1:05:00 to seconds, with NaN where missing."""
    text = nullify_missing(text)
    parts = pc.extract_regex(text, _DURATION)
    if (row := find_first_true(pc.and_(pc.is_valid(text), pc.is_null(parts)))) is not None:
        raise CellError(row, "is not a duration like 1:05:00, unlike the preceding rows. Correct it")
    days, hours, minutes, seconds = parse_numeric_groups(parts)
    return 86400 * np.nan_to_num(days) + 3600 * hours + 60 * minutes + seconds


def format_durations(durations: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format Arrow durations like "1 days 01:05:00.000000", which `parse_durations_s` reads unless negative."""
    microseconds = durations.cast(pa.duration("us"), safe=False).cast(pa.int64()).fill_null(0).to_numpy()
    days, remainders_us = np.divmod(microseconds, 86_400_000_000)
    parts = pa.array(days).cast(pa.string()), pa.array(remainders_us, pa.time64("us")).cast(pa.string())
    return pc.if_else(durations.is_valid(), pc.binary_join_element_wise(*parts, " days "), None)


def parse_numeric_groups(matches: Any) -> list[NDArray[np.float64]]:
    """Return each capture group of an `extract_regex` result as numbers, with NaN where it did not match."""
    return [_cast_to_float(nullify_missing(group)) for group in matches.flatten()]


def _cast_to_float(text: Any) -> NDArray[np.float64]:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def _has_decimal_comma(number: Any, separator: str, decimal_mark: DecimalMark | None) -> bool:
    fits_point, fits_comma = (pc.match_substring_regex(number, pattern) for pattern in (_POINT, _COMMA))
    if (row := find_first_true(pc.invert(pc.or_(fits_point, fits_comma)))) is not None:
        raise CellError(row, "is not a number. Correct it, or remove the row")
    non_point_row, non_comma_row = find_first_true(pc.invert(fits_point)), find_first_true(pc.invert(fits_comma))
    if decimal_mark:
        if (row := non_comma_row if decimal_mark == "comma" else non_point_row) is not None:
            raise CellError(row, f"is not a number with a decimal {decimal_mark}. Correct it, or check decimal_mark")
        return decimal_mark == "comma"
    if non_point_row is not None and non_comma_row is not None:
        raise CellError(
            max(non_point_row, non_comma_row),
            "has a different decimal mark from the preceding rows. Use one throughout",
        )
    row = find_first_true(pc.match_substring(number, ","))
    if non_point_row is None and non_comma_row is None and row is not None and separator != ",":
        raise AmbiguousDecimalError(row, "could contain a decimal comma or thousands separator")
    return non_point_row is not None


def _reject_ambiguous_points(text: Any) -> None:
    """Reject numbers like 1.234 in semicolon-separated files, where the point may be a thousands separator."""
    pattern = r"^\s*-?(\d{0,3}|[1-9]\d{0,2}\.\d{3})\s*[\pL%/]*\s*$"
    is_ambiguous = all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (text[:100], text))
    if is_ambiguous and (row := find_first_true(pc.match_substring(text, "."))) is not None:
        raise AmbiguousDecimalError(row, "could contain a decimal point or thousands separator")
