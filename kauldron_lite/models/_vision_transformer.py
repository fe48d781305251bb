"""The ViT and the DINOv2 of `transformers`."""

import dataclasses
import functools
import re
from typing import Any, Self

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from kauldron_lite._errors import UserError, require_count, require_positive, require_within
from kauldron_lite.models._block import ACTIVATIONS, drop, matrix_init, split_by_row
from kauldron_lite.models._hub_config import activation
from kauldron_lite.models._image_model import ImageModel
from kauldron_lite.models._kernels import suits_cudnn
from kauldron_lite.models._preprocessing import pair
from kauldron_lite.nn import Dropout
from kauldron_lite.sharding import target_device

# The Hub's files keep names that `transformers` no longer gives its modules.
_IN_FILES = {
    "layer_(?=\\d)": "encoder.layer.",
    "patch_embeddings": "patch_embeddings.projection",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
}
_IN_VIT_FILES = _IN_FILES | {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VitOptions:
    """What a `config.json` says of the encoder.

    Attributes:
        grid: The rows and columns of patches for which it has positions.
        is_dinov2: Scale each branch by learned factors, and give the head the patches' mean too.
        has_gate: The MLP is a SwiGLU.
        drop_path: The chance that an image skips a branch in training.
    """

    channels: int
    patch: tuple[int, int]
    grid: tuple[int, int]
    width: int
    mlp_size: int
    num_layers: int
    num_heads: int
    activation: str
    epsilon: float
    init_std: float
    qkv_bias: bool
    dropout: float
    attention_dropout: float
    is_dinov2: bool = False
    has_gate: bool = False
    has_mask_token: bool = False
    layer_scale: float = 1.0
    drop_path: float = 0.0

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a config object of `transformers`."""
        for key in ("num_channels", "hidden_size", "num_hidden_layers", "num_attention_heads"):
            require_count(key, getattr(config, key))
        for key in ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"):
            require_within(key, getattr(config, key, None), 0, 1)
        width, heads = config.hidden_size, config.num_attention_heads
        if width % heads:
            raise UserError(f"num_attention_heads={heads} does not divide hidden_size={width}.")
        size, patch = pair("image_size", config.image_size), pair("patch_size", config.patch_size)
        if config.model_type == "vit":
            require_count("intermediate_size", config.intermediate_size)
            own: dict[str, Any] = {"mlp_size": config.intermediate_size}
        else:
            require_positive("mlp_ratio", config.mlp_ratio)
            inner = int(width * config.mlp_ratio)
            own = {
                "mlp_size": -(-(2 * inner // 3) // 8) * 8 if config.use_swiglu_ffn else inner,
                "is_dinov2": True,
                "has_gate": config.use_swiglu_ffn,
                "has_mask_token": config.use_mask_token,
                "layer_scale": config.layerscale_value,
                "drop_path": config.drop_path_rate,
            }
        return cls(
            channels=config.num_channels,
            patch=patch,
            grid=(size[0] // patch[0], size[1] // patch[1]),
            width=width,
            num_layers=config.num_hidden_layers,
            num_heads=heads,
            activation=activation(config, "hidden_act"),
            epsilon=config.layer_norm_eps,
            init_std=config.initializer_range,
            qkv_bias=config.qkv_bias,
            dropout=config.hidden_dropout_prob,
            attention_dropout=config.attention_probs_dropout_prob,
            **own,
        )


class VisionTransformer(ImageModel):
    """Its hidden states are the class token, and then the patches row by row."""

    fused_attention: bool = True

    @nn.nowrap
    def _encode(self, image: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        options, (_, height, width, _) = self.options, image.shape
        if height % options.patch[0] or width % options.patch[1]:
            sides = zip((height, width), options.patch, strict=True)
            near = [max(round(side / patch), 1) * patch for side, patch in sides]
            raise UserError(
                f"The patches of {self.origin.source} are {options.patch[0]}×{options.patch[1]}, "
                f"and do not tile images of {height}×{width}. Try {near[0]}×{near[1]}."
            )
        shared = options, dtype, self.param_dtype
        x = _Embeddings(*shared, name="embeddings")(image)
        block: Any = nn.remat(_Block) if self.remat else _Block
        for index in range(options.num_layers):
            x = block(*shared, self.fused_attention, name=f"layer_{index}")(x)
        x = _norm(options, jnp.float32, self.param_dtype, "layernorm")(x)
        return x, jnp.hstack([x[:, 0], x[:, 1:].mean(1)]) if options.is_dinov2 else x[:, 0]

    @nn.nowrap
    def _hub_path(self, path: str) -> str:
        for ours, theirs in (_IN_FILES if self.options.is_dinov2 else _IN_VIT_FILES).items():
            path = re.sub(ours, theirs, path)
        return path

    @nn.nowrap
    def hub_modules(self, layer: str) -> list[str]:
        """The module of `transformers` that is the layer at a dotted path."""
        if layer.endswith("weights_in"):
            raise UserError(f"PEFT has no place for {layer}, which `transformers` splits in two.")
        name = layer.replace("layer_", "encoder.layer." if self.options.is_dinov2 else "layers.")
        return [self._rooted(name.replace("weights_out", "down_proj"))]

    @property
    def peft_config(self) -> dict[str, Any]:
        """What the config of PEFT's adapters says of their base model. They carry the head."""
        head = ["classifier"] if self.num_classes else None
        return super().peft_config | {"task_type": None, "modules_to_save": head}


class _Part(nn.Module):
    options: VitOptions
    dtype: Any
    param_dtype: str

    @nn.nowrap
    def _dense(
        self, x: jax.Array, size: int, name: str, *, has_bias: bool = True, is_output: bool = False
    ) -> jax.Array:
        init = matrix_init(self.options.init_std, (x.shape[-1], size), 0 if is_output else 1)
        return nn.Dense(size, has_bias, self.dtype, self.param_dtype, None, init, name=name)(x)


class _Embeddings(_Part):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        options, init = self.options, nn.initializers.normal(self.options.init_std)
        (h, w), width = options.patch, options.width

        def learned(name: str, *shape: int) -> jax.Array:
            return self.param(name, init, (*shape, width), self.param_dtype).astype(jnp.float32)

        # The weights of a strided convolution, as one matrix product.
        x = nn.Einsum(
            (h, w, options.channels, width),
            "byxhwc,hwcd->byxd",
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=init,
            name="patch_embeddings",
        )(einops.rearrange(image, "b (y h) (x w) c -> b y x h w c", h=h, w=w))
        if options.has_mask_token:
            learned("mask_token", 1)  # Nothing reads it, but an export must have it.
        positions = learned("position_embeddings", 1, 1 + options.grid[0] * options.grid[1])
        grid = positions[0, 1:].reshape(*options.grid, width)
        if x.shape[1:3] != options.grid:
            rows, columns = map(_bicubic, options.grid, x.shape[1:3])
            grid = jnp.einsum("yi,xj,ijd->yxd", rows, columns, grid, precision="highest")
        first = learned("cls_token", 1, 1) + positions[:, :1]
        patches = einops.rearrange(x + grid, "b y x d -> b (y x) d")
        x = jnp.hstack([jnp.broadcast_to(first, patches[:, :1].shape), patches])
        return drop(self, x, options.dropout)


class _Block(_Part):
    """The residual stream is float32, and each branch is in `dtype`."""

    fused_attention: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        options, x = self.options, split_by_row(x)
        shared = options, self.dtype, self.param_dtype
        attention = _Attention(*shared, self.fused_attention, name="attention")
        for number, branch in enumerate([attention, _Mlp(*shared, name="mlp")], 1):
            y = branch(_norm(*shared, f"norm{number}")(x))
            if not options.is_dinov2:
                x += drop(self, y, options.dropout)
                continue
            y = _LayerScale(*shared, name=f"layer_scale{number}")(y)
            drops = options.drop_path and self.has_rng("dropout")
            x += Dropout(options.drop_path, broadcast_dims=(1, 2))(y) if drops else y
        return x


class _Attention(_Part):
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        options = self.options
        project = functools.partial(self._dense, x, options.width, has_bias=options.qkv_bias)
        shape = (*x.shape[:2], options.num_heads, options.width // options.num_heads)
        q, k, v = (project(f"{name}_proj").reshape(shape) for name in "qkv")
        drops = options.attention_dropout and self.has_rng("dropout")
        if self.fused and not drops and suits_cudnn(q, target_device()):
            y = jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
        else:
            q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
            scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) * shape[-1] ** -0.5
            weights = drop(self, nn.softmax(scores).astype(v.dtype), options.attention_dropout)
            y = (weights @ v).swapaxes(1, 2)
        return self._dense(y.reshape(x.shape), options.width, "o_proj", is_output=True)


class _Mlp(_Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        options = self.options
        if options.has_gate:
            gate, up = jnp.split(self._dense(x, 2 * options.mlp_size, "weights_in"), 2, axis=-1)
            return self._dense(nn.silu(gate) * up, options.width, "weights_out", is_output=True)
        hidden = ACTIVATIONS[options.activation](self._dense(x, options.mlp_size, "fc1"))
        return self._dense(hidden, options.width, "fc2", is_output=True)


class _LayerScale(_Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.constant(self.options.layer_scale)
        return x * self.param("lambda1", init, x.shape[-1:], self.param_dtype).astype(jnp.float32)


def _norm(options: VitOptions, dtype: Any, param_dtype: str, name: str) -> nn.Module:
    return nn.LayerNorm(options.epsilon, dtype, param_dtype, use_fast_variance=False, name=name)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix `[new, old]` of PyTorch's interpolation. JAX's has another kernel and edge."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), -0.75
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
