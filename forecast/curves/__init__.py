"""Power and runtime as functions of the power cap, fitted to measured sweeps. SciPy is imported on the first fit."""

from forecast.curves.best import GOALS, best_cap
from forecast.curves.curve import MODELS, QUANTITIES, Curve, Sweep
from forecast.curves.fitting import Fit, fit_curves

__all__ = ["GOALS", "MODELS", "QUANTITIES", "Curve", "Fit", "Sweep", "best_cap", "fit_curves"]
