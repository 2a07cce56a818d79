"""Reads Vega's JavaScript modules from the installed vl-convert.

Every function of vl-convert that returns them starts V8, which aborts the process under `ulimit -v`. So they are read
from its extension module, which holds jsDelivr's ES modules as plain text. pyproject.toml pins its minor version.
"""

import re
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path

ENTRY_MODULES = ("vega@6.2.0", "vega-lite@6.4.1", "vega-interpreter@2.0.0")

_CHUNK_BYTES = 1 << 20
_MODULE_START, _MODULE_END = b"/**\n * Bundled by jsDelivr", b"//# sourceMappingURL="
_MODULE_NAME = re.compile(r"Original file: /npm/([\w.-]+)@([\w.-]+)/")
_IMPORT_SPECIFIER = re.compile(r'"/npm/([\w.-]+)@[\w.-]+/\+esm"')


def read_vega_modules() -> dict[str, str]:
    """Return the source of `ENTRY_MODULES` and their dependencies by package name, dependencies first.

    The import specifiers in each source are rewritten to "npm:NAME".

    Raises:
        ImportError: If the installed vl-convert lacks one of the modules.
    """
    sources, ordered = _read_embedded_modules(), {}

    def add_module(name: str) -> None:
        if name not in sources:
            raise ImportError(f"vl-convert-python has no JavaScript module {name}. Install its version 1.9.")
        if name not in ordered:
            for dependency in _IMPORT_SPECIFIER.findall(sources[name]):
                add_module(dependency)
            ordered[name] = _IMPORT_SPECIFIER.sub(r'"npm:\1"', sources[name])

    for module in ENTRY_MODULES:
        add_module(module.partition("@")[0])
    return ordered


def _read_embedded_modules() -> dict[str, str]:
    """Return the sources by package name. Of an entry module, only the version in `ENTRY_MODULES` is returned."""
    library = next(file for file in files("vl-convert-python") or () if file.suffix in (".so", ".pyd"))
    versions = dict(module.split("@") for module in ENTRY_MODULES)
    sources = {}
    for source in _iter_module_sources(Path(library.locate())):
        if (match := _MODULE_NAME.search(source)) and versions.get(match[1], match[2]) == match[2]:
            sources[match[1]] = source
    return sources


def _iter_module_sources(path: Path) -> Iterator[str]:
    """Yield each module in a binary file. It is read in chunks, because mapping it would add its size to the RSS."""
    with path.open("rb") as file:
        buffer = b""
        while chunk := file.read(_CHUNK_BYTES):
            buffer, end = buffer + chunk, 0
            while (start := buffer.find(_MODULE_START, end)) >= 0 and (end := buffer.find(_MODULE_END, start)) >= 0:
                yield buffer[start:end].decode()
            buffer = buffer[start:] if start >= 0 else buffer[-len(_MODULE_START) :]
