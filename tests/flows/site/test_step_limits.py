"""A validation window with too many steps is rejected when the inputs are read."""

import pandas as pd
import pytest

from flows.errors import InputError
from flows.site.config import PowerSettings
from flows.site.inputs import read_power_inputs

BATTERY = {"capacity_kwh": 1, "power_w": 1}


@pytest.mark.parametrize(
    ("accepted_keys", "change", "message"),
    [
        ({"demand_charge": 1, "cap_window": 900}, {"cap_window": 60}, "billing intervals; the limit is 5,000,000"),
        ({"battery": BATTERY}, {"replan_every": 300}, "times; the limit is 250,000"),
    ],
)
def test_ten_years_of_short_steps_are_rejected(tmp_path, accepted_keys, change, message):
    load = pd.DataFrame({"time": pd.date_range("2016-01-01", periods=125, freq="30D"), "watts": 1e5})
    load.to_csv(tmp_path / "load.csv", index=False)
    keys = {"load": tmp_path / "load.csv", "validate_last": "3650d", **accepted_keys}
    read_power_inputs(PowerSettings(**keys), {})
    with pytest.raises(InputError, match=message):
        read_power_inputs(PowerSettings(**keys | change), {})
