"""One block of a decoder, with the options of every family. Layers have the Hub's names."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from kauldron_lite.models._architecture import Architecture
from kauldron_lite.models._kernels import causal_spans, remember, slots_from, suits_cudnn
from kauldron_lite.nn import Dropout
from kauldron_lite.sharding import FIRST_DIM, target_device, with_sharding_constraint

ACTIVATIONS: dict[str, Any] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}


class Places(NamedTuple):
    """Where the tokens are, which is the same for every layer."""

    start: Any  # How many tokens of each row are in the cache already.
    positions: jax.Array  # [1 or batch, length], from the start of the token's segment
    turns: jax.Array  # For each rotary embedding, the cosines and sines at those positions


class Block(nn.Module):
    """Attention and an MLP. The residual stream is float32, and each branch is in `dtype`."""

    arch: Architecture
    dtype: Any
    fused_attention: bool
    has_segments: bool
    cache_size: int

    @nn.compact
    def __call__(
        self, x: jax.Array, places: Places, window: jax.Array, rope: jax.Array
    ) -> tuple[jax.Array, None]:
        """`window` and `rope`, an index into `places.turns`, are all that differs by layer."""
        arch, x = self.arch, split_by_row(x)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return make_norm(arch, self.dtype, arch.name(name))(x)

        attention = _Attention(
            arch,
            self.fused_attention,
            self.has_segments,
            self.cache_size,
            name=arch.name("self_attn"),
        )
        mlp = _Mlp(arch, name="mlp")
        y = attention(norm("input_layernorm", x), places, window, rope)
        if arch.is_gemma:
            x += norm("post_attention_layernorm", y)
            x += norm("post_feedforward_layernorm", mlp(norm("pre_feedforward_layernorm", x)))
        else:
            x += drop(self, y, arch.residual_dropout)
            x += drop(self, mlp(norm("post_attention_layernorm", x)), arch.residual_dropout)
        return x, None


class _Attention(nn.Module):
    arch: Architecture
    fused: bool
    has_segments: bool
    cache_size: int

    @nn.compact
    def __call__(
        self, x: jax.Array, places: Places, window: jax.Array, rope: jax.Array
    ) -> jax.Array:
        arch, (batch, length, width) = self.arch, x.shape
        project = functools.partial(_dense, arch, x, has_bias=arch.qkv_bias)
        if arch.is_gpt2:
            q, k, v = jnp.split(project(3 * width, "c_attn"), 3, axis=-1)
        else:
            q = project(arch.num_heads * arch.head_size, "q_proj")
            k = project(arch.num_kv_heads * arch.head_size, "k_proj")
            v = project(arch.num_kv_heads * arch.head_size, "v_proj")
        q, k, v = (part.reshape(batch, length, -1, arch.head_size) for part in (q, k, v))
        if arch.qk_norm:
            q, k = make_norm(arch, x.dtype, "q_norm")(q), make_norm(arch, x.dtype, "k_norm")(k)
        if not arch.is_gpt2:
            q, k = _rotate(q, *places.turns[rope]), _rotate(k, *places.turns[rope])
        if self.cache_size:
            k = remember(self, "keys", k, places.start, self.cache_size)
            v = remember(self, "values", v, places.start, self.cache_size)

        # A token sees back to the start of its segment, or to the edge of its window.
        behind = slots_from(places.start, length)[..., None] - jnp.arange(k.shape[1])
        mask = (behind >= 0) & (behind <= jnp.minimum(places.positions, window - 1)[..., None])
        y = self._attend(q, k, v, mask).reshape(batch, length, -1)
        return _dense(arch, y, width, "o_proj", has_bias=arch.out_bias, is_output=True)

    @nn.nowrap
    def _attend(self, q: Any, k: Any, v: Any, mask: jax.Array) -> jax.Array:
        arch, (batch, length, _, size) = self.arch, q.shape
        drops = arch.attention_dropout and self.has_rng("dropout")
        if self.fused and not self.cache_size and not drops and suits_cudnn(q, target_device()):
            options: Any = {"is_causal": True, "scale": arch.query_scale, "implementation": "cudnn"}
            if not self.has_segments and all(w is None or w >= length for w in arch.windows):
                return jax.nn.dot_product_attention(q, k, v, **options)
            if length % 2 == 0:  # With a mask, cuDNN has no backward pass for an odd length.
                mask = jnp.broadcast_to(mask, (batch, length, length))
                return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None], **options)
        # With the heads before the tokens, it is the inputs that are transposed and not the scores.
        q = jnp.moveaxis(q.reshape(batch, length, arch.num_kv_heads, -1, size), 1, 3)
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if self.cache_size:
            return jnp.moveaxis(self._weigh(q, k, v, mask), 3, 1)
        parts = [
            self._weigh(q[..., a:b, :], k[..., :b, :], v[..., :b, :], mask[:, a:b, :b])
            for a, b in causal_spans(length, target_device())
        ]
        return jnp.moveaxis(jnp.concatenate(parts, axis=3), 3, 1)

    @nn.nowrap
    def _weigh(self, q: Any, k: Any, v: Any, mask: jax.Array) -> jax.Array:
        scores = jnp.einsum("bkgtd,bksd->bkgts", q, k, preferred_element_type=jnp.float32)
        scores = jnp.where(mask[:, None, None], scores * self.arch.query_scale, -jnp.inf)
        weights = drop(self, nn.softmax(scores).astype(v.dtype), self.arch.attention_dropout)
        return jnp.einsum("bkgts,bksd->bkgtd", weights, v)


class _Mlp(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch, activation = self.arch, ACTIVATIONS[self.arch.activation]
        dense = functools.partial(_dense, arch, has_bias=arch.mlp_bias)
        up = dense(x, arch.mlp_size, "up_proj")
        if arch.is_gpt2:
            hidden = activation(up)
        else:
            hidden = activation(dense(x, arch.mlp_size, "gate_proj")) * up
        return dense(hidden, arch.hidden_size, "down_proj", is_output=True)


class _RmsNorm(nn.Module):
    epsilon: float
    offset: float
    dtype: Any
    param_dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.constant(1 - self.offset)
        scale = self.param("scale", init, x.shape[-1:], self.param_dtype).astype(jnp.float32)
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return (x * (self.offset + scale)).astype(self.dtype)


def make_norm(arch: Architecture, dtype: Any, name: str) -> nn.Module:
    """The family's norm, whose result is of `dtype`."""
    if arch.is_gpt2:
        return nn.LayerNorm(
            arch.epsilon, dtype, arch.param_dtype, use_fast_variance=False, name=name
        )
    return _RmsNorm(arch.epsilon, float(arch.is_gemma), dtype, arch.param_dtype, name=name)


def drop(module: nn.Module, x: jax.Array, rate: float) -> jax.Array:
    """Dropout in training, which is when a module has the stream "dropout"."""
    return Dropout(rate)(x) if rate and module.has_rng("dropout") else x


def matrix_init(std: float, shape: tuple[int, int], split_axis: int) -> Any:
    """Normal values. On a mesh with a `model` axis, it asks for that to split `split_axis`."""
    init, parts = nn.initializers.normal(std), jax.sharding.get_abstract_mesh().shape.get("model")
    if not parts or parts == 1 or shape[split_axis] % parts:
        return init
    return nn.with_partitioning(init, ("model", None) if split_axis == 0 else (None, "model"))


def split_by_row(x: jax.Array) -> jax.Array:
    """Keeps activations split as the batch is, so that FSDP gathers the weights and not them."""
    is_spread = jax.sharding.get_abstract_mesh().size > 1
    return with_sharding_constraint(x, FIRST_DIM) if is_spread else x


def _dense(
    arch: Architecture,
    x: jax.Array,
    features: int,
    name: str,
    *,
    has_bias: bool,
    is_output: bool = False,
) -> jax.Array:
    """Tensor parallelism splits a branch between its first layers and its output layer."""
    shrink = (2 * arch.num_layers) ** 0.5 if arch.is_gpt2 and is_output else 1
    init = matrix_init(arch.init_std / shrink, (x.shape[-1], features), 0 if is_output else 1)
    layer = nn.Dense(
        features, has_bias, x.dtype, arch.param_dtype, kernel_init=init, name=arch.name(name)
    )
    return layer(x)


def turns_at(positions: jax.Array, frequencies: Sequence[Sequence[float]]) -> jax.Array:
    """`Places.turns`. Inside a block, XLA would compute them again for every head."""
    angles = positions[:, :, None, None] * np.array(frequencies, "f")[:, None, None, None]
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """The rotary embedding. A feature is paired with the one half a head further on."""
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
