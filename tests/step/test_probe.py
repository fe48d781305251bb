import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from kauldron_lite.step import Probe
from kauldron_lite.step._probe import _is_dry_run_of_scan
from tests import toys


@pytest.mark.parametrize(("checks", "expected"), [(True, [True, False]), (False, [False])])
def test_flax_still_shows_which_trace_of_a_scan_is_the_dry_run(checks, expected):
    traces = []

    class Body(nn.Module):
        def __call__(self, x, _):
            traces.append(_is_dry_run_of_scan())
            return x, None

    model = nn.scan(Body, length=3, check_constancy_invariants=checks)()
    jax.eval_shape(model.apply, {}, jnp.zeros(()), None)
    assert traces == expected


def test_a_constant_layer_in_a_scan_reports_once_a_turn():
    class Two(nn.Module):
        def __call__(self):
            return jnp.full((), 2.0)

    class Body(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return Two(name="two")() * x, None

    class Model(toys.Scalar):
        @nn.compact
        def __call__(self, x):
            return nn.scan(Body, length=3)(name="body")(super().__call__(x), None)[0]

    trainer = toys.scalar_trainer([1], model=Model())
    probe = Probe(trainer.trainstep, "body.two".__eq__, is_forward=True)
    tensors = probe(trainer.init_state(), next(iter(trainer.train_ds)))
    assert [tensor.value.item() for tensor in tensors] == [2, 2, 2]
