"""Interrupts `publish_run` before each of its file operations in turn. The tests run it, as it forks."""

import errno
import itertools
import json
import os
import resource
import signal
import sys
from pathlib import Path

from flows.errors import InputError
from flows.outputs.run_directory import check_output_directory, publish_run

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink")
OLD = {"summary.json": b"old", "a/b/c.csv": b"old", "exports/plan.prom": b"old", "stale/x.sh": b"old"}
NEW = {"summary.json": b"new", "a/b/c.csv": b"new", "exports/plan.prom": b"new", "fresh/y.sh": b"new"}
USER_FILES = {"notes.txt": b"mine", "a/notes.txt": b"mine"}


def read_files(directory):
    """The content of each file. run.json is represented by its seed."""
    paths = (path for path in directory.rglob("*") if ".joulery-writing" not in path.parts and path.is_file())
    files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
    return files | ({"run.json": json.loads(files["run.json"])["seed"]} if "run.json" in files else {})


def fork_call(work):
    if child := os.fork():
        return child
    status = 1
    try:
        work()
        status = 0
    except InputError as error:
        status = 2 if "the results could not be written" in str(error) else 1
    except KeyboardInterrupt:
        status = 130
    finally:
        os._exit(status)


def wait_for_child(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_interrupted(work, operation, number):
    """The status of `work`, which gets the signal `number` before that operation."""
    counter = itertools.count()

    def raise_signal_once(event, _):
        if event in CHANGES and next(counter) == operation:
            signal.raise_signal(number)

    return wait_for_child(fork_call(lambda: (sys.addaudithook(raise_signal_once), work())))


def publish_previous_run(directory):
    publish_run(directory, OLD, {"seed": 1})
    for name, content in USER_FILES.items():
        (directory / name).write_bytes(content)
    return OLD | USER_FILES | {"run.json": 1}, NEW | USER_FILES | {"run.json": 2}


def check_next_run(directory, after):
    check_output_directory(directory, NEW)
    publish_run(directory, NEW, {"seed": 2})
    assert read_files(directory) == after
    assert not [path for path in directory.rglob("*") if path.is_symlink() or path.name.startswith(".")]
    assert not (directory / "stale").exists()


def interrupt_every_operation(root, number, first=False, is_atomic=True):
    outcomes = set()
    for operation in itertools.count():
        directory = root / str(operation) / "run"
        before, after = ({}, NEW | {"run.json": 2}) if first else publish_previous_run(directory)
        status = run_interrupted(
            lambda directory=directory: publish_run(directory, NEW, {"seed": 2}), operation, number
        )
        assert status in (0, 130, -signal.SIGKILL), (operation, status)
        if not is_atomic:
            check_output_directory(directory, NEW)
        assert read_files(directory) in (before, after), (operation, read_files(directory))
        assert directory.exists() == bool(read_files(directory))
        if not status:
            assert outcomes == {True, False}
            return
        outcomes.add(read_files(directory) == after)
        check_next_run(directory, after)


def check_kill(root):
    interrupt_every_operation(root, signal.SIGKILL)


def check_kill_first_run(root):
    interrupt_every_operation(root, signal.SIGKILL, first=True)


def check_ctrl_c(root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt_every_operation(root, signal.SIGINT)


def check_kill_without_links(root):
    def reject_links(event, _):
        if event in ("os.link", "os.symlink"):
            raise OSError(errno.EPERM, "as on exFAT")

    sys.addaudithook(reject_links)
    interrupt_every_operation(root, signal.SIGKILL, is_atomic=False)


def check_file_too_large(root):
    def write_large_run(directory):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        publish_run(directory, NEW | {"large.csv": bytes(20_000)}, {"seed": 2})

    assert wait_for_child(fork_call(lambda: write_large_run(root / "run"))) == 2
    assert not list(root.iterdir())
    before, after = publish_previous_run(root / "run")
    assert wait_for_child(fork_call(lambda: write_large_run(root / "run"))) == 2
    assert read_files(root / "run") == before
    check_next_run(root / "run", after)


def check_full_mount_point(root):
    """`root` is a tiny file system. It runs out of blocks, and then of inodes at each point in turn."""
    before, after = publish_previous_run(root)
    assert wait_for_child(fork_call(lambda: publish_run(root, NEW | {"large.csv": bytes(1 << 21)}, {"seed": 2}))) == 2
    fillers = [root / f"filler-{index}" for index in range(os.statvfs(root).f_ffree)]
    for filler in fillers:
        filler.mkdir()
    while status := wait_for_child(fork_call(lambda: publish_run(root, NEW, {"seed": 2}))):
        assert (status, read_files(root)) == (2, before)
        fillers.pop().rmdir()
    check_next_run(root, after)


def check_in_use(root):
    """As the current directory and through a link, it stays the same directory."""
    _, after = publish_previous_run(root / "run")
    (root / "link").symlink_to("run")
    os.chdir(root / "run")
    check_next_run(Path(), after)
    publish_run(root / "link", OLD, {"seed": 1})
    assert (root / "link").is_symlink() and Path("exports/plan.prom").read_bytes() == b"old"


def check_at_once(root):
    def publish_repeatedly(seed):
        names = [*OLD, f"only-{seed}.csv"]
        for _ in range(10):
            check_output_directory(root / "run", names)
            publish_run(root / "run", dict.fromkeys(names, b"%d" % seed), {"seed": seed})

    assert [
        wait_for_child(child) for child in [fork_call(lambda seed=seed: publish_repeatedly(seed)) for seed in range(4)]
    ] == [0] * 4
    files = read_files(root / "run")
    seed = files.pop("run.json")
    assert files == dict.fromkeys([*OLD, f"only-{seed}.csv"], b"%d" % seed)
    assert [path.name for path in root.iterdir()] == ["run"]


if __name__ == "__main__":
    os.fsync = lambda _: None  # only a power cut tells the difference, and it takes most of the time
    for name in sys.argv[2:]:
        (root := Path(sys.argv[1], name)).mkdir(exist_ok=True)
        globals()[f"check_{name}"](root)
