"""Smoothed, weighted and mixed labels, and a teacher's logits."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.metrics import log_loss

from kauldron_lite import losses
from kauldron_lite._errors import UserError

Xent = losses.SoftmaxCrossEntropyWithIntLabels
RNG = np.random.default_rng(0)
LOGITS, TEACHER = RNG.normal(0, 2, (2, 6, 3))
LABELS, MIXED = np.array([0, 1, 2, 2, 2, 1]), RNG.dirichlet(np.ones(3), 6)
WEIGHTS, MASK = np.array([0.5, 1.0, 3.0]), np.array([1, 1, 0, 0.5, 1, 1])


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("labels", [LABELS, MIXED])
def test_the_loss_of_two_batches_is_that_of_a_loop(smoothing, weights, labels):
    total = count = 0.0
    for logits, label, kept in zip(LOGITS, labels, MASK, strict=True):
        for index, log_prob in enumerate(special.log_softmax(logits)):
            share = label[index] if label.ndim else label == index
            weight = kept * (1 if weights is None else weights[index])
            total -= weight * ((1 - smoothing) * share + smoothing / 3) * log_prob
            count += weight * share
    for normalize_by, expected in ("mask", total / count), ("values", total / 6):
        loss = Xent(label_smoothing=smoothing, class_weights=weights, normalize_by=normalize_by)
        halves = [loss.get_state(LOGITS[i::2], labels[i::2], mask=MASK[i::2]) for i in (0, 1)]
        first, second = jax.device_get(halves)
        assert first.merge(second).compute() == pytest.approx(expected, 1e-5)


def test_class_weights_are_scikit_learns_sample_weights():
    expected = log_loss(LABELS, special.softmax(LOGITS, -1), sample_weight=WEIGHTS[LABELS])
    assert Xent(class_weights=WEIGHTS)(logits=LOGITS, labels=LABELS) == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize("labels", [np.r_[-100, LABELS[1:]], np.r_[np.ones((1, 3)), MIXED[1:]]])
def test_a_bad_label_gives_nan_and_masked_out_it_reaches_no_gradient(labels):
    loss = Xent(label_smoothing=0.1, class_weights=WEIGHTS)
    assert np.isnan(loss(logits=LOGITS, labels=labels))
    logits = np.r_[np.full((1, 3), np.nan), LOGITS[1:]]
    grads = jax.jit(jax.grad(lambda x: loss(logits=x, labels=labels, mask=np.arange(6) > 0)))(
        logits
    )
    assert not grads[0].any() and (np.abs(grads[1:]) > 0).all()


def test_a_subclass_with_its_own_class_weights_is_not_weighted_twice():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Weighted(Xent):
        class_weights: tuple = tuple(WEIGHTS)

        def get_values(self, logits, labels):
            return super().get_values(logits, labels) * np.array(self.class_weights)[labels, None]

    expected = Xent(class_weights=WEIGHTS, normalize_by="values")(logits=LOGITS, labels=LABELS)
    assert Weighted()(logits=LOGITS, labels=LABELS) == pytest.approx(float(expected), 1e-5)


@pytest.mark.parametrize("temperature", [1.0, 4.0])
def test_the_kl_divergence_and_its_gradient_have_their_closed_forms(temperature):
    teacher = np.where(np.eye(6, 3), -np.inf, TEACHER)
    loss = losses.KLDivergence(temperature=temperature)
    both = jax.value_and_grad(lambda x, y: loss(logits=x, teacher_logits=y), (0, 1))
    value, (student_grads, teacher_grads) = jax.jit(both)(LOGITS, teacher)
    q, p = (special.softmax(x / temperature, -1) for x in (LOGITS, teacher))
    assert value == pytest.approx(temperature**2 * special.rel_entr(p, q).sum() / 6, 1e-5)
    np.testing.assert_allclose(student_grads, temperature * (q - p) / 6, atol=1e-6)
    assert not teacher_grads.any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Xent(label_smoothing=1.5), "label_smoothing must be a number from 0 to 1"),
        (lambda: Xent(class_weights=[1, -1]), "class_weights must be"),
        (lambda: Xent(class_weights="balanced"), "class_weights must be"),
        (lambda: Xent(class_weights=[1, 2])(logits=LOGITS, labels=LABELS), "2 class_weights for 3"),
        (lambda: losses.KLDivergence(temperature=0), "temperature must be a positive number"),
        (lambda: losses.KLDivergence(logits="a", teacher_logits="a"), "with itself"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(UserError, match=message):
        make()
