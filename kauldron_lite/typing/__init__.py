"""Shape annotations, such as `Float["*b h w c"]`, for NumPy and JAX arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxtyping

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.typing._check import (
    ArrayType,
    Dim,
    PyTree,
    Shape,
    TypeCheckError,
    check_type,
    dim,
    typechecked,
)

Array = ArrayType("Array", jaxtyping.Shaped)
"""An array of any dtype, as in `Array["*b h w c"]`."""
Num = ArrayType("Num", jaxtyping.Num)
"""An array of integers, floats or complex numbers."""
Bool = ArrayType("Bool", jaxtyping.Bool)
"""An array of booleans."""
Int = ArrayType("Int", jaxtyping.Integer)
"""An array of signed or unsigned integers of any width."""
Int32 = ArrayType("Int32", jaxtyping.Int32)
"""An array of `int32`."""
UInt8 = ArrayType("UInt8", jaxtyping.UInt8)
"""An array of `uint8`."""
UInt32 = ArrayType("UInt32", jaxtyping.UInt32)
"""An array of `uint32`."""
Float = ArrayType("Float", jaxtyping.Float)
"""An array of floats of any width."""
Float32 = ArrayType("Float32", jaxtyping.Float32)
"""An array of `float32`."""
Complex = ArrayType("Complex", jaxtyping.Complex)
"""An array of complex numbers."""
Scalar = Array[""]
"""An array with no axes."""
ScalarFloat = Float[""]
"""A float with no axes."""
ScalarInt = Int[""]
"""An integer with no axes."""
PRNGKey = UInt32["2"] | ArrayType("Key", jaxtyping.Key, "")
"""One JAX random key, from `jax.random.key` or `jax.random.PRNGKey`."""
PRNGKeyLike = PRNGKey | int | Sequence[int]
"""A JAX random key, or a seed."""
Axes = int | Sequence[int]
"""One axis, or several."""
DType = jax.typing.DTypeLike
"""Anything that JAX takes as a dtype."""
Initializer = Callable[..., Any]
"""A function that makes a parameter's first value, as those of `jax.nn.initializers` do."""
Schedule = Callable[[int], Any]
"""A function of the step, as Optax's schedules are."""
Integer, XArray, ArraySpec, ElementSpec, shape = Int, Array, Array, PyTree, Shape

__all__ = [
    "Array",
    "ArraySpec",
    "Axes",
    "Bool",
    "Complex",
    "DType",
    "Dim",
    "ElementSpec",
    "Float",
    "Float32",
    "Initializer",
    "Int",
    "Int32",
    "Integer",
    "Num",
    "PRNGKey",
    "PRNGKeyLike",
    "PyTree",
    "Scalar",
    "ScalarFloat",
    "ScalarInt",
    "Schedule",
    "Shape",
    "TypeCheckError",
    "UInt8",
    "UInt32",
    "XArray",
    "check_type",
    "dim",
    "shape",
    "typechecked",
]

__getattr__ = explain_missing_names(__name__)
