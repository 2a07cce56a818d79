"""Classifies Slurm's job states and pending reasons."""

import re

from flows.ingest.job_rows import JobState

_NAME_LENGTH = 8  # `squeue -l` truncates states to this length
_STATES = {  # by name and short code; every other state is final
    ("RUNNING", "R"): JobState.RUNNING,
    ("SUSPENDED", "S"): JobState.RUNNING,
    ("STOPPED", "ST"): JobState.RUNNING,
    ("CONFIGURING", "CF"): JobState.RUNNING,
    ("COMPLETING", "CG"): JobState.RUNNING,
    ("SIGNALING", "SI"): JobState.RUNNING,
    ("STAGE_OUT", "SO"): JobState.RUNNING,
    ("RESIZING", "RS"): JobState.RUNNING,
    ("PENDING", "PD"): JobState.PENDING,
    ("REQUEUED", "RQ"): JobState.PENDING,
    ("REQUEUE_FED", "RF"): JobState.PENDING,
    ("REQUEUE_HOLD", "RH"): JobState.HELD,
    ("RESV_DEL_HOLD", "RD"): JobState.HELD,
    ("SPECIAL_EXIT", "SE"): JobState.HELD,
}
_CONTINUED_NAMES = ("REQUEUED", "RESIZING")
HELD_REASON = r"(?i)^\(?(JobHeld|Dependency|JobHoldMaxRequeue|.*\bheld\b)"
SUSPENDED_STATE = r"(?i)^(S$|SUSPENDE)"
BEGIN_TIME_REASON = r"(?i)^\(?BeginTime"
ARRAY_LIMIT_REASON = r"(?i)^\(?JobArrayTaskLimit"


def classify_state(text: str, is_squeue: bool, allows_codes: bool) -> JobState:
    """Classify a state with optional flags, such as "CANCELLED by 7", "PD" or "COMPLETED,COMPLETING".

    Args:
        text: The state, which may be truncated.
        is_squeue: Whether the row is the job's current state. In accounting, a requeued or resized row is a past run.
        allows_codes: Whether `text` may be a short code.
    """
    words = re.findall(r"[A-Z_]+", text.upper())
    if not is_squeue and words and words[0] in _CONTINUED_NAMES:
        return JobState.CONTINUED
    states = {
        state
        for (name, code), state in _STATES.items()
        for word in words
        if (word.startswith(name[:_NAME_LENGTH]) and name.startswith(word)) or (allows_codes and word == code)
    }
    precedence = (JobState.RUNNING, JobState.HELD, JobState.PENDING)
    return next((state for state in precedence if state in states), JobState.FINISHED)
