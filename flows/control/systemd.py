"""The systemd unit that runs the controller."""

import re
from collections.abc import Sequence

UNIT_FILE = "joulery-control.service"

_UNIT = """\
[Unit]
Description=Joulery power controller for Slurm
After=network-online.target time-sync.target munge.service slurmctld.service
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
# Stopping the controller leaves its reservations and licences in place, so Slurm still holds the cap.
ExecStart={command}
Environment=PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1{environment}
# SIGTERM goes to the controller alone, which finishes the Slurm commands of its cycle.
KillMode=mixed
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def render_unit(command: Sequence[str], environment: Sequence[str] = ()) -> str:
    """Return the unit that runs `command` with the NAME=VALUE pairs in `environment`, each passed literally."""
    return _UNIT.format(
        command=" ".join(_quote_word(word).replace("$", "$$") for word in command),
        environment="".join(f" {_quote_word(pair)}" for pair in environment),
    )


def _quote_word(word: str) -> str:
    """Quote `word` as systemd.syntax(7) describes, and escape the specifier character."""
    if re.fullmatch(r"[\w./=-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'
