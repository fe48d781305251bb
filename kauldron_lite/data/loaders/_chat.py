"""Rows of tokens from a file of conversations, for fine-tuning a language model."""

import bisect
import collections
import dataclasses
import functools
import os
import pathlib
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np

from kauldron_lite._errors import (
    UserError,
    import_extra,
    located,
    require_choice,
    require_count,
    require_kind,
    require_optional_counts,
)
from kauldron_lite._hub import Source, fetch
from kauldron_lite.data.loaders import _corpus
from kauldron_lite.data.loaders._chat_template import FILES
from kauldron_lite.data.loaders._conversations import conversations_of, read_records
from kauldron_lite.data.loaders._files import MAX_BYTES, PathLike, reading, require_size, warn_about

_FIELDS = {"inputs": np.int32, "targets": np.int32, "mask": np.bool_, "segment_ids": np.int32}


@dataclasses.dataclass(frozen=True)
class Chat:
    """Loads a file of conversations as rows of tokens, for fine-tuning a language model.

    The model's own chat template renders them. Call the loader for all rows, as `InMemoryPipeline`
    does. Index it for one, as `kd.data.py.DataSource` does: the tokens are then cached on disk.

    Attributes:
        path: JSON Lines or a JSON array, of `messages`, or of `prompt` and `completion`.
        tokenizer: A model's folder, or its name on the Hugging Face Hub.
        length: The tokens in a row. A longer conversation is truncated.
        pack: Fills each row with whole conversations: from the longest down, each goes into the
            fullest row that has room. The model must then keep `segment_ids` apart. Otherwise a row
            holds one conversation.
        pairs: Reads `prompt`, `chosen` and `rejected` into `[n, 2, length]`, the chosen one first.
        split: "validation" is `fraction` of the prompts and "train" the rest. None is the whole
            file.
        fraction: The fraction of the prompts that is held out for validation.
        template: The text of a Jinja chat template, in place of the tokenizer's own. A base model
            often has none.
        revision: The tokenizer's branch, tag or commit on the Hub.
        vocab_size: The model's number of tokens, if its embedding has grown. None reads its
            `config.json`.
        encoding: The file's encoding. None is UTF-8, or what a byte-order mark says.
        max_bytes: The size limit for the rows in memory, and for a file that is parsed in one
            piece.
        cache_dir: The tokens are cached under its `chats/`. None is the user's cache folder:
            `~/.cache/kauldron_lite` on Linux.
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    tokenizer: Source
    length: int = 1024
    pack: bool = False
    pairs: bool = False
    split: str | None = None
    fraction: float = 0.1
    template: str | None = None
    revision: str | None = None
    vocab_size: int | None = None
    encoding: str | None = None
    max_bytes: int = MAX_BYTES
    cache_dir: PathLike | None = None

    def __post_init__(self) -> None:
        require_kind("Chat.tokenizer", self.tokenizer, str | os.PathLike, "a folder or a name")
        require_count("Chat.length", self.length)
        require_optional_counts(self, "vocab_size")
        require_choice("Chat.split", self.split, (None, "train", "validation"))
        if not 0 < self.fraction < 1:
            raise UserError(f"Chat.fraction must be between 0 and 1, not {self.fraction!r}.")
        if self.pack and self.pairs:
            raise UserError("Chat cannot pack pairs: each answer needs a row of its own.")
        if self.template is not None and "messages" not in str(self.template):
            raise UserError("Chat.template must be a template's text, which reads `messages`.")

    def __call__(self) -> dict[str, np.ndarray]:
        """Reads and tokenizes the file.

        Returns:
            Four arrays `[n, length]`. `inputs` holds a conversation's tokens but the last, then
            zeros, and `targets` the token after each input. `mask` is true on each target that
            holds any of the assistant's text, and on the marker that ends its turn. `segment_ids`
            numbers the conversations of a row from 1, and is 0 on padding.
        """
        rows = self._load(cache=None)
        with located(str(self.path)):
            size = sum(column.nbytes for column in rows[0].values())
            require_size(len(rows) * size, self.max_bytes)
        columns = {name: np.empty((len(rows), *x.shape), x.dtype) for name, x in rows[0].items()}
        for index in range(len(rows)):
            for name, values in rows[index].items():
                columns[name][index] = values
        return columns

    def prompts(self) -> Iterator[dict[str, Any]]:
        """Yields the split's prompts in the file's order, each once, for `kd.nn.Chatbot`.

        A prompt is all that precedes a conversation's last answer. One that itself ends with a turn
        of the assistant cannot be answered, and is left out.
        """
        rows = self._streamed if "_streamed" in vars(self) else self._load(cache=None, warn=False)
        unseen = set(rows.corpus.prompts[rows.members].tolist())
        with reading(self.path) as file:
            for _, record in read_records(file, self.encoding, self.max_bytes):
                conversation, *_ = conversations_of(record, pairs=self.pairs)
                messages, digest = _corpus.prompt_of(conversation, pairs=self.pairs)
                is_open = messages and messages[-1]["role"] != "assistant"
                if is_open and (number := int.from_bytes(digest)) in unseen:
                    unseen.remove(number)
                    yield {"messages": messages, "tools": conversation.tools}

    def __len__(self) -> int:
        return len(self._streamed)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self._streamed[index]

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def _streamed(self) -> "_Rows":
        default = self.cache_dir or import_extra("pooch", extra="grain").os_cache("kauldron_lite")
        return self._load(cache=pathlib.Path(default).expanduser().absolute() / "chats")

    def _load(self, cache: pathlib.Path | None, *, warn: bool = True) -> "_Rows":
        with reading(self.path) as file:
            if not stat.S_ISREG(file.stat().st_mode):
                raise UserError("It must be a file, not a folder or a pipe: it is read twice.")
            recipe = _corpus.Recipe(
                file=file,
                folder=fetch(self.tokenizer, FILES, self.revision),
                tokenizer=str(self.tokenizer),
                template=self.template,
                length=self.length,
                pairs=self.pairs,
                vocab_size=self.vocab_size,
                encoding=self.encoding,
                max_bytes=self.max_bytes,
            )
            if cache:
                corpus = _corpus.on_disk(recipe, cache)
            else:
                corpus = _corpus.in_memory(recipe, recipe.digest())
            for note in corpus.notes if warn else ():
                warn_about(self.path)(note)
            members = self._in_split(corpus.prompts)
        row_of = np.arange(len(members))
        if self.pack:
            row_of = _pack(np.diff(corpus.starts)[members] - 1, self.length)
        bounds = np.concatenate([[0], np.bincount(row_of).cumsum()])
        members = members[np.argsort(row_of, kind="stable")]
        return _Rows(corpus, members, bounds, self.length, self.pairs)

    def _in_split(self, prompts: np.ndarray) -> np.ndarray:
        """The lowest hashes are held out, so a file's order plays no part."""
        if self.split is None:
            return np.arange(len(prompts))
        distinct = np.unique(prompts)
        if (size := max(1, round(self.fraction * len(distinct)))) >= len(distinct):
            raise UserError(
                f"{len(distinct)} different prompts are too few to split at "
                f"fraction={self.fraction}."
            )
        return np.flatnonzero((prompts < distinct[size]) == (self.split == "validation"))


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Row `i` holds the records `members[bounds[i] : bounds[i + 1]]`."""

    corpus: _corpus.Corpus
    members: np.ndarray
    bounds: np.ndarray
    length: int
    pairs: bool

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        members = self.members[self.bounds[index] : self.bounds[index + 1]]
        if not self.pairs:
            return self._row(members)
        chosen, rejected = self._row(2 * members), self._row(2 * members + 1)
        return {name: np.stack([chosen[name], rejected[name]]) for name in _FIELDS}

    def _row(self, conversations: np.ndarray) -> dict[str, np.ndarray]:
        row: dict[str, np.ndarray] = {x: np.zeros(self.length, _FIELDS[x]) for x in _FIELDS}
        end = 0
        for segment, (tokens, mask) in enumerate(map(self.corpus.read, conversations), 1):
            place = slice(end, end := end + len(tokens) - 1)
            row["inputs"][place], row["targets"][place] = tokens[:-1], tokens[1:]
            row["mask"][place], row["segment_ids"][place] = mask[1:], segment
        return row


def _pack(sizes: np.ndarray, length: int) -> np.ndarray:
    """A row for each size: from the longest down, the fullest one that has room."""
    row_of, count = np.empty(len(sizes), np.int64), 0
    rooms: list[int] = []  # The keys of `rows_with`, in order
    rows_with: dict[int, list[int]] = collections.defaultdict(list)
    for index in np.argsort(-sizes, kind="stable"):
        size = int(sizes[index])
        if (place := bisect.bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            row = rows_with[room := rooms[place]].pop()
            if not rows_with[room]:
                del rooms[place]
        if not rows_with[room - size]:
            bisect.insort(rooms, room - size)
        rows_with[room - size].append(row)
        row_of[index] = row
    return row_of
