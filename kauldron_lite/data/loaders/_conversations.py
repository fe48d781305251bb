"""The conversations in a JSON file, whichever of the usual forms they have."""

import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kauldron_lite._errors import UserError, brief, located, require_kind, suggest
from kauldron_lite.data.loaders._files import read_utf8
from kauldron_lite.data.loaders._json import json_values, with_unique_keys

Message = dict[str, Any]
_ROLES = ("system", "user", "assistant", "tool")
_BESIDE_CONTENT = ("tool_calls", "reasoning_content", "thinking")
_ONE_A_LINE = rb"\s*\{[^\r\n]*\}[ \t]*[\r\n]"


class Conversation(NamedTuple):
    """`answers` are the positions of the messages to learn from."""

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None


def read_records(
    path: pathlib.Path, encoding: str | None, max_bytes: int
) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line. JSON Lines in plain UTF-8 are never in memory all at once."""
    limit = max(max_bytes, path.stat().st_size)
    data = read_utf8(path, encoding, limit, trust=True)
    if not re.match(_ONE_A_LINE, data):
        if len(data) > max_bytes:
            raise UserError(
                f"It is past max_bytes={max_bytes:,}, and would be parsed in one piece. Save it as "
                "JSON Lines, with one object on each line, or raise max_bytes."
            )
        text = str(read_utf8(path, encoding, limit), "utf-8")
        yield from json_values(text, with_unique_keys, is_list=bool(re.match(r"\s*\[", text)))
        return
    for number, line in enumerate(re.finditer(rb"[^\r\n]*(?:\r\n?|\n)?", data), 1):
        try:
            text = line[0].decode("utf-8-sig")  # Joined files keep their byte-order marks.
        except UnicodeDecodeError:
            raise UserError(
                f"line {number}: This is not UTF-8 text. Save it as UTF-8, or set encoding."
            ) from None
        yield from json_values(text.rstrip(), with_unique_keys, is_list=False, line=number)


def conversations_of(record: Any, *, pairs: bool) -> list[Conversation]:
    """The one conversation of a record, or with `pairs` its chosen and its rejected one."""
    require_kind("Each conversation", record, dict, "a JSON object")
    record = {key: value for key, value in record.items() if value is not None}
    if pairs and {"chosen", "rejected"} <= record.keys():
        parts = _prompt_and_answers(record, "chosen", "rejected")
    elif not pairs and "messages" in record:
        parts = [[], _messages(record, "messages")]
    elif not pairs and {"prompt", "completion"} <= record.keys():
        parts = [_messages(record, "prompt", "user"), _messages(record, "completion", "assistant")]
    else:
        needed = "'chosen' and 'rejected'" if pairs else "'messages', or 'prompt' and 'completion'"
        hint = " For preferences, set pairs=True." * (not pairs and "chosen" in record)
        raise UserError(f"It needs {needed}, but has values for {brief(list(record))}.{hint}")
    prompt, *answers = parts
    prompt = _system(record, before=prompt or answers[0]) + prompt
    require_kind("'tools'", tools := record.get("tools") or None, list | None, "a list")
    return [
        Conversation(
            prompt + messages,
            [i for i, x in enumerate(messages, len(prompt)) if _is_learnt(x)],
            tools,
        )
        for messages in answers
    ]


def as_prompt(given: Any) -> tuple[list[Message], list[Any] | None]:
    """The messages and tools of a user's text, a list of messages, or a record with `messages`."""
    record = given if isinstance(given, dict) else {"messages": given}
    if "messages" not in record:
        raise UserError(f"It needs 'messages', but has {brief(list(record))}.")
    messages = _messages(record, "messages", "user")
    if messages[-1]["role"] == "assistant":
        raise UserError("It ends with the assistant's turn, so there is nothing to answer.")
    return _system(record, before=messages) + messages, record.get("tools") or None


def _system(record: dict[str, Any], *, before: list[Message]) -> list[Message]:
    """The record's `system`, unless its messages start with one of their own."""
    system = _messages(record, "system", "system") if record.get("system") else []
    return [] if before[0]["role"] == "system" else system


def _is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _prompt_and_answers(record: dict[str, Any], *keys: str) -> list[list[Message]]:
    """Each answer may repeat the prompt, which is then what they have in common."""
    first, second = (_messages(record, key, "assistant") for key in keys)
    if first[0]["role"] == second[0]["role"] == "assistant":
        if "prompt" not in record:
            raise UserError("It needs a 'prompt', since its answers do not start with one.")
        return [_messages(record, "prompt", "user"), first, second]
    same = [a == b for a, b in zip(first[:-1], second[:-1], strict=False)]
    common = [*same, False].index(False)
    if not common or {first[common]["role"], second[common]["role"]} != {"assistant"}:
        raise UserError("'chosen' and 'rejected' must be identical up to an assistant turn.")
    return [first[:common], first[common:], second[common:]]


def _messages(record: dict[str, Any], key: str, role: str | None = None) -> list[Message]:
    """With `role`, plain text stands for one message."""
    if role and isinstance(record[key], str):
        return [{"role": role, "content": record[key]}]
    if not (isinstance(record[key], list) and record[key]):
        kind = "text or " * bool(role) + "a list of one or more messages"
        raise UserError(f"{key!r} must be {kind}, not {brief(record[key])}.")
    messages = []
    for index, message in enumerate(record[key]):
        with located(f"{key}[{index}]"):
            messages.append(_message(message))
    return messages


def _message(given: Any) -> Message:
    require_kind("A message", given, dict, "an object with 'role' and 'content'")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message or not message.keys() & {"content", *_BESIDE_CONTENT}:
        raise UserError(f"It needs 'role' and 'content', but has values for {list(message)}.")
    if (role := message["role"]) not in _ROLES:
        raise UserError(f"There is no role {brief(role)}. {suggest(role, _ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"'weight' must be 0 or 1, not {brief(message['weight'])}.")
    require_kind("'tool_calls'", message.get("tool_calls", []), list, "a list")
    match content := message.get("content", ""):
        case [*parts] if all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in parts):
            content = "".join(part["text"] for part in parts)
    require_kind("'content'", content, str, "text, or a list of parts that all have 'text'")
    return message | {"content": content}
