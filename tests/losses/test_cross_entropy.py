import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from kauldron_lite import losses

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(0, 3, (6, 50)), RNG.integers(50, size=6)
HALVES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def ours(logits, mask=None):
    return losses.SoftmaxCrossEntropyWithIntLabels()(logits=logits, labels=LABELS, mask=mask)


def plain(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), LABELS).mean()


@HALVES
@pytest.mark.parametrize("mask", [None, np.arange(6) < 4])
def test_the_backward_pass_keeps_no_float32_copy_of_the_logits(dtype, mask):
    logits = jax.ShapeDtypeStruct(LOGITS.shape, dtype)
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: ours(x, mask), x)[1], logits)
    large = [x.dtype for x in jax.tree.leaves(kept) if np.size(x) >= LOGITS.size]
    assert set(map(str, large)) - {"bool"} == {dtype}


@HALVES
def test_every_derivative_is_that_of_the_plain_loss(dtype):
    def derivatives(loss):
        def run(x):
            second = jax.grad(lambda y: jnp.vdot(jax.grad(loss)(y), x[::-1]))(x)
            return *jax.jvp(loss, (x,), (x[::-1],)), jax.grad(loss)(x), second

        return [np.float32(x) for x in jax.jit(run)(LOGITS.astype(dtype))]

    found, expected = derivatives(ours), derivatives(plain)
    np.testing.assert_allclose(found[:2], expected[:2], rtol=1e-5)
    eps = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(found[2], expected[2], rtol=eps, atol=1e-6)
    # A second derivative is the difference of two terms that are each rounded to `dtype`.
    assert np.linalg.norm(found[3] - expected[3]) < eps * np.linalg.norm(expected[3])


def test_logits_of_eight_bits_have_a_gradient():
    logits = LOGITS.astype(jnp.float8_e5m2)
    found, expected = jax.jit(lambda x: (jax.grad(ours)(x), jax.grad(plain)(x)))(logits)
    np.testing.assert_array_equal(np.float32(found), np.float32(expected))


def test_float32_logits_are_not_recomputed():
    assert str(jax.make_jaxpr(jax.grad(ours))(np.float32(LOGITS))).count("= exp ") == 1


def test_checkify_accepts_the_gradient():
    checked = jax.jit(checkify.checkify(jax.grad(ours), checkify.all_checks))
    assert checked(LOGITS.astype("bfloat16"))[0].get() is None


def test_perplexity_is_the_exponential_of_the_mean_over_all_batches():
    parts = slice(0, 1), slice(1, 6)
    state = jax.jit(losses.Perplexity().get_state)
    first, second = (jax.device_get(state(logits=LOGITS[x], labels=LABELS[x])) for x in parts)
    assert first.merge(second).compute() == pytest.approx(np.exp(jax.jit(plain)(LOGITS)), 1e-5)
    assert first.replace(value=np.float32(1e4)).compute() == np.inf
