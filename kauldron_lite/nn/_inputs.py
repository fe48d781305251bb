"""How the trainer calls a model."""

from typing import Any

from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite.nn._adapters import Wrapper


class PicksInputs(nn.Module):
    """A module that takes its inputs from the context by a rule of its own."""

    @nn.nowrap
    def inputs_from(self, context: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and the keyword arguments to call the module with.

        Args:
            context: The step's `kd.train.Context`.
        """
        raise NotImplementedError


def model_inputs(model: nn.Module, context: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's keys as keyword arguments or, if it declares none, the whole batch."""
    if isinstance(model, Wrapper):
        return model_inputs(model.model, context)
    if isinstance(model, PicksInputs):
        return model.inputs_from(context)
    if not kontext.is_key_annotated(model):
        return (context.batch,), {}
    return (), kontext.resolve_from_keyed_obj(context, model, func=model.__call__)
