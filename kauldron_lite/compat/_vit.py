"""Kauldron's ViT encoder, which is put together from modules where ours takes sizes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite import kontext, models


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    """The sizes of a standard ViT."""

    hidden_size: int
    num_layers: int
    mlp_size: Any
    num_heads: int
    patch_size: Any = None

    @classmethod
    def from_variant_string(cls, variant_str: str) -> Self:
        """Reads a name such as "B" or "ViT-B/16"."""
        no_patches: dict[str, Any] = {} if "/" in variant_str else {"patch_size": None}
        ours = models.VitEncoder.from_variant_str(variant_str, **no_patches, parent=None)
        return cls(*(getattr(ours, field.name) for field in dataclasses.fields(cls)))

    @property
    def kwargs(self) -> dict[str, Any]:
        """The sizes that are set."""
        return {name: size for name, size in vars(self).items() if size is not None}


VIT_SIZES = {
    name: dataclasses.astuple(ViTSpec.from_variant_string(name))[:4]
    for name in ("mu", "Ti", "S", "M", "B", "L", "H", "g", "G", "e")
}


class VitEncoder(nn.Module):
    """Turns images into tokens with `embedding`, adds their positions, and applies `layers`."""

    layers: Sequence[nn.Module]
    embedding: nn.Module
    pos_embedding: nn.Module = models.LearnedEmbedding(parent=None)
    encoder_norm: nn.Module | None = nn.RMSNorm(parent=None)
    prepend_cls_token: bool = False
    cls_token_init: Callable[..., jax.Array] = nn.initializers.zeros
    image: kontext.Key = kontext.REQUIRED

    @classmethod
    def from_variant_str(cls, variant_str: str, **fields: Any) -> Self:
        """An encoder of a standard size, such as "ViT-B/16". `fields` go to `from_spec`."""
        return cls.from_spec(**ViTSpec.from_variant_string(variant_str).kwargs | fields)

    @classmethod
    def from_spec(
        cls,
        num_heads: int,
        hidden_size: int,
        num_layers: int,
        patch_size: int | tuple[int, int],
        mlp_size: int | None = None,
        block_type: Any = models.PreNormBlock,
        dtype: Any = jnp.float32,
        **fields: Any,
    ) -> Self:
        """An encoder of `num_layers` equal blocks, whose norms give `dtype`."""

        def block() -> nn.Module:
            norms = {name: nn.LayerNorm(dtype=dtype) for name in ("attention_norm", "mlp_norm")}
            attention = models.ImprovedMultiHeadDotProductAttention(num_heads)
            return block_type(attention=attention, mlp=models.TransformerMLP(mlp_size), **norms)

        patches = models.PatchifyEmbed(patch_size, hidden_size)
        return cls(tuple(block() for _ in range(num_layers)), patches, **fields)

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        x = self.embedding(image)
        x += self.pos_embedding(x.shape, axis=-2)
        if self.prepend_cls_token:
            token = self.param("cls", self.cls_token_init, x.shape[-1:], x.dtype)
            x = jnp.concatenate([jnp.broadcast_to(token, x[..., :1, :].shape), x], axis=-2)
        for layer in self.layers:
            x = layer(x)
        return x if self.encoder_norm is None else self.encoder_norm(x)
