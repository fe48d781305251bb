"""Traces that the points of a sweep share, if they differ only in seed, optimizer and schedules."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from kauldron_lite import evals, step
from kauldron_lite._fingerprint import fingerprint, random_states
from kauldron_lite.data import Pipeline, chain_of, set_chain
from kauldron_lite.evals import Evaluator
from kauldron_lite.launch._sweep import Point, config_args
from kauldron_lite.step import Program, TrainStep
from kauldron_lite.train import Setup, Trainer

_KEPT = 8
_MAX_BYTES = 2**20  # A model that holds its weights is not worth comparing or keeping.


class _Twins(NamedTuple):
    """All that a point's traces can read but its numbers, and nothing of its data or state."""

    config: str
    step: TrainStep
    evaluators: dict[str, Evaluator]
    chains: list[Any]

    @property
    def key(self) -> bytes | None:
        return fingerprint(tuple(self), same_classes=True, max_bytes=_MAX_BYTES)


class KeptTraces:
    """Gives a point the programs of an earlier one with the same config and the same code."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _Twins | None] = {}  # None for a run that has had effects.

    @contextlib.contextmanager
    def shared_with(self, trainer: Trainer, point: Point) -> Iterator[None]:
        """For the block in which it trains."""
        own = _twins_of(trainer, point)
        if not (own and (key := own.key) and (twins := self._kept.get(key, own))):
            yield
            return
        step.set_twin(trainer.trainstep, twins.step)
        for name, twin in twins.evaluators.items():
            evals.set_twin(trainer.evals[name], twin)
        for ds, chain in zip(_pipelines(trainer), twins.chains, strict=True):
            set_chain(ds, chain)
        effects = _effects()
        try:
            yield
        finally:
            # Code that has effects, or changes anything, has to run each time.
            self._kept.pop(key, None)
            self._kept[key] = twins if (key, effects) == (twins.key, _effects()) else None
            self._kept = dict([*self._kept.items()][-_KEPT:])


def _effects() -> tuple[bytes, int]:
    """Draws from a global generator, and programs that call back into their own point's objects."""
    return random_states(), Program.num_calling_python


def _twins_of(trainer: Trainer, point: Point) -> _Twins | None:
    is_plain = type(trainer) is Trainer and type(trainer.setup) is Setup
    if not is_plain or trainer.raw_cfg is None or not (bare := step.twin_of(trainer.trainstep)):
        return None
    config = json.loads(trainer.raw_cfg.to_json(indent=None))
    for name in "seed", "workdir", "optimizer", "schedules":
        config.pop(name, None)
    if isinstance(aux := config.get("aux"), dict):  # A plain value acts only where it is used.
        config["aux"] = {name: x for name, x in aux.items() if "__qualname__" in repr(x)}
    evaluators = {name: evals.twin_of(x) for name, x in trainer.evals.items()}
    return _Twins(
        f"{config_args(point)}{config}",
        bare,
        {name: twin for name, twin in evaluators.items() if twin},
        list(map(chain_of, _pipelines(trainer))),
    )


def _pipelines(trainer: Trainer) -> list[Pipeline]:
    return [trainer.train_ds, *(x.ds for x in trainer.evals.values() if isinstance(x, Evaluator))]
