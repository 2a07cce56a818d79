"""The interface of a section that draws power, and the values that it exchanges with the site."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Final, Literal, NamedTuple

import pandas as pd
from pydantic import BaseModel, Field

from flows.calibration_file import Calibration
from flows.errors import SettingError
from flows.ingest.formats.demand_grid import Demand
from flows.ingest.tables.times import TimeBase
from flows.records import Record
from flows.sections import Context, SectionResult, SectionType
from flows.settings import InputPath
from flows.workloads.advice import Advice
from flows.workloads.deferral import DeferralMetrics
from flows.workloads.exports import ExportContext, Exports
from optim.cost_signal import CostSignal
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers, merge_step_times

ATTRIBUTED: Final = "[attribution]"  # as a catalogue: the one that this site's own attribution computes
CALIBRATED: Final = "[calibration]"  # as a calibration: the one that this site's own section computes
Catalogue = Annotated[Literal["[attribution]"] | InputPath, Field(union_mode="left_to_right")]


class ProgramPower(NamedTuple):
    """A program's watts above idle power: of one process, and of all its processes on one node."""

    process_w: float
    node_w: float


class SimulationWindow(NamedTuple):
    """Where a workload's simulation lies in time, and its minimum power.

    Attributes:
        clock: The time base of its traces.
        origin_s: Its time 0, on `clock`.
        length_s: The time from there to the end of its data; 0 if its inputs have no times.
        floor_w: The IT power that it draws with no work.
        max_duration_s: How long work that starts now may run. The site's horizon is at least this long.
        max_delay_s: How long its work may be deferred. If positive, its budget gets a `CostSignal`.
    """

    clock: TimeBase = TimeBase()
    origin_s: float = 0.0
    length_s: float = 0.0
    floor_w: float = 0.0
    max_duration_s: float = 0.0
    max_delay_s: float = 0.0


class BudgetPair(NamedTuple):
    """IT power in the two parts of a plan.

    Attributes:
        validation: In the backtest, from time 0.
        horizon: In the coming horizon, from now.
    """

    validation: StepPower
    horizon: StepPower

    def map_watts(self, function: Callable[..., Floats], *others: BudgetPair) -> BudgetPair:
        """Apply `function` to the watts of this pair and `others`, in each part."""
        return BudgetPair(*(combine_powers(function, *parts) for parts in zip(self, *others, strict=True)))


@dataclass(frozen=True)
class SiteContext:
    """What a workload's forecast may know of a site with `[power]`. It does not include the cap.

    Attributes:
        horizon_s: The length of the site's plan, from now.
        now_s: Now, on the workload's own time axis. It is after the end of its data if another input is newer.
        cap_window_s: The interval over which the meter averages power; 0 for instantaneous power.
        catalogue: The catalogue of the site's `[attribution]`, for a workload with `own_power_keys`.
        clock: The site's time base.
        origin_s: The workload's time 0 on `clock`.
        calibration: The result of the site's `[calibration]`, if it has one.
    """

    horizon_s: float
    now_s: float = 0.0
    cap_window_s: float = 0.0
    catalogue: Mapping[str, ProgramPower] | None = None
    clock: TimeBase = field(default_factory=TimeBase)
    origin_s: float = 0.0
    calibration: Calibration | None = None


@dataclass(frozen=True)
class PowerBudget:
    """What the site allows a workload. An inflexible workload gets no limit.

    Attributes:
        site: The same context as its forecast had.
        limit: The most IT power that it may draw. The validation counts from the workload's own time 0.
        share: The part of `limit` that it keeps to, if it can still work within that. None stands for all of it.
        cost_signal: What work is deferred by, from the workload's own time 0. Its last row is issued at about now.
        price: The true price of a kWh, from the workload's own time 0. It scores the deferral, and no planner reads it.
    """

    site: SiteContext
    limit: BudgetPair = field(default_factory=lambda: BudgetPair(StepPower.constant(), StepPower.constant()))
    share: BudgetPair | None = None
    cost_signal: CostSignal | None = None
    price: StepPower | None = None


class FlexibleLoad(NamedTuple):
    """A flexible workload's IT power if no work is deferred. Each value depends only on earlier data.

    Attributes:
        minimum: The power that it cannot give up.
        expected: The mean power.
        upper: A power that it rarely exceeds.
        deferrable: The part of `expected` whose energy may be deferred by up to `LoadForecast.max_delay_s`.
    """

    minimum: BudgetPair
    expected: BudgetPair
    upper: BudgetPair
    deferrable: BudgetPair


class LoadForecast(Record):
    """A workload's forecast. A subclass adds what its planner needs.

    Attributes:
        committed_power: For a flexible workload, the IT power from now on if it starts no more work. None stands for
            its `floor_w`.
        floor_w: Replaces `SimulationWindow.floor_w`, if that depends on the site's analyses.
        model: The saved form of the model that made the forecast.
        flexible_load: For a flexible workload in a site with `[power]`. The validation counts from its own time 0.
        max_delay_s: How long its work may be deferred.
    """

    committed_power: StepPower | None = None
    floor_w: float | None = None
    model: bytes | None = None
    flexible_load: FlexibleLoad | None = None
    max_delay_s: float = 0.0


class PowerHistory(Record):
    """An inflexible workload's IT power before its simulation, estimated from its trace.

    Attributes:
        duration_s: The time from the start of the trace, which is time 0 here, to the start of the simulation.
        plan: The mean power under the plan.
        baseline: The mean power under business as usual.
        upper: An upper bound on the metered power under the plan.
    """

    duration_s: float
    plan: StepPower
    baseline: StepPower
    upper: StepPower


class RunningWork(NamedTuple):
    """Work that has started and cannot be stopped.

    Attributes:
        label: Its name in a message, such as "job 900 (big)".
        power_w: The IT power of the hardware that it holds.
        end_s: When it will have ended at the latest, from now.
    """

    label: str
    power_w: float
    end_s: float


class PowerReservation(Record):
    """A workload's answer to its `PowerBudget`.

    Attributes:
        reserve: The IT power to withhold from later workloads. Each part is known at its own time 0. For an inflexible
            workload it bounds the metered power at the upper forecast.
        baseline_power: The IT power under business as usual. It ends with 0 W.
        unscheduled_work: Why work was left undone for lack of power, which fails the verdict.
        history: For an inflexible workload, its power before time 0.
        horizon_power: For a flexible workload, the most IT power that its exports allow from now on, including
            `running_work`. None stands for `reserve.horizon`.
        running_work: For a flexible workload, what is running now.
        max_power_w: For a flexible workload, the most IT power that it could draw with no cap.
        baseline_label: The policy behind `baseline_power`, if it is not the workload's `baseline_label`.
        upper_power: For a calibrated flexible workload, the upper bound of the result's `power`. It ends with 0 W.
        rest_w: For a calibrated flexible workload, its mean IT power with no work. Its `floor_w` is the bound of that.
    """

    reserve: BudgetPair
    baseline_power: StepPower
    unscheduled_work: str = ""
    history: PowerHistory | None = None
    horizon_power: StepPower | None = None
    running_work: list[RunningWork] = []
    max_power_w: float = math.inf
    baseline_label: str = ""
    upper_power: StepPower | None = None
    rest_w: float | None = None


class WorkloadResult(SectionResult):
    """What a workload computed.

    Attributes:
        power: The simulated IT power under the plan. It ends with 0 W.
        cap: The limit that it was held to, if any.
        reservation: Set if it had a budget.
        violations: How the plan breaks the section's own cap or objective. Each fails the run, also without `[power]`.
        model_error: The mean absolute error of its power model against the meter, as a fraction. None if uncalibrated.
        simulator_saving: If business as usual is a recorded schedule, the fraction of its energy that a simulation
            with no plan already saves. It is the simulator's error.
        deferral: The effect of `max_delay`, if it had a cost signal.
    """

    power: StepPower
    cap: StepPower | None = None
    reservation: PowerReservation | None = None
    violations: list[str] = []
    model_error: float | None = None
    simulator_saving: float | None = None
    deferral: DeferralMetrics | None = None


class WorkloadType[
    Config: BaseModel,
    Traces: Record,
    Inputs,
    Forecast: LoadForecast,
    Plan,
    Simulations,
    Result: WorkloadResult,
](SectionType[Config, Traces, Inputs, Result]):
    """A workload. The runner calls its methods in the order in which they are declared.

    `budget` is None in a site without `[power]`, and for a workload that runs alone.

    Attributes:
        label: Its short name in the site's charts and tables.
        baseline_label: The policy that stands for business as usual.
        is_flexible: Whether its work can wait. Inflexible workloads are planned first, and never held back.
        own_power_keys: The keys that give its watts. If it has such keys and none is set, it gets the catalogue of the
            site's `[attribution]`.
        export_files: Every file that `build_exports` may return.
    """

    label: ClassVar[str]
    baseline_label: ClassVar[str]
    is_flexible: ClassVar[bool]
    own_power_keys: ClassVar[frozenset[str]] = frozenset()
    export_files: ClassVar[Sequence[str]] = ()

    @abstractmethod
    def get_window(self, inputs: Inputs) -> SimulationWindow:
        """Return where its simulation lies in time."""

    def can_use_battery_credit(self, config: Config) -> bool:
        """Return whether the battery's credit reaches whatever enforces its limit. If not, the site grants none."""
        return True

    def get_demand(self, inputs: Inputs) -> Demand | None:
        """Return the demand that its forecast.csv predicts, against which the previous run's forecast is scored."""
        return None

    @abstractmethod
    def forecast_load(self, inputs: Inputs, site: SiteContext | None, context: Context) -> Forecast:
        """Forecast from the past alone. `site` is None without `[power]`. The result is cached."""

    @abstractmethod
    def optimize_plan(self, inputs: Inputs, forecast: Forecast, budget: PowerBudget | None, seed: int) -> Plan:
        """Decide the setpoints for the validation and the coming horizon.

        Raises:
            InsufficientPowerError: If no work fits within `budget`. `simulate_policies` may raise it too.
        """

    @abstractmethod
    def simulate_policies(self, inputs: Inputs, plan: Plan, seed: int) -> Simulations:
        """Simulate the plan and the policies that it is compared with."""

    @abstractmethod
    def build_result(self, inputs: Inputs, forecast: Forecast, plan: Plan, simulations: Simulations) -> Result:
        """Reduce everything to data, which is cached. It has a reservation if the plan had a budget."""

    def build_advice(self, result: Result) -> Advice:
        """Describe a result, with or without a reservation, for the overview and the site's section."""
        return Advice()

    def describe_shortfalls(self, result: Result, available: BudgetPair) -> list[str]:
        """Describe the demand of an inflexible workload that `available` cannot serve, if the site exceeds its cap.

        `available` is the IT power that the cap leaves it with all flexible work stopped.
        """
        return []

    def build_exports(self, result: Result, context: ExportContext) -> Exports:
        """Build the files and metrics that carry the plan out."""
        return Exports()


def get_site_catalogue(site: SiteContext | None) -> Mapping[str, ProgramPower]:
    """Return the watts of each program from the site's own attribution.

    Raises:
        SettingError: If the site has no `[power]` or no `[attribution]`.
    """
    if not site or site.catalogue is None:
        raise SettingError("only a site with [power] and [attribution] has its own. Name a file.", setting="catalogue")
    return site.catalogue


def build_power_table(power: StepPower, cap: StepPower, end_s: float) -> pd.DataFrame:
    """Build a workload's power.csv up to `end_s`. Each row holds until the next."""
    times_s = merge_step_times([cap, power])
    times_s = times_s[times_s <= end_s]
    return pd.DataFrame({"time_s": times_s, "cap_w": cap.sample_watts(times_s), "total_w": power.sample_watts(times_s)})
