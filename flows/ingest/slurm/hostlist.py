"""Slurm's lists of node names, such as n[001-064,070],gpu1."""

import re
from collections.abc import Sequence
from itertools import groupby, product

from simcore.batch.limits import MAX_NODES

_RANGE = r"\d{1,9}(?:-\d{1,9})?"
_PATTERN = rf"\w(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])*"


def expand_hostlist(hostlist: str) -> list[str]:
    """Expand a host list to node names.

    Raises:
        ValueError: The syntax is invalid, a range is descending, or the list has more than `MAX_NODES` names.
    """
    if not re.fullmatch(rf"{_PATTERN}(?:,{_PATTERN})*", hostlist, re.ASCII) or hostlist.upper() == "ALL":
        raise ValueError(f'{hostlist!r} is not a list of nodes. Write it as sinfo does, like "n[001-064],gpu1"')
    names: list[str] = []
    for pattern in re.findall(_PATTERN, hostlist):
        max_count, choices = MAX_NODES - len(names), []
        for index, part in enumerate(re.split(r"[\[\]]", pattern)):
            choices.append(_expand_ranges(part, max_count) if index % 2 else [part])
            max_count //= len(choices[-1])
        names += map("".join, product(*choices))
    return names


def compress_hostlist(names: Sequence[str]) -> str:
    """Format node names as a host list, preserving their order."""
    parts = []
    for stem, group in groupby(names, lambda name: name.rstrip("0123456789")):
        suffixes = [name[len(stem) :] for name in group]
        if len(suffixes) == 1 or not (stem and all(suffixes)):
            parts += [stem + suffix for suffix in suffixes]
            continue
        runs = groupby(enumerate(suffixes), lambda item: (int(item[1]) - item[0], len(item[1])))
        spans = [[suffix for _, suffix in run] for _, run in runs]
        ranges = (f"{span[0]}-{span[-1]}" if len(span) > 1 else span[0] for span in spans)
        parts.append(f"{stem}[{','.join(ranges)}]")
    return ",".join(parts)


def _expand_ranges(ranges: str, max_count: int) -> list[str]:
    numbers: list[str] = []
    for range_text in ranges.split(","):
        first, _, last = range_text.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span:
            raise ValueError(f"the range {range_text} runs backwards. Put the lower number first")
        if len(numbers) + len(span) > max_count:
            raise ValueError(f"the host list has more than {MAX_NODES:,} nodes. Check the ranges")
        numbers += (f"{number:0{len(first)}}" for number in span)
    return numbers
