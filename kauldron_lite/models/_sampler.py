"""Text from a language model."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count, require_optional_counts
from kauldron_lite.metrics import arrays
from kauldron_lite.nn import set_train_property


class Sampler(nn.Module):
    """Continues each row of `prompt`, and gives both as `tokens`. It takes the model's weights.

    The random numbers come from the stream "sample" or, if there is none, are always the same.
    Where the logits name no token, as NaNs do not, the token is −1.

    Attributes:
        model: A `Gpt2`, a `Lora` around one, or any model that is called as they are.
        num_tokens: How many tokens to add.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: If set, only this many of the likeliest tokens can be drawn.
    """

    model: nn.Module
    num_tokens: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    prompt: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        require_count("Sampler.num_tokens", self.num_tokens)
        require_optional_counts(self, "top_k")
        if not self.temperature >= 0:
            raise UserError(f"Sampler.temperature must be 0 or more, not {self.temperature}.")
        super().__post_init__()

    def __call__(self, prompt: jax.Array) -> dict[str, jax.Array]:
        if prompt.ndim != 2 or not prompt.shape[1]:
            raise UserError(f"A prompt must be [batch, 1 or more], not {list(prompt.shape)}.")
        model, weights = self.model.clone(), dict(self.variables)
        rng = self.make_rng("sample") if self.has_rng("sample") else jax.random.key(0)
        start, end = prompt.shape[1], prompt.shape[1] + self.num_tokens

        def extend(carry: Any, position: Any) -> tuple[Any, jax.Array]:
            tokens, cache = carry
            preds, cache = model.apply(
                weights | cache, tokens, start=position, cache_size=end - 1, mutable=["cache"]
            )
            logits = preds["logits"][:, -1]
            token = self._draw(logits, jax.random.fold_in(rng, position))
            token = jnp.where(arrays.has_top(logits)[:, 0], token, -1)
            return (token[:, None], cache), token

        with set_train_property(False):
            carry, first = extend((prompt, {}), 0)
            _, rest = jax.lax.scan(extend, carry, jnp.arange(start, end - 1))
        return {"tokens": jnp.concatenate([prompt, first[:, None], rest.T], axis=1)}

    @nn.nowrap
    def _draw(self, logits: jax.Array, rng: jax.Array) -> jax.Array:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits.astype(jnp.float32)
        if self.temperature < 1e-3:  # Else large logits overflow, and so tie.
            logits -= logits.max(-1, keepdims=True)
        logits /= max(self.temperature, 1e-30)
        if self.top_k is None or self.top_k >= logits.shape[-1]:
            return jax.random.categorical(rng, logits)
        logits, tokens = jax.lax.top_k(logits, self.top_k)
        return jnp.take_along_axis(tokens, jax.random.categorical(rng, logits)[:, None], 1)[:, 0]
