"""The commodity hardware profile against its cited source."""

import csv
import gzip
import tomllib
from pathlib import Path
from statistics import median

from simcore.hardware import ServerType, SwitchType

PROFILE = tomllib.loads((Path(__file__).parents[2] / "data/profiles/commodity.toml").read_text())


def test_server_has_the_medians_of_recent_two_socket_specpower_results(shared):
    with gzip.open(shared / "data/caps/specpower_2026.csv.gz", "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["Chips"] == "2" and int(row["Published"][-4:]) >= 2023]
    columns = ("# Cores", "avg. watts @ active idle", "avg. watts @ 100%")
    expected = [median(float(row[column].replace(",", "")) for row in rows) for column in columns]
    server = ServerType(**PROFILE["server_types"]["server"])
    assert [server.cores, server.idle_w, server.peak_w] == expected


def test_switch_power_is_constant():
    switches = [SwitchType(**PROFILE["switch_types"][name]) for name in ("edge", "aggregation", "core")]
    assert [(switch.port_w, switch.card_wake_w, switch.chassis_wake_w) for switch in switches] == [(0, 0, 0)] * 3
