"""Reads and validates the inputs of `[services]` that do not depend on `hardware`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from flows.errors import SettingError
from flows.ingest.formats.demand_grid import Demand
from flows.records import Record
from flows.workloads.services.config import Hardware, ServiceSettings, ServicesSettings
from flows.workloads.services.demand import gather_demand
from flows.workloads.services.hardware import build_cluster, build_service
from flows.workloads.validation_window import DemandInputs, find_start_step
from simcore.system import System

MAX_JOBS = 1_000_000_000
MAX_JOBS_PER_STEP = 30_000_000
MAX_PERIODS = 20_000


class Traces(Record):
    """The demand of all services.

    Attributes:
        demand: The jobs in each step, by service.
        entry_indices: The index of each service's settings among the entries of the section.
    """

    demand: Demand
    entry_indices: dict[str, int]


@dataclass(frozen=True)
class ServicesInputs(DemandInputs[ServicesSettings]):
    """The validated problem. `demand` is the jobs of each service in each step, after `scale`.

    Attributes:
        system: The cluster and its services.
        entries: The settings of each service.
        notes: What the readers assumed, repaired or dropped.
    """

    system: System
    entries: list[ServiceSettings]
    notes: list[str]

    @property
    def period_steps(self) -> int:
        """The length of a planning period. By default a twelfth of the horizon, and at least a minute."""
        period_s = self.settings.period or max(60.0, self.settings.horizon * self.demand.step_s / 12)
        return min(max(round(period_s / self.demand.step_s), 1), self.settings.horizon)

    @cached_property
    def job_durations_s(self) -> list[float]:
        """The minimum duration of a job of each service."""
        return [self.system.compute_min_latency_s(service) for service in range(len(self.demand.values))]

    def get_fields(self) -> dict[str, Any]:
        """Return the fields by name, from which a subclass is constructed."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def read_traces(config: ServicesSettings) -> Traces:
    """Read or generate the demand of every service, and read the covariates."""
    entries = config.list_services()
    demand, entry_indices = gather_demand(entries)
    first_entry = next((entry for entry in entries if entry.demand), entries[0])  # whose time base `demand` has
    demand = config.attach_covariates(demand, first_entry, first_entry.demand)
    return Traces(demand=demand, entry_indices=entry_indices)


def load_common_inputs(config: ServicesSettings, traces: Traces) -> ServicesInputs:
    """Build the cluster and select the validation window.

    Raises:
        InputError: If the hardware is invalid, or the demand exceeds a limit.
    """
    config = config.resolve_durations(traces.demand.step_s)
    config.check_model_file()
    demand, all_entries = traces.demand, config.list_services()
    entries = {name: all_entries[index] for name, index in traces.entry_indices.items()}
    cluster, topology_notes = build_cluster(config)
    services = [build_service(cluster, name, entry) for name, entry in entries.items()]
    try:
        system = System(cluster, services)
    except ValueError as error:
        raise SettingError(f"the services do not fit the cluster: {str(error).removesuffix('.')}.") from error
    # The longer of an hour and four horizons, and at most a fifth of the trace.
    default_step_count = min(max(round(3600 / demand.step_s), 4 * config.horizon), math.ceil(demand.step_count / 5))
    start_step = find_start_step(demand, config.validate_last, default_step_count)
    notes = [*_build_hardware_notes(config), *demand.notes, *topology_notes, *demand.build_replay_notes(start_step)]
    inputs = ServicesInputs(config, demand, start_step, cluster.floor_w, system, list(entries.values()), notes)
    _check_limits(inputs)
    return inputs


def _build_hardware_notes(config: ServicesSettings) -> Iterator[str]:
    hardware = config.selected_hardware
    other: Hardware = "popcorns" if hardware == "commodity" else "commodity"
    if hardware == "popcorns" and not config.hardware:
        keys = ", ".join(config.list_exclusive_keys(hardware))
        yield f'hardware is unset, and "popcorns" was selected because the site uses {keys}. Set hardware to confirm.'
    if keys := ", ".join(config.list_exclusive_keys(other)):
        yield f'Ignored on hardware = "{hardware}": {keys}. Set hardware = "{other}" to apply that.'


def _check_limits(inputs: ServicesInputs) -> None:
    jobs = inputs.demand.filled[:, inputs.start_step :]
    for quantity, count, limit, hint in [
        ("jobs", jobs.sum(), MAX_JOBS, "Lower scale or validate_last"),
        ("jobs in one step", inputs.demand.filled.sum(axis=0).max(), MAX_JOBS_PER_STEP, "Lower scale or step"),
        ("periods", jobs.shape[1] / inputs.period_steps, MAX_PERIODS, "Raise period, or lower validate_last"),
    ]:
        if count > limit:
            raise SettingError(f"the run would have {count:,.0f} {quantity}; the limit is {limit:,}. {hint}.")
