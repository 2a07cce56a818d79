"""A home directory that is unusable, read-only or full."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import whole_site

from flows import InputError
from flows.orchestration.server import Server


def plan_with_home(directory, mount_script=None, is_recorded=True):
    """Run `joulery plan` with HOME in `directory`, after `mount_script` in a private mount namespace."""
    site = whole_site.write_site(directory, **dict.fromkeys(["power", "services", "ddc", "workflows", "batch"]))
    prefix = ["unshare", "-rm", "sh", "-c", f'{mount_script} && exec "$@"', directory / "home"] if mount_script else []
    if prefix and (not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode):
        pytest.skip("unshare cannot mount a private file system here")
    (directory / "tmp").mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT", "XDG", "JOULERY"))}
    environment |= {"PREFECT_SERVER_EPHEMERAL_ENABLED": "true"} if is_recorded else {}
    return subprocess.run(
        [*prefix, Path(sys.executable).with_name("joulery"), "plan", site, "--out", directory / "out"],
        env=environment | {"HOME": str(directory / "home"), "TMPDIR": str(directory / "tmp")},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("is_directory", "is_recorded"), [(False, False), (False, True), (True, True)])
def test_plan_works_without_writable_home(tmp_path, is_directory, is_recorded):
    if is_directory:
        for name in (".prefect", ".cache/joulery/results"):
            (tmp_path / "home" / name).mkdir(0o700, parents=True)
    else:
        (tmp_path / "home").touch()
    process = plan_with_home(
        tmp_path, 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"' if is_directory else None, is_recorded
    )
    assert process.returncode == 0, process.stderr
    assert not [word for word in ("Traceback", "Warning", "Error") if word in process.stderr]
    assert (tmp_path / "out/attribution/programs.csv").is_file()
    assert not list((tmp_path / "tmp").glob("joulery-prefect-*"))


def test_full_home_is_named_as_cause(tmp_path):
    (tmp_path / "home").mkdir()
    process = plan_with_home(tmp_path, 'mount -t tmpfs -o size=64k none "$0"')
    (message,) = process.stderr.splitlines()
    assert process.returncode == 2
    assert all(part in message for part in ("home/.prefect", "No space left on device", "PREFECT_HOME"))


@pytest.mark.parametrize("log", ["", "cause"])
def test_stopped_server_names_log_only_if_not_empty(tmp_path, log):
    (log_path := tmp_path / "server.log").write_text(log)
    with subprocess.Popen(["false"]) as process:
        process.wait()
    with pytest.raises(InputError, match="stopped, with status 1") as error:
        Server(0, process, log_path, "a:b", is_temporary=True).check_running()
    assert ("server.log" in str(error.value)) == bool(log)
