"""The pure function from a state and a batch to the next state."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

from kauldron_lite._errors import UserError, require_sizes
from kauldron_lite._inherit import inherit
from kauldron_lite._types import Batch, Params, PyTree
from kauldron_lite.data import without_text
from kauldron_lite.losses import total_loss
from kauldron_lite.optim import Rerun, is_half, update_with_extras
from kauldron_lite.state import (
    AuxiliariesState,
    Context,
    TrainState,
)
from kauldron_lite.step import _gradients
from kauldron_lite.step._forward import Auxiliaries, forward_with_loss
from kauldron_lite.step._gauges import TokenCount
from kauldron_lite.step._initializer import Initializer
from kauldron_lite.step._numbers import Lifter, Numbers
from kauldron_lite.step._trees import (
    inputs_read,
    require_same_specs,
    specs_of,
)

Backward = Callable[[Context], tuple[Params, Context]]


class Update(NamedTuple):
    """One update, worked out but not yet accepted."""

    state: TrainState
    context: Context
    grad_norm: jax.Array
    is_finite: jax.Array
    overflowed: jax.Array  # Under float16: the loss scale was too large for this batch.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainStep(Initializer):
    """Initialises a state and updates it. Every field comes from the `Trainer` by default.

    To change the update, subclass this and override `_step`. For a loop of your own, call
    `trainer.trainstep.step`.

    Attributes:
        num_microbatches: The parts of a batch over which `backward` accumulates gradients.
        schedules: The functions of the step that are logged.
        tokens: What `tokens_seen` counts.
        backward_hooks: The callbacks' `on_backward` methods, the outermost first.
        checkify_error_categories: The `checkify` errors that training looks for.
        aux: The train losses, metrics and summaries.
    """

    num_microbatches: int = inherit("num_microbatches")
    schedules: Mapping[str, Any] = inherit("schedules")
    tokens: TokenCount | None = inherit("tokens")
    backward_hooks: Sequence[Callable[[Backward, Context], Any]] = inherit("_backward_hooks")
    checkify_error_categories: frozenset[Any] = inherit("checkify_error_categories")
    aux: Auxiliaries = dataclasses.field(default_factory=Auxiliaries)

    def __post_init__(self) -> None:
        require_sizes(self, "num_microbatches")

    def step(
        self,
        state: TrainState,
        batch: Batch,
        *,
        return_losses: bool = False,
        return_metrics: bool = False,
        return_summaries: bool = False,
        checkify_error_categories: frozenset[Any] = frozenset(),
    ) -> tuple[TrainState, AuxiliariesState]:
        """Makes one update, compiled.

        Args:
            state: It is donated, so use the one that is returned.
            batch: One batch, to which no `batch_transforms` are applied here.
            return_losses: Whether to return the losses' states.
            return_metrics: Whether to return the metrics' states.
            return_summaries: Whether to return the summaries' states.
            checkify_error_categories: The `checkify` errors to look for. They are not raised, but
                returned as the second result's `error`.

        Returns:
            The next state, and the states that were asked for.
        """
        self._require_filled("model")
        program = self._program(_plain_step, static_argnums=(2, 3), donate_argnums=0)
        wanted = (return_losses, return_metrics, return_summaries)
        return program(state, without_text(batch), wanted, frozenset(checkify_error_categories))

    def backward(
        self, context: Context, *, loss_scale: Any = None, losses: Mapping[str, Any] | None = None
    ) -> tuple[Params, Context]:
        """The whole batch's gradients and the forward context, after every `on_backward`.

        Args:
            context: The weights, collections and batch to start from.
            loss_scale: Pass `state.loss_scale`; the gradients come back unscaled.
            losses: The losses to compute and differentiate, by name. By default the train losses.
        """
        if losses is not None:
            step = self._with(aux=self.aux.replace(losses=losses))
            return TrainStep.backward(step, context, loss_scale=loss_scale)
        backward: Backward = functools.partial(self._gradients, loss_scale=loss_scale)
        for hook in reversed(self.backward_hooks):
            backward = functools.partial(hook, backward)
        grads, result = backward(context)
        if result.loss_total is None:  # An `on_backward` has made the gradients by itself.
            result = self._forward(result, None)
        return grads, result

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Context]:
        """The update itself, as a pure function. This is the method to override.

        Args:
            state: The state before the update.
            batch: The whole batch, not yet split into microbatches.

        Returns:
            The next state, and the context with `grads` and `updates`. Its metrics and summaries
            may be left for the caller to fill in.
        """
        start = Context.from_state_and_batch(state=state, batch=batch)
        grads, context = self.backward(start, loss_scale=state.loss_scale)

        def rerun(params: Params) -> tuple[Params, Any]:
            grads, context = self.backward(start.replace(params=params))
            return grads, context.loss_total

        updates, opt_state = self._with(_rerun=rerun)._optimize(grads, state, context.loss_total)
        next_state = state.replace(
            step=state.step + 1,
            params=optax.apply_updates(state.params, updates),
            collections=context.collections,
            opt_state=opt_state,
        )
        context = context.replace(params=state.params, grads=grads, updates=updates)
        return next_state, self.aux.update_context(context) if self._replaces_step else context

    def _optimize(self, grads: Params, state: TrainState, loss: Any) -> tuple[Params, PyTree]:
        return update_with_extras(self.optimizer.update, grads, state, loss, self._rerun)

    def _optimize_without_model(self, grads: Params, state: TrainState, loss: Any) -> Any:
        """For a trace that tells which weights the optimizer reads and moves."""
        return self._with(_rerun=lambda params: (params, loss))._optimize(grads, state, loss)

    def _via_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Context]:
        """`_step` for a subclass that replaces the public `step`, which shows only its states."""
        if state.loss_scale is not None:
            raise UserError(f"Under float16, {type(self).__name__} must override `_step` instead.")
        new, aux = self.step(
            state, batch, return_losses=True, return_metrics=True, return_summaries=True
        )
        return new, Context.from_state_and_batch(state=state, batch=batch).replace(
            loss_states=aux.loss_states,
            metric_states=aux.metric_states,
            summary_states=aux.summary_states,
        )

    def _forward(self, context: Context, microbatch: Any) -> Context:
        rngs = self._lifter.function(self.rng_streams.train_rngs)(context.step)
        if microbatch is not None:
            rngs = {name: jax.random.fold_in(key, microbatch) for name, key in rngs.items()}
            context = context.replace(batch=self._shard_batch(context.batch))
        losses = _with_lifted_weights(self.aux.losses, self._lifter, "losses")
        return forward_with_loss(
            context, model=self.model, losses=losses, rngs=rngs, is_training=True
        )[1]

    def _microbatches(self, batch: Batch) -> Any:
        """`batch` with a leading axis of microbatches, or None if it is not split."""
        count = self.num_microbatches
        if count == 1 or any(len(x) % count for x in jax.tree.leaves(batch)):
            return None  # Only the smaller last batch of an epoch can fail to divide.
        return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)

    def _gradients(self, context: Context, loss_scale: Any) -> tuple[Params, Context]:
        scale = 1.0 if loss_scale is None else loss_scale.scale
        if (microbatches := self._microbatches(context.batch)) is None:
            grads, context = _gradients.whole_batch(self._forward, context, scale)
        else:
            grads, context = _gradients.accumulate(self._forward, context, microbatches, scale)
        if loss_scale is not None:
            grads = jax.tree.map(lambda g: (g / scale).astype(g.dtype), grads)
        return grads, context

    def _shard_batch(self, batch: Batch) -> Any:
        shardings = self.sharding.batch_shardings(specs_of(batch))
        return jax.lax.with_sharding_constraint(batch, shardings)

    def _propose(self, state: TrainState, batch: Batch, *, plain: bool = False) -> Update:
        """Runs the update, with `plain` always `_step`, on the mesh and in the run's precision."""
        own = self._beside(state.params)
        step = own._via_step if self._replaces_step and not plain else own._step
        with self.sharding.set_global_mesh(), self.precision.apply():
            new, context = step(state, self._shard_batch(batch))
        hint = "What a model sows belongs in the collection 'intermediates'."
        require_same_specs(state.collections, new.collections, culprit="The model", hint=hint)
        require_same_specs(state, new, culprit="An update")
        new = new.replace(step=state.step + 1)  # Whatever a subclass does, or no loop would end.
        if context.loss_total is None:
            context = context.replace(loss_total=total_loss(context.loss_states or {}))
        grad_norm, grads_are_finite = _gradients.global_norm(own._in_use(context.grads, state))
        loss_is_finite = jnp.isfinite(context.loss_total)
        overflowed = jnp.bool_(False)
        if state.loss_scale is not None:
            overflowed = loss_is_finite & ~grads_are_finite & (state.loss_scale.scale > 1)
            new = new.replace(loss_scale=self.precision._next_scale(state.loss_scale, overflowed))
        return Update(new, context, grad_norm, loss_is_finite & grads_are_finite, overflowed)

    def _in_use(self, grads: Params, state: TrainState) -> Any:
        """The gradients that the optimizer reads. Those of frozen weights are so never computed."""
        if self._is_customised:
            return grads
        is_read, leaves = jax.tree.map(self._lifter.has_read, grads), jax.tree.leaves(grads)
        # The update's own trace cannot tell if it was given copies, or one array for two weights.
        is_plain = len(set(map(id, leaves))) == len(leaves) and not any(map(is_half, leaves))
        if not (is_plain and any(jax.tree.leaves(is_read))):
            is_read, _, _ = inputs_read(self._optimize_without_model, grads, state, 0.0)
        return jax.tree.map(lambda grad, read: grad if read else None, grads, is_read)

    def _lifted(self, lifter: Lifter) -> Self:
        """This step, taking its seed, its loss weights and its optimizer's numbers as arguments."""
        return self._with(
            optimizer=lifter.method(self.optimizer, "update"),
            rng_streams=lifter.method(self.rng_streams, "train_rngs"),
            _lifter=lifter,
        )

    def _unchecked(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` without the model's `checkify.check`s, which `jax.jit` would refuse."""
        if not self.checkify_error_categories:
            return function(*args)
        return checkify.checkify(function, frozenset())(*args)[1]

    @property
    def _is_subclassed(self) -> bool:
        return type(self) is not TrainStep

    @property
    def _is_customised(self) -> bool:
        return self._replaces_step or type(self)._step is not TrainStep._step

    @property
    def _replaces_step(self) -> bool:
        return type(self).step is not TrainStep.step

    @functools.cached_property
    def _lifter(self) -> Lifter:
        return Lifter()

    @functools.cached_property
    def _rerun(self) -> Rerun | None:
        return None  # `_step` sets it on a copy.

    @functools.cached_property
    def _numbers(self) -> Numbers:
        return Numbers()


def select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """One of two pytrees, chosen on the device."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def skipped(state: TrainState, new: TrainState) -> TrainState:
    """The state after a step whose update is thrown away."""
    return state.replace(step=new.step, loss_scale=new.loss_scale)


def _with_lifted_weights(losses: Any, lifter: Lifter, tag: str) -> Any:
    if isinstance(losses, Mapping):  # They keep their order, which is that of their sum.
        return {k: _with_lifted_weights(x, lifter, f"{tag}/{k}") for k, x in losses.items()}
    return jax.tree.map(lambda loss: lifter.method(loss, "get_weight", tag), losses)


def _plain_step(
    step: TrainStep,
    state: TrainState,
    batch: Batch,
    wanted: tuple[bool, bool, bool],
    errors: frozenset[Any],
) -> tuple[TrainState, AuxiliariesState]:
    def run() -> tuple[TrainState, AuxiliariesState]:
        update = step._propose(state, batch, plain=True)
        new = select(update.overflowed, skipped(state, update.state), update.state)
        aux = step.aux.update_context(update.context).get_aux_state(
            return_losses=wanted[0], return_metrics=wanted[1], return_summaries=wanted[2]
        )
        return step._lay_out(new, specs_of(batch)), aux

    error, (new, aux) = checkify.checkify(run, errors)() if errors else (None, step._unchecked(run))
    return new, aux.replace(error=error)
