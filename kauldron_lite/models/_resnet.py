"""The ResNet of `transformers`."""

import dataclasses
import re
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite._errors import UserError, require_choice, require_count
from kauldron_lite.models._block import ACTIVATIONS, split_by_row
from kauldron_lite.models._hub_config import activation
from kauldron_lite.models._image_model import ImageModel
from kauldron_lite.nn import train_property


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetOptions:
    """What a `config.json` says of the encoder.

    Attributes:
        widths: The channels of each stage, and `depths` its number of blocks.
        halves_first_stage: The first stage halves the feature map, as the others do.
        halves_early: A bottleneck halves it in its first convolution, and not in its second.
    """

    channels: int
    stem_width: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    has_bottleneck: bool
    activation: str
    halves_first_stage: bool
    halves_early: bool

    patch = (1, 1)  # It takes an image of any size.

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a config object of `transformers`."""
        require_choice("layer_type", config.layer_type, ("basic", "bottleneck"))
        for key in ("num_channels", "embedding_size"):
            require_count(key, getattr(config, key))
        widths, depths = tuple(config.hidden_sizes), tuple(config.depths)
        if len(widths) != len(depths):
            raise UserError(f"It has {len(widths)} hidden_sizes for {len(depths)} depths.")
        for size in widths + depths:
            require_count("Each of hidden_sizes and depths", size)
        return cls(
            channels=config.num_channels,
            stem_width=config.embedding_size,
            widths=widths,
            depths=depths,
            has_bottleneck=config.layer_type == "bottleneck",
            activation=activation(config, "hidden_act"),
            halves_first_stage=config.downsample_in_first_stage,
            halves_early=config.downsample_in_bottleneck,
        )

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The stage of each block, and its place in it."""
        return [(stage, index) for stage, count in enumerate(self.depths) for index in range(count)]


class ResNet(ImageModel):
    """Its hidden states are the last feature map, `[batch, height, width, channels]`."""

    freeze_batch_stats: bool = False

    is_training = train_property()

    @nn.nowrap
    def _encode(self, image: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        options = self.options
        is_live = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        is_frozen = self.freeze_batch_stats or not (is_live and self.is_training)
        shared = dtype, self.param_dtype, is_frozen
        x = _ConvNorm(*shared, options.stem_width, 7, 2, name="embeddings")(image)
        x = nn.max_pool(ACTIVATIONS[options.activation](x), (3, 3), (2, 2), [(1, 1)] * 2)
        block: Any = nn.remat(_Block) if self.remat else _Block
        for number, (stage, index) in enumerate(options.blocks):
            stride = 2 if index == 0 and (stage or options.halves_first_stage) else 1
            x = block(*shared, options.widths[stage], stride, options, name=f"layer_{number}")(x)
        x = x.astype(jnp.float32)
        return x, x.mean((1, 2))

    @nn.nowrap
    def _hub_path(self, path: str) -> str:
        def place(match: re.Match[str]) -> str:
            return "encoder.stages.{}.layers.{}".format(*self.options.blocks[int(match[1])])

        path = re.sub(r"layer_(\d+)", place, path).replace("conv_", "layer.")
        return path.replace("embeddings", "embedder.embedder").replace("classifier", "classifier.1")


class _Part(nn.Module):
    dtype: Any
    param_dtype: str
    is_frozen: bool
    width: int


class _Block(_Part):
    stride: int
    options: ResNetOptions

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        options, width, stride, x = self.options, self.width, self.stride, split_by_row(x)
        shared = self.dtype, self.param_dtype, self.is_frozen
        layers = [(width, 3, stride), (width, 3, 1)]
        if options.has_bottleneck:
            first, second = (stride, 1) if options.halves_early else (1, stride)
            layers = [(width // 4, 1, first), (width // 4, 3, second), (width, 1, 1)]
        y = x
        for index, layer in enumerate(layers):  # Inside a block, the activation is always a ReLU.
            y = _ConvNorm(*shared, *layer, name=f"conv_{index}")(nn.relu(y) if index else y)
        if x.shape[-1] != width or stride != 1:
            x = _ConvNorm(*shared, width, 1, stride, name="shortcut")(x)
        return ACTIVATIONS[options.activation](x + y)


class _ConvNorm(_Part):
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        types: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        fields: Any = types | {"use_bias": False, "kernel_init": init, "name": "convolution"}
        if self.size == 1:  # As a dense layer with the same kernel, it can take an adapter.
            pixels = x[:, :: self.stride, :: self.stride, None, None]
            x = nn.DenseGeneral(self.width, (-3, -2, -1), **fields)(pixels)
        else:
            x = nn.Conv(self.width, (self.size,) * 2, self.stride, self.size // 2, **fields)(x)
        norm = nn.BatchNorm(momentum=0.9, use_fast_variance=False, name="normalization", **types)
        return norm(x, use_running_average=self.is_frozen)
