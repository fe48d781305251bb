"""The public namespace. Each part is imported when it is first used.

Start with `help(kd.train.Trainer)`. `help(kd.data)` describes one of these parts:

    train              The `Trainer`, its state and step, and the writers of metrics
    konfig, kontext    Configs; string keys such as "preds.logits"
    data               Pipelines, loaders, transforms and augmentation
    nn                 Models, layers, pretrained weights and LoRA
    losses, metrics    What to minimise and what to measure
    summaries          Images, histograms and text to log
    optim              Additions to Optax
    evals              Evaluators, and when they run
    callbacks          Code that runs between steps
    ckpts              Saving a run, and starting from saved weights
    export             Predicting with a trained model, and exporting it
    launch             Sweeps, searches and cluster jobs
    sharding           How arrays are split over devices
    inspect, hooks     Looking at a trainer or a run; at its layers during training
    ebm                Energy-based models
    typing, ktyping    Shape annotations, under two names
    random             A random key with methods
    contrib            Several optimizers, and Kauldron's bridges to NNX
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
