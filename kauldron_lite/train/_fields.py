"""A trainer's fields: which values they take, and how they are written down."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import (
    UserError,
    brief,
    located,
    require_count,
    require_folder_name,
    require_kind,
    suggest,
)
from kauldron_lite.callbacks import Callback, Profiler, require_callback
from kauldron_lite.checkpoints import BaseCheckpointer
from kauldron_lite.data import Pipeline
from kauldron_lite.loop import DESCRIPTION_MARK
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import Context, InitTransform, RngStreams
from kauldron_lite.step import Backward, Precision, TokenCount, TrainStep, require_same_specs
from kauldron_lite.train._setup import Setup
from kauldron_lite.writers import WriterBase

_KINDS: dict[str, tuple[Any, str]] = {
    "workdir": (str | os.PathLike | None, "a path"),
    "train_ds": (Pipeline, "a pipeline, such as kd.data.InMemoryPipeline(...)"),
    "eval_ds": (Pipeline | None, "a pipeline, such as kd.data.InMemoryPipeline(...)"),
    "rng_streams": (RngStreams, "a kd.train.RngStreams([...])"),
    "sharding": (ShardingStrategy, "a kd.sharding.ShardingStrategy(...)"),
    "writer": (WriterBase, "a writer, such as kd.train.KDMetricWriter()"),
    "profiler": (Profiler | None, "a kd.inspect.Profiler(...)"),
    "checkify_error_categories": (
        set | frozenset | list | tuple,
        "a set, like checkify.nan_checks",
    ),
    "schedules": (Mapping, "a dict of schedules by name"),
    "checkpointer": (BaseCheckpointer, "a kd.ckpts.Checkpointer(...)"),
    "init_transform": (InitTransform, "a kd.ckpts.InitTransform"),
    "trainstep": (TrainStep, "an instance of kd.train.TrainStep"),
    "evals": (Mapping, "a dict of evaluators by name"),
    "callbacks": (Mapping, "a dict of callbacks by name"),
    "tokens": (TokenCount | None, "a kd.train.TokenCount(...)"),
    "setup": (Setup, "a kd.train.Setup(...)"),
}


def require_names(cls: Any, given: Mapping[str, Any]) -> None:
    """Refuses a name that is no field of the trainer."""
    names = [field.name for field in dataclasses.fields(cls)]
    if unknown := [name for name in given if name not in names]:
        raise UserError(f"Trainer has no field {unknown[0]!r}. {suggest(unknown[0], names)}")


def require_valid(trainer: Any) -> None:
    """Refuses a field of the wrong kind, without opening any data."""
    for name, (kind, example) in _KINDS.items():
        require_kind(name, getattr(trainer, name), kind, example)
    if trainer.workdir == "":
        raise UserError("workdir is empty. Give a folder, or None to write nothing.")
    require_count("seed", trainer.seed, least=0)
    if trainer.seed >= 2**32:
        raise UserError(f"seed must be below 2**32, since JAX drops the rest of {trainer.seed}.")
    for name in ("log_metrics_every", "log_summaries_every", "num_microbatches"):
        require_count(name, getattr(trainer, name))
    for name in ("num_train_steps", "stop_after_steps"):
        if (steps := getattr(trainer, name)) is not None:
            require_count(name, steps, least=0)
            if steps >= 2**31:
                raise UserError(f"{name} must be below 2**31, not {steps}.")
    if trainer.steps_per_dispatch != "auto":
        require_count("steps_per_dispatch, unless 'auto',", trainer.steps_per_dispatch)
    for name, callback in trainer.callbacks.items():
        require_folder_name("a callback", name)
        with located(f"callbacks.{name}"):
            require_callback(callback)
    if trainer.exporter is not None and not hasattr(trainer.exporter, "export"):
        raise UserError(
            f"exporter must be a kd.export.ModelExporter, not {brief(trainer.exporter)}."
        )
    if trainer.optimizer is not None and not hasattr(trainer.optimizer, "update"):
        raise UserError(f"optimizer must be like optax.adam(1e-3), not {brief(trainer.optimizer)}.")


@dataclasses.dataclass(frozen=True)
class BackwardHook:
    """A callback's `on_backward`, with its name in any error."""

    name: str
    callback: Callback

    def __call__(self, backward: Backward, context: Context) -> tuple[Any, Context]:
        with located(f"callbacks.{self.name}.on_backward"):
            result = self.callback.on_backward(backward, context)
            if not (
                isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Context)
            ):
                raise UserError(f"It must return (grads, context), not {brief(result)}.")
            require_same_specs({"grads": context.params}, {"grads": result[0]}, culprit="It")
        return result


def config_after(raw_cfg: Any, changes: Mapping[str, Any]) -> Any:
    """The config of a trainer after `replace`, or None if no config could say the same."""
    if raw_cfg is None:
        return None
    if not all(isinstance(x, str | int | float | os.PathLike | None) for x in changes.values()):
        return None
    # By way of JSON, because what referred to a changed field keeps its value, as in the trainer.
    config = type(raw_cfg).from_json(raw_cfg.to_json())
    for name, value in changes.items():
        config[name] = value
    return config


def description(trainer: Any) -> str:
    """The `config.json` of a trainer built in Python: plain values, and text for the rest."""

    def describe(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): describe(item) for key, item in value.items()}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if isinstance(value, str | int | None) else brief(value, limit=2000)

    left_out = ("raw_cfg", "trainstep")
    fields = {
        f.name: getattr(trainer, f.name)
        for f in dataclasses.fields(trainer)
        if f.name not in left_out
    }
    if trainer.precision == Precision(trainer.precision.compute_dtype):
        fields["precision"] = trainer.precision.compute_dtype
    if trainer.rng_streams == RngStreams(seed=trainer.seed):
        fields["rng_streams"] = None
    return json.dumps({DESCRIPTION_MARK: True, **describe(fields)}, indent=2)
