"""A table in a file, as a dict of arrays."""

import collections
import dataclasses
import functools
import pathlib
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from kauldron_lite._errors import (
    UserError,
    import_extra,
    require_choice,
    require_count,
    require_kind,
    suggest,
)
from kauldron_lite.data._arrays import merged_values
from kauldron_lite.data._classes import Classes, in_order
from kauldron_lite.data.loaders._files import (
    MAX_BYTES,
    PathLike,
    Warn,
    read_utf8,
    reading,
    require_size,
    warn_about,
)

if TYPE_CHECKING:
    from kauldron_lite.data.loaders._cells import Column

_TYPES = ("bool", "float", "int", "str")
_OTHER_FORMATS = {
    "xlsx xlsm xls ods": "It is a spreadsheet. Save it as CSV.",
    "zip bz2 xz zst 7z tar tgz": "The only supported compression is .gz. Unpack it.",
    "feather arrow orc npy npz pkl h5": "This format is not supported. Save it as Parquet or CSV.",
}


@dataclasses.dataclass(frozen=True)
class Table:
    r"""Loads the columns of a CSV, TSV, JSON, JSON Lines or Parquet file as arrays.

    It needs the extra `tables`. An ambiguous value is an error that gives the file, the line and
    the column. The options find a column in any letter case.

    Attributes:
        path: A local file. Its ending chooses the format. A text file may be gzipped.
        columns: The columns to keep, or `{field: column}`. A list in place of that column is
            gathered into one float32 array, with classes one-hot. None keeps all. The values of
            other columns are not checked.
        classes: The categorical columns, which become int32: a list of columns to number in sorted
            order, `{column: [its classes, in order]}`, or another `Table`, whose classes apply to
            the columns that this file has.
        types: `{column: "int", "float", "bool" or "str"}`, in place of the inferred type.
        fill: `{column: value}` for missing values, which are otherwise an error. A float makes a
            column of integers float.
        missing: `{column: [words or numbers]}` that also stand for a missing value, such as "NA"
            among words, or -999.
        header: The line number of the columns' names, or a list of names if the file has none. None
            finds the line.
        skip_lines: Lines to leave out, such as units or totals. The first is 1.
        delimiter: One character, or "whitespace" for any run of spaces and tabs. None infers `,`,
            `;`, tab or `|` from the first 100 rows.
        quotes: True if `"` may wrap a value, as in CSV, and False if it is part of the text. None
            reads as CSV does, and warns where that is doubtful.
        decimal: The decimal mark, "." or ",". None infers it.
        encoding: A text file's encoding. None detects UTF-8, UTF-16, UTF-32 and Windows-1252.
        max_bytes: The size limit for the file, once decompressed.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "pets.csv")
        ...     _ = path.write_text("kg,age,kind\n30,2,dog\n4,7,cat\n")
        ...     pets = Table(path, columns={"x": ["kg", "age"], "y": "kind"}, classes=["kind"])()
        >>> pets["x"].tolist(), pets["y"].tolist()
        ([[30.0, 2.0], [4.0, 7.0]], [1, 0])
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    columns: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    classes: "Sequence[str] | Mapping[str, Sequence[Any]] | Table" = ()
    types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fill: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    missing: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    header: int | Sequence[str] | None = None
    skip_lines: Collection[int] | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    max_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        for name, (kinds, wanted) in {
            "columns": (Collection | None, "a list or a dict"),
            "classes": (Collection | Table, "a list, a dict or a Table"),
            "types": (Mapping, "a dict"),
            "fill": (Mapping, "a dict"),
            "missing": (Mapping, "a dict"),
            "quotes": (bool | None, "True or False"),
            "header": (Collection | int | None, "a line number or a list"),
            "skip_lines": (Collection | None, "a list"),
        }.items():
            if isinstance(value := getattr(self, name), str) or not isinstance(value, kinds):
                raise UserError(f"Table.{name} must be {wanted}, not {value!r}.")
        for line in [*(self.skip_lines or ()), self.header if isinstance(self.header, int) else 1]:
            require_count("A line number in Table.skip_lines or header", line)
        for kind in self.types.values():
            if kind not in _TYPES:
                raise UserError(f"Table.types has no type {kind!r}. {suggest(kind, _TYPES)}")
        for name, markers in self.missing.items():
            require_kind(f"Table.missing[{name!r}]", markers, list | tuple, "a list")
        require_choice("Table.decimal", self.decimal, (".", ",", None))
        if self.delimiter != "whitespace" and len((self.delimiter or ",").encode()) != 1:
            raise UserError("Table.delimiter must be one ASCII character, or 'whitespace'.")

    def __call__(self) -> dict[str, np.ndarray]:
        """Reads the file, and returns an array for each field, with one row for each example."""
        arrays, _, vars(self)["_by_field"] = self._load()
        return arrays

    def vocabulary(self) -> dict[str, list[Any]]:
        """The classes of each column in `classes`, in the order of their numbers."""
        return dataclasses.replace(self, columns=())._load()[1]

    def classes_by_field(self) -> Classes:
        """The classes of the last call, which a run checks and stores.

        They go by field, and those of a one-hot column by `field/column`.
        """
        return self._by_field

    @functools.cached_property
    def _by_field(self) -> Classes:
        return self._load()[2]

    def _load(self) -> tuple[dict[str, np.ndarray], Classes, Classes]:
        """The arrays, and the classes by column and by field."""
        arrow = import_extra("pyarrow", extra="tables")
        given: Any = self.classes.vocabulary() if isinstance(self.classes, Table) else self.classes
        given = given if isinstance(given, Mapping) else dict.fromkeys(given)
        given = {name: None if x is None else in_order(x) for name, x in given.items()}
        with reading(self.path, arrow.ArrowException) as path:
            found = self._read(path)
            if not found or not len(found[0].cells):
                raise UserError("It holds no rows.")
            if isinstance(self.classes, Table):  # New rows may lack the label.
                present = {_loose(column.name) for column in found}
                given = {name: given[name] for name in given if _loose(name) in present}
            fields = [_tidy(c.name) for c in found] if self.columns is None else self.columns
            fields = fields if isinstance(fields, Mapping) else {name: name for name in fields}
            options: list[Mapping[str, Any]] = [self.types, self.fill, self.missing, given]
            types, fill, missing, classes = (
                {_find(found, name).name: value for name, value in option.items()}
                for option in options
            )
            listed = [[names] if isinstance(names, str) else names for names in fields.values()]
            if not all(listed):
                raise UserError(f"Each field needs at least one column, but columns={fields}.")
            sources = [[_find(found, name) for name in names] for names in listed]
            used = {c.name: c for c in found if classes.get(c.name, ()) is None}
            used |= {column.name: column for columns in sources for column in columns}

            def read(column: "Column") -> np.ndarray:
                name = column.name
                values = column.read(
                    types.get(name), fill.get(name), missing.get(name, ()), self.decimal
                )
                if name in fill and name not in missing and values.dtype == object:
                    column.warn_of_unfilled(values, fill[name], warn_about(self.path))
                if name in classes:
                    values, classes[name] = _encode(column, values, classes[name])
                return values

            def as_features(column: "Column") -> np.ndarray:
                values = arrays[column.name]
                if vocabulary := classes.get(column.name):
                    require_size(4 * len(values) * len(vocabulary), self.max_bytes)
                    return values[:, None] == np.arange(len(vocabulary))
                may_round = types.get(column.name) == "float"
                return _as_features(column, values, warn_about(self.path), may_round=may_round)

            with ThreadPoolExecutor(arrow.cpu_count()) as pool:
                arrays = dict(zip(used, pool.map(read, used.values()), strict=True))
            result = {
                field: arrays[columns[0].name]
                if isinstance(fields[field], str)
                else np.hstack(list(map(as_features, columns)), dtype=np.float32)
                for field, columns in zip(fields, sources, strict=True)
            }
            by_field = {
                field if isinstance(fields[field], str) else f"{field}/{name}": classes[column.name]
                for field, names, columns in zip(fields, listed, sources, strict=True)
                for name, column in zip(names, columns, strict=True)
                if column.name in classes
            }
            return (
                result,
                {name: list(classes[_find(found, name).name]) for name in given},
                by_field,
            )

    def _read(self, path: pathlib.Path) -> list["Column"]:
        from kauldron_lite.data.loaders import _csv, _typed  # They import Arrow.

        suffix = re.sub(r"\.gz(ip)?$", "", path.name.lower()).rpartition(".")[2]
        for suffixes, problem in _OTHER_FORMATS.items():
            if suffix in suffixes.split() and "." in path.name:
                raise UserError(problem)
        is_parquet, is_json = suffix in ("parquet", "pq"), suffix in ("jsonl", "ndjson", "json")
        if (is_parquet or is_json) and (self.header or self.delimiter or self.quotes is not None):
            raise UserError("header, delimiter and quotes apply only to delimited text.")
        if is_parquet:
            if self.skip_lines or self.encoding:
                raise UserError("skip_lines and encoding apply only to text files.")
            return _typed.read_parquet(path, self.max_bytes)
        read = functools.partial(read_utf8, path, self.encoding, self.max_bytes)
        if is_json:
            return _typed.read_json(read(), self.skip_lines or (), warn_about(self.path))
        read_csv = functools.partial(
            _csv.read_csv,
            delimiter=self.delimiter,
            quotes=self.quotes,
            header=self.header,
            skip_lines=self.skip_lines,
            as_text=bool(self.types or self.missing) or self.decimal == ",",
            warn=warn_about(self.path),
        )
        try:
            return read_csv(read(trust=True))
        except UnicodeDecodeError:
            return read_csv(read())


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _loose(name: Any) -> str:
    return unicodedata.normalize("NFKC", _tidy(str(name))).casefold()


def _find(columns: list["Column"], name: str) -> "Column":
    """The column of that name, or else the one that differs only in case."""
    for spelling in (_tidy, _loose):
        near = [column for column in columns if spelling(column.name) == spelling(name)]
        if len(near) > 1:
            raise UserError(f"{len(near)} columns are named {name!r}. Rename them.")
        if near:
            return near[0]
    raise UserError(f"There is no column {name!r}. {suggest(name, (c.name for c in columns))}")


def _encode(column: "Column", values: np.ndarray, vocabulary: Any) -> tuple[np.ndarray, list[Any]]:
    """The number of each value's class, and the classes."""
    if values.ndim > 1:
        raise UserError(f"column {column.name!r}: It holds lists, which cannot be classes.")
    items = values.tolist()
    if vocabulary is None:
        counts = collections.Counter(items)
        vocabulary = sorted(counts)
        commonest: dict[str, Any] = {}
        for item, _ in counts.most_common():
            if (twin := commonest.setdefault(_loose(item).rstrip("."), item)) is not item:
                column.refuse(
                    values == item,
                    f"looks like the class {twin!r}. Fix it, or list the classes to keep both.",
                )
    numbers = {item: number for number, item in enumerate(vocabulary)}
    codes = np.array([numbers.get(item, -1) for item in items], np.int32)
    if (codes < 0).any():
        near = suggest(items[codes.argmin()], vocabulary)
        column.refuse(codes < 0, f"is not among the classes, or not of their type. {near}")
    return codes, list(vocabulary)


def _as_features(
    column: "Column", values: np.ndarray, warn: Warn, *, may_round: bool
) -> np.ndarray:
    if values.dtype == object:
        remedy = f"Put the column in classes, or set {column.hint('float')}."
        column.refuse(np.arange(len(values)) == 0, f"is text. {remedy}")
    values = values.reshape(len(values), -1)
    if values.dtype.kind in "iu" and not may_round:
        column.require_float32(values)
    if (huge := abs(values) > np.finfo(np.float32).max).any():
        column.refuse(huge, "is too large for float32.")
    if (
        values.dtype == np.float64
        and not may_round
        and (problem := merged_values(values, values.astype(np.float32)))
    ):
        warn(f"column {column.name!r} {problem}, or allow it with {column.hint('float')}.")
    return values
