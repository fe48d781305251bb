"""Masks that pick weights by their dotted path."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import optax

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.kontext import dotted


def select(pattern: str | Sequence[str]) -> Callable[[Any], Any]:
    r"""Makes a mask that is True for the weights whose dotted path contains a pattern.

    Give it to `kd.optim.partial_updates`, or to any `mask=` of Optax. A pattern that matches no
    weight is an error that suggests the nearest names.

    Args:
        pattern: One pattern or a list, of which any may match. A pattern matches whole names:
            "head" matches `decoder.head.kernel`, but not `header.bias`. One that has any of
            `()[]?+*^$|\` is a regular expression.

    Examples:
        >>> select("head")({"head": {"bias": 0.0}, "header": {"bias": 0.0}})
        {'head': {'bias': True}, 'header': {'bias': False}}
    """
    regexes = compile_patterns("A mask's pattern", pattern)

    def mask(tree: Any) -> Any:
        require_matches(regexes, tree)
        return jax.tree.map_with_path(
            lambda path, _: any(regex.search(dotted(path)) for regex in regexes.values()), tree
        )

    return mask


def exclude(pattern: str | Sequence[str]) -> Callable[[Any], Any]:
    """Makes a mask that is True for the weights that `select` would leave out.

    Args:
        pattern: One pattern or a list, as for `select`.

    Examples:
        >>> exclude("bias")({"head": {"bias": 0.0, "kernel": 0.0}})
        {'head': {'bias': False, 'kernel': True}}
    """
    selected = select(pattern)
    return lambda tree: jax.tree.map(lambda chosen: not chosen, selected(tree))


def is_masked(node: Any) -> bool:
    """Whether `node` is what Optax puts in the place of a weight that a mask hides."""
    return isinstance(node, optax.MaskedNode)


def compile_patterns(place: str, pattern: str | Sequence[str]) -> dict[str, re.Pattern[str]]:
    """For each pattern, what finds it in a dotted path."""
    patterns = [pattern] if isinstance(pattern, str) else pattern
    if not (isinstance(patterns, Sequence) and all(isinstance(p, str) for p in patterns)):
        raise UserError(f"{place} must be a string or a list of them, not {pattern!r}.")
    return {text: _compile(text) for text in patterns}


def require_matches(regexes: dict[str, re.Pattern[str]], tree: Any) -> None:
    """Refuses a pattern that matches no weight. One that an outer mask hides still counts."""
    paths = [dotted(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_masked)]
    for text, regex in regexes.items():
        if paths and not any(map(regex.search, paths)):
            raise UserError(
                f"The pattern {text!r} matches no weight. {suggest(text, _pieces(paths))}"
            )


def _compile(pattern: str) -> re.Pattern[str]:
    source = pattern if re.search(r"[()\[\]?+*^$|\\]", pattern) else re.escape(pattern)
    try:
        return re.compile(rf"(?<![^.])(?:{source})(?![^.])")
    except re.error as error:
        raise UserError(
            f"The pattern {pattern!r} is not a valid regular expression: {error.msg}."
        ) from None


def _pieces(paths: Iterable[str]) -> set[str]:
    """Every plain pattern that would match one of the paths."""
    return {
        ".".join(names[start:stop])
        for names in (path.split(".") for path in paths)
        for start, stop in itertools.combinations(range(len(names) + 1), 2)
    }
