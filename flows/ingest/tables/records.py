"""Parses the self-describing table formats: Parquet and JSON lines."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError
from flows.ingest.files import MAX_BYTES, check_byte_count, is_gzipped, open_binary, read_bytes
from flows.ingest.tables import limits
from flows.ingest.tables.layout import check_unique_names
from flows.input_file import InputFrame

MAX_DEPTH = 64  # nesting depth of a JSON record
_STRING = re.compile(rb'("[^"\\\n]*(?:\\.[^"\\\n]*)*")(\s*:)?')
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))
_VALUE_BYTES = 8
_BLOCK_BYTES = 1 << 20


def read_parquet(path: Path) -> pa.Table:
    """Read a Parquet file. Limits apply to the decoded size, as a few bytes can encode a billion values."""
    from pyarrow.parquet import ParquetFile, read_metadata

    is_in_memory = is_gzipped(path) or isinstance(path, InputFrame)
    with pa.BufferReader(read_bytes(path)) if is_in_memory else pa.OSFile(str(path)) as source:
        metadata = read_metadata(source)
        limits.check_shape(path, metadata.num_rows, metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(metadata.num_columns)]
        limits.check_shape(path, cell_count=sum(chunk.num_values for chunk in chunks))
        byte_count = sum(max(chunk.total_uncompressed_size, chunk.num_values * _VALUE_BYTES) for chunk in chunks)
        check_byte_count(path, byte_count, MAX_BYTES)
        string_columns = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
        table = ParquetFile(source, metadata=metadata, read_dictionary=sorted(string_columns)).read()
    check_unique_names(path, table.column_names)
    check_byte_count(path, sum(map(_count_decoded_bytes, table.columns)), MAX_BYTES)
    columns = [_decode_column(path, field, column) for field, column in zip(table.schema, table.columns, strict=True)]
    return pa.table(columns, names=table.column_names)


def _count_decoded_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    return sum(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0 for chunk in column.chunks)


def _decode_column(path: Path, field: pa.Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if "pandas.period" in f"{field.type} {field.metadata}":  # stored as integers, which would be misread as seconds
        raise InputError(
            "The values are pandas periods. Convert them with to_timestamp().",
            file=path,
            location=f"column '{field.name}'",
        )
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return column


def read_json_lines(path: Path) -> pa.Table:
    """Read a file with one JSON object per line."""
    from pyarrow.json import ReadOptions, read_json

    _check_records(path, limits.scan_file(path).line_count)
    return read_json(pa.BufferReader(read_bytes(path)), ReadOptions(block_size=limits.MAX_LINE_BYTES + 2))


def _check_records(path: Path, row_count: int) -> None:
    """Limit the key count and nesting depth, because Arrow creates a column per key and recurses into lists."""
    keys = set[bytes]()
    with open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES) + file.readline():
            parts = _STRING.split(block)
            keys.update(text for text, colon in zip(parts[1::3], parts[2::3], strict=True) if colon)
            limits.check_shape(path, row_count, len(keys))
            depth_changes = np.frombuffer(b"".join(parts[::3]).translate(_DEPTH_CHANGE, _NON_BRACKET_BYTES), np.int8)
            if depth_changes.cumsum().max(initial=0) > MAX_DEPTH:
                raise InputError(f"A record is nested deeper than the limit of {MAX_DEPTH}. Flatten it.", file=path)
