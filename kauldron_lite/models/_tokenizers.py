"""Text to tokens and back, by a pretrained model's tokenizer."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

from kauldron_lite._errors import UserError, import_extra
from kauldron_lite._hub import Source, fetch, read_json


@dataclasses.dataclass(frozen=True)
class _Tokenizer:
    """The tokenizer of a pretrained model.

    Attributes:
        source: A folder, or a name on the Hugging Face Hub, with a `tokenizer.json`.
        revision: The branch, tag or commit on the Hub.
    """

    source: Source
    revision: str | None = None

    @property
    def _tokenizer(self) -> Any:
        return _read_tokenizer(self._found, self.revision)

    @functools.cached_property
    def _found(self) -> str:
        """A name, or a folder that stays the same one if the current folder changes."""
        source = os.fspath(self.source)
        return os.path.abspath(source) if os.path.isdir(source) else source


@dataclasses.dataclass(frozen=True)
class Tokenize(_Tokenizer):
    """Turns text into token ids, by a pretrained model's tokenizer.

    Attributes:
        add_special_tokens: Whether to add those that the tokenizer puts around a text, such as the
            BOS that Llama and Gemma expect.
    """

    add_special_tokens: bool = dataclasses.field(default=False, kw_only=True)

    def __call__(self, text: str) -> list[int]:
        """Returns the token ids, neither truncated nor padded.

        Args:
            text: The text to encode.
        """
        return self._tokenizer.encode(text, add_special_tokens=self.add_special_tokens).ids


@dataclasses.dataclass(frozen=True)
class Detokenize(_Tokenizer):
    """Turns token ids back into text, by a pretrained model's tokenizer.

    Attributes:
        skip_special_tokens: Whether to leave out such tokens as BOS and padding.
    """

    skip_special_tokens: bool = dataclasses.field(default=False, kw_only=True)

    def __call__(self, tokens: Sequence[int]) -> str:
        """Returns the text.

        Args:
            tokens: The ids. A run of negative ones, as `Sampler` gives for NaN logits, shows as
                U+FFFD.
        """
        decode = functools.partial(
            self._tokenizer.decode, skip_special_tokens=self.skip_special_tokens
        )
        runs = itertools.groupby(map(int, tokens), lambda token: token >= 0)
        return "".join(decode(list(run)) if is_valid else "\ufffd" for is_valid, run in runs)


@functools.cache
def _read_tokenizer(source: str, revision: str | None) -> Any:
    tokenizers = import_extra("tokenizers", extra="pretrained")
    config = read_json(fetch(source, ["tokenizer.json"], revision) / "tokenizer.json")
    try:  # The file may ask to cut or pad every text to one length.
        text = json.dumps(config | {"truncation": None, "padding": None})
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises this very class.
        raise UserError(f"Cannot read the tokenizer.json of {source}: {error}") from None
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.
