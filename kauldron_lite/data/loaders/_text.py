"""Windows of tokens, for predicting the next one."""

import dataclasses
import os
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from kauldron_lite._errors import UserError, located, require_count, require_optional_counts
from kauldron_lite.data.loaders._files import MAX_BYTES, PathLike, read_utf8, reading, require_size


@dataclasses.dataclass(frozen=True)
class TextWindows:
    r"""Loads text as windows of tokens, for next-token prediction.

    The text is normalised to NFC with `\n` for line ends, and each file ends in exactly one. All
    other spacing is kept.

    Attributes:
        path: A text file, or a list of files to join.
        length: The tokens in a window. A last, incomplete window is dropped.
        stride: The tokens from one window's start to the next. None is `length`.
        encode: Turns a file's text into a list of integers, as `kd.nn.Tokenize` does. None takes
            its UTF-8 bytes.
        encoding: The files' encoding. None detects UTF-8, UTF-16, UTF-32 and Windows-1252.
        max_bytes: The size limit for a decompressed file, and for the windows.
    """

    path: PathLike | Sequence[PathLike]
    _: dataclasses.KW_ONLY
    length: int
    stride: int | None = None
    encode: Callable[[str], Sequence[int]] | None = None
    encoding: str | None = None
    max_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        require_count("TextWindows.length", self.length)
        require_optional_counts(self, "stride")

    @property
    def overlap(self) -> int:
        """How many of the next windows share a token with one window. `Split` reads this."""
        return self.length // (self.stride or self.length)

    def __call__(self) -> dict[str, np.ndarray]:
        """Returns `inputs` and `targets` (int32, `[n, length]`): each target is the next token."""
        paths = [self.path] if isinstance(self.path, str | os.PathLike) else self.path
        tokens = np.concatenate([np.empty(0, np.int32), *map(self._tokens, paths)])
        with located(str(self.path)):
            if len(tokens) <= self.length:
                raise UserError(f"It has {len(tokens)} tokens; a window needs {self.length + 1}.")
            windows = np.lib.stride_tricks.sliding_window_view(tokens, self.length + 1)
            windows = windows[:: self.stride or self.length]
            require_size(2 * windows.nbytes, self.max_bytes)
        return {"inputs": windows[:, :-1].copy(), "targets": windows[:, 1:].copy()}

    def _tokens(self, path: PathLike) -> np.ndarray:
        with reading(path) as file:
            text = str(read_utf8(file, self.encoding, self.max_bytes), "utf-8")
            if not (text := text.rstrip()):
                raise UserError("It holds no text.")
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")) + "\n"
        if self.encode is None:
            return np.frombuffer(text.encode(), np.uint8)
        tokens = np.asarray(self.encode(text))
        fits = tokens.dtype.kind in "iu" and (tokens.astype(np.int32) == tokens).all()
        if tokens.ndim != 1 or (tokens.size and not fits):
            raise UserError(f"{path}: encode must return a flat list of integers that fit int32.")
        return tokens.astype(np.int32)
