"""Finds the time zone that a header or a cell states."""

import re
import zoneinfo
from datetime import datetime
from typing import Any

import pyarrow.compute as pc

from flows.ingest.tables.units import separate_words
from flows.input_file import list_time_zones

# In a header, these abbreviations name a region's local time, including DST.
_REGIONS = {
    "Europe/Brussels": r"ces?t|mes?z",
    "Europe/Athens": r"ees?t",
    "Europe/Lisbon": r"wet ?/ ?west|(?<=[(\[])wet",
    "Europe/London": r"gmt ?/ ?bst",
    "America/New_York": r"ept|est ?/ ?edt|(?<=[(\[])et",
    "America/Chicago": r"cpt|cst ?/ ?cdt|(?<=[(\[])ct",
    "America/Denver": r"mpt|mst ?/ ?mdt",
    "America/Los_Angeles": r"ppt|pst ?/ ?pdt|(?<=[(\[])pt",
    "Asia/Tokyo": r"jst",
}
# In a header, these may or may not include DST, or name several zones. The value is the most common meaning.
_AMBIGUOUS_ZONES = {
    **dict.fromkeys(("EST", "EDT"), "America/New_York"),
    **dict.fromkeys(("CST", "CDT"), "America/Chicago"),
    **dict.fromkeys(("MST", "MDT"), "America/Denver"),
    **dict.fromkeys(("PST", "PDT"), "America/Los_Angeles"),
    **dict.fromkeys(("AEST", "AEDT"), "Australia/Sydney"),
    "BST": "Europe/London",
    "IST": "Asia/Kolkata",
}
_CELL_OFFSETS_H = {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}


def find_header_zone(header: str) -> str | None:
    """Return the zone that `header` states, as an IANA name, "UTC" or an offset like "UTC+01:00"; or None."""
    for name in re.findall(r"[A-Z][a-z]+(?:/[A-Z][\w+-]+)+", header):
        if name in list_time_zones():
            return str(name)
    words = separate_words(header).lower()
    if offset := re.search(r"\b(?:utc|gmt) ?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?\b", words):
        return f"UTC{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}"
    zone = next((name for name, pattern in _REGIONS.items() if re.search(rf"\b({pattern})\b", words)), None)
    return zone or ("UTC" if re.search(r"\b(utc|gmt)\b(?! ?[+-])", words) else None)


def find_conflicting_zone(header: str, zone: str) -> str | None:
    """Return the usual zone of an ambiguous abbreviation in `header`, if `zone` does not use that abbreviation."""
    abbreviations = [word for word in re.findall(r"\w+", separate_words(header)) if word in _AMBIGUOUS_ZONES]
    if not abbreviations or zone not in list_time_zones():
        return None
    used = {datetime(2024, month, 1, tzinfo=zoneinfo.ZoneInfo(zone)).tzname() for month in (1, 7)}
    return _AMBIGUOUS_ZONES[abbreviations[0]] if used.isdisjoint(abbreviations) else None


def replace_abbreviations(text: Any) -> Any:
    """Replace an unambiguous zone abbreviation after a time, as in "02:00 (CEST)", with its UTC offset."""
    if pc.any(pc.or_(pc.ends_with(text, "T"), pc.ends_with(text, "T)"))).as_py():
        for name, hours in _CELL_OFFSETS_H.items():
            text = pc.replace_substring_regex(text, rf"(:\d\d(?:\.\d+)?) ?\(?{name}\)?$", rf"\1 +{hours:02}:00")
    return text
