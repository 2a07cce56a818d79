"""Input that exceeds a limit is rejected before parsing. Limits that require huge files are lowered."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from flows import InputError
from flows.ingest.tables import limits, records
from flows.ingest.tables.containers import read_table

TEXT = b"a,b\n" + b"1,2\n" * 100


def serialize_parquet(columns):
    pyarrow.parquet.write_table(pa.table(columns), sink := pa.BufferOutputStream(), store_schema=False)
    return sink.getvalue().to_pybytes()


HUNDRED_ROWS = {
    "a.csv": TEXT,
    "a.csv.gz": gzip.compress(TEXT),
    "a.jsonl": b'{"a": 1, "b": 2}\n' * 100,
    "a.parquet": serialize_parquet({"a": [1] * 100, "b": [2] * 100}),
}


def read_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_table(tmp_path / name)


@pytest.mark.parametrize("name", HUNDRED_ROWS)
@pytest.mark.parametrize(("limit", "reached"), [("rows", 100), ("columns", 2), ("cells", 200)])
def test_shape_limits_are_inclusive(tmp_path, monkeypatch, name, limit, reached):
    monkeypatch.setattr(limits, f"MAX_{limit.upper()}", reached)
    assert len(read_content(tmp_path, name, HUNDRED_ROWS[name])) == 100
    monkeypatch.setattr(limits, f"MAX_{limit.upper()}", reached - 1)
    with pytest.raises(InputError, match=f"limit of {reached - 1} {limit}"):
        read_content(tmp_path, name, HUNDRED_ROWS[name])


def test_line_length_limit_is_one_mebibyte(tmp_path):
    line = b"3," + b"x" * (limits.MAX_LINE_BYTES - 2)
    assert read_content(tmp_path, "a.csv", TEXT + line + b"\n4,y\n").read_numbers("a")[-2:].tolist() == [3, 4]
    with pytest.raises(InputError, match=r"line 102.*limit of 1 MiB"):
        read_content(tmp_path, "a.csv", TEXT + line + b"x\n4,y\n")


def test_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 2,048 MiB"):
        read_table(tmp_path / "a.csv")


def test_size_limit_applies_to_decompressed_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(records, "MAX_BYTES", 1 << 20)
    for name, content in [
        ("a.csv.gz", gzip.compress(TEXT * 3000)),
        ("numbers.parquet", serialize_parquet({"a": np.zeros(200_000)})),
        ("text.parquet", serialize_parquet({"a": ["x" * 2000] * 1000})),
    ]:
        assert len(content) < 20_000
        with pytest.raises(InputError, match="limit of 1 MiB"):
            read_content(tmp_path, name, content)


def test_json_depth_and_key_count_are_limited(tmp_path):
    assert len(read_content(tmp_path, "a.jsonl", json.dumps({"a": "[" * 100, "b": [[1]]}).encode())) == 1
    with pytest.raises(InputError, match="nested deeper than the limit of 64"):
        read_content(tmp_path, "a.jsonl", b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    with pytest.raises(InputError, match="limit of 10,000 columns"):
        read_content(tmp_path, "a.jsonl", b"".join(b'{"%d": 1}\n' % key for key in range(10_001)))
