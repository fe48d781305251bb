"""Finds out before training what metrics and summaries will give, from their states' shapes."""

import contextlib
import warnings
from typing import Any

import jax
import numpy as np

from kauldron_lite.state import AuxiliariesState, as_number, by_tag
from kauldron_lite.writers._base import WriterBase
from kauldron_lite.writers._values import check_value


def require_writable(specs: AuxiliariesState, writer: WriterBase) -> None:
    """Refuses a metric that is no number, and a summary that `writer` cannot take."""
    for tag, value in _rehearsed("metrics", specs.metric_states).items():
        as_number(tag, value)
    methods = ("write_values", "write_step_metrics")  # One of its own may take anything.
    if all(getattr(type(writer), name, None) is getattr(WriterBase, name) for name in methods):
        for tag, value in _rehearsed("summaries", specs.summary_states).items():
            check_value(tag, value)


def _rehearsed(group: str, states: Any) -> dict[str, Any]:
    """Stand-ins for the values, by tag. A state that needs real numbers is left out."""
    values: dict[str, Any] = {}
    for tag, state in by_tag(group, states).items():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            values |= by_tag(tag, _compute(state))
    return values


def _compute(state: Any) -> Any:
    try:
        return _ones(jax.eval_shape(lambda x: x.finalize().compute(), state))
    except Exception:  # It is written in NumPy.
        if type(state).__module__.startswith("kauldron_lite."):
            raise  # Ours are known to be right, and some draw pictures.
        return _ones(state).finalize().compute()


def _ones(specs: Any) -> Any:
    return jax.tree.map(lambda x: np.broadcast_to(np.ones((), x.dtype), x.shape), specs)
