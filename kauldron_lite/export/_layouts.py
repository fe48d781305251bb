"""Whether a layout exists, and keeps all that was trained."""

from typing import Any

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.export import _orbax
from kauldron_lite.export._files import by_path
from kauldron_lite.models import Lora
from kauldron_lite.nn import is_adapter
from kauldron_lite.state import TrainState
from kauldron_lite.step import trained_weights
from kauldron_lite.train import Trainer

_ADAPTERS_ONLY = ("adapters", "peft")


def require_layout(model: Any, layout: str) -> None:
    """Refuses a layout that the model does not offer."""
    if layout not in (layouts := (*getattr(model, "export_layouts", ()), _orbax.LAYOUT)):
        raise UserError(f"The model has no layout {layout!r}. {suggest(layout, layouts)}")


def lost_training(trainer: Trainer, state: TrainState, layout: str) -> str | None:
    """What to tell the user if `layout` leaves out weights that the optimizer moves."""
    if layout not in _ADAPTERS_ONLY:
        return None
    start = f"The layout {layout!r} holds only the adapters"
    if trainer.optimizer is None:
        return (
            f"{start}, and without the run's optimizer it is unknown whether other weights were "
            "trained. Pass optimizer= to have that checked."
        )
    flags = trained_weights(trainer.trainstep, state.replace(opt_state=None))
    moved = [x for x, moves in by_path(flags, "params").items() if moves and not is_adapter(x)]
    model = trainer.model
    is_peft = layout == "peft" and isinstance(model, Lora)
    config = getattr(model.model, "peft_config", {}) if is_peft else {}
    lost = [x for x in moved if x.partition(".")[0] not in (config.get("modules_to_save") or ())]
    if not lost:
        return None
    return (
        f"{start}, but the optimizer also trains `{lost[0]}`"
        + f" and {len(lost) - 1} more" * (len(lost) > 1)
        + ", whose training it drops. Export the layout 'merged', or train with "
        "kd.optim.partial_updates(optimizer, mask=kd.optim.select('lora')) outermost."
    )
