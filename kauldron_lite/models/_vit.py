"""A Vision Transformer. Its weights have the paths and shapes that Kauldron gives them."""

import re
from collections.abc import Callable
from typing import Any, Literal, Self

import einops
import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_sizes, suggest

_MODES = ("gap", "cls_token", "cls_token_forced")
_SIZES = ("hidden_size", "num_layers", "num_heads", "mlp_size")
_VARIANTS = {
    "mu": (32, 1, 2, 128),
    "Ti": (192, 12, 3, 768),
    "S": (384, 12, 6, 1536),
    "M": (512, 12, 8, 2048),
    "B": (768, 12, 12, 3072),
    "L": (1024, 24, 16, 4096),
    "H": (1280, 32, 16, 5120),
    "g": (1408, 40, 16, 6144),
    "G": (1664, 48, 16, 8192),
    "e": (1792, 56, 16, 15360),
}


class VitEncoder(nn.Module):
    """The encoder of a Vision Transformer, which turns an image into one token for each patch.

    Its weights have Kauldron's paths and shapes. `from_variant_str` makes one of a standard size.

    Attributes:
        num_heads: The attention heads of each block. It must divide `hidden_size`.
        hidden_size: The width of the tokens.
        num_layers: The number of blocks.
        patch_size: The side of a patch, or `(height, width)`. The patches must tile the image.
        mlp_size: The hidden width of each block's MLP. None is four times `hidden_size`.
        prepend_cls_token: Whether a learned token comes before those of the patches.
        cls_token_init: Initialises that token.
        encoder_norm: The last layer, or None.
        image: The key of the images, where the encoder is the trainer's whole model.
    """

    num_heads: int
    hidden_size: int
    num_layers: int
    patch_size: int | tuple[int, int]
    mlp_size: int | None = None
    prepend_cls_token: bool = False
    cls_token_init: Callable[..., jax.Array] = nn.initializers.zeros
    encoder_norm: nn.Module | None = nn.RMSNorm()
    image: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        require_sizes(self, "num_heads", "hidden_size", "patch_size", "mlp_size")
        require_sizes(self, "num_layers", least=0)
        super().__post_init__()

    @classmethod
    def from_spec(cls, *sizes: Any, **fields: Any) -> Self:
        """Kauldron's name for the constructor.

        Args:
            *sizes: `num_heads`, `hidden_size`, `num_layers` and so on, by position.
            **fields: Any fields by name.
        """
        return cls(*sizes, **fields)

    @classmethod
    def from_variant_str(cls, variant_str: str, **fields: Any) -> Self:
        """Makes an encoder of a standard size.

        Args:
            variant_str: The size and the patch size, as in "B/16". The sizes are mu, Ti, S, M, B,
                L, H, g, G and e.
            **fields: Fields to set, which override those of the variant.

        Examples:
            >>> VitEncoder.from_variant_str("ViT-B/16").hidden_size
            768
        """
        name, _, patch = re.sub(r"(?i)^vit[-_]", "", variant_str).partition("/")
        if name not in _VARIANTS:
            raise UserError(f"There is no ViT of size {name!r}. {suggest(name, _VARIANTS)}")
        if re.fullmatch(r"[1-9][0-9]*", patch):
            fields = {"patch_size": int(patch)} | fields
        elif patch or "patch_size" not in fields:
            raise UserError(f"{variant_str!r} needs a patch size, as in '{name}/16'.")
        return cls.from_spec(**dict(zip(_SIZES, _VARIANTS[name], strict=True)) | fields)

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        """Returns the tokens, `[..., n, hidden_size]`.

        Args:
            image: Floats `[..., height, width, channels]`.
        """
        if self.hidden_size % self.num_heads:
            raise UserError(f"{self.num_heads} heads do not divide hidden_size={self.hidden_size}.")
        x = _Patches(self.patch_size, self.hidden_size, name="embedding")(image)
        x += _Positions(name="pos_embedding")(x)
        if self.prepend_cls_token:
            token = self.param("cls", self.cls_token_init, (self.hidden_size,), jnp.float32)
            x = jnp.concatenate([jnp.broadcast_to(token, x[..., :1, :].shape), x], axis=-2)
        for index in range(self.num_layers):
            mlp_size = self.mlp_size or 4 * self.hidden_size
            x = _Block(self.num_heads, mlp_size, name=f"layers_{index}")(x)
        return x if self.encoder_norm is None else self.encoder_norm(x)


class Vit(nn.Module):
    """A Vision Transformer classifier, with random weights, that returns `preds.logits`.

    Attributes:
        encoder: Turns images into tokens, as a `VitEncoder` does.
        num_classes: The number of logits.
        init_head_bias: Initialises the bias of the last layer.
        mode: What the head reads. "gap" is the mean of the tokens. "cls_token" is the first token,
            and needs an encoder with `prepend_cls_token`. "cls_token_forced" is the first token of
            any encoder.
        image: The key of the images.

    Examples:
        >>> vit = Vit(VitEncoder.from_variant_str("S/16"), num_classes=10, image="batch.image")
        >>> vit.encoder.num_layers
        12
    """

    encoder: nn.Module
    num_classes: int = 1000
    init_head_bias: Callable[..., jax.Array] = nn.initializers.zeros
    mode: Literal["gap", "cls_token", "cls_token_forced"] = "gap"
    image: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        require_sizes(self, "num_classes")
        super().__post_init__()

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        """Returns `{"logits": [..., num_classes]}`.

        Args:
            image: Floats `[..., height, width, channels]`.
        """
        if self.mode not in _MODES:
            raise UserError(f"Vit has no mode {self.mode!r}. {suggest(self.mode, _MODES)}")
        if self.mode == "cls_token" and not getattr(self.encoder, "prepend_cls_token", False):
            raise UserError("Vit's mode 'cls_token' needs an encoder with prepend_cls_token=True.")
        tokens = self.encoder(image)
        x = tokens.mean(-2) if self.mode == "gap" else tokens[..., 0, :]
        x = nn.tanh(nn.Dense(x.shape[-1], name="pre_logits")(x))
        head = nn.Dense(self.num_classes, bias_init=self.init_head_bias, name="classifier_head")
        return {"logits": head(x)}


class _Patches(nn.Module):
    size: Any
    features: int

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        h, w = (self.size, self.size) if isinstance(self.size, int) else self.size
        if image.ndim < 3 or image.shape[-3] % h or image.shape[-2] % w:
            raise UserError(
                f"Patches of {h}×{w} do not tile images of shape {list(image.shape)}, which is "
                "read as [..., height, width, channels]."
            )
        # The weights of a strided convolution, as one matrix product.
        patches = einops.rearrange(image, "... (y h) (x w) c -> ... (y x) h w c", h=h, w=w)
        return nn.DenseGeneral(self.features, axis=(-3, -2, -1), name="patchifier")(patches)


class _Positions(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.param("embeddings", nn.initializers.normal(0.02), x.shape[-2:])


class _Block(nn.Module):
    num_heads: int
    mlp_size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadDotProductAttention(self.num_heads, name="attention")
        x += attention(nn.LayerNorm(name="attention_norm")(x))
        return x + _FeedForward(self.mlp_size, name="mlp")(nn.LayerNorm(name="mlp_norm")(x))


class _FeedForward(nn.Module):
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.xavier_uniform()
        hidden = nn.gelu(nn.Dense(self.size, kernel_init=init, name="dense_in")(x))
        return nn.Dense(x.shape[-1], kernel_init=init, name="dense_out")(hidden)
