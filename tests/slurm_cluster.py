"""A Slurm cluster of real daemons on one host, for tests and benchmarks.

The daemons have their own network namespace, with only a loopback interface, and their own PID namespace. Its first
process exits when its standard input closes, and the kernel then kills the rest, even if the caller was killed.
"""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

NODE_COUNT = 8
UNPRIVILEGED_ID = 65534
_CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_PROGRAMS = (*_CLIENTS, "slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", "setpriv", "hostname", "mount")
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_UNSHARE = ("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_FAST_SCHEDULER = "bf_interval=1,sched_interval=1,batch_sched_delay=0,sched_min_interval=0"
_TIMEOUT_S = 60

# With 127.0.0.1 as the only address, getaddrinfo(AI_ADDRCONFIG) resolves nothing.
_NAMESPACE_SCRIPT = (
    "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && mount -t tmpfs tmpfs /run"
)
_INIT_SCRIPT = f"""
{_NAMESPACE_SCRIPT} && mount --bind bin /usr/local/sbin || exit
munged --foreground --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" --pid-file "$PWD/munge.pid" \\
    --seed-file "$PWD/munge.seed" &
until [ -S munge.socket ]; do kill -0 $! || exit; sleep 0.05; done
slurmctld -D &
until scontrol ping; do kill -0 $! || exit; sleep 0.05; done
for index in $(seq {NODE_COUNT}); do slurmd -D -N "n$index" & done
touch started
read -r _
"""


def find_unavailable_reason() -> str | None:
    """Return why this host cannot run the cluster, or None if it can."""
    if os.geteuid():
        return "the Slurm daemons need root"
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_SYSTEM_PATH)]:
        return f"programs are not installed: {', '.join(missing)}"
    result = subprocess.run(
        [*_UNSHARE, "sh", "-c", _NAMESPACE_SCRIPT], env={"PATH": _SYSTEM_PATH}, capture_output=True, text=True
    )
    return f"cannot create network, mount and PID namespaces: {result.stderr.strip()}" if result.returncode else None


def wait_until(condition: Callable[[], object], description: str, timeout_s: float = _TIMEOUT_S) -> None:
    """Poll `condition` until it is true, or raise TimeoutError with `description`."""
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"timeout after {timeout_s} s waiting for {description}")
        time.sleep(0.2)


def write_script(path: Path, body: str) -> None:
    """Write an executable shell script."""
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class SlurmCluster:
    """The clients of a running cluster.

    Attributes:
        directory: Its configuration, state and logs. The nodes see its subdirectory bin as /usr/local/sbin.
        environment: Variables under which Slurm's commands, called by name from any process, reach this cluster.
    """

    def __init__(self, directory: Path, namespace_pid: int) -> None:
        self.directory = directory
        self._nsenter = [
            shutil.which("nsenter", path=_SYSTEM_PATH) or "",
            f"--target={namespace_pid}",
            "--net",
            "--uts",
        ]
        self.environment = {
            "PATH": f"{directory / 'bin'}:{os.environ['PATH']}",
            "SLURM_CONF": str(directory / "slurm.conf"),
        }
        for name in _CLIENTS:
            program = shutil.which(name, path=_SYSTEM_PATH) or name
            node_line = f'[ -z "$SLURMD_NODENAME" ] || exec {program} "$@"'  # a node is already in the namespaces
            log_line = f'printf "%s\\n" "{name} $*" >>{directory}/calls.log'
            command = shlex.join([*self._nsenter, program])
            write_script(directory / "bin" / name, f'{node_line}\n{log_line}\nexec {command} "$@"')

    def run_client(self, *arguments: str, user_id: int = 0, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run a Slurm command as `user_id`. With `check`, a nonzero exit status raises RuntimeError."""
        result = subprocess.run(
            [*self._nsenter, f"--setuid={user_id}", f"--setgid={user_id}", *arguments],
            env={"PATH": _SYSTEM_PATH, "SLURM_CONF": self.environment["SLURM_CONF"], "SLURM_TIME_FORMAT": "%s"},
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
        )
        if check and result.returncode:
            raise RuntimeError(f"{shlex.join(arguments)} exited with {result.returncode}: {result.stderr}")
        return result

    def submit_job(self, *options: str, command: str = "true", user_id: int = 0) -> str:
        """Submit a shell command with a time limit of one minute, and return the job's id."""
        arguments = ["sbatch", "--parsable", "--time=1", "--output=/dev/null", *options, f"--wrap={command}"]
        return self.run_client(*arguments, user_id=user_id).stdout.strip()

    def query_jobs(self, field: str, states: str = "all") -> dict[str, str]:
        """Return one field of `squeue --Format` by job id, for every array task and heterogeneous component."""
        options = ["--noheader", "--array", f"--states={states}", f"--Format=JobArrayID:|,{field}:"]
        return dict(line.split("|", 1) for line in self.run_client("squeue", *options).stdout.splitlines())

    def list_reservations(self) -> list[str]:
        """Return a line of `scontrol show reservation` for each reservation."""
        output = self.run_client("scontrol", "--oneliner", "show", "reservation").stdout
        return [line for line in output.splitlines() if line.startswith("ReservationName=")]

    def pop_updates(self) -> list[str]:
        """Return the calls through `environment`, since the previous call of this method, that were not queries."""
        path = self.directory / "calls.log"
        path.touch()
        lines = path.read_text().splitlines()
        path.unlink()
        return [line for line in lines if re.match(r"sbatch|scancel|srun|scontrol (?!(-\S+ )*show)", line)]


def _build_configuration(directory: Path) -> str:
    settings = {
        "ClusterName": f"test{secrets.token_hex(4)}",  # the controller's lock is per cluster name
        "SlurmctldHost": "localhost(127.0.0.1)",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "AuthInfo": f"socket={directory}/munge.socket",
        "SlurmUser": "root",
        "StateSaveLocation": directory / "state",
        "SlurmctldPidFile": directory / "slurmctld.pid",
        "SlurmdPidFile": directory / "%n.pid",
        "SlurmdSpoolDir": directory / "spool-%n",
        "SlurmdParameters": "config_overrides",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "PriorityType": "priority/multifactor",
        "PriorityWeightAge": 1000,
        "MaxJobCount": 20_000,
        "MaxArraySize": 10_001,
        "MinJobAge": 3600,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    # The last node is larger, so Slurm underestimates the node count of a job that requests only tasks.
    lines += [
        f"NodeName=n{index} NodeHostname=localhost NodeAddr=127.0.0.1 Port={7000 + index} "
        f"CPUs={4 if index == NODE_COUNT else 2}"
        for index in range(1, NODE_COUNT + 1)
    ]
    return "\n".join([*lines, "PartitionName=main Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE", ""])


@contextmanager
def create_directory() -> Iterator[Path]:
    """Create a temporary directory that any user may read, with a path short enough for a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="joulery-slurm-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextmanager
def start_cluster(directory: Path, setup_directory: Path, *, has_fast_scheduler: bool = True) -> Iterator[SlurmCluster]:
    """Run a cluster in `directory`, with the files that `joulery control --setup` wrote to `setup_directory`.

    With `has_fast_scheduler`, Slurm schedules every second, as jobs of seconds require.
    """
    (directory / "bin").mkdir(exist_ok=True)
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    (directory / "munge.key").chmod(0o400)
    shutil.copy(setup_directory / "job_submit.lua", directory)
    configuration = _build_configuration(directory) + (setup_directory / "slurm.conf").read_text()
    if has_fast_scheduler:  # Slurm reads only one SchedulerParameters line
        configuration = configuration.replace("\nSchedulerParameters=", f"\nSchedulerParameters={_FAST_SCHEDULER},")
    (directory / "slurm.conf").write_text(configuration)
    log_path = directory / "daemons.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [*_UNSHARE, "bash", "-c", _INIT_SCRIPT],
            env={"PATH": _SYSTEM_PATH, "SLURM_CONF": str(directory / "slurm.conf")},
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            wait_until(lambda: (directory / "started").exists() or process.poll() is not None, "slurmctld")
            if process.poll() is not None:
                raise RuntimeError(f"the daemons exited with {process.returncode}: {log_path.read_text()}")
            cluster = SlurmCluster(directory, process.pid)
            query = ("sinfo", "--noheader", "--states=idle", "--format=%D")
            wait_until(lambda: cluster.run_client(*query).stdout.strip() == str(NODE_COUNT), "idle nodes")
            yield cluster
        finally:
            if not (directory / "started").exists():
                process.kill()  # the init script is not yet reading its standard input
