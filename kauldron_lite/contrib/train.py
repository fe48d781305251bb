"""Several optimizers on parts of one model, each with its own losses and update period."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, explain_missing_names, located, require_count, suggest
from kauldron_lite.optim import Rerun, as_part, require_transformation, update_with_extras
from kauldron_lite.state import Context, TrainState
from kauldron_lite.step import TrainStep, inputs_read

__all__ = ["MultiTrainStep", "multi_optimizer"]

__getattr__ = explain_missing_names(__name__)

_log = logging.getLogger(__name__)


def multi_optimizer(**loss_to_optimizer: optax.GradientTransformation) -> Any:
    """Combines one optimizer for each loss, as a GAN needs. Run it with `MultiTrainStep`.

    Args:
        **loss_to_optimizer: An optimizer for each name in the trainer's `train_losses`. Give each
            its own weights with `kd.optim.partial_updates`.
    """
    if not loss_to_optimizer:
        raise UserError("multi_optimizer takes an optimizer for each loss, by the loss's name.")
    for name, optimizer in loss_to_optimizer.items():
        require_transformation(f"multi_optimizer's {name!r}", optimizer)
    return _MultiOptimizer(loss_to_optimizer)


@dataclasses.dataclass(frozen=True, eq=False)
class _MultiOptimizer:
    loss_to_optimizer: Mapping[str, optax.GradientTransformation]
    _warned: set[str] = dataclasses.field(default_factory=set, repr=False)

    def init(self, params: Any) -> dict[str, Any]:
        return {name: as_part(part).init(params) for name, part in self.loss_to_optimizer.items()}

    def update(
        self,
        grads: Any,
        opt_state: Any,
        params: Any = None,
        *,
        part: str | None = None,
        **extra: Any,
    ) -> tuple[Any, Any]:
        """The updates and the next state of the optimizer named `part`."""
        if part is None:
            raise UserError("multi_optimizer needs trainstep=kd.contrib.train.MultiTrainStep().")
        optimizer = as_part(self.loss_to_optimizer[part])
        with located(f"optimizer.{part}"):
            return optimizer.update(grads, opt_state[part], params, **extra)

    def update_part(
        self, name: str, grads: Any, state: TrainState, loss: Any, rerun: Rerun
    ) -> tuple[Any, Any]:
        """`update` for a `TrainState`."""
        update = functools.partial(self.update, part=name)
        return update_with_extras(update, grads, state, loss, rerun)

    def claims(self, state: TrainState) -> dict[str, Any]:
        """For each optimizer, a tree that is True at the weights whose gradient it reads."""
        update = functools.partial(self.update_part, rerun=lambda params: (params, jnp.zeros(())))
        parts = {name: functools.partial(update, name) for name in self.loss_to_optimizer}
        claims = {name: inputs_read(f, state.params, state, 0.0)[0] for name, f in parts.items()}
        counts = kontext.flatten_with_path(jax.tree.map(lambda *x: sum(x), *claims.values()))
        self._warn([key for key in counts if counts[key] == 0], "No optimizer trains %s.")
        self._warn(
            [key for key in counts if counts[key] > 1],
            "Several optimizers train %s, and their updates are added. To give each its own "
            "weights, wrap the whole of each in kd.optim.partial_updates.",
        )
        return claims

    def _warn(self, keys: list[str], message: str) -> None:
        if keys and message not in self._warned:  # A step is traced several times.
            self._warned.add(message)
            _log.warning(message, f"`{keys[0]}`" + f" and {len(keys) - 1} more" * (len(keys) > 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _MultiContext(Context):
    """Adds each optimizer's share of `grads` and of `updates`, by its name."""

    subgrads: Any = None
    subupdates: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MultiTrainStep(TrainStep):
    """A train step that gives each optimizer of a `multi_optimizer` the gradient of its own loss.

    Every gradient is taken at the weights before the step.

    Attributes:
        update_every: How often each optimizer updates, by name. With n, it does at steps n, 2n and
            so on. In between, its weights and its state stay bit-identical. One that is not listed
            updates at every step.
    """

    update_every: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.update_every, Mapping):
            raise UserError("update_every takes periods by name, such as {'generator': 5}.")
        for name, period in self.update_every.items():
            require_count(f"update_every[{name!r}]", period)

    def _step(self, state: TrainState, batch: Any) -> tuple[TrainState, Context]:
        optimizer = self._checked_optimizer()
        start = _MultiContext.from_state_and_batch(state=state, batch=batch)
        grads, updates, opt_state, loss_states, totals = {}, {}, {}, {}, []
        for name, claim in optimizer.claims(state).items():
            losses = {name: self.aux.losses[name]}
            own, context = self.backward(start, loss_scale=state.loss_scale, losses=losses)
            loss_states.update(context.loss_states)
            totals.append(context.loss_total)
            own = jax.tree.map(lambda g, keep: g if keep else jnp.zeros_like(g), own, claim)
            rerun = functools.partial(self._gradients_at, start, losses)
            moved = optimizer.update_part(name, own, state, context.loss_total, rerun)
            is_due = (state.step + 1) % self.update_every.get(name, 1) == 0
            grads[name], updates[name], opt_state[name] = jax.tree.map(
                functools.partial(jnp.where, is_due),
                (own, *moved),
                (_nothing(own), _nothing(moved[0]), state.opt_state[name]),
            )
        context = context.replace(
            params=state.params,
            loss_states=loss_states,
            loss_total=sum(totals),
            grads=_added(grads),
            updates=_added(updates),
            subgrads=grads,
            subupdates=updates,
        )
        next_state = state.replace(
            step=state.step + 1,
            params=optax.apply_updates(state.params, context.updates),
            collections=context.collections,
            opt_state=opt_state,
        )
        return next_state, context

    def _gradients_at(self, start: Context, losses: Any, params: Any) -> tuple[Any, Any]:
        grads, context = self.backward(start.replace(params=params), losses=losses)
        return grads, context.loss_total

    def _checked_optimizer(self) -> _MultiOptimizer:
        if not isinstance(self.optimizer, _MultiOptimizer):
            raise UserError("MultiTrainStep needs optimizer=kd.contrib.train.multi_optimizer(...).")
        names, losses = self.optimizer.loss_to_optimizer, self.aux.losses
        for place, given in ("multi_optimizer", names), ("update_every", self.update_every):
            for name in given:
                if not losses.get(name):
                    raise UserError(f"{place} names no loss: {name!r}. {suggest(name, losses)}")
        for name in losses:
            if name not in names:
                raise UserError(
                    f"The loss {name!r} has no optimizer. Give it one, or put it in a dict of "
                    f"losses under {' or '.join(map(repr, names))}."
                )
        return self.optimizer


def _nothing(tree: Any) -> Any:
    """What can be added to any number, even to -0.0, without changing a bit."""
    return jax.tree.map(lambda x: jnp.full_like(x, -0.0), tree)


def _added(trees: Mapping[str, Any]) -> Any:
    return functools.reduce(optax.tree.add, trees.values())
