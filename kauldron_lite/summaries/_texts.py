"""The first few texts of an array of bytes or tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import flax.struct
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import require_count
from kauldron_lite.metrics import arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowTexts(metrics.Metric):
    """Logs the first few rows of an array of bytes or token ids as text.

    Attributes:
        texts: The key of the integers `[..., length]`.
        num_texts: How many rows to log.
        decode: Turns a list of token ids into a string. By default a row is UTF-8, padded with
            zeros, and one with ids past 255 is shown as numbers.

    Examples:
        >>> ShowTexts()(texts=np.array([[104, 105, 0], [7, 300, 2]]))
        ['hi', '7 300 2']
    """

    texts: kontext.Key = kontext.REQUIRED
    num_texts: int = 5
    decode: Callable[[list[int]], str] | None = None

    def __post_init__(self) -> None:
        require_count("ShowTexts.num_texts", self.num_texts)

    @flax.struct.dataclass
    class State(metrics.State["ShowTexts"]):
        rows: tuple[Any, ...] = ()  # Their lengths may differ between batches.

        @classmethod
        def empty(cls) -> Self:
            return cls()

        def merge(self, other: Self) -> Self:
            if not self.rows:
                return other
            return type(self)((self.rows + other.rows)[: self.parent.num_texts])

        def compute(self) -> list[str]:
            return [(self.parent.decode or _from_utf8)(row.tolist()) for row in self.rows]

    def get_state(self, texts: Any) -> State:
        if not hasattr(texts, "dtype") or np.dtype(texts.dtype).kind in "OSU":
            strings = np.ravel(texts)[: self.num_texts].tolist()
            if all(isinstance(text, str | bytes) for text in strings):
                encoded = (text.encode() if isinstance(text, str) else text for text in strings)
                return self.State(tuple(np.frombuffer(text, np.uint8) for text in encoded))
        texts = arrays.as_array(texts)
        if not (texts.ndim and jnp.issubdtype(texts.dtype, jnp.integer)):
            raise arrays.InputError("Texts must be integers [..., length]: bytes or token ids.")
        return self.State(tuple(texts.reshape(-1, texts.shape[-1])[: self.num_texts]))


def _from_utf8(ids: list[int]) -> str:
    if all(0 <= token < 256 for token in ids):
        return bytes(ids).rstrip(b"\0").decode(errors="replace")
    return " ".join(map(str, ids))
