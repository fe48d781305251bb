"""What the pretrained image models share: the input, the head, and the way to and from the Hub."""

import dataclasses
import logging
import pathlib
import re
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, brief, require_count
from kauldron_lite.models._block import split_by_row
from kauldron_lite.models._hub_config import IMAGE_FAMILIES
from kauldron_lite.models._hub_model import HubModel
from kauldron_lite.models._kernels import compute_dtype
from kauldron_lite.models._preprocessing import read_preprocessing
from kauldron_lite.models._tensors import Tensors, pytorch_axes
from kauldron_lite.nn import is_adapter

_log = logging.getLogger(__name__)
_HEAD = "classifier"
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# No classifier of `transformers` reads these.
_UNUSED = re.compile(r"(vit\.)?pooler\.dense\.(weight|bias)|.*\.num_batches_tracked")


class ImageModel(HubModel):
    """Classifies or describes images. `kd.nn.from_pretrained` makes one, and describes its fields.

    Its layers are `embeddings`, `layer_0`, `layer_1`... and `classifier`.

    Attributes:
        num_classes: None if it has no head.
        class_names: Those of the head, if they are known.
    """

    options: Any
    num_classes: int | None = None
    class_names: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    has_new_head: bool = False
    param_dtype: str = "float32"
    image: kontext.Key = kontext.REQUIRED

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        """The last `hidden` states, the `features` that a head reads, and any head's `logits`."""
        self._check(image)
        hidden, features = self._encode(split_by_row(image), compute_dtype() or jnp.float32)
        preds = {"hidden": hidden, "features": features}
        if self.num_classes is None:
            return preds
        init = nn.initializers.normal(0.1 * features.shape[-1] ** -0.5)  # Nearly undecided
        head = nn.Dense(
            self.num_classes, param_dtype=self.param_dtype, kernel_init=init, name=_HEAD
        )
        return preds | {"logits": head(features)}

    @nn.nowrap
    def _encode(self, image: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """The hidden states and the features as float32, from products in `dtype`."""
        raise NotImplementedError

    @nn.nowrap
    def _hub_path(self, path: str) -> str:
        """A dotted path below the head, with its layers named as in the Hub's files."""
        raise NotImplementedError

    @nn.nowrap
    def _check(self, image: Any) -> None:
        channels, is_float = self.options.channels, jnp.issubdtype(image.dtype, jnp.floating)
        if image.ndim == 4 and image.shape[-1] == channels and is_float:
            return
        hint = "" if is_float else " Scale it from 0 to 1, then by image_mean and image_std."
        if image.ndim == 4 and image.shape[1] == channels != image.shape[-1]:
            hint += " Move the channels last: 'b c h w -> b h w c'."
        raise UserError(
            f"{self.origin.source} takes normalised floats [batch, height, width, {channels}], "
            f"not {image.dtype}{list(image.shape)}.{hint}"
        )

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width of the images that the source's own preprocessing makes."""
        return read_preprocessing(self.origin).size

    @property
    def image_mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel of an image from 0 to 1."""
        return read_preprocessing(self.origin).mean

    @property
    def image_std(self) -> tuple[float, ...]:
        """What each channel is then divided by."""
        return read_preprocessing(self.origin).std

    @property
    def example_input(self) -> jax.ShapeDtypeStruct:
        """The least from which `init` can tell the shapes of the weights."""
        return jax.ShapeDtypeStruct((1, *self.options.patch, self.options.channels), jnp.float32)

    @nn.nowrap
    def _variables_in(self, tensors: Tensors, specs: Any) -> dict[str, Any]:
        return self._load(tensors, specs, skips_head=self.has_new_head)

    @nn.nowrap
    def import_params(self, tensors: Any, layout: str, folder: pathlib.Path) -> dict[str, Any]:
        """The weights and statistics in another folder, by dotted path."""
        specs = nn.unbox(jax.eval_shape(self.clone().init, jax.random.key(0), self.example_input))
        found = self._load(Tensors.of_model(folder), specs, skips_head=False)
        return traverse_util.flatten_dict(found.pop("params") | {"collections": found}, sep=".")

    @nn.nowrap
    def _load(self, tensors: Tensors, specs: Any, *, skips_head: bool) -> dict[str, Any]:
        def is_wanted(name: str) -> bool:
            is_skipped = skips_head and name.startswith(f"{_HEAD}.")
            return not (is_skipped or is_adapter(name) or _UNUSED.fullmatch(name))

        root = f"{self.origin.config['model_type']}."
        entries = tensors.entries.items()
        tensors = Tensors({name.removeprefix(root): x for name, x in entries if is_wanted(name)})
        flat = traverse_util.flatten_dict(specs, sep=".")
        paths = {key: key.partition(".")[2] for key in flat}  # Less the collection
        names = {key: self._tensor_name(x) for key, x in paths.items() if is_wanted(x)}
        tensors.require_exactly(names.values())
        arrays = {
            key: tensors.array(
                [name], flat[key], is_stacked=False, transpose=key.endswith("kernel")
            )
            for key, name in names.items()
        }
        return traverse_util.unflatten_dict(arrays, sep=".")

    @nn.nowrap
    def _tensor_name(self, path: str) -> str:
        """As in the file of a model with no head."""
        layer, _, leaf = self._hub_path(path).rpartition(".")
        return f"{layer}.{_LEAVES.get(leaf, leaf)}"

    @nn.nowrap
    def _rooted(self, name: str) -> str:
        """A classifier of `transformers` keeps all but its head under the family's name."""
        is_top = self.num_classes is None or name.startswith(_HEAD)
        return name if is_top else f"{self.origin.config['model_type']}.{name}"

    @nn.nowrap
    def export_params(self, params: Any, layout: str) -> dict[str, np.ndarray]:
        """The tensors of the family's classifier in `transformers`, or of its plain encoder."""
        return {
            self._rooted(self._tensor_name(path)): (
                np.transpose(x, pytorch_axes(x.ndim)) if path.endswith("kernel") else np.asarray(x)
            )
            for path, x in traverse_util.flatten_dict(params, sep=".").items()
        }

    @nn.nowrap
    def export_collections(self, collections: Any, layout: str) -> dict[str, np.ndarray]:
        """The batch statistics, each with the counter that PyTorch keeps beside it."""
        tensors = self.export_params(collections.get("batch_stats", {}), layout)
        layers = {name.rpartition(".")[0] for name in tensors}
        return tensors | {f"{x}.num_batches_tracked": np.zeros((), np.int64) for x in layers}

    @nn.nowrap
    def with_classes(self, classes: Mapping[str, Any]) -> Self:
        """With its head's classes named after the field of the training data that has as many."""
        fits = {field: x for field, x in classes.items() if len(x) == self.num_classes}
        if "label" in fits or len(fits) == 1:
            return self.clone(class_names=tuple(map(str, fits.get("label") or fits.popitem()[1])))
        if classes and self.num_classes:
            sizes = {field: len(x) for field, x in classes.items()}
            message = "The export has no names from the data: the head has %d classes, the data %s."
            _log.warning(message, self.num_classes, sizes)
        return self

    @nn.nowrap
    def export_files(self, layout: str) -> dict[str, str | bytes]:
        """The config with the head's classes, and the source's preprocessing."""
        if self.num_classes is None:
            return self.origin.files(self.param_dtype)
        config = self.origin.config
        names = self.class_names or _numbered(self.num_classes)
        stale = {"num_labels": self.num_classes, "problem_type": None}
        return self.origin.files(
            self.param_dtype,
            architectures=[f"{IMAGE_FAMILIES[config['model_type']]}ForImageClassification"],
            id2label=dict(enumerate(names)),
            label2id={name: index for index, name in enumerate(names)},
            **{key: x for key, x in stale.items() if self.has_new_head and key in config},
        )


def classes_in(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The classes of a checkpoint's head, or none if its config does not speak of one."""
    labels, architectures = config.get("id2label"), config.get("architectures")
    has_head = labels or config.get("num_labels")
    if not (architectures[0].endswith("Classification") if architectures else has_head):
        return ()
    if not labels:
        require_count("num_labels", count := config.get("num_labels", 2))
        return _numbered(count)
    return class_names_in(labels)


def class_names_in(labels: Any) -> tuple[str, ...]:
    """The names in an `id2label`, in order."""
    by_text = {str(k): x for k, x in labels.items()} if isinstance(labels, Mapping) else {}
    if not by_text or set(by_text) != set(map(str, range(len(by_text)))):
        raise UserError(f"id2label must name the classes 0, 1, 2..., not be {brief(labels)}.")
    return tuple(str(by_text[str(index)]) for index in range(len(by_text)))


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))
