import functools

import jax
import numpy as np
import pytest

from kauldron_lite import summaries
from kauldron_lite._errors import UserError

# Image i is all of the shade 10 i. Class 0 is true, so those with a positive margin are mistakes.
MARGINS = np.array([1.0, -2, 5, 3, -1, 2])
IMAGES = np.broadcast_to(10 * np.arange(6, dtype=np.uint8)[:, None, None, None], (6, 4, 4, 1))
ARRAYS = {"images": IMAGES, "logits": np.c_[0 * MARGINS, MARGINS], "labels": np.zeros(6, int)}


def shown(summary, **changes):
    """Of two batches."""
    get_state = jax.jit(summary.get_state)
    states = [get_state(**{k: x[i::2] for k, x in (ARRAYS | changes).items()}) for i in (0, 1)]
    return functools.reduce(lambda a, b: a.merge(b), jax.device_get(states), summary.empty())


def numbers(state):
    return np.round(state.finalize().compute()[:, 20, 20, 0] * 25.5).tolist()


def test_the_worst_mistakes_of_all_batches_come_first():
    state = shown(summaries.ShowMistakes(num_images=3))
    assert numbers(state) == [2, 3, 5] and len(state.images) == 3
    np.testing.assert_allclose(state.chances[:, 0], 1 / (1 + np.exp([5, 3, 2])), 1e-5)


def test_normalised_images_are_restored_and_no_right_answer_is_shown():
    summary = summaries.ShowMistakes(mean=0.4, std=[0.2], class_names=["a", "b"])
    floats = (IMAGES / 255 - 0.4) / 0.2
    assert numbers(shown(summary, images=floats)) == [2, 3, 5, 0]
    assert numbers(shown(summary, images=floats, labels=np.array([1, 0, 1, 1, 7, 1]))) == [4]
    (note,) = shown(summary, images=floats, labels=1 * (MARGINS > 0)).finalize().compute()
    assert note.mean() > 0.9


def test_bad_input():
    with pytest.raises(UserError, match="1 names for 2 classes"):
        shown(summaries.ShowMistakes(class_names=["a"]))
    with pytest.raises(UserError, match=r"images \[b, h, w, 1 or 3\]"):
        shown(summaries.ShowMistakes(), images=IMAGES[..., 0])
