"""Answers in text from a language model, through its chat template."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from kauldron_lite._errors import UserError, located, require_kind
from kauldron_lite._hub import Source
from kauldron_lite._types import Params
from kauldron_lite.data.loaders import ChatTemplate
from kauldron_lite.models._decoder import Decoder
from kauldron_lite.models._gpt2 import Gpt2
from kauldron_lite.models._sampler import Sampler, unwrapped

_LEAST_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class Chatbot:
    """Chats with a language model: text in, text out, through the model's chat template.

    Prompts are rendered as `kd.data.loaders.Chat` renders them for training. An answer ends at the
    template's end of turn, or at one of the model's stop tokens.

    Attributes:
        model: Any model that `kd.nn.Sampler` takes.
        tokenizer: A folder or a name on the Hub. None takes the source of a model from
            `kd.nn.from_pretrained`.
        revision: The tokenizer's branch, tag or commit on the Hub.
        template: The text of a Jinja chat template, in place of the tokenizer's own.
        num_tokens: The most tokens in an answer. A prompt and an answer that together exceed the
            model's context are an error.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_p: Nucleus sampling, as for `kd.nn.Sampler`.
    """

    model: nn.Module
    _: dataclasses.KW_ONLY
    tokenizer: Source | None = None
    revision: str | None = None
    template: str | None = None
    num_tokens: int = 128
    temperature: float = 0.0
    top_p: float | None = None

    def __post_init__(self) -> None:
        self._sampler()  # It checks the settings.
        if self.tokenizer is None:
            if not isinstance(base := unwrapped(self.model), Decoder):
                kind = type(base).__name__
                raise UserError(f"A {kind} is not from from_pretrained, so it needs a tokenizer.")
            object.__setattr__(self, "tokenizer", base.origin.source)
            object.__setattr__(self, "revision", self.revision or base.origin.revision)

    def answer(self, params: Params, prompt: Any, key: jax.Array | None = None) -> str:
        """Returns the answer to one prompt.

        Args:
            params: The model's weights, such as `state.params`.
            prompt: The user's text, a list of messages, or a dict of `messages` and optionally
                `system` and `tools`.
            key: A random key. With None, the random numbers are always the same.
        """
        return self.sample(params, [prompt], key)["texts"][0]

    def sample(
        self, params: Params, prompts: Sequence[Any], key: jax.Array | None = None
    ) -> dict[str, Any]:
        """Answers a batch of prompts.

        The prompts are padded to a power of two, and each new length compiles once.

        Args:
            params: The model's weights, such as `state.params`.
            prompts: A list of prompts, each as for `answer`.
            key: A random key. With None, the random numbers are always the same.

        Returns:
            The answers as `texts`, beside the `tokens`, `mask` and `lengths` of `kd.nn.Sampler`.
        """
        require_kind("The prompts", prompts, list | tuple, "a list")
        if not prompts:
            raise UserError("There is no prompt to answer.")
        rows = []
        for index, prompt in enumerate(prompts):
            with located(f"Prompt {index}"):
                rows.append(self._template.encode_prompt(prompt))
        lengths = np.array([len(row) for row in rows], np.int32)
        tokens = np.zeros((len(rows), self._width(int(lengths.max()))), np.int32)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = np.concatenate(rows)
        rngs = {"sample": jax.random.key(0) if key is None else key}
        preds = jax.device_get(self._generate({"params": params}, tokens, lengths, rngs=rngs))
        if (preds["tokens"] < 0).any():
            raise UserError(
                "The model's logits are NaN. Either its weights are, or the tokenizer "
                f"{self.tokenizer} has tokens past its vocabulary."
            )
        answers = (row[new] for row, new in zip(preds["tokens"], preds["mask"], strict=True))
        return preds | {"texts": [self._template.decode(x.tolist()) for x in answers]}

    def _width(self, longest: int) -> int:
        width, base = max(_LEAST_WIDTH, 1 << (longest - 1).bit_length()), unwrapped(self.model)
        if isinstance(base, Decoder):
            context, owner = base.arch.max_positions, base.origin.source
        elif isinstance(base, Gpt2):
            context, owner = base.max_length, "Gpt2.max_length"
        else:
            return width
        if longest > (room := context - self.num_tokens):
            raise UserError(
                f"A prompt of {longest} tokens and an answer of {self.num_tokens} are more than "
                f"the {context} of {owner}."
            )
        return min(width, room)

    def _sampler(self, **fields: Any) -> Sampler:
        return Sampler(self.model, self.num_tokens, self.temperature, top_p=self.top_p, **fields)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        with located(f"The tokenizer {self.tokenizer}"):
            return ChatTemplate.of(self.tokenizer, self.revision, self.template)

    @functools.cached_property
    def _generate(self) -> Any:
        stops = {*getattr(unwrapped(self.model), "stop_tokens", ()), *self._template.stop_tokens}
        return jax.jit(self._sampler(stop_tokens=sorted(stops)).apply)
