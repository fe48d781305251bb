"""Mixed precision for unchanged models, and the loss scaling that float16 needs."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite._types import Params
from kauldron_lite.state import LossScale
from kauldron_lite.step._linen import multiplying_in

_TYPES = ("float32", "bfloat16", "float16")
_MAX_SCALE = 2.0**24


@dataclasses.dataclass(frozen=True)
class Precision:
    """Mixed precision: the dtypes that a model computes in and keeps its weights in.

    Attributes:
        compute_dtype: The type of the matrix layers: dense, convolution, attention and
            `Embed.attend`. Each returns its result in the type of its input. A layer that
            sets its own `dtype` keeps it. In NNX, Equinox and a `Functional`, it is the type
            of every matrix product.
        param_dtype: The type of the weights. None keeps what the model makes.
        initial_loss_scale: Under float16, the first factor on the loss. An overflow halves it.
        growth_interval: Under float16, the updates without an overflow that double the factor.
    """

    compute_dtype: Any = "float32"
    _: dataclasses.KW_ONLY
    param_dtype: Any = None
    initial_loss_scale: float = 2.0**15
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        object.__setattr__(self, "compute_dtype", _type_name(self.compute_dtype))
        if self.param_dtype is not None:
            object.__setattr__(self, "param_dtype", _type_name(self.param_dtype))
        require_count("Precision.growth_interval", self.growth_interval)
        if not 1 <= self.initial_loss_scale <= jnp.finfo("float32").max:
            raise UserError(
                "Precision.initial_loss_scale must be a float32 of 1 or more, "
                f"not {self.initial_loss_scale!r}."
            )

    def apply(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the matrix layers compute in `compute_dtype`."""
        if self.compute_dtype == "float32" and self.param_dtype in (None, "float32"):
            return contextlib.nullcontext()
        return multiplying_in(self.compute_dtype, self.param_dtype)

    def _cast_params(self, params: Params) -> Params:
        if self.param_dtype is None:
            return params
        return jax.tree.map(lambda x: x.astype(self.param_dtype) if is_float(x) else x, params)

    def _first_scale(self) -> LossScale | None:
        if self.compute_dtype != "float16":
            return None
        scale = jnp.float32(self.initial_loss_scale)
        return LossScale(scale=scale, good_steps=jnp.int32(0), overflows=jnp.int32(0))

    def _next_scale(self, old: LossScale, overflowed: jax.Array) -> LossScale:
        grows = (old.good_steps + 1 >= self.growth_interval) & (old.scale < _MAX_SCALE)
        return LossScale(
            scale=old.scale * jnp.where(overflowed, 0.5, jnp.where(grows, 2.0, 1.0)),
            good_steps=jnp.where(overflowed | grows, 0, old.good_steps + 1),
            overflows=old.overflows + overflowed,
        )


def is_float(array: Any) -> bool:
    """Whether `array` is of a type that has gradients."""
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.inexact)


def _type_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in _TYPES:
        raise UserError(f"There is no precision {name!r}. {suggest(name, _TYPES)}")
    return name
