"""Builds the budget of a flexible workload from the headroom that the earlier reserves and the later minima leave."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flows.analyses.calibration.result import CalibrationResult
from flows.sections import SectionResult
from flows.site.cost_signals import build_cost_signal
from flows.site.facility import convert_rate
from flows.site.inputs import PowerInputs
from flows.site.load_bounds import bound_it_cap
from flows.site.sharing import compute_share
from flows.site.site_file import ATTRIBUTION, CALIBRATION
from flows.site.workload_power import build_idle_power, extend_power
from flows.workloads.base import BudgetPair, LoadForecast, PowerBudget, ProgramPower, SiteContext, WorkloadResult
from flows.workloads.registry import load_workload_type


def build_site_context(name: str, inputs: PowerInputs, results: Mapping[str, SectionResult]) -> SiteContext:
    """Return what the workload `name` may know of the site, given the `results` of its analyses."""
    timeline, catalogue = inputs.timeline, None
    if ATTRIBUTION in results and load_workload_type(name).own_power_keys:
        catalogue = _extract_catalogue(results[ATTRIBUTION])
    now_s = max(timeline.now_s - timeline.starts_s[name], inputs.windows[name].length_s)
    origin_s = timeline.origin_s + timeline.starts_s[name]
    calibration = result.calibration if isinstance(result := results.get(CALIBRATION), CalibrationResult) else None
    cap_window_s = inputs.settings.cap_window
    return SiteContext(inputs.horizon_s, now_s, cap_window_s, catalogue, timeline.clock, origin_s, calibration)


def apply_forecast_floors(inputs: PowerInputs, forecasts: Mapping[str, LoadForecast]) -> PowerInputs:
    """Return `inputs` with each workload's `floor_w` replaced by its forecast's, if that has one."""
    windows = {
        name: window if (floor_w := forecasts[name].floor_w) is None else window._replace(floor_w=floor_w)
        for name, window in inputs.windows.items()
    }
    is_unchanged = all(windows[name].floor_w == window.floor_w for name, window in inputs.windows.items())
    return inputs if is_unchanged else replace(inputs, windows=windows)  # Prefect links tasks by object identity


def allocate_power(
    name: str,
    inputs: PowerInputs,
    site: SiteContext,
    forecasts: Mapping[str, LoadForecast],
    results: Mapping[str, SectionResult],
) -> PowerBudget:
    """Compute the budget of the flexible workload `name`.

    Args:
        name: The workload.
        inputs: The cap and the time axis.
        site: The workload's context.
        forecasts: The forecast of every workload. One without a result yet keeps the power that it cannot give up.
        results: The results of the sections before it.
    """
    timeline, settings = inputs.timeline, inputs.settings
    headroom = bound_it_cap(inputs, settings.margin)
    for other, window in inputs.windows.items():
        if isinstance(result := results.get(other), WorkloadResult):
            headroom = headroom.map_watts(_subtract_reserve, extend_power(other, result, inputs).reserve)
        elif other != name:
            idle_power = build_idle_power(window.floor_w, forecasts[other].committed_power)
            headroom = headroom.map_watts(_subtract_reserve, idle_power.reserve)
    validation, horizon = headroom.map_watts(lambda headroom_w: np.maximum(headroom_w, inputs.windows[name].floor_w))
    # Work that precedes the validation window only brings the workload into its state at the window's start.
    limit = BudgetPair(validation.shift_origin(timeline.starts_s[name], validation.watts.max()), horizon)
    budget = PowerBudget(site, limit, compute_share(name, limit, inputs, forecasts))
    if not inputs.windows[name].max_delay_s:
        return budget
    price = convert_rate(inputs.price, timeline.starts_s[name]) if inputs.price else None
    return replace(budget, cost_signal=build_cost_signal(name, inputs, forecasts, results), price=price)


def _subtract_reserve(headroom_w: np.ndarray, reserve_w: np.ndarray) -> np.ndarray:
    """Infinite headroom stays infinite, whatever the reserve."""
    return (headroom_w - np.where(np.isinf(headroom_w), 0, reserve_w)).clip(0)


def _extract_catalogue(attribution: SectionResult) -> dict[str, ProgramPower]:
    table = attribution.tables["catalogue.csv"]
    watts = zip(table["program"], table["watts"].clip(0), table.get("node_watts", table["watts"]).clip(0), strict=True)
    return {str(program): ProgramPower(process_w, node_w) for program, process_w, node_w in watts}
