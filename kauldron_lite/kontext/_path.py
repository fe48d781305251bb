"""Paths, and their spelling as text."""

import ast
import enum
import functools
import re
from collections.abc import Iterable
from typing import Any, Self

from kauldron_lite._errors import UserError

_NAME = r"(?:[a-zA-Z0-9_/\-]|[^\s\x00-\x7f])+"  # `\w` lacks the vowel signs of Hindi or Thai.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PART = re.compile(rf"""(?:^|(?<=.)\.)(\*\*?|{_NAME})|\[((?:{_QUOTED}|[^\]'"])+)\]""")


class Wildcard(enum.Enum):
    """`*` stands for one part of a path, and `**` for any number of parts."""

    ONE = "*"
    MANY = "**"


class Path:
    """A parsed key. Its `str` is the key again.

    Args:
        *parts: Its names, indices and slices.

    Examples:
        >>> Path.from_str("batch['a.b'][:, 0]").parts
        ('batch', 'a.b', (slice(None, None, None), 0))
        >>> str(Path("layers", 0, "kernel"))
        'layers[0].kernel'
    """

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    @classmethod
    def from_str(cls, str_path: str) -> Self:
        """Parses a path. Nothing in it is evaluated.

        Args:
            str_path: A key, such as `batch.label[:, 0]`.
        """
        return cls(*_parse(str_path))

    @classmethod
    def from_jax_path(cls, jax_path: Iterable[Any]) -> Self:
        """Converts a key path of `jax.tree_util`.

        Args:
            jax_path: The path of a leaf, as `jax.tree.leaves_with_path` gives it.
        """
        return cls(*map(_from_jax_key, jax_path))

    def __str__(self) -> str:
        return "".join(map(_spell, self.parts)).removeprefix(".")

    def __repr__(self) -> str:
        return f"Path({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(str(self))


def has_wildcard(path: Path) -> bool:
    """Whether the path can match several places."""
    return any(isinstance(part, Wildcard) for part in path.parts)


def dotted(jax_path: Any) -> str:
    """A leaf's path as patterns and weight files spell it, such as `layers.0.kernel`."""
    return ".".join(str(_from_jax_key(key)) for key in jax_path)


def _from_jax_key(key: Any) -> Any:
    return next((getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name)), key)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[Any, ...]:
    parts: list[Any] = []
    position = 0
    try:
        while position < len(text):
            if not (match := _PART.match(text, position)):
                raise SyntaxError
            name, index = match.groups()
            if (name or index) in ("*", "**"):
                parts.append(Wildcard(name or index))
            else:
                parts.append(name or _index(ast.parse(f"_[{index}]", mode="eval").body.slice))  # type: ignore[attr-defined]
            position = match.end()
    except (SyntaxError, ValueError, TypeError):
        raise UserError(
            f"Cannot read the path {text!r} from {text[position:]!r} on. A path looks like "
            "batch.image, interms.encoder.__call__[0], batch.label[:, 0] or batch['a.b']."
        ) from None
    return tuple(parts)


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(
            *(end and ast.literal_eval(end) for end in (node.lower, node.upper, node.step))
        )
    return ast.literal_eval(node)


def _spell(part: Any) -> str:
    if isinstance(part, Wildcard):
        return f".{part.value}"
    if isinstance(part, str) and part.isidentifier():
        return f".{part}"
    if isinstance(part, tuple) and part:
        return f"[{','.join(map(_spell_index, part))}{',' if len(part) == 1 else ''}]"
    return f"[{_spell_index(part)}]"


def _spell_index(index: Any) -> str:
    if isinstance(index, slice):
        ends = ("" if end is None else str(end) for end in (index.start, index.stop, index.step))
        return ":".join(ends).removesuffix(":")
    return "..." if index is ... else repr(index)
