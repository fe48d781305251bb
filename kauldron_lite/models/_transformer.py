"""Parts to build a transformer from. Their weights have the paths that Kauldron gives them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite._errors import UserError, require_sizes

Initializer = Callable[..., jax.Array]


class TransformerMLP(nn.Module):
    """The feed-forward part of a transformer block: two dense layers that keep the width.

    Attributes:
        hidden_size: The width between the two. None is four times the input's.
        activation_fn: Applied between the two.
        kernel_init: Initialises both kernels.
        bias_init: Initialises both biases.
    """

    hidden_size: int | None = None
    activation_fn: Callable[[jax.Array], jax.Array] = nn.gelu
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    bias_init: Initializer = nn.initializers.zeros

    def __post_init__(self) -> None:
        require_sizes(self, "hidden_size")
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Applies the layers to each token.

        Args:
            inputs: Tokens `[..., width]`.
        """
        width = inputs.shape[-1]
        dense = functools.partial(
            nn.Dense, kernel_init=self.kernel_init, bias_init=self.bias_init, dtype=inputs.dtype
        )
        hidden = dense(self.hidden_size or 4 * width, name="dense_in")(inputs)
        return dense(width, name="dense_out")(self.activation_fn(hidden))


class ImprovedMultiHeadDotProductAttention(nn.Module):
    """Multi-head attention that stores its weights as the intermediate `attn_weights`.

    Those are `[..., heads, queries, keys]`.

    Attributes:
        num_heads: The number of heads. It must divide `qk_features` and `v_features`.
        qk_features: The width of the queries and keys, over all heads. By default the input's.
        v_features: That of the values. By default `qk_features`.
        out_features: That of the result. By default the input's.
        softmax_axis: The axes of the weights that sum to 1. With -2 the queries compete.
        normalize_qk: Whether queries and keys pass through a layer norm.
        kernel_init: Initialises the kernels of the four projections.
        bias_init: Initialises their biases.
        use_bias: Whether they have biases.
    """

    num_heads: int
    qk_features: int | None = None
    v_features: int | None = None
    out_features: int | None = None
    softmax_axis: int | tuple[int, ...] = -1
    normalize_qk: bool = False
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    use_bias: bool = True

    def __post_init__(self) -> None:
        require_sizes(self, "num_heads", "qk_features", "v_features", "out_features")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `[..., queries, out_features]`.

        Args:
            inputs_q: The tokens that attend, `[..., queries, width]`.
            inputs_k: The tokens that they attend to. None takes `inputs_q`.
            inputs_v: The tokens that give the values. None takes `inputs_k`.
            bias: Is added to the scores, `[..., heads, queries, keys]`.
            mask: Broadcasts to that shape, and is true where attention is allowed.
        """
        if inputs_k is None and inputs_v is not None:
            raise UserError("Attention with inputs_v needs inputs_k too.")
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        width = self.qk_features or inputs_q.shape[-1]
        q, k = self._heads("query", inputs_q, width), self._heads("key", inputs_k, width)
        v = self._heads("value", inputs_v, self.v_features or width)
        if self.normalize_qk:
            q = nn.LayerNorm(use_bias=False, dtype=q.dtype, name="query_norm")(q)
            k = nn.LayerNorm(use_bias=False, dtype=k.dtype, name="key_norm")(k)
        scores = jnp.einsum("...qhd,...khd->...hqk", q * q.shape[-1] ** -0.5, k)
        scores = scores if bias is None else scores + bias
        scores = scores if mask is None else jnp.where(mask, scores, jnp.finfo(q.dtype).min)
        weights = jax.nn.softmax(scores.astype(jnp.float32), self.softmax_axis).astype(scores.dtype)
        self.sow("intermediates", "attn_weights", weights)
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, v)
        return self._dense("out", mixed, self.out_features or inputs_q.shape[-1], axis=(-2, -1))

    @nn.nowrap
    def _heads(self, name: str, x: jax.Array, width: int) -> jax.Array:
        if width % self.num_heads:
            raise UserError(f"{self.num_heads} heads do not divide the {name}'s width, {width}.")
        return self._dense(name, x, (self.num_heads, width // self.num_heads), axis=-1)

    @nn.nowrap
    def _dense(self, name: str, x: jax.Array, features: Any, axis: Any) -> jax.Array:
        inits: dict[str, Any] = {"kernel_init": self.kernel_init, "bias_init": self.bias_init}
        return nn.DenseGeneral(
            features, axis, use_bias=self.use_bias, dtype=x.dtype, name=name, **inits
        )(x)


class _Block(nn.Module):
    """A transformer block. `from_spec` makes one from sizes.

    Attributes:
        attention: The self-attention, called with `inputs_q`, `inputs_k` and `inputs_v`.
        mlp: The feed-forward part.
        attention_norm: The norm that belongs to the attention.
        mlp_norm: The norm that belongs to the MLP.
    """

    attention: nn.Module
    mlp: nn.Module = dataclasses.field(default_factory=TransformerMLP)
    attention_norm: nn.Module = dataclasses.field(default_factory=nn.LayerNorm)
    mlp_norm: nn.Module = dataclasses.field(default_factory=nn.LayerNorm)

    @classmethod
    def from_spec(
        cls,
        num_heads: int,
        mlp_size: int | None = None,
        normalize_qk: bool = True,
        attn_kwargs: Mapping[str, Any] | None = None,
        mlp_kwargs: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        """Makes a block of an `ImprovedMultiHeadDotProductAttention` and a `TransformerMLP`.

        Args:
            num_heads: The attention's heads.
            mlp_size: The MLP's hidden width. None is four times the tokens'.
            normalize_qk: Whether queries and keys pass through a layer norm.
            attn_kwargs: Other fields of the attention.
            mlp_kwargs: Other fields of the MLP.
            **fields: Other fields of the block, such as its norms.
        """
        attention = ImprovedMultiHeadDotProductAttention(
            num_heads, normalize_qk=normalize_qk, **attn_kwargs or {}
        )
        return cls(attention, TransformerMLP(mlp_size, **mlp_kwargs or {}), **fields)

    @nn.nowrap
    def _attend(self, x: jax.Array, **options: Any) -> jax.Array:
        return self.attention(inputs_q=x, inputs_k=x, inputs_v=x, **options)


class PreNormBlock(_Block):
    """A transformer block that normalises the input of the attention and that of the MLP."""

    def __call__(self, tokens: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        """Returns new tokens of the same shape.

        Args:
            tokens: An array `[..., n, width]`.
            attention_mask: Broadcasts to `[..., heads, n, n]`, and is true where attention is
                allowed.
        """
        x = self.attention_norm(tokens).astype(tokens.dtype)
        x = tokens + self._attend(x, mask=attention_mask)
        return x + self.mlp(self.mlp_norm(x).astype(x.dtype)).astype(x.dtype)


class PostNormBlock(_Block):
    """A transformer block that normalises after each residual sum.

    As in Kauldron, the first norm feeds only the MLP, not the residual stream.
    """

    def __call__(self, tokens: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        """Returns new tokens of the same shape.

        Args:
            tokens: An array `[..., n, width]`.
            attention_mask: Broadcasts to `[..., heads, n, n]`, and is true where attention is
                allowed.
        """
        x = tokens + self._attend(tokens, mask=attention_mask)
        return self.mlp_norm(x + self.mlp(self.attention_norm(x)))


class ParallelAttentionBlock(_Block):
    """A transformer block whose attention and MLP both read the block's input, as in ViT-22B.

    Attributes:
        attention_norm: Normalises the attention's input.
    """

    attention_norm: nn.Module = dataclasses.field(default_factory=nn.RMSNorm)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns new tokens of the same shape.

        Args:
            tokens: An array `[..., n, width]`.
        """
        return tokens + self._attend(self.attention_norm(tokens)) + self.mlp(self.mlp_norm(tokens))


class LearnedEmbedding(nn.Module):
    """A learned position embedding, to add to tokens: `x + embedding(x.shape, axis=-2)`.

    Attributes:
        dtype: The type of the weights.
        emb_init: Initialises them.
        emb_name: Their name in `params`.
    """

    dtype: Any = jnp.float32
    emb_init: Initializer = nn.initializers.normal(0.02)
    emb_name: str = "embeddings"

    @nn.compact
    def __call__(self, shape: Sequence[int], *, axis: int | Sequence[int]) -> jax.Array:
        """Returns the embedding, broadcast to `shape`.

        Args:
            shape: That of the tokens. Its last axis holds the features.
            axis: The axis or axes of the positions, counted from the end: -2 or lower.
        """
        axes = [axis] if isinstance(axis, int) else list(axis)
        if not all(-len(shape) <= x < -1 for x in axes):
            raise UserError(
                f"For the shape {tuple(shape)}, LearnedEmbedding's axis must lie from "
                f"{-len(shape)} to -2, not at {axis}. The last one holds the features."
            )
        sizes = [shape[x] if x in (*axes, -1) else 1 for x in range(-len(shape), 0)]
        while sizes[:1] == [1]:
            del sizes[0]
        table = self.param(self.emb_name, self.emb_init, tuple(sizes), self.dtype)
        return jnp.broadcast_to(table, shape)
