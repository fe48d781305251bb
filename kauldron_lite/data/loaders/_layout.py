"""What the first rows of delimited text tell: its delimiter, its header and its types."""

import collections
import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders._cells import MISSING, NUMBER
from kauldron_lite.data.loaders._files import Warn

Record = tuple[int, list[str]]  # The line where a row starts, and its cells.
Header = int | Sequence[str] | None
_PLAIN = {"bool": "(?i)true|false", "int64": r"-?\d+", "double": r"-?\d+\.?\d*([eE][-+]?\d+)?"}
_is_number = re.compile(NUMBER).fullmatch


class MisfitError(UserError):
    """A line that makes no row of the table."""


def records(
    text: str, sep: str, skip: Collection[int], *, quotes: bool, strict: bool
) -> Iterator[Record]:
    lines = (line[1] + "\n" for line in re.finditer(r"(?!\Z)([^\r\n]*)(\r\n?|\n)?", text))
    reader = csv.reader(
        lines,
        delimiter=sep,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if line not in skip:
                yield line, [cell.strip() for cell in cells] or [""]
            line = reader.line_num + 1
    except csv.Error:
        raise MisfitError(
            f"line {line}: A quote opens a value but does not close it. Put the whole value in "
            "quotes, and double those inside it. If quotes are part of the text, set quotes=False."
        ) from None


def first_records(head: str, sep: str, skip: Collection[int], *, quotes: bool) -> list[Record]:
    return list(itertools.islice(records(head, sep, skip, quotes=quotes, strict=False), 100))


def choose_delimiter(samples: dict[str, list[Record]], header: Header, warn: Warn) -> str:
    """The first of those that explain their sample best. A tie is not settled in silence."""
    scores = {sep: _agreement(sep, sample, header) for sep, sample in samples.items()}
    sep, *rivals = (sep for sep in scores if scores[sep] == max(scores.values()))
    if not scores[sep][0]:
        _look_for_spaces(samples[sep], header, warn)
    elif rivals and sep != "\t":
        numbers = {
            sep: sum(bool(_is_number(cell)) for _, cells in sample for cell in cells)
            for sep, sample in samples.items()
        }
        rival = max(rivals, key=numbers.__getitem__)
        line = next(line for line, cells in samples[sep] if any(cells[1:]))
        doubt = f"line {line}: Both {sep!r} and {rival!r} split the rows evenly."
        if numbers[rival] > numbers[sep]:
            raise UserError(f"{doubt} Set delimiter={rival!r} or delimiter={sep!r}.")
        warn(f"{doubt} They are split at {sep!r}. Set delimiter to be sure.")
    return sep


def find_header(sample: list[Record], header: Header) -> tuple[int, list[str]]:
    """The last line before the data, and the names of the columns."""
    if not (filled := [record for record in sample if any(record[1])]):
        raise UserError("It holds no rows.")
    if header is not None and not isinstance(header, int):
        return filled[0][0] - 1, list(header)
    line, names = filled[0] if header else _below_titles(sample, filled)
    if not header and (number := next(filter(_is_number, names), None)):
        raise UserError(
            f"line {line}: Can {number!r} be the name of a column? If so, set header={line}. "
            "If the file has no header, set header to a list of names."
        )
    if line > filled[0][0]:
        logging.getLogger(__name__).info("The table's header is taken to be line %d.", line)
    end = line + sum(name.count("\n") for name in names)
    return end, names[: max(i for i, name in enumerate(names, 1) if name)]


def guess_types(rows: list[list[str]], width: int, has_points: bool) -> list[str]:
    def guess(column: int) -> str:
        for kind, pattern in _PLAIN.items():
            if all(len(row) == width and re.fullmatch(pattern, row[column]) for row in rows):
                return kind if kind != "double" or has_points else "string"
        return "string"

    return list(map(guess, range(width)))


def starts_with_units(rows: list[list[str]]) -> bool:
    """Whether the first row has no number, and a word above a number or else only dashes."""
    if len(rows) < 2 or any(map(_is_number, rows[0])):
        return False
    words = [not re.fullmatch(MISSING, cell) for cell in rows[0]]
    above_numbers = (word and _is_number(x) for word, x in zip(words, rows[1], strict=False))
    return any(above_numbers) or (len(words) > 1 and not any(words))


def _usual_width(sample: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, leaving titles aside, and how many rows have it."""
    widths = [len(cells) for _, cells in sample if any(cells[1:])]
    return collections.Counter(widths).most_common(1)[0] if widths else (1, 0)


def _agreement(sep: str, sample: list[Record], header: Header) -> tuple[int, bool]:
    """How well `sep` explains the sample. One that splits under half of the rows does not."""
    width, count = _usual_width(sample)
    if not count or 2 * count < sum(any(cells) for _, cells in sample):
        return 0, sep == ","
    return count, isinstance(header, Collection) and len(header) == width


def _look_for_spaces(sample: list[Record], header: Header, warn: Warn) -> None:
    """Says so if what looks like one column may be several, with spaces between them."""
    lines = [(line, ",".join(cells)) for line, cells in sample if cells[0][:1] not in ("", "#")]
    rows = [text.split() for _, text in lines]
    if len(rows) < 2 or len(set(map(len, rows))) > 1 or (width := len(rows[0])) == 1:
        return
    if isinstance(header, Collection) and len(header) != width:
        return
    is_aligned = any("  " in text for _, text in lines)
    has_numbers = any(all(map(_is_number, words)) for words in zip(*rows[1:], strict=True))
    doubt = (
        f"line {lines[0][0]}: Each line has {width} words. Set delimiter='whitespace' if they are "
        "columns, or delimiter=',' if they are one."
    )
    if isinstance(header, Collection) or (is_aligned and has_numbers):
        raise UserError(doubt)
    if is_aligned or has_numbers:
        warn(doubt)


def _below_titles(sample: list[Record], filled: list[Record]) -> Record:
    """A title is a lone cell, or a short row that is a comment or has a blank row below it."""
    width, count = _usual_width(sample)
    blank = {line for line, cells in sample if not any(cells)}
    for line, cells in filled if 2 * count >= len(filled) or count > 1 else ():
        set_apart = cells[0].startswith("#") or line + 1 in blank
        if any(cells[1:]) and not (len(cells) < width and set_apart):
            return line, cells
    return filled[0]
