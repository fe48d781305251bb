"""Parses delimited rows with Arrow, and notices the files that Arrow would misread."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_QUOTE, _ZERO = b'"0'


def parse_if_tidy(
    body: memoryview, sep: str, types: Sequence[str], *, quotes: bool
) -> pa.Table | None:
    """The columns in those types, or None if any cell leaves a doubt."""
    has_numbers = bool({"int64", "double"} & set(types))

    def parse_piece(text: np.ndarray) -> pa.Table:
        if (quotes and _has_stray_quote(text, sep)) or (
            has_numbers and _has_leading_zero(text, sep)
        ):
            raise pa.ArrowInvalid
        table = parse(text.data, sep, types, quotes=quotes)
        floats = (cells.to_numpy() for cells in table.columns if cells.type == "double")
        if not all((abs(values) < 2**53).all() for values in floats):  # NaN and inf fail too.
            raise pa.ArrowInvalid
        return table

    with ThreadPoolExecutor(pa.cpu_count()) as pool, contextlib.suppress(pa.ArrowInvalid):
        return pa.concat_tables(pool.map(parse_piece, _pieces(body)))
    return None


def parse(body: bytes | memoryview, sep: str, types: Sequence[str], *, quotes: bool) -> pa.Table:
    """The rows that are not blank. Text beside other types is dictionary-encoded on the way."""
    is_text, width = set(types) == {"string"}, len(types)
    words = {} if is_text else {"string": pa.dictionary(pa.int32(), pa.string())}
    schema = {str(number): words.get(kind, kind) for number, kind in enumerate(types)}
    table = pa.csv.read_csv(
        pa.BufferReader(body),
        pa.csv.ReadOptions(column_names=list(schema), block_size=2**28, use_threads=False),
        pa.csv.ParseOptions(
            delimiter=sep,
            quote_char=quotes and '"',
            newlines_in_values=True,
            ignore_empty_lines=width > 1,
        ),
        pa.csv.ConvertOptions(
            column_types=schema,
            null_values=[],
            true_values=["true", "True", "TRUE"],
            false_values=["false", "False", "FALSE"],
        ),
    )
    if width > 1 and is_text and pc.any(blank := is_blank(table[0])).as_py():
        for cells in table.columns[1:]:
            blank = pc.and_(blank, is_blank(cells))
        table = table.filter(pc.invert(blank))
    return table


def is_blank(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.equal(pc.utf8_trim_whitespace(cells.cast("string")), "")


def _pieces(body: memoryview) -> Iterator[np.ndarray]:
    """Whole rows, about 2 MB at a time. Arrow is slow to cut between rows that may span lines."""
    text, start, quotes = np.frombuffer(body, np.uint8), 0, 0
    for lines in re.finditer(rb"(?s).{1,2000000}[^\n]*\n?", body):
        quotes += int(np.count_nonzero(text[lines.start() : lines.end()] == _QUOTE))
        if quotes % 2 == 0 or lines.end() == len(text):
            yield text[start : (start := lines.end())]


def _has_stray_quote(text: np.ndarray, sep: str) -> bool:
    """Whether a pair of quotes fails to wrap a whole value. Arrow would let it swallow rows."""
    places = np.flatnonzero(text == _QUOTE)
    places[::2] -= 1  # Before an opening quote.
    places[1::2] += 1  # After a closing one.
    neighbours = text.take(places, mode="clip").tobytes()
    return bool(len(places) % 2 or neighbours.translate(None, f'{sep}\r\n"'.encode()))


def _has_leading_zero(text: np.ndarray, sep: str) -> bool:
    """Whether a word starts as 007 or 0x1 does. Arrow would take either for a number."""
    is_edge = (text <= _QUOTE) | (text == ord(sep))  # Spaces and line ends come before the quote.
    found = (text[:-1] == _ZERO) & (text[1:] >= _ZERO) & ~is_edge[1:]
    return bool(found[:1].any() or (found[1:] & is_edge[:-2]).any())
