"""The built-in losses. Each computes in float32 or wider, whatever its inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, brief, require_positive, require_within
from kauldron_lite.losses._loss import Loss, LossState
from kauldron_lite.metrics import arrays


class _Local(Loss):
    """A loss whose every value reads only the inputs at its own position.

    Masking the values alone would leave a gradient of 0 × NaN, so the inputs are masked too.
    """

    @property
    def _is_overridden(self) -> bool:
        return self.get_values.__module__ != __name__

    def _mask_inputs(self, mask: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._is_overridden:  # An override may mix positions.
            return args, kwargs
        args = [arrays.as_array(x) for x in args]
        kwargs = {name: arrays.as_array(x) for name, x in kwargs.items()}
        values = jax.eval_shape(lambda: self.get_values(*args, **kwargs))
        kept = arrays.align_mask(mask, values.shape) != 0

        def clear(x: jax.Array) -> jax.Array:
            return jnp.where(kept if x.ndim == kept.ndim else kept[..., 0], x, jnp.zeros_like(x))

        return jax.tree.map(clear, (args, kwargs))

    def _require_two_keys(self, first: str, second: str) -> None:
        key, other = getattr(self, first), getattr(self, second)
        is_same = isinstance(key, str) and isinstance(other, str) and key == other
        if is_same and key != kontext.REQUIRED and not self._is_overridden:
            raise UserError(
                f"{type(self).__name__} would compare {key!r} with itself. Give `{first}` and "
                f"`{second}` different keys."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Value(_Local):
    """The mean of an array, such as a loss or penalty that the model computed itself.

    Attributes:
        values: The key of the array.
    """

    values: kontext.Key = kontext.REQUIRED

    def get_values(self, values: Any) -> jax.Array:
        return arrays.as_float(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbsoluteValue(_Local):
    """The mean absolute value of an array, as an L1 penalty.

    Attributes:
        values: The key of the array.
    """

    values: kontext.Key = kontext.REQUIRED

    def get_values(self, values: Any) -> jax.Array:
        return jnp.abs(arrays.as_float(values))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Regression(_Local):
    """A loss that compares two arrays of one shape.

    Attributes:
        preds: The key of the predictions.
        targets: The key of the targets, which must have exactly the shape of `preds`.
    """

    preds: kontext.Key = kontext.REQUIRED
    targets: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_two_keys("preds", "targets")


@dataclasses.dataclass(frozen=True, kw_only=True)
class L1(_Regression):
    """The mean absolute error."""

    def get_values(self, preds: Any, targets: Any) -> jax.Array:
        return jnp.abs(jnp.subtract(*arrays.same_shape(preds, targets)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class L2(_Regression):
    """The mean squared error.

    Examples:
        >>> preds, targets = jnp.array([1.0, 3.0]), jnp.array([3.0, jnp.nan])
        >>> float(L2(weight=0.5)(preds=preds, targets=targets, mask=jnp.array([True, False])))
        2.0
    """

    def get_values(self, preds: Any, targets: Any) -> jax.Array:
        return jnp.square(jnp.subtract(*arrays.same_shape(preds, targets)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Huber(_Regression):
    """Half the squared error up to an error of `delta`, and linear beyond.

    Attributes:
        delta: The absolute error at which the loss turns from quadratic to linear.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.delta > 0:
            raise UserError(f"Huber.delta must be above 0, not {self.delta}.")

    def get_values(self, preds: Any, targets: Any) -> jax.Array:
        error = jnp.abs(jnp.subtract(*arrays.same_shape(preds, targets)))
        capped = jnp.minimum(error, self.delta)
        return capped * (error - capped / 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NegativeCosineSimilarity(_Regression):
    """Minus the cosine similarity of vectors on the last axis. Its values are `[..., 1]`.

    Attributes:
        eps: Is added to the norm of each vector before dividing by it.
    """

    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("NegativeCosineSimilarity.eps", self.eps, 0)

    def get_values(self, preds: Any, targets: Any) -> jax.Array:
        preds, targets = arrays.same_shape(preds, targets)
        if preds.shape[-1:] in ((), (1,)):
            raise arrays.InputError(
                "The last axis must hold vectors of two or more numbers: the cosine between two "
                "single numbers has no gradient. For those, use L1 or L2."
            )
        return -(self._direction(preds) * self._direction(targets)).sum(-1, keepdims=True)

    def _direction(self, vectors: jax.Array) -> jax.Array:
        peak = jax.lax.stop_gradient(jnp.abs(vectors).max(-1, keepdims=True))
        vectors /= jnp.where(peak > 2.0**50, peak, 1)  # Or an infinite length would give 0.
        squares = jnp.square(vectors).sum(-1, keepdims=True)
        # The square root has no gradient at 0.
        return vectors / (jnp.sqrt(jnp.where(squares == 0, 1, squares)) + self.eps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Classification(_Local):
    """A loss that compares logits with labels.

    Attributes:
        logits: The key of the unnormalised scores. For a softmax, their last axis holds the
            classes.
        labels: The key of the labels.
    """

    logits: kontext.Key = kontext.REQUIRED
    labels: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_two_keys("logits", "labels")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxCrossEntropy(_Classification):
    """The softmax cross-entropy against one-hot or soft labels.

    `logits` and `labels` are both `[..., classes]`, and the values are `[..., 1]`. The labels may
    be any numbers, such as advantages.
    """

    def get_values(self, logits: Any, labels: Any) -> jax.Array:
        logits, labels = arrays.same_shape(logits, labels)
        arrays.require_classes(logits, "SigmoidBinaryCrossEntropy")
        return _soft_cross_entropy(logits, labels)


def _soft_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_probs = jax.nn.log_softmax(logits)
    ruled_out = (labels == 0) & jnp.isneginf(log_probs)
    return -(labels * jnp.where(ruled_out, 0, log_probs)).sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxCrossEntropyWithIntLabels(_Classification):
    """The softmax cross-entropy against integer labels: the usual loss of a classifier.

    `logits` are `[..., classes]`, `labels` are `[...]` or `[..., 1]`, and the values are `[...,
    1]`. A label that is out of range gives NaN, unless it is masked. It also takes mixed labels:
    floats `[..., classes]` that sum to 1, as MixUp makes them.

    Attributes:
        label_smoothing: The fraction of each label that is spread evenly over all classes.
        class_weights: A factor for each class's term. The loss is then divided by the sum of the
            labels' weights, or with `normalize_by="values"` still by their number.

    Examples:
        >>> xent = SoftmaxCrossEntropyWithIntLabels(logits="preds.logits", labels="batch.label")
        >>> round(float(xent(logits=jnp.zeros((2, 7)), labels=jnp.array([0, 3]))), 3)  # ln 7
        1.946
    """

    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name, weights = type(self).__name__, self._option("class_weights")
        require_within(f"{name}.label_smoothing", self._option("label_smoothing"), 0, 1)
        if weights is not None:
            values = np.asarray(weights)
            is_list = values.ndim == 1 and values.dtype.kind in "iuf"
            if not (is_list and np.isfinite(values).all() and (values >= 0).all() and values.any()):
                raise UserError(
                    f"{name}.class_weights must be a number of 0 or more for each class, and not "
                    f"all 0, not {brief(weights)}."
                )
            object.__setattr__(self, "class_weights", tuple(values.tolist()))

    def get_values(self, logits: Any, labels: Any) -> jax.Array:
        logits, smoothing = arrays.as_array(logits), self._option("label_smoothing")
        is_plain = not (smoothing or self._option("class_weights"))
        if is_plain and not arrays.are_mixed(labels, logits.shape):
            labels = arrays.class_labels(labels, logits.shape)
            arrays.require_classes(logits, "SigmoidBinaryCrossEntropy")
            is_half = logits.dtype in (jnp.bfloat16, jnp.float16)
            values = (_lean_cross_entropy if is_half else cross_entropy)(logits, labels)
            return arrays.nan_outside_classes(values, labels, logits.shape[-1])
        shares, is_valid = arrays.class_shares(labels, logits.shape)
        arrays.require_classes(logits, "SigmoidBinaryCrossEntropy")
        targets = self._weighted(optax.smooth_labels(shares, smoothing or 0.0))
        return jnp.where(is_valid, _soft_cross_entropy(arrays.as_float(logits), targets), jnp.nan)

    def get_state(self, *args: Any, mask: Any = None, step: Any = None, **kwargs: Any) -> Any:
        state = super().get_state(*args, mask=mask, step=step, **kwargs)
        if not self._option("class_weights") or self.normalize_by == "values":
            return state
        given = dict(zip(("logits", "labels"), args, strict=False)) | kwargs
        shares, _ = arrays.class_shares(given["labels"], arrays.as_array(given["logits"]).shape)
        count, _ = arrays.masked_sum(self._weighted(shares).sum(-1, keepdims=True), mask)
        return state.replace(count=count)

    def _weighted(self, shares: jax.Array) -> jax.Array:
        if not (weights := self._option("class_weights")):
            return shares
        if len(weights) != (count := shares.shape[-1]):
            raise arrays.InputError(f"There are {len(weights)} class_weights for {count} classes.")
        return shares * np.array(weights, np.float32)

    def _option(self, name: str) -> Any:
        """None in a subclass that has both its own field of that name and its own values."""
        ours = SoftmaxCrossEntropyWithIntLabels.__dataclass_fields__[name]
        is_theirs = self._is_overridden and self.__dataclass_fields__[name] is not ours
        return None if is_theirs else getattr(self, name)


@jax.custom_jvp
def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """For `labels` `[..., 1]`, and of that shape."""
    return _losses_and_slopes(logits, labels)[0]


@cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    losses, slopes = _losses_and_slopes(*primals)
    return losses, (slopes * tangents[0].astype(slopes.dtype)).sum(-1, keepdims=True)


def _losses_and_slopes(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """It makes no array of zeros: JAX would move one out of a loop, and so hold it in memory."""
    wide = arrays.as_float(logits)
    peak = checkpoint_name(jax.lax.stop_gradient(wide.max(-1, keepdims=True)), "per_row")
    exps = jnp.exp(shifted := wide - peak)
    total = checkpoint_name(exps.sum(-1, keepdims=True), "per_row")
    # A comparison fuses into the sum. A gather would not, and checkify fails on its gradient.
    is_label = labels == jnp.indices(logits.shape, sparse=True)[-1]
    picked = jnp.where(is_label, shifted, 0 * peak).sum(-1, keepdims=True)
    # XLA cannot tell that this is the same, and so keeps no float32 `exps` for the backward pass.
    softmax = exps / total if wide.dtype == logits.dtype else jnp.exp(shifted - jnp.log(total))
    return jnp.log(total) - picked, softmax - is_label


# Its backward pass keeps the logits as they came and two numbers a row, not a float32 softmax.
# A barrier against CSE would make XLA copy the logits that it has padded for cuBLAS.
_lean_cross_entropy = jax.checkpoint(
    cross_entropy,
    prevent_cse=False,
    policy=jax.checkpoint_policies.save_only_these_names("per_row"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Perplexity(SoftmaxCrossEntropyWithIntLabels):
    """The exponential of the mean cross-entropy over all batches. Use it as a metric.

    Examples:
        >>> round(float(Perplexity()(logits=jnp.zeros((2, 7)), labels=jnp.array([0, 3]))), 3)
        7.0
    """

    @flax.struct.dataclass
    class State(LossState):
        def compute(self) -> Any:
            with np.errstate(over="ignore"):
                return np.e ** super().compute()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SigmoidBinaryCrossEntropy(_Classification):
    """The cross-entropy of each logit against its own label, for binary or multi-label tasks.

    `logits` and `labels` have one shape, which is also that of the values. A label outside 0 to 1
    gives NaN.
    """

    def get_values(self, logits: Any, labels: Any) -> jax.Array:
        logits, targets = arrays.same_shape(logits, labels)
        values = targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)
        if self._is_overridden and jnp.issubdtype(arrays.as_array(labels).dtype, jnp.floating):
            return values  # Its inputs are not masked, so a NaN would reach the gradient.
        return jnp.where(arrays.are_shares(labels), values, jnp.nan)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KLDivergence(_Local):
    """The distillation loss: `T² × KL(softmax(teacher_logits / T) ‖ softmax(logits / T))`.

    The teacher gets no gradient. The factor `T²` keeps the scale of the student's gradient as `T`
    changes. The values are `[..., 1]`.

    Attributes:
        logits: The key of the student's logits, `[..., classes]`.
        teacher_logits: The key of the teacher's logits, of the same shape.
        temperature: `T`. Above 1, the teacher's unlikely classes count for more.
    """

    logits: kontext.Key = kontext.REQUIRED
    teacher_logits: kontext.Key = kontext.REQUIRED
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_two_keys("logits", "teacher_logits")
        require_positive("KLDivergence.temperature", self.temperature)

    def get_values(self, logits: Any, teacher_logits: Any) -> jax.Array:
        logits, teacher = arrays.same_shape(logits, jax.lax.stop_gradient(teacher_logits))
        arrays.require_classes(logits, "the two logits [0, x]")
        ours, theirs = (jax.nn.log_softmax(x / self.temperature) for x in (logits, teacher))
        gaps = jnp.where(jnp.isneginf(theirs) & ~jnp.isnan(ours), 0, theirs - ours)
        return self.temperature**2 * (jnp.exp(theirs) * gaps).sum(-1, keepdims=True)
