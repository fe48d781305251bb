"""GPT-2. Its layers have the names that Hugging Face gives them."""

import functools
import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count, require_within
from kauldron_lite.models import _gpt2_layout
from kauldron_lite.models._kernels import (
    compute_dtype,
    is_ampere_or_later,
    keep_gradients_apart,
    remember,
    slots_from,
    suits_cudnn,
)
from kauldron_lite.nn import Dropout
from kauldron_lite.sharding import target_device

_STD = 0.02


class Gpt2(nn.Module):
    """GPT-2, with random weights. The default sizes are those of GPT-2 124M.

    It returns the `preds.logits` of each next token, in the trainer's precision. For published
    weights, use `kd.nn.from_pretrained` or `kd.ckpts.SafetensorsLoader`.

    Attributes:
        vocab_size: The number of different tokens.
        max_length: The number of learned positions, and so the longest input.
        hidden_size: The width of the residual stream.
        num_layers: The number of blocks. distilgpt2 has 6.
        num_heads: The attention heads of each block. It must divide `hidden_size`.
        dropout: The rate on the embeddings and on each residual branch, but not on the attention
            weights.
        remat: Recomputes each block in the backward pass, to save memory.
        fused_attention: Uses cuDNN's attention where the GPU, the precision and the head size allow
            it. Turn it off for forward-mode or second derivatives.
        tokens: The key of the integers `[batch, length]`.

    Examples:
        >>> model = Gpt2(vocab_size=256, hidden_size=32, num_layers=1, num_heads=2)
        >>> tokens = jax.ShapeDtypeStruct((4, 16), "int32")
        >>> preds, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)
        >>> preds["logits"].shape
        (4, 16, 256)
    """

    vocab_size: int = 50257
    max_length: int = 1024
    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    dropout: float = 0.0
    remat: bool = False
    fused_attention: bool = True
    tokens: kontext.Key = kontext.REQUIRED

    export_layouts = ("huggingface",)

    def __post_init__(self) -> None:
        for name in _gpt2_layout.SIZES:
            require_count(f"Gpt2.{name}", getattr(self, name))
        require_within("Gpt2.dropout", self.dropout, 0, 1)
        if self.hidden_size % self.num_heads:
            raise UserError(f"{self.num_heads} heads do not divide hidden_size={self.hidden_size}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array, *, start: Any = 0, cache_size: int = 0) -> dict[str, Any]:
        """Returns `{"logits": [batch, length, vocab_size]}`.

        Args:
            tokens: Integers `[batch, length]`. One outside the vocabulary makes its row's logits
                NaN.
            start: How many tokens came before, in every row or in each.
            cache_size: If not 0, the collection "cache" holds the keys and values of up to this
                many tokens for each row.
        """
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            shape = f"{tokens.dtype}{list(tokens.shape)}"
            raise UserError(f"Gpt2 takes integers [batch, length], not {shape}.")
        if (length := max(tokens.shape[1], cache_size)) > self.max_length:
            raise UserError(f"{length} tokens are more than Gpt2.max_length, {self.max_length}.")
        init = nn.initializers.normal(_STD)
        embed = functools.partial(nn.Embed, features=self.hidden_size, embedding_init=init)
        words = embed(self.vocab_size, promote_dtype=keep_gradients_apart, name="wte")
        places = embed(self.max_length, name="wpe")
        positions = slots_from(start, tokens.shape[1])
        # A lookup would count a negative index from the end, and a full cache would overwrite.
        is_known = (tokens >= 0) & (positions >= 0) & (positions < (cache_size or self.max_length))
        x = jnp.where(is_known[..., None], words(tokens) + places(positions), jnp.nan)
        x = _drop(x, self.dropout)
        # The residual stream keeps the type of the weights. Each branch is in `dtype` throughout.
        dtype, out_std = compute_dtype(), _STD / (2 * self.num_layers) ** 0.5
        block = nn.remat(_Block) if self.remat else _Block
        for index in range(self.num_layers):
            attn = _Attention(
                self.num_heads, self.fused_attention, cache_size, out_std, parent=None
            )
            x = block(attn, self.dropout, out_std, dtype, name=f"h_{index}")(x, start)
        return {"logits": words.attend(_norm(dtype, "ln_f")(x))}

    @nn.nowrap
    def export_params(self, params: Any, layout: str) -> dict[str, np.ndarray]:
        """Returns the weights as the tensors of `transformers.GPT2LMHeadModel`.

        Args:
            params: The model's weights.
            layout: "huggingface", its only layout.
        """
        return _gpt2_layout.to_tensors(params)

    @nn.nowrap
    def export_files(self, layout: str) -> dict[str, str]:
        """Returns the `config.json` that tells `transformers` the model's sizes.

        Args:
            layout: "huggingface", its only layout.
        """
        return {"config.json": json.dumps(_gpt2_layout.to_config(self), indent=2) + "\n"}

    @nn.nowrap
    def import_params(self, tensors: Any, layout: str, folder: pathlib.Path) -> dict[str, Any]:
        """Renames Hugging Face's tensors to this model's dotted paths.

        Args:
            tensors: NumPy arrays by their names in the file.
            layout: "huggingface", its only layout.
            folder: Where they came from. A `config.json` there must describe this model.
        """
        _gpt2_layout.require_same_model(self, folder / "config.json")
        return _gpt2_layout.from_tensors(tensors)

    @nn.nowrap
    def hub_modules(self, layer: str) -> list[str]:
        """Returns the name that `transformers` has for a layer, in a list.

        Args:
            layer: Its dotted path, such as "h_0.attn.c_attn".
        """
        return ["transformer." + layer.replace("h_", "h.", 1)]

    @property
    def peft_config(self) -> dict[str, Any]:
        """What the config of PEFT's adapters says of their base model."""
        return {"fan_in_fan_out": True}


class _Block(nn.Module):
    attn: nn.Module
    dropout: float
    out_std: float
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, start: Any) -> jax.Array:
        x += _drop(self.attn(_norm(self.dtype, "ln_1")(x), start), self.dropout)
        mlp = _FeedForward(self.out_std, name="mlp")
        return x + _drop(mlp(_norm(self.dtype, "ln_2")(x)), self.dropout)


class _Attention(nn.Module):
    num_heads: int
    fused: bool
    cache_size: int
    out_std: float

    @nn.compact
    def __call__(self, x: jax.Array, start: Any) -> jax.Array:
        batch, length, width = x.shape
        qkv = jnp.split(_dense(x, 3 * width, _STD, "c_attn"), 3, axis=-1)
        q, k, v = (part.reshape(batch, length, self.num_heads, -1) for part in qkv)
        if self.cache_size:
            k = remember(self, "keys", k, start, self.cache_size)
            v = remember(self, "values", v, start, self.cache_size)
            is_past = jnp.arange(self.cache_size) <= slots_from(start, length)[:, None, :, None]
            y = _plain_attention(q, k, v, mask=is_past)
        elif self.fused and suits_cudnn(q, target_device()):
            y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        else:
            y = _plain_attention(q, k, v, is_causal=True)
        return _dense(y.reshape(x.shape), width, self.out_std, "c_proj")


class _FeedForward(nn.Module):
    out_std: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(_dense(x, 4 * x.shape[-1], _STD, "c_fc"))
        return _dense(hidden, x.shape[-1], self.out_std, "c_proj")


def _dense(x: jax.Array, features: int, std: float, name: str) -> jax.Array:
    return nn.Dense(features, dtype=x.dtype, kernel_init=nn.initializers.normal(std), name=name)(x)


def _norm(dtype: Any, name: str) -> nn.Module:
    return nn.LayerNorm(epsilon=_gpt2_layout.EPSILON, dtype=dtype, name=name)


def _drop(x: jax.Array, rate: float) -> jax.Array:
    return Dropout(rate)(x) if rate else x


def _plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    def attend(dtype: Any) -> jax.Array:
        arrays = (x.astype(dtype) for x in (q, k, v))
        y = jax.nn.dot_product_attention(*arrays, implementation="xla", **options)
        return y.astype(q.dtype)

    # JAX asks for a way to multiply half precision that only some devices have: for float16 only
    # GPUs, and for bfloat16 all but NVIDIA's before Ampere.
    if q.dtype == jnp.float16:
        return attend(jnp.float32)
    if q.dtype == jnp.bfloat16 and _may_predate_ampere(target_device()):
        wide, narrow = (functools.partial(attend, dtype) for dtype in (jnp.float32, q.dtype))
        return jax.lax.platform_dependent(cuda=wide, default=narrow)
    return attend(q.dtype)


def _may_predate_ampere(device: Any) -> bool:
    return device is None or (device.platform == "gpu" and not is_ampere_or_later(device))
