"""The half of a `TrainStep` that makes the first state, and lays states out on the devices."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kauldron_lite._copies import copy_with
from kauldron_lite._inherit import Inheriting, inherit
from kauldron_lite._types import Batch, Params, PyTree
from kauldron_lite.data import without_text
from kauldron_lite.nn import Preloads, set_train_property, with_loaded
from kauldron_lite.optim import adapted
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import (
    Context,
    InitTransform,
    NoopTransform,
    RngStreams,
    TrainState,
)
from kauldron_lite.step._adapter import ModelAdapter, adapter_for
from kauldron_lite.step._compiler import one_off_options
from kauldron_lite.step._precision import Precision
from kauldron_lite.step._program import Program
from kauldron_lite.step._trees import (
    same_structure,
    specs_of,
    with_shardings,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Initializer(Inheriting):
    """The base of `TrainStep`.

    Attributes:
        model: The model to train.
        optimizer: The Optax transformation.
        rng_streams: The model's random streams.
        sharding: How the state and the batch are split over the devices.
        init_transform: Changes the state that `init` makes.
        precision: The types of the matrix products and of the weights.
    """

    model: Any = inherit("model")
    optimizer: optax.GradientTransformation = inherit("optimizer")
    rng_streams: RngStreams = inherit("rng_streams")
    sharding: ShardingStrategy = inherit("sharding")
    init_transform: InitTransform = inherit("init_transform")
    precision: Precision = inherit("precision")
    _deterministic: bool = dataclasses.field(default=inherit("setup.deterministic"), repr=False)

    def init(
        self,
        elem_spec: Batch,
        *,
        model_method: str | None = None,
        skip_transforms: bool = False,
        skip_optimizer: bool = False,
    ) -> TrainState:
        """The state at step 0, created already sharded.

        Args:
            elem_spec: The shapes and types of a batch, such as `train_ds.element_spec`.
            model_method: A method of the model to initialise it with, instead of `__call__`.
            skip_transforms: Whether to leave out `init_transform`.
            skip_optimizer: Whether to leave `opt_state` as None.
        """
        self._require_filled("model")
        spec = specs_of(without_text(elem_spec))
        given = self._load(spec, model_method), self._seed
        state = (self._twin or self)._init_program(_new_state, spec, model_method)(given)
        if not skip_transforms:
            state = self._init_transform(state)
        if self.optimizer is not None and not skip_optimizer:
            is_ours = not self._is_subclassed and isinstance(self.init_transform, NoopTransform)
            state = self._init_program(_with_optimizer, spec, model_method, donate=is_ours)(state)
        if not skip_transforms:
            state = self._init_transform_after_optimizer(state)
        return state

    def _init_program(
        self, part: Callable[..., TrainState], spec: Batch, method: str | None, donate: bool = True
    ) -> Program:
        """One part of `init`, sharded. The state's specs and the state itself share its trace."""

        def init(given: Any) -> TrainState:
            return self._lay_out(part(self, given, spec, method), spec, method)

        leaves, structure = jax.tree.flatten(spec)
        options = one_off_options(self.sharding.platform, deterministic=self._deterministic is True)
        settings = {"compiler_options": options, "donate_argnums": 0 if donate else ()}
        key = part, structure, *leaves, method, donate
        return self._programs.setdefault(key, Program(init, self.sharding, **settings))

    def _init_model(self, elem_spec: Batch, *, model_method: str | None = None) -> TrainState:
        params, collections, _ = self._adapter.unbox(self._variables(elem_spec, model_method))
        params, collections = with_loaded(params, collections, self._loaded)
        return TrainState(
            step=jnp.int32(0),
            params=params,
            collections=collections,
            opt_state=None,
            loss_scale=self.precision._first_scale(),
        )

    def _load(self, elem_spec: Batch, method: str | None) -> dict[Any, jax.Array]:
        """The weights that modules bring with them."""
        *boxed, preloads = jax.eval_shape(lambda: self._variables(elem_spec, method))
        if not preloads.is_wanted:
            return {}
        state = TrainState(step=np.int32(0), params=boxed[0], collections=boxed[1], opt_state=None)
        specs = with_shardings(self._adapter.unbox(state), self.sharding.state_shardings(state))
        return preloads.load({"params": specs.params, **specs.collections})

    def _init_transform(self, state: TrainState) -> TrainState:
        return self.init_transform.transform(state)

    def _init_transform_after_optimizer(self, state: TrainState) -> TrainState:
        return self.init_transform.transform_after_optimizer(state)

    def _init_optimizer(self, state: TrainState) -> TrainState:
        return state.replace(opt_state=self.optimizer.init(state.params))

    def _beside(self, params: Params) -> Self:
        """This step, with its optimizer made fit for these weights: in float32, for instance."""
        return self._with(optimizer=adapted(self.optimizer, params))

    def _variables(self, elem_spec: Batch, method: str | None) -> tuple[Params, PyTree, Preloads]:
        """New parameters and collections, still in their boxes of partitioning metadata."""
        leaves, structure = jax.tree.flatten(elem_spec)
        program = (self._twin or self)._program(_new_variables, static_argnums=(0, 1, 2))
        return program(tuple(leaves), structure, method, self._seed)

    def _shardings(self, state: TrainState, elem_spec: Batch, method: str | None = None) -> Any:
        """Where each leaf of `state` belongs."""
        state = specs_of(state)
        boxed = jax.eval_shape(lambda: self._variables(elem_spec, method))
        if not same_structure(boxed, self._adapter.unbox(boxed)):
            state = state.replace(params=boxed[0], collections=boxed[1])
        return self.sharding.state_shardings(state)

    def _lay_out(
        self, state: TrainState, elem_spec: Batch, method: str | None = None
    ) -> TrainState:
        # Weak types go too: a state that lost one after its first update would compile twice.
        state = jax.tree.map(lambda x, s: jnp.asarray(x, s.dtype), state, specs_of(state))
        return jax.lax.with_sharding_constraint(state, self._shardings(state, elem_spec, method))

    def _with(self, **attributes: Any) -> Self:
        """A copy for one trace. Unlike `replace`, it runs no subclass's `__post_init__` again."""
        return copy_with(self, **attributes, _programs={})

    def _program(self, function: Callable[..., Any], **options: Any) -> Any:
        """`function(self, ...)` under `jax.jit`, compiled once for this object."""
        key = (function, repr(options))
        if key not in self._programs:
            self._programs[key] = jax.jit(functools.partial(function, self), **options)
        return self._programs[key]

    @abc.abstractmethod
    def _unchecked(self, function: Callable[..., Any], *args: Any) -> Any: ...

    @property
    @abc.abstractmethod
    def _is_subclassed(self) -> bool: ...

    @property
    def _adapter(self) -> ModelAdapter:
        return adapter_for(self.model)

    @functools.cached_property
    def _loaded(self) -> dict[Any, jax.Array]:
        return {}

    @functools.cached_property
    def _seed(self) -> Any:
        """The seed as an argument, so that all seeds share the initialisation's program."""
        streams = self.rng_streams
        is_plain = type(streams) is RngStreams and type(streams.seed) is int
        return np.uint32(streams.seed) if is_plain and 0 <= streams.seed < 2**32 else None

    @functools.cached_property
    def _twin(self) -> Self | None:
        return None  # A sweep sets it, to what `twin_of` gave for an earlier step like this.

    @functools.cached_property
    def _programs(self) -> dict[Any, Any]:
        return {}


def _new_state(step: Initializer, given: Any, spec: Batch, method: str | None) -> TrainState:
    loaded, seed = given
    return copy_with(step, _loaded=loaded, _seed=seed)._init_model(spec, model_method=method)


def _with_optimizer(step: Initializer, state: TrainState, *_: Any) -> TrainState:
    return step._beside(state.params)._init_optimizer(state)


def _new_variables(
    step: Initializer, leaves: Sequence[Any], structure: Any, method: str | None, seed: Any
) -> tuple[Params, PyTree, Preloads]:
    streams = step.rng_streams if seed is None else copy_with(step.rng_streams, seed=seed)
    batch = structure.unflatten([jnp.zeros(spec.shape, spec.dtype) for spec in leaves])
    context = Context(step=jnp.int32(0), batch=batch)
    with step.sharding.set_global_mesh(), set_train_property(True):
        init = functools.partial(step._adapter.init, context, streams.init_rngs(), method)
        params, collections, preloads = step._unchecked(init)
    return step.precision._cast_params(params), collections, preloads
