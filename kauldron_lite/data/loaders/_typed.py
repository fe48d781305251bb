"""Reads the formats that declare their values' types: JSON and Parquet."""

import dataclasses
import pathlib
import re
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders._cells import Column
from kauldron_lite.data.loaders._files import Warn, require_size
from kauldron_lite.data.loaders._json import json_values, with_unique_keys


def read_json(data: memoryview, skip_lines: Collection[int], warn: Warn) -> list[Column]:
    """Python parses it, because Arrow's JSON reader rounds long integers and knows no lines."""
    numbered = enumerate(bytes(data).splitlines(), 1)
    text = b"\n".join(b"" if line in skip_lines else text for line, text in numbered).decode()
    records, lines, is_list = [], [], bool(re.match(r"\s*\[", text))
    for line, record in json_values(text, _flatten, is_list=is_list):
        if not isinstance(record, dict):
            kind = type(record).__name__
            raise UserError(f"line {line}: Each row must be a JSON object, not a {kind}.")
        records.append(record)
        lines.append(line)
    is_lone = len(records) == 1 and not is_list
    if is_lone and all("." in key or isinstance(v, list) for key, v in records[0].items()):
        warn(
            "It is one object, so it is read as one row. If the rows are inside it, save them as "
            "a list of objects, as pandas does with to_json(orient='records')."
        )
    return [
        _json_column(name, [x.get(name) for x in records], lambda row: f"line {lines[row]}")
        for name in dict.fromkeys(name for record in records for name in record)
    ]


def _json_column(name: str, values: list[Any], place: Callable[[int], str]) -> Column:
    values = [v if v == v else None for v in values]  # Python writes a missing string as NaN.
    types = set(map(type, values)) - {type(None)}
    decimal = "." if float in types else None
    column = Column(name, pa.nulls(len(values)), place, True, types == {str}, decimal)
    if list in types and len(types) > 1:
        row = [not isinstance(v, list) for v in values].index(True)
        fault = f"{place(row)}, column {name!r}: It is not a list, as others are."
        return dataclasses.replace(column, fault=fault)
    if types != {list}:  # As text, numbers get the checks that a CSV's do.
        values = [v if v is None or isinstance(v, str) else str(v) for v in values]
    try:
        cells = pa.chunked_array([values], None if types == {list} else pa.string())
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        fault = f"column {name!r}: The values do not fit one type: {error}."
        return dataclasses.replace(column, fault=fault)
    return dataclasses.replace(column, cells=cells)


def _flatten(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: list[tuple[str, Any]] = []
    for key, v in pairs:
        flat += [(f"{key}.{k}", v[k]) for k in v] if isinstance(v, dict) else [(key, v)]
    return with_unique_keys(flat)


def read_parquet(path: pathlib.Path, max_bytes: int) -> list[Column]:
    with path.open("rb") as stream:
        file, batches, size = pa.parquet.ParquetFile(stream), [], 0
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_size(sum(group.total_byte_size for group in groups), max_bytes)
        for batch in file.iter_batches(4096):  # Repeated values take more room than is declared.
            require_size(size := size + batch.nbytes, max_bytes)
            batches.append(batch)
    table = pa.Table.from_batches(batches, file.schema_arrow)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return [
        Column.typed(name, cells, lambda row: f"row {row + 1}")
        for name, cells in zip(table.column_names, table.columns, strict=True)
    ]
