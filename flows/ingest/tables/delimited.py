"""Parses delimited text, either all columns or a subset."""

import csv
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flows.errors import InputError
from flows.formatting import format_count
from flows.ingest.files import is_gzipped, open_text
from flows.ingest.tables import limits
from flows.ingest.tables.layout import check_unique_names, find_layout, make_csv_reader

HEAD_ROWS = 200
_HEAD_BYTES = 1 << 16
_MIN_HEAD_LINES = 5
_BATCH_CELLS = 500_000

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))


class DelimitedFile:
    """A delimited text file whose layout is detected on construction and whose rows are parsed on demand."""

    def __init__(self, path: Path, expected_names: Collection[str]) -> None:
        self.path, self.stats = path, limits.scan_file(path)
        lines = self._read_head_lines()
        line_sizes = [len(line.encode()) for line in lines]
        lines[0] = lines[0].removeprefix("\ufeff")
        self.layout = layout = find_layout(path, lines, expected_names)
        limits.check_shape(path, self.stats.line_count - layout.skipped_lines, layout.width)
        self.names = self._build_column_names()
        self.units = {
            name: unit.strip("()[] ")
            for name, unit in zip(self.names, layout.units or (), strict=False)
            if unit.strip("()[]- ")
        }
        titles = f"{path.name}: {len(layout.titles)} row(s) above the header were taken as titles."
        self.notes = [titles] if layout.titles else []
        # Tools that align columns with spaces repeat their header on every page.
        header_lines = lines[: layout.skipped_lines] if layout.separator == " " else []
        self._header_rows = list(make_csv_reader(header_lines, layout.separator))
        self.head = self._build_batch(
            [*filter(self._is_data_row, make_csv_reader(lines[layout.skipped_lines :], layout.separator))]
        )
        self._data_offset = sum(line_sizes[: layout.skipped_lines])
        self._row_count: int | None = None

    def read_all(self) -> pa.Table:
        """Parse every column as text, skipping blank rows."""
        parsed = self.read_columns(dict.fromkeys(self.names, pa.string()))
        table = self._read_by_row() if parsed is None else _drop_blank_rows(parsed)
        self.check_row_count(len(table))
        return table

    def read_columns(self, types: Mapping[str, pa.DataType]) -> pa.Table | None:
        """Parse the columns in `types`. Return None if a row has the wrong width or a cell has the wrong type."""
        if self.layout.separator == " ":  # Arrow would split consecutive spaces into empty cells
            return None
        for allow_newlines in (
            (False, True) if self.stats.quote_count else (False,)
        ):  # allowing newlines in cells is slower
            with suppress(pa.ArrowInvalid):
                parsed = self._parse_with_arrow(types, allow_newlines)
                # Arrow reads the rest of the file into a cell whose quote is not closed.
                return None if self.stats.quote_count % 2 and len(parsed) != self._data_line_count else parsed
        return None

    def check_row_count(self, row_count: int) -> None:
        """Raise `InputError` if an earlier pass found a different `row_count`."""
        if self._row_count not in (None, row_count):
            raise InputError(
                f"The row count changed from {self._row_count:,} to {row_count:,} during reading. Read a copy.",
                file=self.path,
            )
        self._row_count = row_count

    def format_row_location(self, row: int) -> str:
        """Return the line on which data row `row` starts, such as "line 7"."""
        if self._row_count == self._data_line_count:
            return f"line {self.layout.skipped_lines + row + 1}"
        return f"line {next(islice(self._iter_records(), row, None))[0]}"

    @property
    def _data_line_count(self) -> int:
        return self.stats.line_count - self.layout.skipped_lines

    def _read_head_lines(self) -> list[str]:
        lines, size = list[str](), 0
        with open_text(self.path, "utf-8") as file:  # keeps any byte order mark, which counts towards offsets
            for line in file:
                lines.append(line)
                size += len(line)
                if len(lines) == HEAD_ROWS or (size > _HEAD_BYTES and len(lines) >= _MIN_HEAD_LINES):
                    break
        return lines

    def _build_column_names(self) -> list[str]:
        header_cells = [*(self.layout.header or []), *[""] * self.layout.width][: self.layout.width]
        names = [name.strip().strip('"') or str(index + 1) for index, name in enumerate(header_cells)]
        check_unique_names(self.path, names)
        return names

    def _parse_with_arrow(self, types: Mapping[str, pa.DataType], allow_newlines: bool) -> pa.Table:
        separator = self.layout.separator
        with pa.OSFile(str(self.path)) as file:
            # A log that is still growing is read only up to its scanned size.
            is_compressed = is_gzipped(self.path)
            stream = (
                pa.CompressedInputStream(file, "gzip") if is_compressed else file.get_stream(0, self.stats.byte_count)
            )
            stream.read(self._data_offset)
            return pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=self.names, block_size=limits.MAX_LINE_BYTES + 2),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=allow_newlines,
                    invalid_row_handler=lambda row: "error" if row.text.strip(f'{separator} \t"') else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
            )

    def _iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its first line number. This is slow, but accepts rows of any width."""
        with open_text(self.path) as file:
            lines = islice(file, self.layout.skipped_lines, self.stats.line_count)
            reader = make_csv_reader(lines, self.layout.separator, strict=bool(self.stats.quote_count % 2))
            line = self.layout.skipped_lines + 1
            try:
                for row in reader:
                    if self._is_data_row(row):
                        yield line, row
                    line = self.layout.skipped_lines + reader.line_num + 1
            except csv.Error:
                raise InputError(
                    "A quote is not closed. Correct the row.", file=self.path, location=f"line {line}"
                ) from None

    def _read_by_row(self) -> pa.Table:
        """Parse rows individually, because some exports omit trailing empty cells."""
        width, records, batches = len(self.names), self._iter_records(), [self._build_batch([])]
        short_lines: list[int] = []
        while batch := list(islice(records, max(_BATCH_CELLS // width, 1))):
            for line, row in batch:
                if len(row) != width:
                    if _has_content(row[width:]) or (len(row) < width and not short_lines and self._is_truncated(line)):
                        problem = f"{format_count(len(row), 'value')} where the table has {width} columns"
                        raise InputError(
                            f"{problem}. Correct the row, or remove it.", file=self.path, location=f"line {line}"
                        )
                    if len(row) < width:
                        short_lines.append(line)
            batches.append(self._build_batch([row for _, row in batch]))
        if short_lines:
            self.notes.append(
                f"{self.path.name}: the missing last cells of {format_count(len(short_lines), 'short row')} were "
                "taken as "
                f"empty. The first is line {short_lines[0]}."
            )
        return pa.concat_tables(batches)

    def _is_data_row(self, row: list[str]) -> bool:
        return _has_content(row) and row not in self._header_rows

    def _is_truncated(self, line: int) -> bool:
        """Return whether `line` is last and unterminated: a truncated export, possibly in the middle of a number."""
        return line == self.stats.line_count and not self.stats.has_final_newline

    def _build_batch(self, rows: list[list[str]]) -> pa.Table:
        width = len(self.names)
        columns = zip(*(row if len(row) == width else (row + [""] * width)[:width] for row in rows), strict=True)
        arrays = [pa.array(column, pa.string()) for column in columns] or [pa.array([], pa.string())] * width
        return pa.table(arrays, names=self.names)


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    blank = None
    for column in table.columns:
        empty = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))
