"""A code for a missing value is rejected, because it would dominate a forecast or overflow in the optimizer."""

import pytest

from flows.errors import InputError
from flows.ingest.formats.covariates import read_covariates
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.tariff import read_carbon, read_price
from flows.ingest.tables.times import TimeFormat
from flows.settings import parse_settings
from flows.site.config import PowerSettings

READERS = {
    "price_per_kwh": read_price,
    "carbon_g_per_kwh": read_carbon,
    "temperature": lambda path: read_covariates(path, TimeFormat()),
    "requests": lambda path: read_demand(Trace(demand=path)),
}


@pytest.mark.parametrize("value", ["1e20", "-9.97e36", "1.7e308"])
@pytest.mark.parametrize("column", READERS)
def test_fill_value_in_file_is_located(tmp_path, column, value):
    (path := tmp_path / "series.csv").write_text(f"time,{column}\n0,1\n3600,{value}\n7200,1\n")
    with pytest.raises(InputError, match=rf"line 3, column '{column}'.*limit of 1e\+20"):
        READERS[column](path)


@pytest.mark.parametrize("key", ["price", "carbon", "export_price"])
def test_overflowing_setting_is_rejected(key):
    with pytest.raises(InputError, match=f"{key} is 1e.300. It should be less than or equal to"):
        parse_settings(PowerSettings, {key: 1e300})
