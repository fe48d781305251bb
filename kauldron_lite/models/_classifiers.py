"""The two smallest classifiers."""

from collections.abc import Callable, Sequence

import einops
import jax
from flax import linen as nn

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_sizes, require_within
from kauldron_lite.nn import Dropout


class Mlp(nn.Module):
    """A multilayer perceptron that classifies flattened examples, and returns `preds.logits`.

    Attributes:
        hidden_sizes: The width of each hidden layer. They are named `hidden_0`, `hidden_1` and so
            on.
        num_classes: The width of the last layer, `head`.
        activation: Applied after each hidden layer.
        dropout: The dropout rate after each activation.
        inputs: The key of the input.

    Examples:
        >>> model = Mlp(hidden_sizes=[32], num_classes=10, inputs="batch.image")
        >>> images = jax.ShapeDtypeStruct((4, 8, 8, 1), "float32")
        >>> list(jax.eval_shape(model.init, jax.random.key(0), images)["params"])
        ['head', 'hidden_0']
    """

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
        """Returns `{"logits": [batch, num_classes]}`.

        Args:
            inputs: An array `[batch, ...]`.
        """
        x = einops.rearrange(inputs, "b ... -> b (...)")
        for index, size in enumerate(self.hidden_sizes):
            x = self.activation(nn.Dense(size, name=f"hidden_{index}")(x))
            x = Dropout(self.dropout)(x) if self.dropout else x
        return {"logits": nn.Dense(self.num_classes, name="head")(x)}


class ConvNet(nn.Module):
    """A small convolutional image classifier that returns `preds.logits`.

    Each stage is a 3×3 convolution, a ReLU and 2×2 average pooling. An `Mlp` follows the last.

    Attributes:
        channels: The output channels of each stage.
        hidden_sizes: The width of each hidden layer of the MLP.
        num_classes: The number of logits.
        dropout: The dropout rate in the MLP.
        image: The key of the images.
    """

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
        """Returns `{"logits": [batch, num_classes]}`.

        Args:
            image: Floats `[batch, height, width, channels]`.
        """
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
