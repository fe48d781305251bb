"""`metrics.jsonl`: strict JSON, one object a step, in the order of the steps."""

import dataclasses
import json
import logging
import math
import operator
from collections.abc import Mapping
from typing import Any

from etils import epath

from kauldron_lite._errors import UserError
from kauldron_lite._files import replace_file
from kauldron_lite._paths import as_path
from kauldron_lite.writers._files import FileWriter, LogFile, Output
from kauldron_lite.writers._values import as_numbers

_logger = logging.getLogger(__name__)

_FILE = "metrics.jsonl"
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_to_json = json.JSONEncoder(allow_nan=False).encode


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class JsonlWriter(FileWriter):
    """Writes scalars to `<workdir>/<collection>/metrics.jsonl`. Calls for one step merge."""

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if not (output := self._output):
            return
        step = operator.index(step)
        row = {"step": step, **as_numbers(scalars)}
        if not (output.is_open() and output.file):
            _keep_rows(output, until=math.inf)
            output.file = LogFile(output.folder / _FILE)
        if output.last_step is not None and step < output.last_step:
            self.close()
            _insert_row(output.folder, row)
            return
        old = output.last_record if step == output.last_step else b""
        line = _encode(json.loads(old) | row if old else row, width=len(old))
        output.file.write(line, over=old)
        output.last_step, output.last_record = step, line

    def rewind(self, step: int) -> None:
        if self._output:
            self.close()
            _keep_rows(self._output, until=step)

    def last_step(self) -> int | None:
        lines = _read_lines(self._folder) if self._folder else []
        return next((row["step"] for row in map(_decode, reversed(lines)) if row), None)


def read_rows(folder: epath.PathLike) -> list[dict[str, Any]]:
    """The rows of the `metrics.jsonl` in `folder`, if any. A last line cut short is left out."""
    folder = as_path(folder)
    lines, rows = _read_lines(folder), []
    while lines and lines[-1].isspace():
        lines.pop()
    for number, line in enumerate(lines, start=1):
        if row := _decode(line):
            rows.append(row)
        elif line.endswith(b"\n"):
            raise UserError(f"Line {number} of {folder / _FILE} is damaged: {line[:80]!r}")
    return rows


def _keep_rows(output: Output, *, until: float) -> None:
    """Leaves only the whole rows up to a step in the file, and notes the last of them."""
    lines, kept = _read_lines(output.folder), []
    output.last_step = None
    for number, line in enumerate(lines, start=1):
        row = _decode(line)
        if row and row["step"] <= until:
            kept.append(line.removesuffix(b"\n") + b"\n")
            output.last_step, output.last_record = row["step"], kept[-1]
        elif not row and line.endswith(b"\n"):
            _logger.warning("Dropping the damaged line %d of %s.", number, output.folder / _FILE)
    if kept != lines:
        replace_file(output.folder / _FILE, kept)


def _insert_row(folder: epath.Path, row: dict[str, Any]) -> None:
    rows = {old["step"]: old for old in read_rows(folder)}
    rows[row["step"]] = rows.get(row["step"], {}) | row
    replace_file(folder / _FILE, (_encode(rows[step]) for step in sorted(rows)))


def _read_lines(folder: epath.Path) -> list[bytes]:
    path = folder / _FILE
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _encode(row: dict[str, Any], *, width: int = 0) -> bytes:
    try:
        text = _to_json(row)
    except ValueError:  # JSON has no such numbers, so their names go in as strings.
        named = {tag: json.dumps(x) for tag, x in row.items() if json.dumps(x) in _NON_FINITE}
        text = _to_json(row | named)
    return f"{text.ljust(width - 1)}\n".encode()


def _decode(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        return None
    return {tag: float(value) if value in _NON_FINITE else value for tag, value in row.items()}
