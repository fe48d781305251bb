"""Low-rank adapters on the dense layers of a model that knows nothing of them."""

import inspect
import json
import logging
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from kauldron_lite._errors import UserError, require_count, require_positive, suggest
from kauldron_lite._hub import read_json
from kauldron_lite.nn import Wrapper, is_adapter

_log = logging.getLogger(__name__)
_DENSE_CALLS = (inspect.unwrap(nn.Dense.__call__), inspect.unwrap(nn.DenseGeneral.__call__))
_OWN_LAYOUTS = ("adapters", "merged")

# Part of JAX's cache keys, so that an `nn.jit` layer reuses no trace made without these adapters.
_active = jax.make_user_context(default_value=None)


class Lora(Wrapper):
    """`model`, where each chosen dense layer adds `alpha / rank × x @ a @ b` to its output.

    The model's weights keep their paths, and a layer's adapter is under its `lora`. To train the
    adapters alone, use `kd.optim.partial_updates(optimizer, mask=kd.optim.select("lora"))`.

    Attributes:
        model: Its keys are the wrapper's.
        layers: A regular expression for the whole dotted path of a `Dense` or `DenseGeneral`.
    """

    layers: str
    rank: int = 8
    alpha: float = 16.0

    def __post_init__(self) -> None:
        require_count("Lora.rank", self.rank)
        require_positive("Lora.alpha", self.alpha)
        try:
            re.compile(self.layers)
        except (re.error, TypeError):
            raise UserError(f"Lora.layers is no regular expression: {self.layers!r}.") from None
        super().__post_init__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model.copy(parent=self.scope.rewound())  # type: ignore[union-attr]
        with _active((self.layers, self.rank, self.alpha)), nn.intercept_methods(self._adapt):
            output = model(*args, **kwargs)
        paths = _by_path(self.variables.get("params", {}))
        if not any(map(is_adapter, paths)):
            layers = [path.removesuffix(".kernel") for path in paths if path.endswith(".kernel")]
            raise UserError(
                f"Lora.layers={self.layers!r} matches the whole path of no Dense or DenseGeneral "
                f"layer. {suggest(self.layers, layers)}"
            )
        return output

    @nn.nowrap
    def _adapt(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        # Only Flax's own method is sure to be the product that an adapter can be merged into.
        if context.orig_method.func not in _DENSE_CALLS or getattr(layer, "batch_dims", False):
            return output
        if not re.fullmatch(self.layers, path := ".".join(layer.path[len(self.path) :])):
            return output
        x = args[0] if args else kwargs["inputs"]
        axes = sorted(np.ravel(getattr(layer, "axis", -1)) % x.ndim)
        x = jax.lax.collapse(jnp.moveaxis(x, axes, range(-len(axes), 0)), x.ndim - len(axes))
        if layer.is_initializing() and not layer.has_variable("params", "lora"):
            a = nn.initializers.lecun_normal()(layer.make_rng("params"), (x.shape[-1], self.rank))
            b = jnp.zeros((self.rank, np.prod(layer.features)))
            layer.put_variable("params", "lora", {"a": a, "b": b})
        if not layer.has_variable("params", "lora"):
            raise UserError(f"The weights have no adapter for {path}. They must be this Lora's.")
        a, b = (layer.get_variable("params", "lora")[name].astype(output.dtype) for name in "ab")
        low_rank = x.astype(output.dtype) @ a * (self.alpha / a.shape[-1])
        return output + (low_rank @ b).reshape(output.shape)

    @nn.nowrap
    def merge(self, params: Any) -> dict[str, Any]:
        """Weights for `model` alone, with each adapter added to its kernel."""
        flat = traverse_util.flatten_dict(jax.tree.map(np.asarray, params))
        lost = whole = 0.0
        for layer in [path[:-2] for path in flat if path[-2:] == ("lora", "a")]:
            a, b = (flat.pop((*layer, "lora", name)).astype(np.float32) for name in "ab")
            kernel = flat[*layer, "kernel"]
            change = self.alpha / a.shape[-1] * (a @ b).reshape(kernel.shape)
            flat[*layer, "kernel"] = (kernel + change).astype(kernel.dtype)
            lost += np.square(flat[*layer, "kernel"].astype(float) - kernel - change).sum()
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
        """The adapters alone, the merged weights, and those in any layout of the model's."""
        return (*_OWN_LAYOUTS, *getattr(self.model, "export_layouts", ()))

    @nn.nowrap
    def export_params(self, params: Any, layout: str) -> dict[str, np.ndarray]:
        """The tensors of a layout, by name."""
        if layout == "adapters":
            return {path: np.asarray(x) for path, x in _by_path(params).items() if is_adapter(path)}
        merged = self.merge(params)
        return _by_path(merged) if layout == "merged" else self.model.export_params(merged, layout)

    @nn.nowrap
    def export_files(self, layout: str) -> dict[str, str]:
        """The text files of a layout, by name."""
        if layout == "adapters":
            settings = {"layers": self.layers, "rank": self.rank, "alpha": self.alpha}
            return {"lora.json": json.dumps(settings, indent=2) + "\n"}
        has_files = layout != "merged" and hasattr(self.model, "export_files")
        return self.model.export_files(layout) if has_files else {}

    @nn.nowrap
    def import_params(self, tensors: Any, layout: str, folder: pathlib.Path) -> dict[str, Any]:
        """The tensors of a layout, by dotted path."""
        if layout not in _OWN_LAYOUTS:
            return self.model.import_params(tensors, layout, folder)
        if layout == "adapters":
            alpha = read_json(folder / "lora.json").get("alpha")
            if alpha != self.alpha:
                raise UserError(f"Its adapters need Lora.alpha={alpha}, not {self.alpha}.")
        return tensors


def _by_path(params: Any) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep=".")
