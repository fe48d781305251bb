"""Finds the table in delimited text.

Arrow parses its rows. Python's `csv`, which is slower but knows line numbers, finds the header,
locates mistakes and rewrites an untidy file for Arrow.
"""

import collections
import contextlib
import csv
import io
import itertools
import logging
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow.compute as pc

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders._cells import NUMBER, Column, settle_marks
from kauldron_lite.data.loaders._files import HEAD_BYTES
from kauldron_lite.data.loaders._rows import is_blank, parse, parse_if_tidy

_Record = tuple[int, list[str]]  # The line where a row starts, and its cells.
_PLAIN = {"bool": "(?i)true|false", "int64": r"-?\d+", "double": r"-?\d+\.?\d*([eE][-+]?\d+)?"}
_limit_lock = threading.RLock()


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """`csv` has one limit for all its readers, so it is lifted only while ours reads."""
    with _limit_lock:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


@_cells_of_any_length()
def read_csv(
    data: memoryview,
    delimiter: str | None,
    header: int | Sequence[str] | None,
    skip_lines: Collection[int] | None,
    *,
    as_text: bool,
) -> list[Column]:
    """The cells of each column: text, or plain numbers and booleans where there is no doubt.

    Raises UnicodeDecodeError unless the rows are UTF-8.
    """
    skip = {*(skip_lines or ()), *range(header if isinstance(header, int) else 0)}
    head = str(data[:HEAD_BYTES], "utf-8", "ignore")  # It may end inside a letter.
    samples = {
        sep: list(itertools.islice(_records(head, sep, skip, strict=False), 100))
        for sep in delimiter or "\t;|,"
    }
    sep, sample = max(samples.items(), key=lambda pair: _agreement(*pair))
    top, names = _header(sample, header)
    if len(names) == 1:  # Then a blank line is a missing value, except at the end.
        data = memoryview(bytes(data).rstrip())

    def rows() -> Iterator[_Record]:
        records = _records(_unpad_quotes(str(data, "utf-8"), sep), sep, skip, strict=True)
        return (r for r in records if r[0] > top and (any(r[1]) or len(names) == 1))

    @_cells_of_any_length()  # A column calls it later, for its errors.
    def place(row: int) -> str:
        return f"line {next(itertools.islice(rows(), row, None))[0]}"

    below = [cells for line, cells in sample if line > top and any(cells)]
    marks = settle_marks([cell for cells in below for cell in cells], sep)
    lines = re.finditer(rb"[^\r\n]*(\r\n?|\n)?", data)
    body = data[sum(len(line[0]) for line in itertools.islice(lines, top)) :]
    table, texts = None, ["string"] * len(names)
    if not skip_lines:
        types = texts if as_text else _guess_types(below, len(names), marks.get(".") == ".")
        table = parse_if_tidy(body, sep, types) if types != texts else None
        table = table or parse_if_tidy(body, sep, texts)
    table = table or parse(_rewrite(rows(), len(names)), ",", texts)

    last = str(table[0][-1].as_py()).strip()
    if skip_lines is None and re.fullmatch(r"(?i)((grand )?totals?|summe|gesamt):?", last):
        line = place(len(table) - 1)
        raise UserError(
            f"{line}: {last!r} looks like a row of totals. Set skip_lines=[{line.split()[1]}], "
            "or skip_lines=[] if it is an example."
        )
    columns = []
    for number, (name, cells) in enumerate(zip(names, table.columns, strict=True), 1):
        if name or not pc.all(is_blank(cells)).as_py():
            if not name and number > 1:  # pandas and R leave the first column unnamed.
                raise UserError(f"line {top}: Column {number} has no name. Name it, or set header.")
            columns.append(Column(name or "unnamed", cells, place, marks=marks))
    return columns


def _records(text: str, sep: str, skip: Collection[int], *, strict: bool) -> Iterator[_Record]:
    lines = (line[1] + "\n" for line in re.finditer(r"(?!\Z)([^\r\n]*)(\r\n?|\n)?", text))
    reader, line = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if line not in skip:
                yield line, [cell.strip() for cell in cells] or [""]
            line = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"line {line}: A quote opens a value but does not end it. Put the whole value in "
            "quotes, and double those inside it."
        ) from None


def _usual_width(sample: list[_Record]) -> tuple[int, int]:
    """The commonest number of cells, leaving titles aside, and how many rows have it."""
    widths = [len(cells) for _, cells in sample if any(cells[1:])]
    return collections.Counter(widths).most_common(1)[0] if widths else (1, 0)


def _agreement(sep: str, sample: list[_Record]) -> tuple[int, bool]:
    """How well `sep` explains the sample. One that splits under half of the rows does not."""
    count = _usual_width(sample)[1]
    count *= 2 * count >= sum(any(cells) for _, cells in sample)
    return count, not count and sep == ","


def _header(sample: list[_Record], header: int | Sequence[str] | None) -> tuple[int, list[str]]:
    """The last line before the data, and the names of the columns."""
    if not (filled := [record for record in sample if any(record[1])]):
        raise UserError("It holds no rows.")
    if header is not None and not isinstance(header, int):
        return filled[0][0] - 1, list(header)
    line, names = filled[0] if header else _below_titles(sample, filled)
    if not header and (number := next(filter(re.compile(NUMBER).fullmatch, names), None)):
        raise UserError(
            f"line {line}: Can {number!r} be the name of a column? If so, set header={line}. "
            "If the file has no header, set header to a list of names."
        )
    if line > filled[0][0]:
        logging.getLogger(__name__).info("The table's header is taken to be line %d.", line)
    end = line + sum(name.count("\n") for name in names)
    return end, names[: max(i for i, name in enumerate(names, 1) if name)]


def _below_titles(sample: list[_Record], filled: list[_Record]) -> _Record:
    """A title is a lone cell, or a short row that is a comment or has a blank row below it."""
    width, count = _usual_width(sample)
    blank = {line for line, cells in sample if not any(cells)}
    for line, cells in filled if 2 * count >= len(filled) or count > 1 else ():
        set_apart = cells[0].startswith("#") or line + 1 in blank
        if any(cells[1:]) and not (len(cells) < width and set_apart):
            return line, cells
    return filled[0]


def _guess_types(rows: list[list[str]], width: int, has_points: bool) -> list[str]:
    def guess(column: int) -> str:
        for kind, pattern in _PLAIN.items():
            if all(len(row) == width and re.fullmatch(pattern, row[column]) for row in rows):
                return kind if kind != "double" or has_points else "string"
        return "string"

    return list(map(guess, range(width)))


def _unpad_quotes(text: str, sep: str) -> str:
    quoted = rf'((?<![^{re.escape(sep)}\r\n]) *"(?:[^"]++|"")*+") *'
    return re.sub(quoted, r"\1", text) if '" ' in text else text


def _rewrite(rows: Iterable[_Record], width: int) -> bytes:
    """The rows as a tidy CSV. Empty cells may trail, as many as in the first row."""
    text, first = io.StringIO(), None
    writer = csv.writer(text)
    for line, cells in rows:
        first = first or len(cells)
        if len(cells) not in (first, width) or len(cells) < width or any(cells[width:]):
            raise UserError(
                f"line {line}: The header names {width} columns, but this row has {len(cells)}. "
                "Mend it, or set skip_lines, header or delimiter."
            )
        writer.writerow(cells[:width])
    if first is None:
        raise UserError("It holds a header but no rows.")
    return text.getvalue().encode()
