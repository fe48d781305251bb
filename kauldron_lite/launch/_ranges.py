"""The values that a search may give to a path."""

import ast
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from kauldron_lite._errors import UserError, brief
from kauldron_lite.konfig import FlagText
from kauldron_lite.launch._sweep import listed, to_json

_KINDS = ("uniform", "log", "int", "logint")
_DIGITS = 3


@dataclasses.dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. They are given as a flag would give them."""

    kind: str
    low: Any
    high: Any

    @property
    def samples(self) -> list[Any]:
        """The values to check a config with."""
        return [FlagText(repr(self.low)), FlagText(repr(self.high))]

    def draw(self, trial: Any, path: str) -> Any:
        """A value for a trial of Optuna's. A float keeps only the digits that matter."""
        is_log = self.kind.startswith("log")
        if self.kind.endswith("int"):
            return FlagText(trial.suggest_int(path, self.low, self.high, log=is_log))
        value = trial.suggest_float(path, self.low, self.high, log=is_log)
        narrowness = max(abs(value) / (self.high - self.low), 1)
        value = float(f"{value:.{_DIGITS + math.ceil(math.log10(narrowness))}g}")
        return FlagText(repr(min(max(value, self.low), self.high)))

    def __str__(self) -> str:
        return f"{self.kind}({self.low}, {self.high})"


@dataclasses.dataclass(frozen=True)
class Choices:
    """Some values, in no order."""

    samples: Sequence[Any]

    def draw(self, trial: Any, path: str) -> Any:
        """A value for a trial of Optuna's, which knows each by its JSON."""
        by_text = {to_json({"value": x})[len('{"value": ') : -1]: x for x in self.samples}
        return by_text[trial.suggest_categorical(path, list(by_text))]

    def __str__(self) -> str:
        return repr(list(self.samples))


Space = dict[str, Range | Choices]


def read_flags(flags: Sequence[str]) -> Space:
    """Reads each `PATH=log(A, B)` or `PATH=[X, Y]`."""
    space: Space = {}
    for flag in flags:
        path, _, text = (part.strip() for part in flag.partition("="))
        if path in space:
            raise UserError(f"Two of the ranges set {path}.")
        is_list = text.startswith("[")
        space[path] = read_range(path, [x[path] for x in listed(flag)] if is_list else text)
    return space


def read_range(path: str, given: str | Sequence[Any]) -> Range | Choices:
    """Takes a list of choices, or text such as "log(1e-4, 1)"."""
    if not isinstance(given, str):
        if not given:
            raise UserError(f"The range of {path} is empty.")
        return Choices(given)
    match = re.fullmatch(r"\s*(\w+)(\(.*\))\s*", given)
    try:
        ends = ast.literal_eval(match[2]) if match and match[1] in _KINDS else None
    except (SyntaxError, ValueError):
        ends = None
    kinds = (int,) if match and match[1].endswith("int") else (int, float)
    is_pair = isinstance(ends, tuple) and len(ends) == 2
    if not (
        match and ends and is_pair and all(type(x) in kinds and math.isfinite(x) for x in ends)
    ):
        raise UserError(
            f"Cannot read the range {brief(given)} of {path}. Write uniform(0, 0.5), "
            "log(1e-4, 1), int(1, 8), logint(16, 1024), or a list of choices."
        )
    low, high = map(kinds[-1], ends)
    if low >= high:
        raise UserError(f"The range {given} of {path} is empty. Its first end must be the lower.")
    if match[1].startswith("log") and low <= 0:
        raise UserError(f"The range {given} of {path} has a log scale, so it must lie above 0.")
    return Range(match[1], low, high)
