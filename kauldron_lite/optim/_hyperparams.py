"""The settings that `optax.inject_hyperparams` keeps in the state, and so in a checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.optim._adapt import adapted

_log = logging.getLogger(__name__)


def follow_config(
    optimizer: Any, params: Any, opt_state: Any, then: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """`opt_state` with the settings that have changed in the config, and the config's settings.

    Args:
        optimizer: That of today's config.
        params: The weights, of which only shapes and types are read.
        opt_state: A state that an earlier config may have made.
        then: What this function returned for that config, as far as it is known.
    """
    if not (held := _settings(opt_state)):
        return opt_state, {}

    def first_settings() -> dict[str, Any]:  # The compiler drops the rest of the state.
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), params)
        return _settings(adapted(optimizer, zeros).init(zeros))

    now = {key: np.asarray(x) for key, x in jax.jit(first_settings)().items() if key in held}
    taken = {key for key in now if _takes(key, np.asarray(held[key]), then.get(key), now[key])}

    def choose(path: Any, leaf: Any) -> Any:
        if (key := _name(path)) not in taken:
            return leaf
        return jax.device_put(now[key].astype(leaf.dtype), leaf.sharding)

    return jax.tree.map_with_path(choose, opt_state), {key: x.tolist() for key, x in now.items()}


def require_setting(opt_state: Any, name: str) -> None:
    """Refuses an optimizer in whose state the setting `name` cannot be changed."""
    if not _called(opt_state, name):
        raise UserError(
            f"The optimizer's state has no constant {name!r} to change. Build it like "
            "optax.inject_hyperparams(optax.adam)(learning_rate=1e-3). Beside a schedule, chain "
            "optax.inject_hyperparams(optax.scale)(step_size=1.0) and set hyperparam='step_size'."
        )


def reduce_setting(opt_state: Any, name: str, factor: float, least: float) -> tuple[Any, str]:
    """`opt_state` with each setting `name` times `factor` but not below `least`, and a report."""
    lower = {
        key: jnp.sign(x) * jnp.clip(abs(x) * factor, least, abs(x)).astype(x.dtype)
        for key, x in _called(opt_state, name).items()
    }
    values = " and ".join(f"{float(x):.4g}" for x in lower.values())
    new = jax.tree.map_with_path(lambda path, leaf: lower.get(_name(path), leaf), opt_state)
    return new, f"{name} is now {values}"


def _called(opt_state: Any, name: str) -> dict[str, Any]:
    return {key: x for key, x in _settings(opt_state).items() if key.endswith(f".{name}")}


def _takes(key: str, held: np.ndarray, then: Any, now: np.ndarray) -> bool:
    """Whether the config's value replaces the one that the state holds."""
    if _same(held, now) or (then is not None and _same(then, now)):
        return False
    if then is not None:
        if not _same(held, then):
            message = "`%s` was %s in the config and %s in the run. It is now the config's %s."
            _log.warning(message, key, np.asarray(then, now.dtype), held, now)
        return True
    if any(_same(held, now.astype(half)) for half in (jnp.bfloat16, jnp.float16)):
        return True  # Format 1 kept it in the type of the weights.
    _log.warning(
        "`%s` is %s in the config, but stays at the state's %s, which a callback may have set. "
        "To replace it, use ctx.replace_state, or change the config after the next checkpoint.",
        *(key, now, held),
    )
    return False


def _same(first: Any, second: Any) -> bool:
    return np.array_equal(np.asarray(first, float), np.asarray(second, float), equal_nan=True)


def _settings(opt_state: Any, above: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The injected values by path, but for those that a schedule sets at every update."""
    found = {}
    for path, node in jax.tree.leaves_with_path(opt_state, is_leaf=_is_injected):
        if _is_injected(node):
            at, field = (*above, *path), jax.tree_util.GetAttrKey
            for name in sorted(node.hyperparams.keys() - node.hyperparams_states.keys()):
                key = _name((*at, field("hyperparams"), jax.tree_util.DictKey(name)))
                found[key] = node.hyperparams[name]
            found |= _settings(node.inner_state, (*at, field("inner_state")))
    return found


def _is_injected(node: Any) -> bool:
    return hasattr(node, "hyperparams_states")


def _name(path: Any) -> str:
    return str(kontext.Path("opt_state", *kontext.Path.from_jax_path(path).parts))
