"""Kauldron's import paths and names, and what each stands for here.

A path or a name belongs here only if a public library or example uses it.
"""

import functools
import importlib

from kauldron_lite._errors import suggest


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"kauldron_lite.{module}:{name}" for name in names.split()}


# Modules that have all the public names of one of ours.
_PACKAGES = {
    name: name
    for name in (
        *("callbacks", "checkpoints", "contrib", "contrib.knnx", "contrib.nn", "contrib.train"),
        *("data", "data.py", "ebm", "evals", "export", "hooks", "inspect", "konfig", "kontext"),
        *("ktyping", "kxm", "launch", "losses", "metrics", "optim", "random", "sharding"),
        *("summaries", "train", "typing", "utils.config_util"),
    )
} | {"modules": "nn"}

# Inner modules. Each has all the names of its package.
_INNER = {
    "checkpoints": "checkpointer partial_loader",
    "data": "pipelines",
    "data.py": "base",
    "evals": "evaluators run_strategies",
    "losses": "base",
    "metrics": "auto_state base base_state",
    "modules": "attention input_embeddings knn_types misc pos_embeddings transformers vit",
    "train": "auxiliaries context rngs_lib train_step trainer_lib",
}

_TYPES = _from("compat._types", "TfArray TfBool TfFloat TfFloat32 TfInt TfUInt8 is_array_type")
_TRANSFORMS = "AddConstants Cast CenterCrop ElementWiseTransform Elements Gather InceptionCrop"

# Further names, as `module:attribute`. With `()`, the value is what that function gives each time.
_NAMES: dict[str, dict[str, str]] = {
    "": {"ckpts": "kauldron.checkpoints", "nn": "kauldron.modules"},
    "contrib.data": _from("compat._rand_augment", "RandAugment"),
    "contrib.modules": {"knnx": "kauldron.contrib.knnx"},
    "contrib.modules.knnx_examples": _from("compat._nnx_example", "SimpleKdNnxModule"),
    "data.py": _from("compat._data", "Mix"),
    "data.tf": _from("compat._data", "Resize Tfds")
    | _from("data", f"{_TRANSFORMS} RandomCrop RandomFlipLeftRight Rearrange ResizeSmall")
    | _from("data", "ValueRange"),
    "data.utils": _from("compat._utils", "get_model_inputs"),
    "kdash": _from("compat._utils", "DashboardsBase NoopDashboard"),
    "ktyping": _TYPES,
    "ktyping.array_type_meta": _from("compat._types", "ArrayTypeMeta is_array_type"),
    "modules": _from("compat._vit", "VIT_SIZES ViTSpec VitEncoder")
    | _from("compat._types", "ActivationFunction AttentionModule ImageTokenizer NormModule")
    | _from("compat._types", "PositionEmbedding TransformerBlock"),
    "sharding": {
        "FIRST_DIM": "kauldron_lite.compat._utils:first_dim()",
        "REPLICATED": "kauldron_lite.compat._utils:replicated()",
    },
    "typing": _TYPES,
    "utils": _from("compat._utils", "status"),
    "utils.immutabledict": _from("compat._utils", "freeze_dict_attrs"),
    "utils.sharding_utils": {"sharding": "kauldron.sharding"}
    | _from("sharding", "FSDPSharding ShardingStrategy ShardingTree"),
    "utils.status_utils": _from("compat._utils", "status"),
    "utils.train_property": _from("nn", "set_train_property train_property"),
    "utils.utils": _from("compat._utils", "enum_iter"),
}

_XMANAGER = {"xmanager": {}, "xmanager.xm": _from("compat._utils", "JobRequirements")}

_SAME_AS = {"kd": ""} | {
    f"{package}.{inner}": package for package, names in _INNER.items() for inner in names.split()
}

MODULES = {f"kauldron.{path}".rstrip(".") for path in (*_PACKAGES, *_NAMES, *_SAME_AS)}
MODULES |= set(_XMANAGER)

# What to use in place of an absent path or name.
_EQUIVALENTS = {
    "checkpoints.workdir_from_xid": "the workdir's path",
    "data.py.DropRemainder": "the strings 'drop', 'keep' and 'pad'",
    "data.py.SelectFromDatasets": "kd.data.py.Mix",
    "data.tf.ElementWiseRandomTransform": "kd.data.py.ElementWiseRandomTransform, with NumPy",
    "data.tf.SampleFromDatasets": "kd.data.py.Mix",
    "data.tf.TFDataPipeline": "kd.data.py.PyGrainPipeline or kd.data.IterablePipeline",
    "data.tf.TfdsLegacy": "kd.data.py.Tfds",
    "from_xid": "kd.export.load(workdir)",
    "main": "the command `kauldron-lite train --compat`",
    "metrics.CollectFirstState": "kd.metrics.AutoState with kd.metrics.truncate_field",
    "modules.AddLearnedEmbedding": "kd.nn.LearnedEmbedding",
    "modules.MultiHeadDotProductAttention": "kd.nn.ImprovedMultiHeadDotProductAttention",
    "train.metric_writer": "kd.train.KDMetricWriter",
    "train.train_loop": "trainer.train()",
    "xm": "the command `kauldron-lite launch`",
}


def _path_of(module: str) -> str:
    path = module.removeprefix("kauldron").removeprefix(".")
    return _SAME_AS.get(path, path)


@functools.cache
def names_in(module: str) -> dict[str, str]:
    """Each name of one of the `MODULES`, with the `module` or `module:attribute` behind it."""
    path, names = _path_of(module), {}
    if path in _PACKAGES:
        ours = importlib.import_module(f"kauldron_lite.{_PACKAGES[path]}")
        names = _from(_PACKAGES[path], " ".join(ours.__all__))
    parent = "kauldron" if module == "kauldron.kd" else module
    below = {x.rpartition(".")[2]: x for x in MODULES if x.rpartition(".")[0] == parent}
    return names | below | (_XMANAGER[module] if module in _XMANAGER else _NAMES.get(path, {}))


def explain_absence(dotted: str) -> str:
    """What to tell the user about a path or a name that one of the `MODULES` lacks."""
    module, _, name = dotted.rpartition(".")
    if equivalent := _EQUIVALENTS.get(f"{_path_of(module)}.{name}".lstrip(".")):
        advice = f"Use {equivalent}."
    elif name in names_in(module):
        advice = f"It is not a module: write `from {module} import {name}`."
    elif name.islower() and _path_of(module) in _PACKAGES:
        advice = f"If it is a module, take its names from {module}. Else there is no equivalent."
    else:
        advice = f"There is no equivalent. {suggest(name, names_in(module))}"
    return f"kauldron_lite stands in for Kauldron, and has no {dotted}. {advice}"
