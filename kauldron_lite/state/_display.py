"""A state as a notebook shows it: names, shapes and sizes. Only the step is read."""

import html
import math
from typing import Any

import jax

from kauldron_lite import kontext

_CELL = '<td style="text-align: left; padding: 0 1em">{}</td>'


def as_text(state: Any) -> str:
    """One line."""
    totals = (f"{name}: {_total(leaves)}" for name, leaves in _groups(state).items())
    return f"<{'; '.join([_title(state), *totals])}>"


def as_html(state: Any) -> str:
    """A folded table for each field."""
    parts = [f"<b>{html.escape(_title(state))}</b>"]
    for name, leaves in _groups(state).items():
        rows = "".join(
            f"<tr>{_CELL.format(html.escape(key))}{_CELL.format(html.escape(_describe(leaf)))}</tr>"
            for key, leaf in leaves.items()
        )
        opened = " open" * (name == "params" and len(leaves) <= 20)
        summary = f"<summary>{name}: {_total(leaves)}</summary>"
        parts.append(f"<details{opened}>{summary}<table>{rows}</table></details>")
    return f"<pre>{''.join(parts)}</pre>"


def _title(state: Any) -> str:
    name, step = type(state).__name__, state.step
    is_array = isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer)
    if is_array and step.is_deleted():
        return f"{name}, donated to a step"
    return f"{name} at step {step}" if is_array or isinstance(step, int) else name


def _groups(state: Any) -> dict[str, dict[str, Any]]:
    trees = {name: tree for name, tree in vars(state).items() if not name.startswith("_")}
    groups = {name: kontext.flatten_with_path(tree) for name, tree in trees.items()}
    return {name: leaves for name, leaves in groups.items() if leaves and name != "step"}


def _total(leaves: dict[str, Any]) -> str:
    count = sum(math.prod(getattr(leaf, "shape", ())) for leaf in leaves.values())
    return f"{count:,} value{'s' * (count != 1)} in {len(leaves):,} array{'s' * (len(leaves) > 1)}"


def _describe(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else repr(leaf)
