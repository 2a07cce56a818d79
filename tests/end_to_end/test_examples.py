"""The scripts in examples/, and a user's script, against the public names and the wheel."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PACKAGES = ("flows", "forecast", "joulery_values", "optim", "simcore")
EXPECTED_OUTPUT = {
    "add_constraint.py": ["Unconstrained: 7 s", "on a slow VM: 13 s", "With a deadline of 10 s as well: "],
    "compare_policy.py": ["smallest-first", "easy", "paper", "plan"],
    "sklearn_forecaster.py": ["ridge", "trees", "2027-04-12 01:00:00+02:00"],  # 42 days, across a clock change
}
USER_SCRIPT = """
import pandas as pd

from flows import InputError, Run, fit_caps, plan_site, run_stage

try:
    run: Run = plan_site("site.toml", out="results", seed=1, overrides={"batch.nodes": 8})
    run = fit_caps({"sweep": pd.DataFrame()}, out="caps")
    print(run.passed, run.summary["seed"], run.table("curves.csv"), run.folder / "report.html")
except InputError as error:
    print(error.problem)

# --strict reports an unused comment, so each of these errors must be detected.
from flows import plan_sight  # type: ignore[attr-defined]
run_stage("caps", seed="one")  # type: ignore[arg-type]
plan_site("site.toml").foldr  # type: ignore[attr-defined]
"""
# The types of these libraries take most of mypy's time, and the scripts use none of them.
MYPY_CONFIG = """
[mypy]
strict = true
[mypy-altair.*,dask.*,distributed.*,numba.*,prefect.server.*,pyarrow.*,rich.*,sqlalchemy.*,torch.*,typer.*]
follow_imports = skip
[mypy-pandas.*,sklearn.*]
ignore_missing_imports = true
"""


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_runs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path))
    output = capsys.readouterr().out
    assert [text for text in EXPECTED_OUTPUT[path.name] if text not in output] == []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_is_short_and_imports_public_names(path):
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    imports = [node for node in nodes if node.module.startswith(PACKAGES)]
    assert imports
    for node in imports:
        assert node.module in re.findall(r"^::: (\S+)", reference, re.M)
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
    assert len(path.read_text().splitlines()) < 40


def test_scripts_pass_mypy_against_wheel(tmp_path, cache_directory):
    source, installed, scripts = (tmp_path / name for name in ("source", "installed", "scripts"))
    for name in (*PACKAGES, "data"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "joulery_launcher.py"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel_path,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(installed)
    shutil.copytree(ROOT / "examples", scripts)
    (scripts / "user_script.py").write_text(USER_SCRIPT)
    (scripts / "mypy.ini").write_text(MYPY_CONFIG)
    environment = os.environ | {"PYTHONPATH": str(installed), "MYPY_CACHE_DIR": str(cache_directory / "mypy")}
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "."], cwd=scripts, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout
