"""Finding runs, and reading their metrics and status. Nothing here writes."""

import itertools
import os
import re
import socket
import time
import types
from collections.abc import Collection, Iterator, Sequence

from etils import epath

from kauldron_lite._errors import UserError, suggest
from kauldron_lite._paths import as_readable, is_remote
from kauldron_lite._run_files import (
    METRICS_FILE,
    PRUNED_FILE,
    RunFiles,
    describe_rewind,
    read_rows,
    runs_here,
)

_MARKS_OF_A_RUN = ("status.json", "element_spec.json", "source.txt", ".lock_holder")
_SECONDS_OF_SILENCE = 120
_MOST_STRETCHES = 5


def read_metrics(workdir: epath.PathLike) -> list[dict[str, float]]:
    """Reads the scalars that a run has logged so far, as a table for `pandas.DataFrame`.

    Args:
        workdir: The run's folder. The run may still be training.

    Returns:
        One dict a step, in order, such as `{"step": 100, "eval/losses/total": 0.3}`. A value is
        named `<train or eval name>/<tag>`, and is absent from the steps that did not log it.
    """
    workdir = as_readable(workdir)
    if not _is_run(workdir):
        raise _no_run(workdir)
    table: dict[int, dict[str, float]] = {}
    for folder in sorted(_subfolders(workdir), key=lambda folder: folder.name != "train"):
        for step, row in _rows_by_step(folder).items():
            named = {f"{folder.name}/{tag}": value for tag, value in row.items()}
            table.setdefault(step, {"step": step}).update(named)
    return [table[step] for step in sorted(table)]


def read_status(workdir: epath.Path) -> tuple[str, int | None, str]:
    """How a run is doing in a word, the step that it has reached, and any more to say."""
    files = RunFiles(workdir)
    if not (workdir / "status.json").exists():
        source = files.read("source.txt")
        return ("eval-only", None, f"It evaluates {source}.") if source else ("unknown", None, "")
    if not (status := files.status()):
        files.read_json("status.json")  # Names the line, if the fault is in the JSON.
        raise UserError(f"{workdir / 'status.json'} lacks a state, step, host, pid or time.")
    state, step, silence = status["state"], status["step"], time.time() - status["updated"]
    if state == "error":
        return "failed", step, str(status.get("error", ""))
    if state == "stopped" and files.read(PRUNED_FILE) is not None:
        return "pruned", step, ""
    is_alive = (
        runs_here(status)
        if status["host"] == socket.gethostname()
        else silence < _SECONDS_OF_SILENCE
    )
    if "stalled" in status and (is_alive or state == "stalled"):
        return "stalled", step, str(status["stalled"])
    if state == "running" and status["host"] == socket.gethostname():
        return "running" if runs_here(status) else "killed", step, ""
    if state == "running" and silence > _SECONDS_OF_SILENCE:
        return "silent", step, f"No heartbeat from {status['host']} for {silence / 60:.0f} minutes."
    return state, step, ""


def read_recoveries(workdir: epath.Path) -> list[str]:
    """A sentence or two for each rewind and for each stretch of refused updates."""
    if (record := RunFiles(workdir).read_json("recovery.json")) is None:
        return []
    try:
        refusals, rewinds = (
            [types.SimpleNamespace(**x) for x in record[kind]] for kind in ("refusals", "rewinds")
        )
        return [*map(describe_rewind, rewinds), *_describe_refusals(refusals)]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{workdir}/recovery.json is damaged: {error!r}.") from None


def _describe_refusals(refusals: Sequence[types.SimpleNamespace]) -> list[str]:
    kept, lines = [x for x in refusals if not x.is_abandoned], []
    for _, group in itertools.groupby(enumerate(kept), lambda pair: pair[1].step - pair[0]):
        first, *rest = (refusal for _, refusal in group)
        which = f"step {first.step} (batch {first.batch})"
        if rest:
            last = rest[-1]
            which = f"steps {first.step} to {last.step} (batches {first.batch} to {last.batch})"
        lines.append(f"Refused {which}. {first.reason}")
    if len(lines) > _MOST_STRETCHES:
        lines[_MOST_STRETCHES:] = [f"Refused {len(kept)} updates in all: see its recovery.json."]
    return lines


def find_runs(paths: Sequence[str]) -> dict[str, epath.Path]:
    """The runs in or up to two levels below `paths`, named by what their paths do not share."""
    found: dict[str, epath.Path] = {}
    for path in map(as_readable, paths):
        if not (runs := list(_runs_in(path, depth=2))):
            raise _no_run(path)
        found |= {str(run) if is_remote(run) else os.path.abspath(run): run for run in runs}
    parts = [epath.Path(place).parts for place in found]
    shared = shared_length([names[:-1] for names in parts])
    return {"/".join(x[shared:]): run for x, run in zip(parts, found.values(), strict=True)}


def shared_length(sequences: Collection[Sequence[str]]) -> int:
    """How many items at the start are the same in all.

    >>> shared_length(["abcd", "abd"]), shared_length(["ab", "abc"])
    (2, 2)
    """
    alike = itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    return len(list(alike))


def _runs_in(folder: epath.Path, *, depth: int) -> Iterator[epath.Path]:
    if is_run := _is_run(folder):
        yield folder
    for child in _subfolders(folder) if depth else ():  # A sweep's folder can be a run as well.
        if not (is_run and child.name == "checkpoints"):  # Its folders come and go.
            yield from _runs_in(child, depth=depth - 1)


def _rows_by_step(folder: epath.Path) -> dict[int, dict[str, float]]:
    rows: dict[int, dict[str, float]] = {}
    for line, row in enumerate(read_rows(folder), start=1):
        if (step := row.pop("step")) in rows:
            raise UserError(f"Line {line} of {folder / METRICS_FILE} repeats step {step}.")
        for tag, value in row.items():
            if type(value) not in (float, int):
                raise UserError(
                    f"Line {line} of {folder / METRICS_FILE} has {value!r:.40} for {tag!r}, "
                    "which is not a number."
                )
        rows[step] = row
    return rows


def _is_run(folder: epath.Path) -> bool:
    if any((child / METRICS_FILE).exists() for child in _subfolders(folder)):
        return True
    is_evaluator = (folder / "evaluated.json").exists()  # A standalone one has a lock of its own.
    return not is_evaluator and any((folder / name).exists() for name in _MARKS_OF_A_RUN)


def _subfolders(folder: epath.Path) -> list[epath.Path]:
    if folder.is_dir():
        return sorted((child for child in folder.iterdir() if child.is_dir()), key=_by_number)
    if folder.exists():
        raise UserError(f"{folder} is a file. Give the workdir of a run.")
    nearby = _subfolders(folder.parent) if folder.parent.is_dir() else []
    raise UserError(f"There is no folder {folder}. {suggest(folder, nearby) if nearby else ''}")


def _by_number(folder: epath.Path) -> list[str | float]:
    """Puts `lr=1e-05` before `lr=0.1`, and `seed=2` before `seed=10`."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", folder.name)
    return [float(x) if i % 2 else x for i, x in enumerate(pieces)]


def _no_run(folder: epath.Path) -> UserError:
    if inside := list(filter(_is_run, _subfolders(folder))):
        return UserError(f"{folder} is a folder of runs. Give one, such as {inside[0]}.")
    advice = f" Did you mean {folder.parent}?" if (folder / METRICS_FILE).exists() else ""
    return UserError(f"{folder} is not a run: it has no status.json or */{METRICS_FILE}.{advice}")
