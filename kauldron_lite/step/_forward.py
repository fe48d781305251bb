"""The forward pass, and the losses, metrics and summaries that read its context."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import Inheriting, inherit, is_filled
from kauldron_lite.losses import Loss, compute_losses, states_of
from kauldron_lite.metrics import Metric
from kauldron_lite.nn import set_train_property
from kauldron_lite.state import Context, by_tag
from kauldron_lite.step._adapter import adapter_for


def forward(
    context: Context,
    *,
    model: Any,
    rngs: Mapping[str, jax.Array],
    is_training: bool,
    method: str | None = None,
) -> Context:
    """Runs the model on the inputs that its keys name.

    Args:
        context: Holds the batch, the weights and the collections.
        model: The trainer's `model`.
        rngs: The random keys by stream, such as `rng_streams.train_rngs(step)`.
        is_training: The mode, which `kd.nn.train_property` reports inside the model.
        method: A method of the model to call instead of `__call__`.

    Returns:
        The context with `preds`, `interms` and the new `collections`.
    """
    with set_train_property(is_training):
        return adapter_for(model).apply(context, rngs, method)


def forward_with_loss(
    context: Context,
    *,
    model: Any,
    losses: Mapping[str, Loss],
    rngs: Mapping[str, jax.Array],
    is_training: bool,
) -> tuple[jax.Array, Context]:
    """Runs `forward`, then the losses.

    Args:
        context: Holds the batch, the weights and the collections.
        model: The trainer's `model`.
        losses: The losses by name.
        rngs: The random keys by stream, such as `rng_streams.train_rngs(step)`.
        is_training: The mode, which `kd.nn.train_property` reports inside the model.

    Returns:
        The total loss, and the context with `loss_total` and `loss_states` too. That is the
        order which `jax.grad(..., has_aux=True)` takes.
    """
    context = forward(context, model=model, rngs=rngs, is_training=is_training)
    total, states = compute_losses(losses, context)
    return total, context.replace(loss_total=total, loss_states=states)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Auxiliaries(Inheriting):
    """The losses, metrics and summaries of a step, each a dict that may nest.

    Attributes:
        losses: By default the trainer's `train_losses`. None of them may be named "total".
        metrics: By default its `train_metrics`.
        summaries: By default its `train_summaries`.
    """

    losses: Mapping[str, Loss] = inherit("train_losses")
    metrics: Mapping[str, Metric] = inherit("train_metrics")
    summaries: Mapping[str, Metric] = inherit("train_summaries")

    def __post_init__(self) -> None:
        for group, kind in ("losses", Loss), ("metrics", Metric), ("summaries", Metric):
            if is_filled(members := getattr(self, group)):
                _require_members(group, members, kind)
        if is_filled(self.losses) and "total" in self.losses:
            raise UserError("No loss can be named 'total': `losses/total` is the sum of them all.")

    def update_context(self, context: Context) -> Context:
        """Returns the context with the states of the losses, the metrics and the summaries.

        Args:
            context: That of a forward pass. A group of states that it already has is kept.
        """
        if context.loss_states is None:
            total, states = compute_losses(self.losses, context)
            context = context.replace(loss_states=states, loss_total=total)
        if context.metric_states is None:
            context = context.replace(metric_states=states_of("metrics", self.metrics, context))
        if context.summary_states is None:
            states = states_of("summaries", self.summaries, context)
            context = context.replace(summary_states=states)
        return context

    def tags(self) -> list[str]:
        """The tags of a row. A metric with several values adds tags below its own."""
        total = ["losses/total"] if self.losses else []
        return [*by_tag("losses", self.losses), *total, *by_tag("metrics", self.metrics)]


def _require_members(group: str, members: Any, kind: type) -> None:
    if not isinstance(members, Mapping):
        raise UserError(
            f"The {group} must be a dict of names, such as {{'name': ...}}, "
            f"not a {type(members).__name__}."
        )
    for tag, member in by_tag(group, members).items():
        if not isinstance(member, kind):
            raise UserError(f"{tag} must be an instance of {kind.__name__}, not {member!r}.")
