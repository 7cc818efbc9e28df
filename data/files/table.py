"""Reads a CSV, Parquet or Arrow file for table.cpp, and hands its rows on as JSON, a few at a time.

The first request says what to read. Each line that this script prints is followed by one line from the other side:

    =ROWS   JSON objects, with a carriage return for each line that they stand for
    %0.25   how much of the file has been read
    ?       asks for more of a CSV file's text, or for another file's path. The answer is a count, and on the next
            line so many bytes. It is 0 at the end of the text
    .       there are no more rows
    !TEXT   the file is refused
"""

import csv
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

Rows = Iterator[tuple[int, dict[str, Any]]]  # each with its line

LONGEST_CELL = 64 << 20
LINES_INSPECTED = 200  # for the separator and the header
CHARACTERS_INSPECTED = 4 << 20
MOST_TITLES = 3  # lines above the header of a table of one column
BATCH_BYTES = 16 << 20
SEPARATORS = ",;\t|"


class RefusalError(Exception):
    """Its text follows the file's name."""


def exchange(line: str) -> bytes:
    sys.stdout.buffer.write(line.encode(errors="surrogateescape") + b"\n")
    sys.stdout.buffer.flush()
    return sys.stdin.buffer.readline() or sys.exit()


def request_bytes() -> bytes:
    return sys.stdin.buffer.read(int(exchange("?")) + 1)[:-1]


class RequestedBytes(io.RawIOBase):
    """The text of a CSV file. The other side has decompressed it, and converted it from UTF-16."""

    def __init__(self) -> None:
        self.unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.unread = self.unread or memoryview(request_bytes())
        count = min(len(buffer), len(self.unread))
        buffer[:count], self.unread = self.unread[:count], self.unread[count:]
        return count


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(lines: list[str], separators: str, headers: list[set[str]]) -> tuple[str, int, list[str]]:
    """Returns the separator, the number of rows above the header, such as a title, and the header."""
    candidates = []
    for separator in separators:
        rows = list(csv.reader(lines, delimiter=separator))
        widths = Counter(len(cells) for cells in rows if filled(cells))
        for number, cells in enumerate(rows):
            names = {cell.strip().lower() for cell in cells}
            suffices = any(header <= names for header in headers)
            like_others = widths[len(cells)] * (len(cells) > 1)
            # Without known names, the header is the first full row of the table's usual width.
            shape = (2 * like_others >= sum(widths.values()), 0) if suffices else (like_others, filled(cells))
            candidates.append(((suffices, shape, -number, len(cells), widths[len(cells)]), separator, number, rows))
    _, separator, above, rows = max(candidates, key=lambda candidate: candidate[0])
    check_only_titles_are_above(rows[:above], rows[above])
    return separator, above, rows[above]


def check_only_titles_are_above(rows: list[list[str]], header: list[str]) -> None:
    """A row of data may happen to read like a header. The rows above it must not be lost for that."""
    full = [number for number, cells in enumerate(rows, 1) if filled(cells) >= filled(header)]
    if len(full) > (0 if filled(header) > 1 else MOST_TITLES):
        raise RefusalError(
            f"row {len(rows) + 1} reads like the header, but row {full[0]} above it is as full, and may be the header "
            "too. If it is, say in data.columns which of its columns is which. Otherwise remove it."
        )


def column_names(header: list[str], line: int) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise RefusalError(f"line {line}: has {count} columns named {json.dumps(name)}.")
    return names


def check_width(cells: list[str], header: list[str], line: int, separator: str) -> None:
    counts = (
        f"line {line}: has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, but the header has {len(header)}."
    )
    if filled(cells[len(header) :]):
        raise RefusalError(f"{counts} A cell that holds {json.dumps(separator)} must be in quotes.")
    if filled(header[len(cells) :]):
        raise RefusalError(f"{counts} Is the file cut short, or is this line no row?")


def bounded_lines(text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_CELL), ""), 1):
        if len(line) == LONGEST_CELL:
            raise RefusalError(f"line {number}: the row that starts here does not end within 64 MiB.")
        yield line


def first_lines(lines: Iterator[str]) -> list[str]:
    start: list[str] = []
    size = 0
    while len(start) < LINES_INSPECTED and size < CHARACTERS_INSPECTED and (line := next(lines, "")):
        start.append(line)
        size += len(line)
    return start


def csv_rows(headers: list[list[str]]) -> Rows:
    csv.field_size_limit(LONGEST_CELL)
    # It reads any line end as LF, and leaves bytes that are not UTF-8 for the other side to refuse.
    text = io.TextIOWrapper(io.BufferedReader(RequestedBytes()), encoding="utf-8", errors="surrogateescape")
    lines = bounded_lines(text)
    start = first_lines(lines)
    if not start:
        return
    separators = SEPARATORS
    if start[0].lower().startswith("sep=") and len(start[0].rstrip("\n")) == len("sep=;"):  # Excel's own hint
        separators, start[0] = start[0][4], "\n"
    separator, above, header = find_header(start, separators, [{name.lower() for name in one} for one in headers])
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(chain(start, lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        header = next(islice(reader, above, None))
        columns = column_names(header, reader.line_num)
        line = reader.line_num + 1
        for cells in reader:
            if filled(cells):
                check_width(cells, header, line, separator)
                yield line, dict(zip(columns, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise RefusalError(
            f"line {line}: the row that starts here is not valid CSV ({error}). Is the file cut short? "
            "A quote within a quoted cell must be doubled."
        ) from error


def rows_at_once(batch: Any) -> int:
    """A file's own figures do not tell how large its rows are once they are decoded, so the last rows read must."""
    return max(1, min(128, BATCH_BYTES * batch.num_rows // max(1, batch.nbytes)))


def parquet_batches(file: io.BufferedReader) -> Iterator[tuple[Any, float]]:
    import pyarrow.parquet

    # These keep memory flat however large a row group is.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    done = 0
    for batch in table.iter_batches(batch_size=1, use_threads=False):
        table.reader.set_batch_size(min(rows_at_once(batch), 2 * batch.num_rows))
        done += batch.num_rows
        yield batch, done / table.metadata.num_rows
    if done != table.metadata.num_rows:
        raise ValueError(f"it has {done} of its {table.metadata.num_rows} rows")


def arrow_batches(file: io.BufferedReader) -> Iterator[tuple[Any, float]]:
    import pyarrow.ipc

    size = os.fstat(file.fileno()).st_size
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        for number in range(table.num_record_batches):
            yield table.get_batch(number), number / table.num_record_batches
        return
    # pyarrow takes a stream that is cut between two batches for a whole one.
    if os.pread(file.fileno(), 8, max(0, size - 8)) != b"\xff\xff\xff\xff\0\0\0\0":
        raise ValueError("it lacks the mark that ends a stream")
    for batch in pyarrow.ipc.open_stream(file):
        yield batch, file.tell() / size


def unpacked(value: Any, feature: Any) -> Any:
    """The datasets library stores values of its type Json as text."""
    if value is None or not isinstance(feature, (dict, list)):
        return value
    if isinstance(value, list):
        member = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [unpacked(one, member) for one in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: unpacked(one, feature.get(name)) for name, one in value.items()}
    return json.loads(value) if isinstance(feature, dict) and feature.get("_type") == "Json" else value


def without_filled_nulls(value: Any) -> Any:
    """A struct column gives every row the keys of all rows, as nulls. A call must not get another call's arguments.

    A turn's null content stays, since some templates know a call by it.
    """
    if isinstance(value, list):
        return [without_filled_nulls(member) for member in value]
    if not isinstance(value, dict):
        return value
    return {
        name: without_filled_nulls(member)
        for name, member in value.items()
        if member is not None or (name == "content" and "role" in value)
    }


def columnar_rows(path: bytes, kind: str) -> Rows:
    number = 0
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - a path may be any bytes
            for batch, progress in parquet_batches(file) if kind == "Parquet" else arrow_batches(file):
                batch.validate(full=True)
                described = (batch.schema.metadata or {}).get(b"huggingface", b"{}")
                features = json.loads(described)["info"]["features"] if b'"Json"' in described else None
                nested = [field.name for field in batch.schema if "struct<" in str(field.type)]
                step = rows_at_once(batch)
                for first in range(0, batch.num_rows, step):
                    for row in batch.slice(first, step).to_pylist():
                        number += 1
                        row.update((name, without_filled_nulls(row[name])) for name in nested)
                        yield number, unpacked(row, features)
                exchange(f"%{progress}")
    except MemoryError as error:
        raise RefusalError(f"there is not enough memory to read row {number + 1} and those stored with it.") from error
    except Exception as error:  # pyarrow raises many kinds
        raise RefusalError(f"is no {kind} file, or is damaged or cut short: {' '.join(str(error).split())}") from error


def stand_in(value: Any) -> str:
    """For what JSON has no type for, such as an image or a date."""
    return f"({len(value)} bytes)" if isinstance(value, bytes) else str(value)


def send(rows: Iterable[tuple[int, dict[str, Any]]]) -> None:
    text, at_line, most = "", 1, 0  # the first row goes at once
    for line, row in rows:
        text += "\r" * (line - at_line) + json.dumps(row, ensure_ascii=False, default=stand_in) + "\r"
        at_line = line + 1
        if len(text) > most:
            exchange("=" + text)
            text, most = "", 1 << 18
    if text:
        exchange("=" + text)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    try:
        kind = request["kind"]
        send(csv_rows(request["headers"]) if kind == "csv" else columnar_rows(request_bytes(), kind))
    except (RefusalError, csv.Error) as refusal:
        exchange(f"!{refusal}")
    exchange(".")


main()
