"""All that the step asks of a model. It knows no model library."""

import contextlib
from collections.abc import Mapping
from typing import Any, Protocol

import jax

from kauldron_lite._types import Params, PyTree
from kauldron_lite.external import as_module
from kauldron_lite.nn import Preloads
from kauldron_lite.state import Context
from kauldron_lite.step._linen import LinenAdapter


class ModelAdapter(Protocol):
    """How to initialise, apply and look into one model. `method` replaces its plain call."""

    def init(
        self, context: Context, rngs: Mapping[str, jax.Array], method: str | None
    ) -> tuple[Params, PyTree, Preloads]:
        """New weights and collections, boxed with any metadata, and what brings its own."""

    def unbox(self, tree: PyTree) -> PyTree:
        """The bare arrays of what `init` gave."""

    def apply(self, context: Context, rngs: Mapping[str, jax.Array], method: str | None) -> Context:
        """The context with its `preds`, `interms` and new `collections`."""

    def guess_variables(self) -> tuple[Params, PyTree]:
        """The specs of the weights and collections, as far as they go without a batch."""

    def returning_zeros(self) -> contextlib.AbstractContextManager[None]:
        """A block in which a call of the model gives zeros of the right shapes, on any weights."""


def adapter_for(model: Any) -> ModelAdapter:
    """The adapter of a `Trainer`'s `model`. Other styles reach Linen's through `ExternalModule`."""
    return LinenAdapter(as_module(model))
