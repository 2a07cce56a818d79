"""The features of a job at its submission: its request, the numbers in its name, and the power of similar jobs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forecast.job_power.history import Floats, GroupHistory, History, Ints

REQUEST_COLUMNS = ("nodes", "cores", "gpus", "limit_s", "node_share")
_TOKEN_COUNT = 3  # of words, and of numbers
_WORDS = "^" + "".join(rf"\PL*(?P<word{index}>\pL*)" for index in range(_TOKEN_COUNT))
_NUMBERS = "^" + "".join(rf"\D*(?P<number{index}>\d{{0,15}})\d*" for index in range(_TOKEN_COUNT))
_BASELINE_WINDOW, _LEVEL_WINDOWS, _RESIDUAL_WINDOWS = 50, (3, 50), (1, 4, 16)  # in jobs
_DECAY_S = 86400.0  # the age of a group's last job at which its recent errors count half
_PRIOR_WEIGHT = 0.5  # of the coarser group's estimate, in jobs


class Grouping(NamedTuple):
    """The groups of similar jobs that one model uses, and its baseline: log watts from the means of those groups."""

    groups: list[GroupHistory]
    baseline: Floats


class JobFeatures(NamedTuple):
    """What is known of each job at its submission.

    Attributes:
        request: Columns of its requested resources, and of the numbers in its name.
        new_name: The groups that do not need an earlier job of the same name.
        known_name: Those, and the groups by name.
        name_history: The earlier jobs of the same name.
        peer_history: The earlier jobs that had as much history at their own submission: of the name, only of names
            that differ in their numbers, or of neither. Their errors are alike.
        submit_s: Its submission time.
        end_s: Its end time, which is read only for the jobs in a history.
    """

    request: list[NDArray[np.float32]]
    new_name: Grouping
    known_name: Grouping
    name_history: GroupHistory
    peer_history: GroupHistory
    submit_s: Floats
    end_s: Floats


def build_features(jobs: pd.DataFrame, log_w: Floats, history: History) -> JobFeatures:
    """Group the jobs by their requests and names, and estimate each one's `log_w` from those in its `history`."""
    (name, names), (user, _), (partition, _) = (_encode_labels(jobs, key) for key in ("name", "user", "partition"))
    request = jobs.reindex(columns=list(REQUEST_COLUMNS)).astype(float)
    shape = _combine_codes(
        partition, *(pd.factorize(request[key], use_na_sentinel=False)[0] for key in ("nodes", "cores", "gpus"))
    )
    stem = _encode_strings(pc.replace_substring_regex(names, r"\d+", "0"))[name]
    words = [_encode_strings(word)[name] for word in pc.extract_regex(pc.utf8_lower(names), _WORDS).flatten()]
    numbers = [_parse_numbers(number)[name] for number in pc.extract_regex(names, _NUMBERS).flatten()]
    columns = [values.to_numpy(np.float32) for _, values in request.items()] + numbers
    columns += [(values / request["nodes"].clip(lower=1)).to_numpy(np.float32) for values in numbers]

    def refine_grouping(grouping: Grouping, *group_codes: Ints) -> Grouping:
        """Add groups from coarse to fine, and shrink the mean of each to the estimate before it."""
        groups, baseline = [*grouping.groups], grouping.baseline
        for codes in group_codes:
            groups.append(group := history.group_by(codes))
            baseline = group.compute_mean(log_w, _BASELINE_WINDOW, baseline, _PRIOR_WEIGHT)
        return Grouping(groups, baseline)

    all_jobs = history.group_by(np.zeros(len(jobs), np.int64))
    overall = Grouping([all_jobs, *map(history.group_by, words)], all_jobs.compute_mean(log_w, 1000, 0.0, 1e-12))
    new_name = refine_grouping(overall, shape, user, stem, _combine_codes(stem, user, shape))
    known_name = refine_grouping(new_name, name, _combine_codes(name, user, shape))
    columns = [np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1) for values in columns]
    name_history, stem_history = known_name.groups[-2], new_name.groups[-2]
    peer_history = history.group_by((name_history.counts > 0).astype(np.int64) + (stem_history.counts > 0))
    submit_s, end_s = jobs["submit_s"].to_numpy(float), jobs["end_s"].to_numpy(float)
    return JobFeatures(columns, new_name, known_name, name_history, peer_history, submit_s, end_s)


class GroupFeatures(NamedTuple):
    """Jobs x features: the latest errors of the baseline in each group, and all the inputs of the boosting."""

    residuals: NDArray[np.float32]
    matrix: NDArray[np.float32]


def compute_group_features(
    features: JobFeatures, grouping: Grouping, log_w: Floats, residuals: Floats, rows: Ints
) -> GroupFeatures:
    """Compute the features of `rows`, from the `log_w` and the baseline's `residuals` of the jobs before each."""
    groups, baseline = [group.select_rows(rows) for group in grouping.groups], grouping.baseline[rows]
    residual_count = len(groups) * len(_RESIDUAL_WINDOWS)
    column_count = residual_count + len(groups) * (len(_LEVEL_WINDOWS) + 1) + len(features.request) + 1

    def iter_columns() -> Iterator[NDArray[Any]]:
        weights = [_compute_recency(features, group, rows) for group in groups]
        for group, weight in zip(groups, weights, strict=True):
            yield from (weight * mean for mean in group.iter_means(residuals, _RESIDUAL_WINDOWS, 0.0, 1))
        for group, weight in zip(groups, weights, strict=True):
            recent, usual = group.iter_means(log_w, _LEVEL_WINDOWS, baseline, _PRIOR_WEIGHT)
            yield weight * (recent - baseline)
            yield usual - baseline
            yield group.counts
        yield from (values[rows] for values in features.request)
        yield baseline

    matrix = np.empty((len(rows), column_count), np.float32, order="F")
    for index, values in enumerate(iter_columns()):
        matrix[:, index] = values
    return GroupFeatures(matrix[:, :residual_count], matrix)


def _compute_recency(features: JobFeatures, group: GroupHistory, rows: Ints) -> NDArray[np.float32]:
    """Return a weight that falls from 1 to 0 with the time since the last end in each job's group."""
    age_s = features.submit_s[rows] - features.end_s[group.ordered_jobs[group.stop - 1]]
    return (1 / (1 + np.where(group.counts > 0, age_s, np.inf) / _DECAY_S)).astype(np.float32)


def _encode_labels(jobs: pd.DataFrame, column: str) -> tuple[Ints, pa.Array]:
    """Return each job's code and the distinct labels. A missing column or value is the empty label."""
    values = jobs[column].astype("str").fillna("") if column in jobs else pd.Series("", jobs.index, "str")
    codes, labels = pd.factorize(values)
    return codes, pa.array(labels.to_numpy(object), pa.large_string())


def _encode_strings(strings: pa.Array) -> Ints:
    return strings.dictionary_encode().indices.to_numpy().astype(np.int64)


def _parse_numbers(digits: pa.Array) -> NDArray[np.float32]:
    return pc.cast(pc.if_else(pc.equal(digits, ""), "-1", digits), pa.float32()).to_numpy()


def _combine_codes(codes: Ints, *others: Ints) -> Ints:
    for other in others:
        codes = pd.factorize(codes * (other.max(initial=0) + 1) + other)[0]
    return codes
