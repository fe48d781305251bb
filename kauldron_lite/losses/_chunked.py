"""Log-probabilities under a large output layer, whose logits exist only one chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from kauldron_lite import kontext
from kauldron_lite._errors import require_choice, require_count, require_positive
from kauldron_lite.losses._builtin import cross_entropy
from kauldron_lite.losses._loss import Loss
from kauldron_lite.metrics import arrays

_Layer = dict[str, jax.Array]  # "head", and any of "bias", "soft_cap" and "temperature"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkedSoftmaxCrossEntropy(Loss):
    """The softmax cross-entropy for a large vocabulary, without holding all the logits at once.

    It is `SoftmaxCrossEntropyWithIntLabels` of the logits `hidden @ head`, computed for one chunk
    of positions at a time. The values are `[..., length, 1]`.

    Attributes:
        hidden: The key of the output layer's input, `[..., length, width]`.
        head: The key of its matrix: an embedding `[classes, width]` or a kernel `[width, classes]`.
        labels: The key of integers `[..., length]`. One that is out of range gives NaN, unless it
            is masked.
        bias: The key of the layer's bias, `[classes]`. The value there may be None.
        soft_cap: The key of a number `c`, which makes the logits `c × tanh(logits / c)`. The value
            there may be None.
        num_chunks: How many chunks `length` is cut into. The batch axis is not cut, so each device
            keeps its own rows.
        class_axis: The axis of `head` that holds the classes, 0 or 1. Only a square `head` needs
            it.
    """

    hidden: kontext.Key = kontext.REQUIRED
    head: kontext.Key = kontext.REQUIRED
    labels: kontext.Key = kontext.REQUIRED
    bias: kontext.Key | None = None
    soft_cap: kontext.Key | None = None
    num_chunks: int = 8
    class_axis: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_settings(type(self).__name__, self.num_chunks, self.class_axis)

    def get_values(
        self, hidden: Any, head: Any, labels: Any, bias: Any = None, soft_cap: Any = None
    ) -> jax.Array:
        options: dict[str, Any] = {"num_chunks": self.num_chunks, "class_axis": self.class_axis}
        values = token_log_probs(hidden, head, labels, bias=bias, soft_cap=soft_cap, **options)
        return -values[..., None]

    def _mask_inputs(self, mask: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.get_values.__module__ != __name__:  # An override may mix positions.
            return args, kwargs
        hidden = arrays.as_array(args[0] if args else kwargs["hidden"])
        hidden = jnp.where(arrays.align_mask(mask, (*hidden.shape[:-1], 1)) != 0, hidden, 0)
        return ([hidden, *args[1:]], kwargs) if args else (args, kwargs | {"hidden": hidden})


def token_log_probs(
    hidden: Any,
    head: Any,
    labels: Any,
    *,
    bias: Any = None,
    soft_cap: float | jax.Array | None = None,
    temperature: float | jax.Array | None = None,
    num_chunks: int = 8,
    class_axis: int | None = None,
) -> jax.Array:
    """The log-probability of each label under `softmax(hidden @ head)`, a chunk at a time.

    The product has the type that an `nn.Dense` would compute in, and so follows the trainer's
    `precision`. The softmax is in float32. Each device keeps its own rows of a sharded batch.

    Args:
        hidden: The output layer's input, `[..., length, width]`.
        head: Its matrix, `[classes, width]` or `[width, classes]`.
        labels: Integers `[..., length]` or `[..., length, 1]`.
        bias: Is added to the logits, `[classes]`.
        soft_cap: Makes the logits `soft_cap × tanh(logits / soft_cap)`.
        temperature: Divides the logits, after the soft cap.
        num_chunks: How many chunks `length` is cut into. One chunk's logits exist at a time.
        class_axis: The axis of `head` that holds the classes. Only a square one needs this.

    Returns:
        Floats `[..., length]`. For a label that is out of range, NaN with a gradient of 0.

    Examples:
        >>> hidden, head = jnp.ones((1, 2, 3)), jnp.zeros((4, 3))
        >>> jnp.exp(token_log_probs(hidden, head, jnp.array([[0, -100]]))).round(2).tolist()
        [[0.25, nan]]
    """
    _require_settings("token_log_probs", num_chunks, class_axis)
    scalars = {"soft_cap": soft_cap, "temperature": temperature}
    for name, value in scalars.items():
        if value is not None and not isinstance(value, jax.Array):
            require_positive(name, value)
        elif jnp.ndim(0 if value is None else value):
            raise arrays.InputError(f"{name} must be one number.")
    hidden, head = arrays.as_array(hidden), arrays.as_array(head)
    axis = _class_axis(hidden, head, class_axis)
    classes, labels = head.shape[axis], arrays.class_labels(labels, hidden.shape)
    layer = {"head": head} | {k: arrays.as_float(x) for k, x in scalars.items() if x is not None}
    if bias is not None:
        layer["bias"] = arrays.as_array(bias)
        if layer["bias"].shape != (classes,):
            raise arrays.InputError(f"The bias must have the shape {(classes,)}.")
    of_chunk = functools.partial(_chunk_losses, axis, _product_type(hidden, head))
    losses = _losses(of_chunk, num_chunks, hidden, labels, layer)
    return -arrays.nan_outside_classes(losses, labels, classes)[..., 0]


def _require_settings(owner: str, num_chunks: Any, class_axis: Any) -> None:
    require_count(f"{owner}.num_chunks", num_chunks)
    require_choice(f"{owner}.class_axis", class_axis, (None, 0, 1))


def _class_axis(hidden: jax.Array, head: jax.Array, given: int | None) -> int:
    if hidden.ndim < 2 or not hidden.size or head.ndim != 2:
        raise arrays.InputError("`hidden` must be [..., length, width], and `head` a matrix.")
    width = hidden.shape[-1]
    fits = [axis for axis in (0, 1) if head.shape[1 - axis] == width and given in (None, axis)]
    if not fits:
        raise arrays.InputError(f"A head of shape {head.shape} does not take a width of {width}.")
    if len(fits) > 1:
        raise arrays.InputError(
            "The head is square. Set class_axis to 0 for an embedding, or to 1 for a Dense kernel."
        )
    if head.shape[fits[0]] < 2:
        raise arrays.InputError("The head needs two or more classes: one is always certain.")
    return fits[0]


def _product_type(*operands: jax.Array) -> Any:
    """What an `nn.Dense` would multiply these in, at this place in the program."""
    found = []

    def multiply(x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        found.append(x.dtype)
        return jax.lax.dot_general(x, *args, **kwargs)

    dense = nn.Dense(1, use_bias=False, dot_general=multiply, parent=None)
    x, kernel = (jax.ShapeDtypeStruct((1, 1), operand.dtype) for operand in operands)
    jax.eval_shape(lambda *args: dense.apply(*args), {"params": {"kernel": kernel}}, x)
    return found[0]


def _chunk_losses(
    axis: int, dtype: Any, layer: _Layer, hidden: jax.Array, labels: jax.Array
) -> jax.Array:
    logits = jnp.tensordot(hidden.astype(dtype), layer["head"].astype(dtype), (-1, 1 - axis))
    if "bias" in layer:
        logits += layer["bias"].astype(dtype)
    logits = arrays.as_float(logits)
    if "soft_cap" in layer:
        logits = layer["soft_cap"] * jnp.tanh(logits / layer["soft_cap"])
    if "temperature" in layer:
        logits /= layer["temperature"]
    return cross_entropy(logits, labels)


def _map_chunks(function: Callable[..., Any], num_chunks: int, *inputs: jax.Array) -> Any:
    """Applies `function` to every n-th position in turn. No chunk is so on one device alone."""
    length = inputs[0].shape[-2]
    size = -(-length // num_chunks)
    count = -(-length // size)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, count * size - length), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], size, count, -1), -2, 0)

    def join(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-2], count * size, -1)[..., :length, :]

    return jax.tree.map(join, jax.lax.map(lambda xs: function(*xs), [cut(x) for x in inputs]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _losses(
    of_chunk: Callable[..., jax.Array], num_chunks: int, hidden: Any, labels: Any, layer: _Layer
) -> jax.Array:
    return _map_chunks(functools.partial(of_chunk, layer), num_chunks, hidden, labels)


@functools.partial(_losses.defjvp, symbolic_zeros=True)
def _losses_jvp(
    of_chunk: Callable[..., jax.Array], num_chunks: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """Only the layer's own gradient needs the logits again, so a frozen one costs nothing.

    Each loss reads one row of `hidden`, so its slope there is known as soon as its logits are.
    """
    (hidden, labels, layer), (hidden_dot, _, layer_dot) = primals, tangents

    def with_slopes(hidden: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, pull_back = jax.vjp(lambda x: of_chunk(layer, x, labels), hidden)
        # JAX would move constant ones out of the loop, broadcast to the size of the logits.
        return losses, pull_back((labels >= 0).astype(losses.dtype))[0]

    def of_layer(changed: _Layer) -> jax.Array:
        recomputed = jax.checkpoint(lambda *xs: of_chunk(layer | changed, *xs), prevent_cse=False)
        return _map_chunks(recomputed, num_chunks, hidden, labels)

    losses, slopes = _map_chunks(with_slopes, num_chunks, hidden, labels)
    change = jnp.zeros_like(losses)
    if not isinstance(hidden_dot, SymbolicZero):
        change += (arrays.as_float(slopes) * hidden_dot).sum(-1, keepdims=True)
    if moving := {k: x for k, x in layer_dot.items() if not isinstance(x, SymbolicZero)}:
        # In float32, in which the chunks' gradients are then summed.
        wide = jax.tree.map(arrays.as_float, ({name: layer[name] for name in moving}, moving))
        change += jax.jvp(of_layer, wide[:1], wide[1:])[1]
    return losses, change
