"""The values of a JSON list or of JSON Lines, each with its line."""

import collections
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kauldron_lite._errors import UserError, brief

_SPACE = re.compile(r"\s*")
_AFTER_ITEM = re.compile(r"\s*(?:(,)|\]\s*\Z)")


def json_values(
    text: str,
    make_object: Callable[[list[tuple[str, Any]]], Any] | None,
    *,
    is_list: bool,
    line: int = 1,
) -> Iterator[tuple[int, Any]]:
    """The items of one list, or else the values that follow each other in `text` from `line` on."""
    decode = json.JSONDecoder(object_pairs_hook=make_object).raw_decode
    above, start, end = line - 1, 0, text.index("[") + 1 if is_list else 0
    if is_list and re.fullmatch(r"\s*\[\s*\]\s*", text):
        return
    while (found := _SPACE.match(text, end).end()) < len(text) or is_list:  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, found), found
        try:
            value, end = decode(text, start)
            if is_list and not (after := _AFTER_ITEM.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' or a last ']'", text, end)
        except json.JSONDecodeError as error:
            rest = brief(text[error.pos : error.pos + 30].partition("\n")[0])
            raise UserError(
                f"line {line}: This is not JSON. {error.msg}: line {above + error.lineno}, "
                f"character {error.colno}, at {rest}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"line {line}: {error}.") from None
        yield line, value
        if is_list and after:
            end, is_list = after.end(), bool(after[1])


def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"It has the key {key!r} twice")
    return record
