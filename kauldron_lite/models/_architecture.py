"""What sets one language model apart from another, and how a `config.json` says it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kauldron_lite._errors import (
    UserError,
    brief,
    require_choice,
    require_count,
    require_positive,
    require_within,
)
from kauldron_lite.models._hub_config import activation, with_defaults

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_GPT2_NAMES = {
    "embed_tokens": "wte",
    "layers": "h",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "post_attention_layernorm": "ln_2",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
    "norm": "ln_f",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The options of the decoder. The defaults are Llama's.

    Attributes:
        windows: For each layer, how many tokens one can see, itself included. None is all.
        frequencies: For each layer, those of its rotary embedding.
        query_scale: The factor on the products of queries and keys.
        qk_norm: Normalise each head's queries and keys.
        is_gemma: Scale the embeddings, normalise each branch's output too, and store a norm's
            scale less 1.
        is_gpt2: Learn `max_positions` positions, use layer norms and no gate, and make queries,
            keys and values in one layer.
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    windows: tuple[int | None, ...] = dataclasses.field(repr=False)
    frequencies: tuple[tuple[float, ...], ...] = dataclasses.field(repr=False)
    query_scale: float
    activation: str
    epsilon: float
    init_std: float
    max_positions: int
    tied_head: bool
    param_dtype: str
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    is_gemma: bool = False
    is_gpt2: bool = False
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def name(self, llamas: str) -> str:
        """What the Hub calls the layer that has this name in a Llama."""
        return _GPT2_NAMES.get(llamas, llamas) if self.is_gpt2 else llamas


def read_architecture(given: Mapping[str, Any], param_dtype: str) -> Architecture:
    """The architecture in a `config.json`, with the defaults of `transformers`."""
    config = with_defaults(given)
    for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"):
        require_count(key, getattr(config, key))
    for key in ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"):
        require_within(key, getattr(config, key, None), 0, 1)
    options = _gpt2(config) if config.model_type == "gpt2" else _llama(config)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        init_std=config.initializer_range,
        max_positions=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        param_dtype=param_dtype,
        **options,
    )


def _gpt2(config: Any) -> dict[str, Any]:
    head_size, rest = divmod(config.n_embd, config.n_head)
    if rest:
        raise UserError(f"n_head={config.n_head} does not divide n_embd={config.n_embd}.")
    return {
        "mlp_size": config.n_inner or 4 * config.n_embd,
        "num_kv_heads": config.n_head,
        "head_size": head_size,
        "windows": (None,) * config.n_layer,
        "frequencies": ((),) * config.n_layer,
        "query_scale": head_size**-0.5,
        "activation": activation(config, "activation_function"),
        "epsilon": config.layer_norm_epsilon,
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "is_gpt2": True,
        "attention_dropout": config.attn_pdrop,
        "embedding_dropout": config.embd_pdrop,
        "residual_dropout": config.resid_pdrop,
    }


def _llama(config: Any) -> dict[str, Any]:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    for key in ("num_key_value_heads", "intermediate_size"):
        require_count(key, getattr(config, key))
    if heads % kv_heads:
        raise UserError(f"num_key_value_heads={kv_heads} does not divide the {heads} heads.")
    if head_size < 2 or head_size % 2:
        raise UserError(f"A rotary embedding needs an even head_dim, not {head_size}.")
    if (window := getattr(config, "sliding_window", None)) is not None:
        require_count("sliding_window", window)
    every_layer = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or every_layer
    for kind in kinds:
        require_choice("Each of layer_types", kind, ("full_attention", "sliding_attention"))
    ropes, is_gemma = config.rope_parameters, config.model_type == "gemma3_text"
    has_bias = getattr(config, "attention_bias", False)
    return {
        "mlp_size": config.intermediate_size,
        "num_kv_heads": kv_heads,
        "head_size": head_size,
        "windows": tuple(window if kind == "sliding_attention" else None for kind in kinds),
        "frequencies": tuple(_frequencies(ropes.get(kind, ropes), head_size) for kind in kinds),
        "query_scale": getattr(config, "query_pre_attn_scalar", head_size) ** -0.5,
        "activation": activation(config, "hidden_activation" if is_gemma else "hidden_act"),
        "epsilon": config.rms_norm_eps,
        "qkv_bias": has_bias or config.model_type == "qwen2",
        "out_bias": has_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
        "qk_norm": is_gemma or config.model_type == "qwen3",
        "is_gemma": is_gemma,
        "attention_dropout": config.attention_dropout or 0.0,
    }


def _frequencies(rope: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    """The angle by which each pair of a head's features turns from one position to the next."""
    require_choice("rope_type", kind := rope["rope_type"], _ROPE_KEYS)
    needed = ("rope_theta", *_ROPE_KEYS[kind])
    for key in needed:
        require_positive(key, rope.get(key))
    for key, value in rope.items():
        if key not in ("rope_type", "type", *needed) and value not in (None, 1):
            raise UserError(f"{key}={brief(value)} is not supported with rope_type={kind!r}.")
    plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    kept = 0.0
    if kind == "llama3":  # Only the slow turns are slowed further.
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return tuple((plain * (kept + (1 - kept) / (rope.get("factor") or 1))).tolist())
