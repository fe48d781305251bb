"""Text from a language model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import (
    UserError,
    require_count,
    require_kind,
    require_optional_counts,
    require_positive,
    require_sizes,
    require_within,
)
from kauldron_lite.external import as_module
from kauldron_lite.metrics import arrays
from kauldron_lite.nn import Wrapper, set_train_property


class _Progress(NamedTuple):
    count: Any  # Of the tokens that an unfinished row has gained
    tokens: jax.Array
    lengths: jax.Array
    has_stopped: jax.Array
    cache: Any


class Sampler(nn.Module):
    """Generates text: continues a batch of prompts, with a cache of keys and values.

    It is a module with no weights of its own. Apply it to the model's, or make it an evaluator's
    `model`. Its random numbers come from the stream "sample" or, if there is none, are always the
    same.

    Attributes:
        model: One from `kd.nn.from_pretrained`, a `Gpt2`, a `Lora` around either, or any model that
            takes `(tokens, start=, cache_size=)` and keeps earlier tokens in the collection
            "cache".
        num_tokens: The most tokens to add. It ends sooner once every row has stopped.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: If set, only this many of the likeliest tokens can be drawn.
        prompt: The key of the integers `[batch, length]`.
        prompt_lengths: The key of the number of tokens in each prompt, if some are padded on the
            right. The model then gets one `start` for each row.
        top_p: If set, only the smallest set of likeliest tokens that together have this probability
            can be drawn, with any that tie. It applies after `temperature` and `top_k`.
        stop_tokens: A row ends with the first of these. None takes the model's `stop_tokens`, if it
            has any, and `[]` never stops.
        pad_token: What fills a row after its end.

    Examples:
        >>> from kauldron_lite import kd
        >>> model = kd.nn.Gpt2(vocab_size=256, hidden_size=32, num_layers=1, num_heads=2)
        >>> prompt = jax.ShapeDtypeStruct((4, 16), "int32")
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), prompt)
        >>> sampler = Sampler(model, num_tokens=8, temperature=0)
        >>> jax.eval_shape(sampler.apply, variables, prompt)["tokens"].shape
        (4, 24)
    """

    model: nn.Module
    num_tokens: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    prompt: kontext.Key = kontext.REQUIRED
    prompt_lengths: kontext.Key = dataclasses.field(default=None, kw_only=True)
    top_p: float | None = dataclasses.field(default=None, kw_only=True)
    stop_tokens: Sequence[int] | None = dataclasses.field(default=None, kw_only=True)
    pad_token: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_module(self.model, "Sampler.model"))
        require_count("Sampler.num_tokens", self.num_tokens)
        require_optional_counts(self, "top_k")
        if not self.temperature >= 0:
            raise UserError(f"Sampler.temperature must be 0 or more, not {self.temperature}.")
        if self.top_p is not None:
            require_positive("Sampler.top_p", self.top_p)
            require_within("Sampler.top_p", self.top_p, 0, 1)
        require_kind("Sampler.stop_tokens", self.stop_tokens, list | tuple | None, "a list")
        require_sizes(self, "stop_tokens", least=0)
        require_count("Sampler.pad_token", self.pad_token, least=0)
        if self.stop_tokens is not None:
            object.__setattr__(self, "stop_tokens", tuple(self.stop_tokens))  # For a hash.
        super().__post_init__()

    def __call__(
        self, prompt: jax.Array, prompt_lengths: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        """Continues each prompt.

        Args:
            prompt: Integers `[batch, length]`.
            prompt_lengths: The number of tokens in each prompt, `[batch]`. What follows them may be
                anything. None takes whole rows.

        Returns:
            A dict. `tokens`, `[batch, length + num_tokens]`, holds each prompt, directly followed
            by its new tokens and then padding. Where the logits are NaN, the token is −1. `mask`,
            of the same shape, is true on the new tokens, the stop token included. `lengths`,
            `[batch]`, counts each row's tokens without the padding.
        """
        _check(prompt, prompt_lengths)
        if self.is_initializing() and not self.variables:
            self._initialize(prompt)
        model, weights = self.model.clone(), jax.lax.stop_gradient(dict(self.variables))
        rng = self.make_rng("sample") if self.has_rng("sample") else jax.random.key(0)
        (batch, width), is_ragged = prompt.shape, prompt_lengths is not None
        rows, slots = jnp.arange(batch), jnp.arange(width + self.num_tokens)
        given = jnp.full(batch, width) if prompt_lengths is None else jnp.int32(prompt_lengths)
        starts = given.clip(1, width)

        def run(tokens: jax.Array, start: Any, cache: Any) -> tuple[jax.Array, Any]:
            options = {"start": start, "cache_size": len(slots) - 1, "mutable": ["cache"]}
            preds, cache = model.apply(weights | cache, tokens, **options)
            return preds["logits"][:, -1], cache

        def append(now: _Progress, logits: jax.Array, cache: Any) -> _Progress:
            key = jax.random.fold_in(rng, jnp.where(now.count, width + now.count - 1, 0))
            is_valid = arrays.has_top(logits)[:, 0] & (given == starts)
            token = jnp.where(is_valid, self._draw(logits, key), -1).astype(now.tokens.dtype)
            tokens = now.tokens.at[rows, starts + now.count].set(token)
            has_stopped = now.has_stopped | jnp.isin(token, self._stops(logits.shape[-1]))
            lengths = now.lengths + ~now.has_stopped
            return _Progress(now.count + 1, tokens, lengths, has_stopped, cache)

        def extend(now: _Progress) -> _Progress:
            last = (starts if is_ragged else width) + now.count - 1
            return append(now, *run(now.tokens[rows, last][:, None], last, now.cache))

        # The model also reads the padding, so that has to be a token of its vocabulary.
        prompt = jnp.where(slots[:width] < starts[:, None], prompt, 0)
        with set_train_property(False):
            logits, cache = run(prompt, 0, {})
            tokens = jnp.pad(prompt, [(0, 0), (0, self.num_tokens)])
            tokens = tokens.astype(jnp.promote_types(tokens.dtype, jnp.int32))
            now = _Progress(jnp.int32(0), tokens, starts, jnp.zeros(batch, bool), cache)
            # Rows of unequal length read their last token again, so no prompt's logits are needed.
            now = jax.lax.while_loop(
                lambda now: (now.count < self.num_tokens) & ~now.has_stopped.all(),
                extend,
                now if is_ragged else append(now, logits, cache),
            )
        is_text = slots < now.lengths[:, None]
        return {
            "tokens": jnp.where(is_text, now.tokens, self.pad_token),
            "lengths": now.lengths,
            "mask": is_text & (slots >= starts[:, None]),
        }

    @nn.nowrap
    def _initialize(self, prompt: jax.Array) -> None:
        """So that `init` gives the model's own variables, as an `OnPolicyPipeline` needs."""
        init = functools.partial(self.model.clone().init, start=0, cache_size=prompt.shape[1])
        with set_train_property(False):
            variables = init(self.make_rng("params"), prompt)
        for collection in variables.keys() - {"cache"}:
            for name, value in variables[collection].items():
                self.put_variable(collection, name, value)

    @nn.nowrap
    def _stops(self, vocab_size: int) -> jax.Array:
        model, stops = unwrapped(self.model), self.stop_tokens
        if stops and max(stops) >= vocab_size:
            raise UserError(f"The stop token {max(stops)} is past the vocabulary of {vocab_size}.")
        return jnp.array(getattr(model, "stop_tokens", ()) if stops is None else stops, jnp.int32)

    @nn.nowrap
    def _draw(self, logits: jax.Array, rng: jax.Array) -> jax.Array:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits.astype(jnp.float32)
        if self.temperature < 1e-3:  # Else large logits overflow, and so tie.
            logits -= logits.max(-1, keepdims=True)
        logits /= max(self.temperature, 1e-30)
        if self.top_k is None or self.top_k >= logits.shape[-1]:
            return jax.random.categorical(rng, self._nucleus(logits))
        logits, tokens = jax.lax.top_k(logits, self.top_k)
        choice = jax.random.categorical(rng, self._nucleus(logits))
        return jnp.take_along_axis(tokens, choice[:, None], 1)[:, 0]

    @nn.nowrap
    def _nucleus(self, logits: jax.Array) -> jax.Array:
        """The logits that `top_p` keeps, with any that tie with the last of them."""
        if self.top_p is None or self.top_p == 1:
            return logits
        # A search for the threshold, bit by bit of a float32, costs far less than a sort.
        probs = nn.softmax(logits)
        bits = jax.lax.bitcast_convert_type(probs, jnp.int32)  # Ordered as the floats are.

        def refine(index: Any, least: jax.Array) -> jax.Array:
            higher = least | (1 << (30 - index))
            mass = jnp.where(bits >= higher, probs, 0).sum(-1, keepdims=True)
            return jnp.where(mass >= max(self.top_p or 0, 1e-30), higher, least)

        least = jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(bits[:, :1]))
        return jnp.where(bits >= least, logits, -jnp.inf)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model under any `Lora`."""
    while isinstance(model, Wrapper):
        model = model.model
    return model


def _check(prompt: Any, lengths: Any) -> None:
    if prompt.ndim != 2 or not prompt.shape[1]:
        raise UserError(f"A prompt must be [batch, 1 or more], not {list(prompt.shape)}.")
    if lengths is None:
        return
    if lengths.shape != prompt.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        found = f"{lengths.dtype}{list(lengths.shape)}"
        raise UserError(f"prompt_lengths must be one integer for each prompt, not {found}.")
    if not isinstance(lengths, jax.core.Tracer):
        for length in lengths.tolist():
            require_within("Each of prompt_lengths", length, 1, prompt.shape[1])
