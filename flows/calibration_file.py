"""calibration.json: a site's power model with its measured error, which `[calibration]` writes and `[batch]` reads."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import pandas as pd
from pydantic import Field, ValidationError

from flows.errors import InputError, wrap_input_errors
from flows.ingest.files import read_bytes
from flows.records import Record
from forecast.site_power import SitePowerModel

if TYPE_CHECKING:  # the reader imports Numba
    from flows.ingest.formats.job_log import JobLog

CALIBRATION_FILE = "calibration.json"
FORMAT = 1
_MAX_BYTES = 256 << 20
_HINT = "Write it again with `joulery calibrate`."

_Finite = Annotated[float, Field(allow_inf_nan=False)]
_NonNegative = Annotated[_Finite, Field(ge=0)]


class Calibration(Record):
    """The content of calibration.json. Errors are fractions, from a fit that saw no reading of the test half.

    Attributes:
        format: The version of the file's format.
        nodes: The machine's node count.
        error: The mean of |predicted - measured| / measured.
        submission_error: The same, when a job's utilization and measured energy are unknown, as at its submission.
        bias: (predicted - measured) / measured energy.
        exceedance: The fraction of readings above the upper bound.
        submission_exceedance: The same for the bound that a planner has at submission.
        headroom: The mean of bound / measured - 1.
        end_s: The end of the last fitted reading, in the meter's time base.
        model: The model for planning, refitted on both halves.
    """

    format: int = FORMAT
    nodes: int = Field(ge=1)
    error: _NonNegative
    submission_error: _NonNegative = 0.0
    bias: _Finite
    exceedance: _NonNegative
    submission_exceedance: _NonNegative = 0.0
    headroom: _Finite
    end_s: _Finite = 0.0
    model: SitePowerModel

    def serialize_json(self) -> bytes:
        """Return the content of the file."""
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_calibration(path: Path) -> Calibration:
    """Read a calibration.json.

    Args:
        path: The file, or the run directory of `joulery calibrate`.

    Raises:
        InputError: If the file is unreadable, invalid, or of another format.
    """
    path = path / CALIBRATION_FILE if path.is_dir() else path
    content = read_bytes(path, _MAX_BYTES)
    with wrap_input_errors(path, ValueError, RecursionError, problem="this is not JSON", hint=_HINT):
        keys = json.loads(content)
    if not isinstance(keys, dict) or "format" not in keys:
        raise InputError(f"this is not a calibration: it has no key 'format'. {_HINT}", file=path)
    if keys["format"] != FORMAT:
        raise InputError(f"format is {keys['format']!r:.40}, and this release reads {FORMAT}. {_HINT}", file=path)
    try:
        return Calibration.model_validate_json(json.dumps(keys))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))} is invalid: {first['msg']}. {_HINT}", file=path) from None


def build_model_jobs(log: JobLog) -> pd.DataFrame:
    """Return the log's jobs with start_s and end_s in its own time base. With no recorded start, it is submit_s."""
    jobs = log.jobs
    start_s = jobs["start_s"].fillna(jobs["submit_s"]) + log.origin_s
    return jobs.assign(submit_s=jobs["submit_s"] + log.origin_s, start_s=start_s, end_s=start_s + jobs["runtime_s"])
