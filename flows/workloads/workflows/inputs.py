"""Reads and validates the inputs of `[workflows]`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from flows.errors import InputError, InsufficientPowerError, SettingError, suggest_name
from flows.formatting import format_count
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.formats.catalogue import read_catalogue
from flows.ingest.formats.schedule import Schedule
from flows.ingest.formats.workflow import read_workflows
from flows.plugins import load_plugins
from flows.records import Record
from flows.workloads.base import ATTRIBUTED, PowerBudget, SiteContext
from flows.workloads.workflows.config import WorkflowSettings
from optim.result import ImpossibleError
from optim.workflow import Problem, VmType, Workflow, WorkflowPolicy
from simcore.steps import CapError, StepPower


class Traces(Record):
    """The workflows by label, and the readers' notes."""

    workflows: dict[str, Workflow]
    notes: list[str]


@dataclass(frozen=True)
class Inputs:
    """The validated inputs.

    Attributes:
        settings: The section's keys.
        task_counts: The number of tasks of each workflow, by label.
        workflow: All workflows, merged in the order of `task_counts`.
        cap: The section's own cap.
        vm_types: Empty until the site's attribution has supplied their power.
        notes: What was assumed or repaired.
        cap_schedule: The rows of the section's cap file.
        user_policies: The user's schedulers, by name.
    """

    settings: WorkflowSettings
    task_counts: Mapping[str, int]
    workflow: Workflow
    cap: StepPower
    vm_types: Sequence[VmType]
    notes: Sequence[str]
    cap_schedule: Schedule | None = None
    user_policies: Mapping[str, WorkflowPolicy] = field(default_factory=dict)

    def align_cap(self, site: SiteContext) -> Inputs:
        """Return the inputs with a dated cap file at its own dates, if the site has dates too."""
        if not (self.cap_schedule and self.cap_schedule.clock.is_dated and site.clock.is_dated):
            return self
        self.cap_schedule.check_zone(site.clock, "the site's traces")
        if self.cap_schedule.times_s[0] > site.origin_s:
            start = site.clock.format_times(site.origin_s).item()
            raise InputError(
                f"it starts after the workflows do, at {start}. Add a row for then.", file=self.settings.cap
            )
        schedule = self.cap_schedule.shift_origin(site.origin_s)
        return replace(self, cap=StepPower(schedule.times_s, schedule.values))

    def compute_max_power_w(self) -> float:
        """Return the power of all VMs that the tasks and the section's own cap can keep busy."""
        vms_w = sum(vm_type.watts * min(vm_type.count or np.inf, len(self.workflow)) for vm_type in self.vm_types)
        return min(vms_w, self.cap.watts.max())

    def build_problem(self, cap: StepPower) -> Problem:
        """Build the scheduling problem under `cap`."""
        bytes_per_s = self.settings.bandwidth_gbps * 1e9 / 8 if self.settings.transfers else np.inf
        return Problem(self.workflow, self.vm_types, cap, bytes_per_s)

    def apply_catalogue(self, watts: Mapping[str, float]) -> Inputs:
        """Return a copy whose VM draws the maximum over the programs, so that the cap holds for any of them."""
        settings = self.settings
        for name in settings.program:
            if name not in watts:
                problem = f"{settings.catalogue} has no program '{name}'. {suggest_name(name, watts)}"
                raise SettingError(problem, setting="program")
        program = max(settings.program or watts, key=watts.__getitem__, default="")
        if not watts.get(program):
            raise SettingError(
                "the maximum power of its programs is 0 W. Set program, or vm_watts.", file=settings.catalogue
            )
        note = f"A VM draws the {watts[program]:g} W that the catalogue gives for '{program}'."
        return replace(self, notes=[*self.notes, note]).apply_vm_watts(watts[program])

    def apply_vm_watts(self, watts: float) -> Inputs:
        """Return a copy with a VM type of `watts`, and multiples of it for the tasks that need more cores."""
        cores, count, notes = self.settings.vm_cores or 1, self.settings.vm_count, [*self.notes]
        multiples = np.unique(-(-self.workflow.cores // cores)).tolist()
        if multiples != [1]:
            tasks = format_count(int((self.workflow.cores > cores).sum()), "task")
            notes.append(
                f"For {tasks} with more cores than a VM's {cores}, a VM with n times the cores draws n x {watts:g} W."
            )
        vm_types = [
            VmType(name=f"vmx{n}" if n > 1 else "vm", watts=n * watts, cores=n * cores, count=count) for n in multiples
        ]
        return replace(self, vm_types=vm_types, notes=notes)


def read_traces(config: WorkflowSettings) -> Traces:
    """Parse the workflow files."""
    workflows, notes = read_workflows(config.workflow, config)
    return Traces(workflows=workflows, notes=notes)


def load_inputs(config: WorkflowSettings, traces: Traces) -> Inputs:
    """Merge the workflows, read the cap and the catalogue, and check that every task fits a VM under the cap."""
    workflows, notes = traces.workflows, [*traces.notes]
    cap_schedule, cap = None, StepPower.constant(np.inf if config.cap_w is None else config.cap_w)
    if config.cap:
        cap_schedule = read_cap_schedule(config.cap, config)
        schedule = cap_schedule.shift_origin(None)
        cap = StepPower(schedule.times_s, schedule.values)
        notes += schedule.notes
    user_policies = load_plugins(config.user_policies)
    with convert_scheduler_errors(config, ValueError):
        merged = Workflow.merge_workflows(workflows) if len(workflows) > 1 else next(iter(workflows.values()))
        task_counts = {label: len(workflow) for label, workflow in workflows.items()}
        inputs = Inputs(config, task_counts, merged, cap, config.vm_type, notes, cap_schedule, user_policies)
        if config.vm_watts:
            inputs = inputs.apply_vm_watts(config.vm_watts)
        elif config.catalogue and config.catalogue != ATTRIBUTED:
            watts, catalogue_notes = read_catalogue(config.catalogue, config)
            inputs = replace(inputs, notes=notes + catalogue_notes).apply_catalogue(watts)
        if inputs.vm_types:
            inputs.build_problem(cap)
    return inputs


@contextmanager
def convert_scheduler_errors(
    settings: WorkflowSettings, error_type: type[Exception], budget: PowerBudget | None = None
) -> Iterator[None]:
    """Convert the scheduler's exceptions of `error_type` to errors for the user.

    Raises:
        InsufficientPowerError: If the problem is infeasible and there is a `budget`.
        SettingError: Otherwise. It names the cap file if the cap is the cause.
    """
    try:
        yield
    except InputError:
        raise
    except error_type as error:
        if budget and isinstance(error, ImpossibleError):
            raise InsufficientPowerError(f"{error}.") from None
        raise SettingError(f"{error}.", file=settings.cap if isinstance(error, CapError) else None) from None
