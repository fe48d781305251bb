"""Optimizers made of other optimizers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kauldron_lite._errors import UserError, require_count
from kauldron_lite.optim._adapt import as_part
from kauldron_lite.optim._eval_weights import has_eval_weights


def named_chain(**transforms: optax.GradientTransformation) -> optax.GradientTransformation:
    """Chains Optax transformations, like `optax.chain`, and gives each a name.

    An override can then reach one part, as in `--cfg.optimizer.adam.b1=0.8`, and the optimizer's
    state is a dict by those names. Each part gets only the extra arguments that it takes.

    Args:
        **transforms: The transformations, in the order in which they apply.

    Examples:
        >>> optimizer = named_chain(clip=optax.clip_by_global_norm(1.0), sgd=optax.sgd(0.1))
        >>> list(optimizer.init({"w": 1.0}))
        ['clip', 'sgd']
    """
    for name, transform in transforms.items():
        require_transformation(f"named_chain's {name!r}", transform)
    return optax.named_chain(*((name, as_part(x)) for name, x in transforms.items()))


def partial_updates(
    optimizer: optax.GradientTransformation, mask: Any
) -> optax.GradientTransformation:
    """Trains some weights and freezes the rest.

    Frozen weights stay bit-identical, under weight decay too, and have no optimizer state. Put it
    outermost: a transformation that follows it in a chain can still move them.

    Args:
        optimizer: The optimizer of the trained weights. It sees no others.
        mask: True for the weights to train: a tree of bools, or a function from the weights to one,
            such as `kd.optim.select("head")`.

    Examples:
        >>> from kauldron_lite import kd
        >>> optimizer = partial_updates(optax.sgd(0.5), mask=kd.optim.select("head"))
        >>> grads = params = {"body": np.float32(1), "head": np.float32(1)}
        >>> updates, _ = optimizer.update(grads, optimizer.init(params))
        >>> jax.tree.map(float, updates)
        {'body': -0.0, 'head': -0.5}
    """
    require_transformation("partial_updates' optimizer", optimizer)

    def labels(params: Any) -> Any:
        chosen = mask(params) if callable(mask) else mask
        flags = jax.tree.leaves(chosen)
        if chosen is None or any(np.asarray(flag).dtype.kind not in "bi" for flag in flags):
            raise UserError(
                "partial_updates' mask must be a tree of bools or a function that returns one, "
                "such as kd.optim.select('head')."
            )
        if flags and not any(flags):
            raise UserError("partial_updates' mask freezes every weight.")
        return jax.tree.map(lambda flag: "train" if flag else "freeze", chosen)

    # Adding -0.0 changes no number, whereas adding 0.0 turns -0.0 into 0.0.
    freeze = optax.stateless_with_tree_map(lambda update, _: jnp.full_like(update, -0.0))
    parts = {"train": as_part(optimizer), "freeze": freeze}
    return optax.partition(parts, labels, mask_compatible_extra_args=True)


class SwitchState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    before: Any
    after: Any


def switch_at(
    step: int, *, before: optax.GradientTransformation, after: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Switches from one optimizer to another during a run, such as from Adam to L-BFGS.

    Args:
        step: How many updates `before` makes.
        before: The first optimizer.
        after: The second optimizer. Its state is initialised at the switch, and its schedules count
            from 0.
    """
    require_count("switch_at's step", step, least=0)
    require_transformation("switch_at's `before`", before)
    require_transformation("switch_at's `after`", after)
    first, second = as_part(before), as_part(after)

    def init(params: Any) -> SwitchState:
        state = SwitchState(jnp.zeros((), jnp.int32), first.init(params), second.init(params))
        if has_eval_weights(state):
            raise UserError(
                "switch_at cannot hold an optimizer that has weights of its own to evaluate: "
                "lookahead, a schedule-free one, or sam without opaque_mode. Make two runs."
            )
        return state

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        def early() -> tuple[Any, SwitchState]:
            updates, new = first.update(grads, state.before, params, **extra)
            return optax.tree.cast_like((updates, state._replace(before=new)), (grads, state))

        def late() -> tuple[Any, SwitchState]:
            old = jax.lax.cond(
                state.count == step, lambda: second.init(params), lambda: state.after
            )
            updates, new = second.update(grads, old, params, **extra)
            return optax.tree.cast_like((updates, state._replace(after=new)), (grads, state))

        updates, new = jax.lax.cond(state.count < step, early, late)
        return updates, new._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformationExtraArgs(init, update)


def require_transformation(place: str, value: Any) -> None:
    """Refuses what has no `init` and `update`."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise UserError(
            f"{place} must be an Optax transformation, such as optax.adam(1e-3), not {value!r}."
        )
