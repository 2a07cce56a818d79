"""The controller's state.json: what a restart cannot recover from Slurm."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from flows.errors import InputError, wrap_input_errors

STATE_FILE = "state.json"


class SavedSchedule(BaseModel):
    """The last valid content of a schedule file.

    Attributes:
        times_s: The start of each row, in seconds since 1970.
        values: The value of each row. A higher value allows more power.
        fault_since_s: Since when the file has been invalid, likewise. None while it is valid.
        unconfirmed: Other content that is stale or may be incomplete, which can only lower the values.
    """

    times_s: list[float]
    values: list[float]
    fault_since_s: float | None = None
    unconfirmed: SavedSchedule | None = None


class FeedbackState(BaseModel):
    """The state of meter feedback.

    Attributes:
        offset_w: What is subtracted from the limit. A negative value is headroom.
        below_count: The number of consecutive new readings that allow a lower offset.
        reading_s: The start of the last plausible reading, in seconds since 1970.
        reading_w: Its power.
        unchanged_since_s: Since when the readings have had that power.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    offset_w: float = 0.0
    below_count: int = 0
    reading_s: float = 0.0
    reading_w: float = 0.0
    unchanged_since_s: float = 0.0


class ControlState(BaseModel):
    """The state that persists across restarts.

    Attributes:
        schedules: The last valid content of each schedule file, by its key in the site file.
        feedback: The state of meter feedback.
    """

    schedules: dict[str, SavedSchedule] = {}
    feedback: FeedbackState = FeedbackState()


def read_state(output_directory: Path) -> ControlState:
    """Read the state in `output_directory`, or return the initial state if there is none.

    Raises:
        InputError: If the file is unreadable or invalid.
    """
    path = output_directory / STATE_FILE
    with wrap_input_errors(path, OSError):
        try:
            return ControlState.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return ControlState()
        except ValidationError:
            raise InputError(
                "this is not a controller's state. Check the cap files, and delete it.", file=path
            ) from None
