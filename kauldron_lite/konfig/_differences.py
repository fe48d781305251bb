"""Where two saved configs differ."""

from collections.abc import Iterator
from typing import Any

from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._config import ConfigDict
from kauldron_lite.konfig._display import one_line
from kauldron_lite.konfig._json import Description
from kauldron_lite.konfig._nodes import QUALNAME, identity


def differences(old_json: str, new_json: str) -> list[tuple[str, str, str]]:
    """Where two configs in JSON differ: the path, and each value as one line of text.

    >>> differences('{"aux": {"lr": 0.1}}', '{"aux": {"lr": 0.2}, "name": "b"}')
    [('aux.lr', '0.1', '0.2'), ('name', '<not set>', "'b'")]
    """
    return list(_differences(ConfigDict.from_json(old_json), ConfigDict.from_json(new_json), ()))


def _differences(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, str, str]]:
    olds, news = _nodes.children(old), _nodes.children(new)
    if _nodes.is_dict(old) and _nodes.is_dict(new):
        comparable = identity(olds.pop(QUALNAME, "")) == identity(news.pop(QUALNAME, ""))
        # Only here does the order of keywords matter: it is the order of the optimizer's steps.
        if _nodes.is_call(old) and old[QUALNAME].endswith("named_chain"):
            comparable &= list(olds) == list(news)
    else:
        comparable = _nodes.is_sequence(old) and type(old) is type(new) and len(old) == len(new)
    if comparable:
        unset = Description("<not set>")
        for key in olds | news:
            below = (*path, _nodes.part_for(old, key))
            yield from _differences(olds.get(key, unset), news.get(key, unset), below)
    elif repr(old) != repr(new):
        where = _nodes.place(path).removeprefix("cfg.")
        yield where, one_line(repr(old)), one_line(repr(new))
