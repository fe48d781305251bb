"""Reading the files of a run. It needs no JAX, so that `compare` starts at once."""

import json
import re
import socket
from typing import Any

import psutil
from etils import epath

from kauldron_lite._errors import UserError
from kauldron_lite._paths import as_path

METRICS_FILE = "metrics.jsonl"
PRUNED_FILE = "pruned.txt"  # Why a search has stopped the run.
NON_FINITE = ("NaN", "Infinity", "-Infinity")
DESCRIPTION_MARK = "is_description"  # In the `config.json` of a trainer that was built in Python.
# Where a description now has a plain value, format 1 had this text.
_FORMAT_1_TEXTS = {
    r'"precision": "Precision\(compute_dtype=\'(\w+)\', param_dtype=None, '
    r'initial_loss_scale=32768\.0, growth_interval=2000\)"': r'"precision": "\1"',
    r'(?s)("seed": (\d+),.*"rng_streams": )"RngStreams\(stream_overwrites=\(\), seed=\2\)"': (
        r"\1null"
    ),
}


class RunFiles:
    """What a workdir holds. With no path, that is nothing."""

    def __init__(self, path: epath.Path | None) -> None:
        self.path = path

    def read(self, name: str) -> str | None:
        """The text of a file, if it exists."""
        if self.path is None:
            return None
        try:
            return (self.path / name).read_bytes().decode(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_json(self, name: str) -> Any:
        """The value in a file, or None if it does not exist."""
        try:
            return json.loads(self.read(name) or "null")
        except ValueError as error:
            raise UserError(f"{self.path}/{name} is not JSON: {error}") from None

    def config(self) -> str | None:
        """The text of `config.json`, in today's format."""
        text = self.read("config.json")
        for pattern, replacement in _FORMAT_1_TEXTS.items():
            text = text and re.sub(pattern, replacement, text)
        return text

    @property
    def is_complete(self) -> bool:
        """Whether training has come to its end and saved it."""
        return self.read("train_complete.txt") is not None

    def status(self) -> dict[str, Any] | None:
        """What `status.json` says. Nothing rests on it, so a damaged one counts as none."""
        try:
            status = self.read_json("status.json")
        except UserError:
            return None
        kinds: dict[str, Any] = {
            "state": str,
            "step": int,
            "host": str,
            "pid": int,
            "updated": int | float,
        }
        is_whole = isinstance(status, dict) and all(
            isinstance(status.get(key), kind) for key, kind in kinds.items()
        )
        return status if is_whole else None


def runs_here(status: Any) -> bool:
    """Whether the trainer that wrote `status` is a live process on this machine."""
    if not status or status["state"] != "running" or status["host"] != socket.gethostname():
        return False
    try:
        process = psutil.Process(status["pid"])
        is_newer = process.create_time() > status["updated"] + 2  # Its number was reused.
        return not is_newer and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def describe_rewind(rewind: Any) -> str:
    """A sentence or two about a `Rewind`."""
    words = f"Rewound from step {rewind.from_step} to step {rewind.step}"
    if count := rewind.skip_batches:
        first, last = rewind.first_batch, rewind.first_batch + count - 1
        words += ", skipping " + (f"batches {first} to {last}" if count > 1 else f"batch {first}")
    return f"{words}. {rewind.reason}"


def read_rows(folder: epath.PathLike) -> list[dict[str, Any]]:
    """The rows of a `metrics.jsonl` as dicts, with non-finite values as floats again.

    A last line that is truncated is left out. Any other damaged line is an error.

    Args:
        folder: The folder of the file, such as `<workdir>/train`. With no file there are no rows.
    """
    folder = as_path(folder)
    lines, rows = read_lines(folder), []
    while lines and lines[-1].isspace():
        lines.pop()
    for number, line in enumerate(lines, start=1):
        if row := decode_row(line):
            rows.append(row)
        elif line.endswith(b"\n"):
            raise UserError(f"Line {number} of {folder / METRICS_FILE} is damaged: {line[:80]!r}")
    return rows


def read_lines(folder: epath.Path) -> list[bytes]:
    """The lines of the `metrics.jsonl` in `folder`, if any."""
    path = folder / METRICS_FILE
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def decode_row(line: bytes) -> dict[str, Any] | None:
    """None for a line that is no row."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        return None
    return {tag: float(value) if value in NON_FINITE else value for tag, value in row.items()}
