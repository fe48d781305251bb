"""The tokens of every conversation in a file: in memory, or in a cache on the disk."""

import array
import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from kauldron_lite._errors import UserError, located
from kauldron_lite._files import replace_file
from kauldron_lite.data.loaders._chat_template import FILES, ChatTemplate, Rendered
from kauldron_lite.data.loaders._conversations import (
    Conversation,
    Message,
    conversations_of,
    read_records,
)
from kauldron_lite.data.loaders._files import require_size

_CACHE_FORMAT = 1  # Raise it when the same file and settings would give other tokens.
_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides the tokens. `Chat` describes the fields."""

    file: pathlib.Path
    folder: pathlib.Path
    tokenizer: str
    template: str | None
    length: int
    pairs: bool
    vocab_size: int | None
    encoding: str | None
    max_bytes: int

    def digest(self) -> str:
        """Changes with the settings, and with the contents of the file and the tokenizer."""
        parts: list[Any] = [_CACHE_FORMAT, self.template, self.length, self.pairs]
        parts += [self.vocab_size, self.encoding]
        for path in [self.file, *filter(pathlib.Path.exists, map(self.folder.joinpath, FILES))]:
            with path.open("rb") as stream:
                parts.append(hashlib.file_digest(stream, "sha256").hexdigest())
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Conversations end to end, as int32. Those of a pair follow each other.

    Attributes:
        tokens: Or the file that starts with them. A token `t` of an answer is stored as `~t`.
        starts: Where each conversation starts, and where the last one ends.
        prompts: For each record, a hash of what precedes its last answer.
        notes: What the user should know of the file.
    """

    tokens: np.ndarray | pathlib.Path
    starts: np.ndarray
    prompts: np.ndarray
    notes: list[str]

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of a conversation, and which of them belong to an answer."""
        start, end = map(int, self.starts[index : index + 2])
        if isinstance(self.tokens, np.ndarray):
            stored = self.tokens[start:end]
        else:
            stored = np.fromfile(self.tokens, np.int32, end - start, offset=4 * start)
        return np.where(stored < 0, ~stored, stored), stored < 0


@functools.lru_cache(maxsize=1)  # For the other split of the same file
def in_memory(recipe: Recipe, digest: str) -> Corpus:
    """Tokenizes the file."""
    data = bytearray()
    for piece in _pieces(recipe):
        data += piece
        require_size(len(data), recipe.max_bytes)
    return _unpack(np.frombuffer(data, np.uint8))


def on_disk(recipe: Recipe, folder: pathlib.Path) -> Corpus:
    """Tokenizes the file into `folder`, unless that has been done."""
    path = folder / f"{recipe.digest()}.tokens"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as own:  # Other processes may do the same.
                replace_file(epath.Path(path), _pieces(recipe), draft_in=epath.Path(own))
        return dataclasses.replace(_unpack(np.memmap(path, mode="r")), tokens=path)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot keep its tokens in {folder}: {error}. Set cache_dir.") from error
    except ValueError as error:
        raise UserError(f"The cache of its tokens is damaged. Delete {path}.") from error


def _pieces(recipe: Recipe) -> Iterator[bytes]:
    """A `Corpus` as bytes: its four fields in turn, then the size of each."""
    with located(f"The tokenizer {recipe.tokenizer}"):
        template = ChatTemplate(recipe.folder, recipe.template)
    starts, prompts, report = array.array("q", [0]), bytearray(), _Report()
    limit = recipe.vocab_size or template.vocab_size
    records = _render_all(recipe, template, report)
    while batch := list(itertools.islice(records, _BATCH)):
        encoded = iter(template.encode([text for *_, texts in batch for text in texts]))
        for line, prompt, texts in batch:
            whole = [next(encoded) for _ in texts]
            kept = [(x[: recipe.length + 1], mask[: recipe.length + 1]) for x, mask in whole]
            longest = max(len(tokens) for tokens, _ in whole)
            report.longest = max(report.longest, longest)
            if not all(mask[1:].any() for _, mask in kept):
                has_answer = all(mask[1:].any() for _, mask in whole)
                report.add("late" if has_answer else "unanswered", line)
                continue
            if longest > recipe.length + 1:
                report.add("cut", line)
            for tokens, mask in kept:
                if limit and (top := int(tokens.max())) >= limit:
                    raise UserError(
                        f"line {line}: The token {template.token_name(top)!r} has the number "
                        f"{top}, past the model's vocabulary of {limit}. Use the model's own "
                        "tokenizer, or set vocab_size if its embedding has grown."
                    )
                starts.append(starts[-1] + len(tokens))
                yield np.where(mask, ~tokens, tokens).tobytes()
            prompts += prompt
    notes = report.notes(recipe.length)
    if not prompts:
        raise UserError(" ".join(["It holds no conversation to learn from.", *notes]))
    if not template.ending:
        notes.append("The template ends an answer with no marker, so stopping is not learnt.")
    rest = [starts.tobytes(), bytes(prompts), json.dumps(notes).encode()]
    yield from [*rest, np.array([4 * starts[-1], *map(len, rest)], np.int64).tobytes()]


def _unpack(data: np.ndarray) -> Corpus:
    ends = np.frombuffer(data[-32:].tobytes(), np.int64).cumsum()
    if len(ends) != 4 or ends[-1] + 32 != len(data):
        raise ValueError("The sizes do not add up.")
    tokens, starts, prompts, notes, _ = np.split(data, ends)
    return Corpus(
        tokens.view(np.int32),
        np.frombuffer(starts.tobytes(), np.int64),
        np.frombuffer(prompts.tobytes(), ">u8"),
        json.loads(notes.tobytes()),
    )


class _Report:
    """Counts the conversations that are not used as they stand."""

    def __init__(self) -> None:
        self.total = self.longest = 0
        self._counts: collections.Counter[str] = collections.Counter()
        self._first: dict[str, int] = {}

    def add(self, kind: str, line: int) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, line)

    def notes(self, length: int) -> list[str]:
        needed = f"length={self.longest - 1} would hold them all"
        titles = {
            "cut": f"Cut at length={length} ({needed})",
            "late": f"Left out, with no assistant token within length={length} ({needed})",
            "unanswered": "Left out, with no assistant token",
            "ignored": "With a message or tool call that the template does not write",
        }
        return [
            f"{title}: {self._counts[kind]:,} of {self.total:,} conversations, first at line "
            f"{self._first[kind]}."
            for kind, title in titles.items()
            if self._counts[kind]
        ]


def _render_all(
    recipe: Recipe, template: ChatTemplate, report: _Report
) -> Iterator[tuple[int, bytes, list[Rendered]]]:
    """Each record's line, the hash of its prompt, and its texts."""
    for line, record in read_records(recipe.file, recipe.encoding, recipe.max_bytes):
        with located(f"line {line}"):
            conversations = conversations_of(record, pairs=recipe.pairs)
            texts = [template.render(conversation) for conversation in conversations]
        report.total += 1
        if not all(map(_is_all_written, conversations, texts)):
            report.add("ignored", line)
        yield line, prompt_of(conversations[0], pairs=recipe.pairs)[1], texts


def prompt_of(conversation: Conversation, *, pairs: bool) -> tuple[list[Message], bytes]:
    """The messages before the last answer, or before a pair's first, and their hash."""
    prompt = conversation.messages[: (min if pairs else max)(conversation.answers, default=0)]
    said = json.dumps([(message["role"], message["content"]) for message in prompt])
    return prompt, hashlib.sha256(said.encode()).digest()[:8]


def _is_all_written(conversation: Conversation, rendered: Rendered) -> bool:
    """Of what a template has no reason to change: prompts, and the names of called tools."""
    for message in conversation.messages:
        expected = [message["content"].strip()] * (message["role"] in ("system", "user"))
        for call in message.get("tool_calls") or ():
            match call:
                case {"function": {"name": str(name)}} | {"name": str(name)}:
                    expected.append(name)
        if not all(text in rendered.text for text in expected):
            return False
    return True
