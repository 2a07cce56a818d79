"""Verifies a replay against the site's physical limits. It shares no code with the engine."""

import numpy as np

from simcore.facility.site import Replay, Site

_RELATIVE_TOLERANCE = 1e-7


class ReplayError(ValueError):
    """A replay violates a physical limit of its site."""


def check_replay(site: Site, replay: Replay) -> None:
    """Verify the power balance, the battery, the solar generation and the export limit.

    The import may exceed the cap only while no solar is curtailed and the battery is empty or at its power limit.

    Raises:
        ReplayError: With the first violated rule and its time.
    """
    battery, times_s = site.battery, replay.times_s
    if times_s[0] != 0 or not (np.diff(times_s) > 0).all():
        raise ReplayError("times_s must start at 0 and increase strictly")
    probes_s = np.unique(np.concatenate([times_s, site.load.times_s, site.solar.times_s, site.cap.times_s]))
    probes_s = probes_s[probes_s < times_s[-1]]
    rows = np.searchsorted(times_s, probes_s, side="right") - 1
    load_w, available_w = site.load.sample_watts(probes_s), site.solar.sample_watts(probes_s)
    solar_w, battery_w, grid_w = replay.solar_w[rows], replay.battery_w[rows], replay.grid_w[rows]
    tolerance_w = _RELATIVE_TOLERANCE * max(site.load.watts.max(), site.solar.watts.max(), battery.power_w) + 1e-6
    tolerance_j = _RELATIVE_TOLERANCE * battery.capacity_j + tolerance_w
    loss_factor = np.where(replay.battery_w > 0, battery.efficiency**0.5, battery.efficiency**-0.5)
    stored_j = battery.initial_j + np.r_[0, np.cumsum(replay.battery_w * loss_factor * np.diff(times_s))]
    is_exhausted = (stored_j[rows] <= battery.min_j + tolerance_j) & (battery_w <= tolerance_w)
    is_exhausted |= battery_w <= tolerance_w - battery.power_w
    rules = {
        "load_w equals the site's load": abs(replay.load_w[rows] - load_w) <= tolerance_w,
        "grid_w equals load_w + battery_w - solar_w": abs(load_w + battery_w - solar_w - grid_w) <= tolerance_w,
        "solar_w + curtailed_w equals the site's solar": abs(solar_w + replay.curtailed_w[rows] - available_w)
        <= tolerance_w,
        "solar_w is between 0 and the site's solar": (solar_w >= -tolerance_w) & (solar_w <= available_w + tolerance_w),
        "the export is within export_limit_w": -grid_w <= site.export_limit_w + tolerance_w,
        "battery_w is within power_w": abs(battery_w) <= battery.power_w + tolerance_w,
        "stored_j integrates battery_w": abs(stored_j - replay.stored_j)[rows + 1] <= tolerance_j,
        "stored_j is at least min_charge": stored_j[rows + 1] >= battery.min_j - tolerance_j,
        "stored_j is within capacity_j": stored_j[rows + 1] <= battery.capacity_j + tolerance_j,
        "the cap holds while it can": (grid_w <= site.cap.sample_watts(probes_s) + tolerance_w)
        | (is_exhausted & (solar_w >= available_w - tolerance_w)),
    }
    for rule, is_satisfied in rules.items():
        if not is_satisfied.all():
            raise ReplayError(f"the replay violates the rule that {rule}, at {probes_s[is_satisfied.argmin()]:g} s")
