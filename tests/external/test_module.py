"""`ExternalModule`'s own arguments, and `Functional`."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

DATA = toys.blobs(8)
X, LABEL = DATA["x"], DATA["label"]


def functions(apply, init=lambda key, *_, **__: {"w": 2.0}, has_state=False, **fields):
    model = kd.nn.Functional(init=init, apply=apply, has_state=has_state)
    return kd.nn.ExternalModule(model=model, **{"keys": "batch.x"} | fields)


def trainer_of(model, **fields):
    losses = {"value": kd.losses.Value(values="preds")}
    defaults = {"train_losses": losses, "train_metrics": {}, "train_ds": toys.pipeline(DATA)}
    return toys.trainer(model=model, **defaults | fields)


def forward(model, *, is_training=True):
    trainer = trainer_of(model)
    context = kd.train.Context.from_state_and_batch(state=trainer.init_state(), batch=DATA)
    rngs = trainer.rng_streams.train_rngs(0)
    return kd.train.forward(context, model=model, rngs=rngs, is_training=is_training).preds


@pytest.mark.parametrize("keys", [["batch.x", "batch.label"], {"y": "batch.label", "x": "batch.x"}])
@pytest.mark.parametrize("per_example", [False, True])
def test_keys_name_positional_or_named_inputs(keys, per_example):
    model = functions(lambda p, x, y: p["w"] * x.sum(-1) - y, keys=keys, per_example=per_example)
    toys.assert_close(forward(model), 2 * X.sum(-1) - LABEL)


def test_a_key_is_given_where_it_is_declared_unless_an_input_has_that_name():
    noisy = functions(lambda params, key, x: jax.random.uniform(key) + 0 * x[0], per_example=True)
    assert len(set(forward(noisy).tolist())) == 8
    attention = functions(lambda params, query, key: query - key, keys=["batch.x", "batch.x"])
    toys.assert_same_bits(forward(attention), np.zeros_like(X))


@pytest.mark.parametrize(("name", "in_training"), [("deterministic", 0), ("train", 1)])
def test_the_flag_follows_the_mode(name, in_training):
    model = functions(lambda params, x, **flag: float(flag[name]), train_kwarg_name=name)
    assert [forward(model, is_training=x) for x in (True, False)] == [in_training, 1 - in_training]


def test_a_flag_that_nothing_sets_is_pointed_out(caplog):
    trainer_of(functions(lambda params, x, training=False: x)).check()
    assert "train_kwarg_name='training'" in caplog.text
    with pytest.raises(UserError, match=r"apply\(params, x, train\).*train_kwarg_name"):
        trainer_of(functions(lambda params, x, train: x)).check()


class OneExample(nn.Module):
    @nn.compact
    def __call__(self, x):
        assert x.shape == (4,)
        x = nn.BatchNorm(False, axis_name="batch", use_bias=False, use_scale=False)(x[None])[0]
        return nn.Dense(4, kernel_init=lambda *_: jnp.eye(4))(x), nn.Dropout(
            0.5, deterministic=False
        )(jnp.ones(32))


def test_a_linen_module_runs_on_each_example_with_its_paths_unchanged():
    model = kd.nn.ExternalModule(OneExample(), "batch.x", per_example=True)
    assert trainer_of(model).state_specs.params["Dense_0"]["kernel"].shape == (4, 4)
    normalised, masks = forward(model)
    toys.assert_close(normalised, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    assert len(np.unique(masks, axis=0)) == 8


Layer = collections.namedtuple("Layer", "w b")


@pytest.mark.parametrize("tree", [2.0, [Layer(2.0, None), ()], {"tree": 2.0}, {0: 2.0}], ids=str)
def test_parameters_may_be_any_tree_and_come_back_from_a_checkpoint(tree, tmp_path):
    def apply(params, x):
        assert jax.tree.structure(params) == jax.tree.structure(tree)
        return jax.tree.leaves(params)[0] * jnp.ones(len(x))

    trainer = trainer_of(
        functions(apply, lambda *_: tree),
        workdir=tmp_path,
        optimizer=optax.sgd(0.25),
        num_train_steps=2,
    )
    trainer.train()
    module = kd.export.load(tmp_path, model=trainer.model).module()
    toys.assert_close(module(X), np.full(8, 1.5))


def test_only_a_product_that_asks_for_the_highest_precision_keeps_it():
    def apply(params, x):
        product = lambda x: x @ params["w"]  # noqa: E731
        x = jax.lax.cond(x[0, 0] > 0, product, jnp.negative, x)
        return jnp.matmul(x, params["w"], precision="highest")

    model = functions(apply, lambda *_: {"w": jnp.eye(4)})
    assert "in bfloat16: 2 of 5" in trainer_of(model, precision="bfloat16").check()


def test_a_convolution_takes_weights_that_are_kept_in_half_precision():
    def apply(params, x):
        return jax.lax.conv(x[:, None], params["w"], [1], "SAME")

    model = functions(apply, lambda *_: {"w": jnp.ones((1, 1, 3))})
    precision = kd.train.Precision("bfloat16", param_dtype="bfloat16")
    assert "(100%)" in trainer_of(model, precision=precision).check()


@pytest.mark.parametrize("model", [nnx.Linear, jnp.tanh, None], ids=["class", "function", "none"])
def test_anything_else_is_shown_the_four_forms(model):
    for build in trainer_of, kd.nn.ExternalModule:
        with pytest.raises(UserError, match=r"(?s)Linen.*NNX.*Equinox.*Functional\(init, apply\)"):
            build(model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: functions(abs, keys=3), "keys must be a key"),
        (lambda: functions(abs, state={}), "state is for the eqx.nn.State"),
        (lambda: functions("apply"), "Functional.apply must be a function"),
        (lambda: functions(lambda p, x: x, keys="batch.y"), r"ExternalModule\.keys.*batch\.y"),
        (lambda: functions(abs, lambda *_: {"heads": 4}), r"`params\.heads` as 4.*close over"),
        (lambda: functions(abs, has_state=True), r"init must return \(params, state\)"),
        (lambda: functions(lambda p, s, x: x, lambda *_: (1.0, 0), True), r"\(output, state\)"),
        (lambda: functions(lambda p, s, x: (x, [s]), lambda *_: (1.0, 0), True), "structure"),
        (lambda: functions(lambda p, s, x: (x, x), lambda *_: (1.0, 0), True), "model changes"),
    ],
)
def test_bad_input_is_named_before_training(make, message):
    with pytest.raises(UserError, match=message):
        trainer_of(make()).check()


def test_a_method_that_functions_lack_is_refused_with_a_way_around():
    evaluator = kd.evals.Evaluator(
        run=kd.evals.Once(0), ds=toys.pipeline(num_epochs=1), model_method="encode"
    )
    with pytest.raises(UserError, match=r"no 'encode'.*subclass of Functional"):
        trainer_of(functions(lambda params, x: x), evals={"codes": evaluator}).check()


def test_complex_weights_get_a_warning_whose_remedy_works(capsys):
    model = functions(lambda p, x: abs(p["w"] - 1j) ** 2, lambda *_: {"w": jnp.complex64(0)})
    conjugate = optax.stateless_with_tree_map(lambda grad, _: grad.conj())
    optimizer = optax.chain(conjugate, optax.sgd(0.5))
    state, _ = trainer_of(model, optimizer=optimizer, num_train_steps=1).train()
    toys.assert_close(state.params["w"], 1j)
    assert "complex weights" in "".join(capsys.readouterr())
