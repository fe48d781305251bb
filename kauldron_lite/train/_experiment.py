"""A `Trainer`'s fields, and what follows from them without running anything."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import optax

from kauldron_lite import konfig
from kauldron_lite._errors import located
from kauldron_lite._inherit import fill
from kauldron_lite._paths import as_path
from kauldron_lite._types import Batch
from kauldron_lite.callbacks import Callback, Profiler, overrides
from kauldron_lite.checkpoints import BaseCheckpointer, Checkpointer, NoopCheckpointer
from kauldron_lite.data import Pipeline, chain_of
from kauldron_lite.evals import EvaluatorBase, as_evaluator
from kauldron_lite.external import as_module
from kauldron_lite.losses import Loss
from kauldron_lite.metrics import Metric
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import (
    Context,
    InitTransform,
    NoopTransform,
    RngStreams,
    TrainState,
)
from kauldron_lite.step import (
    Precision,
    TokenCount,
    TrainStep,
    full_context,
    source_spec_of,
    state_specs_of,
)
from kauldron_lite.train import _fields
from kauldron_lite.train._setup import Setup
from kauldron_lite.writers import KDMetricWriter, WriterBase

# In the order of filling: a component may inherit those before it.
_COMPONENTS = (
    "rng_streams",
    "train_ds",
    "eval_ds",
    "writer",
    "checkpointer",
    "init_transform",
    "exporter",
    "trainstep",
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Experiment:
    """The fields of a `Trainer`, whose docstring describes them."""

    seed: int = 0
    workdir: Any = None
    train_ds: Pipeline
    eval_ds: Pipeline | None = None
    model: Any
    rng_streams: RngStreams = dataclasses.field(default_factory=RngStreams)
    sharding: ShardingStrategy = dataclasses.field(default_factory=ShardingStrategy)
    num_train_steps: int | None = None
    stop_after_steps: int | None = None
    log_metrics_every: int = 100
    log_summaries_every: int = 1000
    train_losses: Mapping[str, Loss] = dataclasses.field(default_factory=dict)
    train_metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    train_summaries: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    writer: WriterBase = dataclasses.field(default_factory=KDMetricWriter)
    profiler: Profiler | None = None
    checkify_error_categories: frozenset[Any] = frozenset()
    schedules: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: optax.GradientTransformation
    checkpointer: BaseCheckpointer = dataclasses.field(
        default_factory=functools.partial(
            Checkpointer, save_interval_steps=None, save_interval_secs=300
        )
    )
    init_transform: InitTransform = dataclasses.field(default_factory=NoopTransform)
    exporter: Any = None
    trainstep: TrainStep = dataclasses.field(default_factory=TrainStep)
    evals: Mapping[str, EvaluatorBase] = dataclasses.field(default_factory=dict)
    callbacks: Mapping[str, Callback] = dataclasses.field(default_factory=dict)
    precision: Any = "float32"
    num_microbatches: int = 1
    steps_per_dispatch: int | str = "auto"
    tokens: TokenCount | None = None
    aux: Any = dataclasses.field(default_factory=dict)
    setup: Setup = dataclasses.field(default_factory=Setup)
    xm_job: Any = None
    raw_cfg: konfig.ConfigDict | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        if self.checkpointer is None:
            put("checkpointer", NoopCheckpointer())
        if not isinstance(self.precision, Precision):
            put("precision", Precision(self.precision))
        _fields.require_valid(self)
        put("model", as_module(self.model))
        put("workdir", None if self.workdir is None else as_path(self.workdir))
        put("checkify_error_categories", frozenset(self.checkify_error_categories))
        for name in _COMPONENTS:
            with located(name):
                put(name, fill(getattr(self, name), self))
        evals = {}
        for name, value in self.evals.items():
            with located(f"evals.{name}"):
                evals[name] = fill(as_evaluator(name, value), self)
        put("evals", evals)

    def init_state(
        self,
        *,
        skip_transforms: bool = False,
        skip_optimizer: bool = False,
        element_spec: Any = None,
    ) -> TrainState:
        """The state of a new run, at step 0.

        Args:
            skip_transforms: Leaves out `init_transform`.
            skip_optimizer: Leaves `opt_state` as None.
            element_spec: The shapes and types of a batch. If given, the training data is not
                opened.
        """
        return self.trainstep.init(
            self.batch_spec if element_spec is None else element_spec,
            skip_transforms=skip_transforms,
            skip_optimizer=skip_optimizer,
        )

    @functools.cached_property
    def state_specs(self) -> TrainState:
        """The shapes, types and shardings of the state. Nothing is allocated or compiled."""
        init = functools.partial(self.init_state, skip_transforms=True)
        return state_specs_of(self.trainstep, init, self.batch_spec)

    @functools.cached_property
    def context_specs(self) -> Context:
        """The shapes and types of everything that a key can name in a train step."""
        trace = functools.partial(full_context, self.trainstep)
        return jax.eval_shape(trace, self.state_specs, self.batch_spec)

    @property
    def steps_per_epoch(self) -> Any:
        """The updates in one pass over `train_ds`, or None if that is unknown."""
        return self.train_ds.steps_per_epoch

    @functools.cached_property
    def batch_spec(self) -> Batch:
        """The shapes and types of the first batch as the step gets it, which is without text."""
        with located("train_ds"):
            return chain_of(self.train_ds).spec(self._source_spec)

    @functools.cached_property
    def _source_spec(self) -> Batch:
        return source_spec_of(self.trainstep, self.train_ds)

    @property
    def _all_callbacks(self) -> dict[str, Callback]:
        return {**self.callbacks, **({"(profiler)": self.profiler} if self.profiler else {})}

    @property
    def _backward_hooks(self) -> tuple[Any, ...]:
        named = self.callbacks.items()
        return tuple(_fields.BackwardHook(n, c) for n, c in named if overrides(c, "on_backward"))

    def _config_json(self) -> str:
        return _fields.description(self) if self.raw_cfg is None else self.raw_cfg.to_json()
