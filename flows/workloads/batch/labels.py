"""How the report describes a batch policy."""

from flows.workloads.batch.result import (
    CONTROLLER,
    RECORDED,
    RESERVATIONS,
)

RESEARCH_LABEL = "a research result that nothing enforces"
_POLICY_LABELS = {
    CONTROLLER: "Slurm with joulery control",
    RESERVATIONS: "EASY backfilling as Slurm enforces it",
    RECORDED: "the start times in the log",
}


def get_policy_label(policy: str) -> str:
    """Return the phrase that says what enforces `policy`."""
    return _POLICY_LABELS.get(policy, RESEARCH_LABEL)
