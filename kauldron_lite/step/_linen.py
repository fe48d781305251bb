"""The model adapter for Flax Linen."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp

from kauldron_lite import external, kontext
from kauldron_lite._types import Params, PyTree
from kauldron_lite.nn import Preloads, model_inputs, set_train_property
from kauldron_lite.state import Context

_MATRIX_LAYERS = (
    nn.Dense,
    nn.DenseGeneral,
    nn.Einsum,
    nn.Conv,
    nn.ConvLocal,
    nn.ConvTranspose,
    nn.MultiHeadDotProductAttention,
)

# Part of JAX's cache keys. Without it, an `nn.jit` module would reuse a trace that was made with
# other interceptors, or with none.
_interceptors = jax.make_user_context(default_value=())


@dataclasses.dataclass(frozen=True)
class LinenAdapter:
    """A `ModelAdapter` for a module whose `kontext.Key` fields name its inputs."""

    model: nn.Module

    def init(
        self, context: Context, rngs: Mapping[str, jax.Array], method: str | None
    ) -> tuple[Params, PyTree, Preloads]:
        (args, kwargs), preloads = model_inputs(self.model, context), Preloads()
        with intercept(preloads.record, key=preloads.key):
            variables = self.model.init(dict(rngs), *args, method=method, mutable=True, **kwargs)
        return *_split(variables), preloads

    def unbox(self, tree: PyTree) -> PyTree:
        return nn.unbox(tree)

    def apply(self, context: Context, rngs: Mapping[str, jax.Array], method: str | None) -> Context:
        args, kwargs = model_inputs(self.model, context)
        preds, variables = self.model.apply(
            {"params": context.params, **context.collections},
            *args,
            rngs=dict(rngs),
            method=method,
            mutable=flax.core.DenyList("params"),
            capture_intermediates=True,
            **kwargs,
        )
        collections = dict(variables)
        interms = collections.pop("intermediates", {})
        return context.replace(preds=preds, interms=interms, collections=collections)

    def guess_variables(self) -> tuple[Params, PyTree]:
        keys = kontext.get_keypaths(self.model)
        inputs: Any = {name: jnp.zeros((1, 1)) for name, key in keys.items() if key is not None}
        init = functools.partial(self.model.init, jax.random.key(0), mutable=True, **inputs)
        try:
            with set_train_property(False):
                return nn.unbox(_split(jax.eval_shape(init)))
        except Exception:  # The model wants other inputs than a matrix of floats.
            return {}, {}

    def returning_zeros(self) -> contextlib.AbstractContextManager[None]:
        is_inside = False

        def zeros(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            nonlocal is_inside
            if is_inside or context.module.scope is None or context.method_name == "setup":
                return call(*args, **kwargs)
            run = functools.partial(context.module.clone().init_with_output, mutable=True)
            is_inside = True
            try:
                specs = jax.eval_shape(
                    lambda: run(jax.random.key(0), *args, method=context.method_name, **kwargs)[0]
                )
            finally:
                is_inside = False
            return jax.tree.map(jnp.zeros_like, specs)

        return intercept(zeros, key=zeros)


@contextlib.contextmanager
def intercept(interceptor: Callable[..., Any], key: Hashable) -> Iterator[None]:
    """`nn.intercept_methods`, with traces cached apart for each `key`."""
    with _interceptors((*_interceptors.value, key)), nn.intercept_methods(interceptor):
        yield


@contextlib.contextmanager
def watch_layers(watcher: external.Watcher, key: Hashable) -> Iterator[None]:
    """A block in which each call of a layer of any style goes through `watcher`."""

    def translate(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, method = context.module, context.method_name
        run = functools.partial(call, *args, **kwargs)
        if module.scope is None or method == "setup":
            return run()
        function, kind = context.orig_method, kind_of(module)
        return watcher(external.LayerCall(module.path, kind, method, run, function, args, kwargs))

    with intercept(translate, key), external.watching(watcher):
        yield


def kind_of(module: Any) -> str:
    """The name of a module's class, or of the class that it wraps."""
    return module.__shown_name__() if hasattr(module, "__shown_name__") else type(module).__name__


@contextlib.contextmanager
def multiplying_in(dtype: str, param_dtype: str | None) -> Iterator[None]:
    """A block in which matrix layers compute in `dtype`, and return their input's type."""

    def run_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, method = context.module, context.method_name
        multiplies = (isinstance(layer, _MATRIX_LAYERS) and method == "__call__") or (
            isinstance(layer, nn.Embed) and method == "attend"
        )
        if not multiplies or layer.dtype is not None:
            return call(*args, **kwargs)
        # `layer` is the copy that Flax bound for this call; the user's module is not touched.
        object.__setattr__(layer, "dtype", jnp.dtype(dtype))
        try:
            output = call(*args, **kwargs)
        finally:
            object.__setattr__(layer, "dtype", None)
        given = jnp.result_type(args[0] if args else next(iter(kwargs.values())))
        return output.astype(given if jnp.issubdtype(given, jnp.floating) else jnp.float32)

    with intercept(run_layer, key=dtype), external.computing_in(dtype, param_dtype):
        yield


def _split(variables: Any) -> tuple[Params, PyTree]:
    variables = flax.core.unfreeze(variables)
    variables.pop("intermediates", None)
    return variables.pop("params", {}), variables
