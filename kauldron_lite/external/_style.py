"""What `ExternalModule` asks of a style of model."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite._types import PyTree
from kauldron_lite.external._adapters import Adapters, Dense
from kauldron_lite.external._layers import Path

Variables: TypeAlias = dict[str, Any]  # By collection, as in Linen.


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a model's method.

    Attributes:
        rngs: A key for each random stream, among them `default`.
    """

    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    rngs: Mapping[str, jax.Array]
    is_training: bool

    def of(self, function: Callable[..., Any], *leading: Any, **offered: Any) -> Any:
        """Calls `function`, with `key`, `rngs` and whatever else is offered if it declares them."""
        signature, args, kwargs = inspect.signature(function), [*leading, *self.args], {}
        offered = {"key": self.rngs["default"], "rngs": dict(self.rngs)} | offered
        try:  # An input may have such a name, as attention's `key` has.
            taken = set(signature.bind(*args, **self.kwargs).arguments)
        except TypeError:
            taken = set(self.kwargs)
        for position, name in enumerate(signature.parameters):
            if name in offered and name not in taken:
                is_keyword = signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
                if position < len(args) and not is_keyword:
                    args.insert(position, offered[name])
                else:
                    kwargs[name] = offered[name]
        try:
            signature.bind(*args, **kwargs, **self.kwargs)
        except TypeError as error:
            raise UserError(
                f"The model's inputs do not fit {self.method}({', '.join(signature.parameters)}): "
                f"{error}. ExternalModule's `keys` name the inputs, and its `train_kwarg_name` a "
                "flag for training. Arguments named `key`, `rngs` and `state` are filled in."
            ) from None
        return function(*args, **kwargs, **self.kwargs)


class Result(NamedTuple):
    """What a call gives."""

    output: Any
    collections: Variables
    sown: Mapping[Path, Any] = {}


class Style(abc.ABC):
    """One model, taken apart into variables and pure functions of them."""

    @abc.abstractmethod
    def initial(self, call: Call) -> Variables:
        """The variables to start from. The call has the stream `params`."""

    @abc.abstractmethod
    def run(self, variables: Variables, call: Call, adapters: Adapters) -> Result:
        """Makes the call on a copy of the model that has these variables."""

    @abc.abstractmethod
    def rebuilt(self, variables: Variables) -> Any:
        """A copy of the model with these variables, in evaluation mode."""

    def dense_layers(self) -> Sequence[Dense]:
        """The layers that can take a low-rank adapter."""
        return ()


class Leaves:
    """A pytree of which some leaves are variables. Each has a key: its collection, then its path.

    Args:
        key_of: The key for a leaf and its path in JAX's terms, or None to leave it as it is.
    """

    def __init__(self, tree: PyTree, key_of: Callable[[Any, Any], Path | None]) -> None:
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = [(key_of(path, leaf), leaf) for path, leaf in pairs]

    @property
    def by_key(self) -> dict[Path, Any]:
        """The values that the tree holds."""
        return {key: as_array(leaf) for key, leaf in self._leaves if key is not None}

    @property
    def collections(self) -> Variables:
        """All of them but the weights, nested."""
        flat = {key: value for key, value in self.by_key.items() if key[0] != "params"}
        return traverse_util.unflatten_dict(flat)

    def filled(self, variables: Variables) -> PyTree:
        """The tree with these variables, each in the type of the leaf that it replaces."""
        flat = traverse_util.flatten_dict(variables)

        def value_of(key: Path, own: Any) -> Any:
            if key not in flat or flat[key].shape != own.shape:
                given = f"the shape {flat[key].shape}" if key in flat else "none"
                raise UserError(
                    f"The model has `{'.'.join(key)}` of shape {own.shape}, but the variables "
                    f"that it is given have {given}."
                )
            return jnp.asarray(flat[key], own.dtype if is_float(own) else None)

        leaves = [x if key is None else value_of(key, as_array(x)) for key, x in self._leaves]
        return jax.tree.unflatten(self._structure, leaves)


def names(jax_path: Sequence[Any]) -> Path:
    """A path of JAX's as strings, which is what Linen's variables take."""
    return tuple(map(str, kontext.Path.from_jax_path(jax_path).parts))


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers or of random keys."""
    is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
    return is_numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_float(leaf: Any) -> bool:
    """Whether a leaf is an array that has gradients."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def as_array(leaf: Any) -> Any:
    """A number or an array, in a type that JAX has."""
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))
