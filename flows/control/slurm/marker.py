"""The controller's state for one job, stored in its AdminComment, such as `joulery(cap=250,limit=300,extended=420)`."""

import re
from typing import NamedTuple

_MARKER = re.compile(r" ?joulery\(((?:[a-z]+=[0-9]{1,12}(?:\.[0-9]{1,6})?,?)*)\)")


class Marker(NamedTuple):
    """The fields of the marker. One that is 0 is omitted.

    Attributes:
        cap: The device cap in watts, which the prolog reads.
        limit: The owner's time limit in seconds.
        extended: The time limit that the controller set. If Slurm's differs, somebody else has changed it since.
        unconfirmed: 1 until the nodes of a running job have applied `cap`.
        suspended: 1 if the controller suspended the job.
        fixed: 1 if an association or QOS limit prevents extending the time limit before the job starts.
        begin: The begin time that the controller or job_submit.lua set, in seconds since 1970.
        new: 1 until the controller has replaced the begin time of job_submit.lua.
    """

    cap: float = 0
    limit: float = 0
    extended: float = 0
    unconfirmed: float = 0
    suspended: float = 0
    fixed: float = 0
    begin: float = 0
    new: float = 0


def parse_admin_comment(comment: str) -> tuple[str, Marker]:
    """Split an AdminComment into the administrator's text and the marker."""
    match = _MARKER.search(comment)
    if not match:
        return comment, Marker()
    fields = {key: float(value) for key, value in re.findall(r"([a-z]+)=([0-9.]+)", match[1]) if key in Marker._fields}
    return _MARKER.sub("", comment), Marker(**fields)


def format_admin_comment(text: str, marker: Marker) -> str:
    """Append `marker` to the administrator's `text`, unless all its fields are 0."""
    fields = ",".join(f"{key}={round(value, 3):.12g}" for key, value in marker._asdict().items() if value)
    return " ".join(filter(None, [text, fields and f"joulery({fields})"]))
