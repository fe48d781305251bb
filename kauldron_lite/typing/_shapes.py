"""Matches a shape against a text such as `*b #h w*2 c?`, and finds the sizes of its axes."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Axes = dict[str, Any]
"""The size of each axis or formula, or the sizes of a group `*b`. `#b` has shapes to fit that."""

_TERM = re.compile(r"(?P<marks>[#*+]*)(?:\w+=)?(?P<body>.*?)(?P<optional>\?)?")


def fill_in(spec: str, arguments: Mapping[str, Any]) -> str:
    """Replaces each `{expression}` by its value among a function's arguments.

    >>> fill_in("b {n} {n * 2}", {"n": 3})
    'b 3 6'
    """
    return re.sub(r"\{([^{}]*)\}", lambda found: str(eval(found[1], dict(arguments))), spec)


def readings(terms: Sequence[str], shape: tuple[Any, ...], axes: Axes) -> Iterator[Axes]:
    """Each way to add to `axes` so that `shape` fits the terms.

    >>> list(readings(["n?", "*b", "3|4"], (2, 3), {}))
    [{'n': 2, '*b': (), '3': 3}, {'*b': (2,), '3': 3}]
    """
    if not terms:
        if not shape:
            yield axes
        return
    term: Any = _TERM.fullmatch("*_" if terms[0] == "..." else terms[0])
    marks, body = term["marks"], term["body"]
    if "*" in marks or "+" in marks:
        for count in range("+" in marks, len(shape) + 1):
            if (bound := _bind_group(body, shape[:count], "#" in marks, axes)) is not None:
                yield from readings(terms[1:], shape[count:], bound)
        return
    for choice in body.split("|") if shape else ():
        is_free = choice.startswith("_") or ("#" in marks and shape[0] == 1)
        if (bound := axes if is_free else _bind(choice, shape[0], axes)) is not None:
            yield from readings(terms[1:], shape[1:], bound)
    if term["optional"]:
        yield from readings(terms[1:], shape, axes)


def by_name(axes: Axes, *, groups_first: bool = False) -> Axes:
    """The names that a formula can use. `b` and `*b` are two axes, of which one gets the name."""
    single = {name: size for name, size in axes.items() if name.isidentifier()}
    groups = {name[1:]: sizes for name, sizes in axes.items() if name.startswith("*")}
    return single | groups if groups_first else groups | single


def _bind(text: str, size: Any, axes: Axes) -> Axes | None:
    if axes.get(text, size) != size:
        return None
    axes = axes | {text: size}
    for formula in (x for x in axes if not x.isidentifier() and not x.startswith(("#", "*"))):
        with contextlib.suppress(NameError):  # It is checked once its axes have been seen.
            if eval(formula, {}, by_name(axes)) != axes[formula]:
                return None
    return axes


def _bind_group(name: str, sizes: tuple[Any, ...], broadcasts: bool, axes: Axes) -> Axes | None:
    if name.startswith("_"):
        return axes
    group = f"*{name}"
    if broadcasts:
        axes = axes | {f"#{name}": (*axes.get(f"#{name}", ()), sizes)}
    elif axes.get(group, sizes) != sizes:
        return None
    else:
        axes = axes | {group: sizes}
    if f"#{name}" not in axes:
        return axes
    try:
        whole = np.broadcast_shapes(*axes[f"#{name}"], axes.get(group, ()))
    except TypeError:  # The sizes are symbolic, as during an export.
        return axes
    except ValueError:
        return None
    return axes if axes.get(group, whole) == whole else None
