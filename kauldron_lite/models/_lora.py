"""Low-rank adapters on the dense layers of a model that knows nothing of them."""

import dataclasses
import inspect
import json
import logging
import math
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from kauldron_lite._errors import UserError, located, require_count, require_positive, suggest
from kauldron_lite._hub import Source, read_json
from kauldron_lite.external import Adapter, Dense, ExternalModule, as_module, explain_layers
from kauldron_lite.models import _peft
from kauldron_lite.nn import Preloaded, Wrapper, is_adapter, set_train_property

_log = logging.getLogger(__name__)
_DENSE_CALLS = (inspect.unwrap(nn.Dense.__call__), inspect.unwrap(nn.DenseGeneral.__call__))
_OWN_LAYOUTS = ("adapters", "merged")
_STATE = nn.DenyList("params")

# Part of JAX's cache keys, so that an `nn.jit` layer reuses no trace made without these adapters.
_active = jax.make_user_context(default_value=None)


class Lora(Wrapper):
    """Adds low-rank adapters (LoRA) to the dense layers of any model, without changing its code.

    Each chosen layer adds `alpha / rank × x @ a @ b` to its output. `b` starts at zero, so training
    starts from the model as it was. The model's weights keep their paths, and a layer's adapter is
    under its `lora`. To train the adapters alone, use `kd.optim.partial_updates(optimizer,
    mask=kd.optim.select("lora"))`.

    Attributes:
        layers: A regular expression for the whole dotted path of a `Dense` or `DenseGeneral`, or of
            a `Linear` or `LinearGeneral` in NNX and Equinox. It must match at least one.
        rank: The inner size of `a @ b`.
        alpha: Scales the adapters' output by `alpha / rank`.
        with_reference: Adds `preds.reference`, which is what `model` gives without the adapters, in
            evaluation mode. It has no gradient, changes no collection, and is computed only if
            something reads it.

    Examples:
        >>> from kauldron_lite import kd
        >>> model = Lora(kd.nn.Mlp(hidden_sizes=[], num_classes=10), layers="head", rank=2)
        >>> params = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 64)))["params"]
        >>> jax.tree.map(np.shape, params["head"])
        {'bias': (10,), 'kernel': (64, 10), 'lora': {'a': (64, 2), 'b': (2, 10)}}
    """

    layers: str
    rank: int = 8
    alpha: float = 16.0
    with_reference: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require_count("Lora.rank", self.rank)
        require_positive("Lora.alpha", self.alpha)
        try:
            re.compile(self.layers)
        except (re.error, TypeError):
            raise UserError(
                f"Lora.layers is not a valid regular expression: {self.layers!r}."
            ) from None
        object.__setattr__(self, "model", as_module(self.model, "Lora.model"))
        super().__post_init__()

    @staticmethod
    def from_peft(model: nn.Module, source: Source, *, revision: str | None = None) -> "Lora":
        """Wraps a model in the adapters of PEFT's files, which a new run then starts from.

        Args:
            model: One from `from_pretrained`, or any other that has `hub_modules`.
            source: A folder or a name on the Hub. Its files tell `layers`, `rank` and `alpha`.
            revision: The branch, tag or commit on the Hub.
        """
        if not hasattr(model, "hub_modules"):
            raise UserError(f"A {type(model).__name__} has no `hub_modules` to name PEFT's layers.")
        adapters = _peft.Adapters.at(source, revision)
        with located(f"Cannot load {source}"):
            return PeftLora(model, **adapters.settings(_whole_layers(model)), adapters=adapters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `model` with the adapters.

        Args:
            *args: Its positional inputs.
            **kwargs: Its named inputs.
        """
        model, before = self._bound_model(), self._snapshot()
        with _active((self.layers, self.rank, self.alpha)), nn.intercept_methods(self._adapt):
            output = model(*args, **kwargs)
        paths = _by_path(self.variables.get("params", {}))
        if not any(map(is_adapter, paths)):
            layers = [x.rpartition(".")[0] for x in paths if x.endswith((".kernel", ".weight"))]
            raise UserError(
                f"Lora.layers={self.layers!r} matches the whole path of no Dense or Linear "
                f"layer. {explain_layers(self.model) or suggest(self.layers, layers)}"
            )
        if not self.with_reference:
            return output
        if not isinstance(output, Mapping) or "reference" in output:
            raise UserError("Lora.with_reference needs a model that gives a dict without that key.")
        return {**output, "reference": self._reference(before, *args, **kwargs)}

    def without_adapters(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `model` without the adapters, on the same weights: a reference with no second copy.

        Args:
            *args: Its positional inputs.
            **kwargs: Its named inputs.
        """
        return self._bound_model()(*args, **kwargs)

    @nn.nowrap
    def _snapshot(self) -> Any:
        """The variables in dicts of their own, if the reference needs them as they are now."""
        is_needed = self.with_reference and not self.is_initializing()
        return jax.tree.map(lambda x: x, dict(self.variables)) if is_needed else None

    @nn.nowrap
    def _reference(self, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In evaluation mode. What it writes, to a cache for instance, is thrown away."""
        variables = jax.lax.stop_gradient(variables or dict(self.variables))
        with set_train_property(False):
            output, _ = self.model.clone().apply(variables, *args, mutable=_STATE, **kwargs)
        return jax.lax.stop_gradient(output)

    @nn.nowrap
    def _bound_model(self) -> nn.Module:
        return self.model.copy(parent=self.scope.rewound())  # type: ignore[union-attr]

    @nn.nowrap
    def _adapt(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if isinstance(layer, ExternalModule) and context.method_name == "adapter_of":
            return self._adapter(layer, *args) or output
        # Only Flax's own method is sure to be the product that an adapter can be merged into.
        if context.orig_method.func not in _DENSE_CALLS or getattr(layer, "batch_dims", False):
            return output
        x, axes = args[0] if args else kwargs["inputs"], np.ravel(getattr(layer, "axis", -1))
        sizes = math.prod(x.shape[axis] for axis in axes), int(np.prod(layer.features))
        adapter = self._adapter(layer, Dense((), *sizes))
        return adapter.added_to(output, x, axes) if adapter else output

    @nn.nowrap
    def _adapter(self, owner: nn.Module, layer: Dense) -> Adapter | None:
        """That of a layer at or below the module `owner`, if it is chosen. `init` makes it."""
        path = ".".join((*owner.path, *layer.path)[len(self.path) :])
        if not re.fullmatch(self.layers, path):
            return None
        if layer.obstacle:
            raise UserError(
                f"The weight of {path} is {layer.obstacle}, so an adapter could not be merged "
                "into it. Leave it out of Lora.layers."
            )
        scope: Any = owner.scope
        for name in layer.path:
            scope = scope.push(name, reuse=True)
        if owner.is_initializing() and not scope.has_variable("params", "lora"):
            init = nn.initializers.lecun_normal(batch_axis=range(len(layer.stack)))
            a = init(scope.make_rng("params"), (*layer.stack, layer.in_size, self.rank))
            b = jnp.zeros((*layer.stack, self.rank, layer.out_size))
            scope.put_variable("params", "lora", {"a": a, "b": b})
        if not scope.has_variable("params", "lora"):
            raise UserError(f"The weights have no adapter for {path}. They must be this Lora's.")
        a, b = (scope.get_variable("params", "lora")[name] for name in "ab")
        return Adapter(a, b, self.alpha / a.shape[-1])

    @nn.nowrap
    def merge(self, params: Any) -> dict[str, Any]:
        """Returns weights for `model` alone, with each adapter added to its kernel.

        It warns if 16-bit weights round more than a quarter of the adapters' change away.

        Args:
            params: This module's weights, adapters included.
        """
        flat = traverse_util.flatten_dict(jax.tree.map(np.asarray, params))
        lost = whole = 0.0
        for layer in [path[:-2] for path in flat if path[-2:] == ("lora", "a")]:
            a, b = (flat.pop((*layer, "lora", name)).astype(np.float32) for name in "ab")
            key, product = (*layer, "kernel"), a @ b
            if key not in flat:  # Equinox keeps the transpose.
                key, product = (*layer, "weight"), product.mT
            kernel = flat[key]
            change = self.alpha / a.shape[-1] * product.reshape(kernel.shape)
            flat[key] = (kernel + change).astype(kernel.dtype)
            lost += np.square(flat[key].astype(float) - kernel - change).sum()
            whole += np.square(change).sum()
        if whole and (share := (lost / whole) ** 0.5) > 0.25:
            _log.warning(
                "Merging rounds %.0f%% of the adapters' change away, in the type of the weights. "
                "Keep the adapters apart, or cast the weights to float32 first.",
                100 * share,
            )
        return traverse_util.unflatten_dict(flat)

    @property
    def export_layouts(self) -> tuple[str, ...]:
        """The layouts "adapters" and "merged", the model's own, and "peft" where it applies."""
        peft = ["peft"] * hasattr(self.model, "hub_modules")
        return (*_OWN_LAYOUTS, *getattr(self.model, "export_layouts", ()), *peft)

    @nn.nowrap
    def export_params(self, params: Any, layout: str) -> dict[str, np.ndarray]:
        """Returns the tensors to export, by name.

        Args:
            params: This module's weights, adapters included.
            layout: One of `export_layouts`. For the model's own, the adapters are merged in.
        """
        if layout == "adapters":
            return jax.tree.map(np.asarray, _adapters_in(params))
        if layout == "peft":
            whole = self.merge({name: params[name] for name in _whole_layers(self.model)})
            weights = _by_path(whole) | self._peft_adapters(params)
            return _peft.to_tensors(jax.tree.map(np.asarray, weights), self.model.hub_modules)
        merged = self.merge(params)
        return _by_path(merged) if layout == "merged" else self.model.export_params(merged, layout)

    @nn.nowrap
    def export_collections(self, collections: Any, layout: str) -> dict[str, np.ndarray]:
        """Returns the tensors to export for the model's other variables, by name.

        Args:
            collections: Those variables, such as batch statistics.
            layout: One of `export_layouts`. Only the model's own have any.
        """
        is_its = layout in getattr(self.model, "export_layouts", ())
        has_any = is_its and hasattr(self.model, "export_collections")
        return self.model.export_collections(collections, layout) if has_any else {}

    @nn.nowrap
    def with_classes(self, classes: Any) -> "Lora":
        """Returns a copy whose exported files name the classes, if the model exports them.

        Args:
            classes: The names of the training data's classes, by field.
        """
        has_names = hasattr(self.model, "with_classes")
        return self.clone(model=self.model.with_classes(classes)) if has_names else self

    @nn.nowrap
    def _peft_adapters(self, params: Any) -> dict[str, Any]:
        """PEFT has none on a layer that it saves whole. Those are merged in."""
        whole = _whole_layers(self.model)
        return _adapters_in({name: x for name, x in params.items() if name not in whole})

    @nn.nowrap
    def export_weights_name(self, layout: str) -> str:
        """Returns the name of the file for the exported tensors.

        Args:
            layout: One of `export_layouts`.
        """
        return _peft.WEIGHTS if layout == "peft" else "model.safetensors"

    @nn.nowrap
    def export_files(self, layout: str) -> dict[str, str | bytes]:
        """Returns the contents of the files to export beside the tensors, by name.

        Args:
            layout: One of `export_layouts`.
        """
        if layout == "peft":
            inputs = getattr(self.model, "example_input", np.zeros((1, 1), np.int32))
            with set_train_property(False):
                params = jax.eval_shape(self.clone().init, jax.random.key(0), inputs)["params"]
            modules = _peft.modules_of(self._peft_adapters(params), self.model.hub_modules)
            config = _peft.to_config(modules, self.rank, self.alpha)
            config |= getattr(self.model, "peft_config", {})
            return {_peft.CONFIG: json.dumps(config, indent=2) + "\n"}
        if layout == "adapters":
            settings = {"layers": self.layers, "rank": self.rank, "alpha": self.alpha}
            return {"lora.json": json.dumps(settings, indent=2) + "\n"}
        has_files = layout != "merged" and hasattr(self.model, "export_files")
        return self.model.export_files(layout) if has_files else {}

    @nn.nowrap
    def import_params(self, tensors: Any, layout: str, folder: pathlib.Path) -> dict[str, Any]:
        """Renames exported tensors to this module's dotted paths.

        Args:
            tensors: NumPy arrays by their names in the file.
            layout: One of `export_layouts`. For "peft", use `from_peft` instead.
            folder: Where they came from, with the layout's other files.
        """
        if layout == "peft":
            raise UserError("PEFT's adapters are loaded by kd.nn.Lora.from_peft(model, source).")
        if layout not in _OWN_LAYOUTS:
            return self.model.import_params(tensors, layout, folder)
        if layout == "adapters":
            alpha = read_json(folder / "lora.json").get("alpha")
            if alpha != self.alpha:
                raise UserError(f"Its adapters need Lora.alpha={alpha}, not {self.alpha}.")
        return tensors


class PeftLora(Lora, Preloaded):
    """A `Lora` that brings its adapters. `Lora.from_peft` makes one."""

    adapters: _peft.Adapters | None = None

    @nn.nowrap
    def load_variables(self, specs: Any) -> dict[str, Any]:
        assert self.adapters is not None
        params = specs["params"]
        wanted = _adapters_in(params) | _by_path({x: params[x] for x in _whole_layers(self.model)})
        with located(f"Cannot load {self.adapters.source}"):
            adapters = self.adapters.load(wanted, self.model.hub_modules)
        return {"params": traverse_util.unflatten_dict(adapters, sep=".")}


def _whole_layers(model: nn.Module) -> list[str]:
    """Those that PEFT's file holds in full, such as a classifier's head."""
    return getattr(model, "peft_config", {}).get("modules_to_save") or []


def _adapters_in(params: Any) -> dict[str, Any]:
    return {path: x for path, x in _by_path(params).items() if is_adapter(path)}


def _by_path(params: Any) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep=".")
