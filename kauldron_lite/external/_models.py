"""What the trainer asks of its model, whatever the style."""

import dataclasses
import logging
from typing import Any

import flax.linen as nn
import jax

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.external._functional import Functional
from kauldron_lite.external._kinds import is_foreign, no_model
from kauldron_lite.external._module import ExternalModule

_log = logging.getLogger(__name__)


def as_module(model: Any, field: str = "model") -> Any:
    """`model` as something with Linen's `init` and `apply`."""
    is_linen = hasattr(model, "apply") and (hasattr(model, "init") or not is_foreign(model))
    if is_linen and not isinstance(model, type | Functional):
        return model
    if not is_foreign(model):
        raise no_model(field, model)
    return ExternalModule(model, parent=None)


def require_method(model: Any, method: str | None) -> None:
    """Refuses a method that the model lacks."""
    if method and not hasattr(model, method):
        hint = "Define it in a subclass of Functional, with `params` as its first argument."
        hint = hint if _is_functional(model) else suggest(method, dir(model))
        raise UserError(f"The model has no {method!r}. {hint}")


def _is_functional(model: Any) -> bool:
    return isinstance(model, ExternalModule) and isinstance(model.model, Functional)


def explain_layers(model: Any) -> str:
    """What to add to an error about a missing layer, if the model is of a style that has none."""
    if not _is_functional(model):
        return ""
    return (
        "A Functional has no layers. Return a tensor from `apply` to look at it, and make an "
        "adapter in `init`."
    )


def warn_of_bare_instances(model: Any) -> None:
    """Warns of an instance that is a Linen module's field, where its weights are mere constants."""
    if isinstance(model, ExternalModule):
        model = model.model
    if not isinstance(model, nn.Module):
        return
    for name in sorted({field.name for field in dataclasses.fields(model)} - {"parent"}):
        for part in jax.tree.leaves(getattr(model, name, None), is_leaf=is_foreign):
            if is_foreign(part) and not hasattr(part, "init"):
                _log.warning(
                    "%s.%s holds a bare %s, whose weights are neither trained nor saved. Wrap it: "
                    "kd.nn.ExternalModule(model=...).",
                    *(type(model).__name__, name, type(part).__name__),
                )
            warn_of_bare_instances(part)
