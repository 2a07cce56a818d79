"""Reads and validates the inputs of `[ddc]`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flows.errors import InputError, SettingError, suggest_name, wrap_input_errors
from flows.formatting import format_duration
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.toml import read_toml
from flows.plugins import load_plugins
from flows.records import Record
from flows.settings import parse_settings, profile
from flows.workloads.ddc.config import BUILT_IN_PROFILE, DdcSettings
from flows.workloads.validation_window import DemandInputs, find_start_step
from optim.ddc import AllocationPolicy, Planner
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.ddc.center import Center
from simcore.ddc.profile import Profile

MAX_SERVICE_SECONDS = 2_000_000
MAX_REQUESTS = 500_000_000
MAX_REQUESTS_PER_STEP = 30_000_000
_MAX_DEFAULT_VALIDATION_S = 86_400  # bounds the run time, because every second is simulated


class Traces(Record):
    """The requests in each step, before `scale`."""

    demand: Demand


@dataclass(frozen=True)
class Inputs(DemandInputs[DdcSettings]):
    """The validated problem. `demand` is the requests in each step, before `scale`.

    Attributes:
        planner: The planner of the data center, with the default seed.
        mix: The probability that a request is for a service, as series x services.
        user_policies: The user's allocation policies, by name.
    """

    planner: Planner
    mix: Floats
    user_policies: Mapping[str, AllocationPolicy]

    @cached_property
    def requests(self) -> Floats:
        """The requests after `scale`, with gaps filled, as series x steps."""
        return self.demand.filled * self.settings.scale

    @property
    def workload(self) -> Workload:
        """The arrivals in the validation window, after a warm-up."""
        return self.demand.build_workload(self.start_step, self.settings.scale)

    @property
    def startup_steps(self) -> int:
        """The number of steps that a worker takes to start."""
        return math.ceil(self.planner.center.profile.start_s / self.demand.step_s)

    def collect_notes(self) -> Iterator[str]:
        """Yield what was assumed about the trace and the profile."""
        yield from self.demand.notes
        for name, probabilities in zip(self.planner.center.profile.services, self.mix.T, strict=True):
            if not probabilities.any():
                yield f"The trace has no series for '{name}', which gets no requests."
        yield from self.demand.build_replay_notes(self.start_step)
        if len(self.mix) == 1 < self.mix.shape[1]:
            yield "Each request goes to a service at random, by the services' shares."
        if self.settings.profile == BUILT_IN_PROFILE:
            yield f"The profile {BUILT_IN_PROFILE} assumes its watts, its switch delay and its data sizes."


def read_traces(config: DdcSettings) -> Traces:
    """Read the demand trace and its covariates."""
    return Traces(demand=config.attach_covariates(read_demand(config), config, config.demand))


def load_inputs(config: DdcSettings, traces: Traces) -> Inputs:
    """Build the data center from its profile, and select the validation window.

    Raises:
        InputError: If the profile is invalid, a series matches no service, or the simulation exceeds a size limit.
    """
    config.check_model_file()
    with wrap_input_errors(config.profile):
        center = Center(read_profile(config.profile))
        planner = Planner(center, config.release_after, config.allowance, config.solver_time_limit)
    demand, config = traces.demand, config.resolve_durations(traces.demand.step_s)
    default_step_count = min(demand.step_count // 5, round(_MAX_DEFAULT_VALIDATION_S / demand.step_s))
    start_step = find_start_step(demand, config.validate_last, default_step_count)
    mix, user_policies = _compute_mix(center.profile, demand), load_plugins(config.user_policies)
    inputs = Inputs(config, demand, start_step, center.floor_w, planner, mix, user_policies)
    _check_size(inputs)
    return inputs


def read_profile(source: str | Path) -> Profile:
    """Read the built-in profile that a string names, or the TOML file at a path.

    A file with `base` overrides the built-in profile. Its services and its network layout replace those of the base,
    and its other keys are merged recursively.

    Raises:
        InputError: If the file is missing or invalid.
    """
    if isinstance(source, str):
        return Profile(**profile(source))
    if not source.suffix and not source.exists():
        raise SettingError(
            f"there is no profile '{source.name}'. Use \"{BUILT_IN_PROFILE}\", or a TOML file's path.",
            setting="profile",
        )
    keys = read_toml(source)
    if (base_name := keys.pop("base", None)) not in (None, BUILT_IN_PROFILE):
        raise InputError(f'base is {base_name!r}. Use "{BUILT_IN_PROFILE}", or omit it.', file=source)
    return parse_settings(Profile, _override_built_in_profile(keys) if base_name else keys, str(source))


def _override_built_in_profile(overrides: dict[str, Any]) -> dict[str, Any]:
    base = profile(BUILT_IN_PROFILE)
    if "services" in overrides:
        del base["services"]
    if isinstance(overrides.get("network"), dict) and overrides["network"].keys() & {"switches", "links"}:
        del base["network"]["torus"], base["network"]["pools"]
    return _merge_tables(base, overrides)


def _merge_tables(base: Any, overrides: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(overrides, Mapping):
        return {**base, **{key: _merge_tables(base.get(key), value) for key, value in overrides.items()}}
    return overrides


def _compute_mix(profile: Profile, demand: Demand) -> Floats:
    if len(demand.values) == 1:
        shares = np.array([[service.share for service in profile.services.values()]])
        return shares / shares.sum()
    for name in demand.values:
        if name not in profile.services:
            raise SettingError(
                f"the trace has several series, and no service is named '{name}'. "
                f"{suggest_name(name, profile.services)} Or choose one series with value_column.",
                setting="demand",
            )
    return np.array([[float(series == service) for service in profile.services] for series in demand.values])


def _check_size(inputs: Inputs) -> None:
    settings, step_s, max_duration_s = inputs.settings, inputs.demand.step_s, MAX_SERVICE_SECONDS // inputs.mix.shape[1]
    for key, step_count in [
        ("validate_last", inputs.demand.step_count - inputs.start_step),
        ("horizon", settings.horizon),
    ]:
        if (step_count + 1) * step_s > max_duration_s:
            raise SettingError(
                f"it spans {format_duration(step_count * step_s)}, and these services can be simulated for at most "
                f"{format_duration(max_duration_s)}. Shorten it, or the step.",
                setting=key,
            )
    counts = inputs.requests.sum(axis=0)
    total = max(counts[inputs.start_step :].sum(), counts[-settings.context :].max() * settings.horizon)
    if total > MAX_REQUESTS or counts.max() > MAX_REQUESTS_PER_STEP:
        raise SettingError(
            f"the run would simulate {total:,.0f} requests, with up to {counts.max():,.0f} in a step; the limits are "
            f"{MAX_REQUESTS:,} and {MAX_REQUESTS_PER_STEP:,}. Lower scale, or shorten validate_last."
        )
