"""How the trainer calls a model."""

from typing import Any

from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite.nn._adapters import Wrapper


def model_inputs(model: nn.Module, context: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's keys as keyword arguments or, if it declares none, the whole batch."""
    if isinstance(model, Wrapper):
        return model_inputs(model.model, context)
    if not kontext.is_key_annotated(model):
        return (context.batch,), {}
    return (), kontext.resolve_from_keyed_obj(context, model, func=model.__call__)
