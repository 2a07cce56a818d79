"""Commands import no slow library that they do not use."""

import subprocess
import sys
from importlib.resources import files

import pytest
import whole_site

SCRIPT = """
import sys
from flows.cli import main
try:
    main(sys.argv[1:])
finally:
    print(*sys.modules)
"""
SLOW = {"altair", "httpx", "networkx", "numba", "pandas", "prefect", "pyomo", "scipy", "sklearn", "torch"}
NEEDS = {
    "--help": "",
    "init copy": "",
    "record --meter none --interval 0.1s --duration 0.2s --out recorded": "pandas",
    "inspect demand.csv": "pandas",
    "forecast demand.csv --model moving-average --context 20 --horizon 12": "pandas",
    "attribute meter.csv processes.csv": "pandas scipy",
    "plan attribution.toml": "pandas scipy",
    "caps sweep.csv": "pandas scipy",
    "batch jobs.txt --nodes 24 --policy easy --no-compare --no-shed": "numba pandas scipy",
    "schedule workflow.csv --vm-watts 100 --method heft --replays 5": "numba pandas scipy",
}


@pytest.mark.parametrize("command", NEEDS, ids=lambda command: command.split()[0])
def test_command_imports_only_required_libraries(command, tmp_path):
    whole_site.write_site(tmp_path)
    (tmp_path / "attribution.toml").write_text('[attribution]\nmeter = "meter.csv"\nprocesses = "processes.csv"')
    (tmp_path / "sweep.csv").write_bytes((files("joulery_data") / "example" / "synthetic-sweep.csv").read_bytes())
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert SLOW & set(process.stdout.splitlines()[-1].split()) <= set(NEEDS[command].split())
