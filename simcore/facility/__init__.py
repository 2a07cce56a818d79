"""The site behind its meter: a battery and solar panels under setpoints, and the bill."""

from simcore.facility.bill import Bill, compute_bill
from simcore.facility.checker import ReplayError, check_replay
from simcore.facility.simulation import Facility, replay_setpoints
from simcore.facility.site import NO_BATTERY, Battery, Replay, Setpoints, Site
from simcore.facility.tariff import Tariff

__all__ = [
    "NO_BATTERY",
    "Battery",
    "Bill",
    "Facility",
    "Replay",
    "ReplayError",
    "Setpoints",
    "Site",
    "Tariff",
    "check_replay",
    "compute_bill",
    "replay_setpoints",
]
