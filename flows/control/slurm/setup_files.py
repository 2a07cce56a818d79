"""The Slurm configuration that `joulery control --setup` writes for an administrator to review."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from flows.control.slurm.state import LICENSE_NAME, PRIORITY_BASE, Device
from flows.errors import InputError
from optim.control.problem import MAX_PRIORITY


@dataclass(frozen=True)
class SetupSettings:
    """The values in the configuration. Watts are licence watts: power above that of idle nodes.

    Attributes:
        total_w: The count of the licence.
        node_w: The watts that a job is charged for each node at submission: the most that a node can draw.
        node_count: The number of nodes in the cluster.
        directory: The absolute path of the directory that holds the prolog and the epilog on every node.
        device: What a device cap applies to.
        initial_hold_s: How long a new batch job waits for the controller to select its begin time. 0 disables deferral.
    """

    total_w: int
    node_w: int
    node_count: int
    directory: Path
    device: Device
    initial_hold_s: int = 0


def build_setup_files(settings: SetupSettings) -> dict[str, str]:
    """Return the text of slurm.conf (the lines to add), job_submit.lua, prolog and epilog, by file name.

    Raises:
        InputError: slurm.conf cannot express `settings.directory`.
    """
    directory = str(settings.directory)
    if not directory.isprintable() or re.search(r'["#\\*?\[]', directory):
        problem = 'slurm.conf cannot name a path with a control character or any of "#\\*?[. Choose another directory.'
        raise InputError(problem, file=directory)
    script = render_node_script(settings.device, is_hook=True)
    files = {name: _render_template(name, **vars(settings)) for name in ("slurm.conf", "job_submit.lua")}
    return files | {"prolog": script, "epilog": script}


@cache
def render_node_script(device: Device, *, is_hook: bool) -> str:
    """Return the script that sets a node's device limit from the markers of its jobs.

    Args:
        device: What the limit applies to.
        is_hook: Whether it runs as the prolog or the epilog, where a nonzero exit status would drain the node.
    """
    return _render_template("node_script.sh", device=device, is_hook=is_hook)


def _render_template(name: str, **values: Any) -> str:
    loader = ChoiceLoader([PackageLoader("flows.control.slurm"), PackageLoader("flows.workloads.batch")])
    templates = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    constants = {"license_name": LICENSE_NAME, "priority_base": PRIORITY_BASE, "max_priority": MAX_PRIORITY}
    return templates.get_template(name).render(values, **constants)
