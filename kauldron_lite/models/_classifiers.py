"""The two smallest classifiers."""

from collections.abc import Callable, Sequence

import einops
import jax
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_sizes, require_within
from kauldron_lite.nn import Dropout


class Mlp(nn.Module):
    """Flattens each example, then applies `hidden_0`, `hidden_1`… and `head`, giving `logits`."""

    hidden_sizes: Sequence[int] = (256, 256)
    num_classes: int = 10
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dropout: float = 0.0
    inputs: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        require_sizes(self, "hidden_sizes", "num_classes")
        require_within("Mlp.dropout", self.dropout, 0, 1)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: jax.Array) -> dict[str, jax.Array]:
        x = einops.rearrange(inputs, "b ... -> b (...)")
        for index, size in enumerate(self.hidden_sizes):
            x = self.activation(nn.Dense(size, name=f"hidden_{index}")(x))
            x = Dropout(self.dropout)(x) if self.dropout else x
        return {"logits": nn.Dense(self.num_classes, name="head")(x)}


class ConvNet(nn.Module):
    """For each of `channels` a 3×3 convolution and 2×2 average pooling, then an `Mlp`."""

    channels: Sequence[int] = (32, 64)
    hidden_sizes: Sequence[int] = (256,)
    num_classes: int = 10
    dropout: float = 0.0
    image: kontext.Key = kontext.REQUIRED

    def __post_init__(self) -> None:
        require_sizes(self, "channels", "hidden_sizes", "num_classes")
        require_within("ConvNet.dropout", self.dropout, 0, 1)
        super().__post_init__()

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        if image.ndim != 4 or min(image.shape[1:3]) < 2 ** len(self.channels):
            raise UserError(
                f"ConvNet needs images [batch, height, width, channels] with sides of "
                f"{2 ** len(self.channels)} or more, not {list(image.shape)}."
            )
        x = image
        for index, size in enumerate(self.channels):
            x = nn.relu(nn.Conv(size, (3, 3), name=f"conv_{index}")(x))
            x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        return Mlp(self.hidden_sizes, self.num_classes, dropout=self.dropout, name="mlp")(x)
