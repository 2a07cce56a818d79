"""The installed package: the files of its wheel, and its top-level names."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_wheel_includes_every_file():
    """An editable install finds every file, whether or not a wheel would hold it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    directories = {name: ROOT / listed["package-dir"].get(name, name.replace(".", "/")) for name in listed["packages"]}
    shipped = {
        path
        for name, directory in directories.items()
        for pattern in ["*.py", *listed["package-data"]["*"], *listed["package-data"].get(name, [])]
        for path in directory.glob(pattern)
    }
    tops = [ROOT / name for name in ("data", "flows", "forecast", "optim", "simcore")]
    present = {path for top in tops for path in top.rglob("[!.]*") if path.is_file()}
    assert {path for path in present - shipped if "__pycache__" not in path.parts} == set()
    assert [name for name, directory in directories.items() if not (directory / "__init__.py").is_file()] == []


@pytest.mark.parametrize("name", ["forecast.py", "optim/__init__.py", "simcore.py"])
def test_import_names_shadowing_module(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    (tmp_path / "script.py").write_text("from flows import run_stage")
    process = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert f"ImportError: {tmp_path / name} shadows Joulery's package" in process.stderr


def test_command_names_shadowing_module(tmp_path):
    (tmp_path / "flows.py").touch()
    command, environment = Path(sys.executable).with_name("joulery"), os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run([command, "--help"], env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith(f"Error: {tmp_path / 'flows.py'} shadows Joulery's package 'flows'. Rename it")


def test_run_directory_named_like_package_shadows_nothing(tmp_path):
    (tmp_path / "forecast").mkdir()
    subprocess.run([sys.executable, "-c", "import flows; from forecast import fit"], cwd=tmp_path, check=True)
