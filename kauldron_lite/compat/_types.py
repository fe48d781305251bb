"""Names that libraries built on Kauldron use in annotations."""

from collections.abc import Callable
from typing import Any

from kauldron_lite import typing

ArrayTypeMeta = type(typing.Array)

# Transforms that were written for TensorFlow's tensors are given NumPy arrays here.
TfArray, TfBool, TfInt, TfUInt8 = typing.Array, typing.Bool, typing.Int, typing.UInt8
TfFloat, TfFloat32 = typing.Float, typing.Float32

# Kauldron's protocols for the parts of a transformer. Nothing checks them.
ActivationFunction = AttentionModule = ImageTokenizer = Callable[..., Any]
NormModule = PositionEmbedding = TransformerBlock = Callable[..., Any]


def is_array_type(annotation: Any) -> bool:
    """Whether it is like `Float` or `Float["b c"]`."""
    return isinstance(annotation, ArrayTypeMeta)
