"""Locates the selectors of a PromQL expression, so that probes can query or replace them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)"""
_MATCHERS = rf"\{{(?:{_STRING}|[^{{}}\"'`])*\}}"
_NAME = r"[a-zA-Z_:][\w:]*+"
_KEYWORD = r"(?:and|or|unless|bool|atan2|offset|by|without|on|ignoring|group_left|group_right|inf|nan)(?![\w:])"
_CALL = rf"{_NAME}(?=\s*(?:\(|(?:by|without)\s*\())"
_SELECTOR = rf"(?:(?!{_CALL}|{_KEYWORD}){_NAME}(?:\s*{_MATCHERS})?|{_MATCHERS})"
_MODIFIERS = r"(?:\s*offset\s*-?[\w.]+|\s*@\s*(?:[\d.]+|start\(\)|end\(\)))*"
_TOKEN = re.compile(
    # A selector, with the call around it if it has a range.
    rf"(?P<prefix>{_NAME}\s*\(\s*(?:[\d.]+\s*,\s*)?(?={_SELECTOR}\s*\[[^\]:]*\]))?(?P<selector>{_SELECTOR})"
    rf"(?(prefix)\s*\[[^\]]*\])(?P<modifiers>{_MODIFIERS})(?(prefix)[\s,\d.]*\))"
    # Other tokens that contain names.
    rf"|{_STRING}|\[[^\]]*\]|(?:by|without|on|ignoring|group_left|group_right)\s*\([^()]*\)|[\w:.]+",
    re.IGNORECASE,
)
_NAME_MATCHER = re.compile(r"""(?:\b__name__\s*=|\{)\s*["'`]([\w:]+)["'`]\s*[,}]""")


class Selector(NamedTuple):
    """One occurrence of a selector.

    Attributes:
        text: The metric name and the label matchers.
        modifiers: Its `offset` and `@` clauses.
        prefix: The start of the call around a range selector, such as "rate(". Empty for an instant selector.
        suffix: The range, the modifiers and the end of that call.
    """

    text: str
    modifiers: str
    prefix: str
    suffix: str

    @property
    def metric(self) -> str:
        """The metric name, or "" if the selector does not specify exactly one."""
        match = re.match(f"({_NAME})", self.text) or _NAME_MATCHER.search(self.text)
        return match[1] if match else ""

    @property
    def instant_vector(self) -> str:
        """The expression for the latest sample of each series."""
        return self.text + self.modifiers

    @property
    def expression(self) -> str:
        """The smallest expression around the selector that is an instant vector."""
        return self.prefix + self.text + self.suffix

    def add_matcher(self, matcher: str) -> Selector:
        """Return the selector, restricted by `matcher`."""
        head = self.text.removesuffix("}").rstrip(", \t\n") if self.text.endswith("}") else self.text + "{"
        return self._replace(text=f"{head}{'' if head.endswith('{') else ','}{matcher}}}")


def find_selectors(query: str) -> list[Selector]:
    """Return the distinct selectors of `query`."""
    matches = _TOKEN.finditer(_strip_comments(query))
    return list(dict.fromkeys(_build_selector(match) for match in matches if match["selector"]))


def replace_selectors(query: str, rewrite: Callable[[Selector], str]) -> str:
    """Replace the `expression` of each selector of `query` with the result of `rewrite`."""
    return _TOKEN.sub(
        lambda match: rewrite(_build_selector(match)) if match["selector"] else match[0], _strip_comments(query)
    )


def normalize_query(query: str) -> str:
    """Remove comments, matchers and strings, and lower the case of keywords and functions. Metric names remain."""
    text = replace_selectors(query, lambda selector: selector._replace(text=selector.metric or "_").expression)
    text = re.sub(_STRING, "", text)
    return re.sub(rf"(?<![\w:])(?:{_CALL}|{_KEYWORD})", lambda match: match[0].lower(), text, flags=re.IGNORECASE)


def check_selector(text: str) -> str:
    """Return `text`, or raise `ValueError` unless it is one instant selector."""
    if not re.fullmatch(_SELECTOR, text):
        raise ValueError(f"""{text!r} is not a selector. Write it like 'http_requests_total{{app="web"}}'.""")
    return text


def quote_string(text: str) -> str:
    """Return `text` as a PromQL string literal of printable ASCII characters."""

    def escape_character(match: re.Match[str]) -> str:
        return f"\\{match[0]}" if match[0] in '"\\' else f"\\U{ord(match[0]):08x}"

    valid_text = text.encode(errors="replace").decode()  # a lone surrogate is not valid UTF-8
    return '"' + re.sub(r'["\\]|[^ -~]', escape_character, valid_text) + '"'


def format_matchers(labels: Mapping[str, str]) -> str:
    """Return the equality matchers for `labels`, in braces."""
    return "{" + ", ".join(f"{name}={quote_string(value)}" for name, value in labels.items()) + "}"


def _build_selector(match: re.Match[str]) -> Selector:
    suffix = match.string[match.end("selector") : match.end()]
    return Selector(match["selector"], match["modifiers"], match["prefix"] or "", suffix)


def _strip_comments(query: str) -> str:
    return re.sub(f"({_STRING})|#.*", lambda match: match[1] or "", query)
