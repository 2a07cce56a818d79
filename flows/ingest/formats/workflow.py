"""Reads workflows in any of their formats."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flows.errors import InputError
from flows.ingest.files import get_format_suffix, read_bytes
from flows.ingest.formats.dax import read_dax
from flows.ingest.formats.wfformat import read_wfformat
from flows.ingest.formats.workflow_table import read_task_table
from flows.ingest.formats.workflow_tasks import assemble_workflow, check_size
from flows.ingest.tables.cells import NumberFormat
from flows.ingest.tables.option_check import check_file_options, reject_unit
from simcore.workflow.graph import Workflow

_MAX_BYTES = 1 << 30


@check_file_options
def read_workflow(path: Path, format_options: NumberFormat | None = None) -> tuple[Workflow, list[str]]:
    """Read a DAX, a WfFormat file or a task table, and return the workflow with notes."""
    data, suffix = read_bytes(path, _MAX_BYTES), get_format_suffix(path)
    first_byte = data[:1024].removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
    notes: list[str] = []
    if suffix in (".yml", ".yaml"):
        raise InputError(
            "YAML workflows are not supported. Use a DAX, WfFormat or a CSV of tasks and parents.", file=path
        )
    if suffix in (".xml", ".dax") or first_byte == b"<":
        reject_unit(path)
        tasks = read_dax(path, data)
    elif suffix == ".json" or (first_byte == b"{" and suffix not in (".jsonl", ".ndjson")):
        tasks, notes = read_wfformat(path, data)
    else:
        tasks, notes = read_task_table(path, format_options)
    workflow, repair_notes = assemble_workflow(path, tasks)
    return workflow, notes + repair_notes


def read_workflows(
    paths: Sequence[Path], format_options: NumberFormat | None = None
) -> tuple[dict[str, Workflow], list[str]]:
    """Return the workflows by file stem, with a number appended to a repeated stem, and their notes."""
    results = {path: read_workflow(path, format_options) for path in dict.fromkeys(paths)}
    workflows = [results[path][0] for path in paths]
    edge_count = sum(len(workflow.parent) for workflow in workflows)
    check_size(paths[0], sum(map(len, workflows)), edge_count, subject="This and the other workflows have")
    by_name, repeat_counts = dict[str, Workflow](), Counter[str]()
    for path in paths:
        stem = label = Path(path.name.removesuffix(".gz")).stem
        while label in by_name:
            repeat_counts[stem] += 1
            label = f"{stem}#{repeat_counts[stem] + 1}"
        by_name[label] = results[path][0]
    return by_name, [note for _, notes in results.values() for note in notes]
