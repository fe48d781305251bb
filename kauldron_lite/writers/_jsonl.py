"""`metrics.jsonl`: strict JSON, one object a step, in the order of the steps."""

import dataclasses
import itertools
import json
import logging
import math
import operator
from collections.abc import Mapping
from typing import Any

from etils import epath

from kauldron_lite._files import replace_file
from kauldron_lite._run_files import METRICS_FILE, NON_FINITE, decode_row, read_lines, read_rows
from kauldron_lite.writers._files import FileWriter, LogFile, Output
from kauldron_lite.writers._values import as_numbers

_logger = logging.getLogger(__name__)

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
            output.file = LogFile(output.folder / METRICS_FILE)
        recent = output.recent
        if len(recent) == recent.maxlen and step < recent[0][0]:
            self.close()
            _insert_row(output.folder, row)
            return
        # What is logged when a save ends belongs before the rows that were written meanwhile.
        old = dict(itertools.takewhile(lambda record: record[0] >= step, reversed(recent)))
        line = old.get(step, b"")
        new = old | {step: _encode(json.loads(line) | row if line else row, width=len(line))}
        records = sorted(new.items())
        output.file.write(b"".join(x for _, x in records), over=b"".join(reversed(old.values())))
        for _ in old:
            recent.pop()
        recent.extend(records)

    def rewind(self, step: int) -> None:
        if self._output:
            self.close()
            _keep_rows(self._output, until=step)

    def last_step(self) -> int | None:
        lines = read_lines(self._folder) if self._folder else []
        return next((row["step"] for row in map(decode_row, reversed(lines)) if row), None)


def _keep_rows(output: Output, *, until: float) -> None:
    """Leaves only the whole rows up to a step in the file, and notes the last ones."""
    lines, kept = read_lines(output.folder), []
    output.recent.clear()
    for number, line in enumerate(lines, start=1):
        row = decode_row(line)
        if row and row["step"] <= until:
            kept.append(line.removesuffix(b"\n") + b"\n")
            if output.recent and row["step"] <= output.recent[-1][0]:  # In an edited file.
                output.recent.clear()
            output.recent.append((row["step"], kept[-1]))
        elif not row and line.endswith(b"\n"):
            _logger.warning(
                "Dropping the damaged line %d of %s.", number, output.folder / METRICS_FILE
            )
    if kept != lines:
        replace_file(output.folder / METRICS_FILE, kept)


def _insert_row(folder: epath.Path, row: dict[str, Any]) -> None:
    rows = {old["step"]: old for old in read_rows(folder)}
    rows[row["step"]] = rows.get(row["step"], {}) | row
    replace_file(folder / METRICS_FILE, (_encode(rows[step]) for step in sorted(rows)))


def _encode(row: dict[str, Any], *, width: int = 0) -> bytes:
    try:
        text = _to_json(row)
    except ValueError:  # JSON has no such numbers, so their names go in as strings.
        named = {tag: json.dumps(x) for tag, x in row.items() if json.dumps(x) in NON_FINITE}
        text = _to_json(row | named)
    return f"{text.ljust(width - 1)}\n".encode()
