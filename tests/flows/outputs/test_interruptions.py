import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("interrupt.py")
TMPFS_DIRECTORY = "/dev/shm"


def run_checked(*command):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_interruption_leaves_one_complete_run(tmp_path):
    """It creates and removes thousands of directories, which is several times faster on tmpfs than on a disk."""
    with tempfile.TemporaryDirectory(dir=TMPFS_DIRECTORY if os.access(TMPFS_DIRECTORY, os.W_OK) else tmp_path) as root:
        run_checked(sys.executable, SCRIPT, root, "kill", "kill_first_run", "ctrl_c", "kill_without_links")


def test_write_failure_open_directory_and_concurrent_runs(tmp_path):
    run_checked(sys.executable, SCRIPT, tmp_path, "file_too_large", "in_use", "at_once")


def test_full_mount_point_keeps_previous_run(tmp_path):
    (mount := tmp_path / "full_mount_point").mkdir()
    # The mount exists only for this process and its children.
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m,nr_inodes=90 none "$0" && exec "$@"', mount]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("unshare cannot mount a private file system here")
    run_checked(*private, sys.executable, SCRIPT, tmp_path, "full_mount_point")
