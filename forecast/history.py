"""The split of a series into a training set and a validation set, and the models that it can support."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from forecast.covariates import add_covariate_statistics
from forecast.daily import MAX_STEPS, find_day_steps
from forecast.grid import sample_stratified
from forecast.profile import Profile, tune_profile
from forecast.series import Indexes, Series
from forecast.settings import Settings
from forecast.windows import Examples, make_examples

VALIDATION_FRACTION = 0.15
MAX_KNOWN_STEPS = 250_000  # older values are not used for training
# The minimum history, in windows of context + horizon steps. The models are in ascending order of training cost.
MIN_WINDOWS_BY_MODEL = {"linear": 2, "boosting": 4, "tft": 4}
MIN_ADAPTIVE_DAYS = 3
MIN_STEPS_PER_WINDOW = 50
MIN_STEPS_FOR_VALIDATION = 48  # with fewer known steps, the moving average is used without model selection


@dataclass(frozen=True)
class History:
    """The training data of one series."""

    series: Series
    settings: Settings
    known_names: tuple[str, ...] = ()  # the covariates of all series that are trained together
    observed_names: tuple[str, ...] = ()

    @cached_property
    def known_steps(self) -> Indexes:
        """The steps that have a value. Origins are sampled from these, so gaps count toward neither set."""
        return np.flatnonzero(~np.isnan(self.series.values))[-MAX_KNOWN_STEPS:]

    @cached_property
    def validation_start(self) -> int:
        """The first step of the validation set, or the length of the series if it is too short to have one."""
        if len(self.known_steps) < MIN_STEPS_FOR_VALIDATION:
            return len(self.series.values)
        return int(self.known_steps[int(len(self.known_steps) * (1 - VALIDATION_FRACTION))])

    @cached_property
    def training_steps(self) -> Indexes:
        """The known steps before the validation set."""
        return self.known_steps[self.known_steps < self.validation_start]

    @cached_property
    def profile(self) -> Profile:
        """The profile, tuned on the training and validation sets together."""
        start = self.known_steps[0] if len(self.known_steps) else 0
        profile = tune_profile(self.series.values[start:], self.series.step_s, self.settings)
        return add_covariate_statistics(profile, self.series, self.known_names, self.observed_names)

    def get_invalid_model_reason(self, model: str) -> str | None:
        """Return the reason why forcing `model` is invalid for this series, or None if it is valid."""
        if model != "adaptive":
            window_steps = max(MIN_STEPS_PER_WINDOW, self.settings.context + self.settings.horizon)
            min_steps = MIN_WINDOWS_BY_MODEL["linear" if model in self.settings.user_models else model] * window_steps
        elif not (min_steps := MIN_ADAPTIVE_DAYS * find_day_steps(self.series.step_s, self.settings.horizon)):
            return (
                f"it needs a horizon from 6 hours to {MAX_STEPS} steps, "
                "and a step from 1 minute to 3 hours that divides a day"
            )
        if len(self.known_steps) < min_steps:
            return f"it has {len(self.known_steps)} known steps and needs {min_steps}"
        return "its demand is flat" if self.profile.noise == 0 else None

    def get_skip_reason(self, model: str) -> str | None:
        """Return the reason why `model` cannot be trained on this series, or None if it can."""
        if reason := self.get_invalid_model_reason(model):
            return reason
        if not np.ptp(self.series.values[self.training_steps]):
            return f"its demand is flat before the last {VALIDATION_FRACTION:.0%}, which is held out"
        return None

    def sample_training_origins(self, max_count: int) -> Indexes:
        """Sample at most `max_count` origins from the training set, after a warm-up."""
        warmup_steps = min(self.settings.context, len(self.known_steps) // 3)
        return sample_stratified(self.training_steps[max(2, warmup_steps) :], max_count)

    def sample_validation_origins(self, max_count: int) -> Indexes:
        """Sample at most `max_count` origins from the validation set."""
        return sample_stratified(self.known_steps[len(self.training_steps) :], max_count)

    def make_training_examples(self, max_count: int) -> Examples:
        """Make at most `max_count` examples, whose targets are NaN from the start of the validation set."""
        truncated = self.series.before(self.validation_start)
        return make_examples(truncated, self.sample_training_origins(max_count), self.profile, self.settings)

    def make_validation_examples(self, max_count: int) -> Examples:
        """Make at most `max_count` examples with origins in the validation set."""
        return make_examples(self.series, self.sample_validation_origins(max_count), self.profile, self.settings)
