"""Modules that bring their own weights."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from kauldron_lite._errors import UserError
from kauldron_lite._types import Params, PyTree
from kauldron_lite.sharding import put_whole

_loads_later = jax.make_user_context(default_value=False)
_is_wanted = contextvars.ContextVar("is_wanted", default=True)


class Preloaded(nn.Module):
    """The base class of modules that load their own initial weights, such as pretrained ones.

    A subclass defines `load_variables`. A new run calls that wherever in the model the module sits,
    before the trainer's `init_transform`. A resume and `check` never do.
    """

    @nn.nowrap
    def load_variables(self, specs: PyTree) -> PyTree:
        """Loads this module's variables. Those that it leaves out stay as initialised.

        Args:
            specs: `{"params": ..., ...}`, with the shape, type and sharding of each variable.

        Returns:
            The same nested dicts or a part of them. A JAX array in them is donated to the run.
        """
        raise NotImplementedError

    @property
    def loads_later(self) -> bool:
        """Whether this `init` is a trainer's, after which it calls `load_variables`."""
        return _loads_later.value


@jax.tree_util.register_static
class Preloads:
    """The `Preloaded` modules that an initialisation has called. Several may share a path."""

    _has_met_any = False

    def __init__(self) -> None:
        self.modules: dict[tuple[tuple[str, ...], type], Preloaded] = {}

    @property
    def key(self) -> object:
        """For JAX's cache of traces, in which a hit would hide a module from `record`.

        JAX keeps the traces of each key for good, so all share one until there is any to hide.
        """
        return self if Preloads._has_met_any else Preloads

    def record(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """An interceptor of Linen's methods."""
        module = context.module
        if not (isinstance(module, Preloaded) and module.scope and module.is_initializing()):
            return call(*args, **kwargs)
        Preloads._has_met_any = True
        self.modules.setdefault((module.path, type(module)), module.clone())
        with _loads_later(True):
            return call(*args, **kwargs)

    @property
    def is_wanted(self) -> bool:
        """Whether there is anything to load."""
        return bool(self.modules) and _is_wanted.get()

    def load(self, specs: PyTree) -> dict[tuple[str, ...], jax.Array]:
        """Their variables, in the types and shardings of `specs`, by collection and path."""
        flat, loaded = traverse_util.flatten_dict(specs), {}
        for (path, _), module in reversed(self.modules.items()):  # An outer one has the last word.
            end = 1 + len(path)
            own = {(key[0], *key[end:]): x for key, x in flat.items() if key[1:end] == path}
            values = module.load_variables(traverse_util.unflatten_dict(own))
            for key, value in traverse_util.flatten_dict(values).items():
                if (spec := own.get(key)) is None or spec.shape != np.shape(value):
                    raise UserError(
                        f"{type(module).__name__} loads `{'.'.join(key)}` with shape "
                        f"{np.shape(value)}, but the model has {spec.shape if spec else 'none'}."
                    )
                value = value if value.dtype == spec.dtype else value.astype(spec.dtype)
                loaded[key[0], *path, *key[1:]] = put_whole(value, spec.sharding)
        return loaded


@contextlib.contextmanager
def loading_nothing() -> Iterator[None]:
    """A block that needs only the shapes of the weights."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def with_loaded(
    params: Params, collections: PyTree, loaded: dict[tuple[str, ...], jax.Array]
) -> tuple[Params, PyTree]:
    """The weights and collections, with the result of `Preloads.load` in place of theirs."""
    if not loaded:
        return params, collections
    flat = traverse_util.flatten_dict({"params": params, **collections}, keep_empty_nodes=True)
    variables = traverse_util.unflatten_dict(flat | loaded)
    return variables.pop("params"), variables
