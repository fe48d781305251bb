"""A run's `config.json` as values by path, and what it says about which way a metric improves."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from kauldron_lite import konfig, kontext
from kauldron_lite._errors import located
from kauldron_lite._run_files import DESCRIPTION_MARK, RunFiles

Value = str | int | float
Settings = dict[str, Value]

_SCORES = "(Binary|TopK)?Accuracy|F1|Precision1?|Psnr|Recall|RocAuc|Ssim"
_HIGHER_IS_BETTER = rf"(kd\.)?(metrics\.)?({_SCORES})\b"
_PLAIN_WORD = r"(?!(None|True|False|inf|nan)$)[^\W\d][\w./-]*"


def read_settings(workdir: epath.Path) -> tuple[Settings, bool]:
    """The config's values, less the workdir, and whether they are only a description."""
    if (text := RunFiles(workdir).config()) is None:
        return {}, False
    with located(str(workdir / "config.json")):
        config = konfig.ConfigDict.from_json(text)
    is_description, own = DESCRIPTION_MARK in config, config.get("workdir")
    settings = {
        str(kontext.Path(*path)): _described(value, own) if is_description else _spelled(value)
        for path, value in _leaves(config, ())
        if path and path[0] not in ("workdir", DESCRIPTION_MARK)
    }
    return settings, is_description


def directions(metric: str, settings: Settings) -> Iterator[str]:
    """Yields "min" or "max" for each thing known about `metric`. Its own name is no evidence."""
    source, _, tag = metric.partition("/")
    kind, _, name = tag.partition("/")
    paths = kontext.Path("evals", source, "metrics", name), kontext.Path("train_metrics", name)
    made_by = next((settings[str(path)] for path in paths if str(path) in settings), "")
    if kind == "losses":
        yield "min"
    if kind == "metrics" and re.match(_HIGHER_IS_BETTER, str(made_by)):
        yield "max"
    if settings.get("checkpointer.best_metric_path") == _spelled(metric):
        yield str(settings.get("checkpointer.best_mode", "max"))
    for path, value in settings.items():
        is_stopper = str(value).endswith("callbacks.EarlyStopping")
        if is_stopper and settings.get(f"{path}.metric") == _spelled(metric):
            yield str(settings.get(f"{path}.mode", "min"))


class _Callee(str):
    __repr__ = str.__str__


def _leaves(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """A call gives its callee and then its arguments. A list of plain values is one leaf."""
    if isinstance(node, konfig.ConfigDict) and len(node):
        keys = [key for key in node if key != "__qualname__"]
        if "__qualname__" in node:
            callee = str(node["__qualname__"]).replace(":", ".").removeprefix("kauldron_lite.")
            order = f"({', '.join(keys)})" if callee.endswith("named_chain") else ""
            yield path, _Callee(callee + order)
        for key in keys:
            is_position = "__qualname__" in node and str(key).isdecimal()
            yield from _leaves(node[key], (*path, int(key) if is_position else key))
    elif isinstance(node, list | tuple) and any(isinstance(x, konfig.ConfigDict) for x in node):
        for index, item in enumerate(node):
            yield from _leaves(item, (*path, index))
    else:
        yield path, node


def _spelled(value: Any) -> Value:
    """Numbers stay numbers. Text is quoted where it could be taken for something else."""
    if type(value) in (int, float) or (type(value) is str and re.fullmatch(_PLAIN_WORD, value)):
        return value
    return re.sub(r"\n *", " ", repr(value))


def _described(value: Any, workdir: Any) -> Value:
    """A description holds floats as text, and repeats the workdir in the text of many fields."""
    if not isinstance(value, str):
        return _spelled(value)
    with contextlib.suppress(ValueError):
        if repr(float(value)) == value:
            return float(value)
    return value.replace(f"({workdir!r})", "(cfg.workdir)")
