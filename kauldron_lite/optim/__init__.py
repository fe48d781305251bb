"""Additions to Optax: named chains, frozen weights, masks by name and averaged weights."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.optim._adapt import adapted as adapted
from kauldron_lite.optim._adapt import as_part as as_part
from kauldron_lite.optim._combine import named_chain, partial_updates, switch_at
from kauldron_lite.optim._combine import require_transformation as require_transformation
from kauldron_lite.optim._decay import decay_to_init
from kauldron_lite.optim._ema import UseEmaParams, ema_params
from kauldron_lite.optim._eval_weights import has_eval_weights as has_eval_weights
from kauldron_lite.optim._eval_weights import may_have_eval_weights as may_have_eval_weights
from kauldron_lite.optim._eval_weights import with_eval_weights as with_eval_weights
from kauldron_lite.optim._extras import RERUN_NAME as RERUN_NAME
from kauldron_lite.optim._extras import Rerun as Rerun
from kauldron_lite.optim._extras import update_with_extras as update_with_extras
from kauldron_lite.optim._float32 import is_half as is_half
from kauldron_lite.optim._hyperparams import follow_config as follow_config
from kauldron_lite.optim._hyperparams import reduce_setting as reduce_setting
from kauldron_lite.optim._hyperparams import require_setting as require_setting
from kauldron_lite.optim._layers import scale_by_layer
from kauldron_lite.optim._masks import exclude, select

__all__ = [
    "UseEmaParams",
    "decay_to_init",
    "ema_params",
    "exclude",
    "named_chain",
    "partial_updates",
    "scale_by_layer",
    "select",
    "switch_at",
]

__getattr__ = explain_missing_names(__name__)
