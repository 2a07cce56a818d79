"""Reads WfFormat 1.0 to 1.5, the JSON of WfCommons."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flows.errors import InputError, wrap_input_errors
from flows.ingest.files import decode_utf8
from flows.ingest.formats.workflow_tasks import Task, add_dependencies, check_size, parse_number
from flows.input_file import get_file_options

JsonObject = Mapping[str, Any]
_UNITS_BYTES = {"B": 1, "bytes": 1, "kB": 1000, "KB": 1000, "KiB": 1024, "MB": 1000**2, "MiB": 1024**2}
_GENERATORS = ("wfcommons", "workflowhub")  # their sizes have the unit of the instances that they were fitted to


def read_wfformat(path: Path, data: bytes) -> tuple[list[Task], list[str]]:
    """Parse the tasks in `data`, the content of the WfFormat file `path`, and return them with notes."""
    check_size(path, max(data.count(b'"runtime"'), data.count(b'"runtimeInSeconds"')))
    try:
        with wrap_input_errors(path, problem="The file is not valid JSON", hint="Correct it, or export it again."):
            document = json.loads(decode_utf8(path, data))
        workflow = _require_object(path, document, "workflow")
        notes = _convert_sizes(path, document, _list_files(path, workflow))
        return _parse_tasks(path, workflow), notes
    except RecursionError:
        raise InputError("The JSON nests beyond the recursion limit. Export it again.", file=path) from None


def _list_files(path: Path, workflow: JsonObject) -> list[dict[str, Any]]:
    if "specification" in workflow:
        return _get_list(path, _require_object(path, workflow, "specification"), "files", dict)
    records = _get_list(path, workflow, "jobs" if "jobs" in workflow else "tasks", dict)
    return [file for record in records for file in _get_list(path, record, "files", dict)]


def _convert_sizes(path: Path, document: JsonObject, files: list[dict[str, Any]]) -> list[str]:
    """Set `sizeInBytes` in each of `files` that has only the older `size`, and return notes."""
    files = [file for file in files if file.get("sizeInBytes") is None and file.get("size")]
    unit = get_file_options(path).unit or ""
    if unit and unit not in _UNITS_BYTES:
        raise InputError(f"unit='{unit}' is not a unit of size. Use one of: {', '.join(_UNITS_BYTES)}.", file=path)
    if not files:
        return [f"{path.name}: no file has the older 'size', so unit='{unit}' does not apply."] if unit else []
    notes = []
    if not unit and (unit := _infer_size_unit(path, document)) != "B":
        notes.append(f"{path.name}: 'size' was read in {unit}, as its schema version defines; unit changes that.")
    for file in files:
        file["sizeInBytes"] = _parse_file_size(path, file) * _UNITS_BYTES[unit]
    return notes


def _infer_size_unit(path: Path, document: JsonObject) -> str:
    """Return the unit of `size`. The schemas before 1.5 define it as kB, but the Pegasus parser wrote bytes."""
    version, system = str(document.get("schemaVersion")), _get_first_value(document, "wms", "runtimeSystem")
    producer = str(system.get("name") or "").lower() if isinstance(system, dict) else ""
    if version not in ("1.0", "1.1", "1.2", "1.3", "1.4") or "pegasus" in producer:
        return "B"
    if not producer or producer.startswith(_GENERATORS):
        raise InputError(
            f"WfFormat {version} defines 'size' in kB, but files derived from Pegasus have bytes, and 'wms' does not "
            "name the system that ran this workflow. Specify kB or B.",
            file=path,
            fix={"unit": "kB"},
        )
    return "kB"


def _parse_tasks(path: Path, workflow: JsonObject) -> list[Task]:
    if "specification" in workflow:
        specification = _require_object(path, workflow, "specification")
        records = _get_list(path, specification, "tasks", dict)
        tasks = _parse_specification_tasks(path, records, specification, _require_object(path, workflow, "execution"))
    else:
        records = _get_list(path, workflow, "jobs" if "jobs" in workflow else "tasks", dict)
        tasks = _parse_legacy_tasks(path, records)
    _link_tasks(path, records, tasks)
    return tasks


def _parse_legacy_tasks(path: Path, records: list[JsonObject]) -> list[Task]:
    """Parse versions up to 1.4, with one record per task. Tasks are identified by name if unique, or else by id."""
    key = "name" if len({str(record.get("name")) for record in records}) == len(records) else "id"
    tasks = []
    for record in records:
        tasks.append(task := _parse_task(path, _require_name(path, record, key, "id", "name"), record))
        for file in _get_list(path, record, "files", dict):
            files = task.writes if str(file.get("link")).lower() == "output" else task.reads
            files[_require_name(path, file, "name", "id")] = _parse_file_size(path, file)
    return tasks


def _parse_specification_tasks(
    path: Path, records: list[JsonObject], specification: JsonObject, execution: JsonObject
) -> list[Task]:
    """Parse version 1.5, in which runtimes and file sizes are in separate lists."""
    runs = {_require_name(path, run, "id"): run for run in _get_list(path, execution, "tasks", dict)}
    sizes = {
        _require_name(path, file, "id"): _parse_file_size(path, file)
        for file in _get_list(path, specification, "files", dict)
    }
    tasks = []
    for record in records:
        name = _require_name(path, record, "id")
        tasks.append(task := _parse_task(path, name, runs.get(name, {})))
        task.reads, task.writes = (
            {file: sizes.get(file, math.nan) for file in _get_list(path, record, key, str)}
            for key in ("inputFiles", "outputFiles")
        )
    return tasks


def _link_tasks(path: Path, records: list[JsonObject], tasks: list[Task]) -> None:
    """Add the edges, which may be listed under the parent or the child, by name or by id."""
    for key in ("parents", "children"):
        check_size(path, edge_count=sum(len(_get_list(path, record, key, str)) for record in records))
    entries = list(zip(records, tasks, strict=True))
    task_names = {str(record[key]): task.name for key in ("name", "id") for record, task in entries if key in record}
    task_names |= {task.name: task.name for task in tasks}
    for record, task in entries:
        task.parents = [task_names.get(name, name) for name in _get_list(path, record, "parents", str)]
    pairs = (
        (task.name, task_names.get(name, name))
        for record, task in entries
        for name in _get_list(path, record, "children", str)
    )
    add_dependencies(path, tasks, pairs)


def _parse_task(path: Path, name: str, run: JsonObject) -> Task:
    runtime_s = parse_number(path, _get_first_value(run, "runtimeInSeconds", "runtime"), f"The runtime of {name!r}")
    cores = _get_first_value(run, "coreCount", "cores")
    return Task(name, runtime_s, 1 if cores is None else parse_number(path, cores, f"The core count of {name!r}"))


def _parse_file_size(path: Path, file: JsonObject) -> float:
    size = _get_first_value(file, "sizeInBytes", "size")
    return (
        math.nan if size is None else parse_number(path, size, f"The size of {_get_first_value(file, 'name', 'id')!r}")
    )


def _get_first_value(record: JsonObject, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _require_name(path: Path, record: JsonObject, *keys: str) -> str:
    if not isinstance(name := _get_first_value(record, *keys), str | int) or name == "":
        raise InputError(f"There is no '{keys[0]}' in {json.dumps(record)[:80]}. Add it.", file=path)
    with wrap_input_errors(path, problem=f"The name {name!r} is not valid text", hint="Correct it."):
        return str(name).encode().decode()  # JSON can encode an unpaired surrogate


def _require_object(path: Path, record: object, key: str) -> JsonObject:
    if not isinstance(record, dict) or not isinstance(record.get(key), dict):
        raise InputError(
            f"There is no '{key}' object. Use a WfFormat 1.0 to 1.5 file of an executed workflow.", file=path
        )
    return record[key]


def _get_list(path: Path, record: JsonObject, key: str, item_type: type) -> list[Any]:
    items = record.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, item_type) for item in items):
        owner = f" of {name!r}" if (name := _get_first_value(record, "id", "name")) else ""
        raise InputError(
            f"'{key}'{owner} is not a list of {'names' if item_type is str else 'objects'}. Correct it.", file=path
        )
    return items
