"""Reads a CSV, Parquet or Arrow file for table.cpp, and hands its rows on as JSON, a few at a time.

The first request says what to read. Each line that this script prints is followed by one line from the other side:

    =ROWS   JSON objects, with a carriage return for each line that they stand for
    %0.25   how much of the file has been read
    ?       asks for more of a CSV file's text, which comes in hexadecimal, and is empty at the end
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
SEPARATORS = ",;\t|"


class RefusalError(Exception):
    """Its text follows the file's name."""


def exchange(line: str) -> str:
    sys.stdout.buffer.write(line.encode(errors="surrogateescape") + b"\n")
    sys.stdout.buffer.flush()
    return sys.stdin.readline() or sys.exit()


class RequestedBytes(io.RawIOBase):
    """The text of a CSV file. The other side has decompressed it, and converted it from UTF-16."""

    def __init__(self) -> None:
        self.unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.unread = self.unread or memoryview(bytes.fromhex(exchange("?")))
        count = min(len(buffer), len(self.unread))
        buffer[:count], self.unread = self.unread[:count], self.unread[count:]
        return count


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(lines: list[str], separators: str, names: set[str]) -> tuple[str, int, list[str]]:
    """Returns the separator, the number of rows above the header, such as a title, and the header."""
    candidates = []
    for separator in separators:
        rows = list(csv.reader(lines, delimiter=separator))
        widths = Counter(len(cells) for cells in rows if filled(cells))
        for number, cells in enumerate(rows):
            known = len(names & {cell.strip().lower() for cell in cells})
            # Without a known name, the header is the first full row of the table's usual width.
            shape = (0, 0) if known else (widths[len(cells)] * (len(cells) > 1), filled(cells))
            candidates.append(((known, shape, -number, len(cells), widths[len(cells)]), (separator, number, cells)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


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


def csv_rows(names: list[str]) -> Rows:
    csv.field_size_limit(LONGEST_CELL)
    # It reads any line end as LF, and leaves bytes that are not UTF-8 for the other side to refuse.
    text = io.TextIOWrapper(io.BufferedReader(RequestedBytes()), encoding="utf-8", errors="surrogateescape")
    lines = iter(lambda: text.readline(LONGEST_CELL), "")
    start = list(islice(lines, LINES_INSPECTED))
    if not start:
        return
    separators = SEPARATORS
    if start[0].lower().startswith("sep=") and len(start[0].rstrip("\n")) == len("sep=;"):  # Excel's own hint
        separators, start[0] = start[0][4], "\n"
    separator, above, header = find_header(start, separators, {name.lower() for name in names})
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


def parquet_batches(file: io.BufferedReader) -> Iterator[tuple[Any, float]]:
    import pyarrow.parquet

    # These keep memory flat however large a row group is.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    done = 0
    for batch in table.iter_batches(batch_size=128, use_threads=False):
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


def columnar_rows(path: bytes, kind: str) -> Rows:
    number = 0
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - a path may be any bytes
            for batch, progress in parquet_batches(file) if kind == "Parquet" else arrow_batches(file):
                batch.validate(full=True)
                described = (batch.schema.metadata or {}).get(b"huggingface", b"{}")
                features = json.loads(described)["info"]["features"] if b'"Json"' in described else None
                for first in range(0, batch.num_rows, 128):
                    for row in batch.slice(first, 128).to_pylist():
                        number += 1
                        yield number, unpacked(row, features)
                exchange(f"%{progress}")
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
    request = json.loads(sys.stdin.readline())
    try:
        kind = request["kind"]
        send(csv_rows(request["names"]) if kind == "csv" else columnar_rows(bytes.fromhex(request["path"]), kind))
    except (RefusalError, csv.Error) as refusal:
        exchange(f"!{refusal}")
    exchange(".")


main()
