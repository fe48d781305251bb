"""The Linen module that runs a model of any style."""

import dataclasses
import functools
import inspect
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_kind
from kauldron_lite._types import PyTree
from kauldron_lite.external._adapters import Adapter, Adapters, Dense
from kauldron_lite.external._examples import batched, first_example, on_each_example
from kauldron_lite.external._functional import Functional, FunctionalStyle
from kauldron_lite.external._kinds import is_foreign, is_from, no_model
from kauldron_lite.external._layers import Path, recording
from kauldron_lite.external._precision import in_precision
from kauldron_lite.external._style import Call, Result, Style, Variables
from kauldron_lite.nn import PicksInputs, Preloaded, train_property

_log = logging.getLogger(__name__)
_TRAIN_FLAGS = ("train", "training", "is_training")
_EVAL_FLAGS = ("deterministic", "inference")


class _Opaque:
    def __init__(self, value: Any) -> None:
        self.value = value

    def is_like(self, other: Any) -> bool:
        if other is self.value:
            return True
        leaves, structures = zip(*map(jax.tree.flatten, (self.value, other)), strict=True)
        return operator.eq(*structures) and all(map(operator.is_, *leaves))


class ExternalModule(Preloaded, PicksInputs):
    """Wraps an NNX, Equinox, Linen or functional model, unchanged, as a `Trainer`'s model.

    The result is a Linen module, so it can also be a layer of another. An NNX or Equinox instance
    starts from the weights that it holds, and is never modified. A call that declares `key` or
    `rngs` gets fresh random numbers.

    Attributes:
        model: A Linen module, an NNX or Equinox instance, or a `Functional`.
        keys: The model's inputs: one key, a list for positional arguments, or a dict for named
            ones. None takes the model's own `kontext.Key` fields or, if it has none, the whole
            batch.
        train_kwarg_name: The name of an argument that is to be True in training and False in
            evaluation. One named `deterministic` or `inference` gets the opposite.
        per_example: Calls the model on each example, under `vmap` with the axis name "batch".
            Equinox's layers need it.
        state: The `eqx.nn.State` from `eqx.nn.make_with_state`. The call takes it as `state`, or as
            an argument annotated with that type, and returns `(output, state)`.

    Examples:
        >>> model = ExternalModule(model=nn.Dense(10), keys="batch.image")
        >>> jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 64)))["params"]["kernel"]
        ShapeDtypeStruct(shape=(64, 10), dtype=float32)
    """

    model: Any = dataclasses.field(hash=False)
    keys: str | Sequence[str] | Mapping[str, str] | None = dataclasses.field(
        default=None, hash=False
    )
    train_kwarg_name: str | None = None
    per_example: bool = False
    state: Any = dataclasses.field(default=None, hash=False)
    _given: _Opaque | None = dataclasses.field(default=None, compare=False, kw_only=True)
    is_training = train_property()

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) and not is_foreign(self.model):
            raise no_model("ExternalModule.model", self.model)
        keys = str | Sequence | Mapping | None
        require_kind("ExternalModule.keys", self.keys, keys, "a key, or a list or dict of keys")
        require_kind("ExternalModule.train_kwarg_name", self.train_kwarg_name, str | None, "a name")
        require_kind("ExternalModule.per_example", self.per_example, bool, "True or False")
        if self.state is not None and not (
            is_from(self.model, "equinox", "Module") and is_from(self.state, "equinox.nn", "State")
        ):
            raise UserError(
                "ExternalModule.state is for the eqx.nn.State of an Equinox model. Other models "
                "hold their own state, and a Functional with has_state makes its own."
            )
        # Linen's transformations copy a field as a pytree, which would untie NNX's shared weights.
        given = self._given if self._given and self._given.is_like(self.model) else None
        object.__setattr__(self, "_given", given or _Opaque(self.model))
        object.__setattr__(self, "model", given.value if given else self.model)
        super().__post_init__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model.

        Args:
            *args: Its positional inputs.
            **kwargs: Its named inputs.
        """
        return self._call("__call__", *args, **kwargs)

    @nn.nowrap
    def __getattr__(self, name: str) -> Any:
        """The model's own methods, for an evaluator's `model_method` and for a parent module."""
        method = getattr(type(vars(self).get("model")), name, None)
        if name.startswith("_") or not callable(method) or getattr(method, "nowrap", False):
            return super().__getattr__(name)
        return (lambda module, *args, **kwargs: module._call(name, *args, **kwargs)).__get__(self)

    @nn.nowrap
    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *dir(type(self.model))]

    def __repr__(self) -> str:
        model = self.model if isinstance(self.model, nn.Module) else f"{self.__shown_name__()}(...)"
        return f"ExternalModule(model={model}, keys={self.keys!r}, per_example={self.per_example})"

    @nn.nowrap
    def __shown_name__(self) -> str:
        """What `kd.inspect` calls this layer."""
        return type(self.model).__name__

    @nn.nowrap
    def __kontext_keys__(self) -> dict[str, Any]:
        if self.keys is None:
            return kontext.get_keypaths(self.model)
        return dict(self.keys) if isinstance(self.keys, Mapping) else {"keys": self.keys}

    @nn.nowrap
    def inputs_from(self, context: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.keys is None and not kontext.is_key_annotated(self.model):
            return (context.batch,), {}
        inputs = kontext.resolve_from_keyed_obj(context, self)
        if isinstance(self.keys, Mapping | None):
            return (), inputs
        return (inputs["keys"],) if isinstance(self.keys, str) else tuple(inputs["keys"]), {}

    @nn.nowrap
    def load_variables(self, specs: PyTree) -> PyTree:
        if isinstance(self.model, nn.Module | Functional):
            return {}
        held = nn.unbox(self._style().initial(Call("__call__", (), {}, {}, is_training=False)))
        values, places = (traverse_util.flatten_dict(x) for x in (held, specs))
        for key, x in values.items():
            if isinstance(x, jax.ShapeDtypeStruct):
                path = ".".join(key)
                raise UserError(f"The model holds no value for `{path}`. Build it with weights.")
            if isinstance(x, jax.Array):  # The run will donate them.
                place = places[key].sharding if jax.process_count() == 1 else None
                values[key] = jax.device_put(x, place, may_alias=False)
        return traverse_util.unflatten_dict(values)

    @nn.nowrap
    def with_variables(self, variables: Variables) -> Any:
        """Returns a copy of the model that holds other variables, as `TrainedModel.module` does.

        Args:
            variables: The weights under "params", and each other collection under its name.
        """
        if isinstance(self.model, nn.Module):
            return self.model.bind(variables)
        return self._style().rebuilt(variables)

    def adapter_of(self, layer: Dense) -> Adapter | None:
        """Returns None. `Lora` intercepts this call to give a layer its adapter.

        Args:
            layer: The path and the sizes of one of the model's dense layers.
        """
        return None

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        scope: Any = self.scope
        if scope is None:
            raise UserError("An ExternalModule is a Linen module: call it through `apply`.")
        rngs = {"default": jax.random.key(0)} | {name: self.make_rng(name) for name in scope.rngs}
        if self.is_initializing():
            self._warn_of_unset_flag(method, args, kwargs)
        has_modes = self.train_kwarg_name or not isinstance(self.model, nn.Module | Functional)
        call = Call(method, args, kwargs, rngs, bool(has_modes and self.is_training))
        try:
            if isinstance(self.model, nn.Module):
                return self._call_linen(self._with_flag(call))
            return self._call_foreign(self._style(), call)
        except (TypeError, ValueError, AttributeError, IndexError, NameError) as error:
            if not isinstance(error, UserError) and (hint := self._hint(error, args)):
                error.add_note(hint)
            raise

    @nn.nowrap
    def _call_linen(self, call: Call) -> Any:
        model = self.model.copy(parent=self.scope.rewound())  # type: ignore[union-attr]
        if not self.per_example:
            return call.of(getattr(model, call.method))
        arrays, with_arrays = batched(call)
        axes: Any = {"intermediates": 0, True: None}
        return nn.vmap(
            lambda model, arrays: with_arrays(arrays).of(getattr(model, call.method)),
            variable_axes=axes,
            split_rngs={"params": False, True: True},
            axis_name="batch",
        )(model, arrays)

    @nn.nowrap
    def _call_foreign(self, style: Style, call: Call) -> Any:
        if self.is_initializing() and not self._variables():
            initial = style.initial(first_example(call) if self.per_example else call)
            if self.loads_later and not isinstance(self.model, Functional):
                initial = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), initial)
            self._put(initial)
        adapters = {x.path: pair for x in style.dense_layers() if (pair := self.adapter_of(x))}
        run = functools.partial(_run, style, nn.unbox(self._variables()), adapters, self.path)
        run = functools.partial(on_each_example, run) if self.per_example else run
        result = in_precision(functools.partial(run, self._with_flag(call)))
        if not self.is_initializing():
            self._put(result.collections)
        earlier = traverse_util.flatten_dict(self.variables.get("intermediates", {}))
        sown = {key: earlier[key] + x if key in earlier else x for key, x in result.sown.items()}
        self._put({"intermediates": traverse_util.unflatten_dict(sown)})
        return result.output

    @nn.nowrap
    def _style(self) -> Style:
        if isinstance(self.model, Functional):
            return FunctionalStyle(self.model)
        if is_from(self.model, "equinox", "Module"):
            from kauldron_lite.external._equinox import EquinoxStyle

            return EquinoxStyle(self.model, self.state)
        from kauldron_lite.external._nnx import NnxStyle

        return NnxStyle(self.model)

    @nn.nowrap
    def _variables(self) -> Variables:
        variables = flax.core.unfreeze(dict(self.variables))
        return {name: tree for name, tree in variables.items() if tree and name != "intermediates"}

    @nn.nowrap
    def _put(self, variables: Variables) -> None:
        for collection, tree in variables.items():
            if self.is_mutable_collection(collection):
                for name, value in tree.items():
                    self.put_variable(collection, name, value)

    @nn.nowrap
    def _with_flag(self, call: Call) -> Call:
        if (name := self.train_kwarg_name) is None:
            return call
        flag = {name: call.is_training != (name in _EVAL_FLAGS)}
        return dataclasses.replace(call, kwargs=flag | dict(call.kwargs))

    @nn.nowrap
    def _warn_of_unset_flag(self, method: str, args: Any, kwargs: Any) -> None:
        is_function = isinstance(self.model, Functional) and method == "__call__"
        function = self.model.apply if is_function else getattr(type(self.model), method, None)
        if function is None:
            raise UserError(f"{self.__shown_name__()} has no {method}, so it cannot be called.")
        unfilled = list(inspect.signature(function).parameters)[1 + len(args) :]
        flags = [name for name in unfilled if name in _TRAIN_FLAGS and name not in kwargs]
        if flags and self.train_kwarg_name is None:
            _log.warning(
                "%s takes `%s`, which nothing sets. To have it follow training and evaluation, "
                "use ExternalModule(train_kwarg_name=%r).",
                *(self.__shown_name__(), flags[0], flags[0]),
            )

    @nn.nowrap
    def _hint(self, error: Exception, args: Any) -> str | None:
        if self.per_example and "axis name" in str(error):
            return "With per_example, the axis of the examples is named 'batch'."
        if self.keys is None and any(isinstance(x, Mapping) for x in args):
            return (
                f"{self.__shown_name__()} has no keys, so it got the whole batch. Name its input: "
                "kd.nn.ExternalModule(model=model, keys='batch.x')."
            )
        if is_from(self.model, "equinox", "Module") and not self.per_example:
            return "Equinox's layers take one example. ExternalModule(per_example=True) gives one."
        return None


def _run(style: Style, variables: Variables, adapters: Adapters, path: Path, call: Call) -> Result:
    run = functools.partial(style.run, variables, call, adapters)
    with recording(path, run) as outputs:
        result = run()
    # What the model sows wins over the output of a layer with the same name.
    layers = {
        key: value
        for key, value in outputs.by_path.items()
        if not any(key[: len(name)] == name for name in result.sown)
    }
    return result._replace(sown=layers | dict(result.sown))
