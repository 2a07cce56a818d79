"""The public demand traces that the forecast benchmarks run on."""

import numpy as np
import pandas as pd

from benchmarks.common import get_shared_path
from forecast import Series

DAY_AHEAD_STEP_S = 900


def load_traces() -> list[Series]:
    """Load every public demand trace, resampled to a regular grid."""
    directory = get_shared_path("data", "demand")
    twitter = pd.read_csv(directory / "twitter_2021_per_second.csv")["count"]
    azure = pd.read_csv(directory / "AzureLLMInferenceTrace_conv.csv", index_col=0, parse_dates=True)
    mooncake_ms = pd.read_json(
        directory / "mooncake_conversation_trace.jsonl", lines=True, convert_dates=False
    ).timestamp
    return [
        Series("twitter", twitter.to_numpy(float), 1),
        _build_timestamped_series("worldcup", _read_worldcup().resample("60s").mean(), 60),
        _build_timestamped_series("marenostrum", _read_marenostrum().resample("90s").mean(), 90),
        _build_timestamped_series("azure", azure.resample("1s").size(), 1),
        Series("mooncake", np.bincount(mooncake_ms // 1000).astype(float), 1),
    ]


def load_day_ahead_traces() -> list[Series]:
    """Load every public demand and meter series of two weeks or more, as means over `DAY_AHEAD_STEP_S`."""
    readings = {
        "pdu7": _read_google_trace("meter", "google_power2019_cella_pdu7.csv.gz", "measured_power_util"),
        "marenostrum": _read_marenostrum(),
        "pdu6": _read_google_trace("meter", "google_power2019_cella_pdu6.csv.gz", "measured_power_util"),
        "google-usage": _read_google_trace("demand", "google2019_usage_month.csv.gz", "avg_cpu"),
        "worldcup": _read_worldcup(),
    }
    return [
        _build_timestamped_series(name, values.resample(f"{DAY_AHEAD_STEP_S}s").mean(), DAY_AHEAD_STEP_S)
        for name, values in readings.items()
    ]


def _read_google_trace(directory: str, file_name: str, column: str) -> pd.Series:
    """Read a gapless 5-minute trace. The files have no dates, so the first row is dated at the start of May 2019."""
    values = pd.read_csv(get_shared_path("data", directory, file_name))[column]
    return values.set_axis(pd.date_range("2019-05-01", periods=len(values), freq="5min"))


def _read_worldcup() -> pd.Series:
    path = get_shared_path("data", "demand", "worldcup98_per_minute.csv")
    return pd.read_csv(path, index_col=0, parse_dates=True)["count"]


def _read_marenostrum() -> pd.Series:
    path = get_shared_path("data", "demand", "marenostrum3_2015_90s.csv")
    return pd.read_csv(path, header=None, index_col=0, parse_dates=True)[1].astype(float)


def _build_timestamped_series(name: str, values: pd.Series, step_s: float) -> Series:
    return Series(name, values.to_numpy(float), step_s, values.index[0].timestamp())
