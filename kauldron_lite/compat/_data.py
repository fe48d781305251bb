"""Kauldron's pipelines where they take other arguments than ours."""

import dataclasses
import importlib.util
import logging
from typing import Any

from kauldron_lite import data
from kauldron_lite._errors import UserError

_log = logging.getLogger(__name__)


def register_with_grain() -> None:
    """Lets Grain's `apply` and `DataLoader` take our transforms, as they take Kauldron's."""
    if importlib.util.find_spec("grain"):
        kinds = importlib.import_module("grain").transforms
        kinds.Map.register(data.MapTransform)
        kinds.RandomMap.register(data.RandomMapTransform)
        kinds.Filter.register(data.FilterTransform)


@dataclasses.dataclass(frozen=True, eq=False)
class Mix(data.py.Mix):
    """As in Kauldron, only the mixture's own `num_epochs` counts. Ours refuses one on a part."""

    def __post_init__(self) -> None:
        parts = list(self.datasets or ())
        for number, ds in enumerate(parts):
            if (epochs := getattr(ds, "num_epochs", None)) not in (None, self.num_epochs):
                _log.warning(
                    "num_epochs=%s on Mix.datasets[%s] has no effect, as in Kauldron. Set it on "
                    "the Mix.",
                    *(epochs, number),
                )
                parts[number] = ds.replace(num_epochs=None)
                object.__setattr__(self, "datasets", tuple(parts))
        super().__post_init__()


@dataclasses.dataclass(frozen=True, eq=False)
class Tfds(data.py.Tfds):
    """`kd.data.tf.Tfds` on Grain. Its transforms get NumPy arrays.

    Attributes:
        cache, prefetch_size, tf_data_options: They tune TensorFlow's reading, and have no effect.
        shard_drop_remainder: No effect: the hosts share each batch, not the data set.
        checkpoint: The position in the data is always saved, so it cannot be False.
    """

    _: dataclasses.KW_ONLY
    shuffle: bool = True
    cache: bool = False  # type: ignore[assignment]
    prefetch_size: int | None = None
    tf_data_options: Any = None
    shard_drop_remainder: bool = True
    checkpoint: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checkpoint is False:
            raise UserError("The data's position is always saved. Remove checkpoint=False.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resize(data.ElementWiseTransform):
    """`kd.data.tf.Resize`. "AUTO" is "nearest" for integers and "area" for floats."""

    height: int
    width: int
    method: str = "AUTO"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resize("nearest")  # Refuses a bad size or method now.

    def map_element(self, element: Any) -> Any:
        return self._resize("nearest" if element.dtype.kind in "biu" else "area").map_element(
            element
        )

    def _resize(self, auto: str) -> data.Resize:
        size, method = (self.height, self.width), auto if self.method == "AUTO" else self.method
        return data.Resize(key=self.key, size=size, method=method, antialias=False)
