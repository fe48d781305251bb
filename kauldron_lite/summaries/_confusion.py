"""A picture of which classes are taken for which."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import flax.struct
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite.metrics import arrays

_MAX_CLASSES = 100
_SUMMED_AXES = {"true": 1, "pred": 0, "all": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfusionMatrix(metrics.Metric):
    """Draws a confusion matrix: a row for each true class and a column for each predicted one.

    It takes up to 100 classes. Labels that are out of range and NaN logits are counted in a note.

    Attributes:
        logits: The key of the scores `[..., classes]`.
        labels: The key of the integer labels, `[...]` or `[..., 1]`.
        sample_weight: The key of a mask or of weights.
        normalize: Shows fractions of each row ("true"), each column ("pred") or the total ("all").
            None shows counts.
        precision: The number of decimals, unless all entries are integers.
        class_names: The labels of the rows and columns; by default their numbers.
    """

    logits: kontext.Key = kontext.REQUIRED
    labels: kontext.Key = kontext.REQUIRED
    sample_weight: kontext.Key | None = None
    normalize: Literal["true", "pred", "all"] | None = None
    precision: int = 2
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        require_count("ConfusionMatrix.precision", self.precision, least=0)
        if self.normalize not in (None, *_SUMMED_AXES):
            choices = suggest(self.normalize, _SUMMED_AXES)
            raise UserError(f"ConfusionMatrix cannot normalize by {self.normalize!r}. {choices}")

    @flax.struct.dataclass
    class State(metrics.AutoState["ConfusionMatrix"]):
        counts: Any = metrics.sum_field()
        strays: Any = metrics.sum_field()  # The weight of labels or logits that name no class.

        def matrix(self) -> np.ndarray:
            """The numbers in the picture."""
            counts, normalize = np.asarray(self.counts, np.float64), self.parent.normalize
            if normalize is None:
                return counts
            return arrays.ratio(counts, counts.sum(_SUMMED_AXES[normalize], keepdims=True))

        def compute(self) -> np.ndarray:
            names = self.parent.class_names
            names = [str(name) for name in (range(len(self.counts)) if names is None else names)]
            note = f"Unknown or NaN: {self.strays:g}" if self.strays else ""
            return _draw(self.matrix(), names, self.parent.precision, note)[None]

    def get_state(self, logits: Any, labels: Any, sample_weight: Any = None) -> State:
        logits = arrays.as_array(logits)
        labels, size = arrays.class_labels(labels, logits.shape), logits.shape[-1]
        arrays.require_classes(logits, "the two logits [0, x]")
        if size > _MAX_CLASSES:
            raise arrays.InputError(f"At most {_MAX_CLASSES} classes can be drawn, not {size}.")
        if self.class_names is not None and len(self.class_names) != size:
            raise arrays.InputError(f"There are {len(self.class_names)} names for {size} classes.")
        weights = arrays.align_mask(1 if sample_weight is None else sample_weight, labels.shape)
        rows = jnp.where((labels >= 0) & (labels < size), labels, size)
        columns = jnp.where(arrays.has_top(logits), logits.argmax(-1, keepdims=True), size)
        counts = jnp.zeros((size + 1, size + 1)).at[rows, columns].add(weights)
        strays = counts[size].sum() + counts[:size, size].sum()
        return self.State(counts=counts[:size, :size], strays=strays)


def _draw(matrix: np.ndarray, names: list[str], precision: int, note: str) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(14 if len(names) <= 30 else 9)
    decimals = precision if (matrix % 1).any() else 0
    texts = {index: f"{value:.{decimals}f}" for index, value in np.ndenumerate(matrix)}
    cell = int(max(map(font.getlength, ["000", *texts.values()]))) + 10
    margin = int(max(map(font.getlength, names))) + 36
    size = margin + cell * len(names) + 28

    image = Image.new("RGB", (size, size), "white")

    # The names of the columns, and the heading of the rows, are written with the page turned.
    draw = ImageDraw.Draw(image)
    centers = [margin + cell * (i + 0.5) for i in range(len(names))]
    middle = (centers[0] + centers[-1]) / 2
    draw.text((size - middle, 14), "True", "black", font, "mm")
    for name, center in zip(names, centers, strict=True):
        draw.text((size - margin + 6, center), name, "black", font, "lm")
    image = image.rotate(90)

    draw = ImageDraw.Draw(image)
    draw.text((middle, 14), "Predicted", "black", font, "mm")
    draw.text((4, size - 14), note, "red", font, "lm")
    for name, center in zip(names, centers, strict=True):
        draw.text((margin - 6, center), name, "black", font, "rm")
    shades = np.sqrt(np.nan_to_num(arrays.ratio(matrix, matrix.max())).clip(0, 1))
    for (row, column), text in texts.items():
        x, y, shade, half = centers[column], centers[row], shades[row, column], cell / 2
        color = tuple(round(247 + shade * (dark - 247)) for dark in (8, 60, 130))
        draw.rectangle((x - half, y - half, x + half, y + half), color, "white")
        ink = "white" if shade > 0.55 else "black" if shade else "darkgray"
        draw.text((x, y), text, ink, font, "mm")
    return np.asarray(image, np.float32) / 255
