"""How PEFT stores adapters: two matrices a layer, under the names of `transformers`."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from kauldron_lite._errors import UserError, brief, require_count, require_positive
from kauldron_lite._hub import Source, fetch, lasting_name, read_json
from kauldron_lite.models._tensors import Tensors
from kauldron_lite.nn import is_adapter

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_ROOT = "base_model.model."
# Keys that are read, that the tensors' names make needless, or that change no logit.
_KNOWN = re.compile(
    r"peft_type|r|lora_alpha|use_rslora|(target|exclude)_modules|fan_in_fan_out|lora_dropout"
    r"|base_model_name_or_path|revision|task_type|auto_mapping|inference_mode|peft_version"
    r"|megatron_core|qalora_group_size|eva_config"
)
# Other ways to initialise adapters also change the base model's weights.
_ALLOWED = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}

Modules = Callable[[str], list[str]]  # A model's `hub_modules`


@dataclasses.dataclass(frozen=True)
class Adapters:
    """A folder or a name on the Hub with PEFT's files."""

    source: str
    revision: str | None

    @classmethod
    def at(cls, source: Source, revision: str | None) -> Self:
        return cls(lasting_name(source), revision)

    def settings(self, whole: Sequence[str]) -> dict[str, Any]:
        """The fields of the `Lora` that holds these adapters. `whole` layers may come with them."""
        config = read_json(fetch(self.source, [CONFIG], self.revision) / CONFIG)
        if config.get("peft_type") != "LORA":
            raise UserError(f"peft_type={config.get('peft_type')!r} is not supported, only 'LORA'.")
        if set(config.get("modules_to_save") or ()) <= set(whole):
            config["modules_to_save"] = None
        for key, value in config.items():
            is_set = bool(value) or (key == "layers_to_transform" and value == 0)
            if is_set and not _KNOWN.fullmatch(key) and value not in _ALLOWED.get(key, ()):
                raise UserError(f"{key}={brief(value)} in its {CONFIG} is not supported.")
        require_count("r", rank := config.get("r", 8))
        require_positive("lora_alpha", alpha := config.get("lora_alpha", 8))
        found = (re.search(r"\.\d+\.(.+)\.lora_A\.weight$", x) for x in self._tensors().entries)
        if not (layers := sorted({re.escape(match[1]) for match in found if match})):
            raise UserError(f"Its {WEIGHTS} has no adapter inside a block.")
        alpha *= rank**0.5 if config.get("use_rslora") else 1
        return {"layers": rf".*\.({'|'.join(layers)})", "rank": rank, "alpha": alpha}

    def load(self, specs: Mapping[str, Any], modules: Modules) -> dict[str, Any]:
        """An array for each adapter's matrix, and for each other weight that the file has."""
        names, tensors = {path: _names(path, modules) for path in specs}, self._tensors()
        names = {k: x for k, x in names.items() if is_adapter(k) or x[0] in tensors.entries}
        tensors.require_exactly(name for group in names.values() for name in group)
        return {
            path: tensors.array(names[path], x, is_stacked=x.ndim == 3, transpose=x.ndim > 1)
            for path, x in specs.items()
            if path in names
        }

    def _tensors(self) -> Tensors:
        return Tensors.of_files([fetch(self.source, [WEIGHTS], self.revision) / WEIGHTS])


def to_tensors(adapters: Mapping[str, Any], modules: Modules) -> dict[str, np.ndarray]:
    """The adapters and any whole layers, given by dotted path, under PEFT's names."""
    tensors: dict[str, np.ndarray] = {}
    for path, array in adapters.items():
        stack = np.reshape(array, (-1, *array.shape[-2:]))
        tensors |= {name: x.T for name, x in zip(_names(path, modules), stack, strict=True)}
    return tensors


def modules_of(paths: Iterable[str], modules: Modules) -> list[str]:
    """The modules of `transformers` that hold the adapters at these dotted paths."""
    return sorted({name for path in paths for name in modules(path.rpartition(".lora.")[0])})


def to_config(modules: list[str], rank: int, alpha: float) -> dict[str, Any]:
    """What tells PEFT to adapt exactly these modules."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
    }


def _names(path: str, modules: Modules) -> list[str]:
    if not is_adapter(path):
        layer, _, leaf = path.replace(".kernel", ".weight").rpartition(".")
        return [f"{_ROOT}{module}.{leaf}" for module in modules(layer)]
    layer, _, matrix = path.rpartition(".lora.")
    return [f"{_ROOT}{module}.lora_{matrix.upper()}.weight" for module in modules(layer)]
