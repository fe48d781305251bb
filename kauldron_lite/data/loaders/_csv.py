"""Finds the table in delimited text.

Arrow parses its rows. Python's `csv`, which is slower but knows line numbers, finds the header,
locates mistakes and rewrites an untidy file for Arrow.
"""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from kauldron_lite._errors import UserError, brief
from kauldron_lite.data.loaders import _layout
from kauldron_lite.data.loaders._cells import Column, settle_marks
from kauldron_lite.data.loaders._files import HEAD_BYTES, Warn
from kauldron_lite.data.loaders._layout import Header, MisfitError, Record
from kauldron_lite.data.loaders._rows import is_blank, parse, parse_if_tidy

_PLAIN_TYPES = ("int64", "double", "bool")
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
    *,
    delimiter: str | None,
    quotes: bool | None,
    header: Header,
    skip_lines: Collection[int] | None,
    as_text: bool,
    warn: Warn,
) -> list[Column]:
    """The cells of each column: text, or plain numbers and booleans where there is no doubt.

    Raises UnicodeDecodeError unless the rows are UTF-8.
    """
    if delimiter == "whitespace":
        word = re.compile(rb'"(?:[^"]++|"")*+"(?!\S)|\S+' if quotes is not False else rb"\S+")
        lines = (b"\t".join(word.findall(line)) for line in bytes(data).splitlines())
        data, delimiter = memoryview(b"\n".join(lines)), "\t"
    text = _Text(data, delimiter or ",", quotes is not False, header, skip_lines, as_text, warn)
    if not delimiter:
        samples = {sep: text.sample(sep) for sep in "\t;|,"}
        text.sep = _layout.choose_delimiter(samples, header, warn)
    return text.columns() if quotes is not None else _with_or_without_quotes(text)


def _with_or_without_quotes(text: "_Text") -> list[Column]:
    """CSV wraps values in quotes, and so do spreadsheets in TSV. Other writers of TSV never do."""

    def plain() -> list[Column] | None:
        with contextlib.suppress(UserError):
            columns = dataclasses.replace(text, quotes=False).columns()
            return None if any(column.name.startswith('"') for column in columns) else columns
        return None

    try:
        quoted = text.columns()
    except MisfitError as error:
        if text.sep != "\t" or not (columns := plain()):
            raise
        doubt = f"{str(error).partition(':')[0]}: A quote does not wrap a whole value."
    else:
        if not (place := _value_like_rows(quoted, text.sep)) or not (columns := plain()):
            return quoted
        if len(columns) > 1 and any(map(_is_less_tidy, columns, quoted)):
            return quoted
        doubt = f"{place}: Quotes wrap several lines, and each of them could be a row."
        if text.sep != "\t" or len(columns) == 1:
            text.warn(f"{doubt} They are read as one value. Set quotes=False if not, else True.")
            return quoted
    text.warn(f"{doubt} So quotes are read as text. Set quotes=False to be sure, or True.")
    return columns


def _is_less_tidy(column: Column, other: Column) -> bool:
    """Whether it has words where the other has numbers, or blanks that the other lacks."""
    is_plain, was_plain = (x.cells.type in _PLAIN_TYPES for x in (column, other))
    blanks, before = (pc.sum(is_blank(x.cells)).as_py() for x in (column, other))
    return (was_plain and not is_plain) or blanks > before


def _value_like_rows(columns: list[Column], sep: str) -> str | None:
    """The place of a column's first value of several lines, if it starts and ends as rows would."""
    for number, column in enumerate(columns):
        if column.cells.type not in _PLAIN_TYPES:
            words = (getattr(chunk, "dictionary", chunk) for chunk in column.cells.chunks)
            long = (x.filter(pc.match_substring_regex(x, "[\r\n]")) for x in words)
            if value := next((x[0] for x in long if len(x)), None):
                first, *_, last = re.split("[\r\n]", value.as_py())
                if (first.count(sep), last.count(sep)) == (len(columns) - 1 - number, number):
                    row = pc.index(column.cells.cast("string"), value).as_py()
                    return f"{column.place(row)}, column {column.name!r}"
    return None


@dataclasses.dataclass
class _Text:
    """One way to read the data."""

    data: memoryview
    sep: str
    quotes: bool
    header: Header
    skip_lines: Collection[int] | None
    as_text: bool
    warn: Warn

    def sample(self, sep: str) -> list[Record]:
        return _layout.first_records(self._head, sep, self._skip, quotes=self.quotes)

    def columns(self) -> list[Column]:
        data, sep, quotes, sample = self.data, self.sep, self.quotes, self.sample(self.sep)
        top, names = _layout.find_header(sample, self.header)
        if len(names) == 1:  # Then a blank line is a missing value, except at the end.
            data = memoryview(bytes(data).rstrip())

        def rows() -> Iterator[Record]:
            text = _unpad_quotes(str(data, "utf-8"), sep) if quotes else str(data, "utf-8")
            records = _layout.records(text, sep, self._skip, quotes=quotes, strict=True)
            return (r for r in records if r[0] > top and (any(r[1]) or len(names) == 1))

        @_cells_of_any_length()  # A column calls it later, for its errors.
        def line_of(row: int) -> int:
            return next(itertools.islice(rows(), row, None))[0]

        below = {line: cells for line, cells in sample if line > top and any(cells)}
        first_rows = list(below.values())
        marks = settle_marks([cell for cells in first_rows for cell in cells], sep)
        lines = re.finditer(rb"[^\r\n]*(\r\n?|\n)?", data)
        body = data[sum(len(line[0]) for line in itertools.islice(lines, top)) :]
        table, texts = None, ["string"] * len(names)
        if not self.skip_lines:
            types = _layout.guess_types(first_rows, len(names), marks.get(".") == ".")
            if types != texts and not self.as_text:
                table = parse_if_tidy(body, sep, types, quotes=quotes)
            table = table or parse_if_tidy(body, sep, texts, quotes=quotes)
        table = table or parse(self._rewrite(rows(), len(names)), ",", texts, quotes=True)
        if self.skip_lines is None or self.skip_lines:
            self._require_examples(table, names, first_rows, line_of)

        advice = ""
        if _layout.starts_with_units(first_rows) and (len(names) > 1 or top + 1 in below):
            advice = f"If this line holds units or more names, set {self._skipping(min(below))}."
        columns = []
        for number, (name, cells) in enumerate(zip(names, table.columns, strict=True), 1):
            if name or not pc.all(is_blank(cells)).as_py():
                if not name and number > 1:  # pandas and R leave the first column unnamed.
                    raise UserError(
                        f"line {top}: Column {number} has no name. Name it, or set header."
                    )
                column = Column(name or "unnamed", cells, lambda row: f"line {line_of(row)}")
                columns.append(dataclasses.replace(column, marks=marks, first_row_advice=advice))
        return columns

    @functools.cached_property
    def _head(self) -> str:
        return str(self.data[:HEAD_BYTES], "utf-8", "ignore")  # It may end inside a letter.

    @functools.cached_property
    def _skip(self) -> set[int]:
        above = range(self.header if isinstance(self.header, int) else 0)
        return {*(self.skip_lines or ()), *above}

    def _skipping(self, line: int) -> str:
        return f"skip_lines={sorted({*(self.skip_lines or ()), line})}"

    def _require_examples(
        self,
        table: pa.Table,
        names: list[str],
        rows: list[list[str]],
        line_of: Callable[[int], int],
    ) -> None:
        """Refuses a row that sums up the others, or repeats the header among numbers."""

        def doubt(row: int, problem: str) -> str:
            keep = "" if self.skip_lines else ", or skip_lines=[] if it is an example"
            return f"line {(line := line_of(row))}: {problem} Set {self._skipping(line)}{keep}."

        last = str(table[0][-1].as_py()).strip()
        if not self.skip_lines and re.fullmatch(r"(?i)((grand )?totals?|summe|gesamt):?", last):
            raise UserError(doubt(len(table) - 1, f"{last!r} looks like a row of totals."))
        if len(names) == 1 or any(kind != "string" for kind in table.schema.types):
            return
        same = functools.reduce(pc.and_, map(pc.equal, table.columns, names))
        if (row := pc.index(same, True).as_py()) >= 0:
            message = doubt(row, "This row holds the columns' names.")
            others = [cells for cells in rows if cells != names] or [names]
            types = functools.partial(_layout.guess_types, width=len(names), has_points=True)
            if types(others) != types([names, *others]):
                raise UserError(message)
            self.warn(message)

    def _rewrite(self, rows: Iterable[Record], width: int) -> bytes:
        """The rows as a tidy CSV. Empty cells may trail, as many as in the first row."""
        text, first = io.StringIO(), None
        writer = csv.writer(text)
        for line, cells in rows:
            if len(cells) not in (first or len(cells), width) or (
                len(cells) < width or any(cells[width:])
            ):
                other = "header or delimiter" if first else f"header={line} if it has the names"
                raise MisfitError(
                    f"line {line}: The header names {width} columns, but this row has "
                    f"{len(cells)}: {brief(cells)}. Fix it, or set {self._skipping(line)}, "
                    f"or {other}."
                )
            first = first or len(cells)
            writer.writerow(cells[:width])
        if first is None:
            raise UserError("It holds a header but no rows.")
        return text.getvalue().encode()


def _unpad_quotes(text: str, sep: str) -> str:
    quoted = rf'((?<![^{re.escape(sep)}\r\n]) *"(?:[^"]++|"")*+") *'
    return re.sub(quoted, r"\1", text) if '" ' in text else text
