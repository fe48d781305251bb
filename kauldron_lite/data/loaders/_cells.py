"""Turns a column's cells into an array, or says which cell cannot be read."""

import contextlib
import dataclasses
import numbers
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders._files import Warn

_GROUPS = " '\u2019\u00a0\u202f"
_NUMBERS = {  # By decimal mark. The other mark, a space or an apostrophe may group thousands.
    mark: rf"[-+−]?(([1-9]\d?\d?([{other}{_GROUPS}]\d\d\d)+|\d+)(\{mark}\d*)?|\{mark}\d+)"
    r"([eE][-+]?\d+)?"
    for mark, other in (".,", ",.")
}
NUMBER = f"({_NUMBERS['.']}|{_NUMBERS[',']})"
_QUANTITY = rf"[-($€£¥ ]*{NUMBER}([-)]|[ \xa0]?[%$€£]|[ \xa0][\pL°/²³]{{1,4}})?"
MISSING = r"(?i)|-|\?|#?n/?a|-?nan|null|none|<na>"


def settle_marks(sample: Sequence[str], delimiter: str) -> dict[str, str]:
    """The decimal mark to assume for 1.234 and for 1,234, where a file's other numbers tell."""
    fits = {tuple(m for m in ".," if re.fullmatch(_NUMBERS[m], cell)) for cell in sample}
    point, comma = (".",) in fits, (",",) in fits
    if point != comma and (point or delimiter != ","):
        return dict.fromkeys(".,", "." if point else ",")
    return {} if comma or delimiter == ";" else {".": "."}


@dataclasses.dataclass(frozen=True)
class Column:
    """A column as its file has it.

    Attributes:
        cells: An Arrow array.
        place: Names a row, as "line 7".
        is_typed: Whether the file has types, as JSON and Parquet do. Then its strings are exact.
        is_text: Whether the file says that all of them are strings.
        decimal: The decimal mark, if the file's types decide it.
        first_row_advice: What to do about a first row that seems to be no example.
        fault: Why it cannot be read, which matters only if it is wanted.
    """

    name: str
    cells: Any
    place: Callable[[int], str]
    is_typed: bool = False
    is_text: bool = False
    decimal: str | None = None
    marks: Mapping[str, str] = dataclasses.field(default_factory=lambda: {".": "."})
    first_row_advice: str = ""
    fault: str = ""

    @classmethod
    def typed(cls, name: str, cells: Any, place: Callable[[int], str]) -> "Column":
        """A column whose Arrow type is the file's own."""
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        is_text = bool(re.fullmatch(r"(large_)?(string|binary)(_view)?", str(cells.type)))
        return cls(name, cells, place, True, is_text, None if is_text else ".")

    def refuse(self, bad: np.ndarray, problem: str) -> NoReturn:
        """Raises an error about the first of the `bad` rows."""
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
        row, count = int(rows[0]), len(rows)
        cell, more = self.cells[row].as_py(), f" {count:,} rows are like it." if count > 1 else ""
        shown = "The value" if cell in (None, "") else repr(cell)[:60]
        if row == 0 and self.first_row_advice:
            problem = f"{problem.partition(' Fix it')[0]} {self.first_row_advice}"
        raise UserError(f"{self.place(row)}, column {self.name!r}: {shown} {problem}{more}")

    def hint(self, *kinds: str) -> str:
        return f"types={{{self.name!r}: {' or '.join(map(repr, kinds))}}}"

    def read(
        self, kind: str | None, fill: Any, markers: Collection[Any], decimal: str | None
    ) -> np.ndarray:
        """The values, of type `kind` if there is one, with `fill` for blanks and `markers`."""
        if self.fault:
            raise UserError(f"{self.fault} Fix it, or leave it out with columns.")
        if hasattr(self.cells.type, "value_field") and not pa.types.is_map(self.cells.type):
            return self._read_lists(kind, fill, markers, decimal)
        decimal, words = self.decimal or decimal, [x for x in markers if isinstance(x, str)]
        if not (kind or self.is_text or words) and (plain := self._plain(decimal)) is not None:
            values, missing = plain, np.isnan(plain)
        else:
            values, missing = self._parse(kind or ("str" if self.is_text else None), words, decimal)
        for number in (x for x in markers if not isinstance(x, str)):
            missing = missing | (values == (str(number) if values.dtype == object else number))
        if missing.any():
            values = self._filled(values, missing, kind, fill)
        if not kind and values.dtype == np.float64 and all(map(_are_whole, (values[:9], values))):
            self.require_float32(values)
        return values

    def warn_of_unfilled(self, values: np.ndarray, fill: Any, warn: Warn) -> None:
        """`NA` among words may be a word, such as the code of Namibia, so `fill` leaves it."""
        like = re.compile(MISSING).fullmatch
        if words := sorted(word for word in set(values.flat) if word != fill and like(word)):
            row = np.argwhere(values == words[0])[0, 0]
            warn(
                f"{self.place(int(row))}, column {self.name!r}: {words[0]!r} is read as text, so "
                f"it is not filled. Set missing={{{self.name!r}: {words}}} to fill it, or "
                f"missing={{{self.name!r}: []}} to keep it."
            )

    def _filled(
        self, values: np.ndarray, missing: np.ndarray, kind: str | None, fill: Any
    ) -> np.ndarray:
        if fill is None:
            self.refuse(missing, f"is missing. Give one with fill={{{self.name!r}: ...}}.")
        if not kind and isinstance(fill, str) and missing.all():
            values = values.astype(object)
        if not kind and isinstance(fill, float) and values.dtype.kind in "iu":
            self.require_float32(values)
            values = values.astype(np.float64)
        if isinstance(fill, str) != (values.dtype == object):
            self.refuse(missing, f"is missing, and {fill!r} is not of the column's type.")
        if values.dtype.kind in "iub" and not isinstance(fill, numbers.Integral):
            self.refuse(missing, f"is missing. To fill in {fill}, set {self.hint('float')}.")
        if not _holds(values.dtype, fill):
            self.refuse(missing, f"is missing, and {fill} does not fit its type, {values.dtype}.")
        return np.where(missing, np.array(fill, values.dtype), values)

    def require_float32(self, whole_numbers: np.ndarray) -> None:
        """They may be IDs, which rounding would merge."""
        with np.errstate(over="ignore", invalid="ignore"):
            lost = whole_numbers.astype(np.float32).astype(whole_numbers.dtype) != whole_numbers
        if (lost := lost & ~np.isnan(whole_numbers)).any():
            self.refuse(
                lost,
                f"would be rounded in float32. Allow that with {self.hint('float')}, or keep the "
                "column on its own as 'int' or 'str'.",
            )

    def _read_lists(self, *options: Any) -> np.ndarray:
        lengths = pc.list_value_length(self.cells).fill_null(0).to_numpy()
        if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
            self.refuse(odd, "is empty, or not as long as the first list.")
        cells, width = pc.list_flatten(self.cells), int(lengths[0])
        flat = Column.typed(self.name, cells, lambda i: self.place(i // width))
        values = flat.read(*options)
        return values.reshape(-1, width, *values.shape[1:])

    def _plain(self, decimal: str | None) -> np.ndarray | None:
        """The values, if they are numbers that need no second look. This is the fast path."""
        cells = self.cells
        if (pa.types.is_integer(cells.type) or cells.type == "bool") and not cells.null_count:
            return _to_numpy(cells)
        if pa.types.is_floating(cells.type):
            return None if np.isinf(values := _to_numpy(cells)).any() else values
        if cells.type != "string" or cells.null_count:
            return None
        has_points = (decimal or self.marks.get(".")) == "."
        for dtype in ("int64", "float64") if has_points else ("int64",):
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:100].cast(dtype)  # A cast that fails is slow, so a few cells go first.
                values = _to_numpy(cells.cast(dtype))
                zero_led = pc.and_(pc.greater_equal(cells, "00"), pc.less(cells, "1"))  # 007, 0x1
                exact = max(-float(values.min()), values.max()) < 2**53
                odd = pc.or_(zero_led, pc.starts_with(cells, "+"))  # To Arrow, +3 is a float.
                return values if exact and not pc.any(odd).as_py() else None
        return None

    def _parse(
        self, kind: str | None, markers: list[str], decimal: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values, and where they are missing. Each distinct cell is looked at once."""
        is_encoded = pa.types.is_dictionary(self.cells.type)
        try:
            cells = self.cells if is_encoded else self.cells.cast("string").fill_null("")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise UserError(
                f"column {self.name!r}: Its values, of the type {self.cells.type}, are neither "
                "numbers nor text. Leave it out with columns, or read the file with kd.data.py."
            ) from None
        encoded = cells.dictionary_encode().combine_chunks()
        words = pc.utf8_trim_whitespace(encoded.dictionary)
        rows = encoded.indices.to_numpy()
        written = encoded.dictionary if self.is_typed else words
        marked = pc.is_in(written, pa.array(markers, pa.string())).to_numpy(zero_copy_only=False)
        missing = _mask(words, MISSING) | marked

        def mostly(pattern: str) -> bool:
            found = _mask(words, pattern)
            return bool(found.any()) and any(
                2 * np.count_nonzero(found[these]) >= np.count_nonzero(~missing[these])
                for these in (slice(None), rows)
            )

        def refuse(bad: np.ndarray, problem: str) -> None:
            if (bad & ~missing).any():
                self.refuse((bad & ~missing)[rows], problem)

        is_id = not kind and _mask(words, r"0\d+(\.\d+)?").any()
        if kind == "bool" or (not kind and mostly("(?i)true|false") and not mostly(_QUANTITY)):
            known = _mask(words, "(?i)true|false" + "|0|1" * bool(kind))
            refuse(~known, f"is not true or false. Fix it, or set {self.hint('str')}.")
            return _mask(words, "(?i)true|1")[rows], missing[rows]
        if kind == "str" or is_id or not (kind or missing.all() or mostly(_QUANTITY)):
            if self.is_typed:
                is_null = _to_numpy(self.cells.is_null(nan_is_null=True))
                return np.array(written.to_pylist(), object)[rows], marked[rows] | is_null
            words = pc.replace_substring_regex(words, "\r\n?", "\n")
            texts = [
                unicodedata.normalize("NFC", w).replace("\xa0", " ") for w in words.to_pylist()
            ]
            return np.array(texts, object)[rows], (_mask(words, "") | marked)[rows]
        words = pc.if_else(missing, "0", words)
        return self._numbers(words, kind, decimal, refuse)[rows], missing[rows]

    def _numbers(
        self, words: pa.Array, kind: str | None, decimal: str | None, refuse: Callable[..., None]
    ) -> np.ndarray:
        fits = {mark: _mask(words, _NUMBERS[mark]) for mark in decimal or ".,"}
        mark = max(fits, key=lambda mark: fits[mark].sum())
        refuse(~fits[mark], f"is not a number. Fix it, or set {self.hint('str')}.")
        if not decimal and fits["."].all() and fits[","].all():
            for written in ".,":
                if (unclear := _mask(words, rf".*\{written}.*")).any():
                    if written not in self.marks:
                        refuse(unclear, "can be read in two ways. Set decimal='.' or ','.")
                    mark = self.marks[written]
        words = pc.replace_substring_regex(words, f"^\\+|[{_GROUPS}{'.,'.replace(mark, '')}]", "")
        words = pc.replace_substring(pc.replace_substring(words, ",", "."), "−", "-")
        floats = words.cast("float64").to_numpy()
        refuse(np.isinf(floats), "is too large for a float.")
        if kind == "int":
            words = pc.replace_substring_regex(words, r"\.0*$", "")
        digits = _mask(words, r"-?\d+")
        too_long = f"has too many digits for this column. Set {self.hint('str', 'float')}."
        if kind == "int" or (not kind and digits.all()):
            refuse(~digits, "is not written as a whole number.")
            refuse(np.array([not -(2**63) <= int(w) < 2**63 for w in words.to_pylist()]), too_long)
            return words.cast("int64").to_numpy()
        refuse(digits & (abs(floats) >= 2**53) & (not kind), too_long)
        return floats


def _to_numpy(cells: pa.ChunkedArray) -> np.ndarray:
    return np.require(cells.to_numpy(), requirements="W")


def _holds(dtype: np.dtype, fill: Any) -> bool:
    """Whether `fill` stays what it is in that type, but for a float's last digits."""
    try:
        with np.errstate(over="raise"):
            return np.array(fill, dtype).item() == fill or dtype.kind == "f"
    except ArithmeticError:
        return False


def _are_whole(values: np.ndarray) -> bool:
    return np.array_equal(values.round(), values, equal_nan=True)


def _mask(words: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(words, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
