"""Additions to Optax: named chains, frozen weights, masks by name and averaged weights."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.optim._combine import named_chain, partial_updates
from kauldron_lite.optim._combine import require_transformation as require_transformation
from kauldron_lite.optim._decay import decay_to_init
from kauldron_lite.optim._ema import UseEmaParams, ema_params
from kauldron_lite.optim._float32 import in_float32 as in_float32
from kauldron_lite.optim._float32 import is_half as is_half
from kauldron_lite.optim._hyperparams import follow_config as follow_config
from kauldron_lite.optim._masks import exclude, select

__all__ = [
    "UseEmaParams",
    "decay_to_init",
    "ema_params",
    "exclude",
    "named_chain",
    "partial_updates",
    "select",
]

__getattr__ = explain_missing_names(__name__)
