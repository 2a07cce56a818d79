"""With `NUMBA_DISABLE_JIT=1`, every engine runs as plain Python and gives the results of its compiled code."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import engine_cases
import numpy as np


def test_interpreted_engines_equal_compiled_engines(tmp_path):
    script, output_path = Path(engine_cases.__file__), tmp_path / "results.pickle"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(script.parents[1])}
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", script, output_path], env=environment, check=True)
    interpreted = pickle.loads(output_path.read_bytes())
    for engine, run_case in engine_cases.CASES.items():
        for name, expected in run_case().items():
            np.testing.assert_allclose(interpreted[engine][name], expected, rtol=1e-12, err_msg=f"{engine}: {name}")
