"""A site's power as a function of its running jobs, fitted to its meter. SciPy is imported on the first fit."""

from forecast.site_power.evaluation import Drift, Evaluation, detect_drift, evaluate_model
from forecast.site_power.fitting import fit_site_power
from forecast.site_power.model import SitePowerModel
from forecast.site_power.readings import MeterReadings

__all__ = ["Drift", "Evaluation", "MeterReadings", "SitePowerModel", "detect_drift", "evaluate_model", "fit_site_power"]
