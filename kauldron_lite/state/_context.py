"""The values of one step, which models, losses and metrics address by string keys."""

import dataclasses
from typing import Any, Self

import jax

from kauldron_lite import kontext
from kauldron_lite.state._auxiliaries import AuxiliariesState
from kauldron_lite.state._train_state import TrainState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The root of every key, such as `batch.image` or `preds.logits`.

    A field is None until the step has produced it.

    Attributes:
        step: The number of updates before this one.
        batch: The input.
        params: The weights before the update.
        collections: The model's other variables; after the forward pass, their new values.
        preds: What the model returned.
        interms: The output of every layer, and whatever the model sowed.
        loss_states: The mergeable state of each loss.
        loss_total: The sum of the weighted losses.
        grads: The gradient of `loss_total` with respect to `params`.
        updates: What the optimizer adds to `params`.
        opt_state: The optimizer's state before the update.
        metric_states: The mergeable state of each metric.
        summary_states: The mergeable state of each summary.

    Examples:
        >>> context = Context(step=0, batch={"label": 3}).replace(preds={"logits": 0.5})
        >>> kontext.get_by_path(context, "preds.logits")
        0.5
    """

    step: Any
    batch: Any
    params: Any = None
    collections: Any = None
    preds: Any = None
    interms: Any = None
    loss_states: Any = None
    loss_total: Any = None
    grads: Any = None
    updates: Any = None
    opt_state: Any = None
    metric_states: Any = None
    summary_states: Any = None

    @classmethod
    def from_state_and_batch(cls, *, state: TrainState, batch: Any) -> Self:
        """The context at the start of a step.

        Args:
            state: The state before the update.
            batch: The step's input.
        """
        return cls(
            step=state.step,
            batch=batch,
            params=state.params,
            collections=state.collections,
            opt_state=state.opt_state,
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: The new values, by field.
        """
        return dataclasses.replace(self, **changes)

    def flatten(self) -> dict[str, Any]:
        """Every array of the context, by its key."""
        return kontext.flatten_with_path(self)

    def get_aux_state(
        self,
        *,
        return_losses: bool = False,
        return_metrics: bool = False,
        return_summaries: bool = False,
    ) -> AuxiliariesState:
        """The chosen states. What is left out costs nothing in a compiled step.

        Args:
            return_losses: Whether to include `loss_states`.
            return_metrics: Whether to include `metric_states`.
            return_summaries: Whether to include `summary_states`.
        """
        return AuxiliariesState(
            loss_states=(return_losses and self.loss_states) or {},
            metric_states=(return_metrics and self.metric_states) or {},
            summary_states=(return_summaries and self.summary_states) or {},
        )
