"""What holds for every loss, metric and summary."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.numbers import public
from tests.numbers.members import (
    HOT,
    LABELS,
    SAMPLES,
    SUMMARIES,
    WRAPPERS,
    A,
    X,
    each,
    options_of,
    result,
    spoilt,
    taking,
)

LOSSES = public.subclasses(kd.losses.Loss)
ONE_LOGIT_EACH = {kd.losses.SigmoidBinaryCrossEntropy, kd.metrics.BinaryAccuracy}


def test_every_public_one_has_a_sample():
    known = {*SAMPLES, *SUMMARIES, *WRAPPERS, kd.metrics.NoopMetric}
    assert set(public.subclasses(kd.metrics.Metric)) == known


@each(SAMPLES)
def test_one_nan_in_the_prediction_makes_the_result_nan_unless_it_is_masked(cls):
    (name, prediction), *_ = SAMPLES[cls].inputs.items()
    bad = {name: spoilt(prediction, np.nan)}
    assert np.isnan(result(cls, **bad))
    if "mask" in kd.kontext.get_keypaths(cls()):
        mask = np.arange(6)[:, None] > 0
        assert result(cls, **bad, mask=mask) == result(cls, mask=mask)


@each(WRAPPERS)
def test_a_wrapper_passes_nan_on(cls):
    metric = cls(kd.metrics.Accuracy(logits="x", labels="y"))
    assert np.isnan(metric(context={"x": spoilt(X, np.nan), "y": LABELS}))


@pytest.mark.parametrize("logit", [np.nan, -np.inf])
def test_logits_that_name_no_class_are_not_the_first(logit):
    logits, labels = np.full((3, 3), logit), np.array([0, 0, 2])
    assert np.isnan(kd.metrics.Accuracy()(logits=logits, labels=labels))
    assert np.isnan(kd.metrics.Precision1()(logits=logits, labels=np.eye(3)[labels]))
    confusion = kd.summaries.ConfusionMatrix().get_state(logits, labels)
    assert (confusion.matrix().sum(), confusion.strays) == (0, 3)


def test_nan_is_not_counted_as_a_number_or_drawn_as_no_difference():
    assert np.isnan(kd.metrics.Norm(ord=0)(tensor=np.array([1, np.nan])))
    picture = kd.summaries.ShowDifferenceImages()(images1=spoilt(A, np.nan), images2=A)
    assert (picture[0, 0, 0].tolist(), picture[1:].max()) == ([1, 1, 1], 0)
    unranked = np.array([[0, 1, np.nan], [1, 0, 0]])
    assert np.isnan(kd.metrics.RocAuc()(logits=unranked, labels=np.array([1, 0])))


@each(taking("labels"))
def test_a_label_that_means_nothing_makes_the_result_nan(cls):
    labels, top = SAMPLES[cls].inputs["labels"], X[0].argmax()
    is_int = labels is LABELS
    takes_any = cls in (kd.losses.SoftmaxCrossEntropy, kd.metrics.Precision1)
    for label in [*[-1, 3] * (not takes_any), *[np.nan] * (not is_int)]:
        assert np.isnan(result(cls, labels=spoilt(labels, label, 0 if is_int else top))), label


def test_labels_may_be_advantages_or_grades():
    logits, labels = np.log([[0.25, 0.75]]), np.array([[0, -2.5]])
    loss = kd.losses.SoftmaxCrossEntropy()(logits=logits, labels=labels)
    assert loss == pytest.approx(2.5 * np.log(0.75))
    assert kd.metrics.Precision1()(logits=logits, labels=-labels) == 2.5


def test_a_masked_label_leaves_the_gradient_of_a_subclass_finite():
    class Focal(kd.losses.SigmoidBinaryCrossEntropy):
        def get_values(self, logits, labels):
            return jax.nn.sigmoid(logits) * super().get_values(logits, labels)

    inputs = {"labels": np.array([0.0, -1.0]), "mask": np.array([True, False])}
    grad = jax.grad(lambda x: Focal().get_state(logits=x, **inputs).compute())(np.zeros(2))
    np.testing.assert_allclose(grad, [(np.log(2) + 1) / 4, 0], rtol=1e-6)


def test_soft_labels_may_lie_a_rounding_outside_their_range():
    loss, logits = kd.losses.SigmoidBinaryCrossEntropy(), np.array([4.0, 4.0])
    assert np.isnan(loss(logits=logits, labels=np.array([1.0, 3.0])))
    expected = np.log1p(np.exp(-4)) + 2
    assert loss(logits=logits, labels=np.array([1 + 2e-7, -1e-7])) == pytest.approx(expected)


@each(taking("pred"))
def test_bytes_in_the_range_of_floats_are_pointed_out(cls, caplog):
    images = {"pred": np.uint8(255 * A), "target": np.uint8(250 * A)}
    result(cls, {"in_vrange": (0, 255)}, **images)
    assert not caplog.messages
    result(cls, **images)
    assert "gets uint8 images, but in_vrange is (0.0, 1.0)" in caplog.text


@each(LOSSES)
def test_a_loss_has_a_gradient_or_refuses_even_with_one_output(cls):
    (name, prediction), *others = SAMPLES[cls].inputs.items()
    narrow = {key: np.zeros(6, int) if x is LABELS else x[:, :1] for key, x in others}
    try:
        grad = jax.jit(jax.grad(lambda x: cls()(**{name: x}, **narrow)))(prediction[:, :1])
    except UserError as error:
        assert "two or more" in str(error)
    else:
        assert np.abs(grad).min() > 1e-4


@each({*taking("logits"), kd.summaries.ConfusionMatrix} - ONE_LOGIT_EACH)
def test_a_choice_among_one_class_is_refused(cls):
    inputs = (SAMPLES | SUMMARIES)[cls].inputs
    name = "labels" if "labels" in inputs else "teacher_logits"
    with pytest.raises(UserError, match=r"(?s)two or more classes.*logits has shape \(6, 1\)"):
        result(cls, logits=X[:, :1], **{name: 0 * LABELS if inputs[name] is LABELS else HOT[:, :1]})


@each(cls for cls in LOSSES if len(SAMPLES[cls].inputs) == 2)
def test_a_loss_refuses_to_compare_a_key_with_itself(cls):
    with pytest.raises(UserError, match="would compare 'preds' with itself"):
        cls(**dict.fromkeys(SAMPLES[cls].inputs, "preds"))


def test_a_train_loss_of_the_batch_alone_is_pointed_out(caplog):
    losses = {"value": kd.losses.Value(values="preds"), "idle": kd.losses.Value(values="batch.x")}
    toys.scalar_trainer([1], train_losses=losses).check()
    assert caplog.messages == [
        "losses/idle reads only the batch, so it trains nothing. Give it `preds`."
    ]


@each(SAMPLES | SUMMARIES)
def test_each_option_has_an_effect(cls):
    options, inputs = dict((SAMPLES | SUMMARIES)[cls].options), {}
    if cls in LOSSES:
        options |= {"weight": 2.0, "normalize_by": "values"}
        inputs = {"mask": np.arange(6)[:, None] > 0}
    of_another_option = {"rearrange_kwargs", "model", "resolution"}
    of_layout = {"num_chunks", "class_axis"}  # See tests/losses/test_chunked.py.
    assert options_of(cls) - of_another_option - of_layout == set(options)
    changes = [{}, *({name: value} for name, value in options.items())]
    results = {pickle.dumps(result(cls, fields, **inputs)) for fields in changes}
    assert len(results) == len(changes)


@pytest.mark.parametrize("mode", ["ovr", "ovo"])
@pytest.mark.parametrize("scale", [1, 1e-30, 100, 1e30])
def test_a_rank_survives_any_confidence(scale, mode):
    logits = scale * np.array([[0, m] for m in (50, 60, 70, 80)])
    auc = kd.metrics.RocAuc(multi_class_mode=mode)
    assert auc(logits=logits, labels=np.array([0, 0, 1, 1])) == 1
    assert auc(logits=-logits, labels=np.array([0, 0, 1, 1])) == 0


def test_ranks_and_ties_among_several_saturated_classes():
    auc, labels = kd.metrics.RocAuc(), np.arange(3)
    logits = np.array([[1000, 0, 0], [900, 800, 0], [900, 0, 800]])
    assert auc(logits=logits, labels=labels) == 1
    assert auc(logits=np.array([[1, 1, 0], [3, 3, 2], [1, 1, 0]]), labels=labels) == 0.5


def test_a_cosine_survives_any_length():
    vectors = np.array([[3e25, 4e25]], np.float32)
    cosine = kd.losses.NegativeCosineSimilarity()(preds=vectors, targets=np.array([[1.0, 0.0]]))
    assert cosine == pytest.approx(-0.6)


@each(SAMPLES | SUMMARIES)
def test_a_merged_state_has_few_arrays_for_the_next_merge_to_look_through(cls):
    sample = (SAMPLES | SUMMARIES)[cls]
    state = jax.device_get(jax.jit(lambda x: cls(**sample.fields).get_state(**x))(sample.inputs))
    merged = state
    for _ in range(256):
        merged = merged.merge(state)
    assert len(jax.tree.leaves(merged)) <= 8 * len(jax.tree.leaves(state))


def test_concatenating_keeps_the_order_and_copies_each_row_a_few_times(monkeypatch):
    copied, concatenate = [], np.concatenate
    monkeypatch.setattr(
        np, "concatenate", lambda x, **kw: copied.append(sum(map(len, x))) or concatenate(x, **kw)
    )
    histogram = kd.summaries.HistogramSummary()
    merged, first = histogram.empty(), histogram.get_state(np.zeros(1))
    batches = np.split(np.arange(4096.0), np.sort(np.random.default_rng(0).choice(4096, 2000)))
    copied.clear()
    for batch in batches:
        merged = merged.merge(dataclasses.replace(first, tensor=batch))
    assert merged.finalize().compute().tensor.tolist() == list(range(4096))
    assert sum(copied) <= 12 * 4096
