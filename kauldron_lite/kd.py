"""The public namespace. Each part is imported when it is first used.

Start with `help(kd.train.Trainer)`. `dir(kd)` lists the parts, and `help(kd.data)` describes one.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kauldron_lite._errors import explain_missing_names

if TYPE_CHECKING:
    from kauldron_lite import _nn as nn
    from kauldron_lite import (
        callbacks,
        contrib,
        data,
        ebm,
        evals,
        export,
        hooks,
        inspect,
        konfig,
        kontext,
        ktyping,
        launch,
        losses,
        metrics,
        optim,
        random,
        sharding,
        summaries,
        train,
        typing,
    )
    from kauldron_lite import checkpoints as ckpts

__all__ = [
    "callbacks",
    "ckpts",
    "contrib",
    "data",
    "ebm",
    "evals",
    "export",
    "hooks",
    "inspect",
    "konfig",
    "kontext",
    "ktyping",
    "launch",
    "losses",
    "metrics",
    "nn",
    "optim",
    "random",
    "sharding",
    "summaries",
    "train",
    "typing",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        explain_missing_names(__name__)(name)
    return importlib.import_module(f"kauldron_lite.{'checkpoints' if name == 'ckpts' else name}")


def __dir__() -> list[str]:
    return __all__
