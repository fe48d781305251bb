import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

Chunked, Plain = kd.losses.ChunkedSoftmaxCrossEntropy, kd.losses.SoftmaxCrossEntropyWithIntLabels
RNG = np.random.default_rng(0)
HIDDEN, HEAD, BIAS = (RNG.normal(size=x).astype(np.float32) for x in [(2, 11, 5), (37, 5), 37])
LABELS, WEIGHTS = RNG.integers(37, size=(2, 11)), RNG.integers(3, size=(2, 11)).astype(np.float32)


def plain(hidden, head, bias=0, soft_cap=None, labels=LABELS, mask=WEIGHTS):
    logits = hidden @ head.T + bias
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    return Plain()(logits=logits, labels=labels, mask=mask)


def chunked(hidden, head, bias=None, soft_cap=None, labels=LABELS, mask=WEIGHTS, **fields):
    inputs = {"hidden": hidden, "head": head, "bias": bias, "soft_cap": soft_cap}
    return Chunked(**fields)(**inputs, labels=labels, mask=mask)


LOSSES = chunked, plain


def with_gradients(loss, *inputs, **options):
    both = jax.value_and_grad(functools.partial(loss, **options), range(len(inputs)))
    return jax.jit(both)(*inputs)


@pytest.mark.parametrize("num_chunks", [1, 4, 99])
def test_the_value_and_every_gradient_are_those_of_the_plain_loss(num_chunks):
    inputs = HIDDEN, HEAD, BIAS, 3.0
    found = with_gradients(chunked, *inputs, num_chunks=num_chunks)
    toys.assert_close(found, with_gradients(plain, *inputs), 1e-6)


def test_so_are_a_forward_and_a_second_derivative():
    def derivatives(loss, *xs):
        slope = jax.jvp(loss, xs, xs)
        return slope, jax.jvp(jax.grad(loss, (0, 1)), xs, xs)

    found, expected = (jax.jit(derivatives, static_argnums=0)(f, HIDDEN, HEAD) for f in LOSSES)
    toys.assert_close(found, expected)


def test_the_head_may_lie_either_way_and_a_square_one_must_say_which():
    assert jax.jit(chunked)(HIDDEN, HEAD.T) == pytest.approx(float(plain(HIDDEN, HEAD)), 1e-6)
    inputs = {"hidden": HIDDEN, "head": HEAD[:5], "labels": LABELS % 5}
    with pytest.raises(UserError, match=r"square\. Set class_axis"):
        chunked(**inputs)
    for axis, head in enumerate([HEAD[:5], HEAD[:5].T]):
        expected = plain(HIDDEN, head, labels=LABELS % 5)
        assert chunked(**inputs, class_axis=axis) == pytest.approx(float(expected), 1e-6)


@pytest.mark.parametrize("label", [-100, 37])
def test_bad_labels_and_masked_nans_count_as_in_the_plain_loss(label):
    labels = np.where(WEIGHTS == 1, label, LABELS)
    found, expected = (with_gradients(f, HIDDEN, HEAD, labels=labels) for f in LOSSES)
    assert np.isnan(found[0]) and np.isfinite(found[1][1]).all()
    toys.assert_close(found, expected, 1e-6)
    hidden, mask = np.where(WEIGHTS[..., None] == 1, np.nan, HIDDEN), WEIGHTS != 1
    found = with_gradients(chunked, hidden, HEAD, labels=labels, mask=mask)
    toys.assert_close(found, with_gradients(plain, HIDDEN, HEAD, mask=mask), 1e-6)


def test_log_probabilities_at_a_temperature():
    def expected(hidden):
        table = jax.nn.log_softmax(2 * jnp.tanh(hidden @ HEAD.T / 2) / 0.7)
        return jnp.take_along_axis(table, LABELS[..., None], -1)[..., 0]

    def found(hidden):
        return kd.losses.token_log_probs(hidden, HEAD, LABELS, soft_cap=2, temperature=0.7)

    @functools.partial(jax.jit, static_argnums=0)
    def pulled_back(function):
        values, pull_back = jax.vjp(function, HIDDEN)
        return values, pull_back(WEIGHTS - 1)

    toys.assert_close(pulled_back(found), pulled_back(expected))


def test_a_16_bit_heads_gradient_is_summed_in_float32():
    """In bfloat16, a sum of equal terms stops growing after 256 of them."""
    hidden, head = jnp.ones((1024, 1), "bfloat16"), jnp.zeros((2, 1), "bfloat16")
    inputs = {"labels": np.zeros(1024, int), "mask": None, "num_chunks": 1024}
    assert with_gradients(chunked, hidden, head, **inputs)[1][1].tolist() == [[-0.5], [0.5]]


def test_checkify_accepts_the_gradient():
    checked = checkify.checkify(jax.grad(chunked, (0, 1)), checkify.all_checks)
    assert jax.jit(checked)(HIDDEN, HEAD)[0].get() is None


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"head": HEAD[:, :4]}, r"\(37, 4\) does not take a width of 5"),
        ({"head": HEAD[None]}, r"(?s)`head` a matrix.*head has shape \(1, 37, 5\)"),
        ({"labels": LABELS[:, :3]}, "labels must have the shape"),
        ({"labels": WEIGHTS}, "labels must be integers"),
        ({"bias": BIAS[:1]}, r"bias must have the shape \(37,\)"),
        ({"soft_cap": 0}, "soft_cap must be a positive number"),
        ({"soft_cap": jnp.ones(2)}, "soft_cap must be one number"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(UserError, match=message):
        chunked(**{"hidden": HIDDEN, "head": HEAD} | inputs)


VOCABULARY, LENGTH = 4096, 64
TOKENS = RNG.integers(VOCABULARY, size=(8, LENGTH + 1), dtype=np.int32)
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "mask": TOKENS[:, 1:] % 3 > 0}
KEYS = {"labels": "batch.targets", "mask": "batch.mask"}


class Tied(nn.Module):
    tokens: kd.kontext.Key = "batch.inputs"

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, 8, name="embed")
        hidden = nn.Dense(8, name="body")(embed(tokens))
        return {"hidden": hidden, "head": embed.embedding, "logits": embed.attend(hidden)}


def trainer(is_chunked=True, **fields):
    loss = Chunked(hidden="preds.hidden", head="preds.head", **KEYS)
    defaults = {
        "model": Tied(),
        "train_ds": toys.pipeline(BATCH),
        "train_losses": {"xent": loss if is_chunked else Plain(logits="preds.logits", **KEYS)},
        "train_metrics": {},
        "optimizer": optax.sgd(1.0),
        "num_train_steps": 2,
    }
    return toys.trainer(**defaults | fields)


def lower_step(trainer):
    step = jax.jit(lambda *args: trainer.trainstep.step(*args)[0])
    return step.lower(trainer.state_specs, BATCH)


def split(mesh):
    params = kd.sharding.FSDPSharding(min_size_to_shard_mb=0.1, axis=[*mesh][-1])
    return {"sharding": kd.sharding.ShardingStrategy(devices=4, mesh=mesh, params=params)}


LAYOUTS = {
    "fsdp": split({"data": 4}),
    "microbatches": {"num_microbatches": 2},
    "tensor_parallel": split({"data": 2, "model": 2}),
}


@functools.cache
def plainly_trained():
    return jax.device_get(trainer(False).train()[0].params)


@pytest.mark.parametrize("layout", sorted(LAYOUTS))
def test_it_trains_as_the_plain_loss_in_a_part_of_the_memory(layout):
    ours, theirs = (trainer(is_chunked, **LAYOUTS[layout]) for is_chunked in (True, False))
    toys.assert_close(ours.train()[0].params, plainly_trained(), 1e-6)
    sizes = [lower_step(x).compile().memory_analysis().temp_size_in_bytes for x in (ours, theirs)]
    assert sizes[0] < sizes[1] / 3


@pytest.mark.parametrize("num_microbatches", [1, 2])
def test_a_frozen_head_costs_no_product(num_microbatches):
    def products(**fields):
        text = lower_step(trainer(num_microbatches=num_microbatches, **fields)).as_text()
        return len(re.findall(rf"dot_general .*{VOCABULARY}x", text))

    frozen = kd.optim.partial_updates(optax.sgd(1.0), kd.optim.select("body"))
    assert (products(optimizer=frozen), products()) == (2, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_follows_the_precision(dtype):
    def run(loss, hidden, head):
        with kd.train.Precision(dtype).apply():
            return loss(hidden, head)

    def by_dense(hidden, head):
        logits = nn.Dense(37, use_bias=False).apply({"params": {"kernel": head.T}}, hidden)
        return Plain()(logits=logits, labels=LABELS, mask=WEIGHTS)

    # Under `jit`, the derivative is traced after the precision's block has ended.
    found, expected = (jax.jit(functools.partial(run, f)) for f in (chunked, by_dense))
    text = str(jax.make_jaxpr(jax.grad(found, (0, 1)))(HIDDEN, HEAD))
    assert set(re.findall(r"preferred_element_type=(\w+)", text)) == {dtype}
    found, expected = (with_gradients(f, HIDDEN, HEAD) for f in (found, expected))
    toys.assert_close(found, expected, float(jnp.finfo(dtype).eps))
