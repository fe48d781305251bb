"""Pictures of the examples that a classifier gets most wrong."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import require_count, require_positive, require_within
from kauldron_lite.metrics import arrays

_WIDTH, _LINE = 224, 18  # Of a picture, and the height of a line of its caption


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowMistakes(metrics.Metric):
    """Logs the misclassified images whose true class the model finds least likely.

    A caption under each gives the true and the predicted class, with their probabilities.

    Attributes:
        images: The key of `[batch, h, w, 1 or 3]`: uint8, or floats from 0 to 1.
        logits: The key of the scores `[batch, classes]`.
        labels: The key of the integer labels.
        num_images: The most images to log.
        class_names: The names for the captions. None shows the classes' numbers.
        mean: What was subtracted from float images to normalise them: a number, or one for each
            channel.
        std: What they were then divided by.
    """

    images: kontext.Key = kontext.REQUIRED
    logits: kontext.Key = kontext.REQUIRED
    labels: kontext.Key = kontext.REQUIRED
    num_images: int = 8
    class_names: Sequence[str] | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        require_count("ShowMistakes.num_images", self.num_images)
        for mean in np.ravel(self.mean).tolist():
            require_within("ShowMistakes.mean", mean)
        for std in np.ravel(self.std).tolist():
            require_positive("ShowMistakes.std", std)

    @flax.struct.dataclass
    class State(metrics.AutoState["ShowMistakes"]):
        ranks: Any = metrics.concat_field()  # The lowest is the worst; infinite if it is right.
        images: Any = metrics.concat_field()
        classes: Any = metrics.concat_field()  # [n, 2]: the true and the predicted one
        chances: Any = metrics.concat_field()  # Of those two

        def merge(self, other: Self) -> Self:
            both = super().merge(other).finalize()
            return self if both.ranks is None else both.worst(both.parent.num_images)

        def worst(self, count: int) -> Self:
            rows = self.ranks.argsort(stable=True)[:count]
            return jax.tree.map(lambda x: x[rows], self)

        def compute(self) -> np.ndarray:
            seen, names = super().compute(), self.parent.class_names
            pictures = []
            for row in [] if seen.ranks is None else np.flatnonzero(seen.ranks < np.inf):
                lines = zip(
                    ("True", "Predicted"), seen.classes[row], seen.chances[row], strict=True
                )
                caption = [
                    f"{title}, {chance:.0%}: {dict(enumerate(names or ())).get(number, number)}"
                    for title, number, chance in lines
                ]
                pictures.append(_draw(seen.images[row], caption))
            return np.stack(pictures or [_draw(np.full((1, 8, 1), 255, np.uint8), ["No mistakes"])])

    def get_state(self, images: Any, logits: Any, labels: Any) -> State:
        images, logits = arrays.as_array(images), arrays.as_float(logits)
        labels, count = arrays.class_labels(labels, logits.shape), logits.shape[-1]
        arrays.require_classes(logits, "the two logits [0, x]")
        if (
            images.ndim != 4
            or images.shape[-1] not in (1, 3)
            or logits.shape[:-1] != images.shape[:1]
        ):
            raise arrays.InputError("It takes images [b, h, w, 1 or 3] and logits [b, classes].")
        if self.class_names is not None and len(self.class_names) != count:
            raise arrays.InputError(f"There are {len(self.class_names)} names for {count} classes.")
        if not {np.size(self.mean), np.size(self.std)} <= {1, images.shape[-1]}:
            raise arrays.InputError("mean and std must be one number, or one for each channel.")
        if images.dtype != jnp.uint8:
            images = images * np.array(self.std, "f") + np.array(self.mean, "f")
            images = jnp.round(255 * jnp.nan_to_num(images).clip(0, 1)).astype(jnp.uint8)
        classes = jnp.hstack([labels, logits.argmax(-1, keepdims=True)])
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), classes, -1, mode="clip")
        log_probs = arrays.nan_outside_classes(log_probs, classes, count)
        ranks = jnp.where(classes[:, 0] == classes[:, 1], jnp.inf, log_probs[:, 0])
        ranks = jnp.where(jnp.isnan(log_probs[:, 0]), -jnp.inf, ranks)
        return self.State(ranks, images, classes, jnp.exp(log_probs)).worst(self.num_images)


def _draw(pixels: np.ndarray, caption: list[str]) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    height = max(round(_WIDTH * pixels.shape[0] / pixels.shape[1]), 1)
    photo = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    page = Image.new("RGB", (_WIDTH + 8, height + 2 * _LINE + 12), "white")
    page.paste(photo.resize((_WIDTH, height)), (4, 4))
    for index, line in enumerate(caption):
        place = 4, height + 8 + index * _LINE
        ImageDraw.Draw(page).text(place, line, "black", ImageFont.load_default(14))
    return np.asarray(page, np.float32) / 255
