"""The switch between training and evaluation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from kauldron_lite._errors import UserError

# Local to a thread, and part of the key of JAX's trace caches: a jitted layer that was traced
# for training is traced again for evaluation.
_is_training = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def set_train_property(is_training: bool) -> Iterator[None]:
    """Sets training or evaluation mode for the models that are called inside a `with` block.

    The trainer does this itself, so it is for calls outside one. It applies to this thread only,
    and may be nested, also inside a module.

    Args:
        is_training: What `train_property` and `kd.nn.Dropout` read.

    Examples:
        >>> from kauldron_lite import kd
        >>> with kd.nn.set_train_property(False):
        ...     kd.nn.Dropout(0.5).apply({}, 3.0)
        3.0
    """
    if not isinstance(is_training, bool):
        raise UserError(f"set_train_property takes True or False, not {is_training!r}.")
    with _is_training(is_training):
        yield


def train_property() -> Any:
    """A property that is True in training and False in evaluation.

    Assign it in the body of a module, with no annotation: `is_training = train_property()`.
    """
    return property(_read)


def _read(module: Any) -> bool:
    if _is_training.value is None:
        raise UserError(
            f"{type(module).__name__} needs to know whether it is training. Outside a Trainer, "
            "say so around `init` and `apply`:\n"
            "    with kd.nn.set_train_property(False):\n"
            "        model.apply(...)"
        )
    return _is_training.value
