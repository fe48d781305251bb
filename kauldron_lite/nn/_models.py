"""Modules that can be a Trainer's model, since a key names their input."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import require_count


class Sequential(nn.Module):
    """Calls its layers in order. A tuple or dict that one returns is unpacked into the next.

    Attributes:
        layers: Modules or functions. A module's weights are under `layers_<index>`.
        inputs: The key of the input. Only the outermost module needs one.
        outputs: If set, the result is `{outputs: value}`, so that `preds.<outputs>` reads it.

    Examples:
        >>> model = Sequential([nn.Dense(8), nn.relu, nn.Dense(2)], inputs="batch.x")
        >>> list(jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 4)))["params"])
        ['layers_0', 'layers_2']
    """

    layers: Sequence[Callable[..., Any]] = ()
    inputs: kontext.Key = kontext.REQUIRED
    outputs: str | None = None

    @nn.compact
    def __call__(self, inputs: Any) -> Any:
        """Applies the layers.

        Args:
            inputs: The first layer's input.
        """
        x = inputs
        for layer in self.layers:
            if isinstance(x, Mapping):
                x = layer(**x)
            else:
                x = layer(*x) if isinstance(x, tuple) else layer(x)
        return x if self.outputs is None else {self.outputs: x}

    @classmethod
    def from_repeated(
        cls,
        layer: nn.Module,
        repeats: int,
        *,
        shared_weights: bool = False,
        prefix: Sequence[Callable[..., Any]] = (),
        suffix: Sequence[Callable[..., Any]] = (),
        **fields: Any,
    ) -> Self:
        """Makes a `Sequential` that repeats one layer.

        Args:
            layer: The module to repeat.
            repeats: How many times it is applied.
            shared_weights: Whether all repeats use the same weights, or each has its own.
            prefix: Layers that come before.
            suffix: Layers that come after.
            **fields: Other fields of `Sequential`, such as `inputs`.
        """
        require_count("repeats", repeats, least=0)
        body = (layer if shared_weights else copy.deepcopy(layer) for _ in range(repeats))
        return cls(layers=(*prefix, *body, *suffix), **fields)


class FlatAutoencoder(nn.Module):
    """An autoencoder on flattened examples.

    The reconstruction has the input's shape and name: `batch.image` comes back as `preds.image`.

    Attributes:
        encoder: Maps `[batch, features]` to the code.
        decoder: Maps the code back to `[batch, features]`.
        inputs: The key of the input.
    """

    encoder: nn.Module
    decoder: nn.Module
    inputs: kontext.Key = kontext.REQUIRED

    def __call__(self, inputs: jax.Array) -> dict[str, jax.Array]:
        """Reconstructs a batch.

        Args:
            inputs: An array `[batch, ...]`.
        """
        decoded = self.decoder(self.encoder(inputs.reshape(len(inputs), -1)))
        return {str(self.inputs).removeprefix("batch."): decoded.reshape(inputs.shape)}


class DummyModel(nn.Module):
    """Ignores its input and predicts one logit, 42: a stand-in while you work on the data.

    Attributes:
        inputs: A key, which must exist if it is set.
    """

    inputs: kontext.Key | None = None

    def __call__(self, inputs: Any = None) -> dict[str, jax.Array]:
        """Returns `{"logits": [42.0]}`.

        Args:
            inputs: Ignored.
        """
        return {"logits": jnp.full([1], 42.0)}
