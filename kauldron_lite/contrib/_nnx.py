"""What Flax's bridge from NNX to Linen lacks for training: keys, modes and random streams."""

import copy
import dataclasses
import functools
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.nn import train_property

_MATRIX_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)


def linen_from_nnx(cls: Any, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Makes a Linen module from an NNX class, which the trainer then builds from its own seed.

    For an NNX instance, use `kd.nn.ExternalModule`.

    Args:
        cls: The class, or a function that returns an `nnx.Module`. It gets `rngs` if it takes that
            argument.
        *args: Its positional arguments. One that is itself a `linen_from_nnx(...)` arrives as its
            NNX module.
        **kwargs: Its keyword arguments, likewise, without `rngs`.
    """
    if isinstance(cls, nnx.Module) or not callable(cls):
        raise UserError("linen_from_nnx takes a class and its arguments, not an instance.")
    if "rngs" in kwargs:
        raise UserError("Leave `rngs` out of linen_from_nnx: they come from the trainer's seed.")
    bridge = KeyedNnx if kontext.is_key_annotated(cls) else Nnx
    return bridge(functools.partial(_construct, cls, args, kwargs), source=cls)


@dataclasses.dataclass(kw_only=True, eq=False)
class KdNnxModule(nnx.Module):
    """The base class of NNX dataclasses that a `Trainer` takes as its model.

    A subclass declares its settings and `kontext.Key` inputs as fields, makes its layers in
    `setup`, and defines `__call__`.
    """

    def setup(self, rngs: nnx.Rngs) -> None:
        """Creates the layers, on a copy of this module.

        Args:
            rngs: The random streams to initialise them from.
        """
        raise UserError(f"{type(self).__name__} must define setup(self, rngs).")

    def init(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the initial variables, like `flax.linen.Module.init`.

        Args:
            *args: The random keys, then the inputs.
            **kwargs: Named inputs, and the options of Linen's `init`.
        """
        return Nnx(self._set_up, source=type(self)).init(*args, **kwargs)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model with the given variables, like `flax.linen.Module.apply`.

        Args:
            *args: The variables, then the inputs.
            **kwargs: Named inputs, and the options of Linen's `apply`.
        """
        return Nnx(self._set_up, source=type(self)).apply(*args, **kwargs)

    def _set_up(self, rngs: nnx.Rngs) -> nnx.Module:
        module = copy.deepcopy(self)
        _call_with_rngs(module.setup, rngs)
        return _with_arrays_as_state(module)


def _construct(cls: Any, args: Any, kwargs: Any, rngs: nnx.Rngs) -> nnx.Module:
    def unwrap(value: Any) -> Any:
        return value.nnx_class(rngs=rngs) if isinstance(value, Nnx) else value

    is_module = lambda value: isinstance(value, nnx.Module)  # noqa: E731
    args, kwargs = jax.tree.map(unwrap, (args, kwargs), is_leaf=is_module)
    module = _call_with_rngs(cls, rngs, *args, **kwargs)
    if not isinstance(module, nnx.Module):
        raise UserError(f"{cls.__name__} gives a {type(module).__name__}, not an nnx.Module.")
    return _with_arrays_as_state(module)


def _call_with_rngs(function: Any, rngs: nnx.Rngs, /, *args: Any, **kwargs: Any) -> Any:
    if "default" not in rngs:  # As in Linen, a stream that `init` lacks falls back on `params`.
        rngs = nnx.Rngs(default=rngs.params(), **{name: draw() for name, draw in rngs.items()})
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    return function(*args, **kwargs, **({"rngs": rngs} if "rngs" in signature.parameters else {}))


def _with_arrays_as_state(module: nnx.Module) -> nnx.Module:
    """NNX takes a traced array for a setting, so a random one would be drawn anew at each step."""
    for _, part in nnx.iter_modules(module):
        for name, value in list(vars(part).items()):
            if isinstance(value, jax.Array):
                setattr(part, name, nnx.data(value))
    return module


def _to_linen(variable: nnx.Variable) -> Any:
    """The value, for a weight with the partitioning that it asks for."""
    spec = (
        nnx.get_partition_spec(variable).get_raw_value() if isinstance(variable, nnx.Param) else ()
    )
    return nn.Partitioned(variable.get_value(), tuple(spec)) if spec else variable.get_value()


class Nnx(nnx.bridge.ToLinen):
    """Builds the module anew for each call, and gives it the values of the Linen variables.

    Inside a Linen parent, this class's name is part of the weights' paths, so it cannot change.
    """

    metadata_fn: Any = _to_linen
    source: Any = None  # The class or function that the user gave.
    is_training = train_property()

    @nn.nowrap  # Or hooks and `interms` would see each call twice.
    def __call__(self, *args: Any, nnx_method: Any = "__call__", **kwargs: Any) -> Any:
        run = functools.partial(self._run, nnx_method)
        return super().__call__(*args, nnx_method=run, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The NNX class's own methods, for `apply(method=name)` and for a parent module."""
        if not hasattr(nnx.Module, name) and inspect.isfunction(getattr(self.source, name, None)):
            return (lambda bridge, *a, **k: bridge(*a, nnx_method=name, **k)).__get__(self)
        return nn.Module.__getattr__(self, name)

    @nn.nowrap
    def __shown_name__(self) -> str:
        """What `kd.inspect` calls this layer."""
        return getattr(self.source, "__name__", "NNX")

    @property
    def variables(self) -> Any:
        """Less what an earlier call has sown, which the bridge would take for state."""
        return {name: x for name, x in super().variables.items() if name != "intermediates"}

    @nn.nowrap
    def put_variable(self, col: str, name: str, value: Any) -> None:
        """The bridge names a collection after a value's exact type, be it LoRAParam or a tracer."""
        if not issubclass(kind := nnx.variable_type_from_name(col), nnx.Variable):
            col = "constants"
        elif issubclass(kind, nnx.Param):
            col = "params"
        if self.is_mutable_collection(col):
            super().put_variable(col, name, value)

    @nn.nowrap
    def _run(self, method: str, module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        (module.train if self.is_training else module.eval)()
        nodes = dict(nnx.iter_graph(module, graph=True))
        for path, node in nodes.items():
            if isinstance(node, _MATRIX_LAYERS) and node.dtype is None:
                layer = str(kontext.Path(type(module).__name__, *path))
                _PrecisionCheck(1, layer=layer, parent=None).apply({}, jnp.zeros(()))
                break
        # The bridge keeps no random state, so a module's own `Rngs(0)` would repeat at each step.
        tags = sorted({node.tag for node in nodes.values() if isinstance(node, nnx.RngKey)})
        streams = {tag: tag if self.has_rng(tag) else "default" for tag in tags}
        keys = {tag: self.make_rng(name) for tag, name in streams.items() if self.has_rng(name)}
        nnx.reseed(module, policy="match_shape", graph=True, **keys)
        call = nnx.capture(getattr(type(module), method), nnx.Intermediate)
        output, sown = call(module, *args, **kwargs)
        for name, values in nnx.to_pure_dict(sown).items():
            self.put_variable("intermediates", name, values)
        return output


class KeyedNnx(Nnx):
    """The bridge to a class that declares keys. Its name is in the weights' paths too."""

    @nn.nowrap
    def __kontext_keys__(self) -> dict[str, Any]:
        return kontext.get_keypaths(nnx.eval_shape(lambda: self.nnx_class(rngs=nnx.Rngs(0))))


class _PrecisionCheck(nn.Dense):
    """Runs in the name of an NNX layer, and raises if a `Precision` gives it a type."""

    layer: str = ""

    def __call__(self, inputs: Any) -> Any:
        if self.dtype is not None:
            raise UserError(
                f"`precision` does not reach inside an NNX model, and {self.layer} sets no dtype. "
                f"Give each matrix layer its own, such as dtype=jnp.{self.dtype}."
            )
        return inputs
