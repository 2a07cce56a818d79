"""Parses units in headers and cells."""

import re
from typing import NamedTuple

# unit -> (SI unit, conversion factor)
_UNITS = {
    **{name: ("W", size) for name, size in [("uw", 1e-6), ("mW", 1e-3), ("w", 1), ("kw", 1e3), ("MW", 1e6)]},
    **{name: ("W", size) for name, size in [("watt", 1), ("watts", 1), ("milliwatts", 1e-3), ("kilowatts", 1e3)]},
    **{name: ("J", size) for name, size in [("uj", 1e-6), ("mJ", 1e-3), ("j", 1), ("kj", 1e3), ("MJ", 1e6)]},
    **{name: ("J", size) for name, size in [("joules", 1), ("wh", 3600), ("kwh", 3.6e6), ("MWh", 3.6e9)]},
    **{name: ("s", size) for name, size in [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1), ("sec", 1)]},
    **{name: ("s", size) for name, size in [("seconds", 1), ("minutes", 60), ("h", 3600), ("hours", 3600)]},
    **{name: ("s", size) for name, size in [("second", 1), ("minute", 60), ("hour", 3600), ("secs", 1)]},
    **{name: ("s", size) for name, size in [("milliseconds", 1e-3), ("msec", 1e-3), ("microseconds", 1e-6)]},
    **{name: ("s", size) for name, size in [("nanoseconds", 1e-9), ("hrs", 3600), ("days", 86400)]},
    **{name: ("W", size) for name, size in [("kilowatt", 1e3), ("megawatt", 1e6), ("megawatts", 1e6)]},
}
_BRACKETED = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]\s*$")
# A dash means dimensionless.
_OTHER_UNIT = re.compile(r"[-%$£€¥]|EUR|USD|GBP|CHF|min|rps|Gbps|thousands|[^\d/][^/]{0,9}/([kMG]?Wh|s|sec|min|h)")
_AMBIGUOUS_UNITS = {"mw": "MW", "mj": "MJ", "mwh": "MWh"}  # milli or mega
_JOINED = re.compile(r"(?i:(?:power|energy|cap|limit)(?=kw))|[a-z]{2}(?=[A-Z])")
_WORD = re.compile(r"(?<!\d )(?<!per )\b[^\W\d]{2,}\b")  # excludes the rating in "5 kW rack"
# "Thousand Oaks" is a name, not a multiplier.
_NOT_PROPER_NOUN = r"(?! (?!of|per|req|hit|quer|call|view|visit|user|job|[rq]ps|w\b|watt|sec|joule)\w)"
_MULTIPLIERS = {
    1e3: rf"thousand(?:s\b|\b{_NOT_PROPER_NOUN})|(?<=[(\[])1,?000(?=[)\]])|(?:[x\u00d7*] ?)1[, ]?000"
    r"|(?:1,?|['\u2019])?000'?s|['\u2019]000|10\^3|k(?=$|[)\]]| ?req|[rq]ps| ?/)",
    1e6: r"millions?\b|(?:[x\u00d7*] ?)1[, ]?000[, ]?000|10\^6|mio\b|(?-i:M)(?=$|[)\]])",
    1e9: r"billions?\b|10\^9",
}


class Header(NamedTuple):
    """A parsed column header."""

    names: tuple[str, ...]  # normalized: the full name, then the name without its unit
    unit: str


def normalize_name(text: str) -> str:
    """Normalize `text` to lowercase words joined by underscores."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def split_header(text: str) -> Header:
    """Split a header like "power.draw [W]", "Runtime (s)" or "energy_kwh" into its names and its unit."""
    if match := _BRACKETED.search(text):
        return Header((normalize_name(text), normalize_name(text[: match.start()])), match[1].strip())
    stem, _, suffix = re.sub(r"[\W_]+", " ", text).strip().rpartition(" ")
    is_minutes = suffix.lower() in ("min", "mins") and re.search(
        "time|duration|elapsed", stem.lower()
    )  # otherwise "min" means minimum
    if (
        stem
        and not stem.lower().endswith(" per")
        and (_lookup_unit(suffix) or suffix.lower() in _AMBIGUOUS_UNITS or is_minutes)
    ):
        return Header((normalize_name(text), normalize_name(stem)), suffix)
    return Header((normalize_name(text),), suffix if _lookup_unit(suffix) and len(suffix) > 1 else "")


def separate_words(text: str) -> str:
    """Insert spaces between the words of a name like "PowerKW" or "power_kw"."""
    return _JOINED.sub(r"\g<0> ", text).replace("_", " ")


def find_units(text: str, si_unit: str) -> list[str]:
    """Return the words of `text` that are units convertible to `si_unit`, such as "kwh" in "energy_kwh_total"."""
    words = dict.fromkeys(_WORD.findall(separate_words(text)))
    return [word for word in words if get_si_unit(word) == si_unit]


def split_multiplier(text: str) -> tuple[float, str]:
    """Return the multiplier in `text`, such as 1,000 for "Requests (thousands)", and the remaining text."""
    for multiplier, words in _MULTIPLIERS.items():
        pattern = rf"(?i)(?<![^\s(\[,])(?<!per )(?:in |[x\u00d7] ?)?(?:{words})(?![\d,]\d|\d)(?: of)?"
        remainder, match_count = re.subn(pattern, "", text.replace("_", " "))
        if match_count:
            return multiplier, remainder.strip()
    return 1.0, text


def is_unit(text: str) -> bool:
    """Return whether `text` consists only of a unit."""
    text = text.strip()
    return (
        bool(_BRACKETED.fullmatch(text) or _lookup_unit(text) or _OTHER_UNIT.fullmatch(text))
        and "n/a" not in text.lower()
    )


def get_si_unit(unit: str) -> str | None:
    """Return "W", "J" or "s" for a unit of power, energy or time, and otherwise None."""
    return (_lookup_unit(unit) or _lookup_unit(_AMBIGUOUS_UNITS.get(unit.lower(), "")) or (None,))[0]


def get_si_factor(unit: str, si_unit: str) -> float:
    """Return the factor that converts `unit` to `si_unit`, or 1 if `unit` is empty.

    Raises:
        ValueError: `unit` is ambiguous, unknown, or a unit of another quantity.
    """
    if not unit:
        return 1.0
    if unit.lower() in _AMBIGUOUS_UNITS and not _lookup_unit(unit):
        raise ValueError(f"'{unit}' could be milli or mega. Write m{si_unit} or M{si_unit}")
    definition = ("s", 60.0) if unit.lower() in ("min", "mins") else _lookup_unit(unit)
    if not definition or definition[0] != si_unit:
        raise ValueError(f"its unit is '{unit}', but {si_unit} is expected. Convert it, or choose another column")
    return definition[1]


def _lookup_unit(unit: str) -> tuple[str, float] | None:
    unit = re.sub("[\u00b5\u03bc]", "u", unit)
    return _UNITS.get(unit) or _UNITS.get(unit.lower())
