"""Every optimizer of Optax trains, or is refused with a reason before step 1."""

import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

SGD = optax.sgd(0.01)
ADVERSARY = optax.chain(contrib.normalize(), optax.sgd(0.01))

# Those that need nothing but a rate, if that.
PLAIN = """
acprop adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan ademamix adopt amsgrad
cocob dadapt_adamw dog dowg fromage galore lamb lars lbfgs lion madgrad momo momo_adam muon nadam
nadamw novograd optimistic_adam_v2 optimistic_gradient_descent polyak_sgd prodigy radam rmsprop
rprop schedule_free_adamw schedule_free_sgd sgd sign_sgd signum simplified_ademamix sm3 sophia yogi
"""
ARGUMENTS = {
    "apply_if_finite": (SGD, 3),
    "conditionally_mask": (SGD, lambda step: step >= 0),
    "conditionally_transform": (SGD, lambda step: step >= 0),
    "flatten": (SGD,),
    "lookahead": (SGD, 2, 0.5),
    "masked": (SGD, True),
    "mechanize": (optax.sgd(1.0), 0.0, 1e-8, 0.1),
    "MultiSteps": (SGD, 2),
    "noisy_sgd": (0.01, 1e-6, 0.55, 0),
    "optimistic_adam": (0.01,),
    "partition": ({"all": SGD}, "all"),
    "sam": (SGD, ADVERSARY),
    "schedule_free": (SGD, 0.01),
    "selective_transform": (SGD,),
    "split_real_and_imaginary": (SGD,),
}
REFUSED = {"dpsgd": (0.01, 1.0, 1.0, 0), "differentially_private_aggregate": (1.0, 1.0, 0)}
# Links of a chain, and functions that are no optimizers. Those that take extra arguments are in
# test_extra_arguments.py.
OTHERS = """
adaptive_grad_clip add_decayed_weights add_noise apply_every centralize chain clip clip_by_block_rms
clip_by_global_norm ema freeze hutchinson_estimator_diag_hessian identity inject_hyperparams
inject_stateful_hyperparams keep_params_nonnegative matrix_inverse_pth_root measure_with_ema monitor
multi_transform named_chain normalize normalize_by_update_norm reduce_on_plateau scale
schedule_free_eval_params set_to_zero snapshot stateless stateless_with_tree_map trace
update_infinity_moment update_moment update_moment_per_elem_norm with_extra_args_support zero_nans
"""


def may_make_a_transformation(name, value):
    if name.startswith(("_", "scale_by_")) or not callable(value):
        return False
    if inspect.isclass(value):
        return (
            hasattr(value, "update") and not issubclass(value, tuple | dict) and "Sched" not in name
        )
    if not inspect.isfunction(getattr(value, "func", value)):
        return False
    result = inspect.signature(value).return_annotation
    is_unannotated = result is inspect.Signature.empty
    return "Transformation" in str(result) or (is_unannotated and "loss" not in value.__module__)


FACTORIES = {
    name: value
    for module in (optax, contrib)
    for name, value in vars(module).items()
    if may_make_a_transformation(name, value)
}
TRAINED = sorted(FACTORIES.keys() & {*PLAIN.split(), *ARGUMENTS})


def build(name):
    factory = FACTORIES[name]
    if name == "selective_transform":
        return factory(SGD, freeze_mask=False)
    if name == "optimistic_adam":
        with pytest.warns(DeprecationWarning):
            return factory(0.01)
    if name in ARGUMENTS:
        return factory(*ARGUMENTS[name])
    rate = inspect.signature(factory).parameters.get("learning_rate")
    needs_rate = rate and rate.default is rate.empty
    return factory(0.01) if needs_rate or name in ("adadelta", "adafactor") else factory()


def test_optax_has_no_optimizer_that_this_file_does_not_know():
    assert sorted(FACTORIES.keys() - {*TRAINED, *REFUSED, *OTHERS.split()}) == []
    assert len(TRAINED) > 55


class Linear(nn.Module):
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return {"logits": x @ self.param("w", lambda _: jnp.linspace(1, -1, 12).reshape(4, 3))}


@functools.cache
def base():
    return toys.trainer(model=Linear(), train_ds=toys.pipeline(toys.blobs(8)), train_metrics={})


@pytest.mark.parametrize("name", TRAINED)
def test_an_optimizer_lowers_the_loss(name):
    """One small program each, where `train()` would compile three."""
    step, batch = base().replace(optimizer=build(name)).trainstep, toys.blobs(8)

    def advance(state, _):
        state, aux = step.step(state, batch, return_losses=True)
        return state, aux.loss_states["xent"].compute()

    def run():
        return jax.lax.scan(advance, step.init(batch), length=9)[1]

    losses = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})()
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_needs_a_gradient_for_each_example_is_refused(name):
    with pytest.raises(UserError, match="a gradient for each example"):
        base().replace(optimizer=FACTORIES[name](*REFUSED[name])).check()
