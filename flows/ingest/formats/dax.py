"""Reads a Pegasus DAX, with or without a namespace."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from flows.errors import InputError
from flows.ingest.formats.workflow_tasks import Task, add_dependencies, check_size, parse_number

MAX_DEPTH = 100
_PROFILE_KEYS = {"job.runtime": "runtime", "runtime": "runtime", "request_cpus": "cores", "cores": "cores"}  # last wins

_Profile = dict[str, str | None]
_Transformation = tuple[str, str, str]  # namespace, name and version


@dataclass
class _Catalog:
    """The entries that precede the jobs in a DAX 3.

    Attributes:
        profiles: The profile of each executable.
        sizes: The size in bytes of each file, as text.
    """

    profiles: dict[_Transformation, _Profile] = field(default_factory=dict)
    sizes: dict[str, str | None] = field(default_factory=dict)


def read_dax(path: Path, data: bytes) -> list[Task]:
    """Parse the tasks in `data`, the content of the DAX file `path`."""
    check_size(path, data.count(b"<job "), data.count(b"<parent "))
    tasks, pairs, catalog = [], [], _Catalog()
    for element in _iter_top_elements(path, data):
        if _get_local_tag(element) == "job":
            tasks.append(_parse_task(path, element, catalog))
        elif _get_local_tag(element) == "executable":
            if (profile := _parse_executable_profile(element)) and tasks:
                raise InputError(
                    f"The executable {element.get('name')!r} follows a job. Move it before the jobs.", file=path
                )
            catalog.profiles.setdefault(_get_transformation(element), {}).update(profile)
        elif _get_local_tag(element) == "file":
            catalog.sizes[element.get("name", "")] = _get_size_text(element)
        elif _get_local_tag(element) == "child":
            pairs += [
                (child.get("ref", ""), element.get("ref", "")) for child in element if _get_local_tag(child) == "parent"
            ]
        elif _get_local_tag(element) in ("dax", "dag"):
            raise InputError(f"{element.get('id')!r} is a sub-workflow. Replace it with its jobs.", file=path)
    add_dependencies(path, tasks, pairs)
    return tasks


def _iter_top_elements(path: Path, data: bytes) -> Iterator[Element]:
    """Yield the root's children incrementally, so that the whole tree is never in memory."""
    try:
        stream = iterparse(io.BytesIO(data), events=("start", "end"))
        root, depth = next(stream)[1], 0
        if _get_local_tag(root) != "adag":
            raise InputError(f"The XML is not a DAX: its root is <{_get_local_tag(root)}>, not <adag>.", file=path)
        for event, element in stream:
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise InputError(f"The elements nest over {MAX_DEPTH} levels deep. Export the file again.", file=path)
            if depth == 0:
                yield element
                root.clear()
    except InputError:
        raise
    except DefusedXmlException:
        raise InputError("XML entities are not supported. Remove the <!DOCTYPE> declaration.", file=path) from None
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(f"The XML is not well-formed ({error}). Correct it, or export it again.", file=path) from None


def _parse_task(path: Path, job: Element, catalog: _Catalog) -> Task:
    if not (name := job.get("id")):
        raise InputError(f"The job named {job.get('name')!r} has no id. Add one.", file=path)
    profile = catalog.profiles.get(_get_transformation(job), {}) | _parse_profile(job)
    runtime, cores = job.get("runtime", profile.get("runtime")), job.get("cores", profile.get("cores", 1))
    task = Task(
        name, parse_number(path, runtime, f"The runtime of {name!r}"), parse_number(path, cores, f"'cores' of {name!r}")
    )
    for use in job:
        if _get_local_tag(use) == "uses":
            file, link = use.get("file") or use.get("name", ""), use.get("link", "").lower()
            size_text = _get_size_text(use, catalog.sizes.get(file))
            size = math.nan if size_text is None else parse_number(path, size_text, f"The size of {file!r} in {name!r}")
            if link in ("input", "inout"):
                task.reads[file] = size
            if link in ("output", "inout"):
                task.writes[file] = size
    return task


def _get_transformation(element: Element) -> _Transformation:
    return element.get("namespace", ""), element.get("name", ""), element.get("version", "1.0")


def _parse_executable_profile(executable: Element) -> _Profile:
    """Return the profile of `executable`, with defaults from that of its first physical file."""
    pfn = next((child for child in executable if _get_local_tag(child) == "pfn"), None)
    return ({} if pfn is None else _parse_profile(pfn)) | _parse_profile(executable)


def _parse_profile(element: Element) -> _Profile:
    """Return the `runtime` and `cores` in the profiles of `element`. Environment variables are not resources."""
    entries = {
        child.get("key", "").lower(): child.text
        for child in element
        if _get_local_tag(child) == "profile" and child.get("namespace") != "env"
    }
    return {name: entries[key] for key, name in _PROFILE_KEYS.items() if key in entries}


def _get_size_text(element: Element, default: str | None = None) -> str | None:
    """Return the size in the attribute or the metadata of `element`, or else `default`."""
    metadata = (child.text for child in element if _get_local_tag(child) == "metadata" and child.get("key") == "size")
    return element.get("size", next(metadata, default))


def _get_local_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]
