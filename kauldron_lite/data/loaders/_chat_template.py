"""Renders a conversation by a model's template, and finds the tokens of the answers in it."""

import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kauldron_lite._errors import UserError, brief
from kauldron_lite._hub import Source, fetch, import_transformers, read_json
from kauldron_lite.data.loaders._conversations import Conversation, Message, as_prompt

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES = (
    *_VOCABULARIES,
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "tokenizer_config.json"),
    *("chat_template.jinja", "config.json"),
)
_PROBE = "\U0010fffd"  # A character for private use
# Some templates write today's date into the prompt. A resume must get the same tokens tomorrow.
_ONE_DATE = (
    "{% macro strftime_now(form) %}{{ form | replace('%d', '26') | replace('%m', '07') "
    "| replace('%b', 'Jul') | replace('%B', 'July') | replace('%Y', '2024') }}{% endmacro %}{{''}}"
)


class Rendered(NamedTuple):
    """A conversation as text, and where each answer starts and ends in it."""

    text: str
    spans: list[tuple[int, int]]


class ChatTemplate:
    """The tokenizer and template in `folder`. No code from there is run.

    Attributes:
        ending: What follows the last answer of a conversation.
        vocab_size: That of the model in `folder`, if there is one.
    """

    def __init__(self, folder: pathlib.Path, template: str | None) -> None:
        if not any((folder / name).exists() for name in _VOCABULARIES):
            raise UserError("It has no tokenizer.json.")
        loader = import_transformers().AutoTokenizer
        try:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # `tokenizers` raises this very class.
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = "It needs code from the model's own files, which is never run."
            raise UserError(f"Cannot load it: {reason:.300}") from error
        if not getattr(tokenizer, "is_fast", False):
            raise UserError("It does not give its tokens' offsets in a text. Add a tokenizer.json.")
        if not (template or tokenizer.chat_template):
            raise UserError(
                "It has no chat template, as is usual for a base model. Use the model's "
                "instruction-tuned version, or give Chat the text of one as template=."
            )
        # The template adds the special tokens. All that is left to this is to trim the offsets.
        tokenizer.backend_tokenizer.post_processor = None
        self._tokenizer, self._template = tokenizer, template
        config = read_json(file) if (file := folder / "config.json").exists() else {}
        self.vocab_size: int | None = (config.get("text_config") or config).get("vocab_size")
        sample = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        _, is_shown, ending = self._text(sample, None).partition(_PROBE)
        if not is_shown:
            raise UserError("Its template does not write the assistant's messages.")
        self.ending = ending.strip()
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        markers = "|".join(map(re.escape, filter(None, [*added, self.ending])))
        self._marker = re.compile(rf"\s*(?:{markers})" if self.ending or added else "")

    @classmethod
    def of(cls, source: Source, revision: str | None, template: str | None) -> Self:
        """That of a folder, or of a model on the Hub."""
        return cls(fetch(source, FILES, revision), template)

    def render(self, conversation: Conversation) -> Rendered:
        """The text that `apply_chat_template` gives, with the answers to learn from."""
        text = self._text(conversation.messages, conversation.tools)
        _require_characters(text)
        return Rendered(text, [self._span(conversation, i, text) for i in conversation.answers])

    def encode(self, batch: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each text, and whether each holds any character of an answer."""
        texts = [rendered.text for rendered in batch]
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        results = []
        for (_, spans), tokens, offsets in zip(
            batch, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
            mask = np.zeros(len(tokens), bool)
            for start, end in spans:
                mask |= np.maximum(starts, start) < np.minimum(ends, end)
            results.append((np.array(tokens, np.int32), mask))
        return results

    def encode_prompt(self, prompt: Any) -> list[int]:
        """The tokens up to where the assistant starts to answer."""
        text = self._text(*as_prompt(prompt), add_generation_prompt=True)
        _require_characters(text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=True)

    @property
    def stop_tokens(self) -> list[int]:
        """The token that ends the assistant's turn, if it is no ordinary text."""
        first = self._tokenizer.encode(self.ending, add_special_tokens=False)[:1]
        return [token for token in first if token in self._tokenizer.added_tokens_decoder]

    def token_name(self, token: int) -> str:
        """How the vocabulary spells a token."""
        return self._tokenizer.convert_ids_to_tokens(token)

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Where one answer lies, by what changes when a probe takes its place.

        A search for the answer fails where the template trims it or another turn quotes it, and
        rendering only the turns up to it fails where the template rewrites earlier turns.
        """
        messages, _, tools = conversation
        probed = [*messages[:index], {"role": "assistant", "content": _PROBE}]
        before, is_shown, after = self._text(probed + messages[index + 1 :], tools).partition(
            _PROBE
        )
        if not is_shown:
            return 0, 0
        after = after[marker.end() :] if (marker := self._marker.match(after)) else after
        if not text.startswith(before) and text.startswith(before.rstrip()):
            before = os.path.commonprefix([before, text])  # noqa: RUF071
        elif not text.startswith(before):  # It writes an empty <think> where an answer has none.
            before = self._text(messages[:index], tools, add_generation_prompt=True)
        if not (text.startswith(before) and text.endswith(after)):
            raise UserError(
                f"The template changes other turns by what the answer "
                f"{brief(messages[index]['content'], 40)} says, so its tokens cannot be told apart."
            )
        return len(before), len(text) - len(after)

    def _text(self, messages: list[Message], tools: Any, **options: Any) -> str:
        try:
            template = _ONE_DATE + (
                self._template or self._tokenizer.get_chat_template(None, tools)
            )
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # A template can raise what any Python expression can.
            raise UserError(f"The chat template fails: {error}") from None


def _require_characters(text: str) -> None:
    if found := re.search(f"[\ud800-\udfff{_PROBE}]", text):
        raise UserError(f"It holds {found[0]!a}, which is not a valid character.")
