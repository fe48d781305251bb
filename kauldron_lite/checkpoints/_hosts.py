"""Agreement between processes. These are device collectives: never call them in the background."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from kauldron_lite.checkpoints._errors import (
    CheckpointError,
    DamagedCheckpointError,
    FrozenWeightsError,
    MissingCheckpointError,
)
from kauldron_lite.sharding import exchange_bytes

_T = TypeVar("_T")
_ERRORS = {
    x.__name__: x for x in (DamagedCheckpointError, FrozenWeightsError, MissingCheckpointError)
}


def gather(value: Any) -> list[Any]:
    """The JSON value of every process."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(text) for text in exchange_bytes(json.dumps(value).encode())]


def on_all(function: Callable[[], _T]) -> _T:
    """Calls `function` in every process. If it raises in any, all raise the same error."""
    if jax.process_count() == 1:
        return function()
    error = None
    try:
        result = function()
    except Exception as caught:
        error = caught
    for index, failure in enumerate(gather(error and (type(error).__name__, str(error)))):
        if failure:
            kind, message = failure
            raise _ERRORS.get(kind, CheckpointError)(f"Process {index}: {message}") from error
    return result


def on_primary(function: Callable[[], _T]) -> _T:
    """Calls `function` in process 0 alone. All get its JSON result, or its error."""
    return gather(on_all(lambda: function() if jax.process_index() == 0 else None))[0]
