"""Tests of the machine code cache, on a sample package with edited sources and corrupt or unwritable cache files."""

import importlib
import os
import sys

import numba
import pytest

from simcore import code_cache

SOURCES = {
    "__init__.py": "",
    "library/__init__.py": "",
    "library/constants.py": "FACTOR = 2",
    "library/kernels.py": """
from sample.library.constants import FACTOR
from simcore.jit import jit_kernel
scale = jit_kernel(lambda value: FACTOR * value)
""",
    "caller/__init__.py": "",
    "caller/entries.py": """
from sample.library import kernels
from simcore.jit import jit_entry_point
@jit_entry_point
def scale_value(value):
    return kernels.scale(value)
""",
}


@pytest.fixture
def call_entry_point(tmp_path, monkeypatch):
    """Return a function that reimports the package like a new process, and returns (result, whether it compiled)."""
    for name, text in SOURCES.items():
        (file := tmp_path / "sample" / name).parent.mkdir(exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(code_cache, "user_cache_dir", lambda *_: tmp_path / "home")
    monkeypatch.setattr(code_cache.tempfile, "tempdir", str(tmp_path))

    def unload_package():
        code_cache._hash_sources_at_import.cache_clear()
        for name in [name for name in sys.modules if name.split(".")[0] == "sample"]:
            del sys.modules[name]

    def import_and_call(value=5, after_import=lambda: None):
        unload_package()
        scale_value = importlib.import_module("sample.caller.entries").scale_value
        after_import()
        return scale_value(value), bool(scale_value.stats.cache_misses)

    yield import_and_call
    unload_package()


def test_entry_point_compiles_once_per_signature(call_entry_point):
    assert [call_entry_point(5), call_entry_point(0.25), call_entry_point(5), call_entry_point(0.25)] == [
        (10, True),
        (0.5, True),
        (10, False),
        (0.5, False),
    ]


def test_constant_edit_in_other_directory_invalidates_cache(call_entry_point, tmp_path):
    def edit_constant():
        (tmp_path / "sample/library/constants.py").write_text("FACTOR = 3")

    assert call_entry_point(after_import=edit_constant) == (10, True)
    assert [call_entry_point(), call_entry_point()] == [(15, True), (15, False)]
    (tmp_path / "sample/library/constants.py").write_text("FACTOR = 4")
    assert call_entry_point() == (20, True)


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-99], lambda data: data[:999] + data[999:][::-1]]
)
def test_corrupt_cache_file_is_replaced(call_entry_point, tmp_path, corrupt):
    call_entry_point()
    (file,) = tmp_path.rglob("*.jit")
    file.write_bytes(corrupt(file.read_bytes()))
    assert [call_entry_point(), call_entry_point()] == [(10, True), (10, False)]


@pytest.mark.parametrize("is_user_cache_blocked", [False, True])
def test_unwritable_package_falls_back_to_user_cache_or_temporary_directory(
    call_entry_point, tmp_path, is_user_cache_blocked
):
    (tmp_path / "sample/caller/__pycache__").touch()  # a file at a directory's path blocks even root
    if is_user_cache_blocked:
        (tmp_path / "home").touch()
    assert [call_entry_point(), call_entry_point()] == [(10, True), (10, False)]
    (file,) = tmp_path.rglob("*.jit")
    assert file.parent.name == (f"joulery-code-{os.geteuid()}" if is_user_cache_blocked else "home")


def test_temporary_directory_that_others_can_write_is_ignored(call_entry_point, tmp_path):
    (tmp_path / "sample/caller/__pycache__").touch()
    (tmp_path / "home").touch()
    call_entry_point()
    (tmp_path / f"joulery-code-{os.geteuid()}").chmod(0o777)
    assert [call_entry_point(), call_entry_point()] == [(10, True), (10, True)]
