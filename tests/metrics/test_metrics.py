import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import metrics
from kauldron_lite._errors import UserError

GLOBAL = {"axis": None, "aggregation_type": "concat"}


def over_batches(metric, contexts):
    state = metric.empty()
    for context in contexts:
        state = state.merge(jax.device_get(metric.get_state_from_context(context)))
    return state.finalize().compute()


def test_the_last_smaller_batch_counts_by_its_size():
    batches = [{"x": np.array(x)} for x in ([0, 0], [0, 0], [10])]
    assert over_batches(metrics.SingleDimension(tensor="x", index=None), batches) == 2


def test_counts_stay_exact_past_float32():
    state = metrics.AverageState(total=np.float32(2**24), count=np.float32(2**24))
    state = state.merge(metrics.AverageState(total=np.float32(1), count=np.float32(1)))
    assert int(state.total) == int(state.count) == 2**24 + 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(dtype):
    state = metrics.AverageState.from_values(jnp.full(1001, 100, dtype), mask=jnp.ones(1001, dtype))
    assert (float(state.total), float(state.count)) == (100_100, 1001)


@pytest.mark.parametrize("labels", [[1, 0], [[1], [0]]])
@pytest.mark.parametrize(
    "guess", [{"logits": [[0, 1], [0, 1]]}, {"pred_labels": [1, 1]}, {"pred_labels": [[1], [1]]}]
)
def test_labels_need_no_last_axis(labels, guess):
    assert metrics.Accuracy()(labels=labels, **guess) == 0.5


@pytest.mark.parametrize("labels", [[1], [[1]]])
@pytest.mark.parametrize("guess", [[1], [[1]]])
def test_a_batch_of_one_predicted_label(labels, guess):
    assert metrics.Accuracy()(labels=labels, pred_labels=guess) == 1


@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_outside_the_classes_gives_nan(label):
    labels = np.array([1, label])
    assert np.isnan(metrics.Accuracy()(logits=np.eye(2), labels=labels))
    assert np.isnan(metrics.RocAuc()(logits=np.eye(2), labels=labels))
    assert np.isnan(metrics.BinaryAccuracy()(logits=np.ones(2), labels=labels))


def test_binary_accuracy_takes_a_mask_key():
    metric = metrics.BinaryAccuracy(logits="x", labels="y", mask="m")
    assert metric(context={"x": [1, 1, np.nan], "y": [1, 0, -100], "m": [1, 1, 0]}) == 0.5


def test_one_against_one_auc_counts_weighted_pairs_and_ties():
    random = np.random.RandomState(0)
    logits = random.normal(size=(4, 3))[random.randint(4, size=20)]
    labels, weights = random.randint(3, size=20), random.uniform(size=20)
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    areas = []
    for a, b in zip(*np.nonzero(1 - np.eye(3)), strict=True):
        wins = (np.sign(probs[labels == a, a, None] - probs[labels == b, a]) + 1) / 2
        areas.append(np.average(wins, weights=np.outer(weights[labels == a], weights[labels == b])))
    value = metrics.RocAuc(multi_class_mode="ovo")(logits=logits, labels=labels, mask=weights)
    assert value == pytest.approx(np.mean(areas))


def test_auc_ranks_confident_scores_and_is_undefined_for_one_class():
    logits = np.array([[0, 20.0], [0, 25.0]])
    assert metrics.RocAuc()(logits=logits, labels=[0, 1]) == 1
    assert np.isnan(metrics.RocAuc()(logits=logits, labels=[1, 1]))
    assert np.isnan(metrics.RocAuc().empty().compute())


def test_std_survives_a_large_mean_and_takes_weights():
    batches = [{"x": 10_000 + np.array(x)} for x in ([0, 1], [2], [3, 4])]
    assert over_batches(metrics.Std(values="x"), batches) == pytest.approx(2**0.5)
    assert metrics.Std()(values=[0, 4], mask=[0.75, 0.25]) == pytest.approx(3**0.5)


@pytest.mark.parametrize(("key", "expected"), [("params", 5), ("preds", 10)])
def test_a_global_norm_counts_the_weights_once_and_every_example(key, expected):
    metric = metrics.TreeReduce(metric=metrics.Norm(tensor=key, **GLOBAL))
    assert over_batches(metric, [{key: {"a": np.array([3.0]), "b": 4.0}}] * 4) == expected


def test_tree_reduce_concatenates_under_jit_and_shares_a_single_array():
    metric = metrics.TreeReduce(metric=metrics.RocAuc(logits="heads", labels="y"))
    context = {"heads": [np.eye(2), 1 - np.eye(2)], "y": np.arange(2)}
    assert jax.jit(metric.get_state_from_context)(context).compute() == 0.5


def test_skip_if_missing():
    metric = metrics.SkipIfMissing(metrics.TreeMap(metrics.Norm(tensor="grads.*.w")))
    assert metric(context={}) == metric(context={"grads": None}) == {}
    assert over_batches(metric, [{}, {"grads": {"a": {"w": 2.0}}}, {}]) == {"a": {"w": 2}}
    with pytest.raises(UserError, match="required"):
        metrics.SkipIfMissing(metrics.Norm())(context={})


CONTEXT = {
    "b": np.ones(4, int),
    "b1": np.ones((4, 1)),
    "bb": np.ones((4, 4)),
    "tree": {"kernel": np.ones(4)},
    "image": np.ones((1, 4, 4, 1)),
}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: metrics.BinaryAccuracy(logits="b1", labels="b"),
            r"logits='b1' has shape \(4, 1\)\n.*labels='b' has shape \(4,\)",
        ),
        (
            lambda: metrics.Std(values="bb", mask="b"),
            r"two ways.*\n.*values='bb' has shape \(4, 4\)\n.*mask='b' has shape \(4,\)",
        ),
        (
            lambda: metrics.Accuracy(logits="tree", labels="b"),
            "logits='tree' is a dict of 'kernel'",
        ),
        (lambda: metrics.Accuracy(logits="bb", labels="b1"), "must be integers"),
        (lambda: metrics.Accuracy(logits="bb", labels="b[:1]"), r"shape \(4, 1\) or \(4,\)"),
        (lambda: metrics.Accuracy(labels="b"), "exactly one of"),
        (lambda: metrics.SingleDimension(tensor="bb", index=4), "no index 4"),
        (lambda: metrics.Norm(tensor="b", axis=1), "no axis 1"),
        (lambda: metrics.Norm(aggregation_type="concatt"), "Did you mean 'concat'"),
        (lambda: metrics.Norm(ord=np.inf, **GLOBAL), "finite ord"),
        (lambda: metrics.RocAuc(multi_class_mode="ova"), "no mode 'ova'"),
        (lambda: metrics.RocAuc(logits="b1", labels="b"), "two or more classes"),
        (lambda: metrics.RocAuc(logits="bb", labels="b", unique_labels=[0, 4]), "between 0 and 3"),
        (lambda: metrics.Psnr(pred="bb", target="bb"), "h, w, c"),
        (lambda: metrics.Psnr(pred="image", target="image", in_vrange=(1, 1)), "low < high"),
        (lambda: metrics.Ssim(pred="image", target="image"), "smaller than filter_size=11"),
        (lambda: metrics.TreeMap(metrics.Norm(tensor="tree.**.kernl")), "Did you mean 'kernel'"),
        (lambda: metrics.TreeMap("norm"), "must be a Metric"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(UserError, match=message):
        make()(context=CONTEXT)
