"""What the core knows of a model that adds weights to another, as LoRA does."""

from typing import Any

from flax import linen as nn

from kauldron_lite import kontext


class Wrapper(nn.Module):
    """A module that is called exactly as its `model` is.

    Attributes:
        model: The wrapped model. The wrapper reads the same keys.
    """

    model: nn.Module

    def __kontext_keys__(self) -> dict[str, Any]:
        return kontext.get_keypaths(self.model)


def is_adapter(path: str) -> bool:
    """Whether a dotted path is that of an adapter's matrix."""
    return f".{path}".endswith((".lora.a", ".lora.b"))
