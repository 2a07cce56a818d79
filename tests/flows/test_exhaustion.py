"""Exhausted memory or disk space ends a command with a message, and any other exception keeps its traceback."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flows.exhaustion import describe_exhaustion

TORCH_TEXT = "[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), "more memory"),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "more memory"),
        (RuntimeError(TORCH_TEXT), "more memory"),
        (RuntimeError("can't start new thread"), "more memory"),
        (ImportError("libtorch_cpu.so: failed to map segment from shared object"), "more memory"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/tmp/x"), "/tmp/x cannot be written (No space left"),
    ],
)
def test_exhaustion_is_described(error, expected):
    assert expected in describe_exhaustion(error)


@pytest.mark.parametrize("error", [RuntimeError("shape mismatch"), FileNotFoundError(errno.ENOENT, ""), KeyError(1)])
def test_other_errors_are_not_described(error):
    assert describe_exhaustion(error) is None


def test_full_standard_output_gives_one_message():
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-c", "from flows.cli import main; main(['--help'])"]
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    expected = "Error: the output cannot be written (No space left on device). Free some space.\n"
    assert (result.returncode, result.stderr) == (2, expected)
