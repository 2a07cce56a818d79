import gzip

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.ingest import files
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.times import TimeFormat

CLEAN = "time,watts\n2027-01-13 10:00:00,1200.5\n2027-01-13 10:01:00,13\n2027-01-14 00:00:00,14\n"
START_S = 1799834400  # date -u -d '2027-01-13 10:00' +%s
SECONDS = [START_S, START_S + 60, START_S + 14 * 3600]
SEMICOLONS = CLEAN.replace(",", ";")


def format_trace(*times):
    return "time,watts\n" + "".join(f"{time},{watts}\n" for time, watts in zip(times, [1200.5, 13, 14], strict=True))


def read_trace(tmp_path, content, name="trace.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, ["time", "watts"])
    times = table.read_times(table.require_column("time"), TimeFormat(**options))
    return times.seconds.tolist(), table.read_numbers(table.require_column("watts", "power"), "W").tolist()


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join(f'"{line}"\n' for line in CLEAN.replace(",", '","').splitlines()),
    "decimal comma": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace("1200.5", "1.200,5"),
    "thousands spaces": SEMICOLONS.replace("1200.5", "1\u00a0200,5"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "letter case": CLEAN.upper(),
    "title rows": "Power, hall 2\nExported,2027-02-01\n\n" + CLEAN,
    "excel separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("13\n", "13\n\n  \n,\n") + ",\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "units row": CLEAN.replace("watts\n", "watts\n-,[W]\n"),
    "unit in the header": "time,Power (kW)\n2027-01-13 10:00,1.2005\n2027-01-13 10:01,0.013\n2027-01-14,0.014\n",
    "units in cells": CLEAN.replace("1200.5", "1.2005 kW").replace(",13\n", ",13000 mW\n"),
    "iso with a zone": format_trace("2027-01-13T11:00:00+01:00", "2027-01-13T12:01:00+02:00", "2027-01-14T00:00:00Z"),
    "day first": format_trace("13/01/2027 10:00", "13/01/2027 10:01", "14/01/2027 00:00"),
    "month first": format_trace("1/13/27 10:00 AM", "1/13/27 10:01 AM", "1/14/27 12:00 AM"),
    "dots": format_trace("13.01.2027 10:00:00", "13.01.2027 10:01:00", "14.01.2027"),
    "month names": format_trace("13 Jan 2027 10:00", "13 Jan 2027 10:01", "14 Jan 2027"),
    "year first with slashes": format_trace(
        "2027/01/13 10:00:00.000", "2027/01/13 10:01:00.000", "2027/01/14 00:00:00.000"
    ),
    "compact": format_trace(202701131000, 202701131001, 202701140000),
    "web server": format_trace(
        "13/Jan/2027:11:00:00 +0100", "13/Jan/2027:11:01:00 +0100", "14/Jan/2027:01:00:00 +0100"
    ),
    "epoch seconds": format_trace(*SECONDS),
    "epoch milliseconds": format_trace(*(1000 * seconds for seconds in SECONDS)),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_file_variant_preserves_values(tmp_path, content):
    seconds, watts = read_trace(tmp_path, content)
    assert seconds == SECONDS
    assert watts == pytest.approx([1200.5, 13, 14])


def test_container_preserves_values(tmp_path):
    frame = pd.DataFrame({"time": pd.to_datetime(SECONDS, unit="s"), "watts": [1200.5, 13, 14]})
    for name, content in [
        ("trace.CSV.GZ", gzip.compress(CLEAN.encode())),
        ("trace.parquet", frame.to_parquet()),
        ("trace.jsonl", frame.to_json(orient="records", lines=True, date_format="iso")),
    ]:
        assert read_trace(tmp_path, content, name) == (SECONDS, [1200.5, 13, 14])


INVALID_FILES = {
    "a word": (CLEAN.replace("\n2", "\n\n2").replace(",13", ",many"), "line 5, column 'watts': 'many' is not a number"),
    "a blank": (CLEAN.replace(",13", ","), "line 3, column 'watts': The empty cell"),
    "infinity": (CLEAN.replace(",13", ",inf"), "line 3.*not a finite number"),
    "a total": (CLEAN + "Total,1227.5\n", "line 5, column 'time': 'Total' is not a time"),
    "a row of words": (CLEAN.replace("13\n", "13\nsee,below\n"), "line 4.*'see' is not a time"),
    "a short row": (CLEAN.replace(",13", ""), "line 3, column 'watts': The empty cell"),
    "a long row": (CLEAN.replace(",13", ",13,5"), "line 3: 3 values where the table has 2"),
    "an export that broke off": (CLEAN + "2027-01-1", "line 5: 1 value where the table has 2"),
    "an open quote": (CLEAN.replace("\n", ",\n").replace("13,", '13,"5 disk'), "line 3: A quote is not closed"),
    "no such day": (CLEAN.replace("01-14", "02-30"), "line 4.*is not a time"),
    "day or month": (format_trace("01/02/2027", "02/02/2027", "03/02/2027"), "line 2.*day_first"),
    "both orders": (format_trace("13/01/2027", "01/14/2027", "01/15/2027"), "line 2.*day_first"),
    "some zones": (format_trace("2027-01-13T10:00Z", "2027-01-13T10:01", "2027-01-13T10:02"), "line 3.*time zone"),
    "a zone's name": (format_trace(*["2027-01-13 10:00 EST"] * 3), "line 2.*is not a time"),
    "serial days": (format_trace(46400.41, 46400.42, 46401), "time_unit"),
    "comma of either kind": ("time;watts\n0;1,200\n1;13\n", "line 2.*decimal comma or thousands"),
    "point of either kind": ("time;watts\n0;1.200\n1;13\n", "line 2.*decimal point or thousands"),
    "two decimal marks": ("time;watts\n0;1,5\n1;1.5\n", "line 3.*different decimal mark"),
    "another quantity": (CLEAN.replace("watts", "watts [kWh]"), "unit is 'kWh'"),
    "milli or mega": (CLEAN.replace("watts", "power_mw"), "milli or mega"),
    "no such column": (CLEAN.replace("watts", "amps"), "no column 'watts' among 'time', 'amps'"),
    "only a header": ("time,watts\n", "no rows"),
    "nothing": ("", "empty"),
    "another encoding": ("# Süd\n".encode("latin-1") + CLEAN.encode(), "line 1.*UTF-8"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"trace\.csv.*{message}"):
        read_trace(tmp_path, content)


def test_options_resolve_ambiguous_times(tmp_path):
    ambiguous = format_trace("01/02/2027", "02/02/2027", "03/02/2027")
    assert np.diff(read_trace(tmp_path, ambiguous, day_first=True)[0]).tolist() == [86400, 86400]
    assert np.diff(read_trace(tmp_path, ambiguous, day_first=False)[0]).tolist() == [31 * 86400, 28 * 86400]
    assert read_trace(tmp_path, format_trace(46400.5, 46400.75, 46401), time_unit="serial")[0][2] == SECONDS[2]
    dst_overlap = format_trace("2026-10-25 02:30", "2026-10-25 02:00", "2026-10-25 02:30")
    assert np.diff(read_trace(tmp_path, dst_overlap, time_zone="Europe/Berlin")[0]).tolist() == [1800, 1800]


def test_min_suffix_of_time_column_means_minutes(tmp_path):
    assert read_trace(tmp_path, "time_min,watts\n0,1\n2,1\n")[0] == [0, 120]


def test_read_bytes_limits_decompressed_size(tmp_path):
    (tmp_path / "big.gz").write_bytes(gzip.compress(bytes(3 << 20)))
    with pytest.raises(InputError, match="limit of 2 MiB"):
        files.read_bytes(tmp_path / "big.gz", 2 << 20)


def test_cap_schedule_shifts_to_origin(tmp_path):
    (tmp_path / "cap.csv").write_text(CLEAN)
    cap = read_cap_schedule(tmp_path / "cap.csv").shift_origin(START_S + 90)
    assert (cap.times_s.tolist(), cap.values.tolist()) == ([0, 14 * 3600 - 90], [13, 14])
    (tmp_path / "cap.csv").write_text("time,watts\n0,5\n0,6\n")
    with pytest.raises(InputError, match=r"line 3.*is duplicated"):
        read_cap_schedule(tmp_path / "cap.csv")
