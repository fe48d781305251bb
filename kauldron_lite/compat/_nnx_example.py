"""The model that Kauldron's NNX example imports from Kauldron."""

import dataclasses
from typing import Any

from flax import nnx

from kauldron_lite import kontext
from kauldron_lite.contrib import knnx


@dataclasses.dataclass(kw_only=True, eq=False)
class SimpleKdNnxModule(knnx.KdNnxModule):
    """A classifier of one hidden layer, half of which is dropped in training."""

    input_dim: int = 3
    hdim: int = 128
    output_dim: int = 1000
    image: kontext.Key = "batch.image"

    def setup(self, rngs: nnx.Rngs) -> None:
        hidden = nnx.Linear(self.input_dim, self.hdim, rngs=rngs)
        self.backbone = nnx.Dict(lin=hidden, dropout=nnx.Dropout(0.5, rngs=rngs))
        self.proj = nnx.Linear(self.hdim, self.output_dim, rngs=rngs)

    def __call__(self, image: Any) -> Any:
        return self.proj(nnx.relu(self.backbone["dropout"](self.backbone["lin"](image))))
