"""Predicts a job's watts per node at its submission, from the jobs that had ended by then."""

from forecast.job_power.prediction import JobPower, predict_job_power
from forecast.job_power.scoring import JobPowerScore, score_job_power

__all__ = ["JobPower", "JobPowerScore", "predict_job_power", "score_job_power"]
