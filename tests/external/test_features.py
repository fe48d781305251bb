"""Every feature, for every style, against a hand-written loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.external import nets
from tests.external.nets import WEIGHTS, decode, encode, plain

DATA = toys.blobs()
X = DATA["x"]
SGD = optax.sgd(0.1)
styles = pytest.mark.parametrize("style", nets.STYLES)
styles_with_layers = pytest.mark.parametrize("style", nets.WITH_LAYERS)


def loss_of(params, step):
    rows = slice(8 * step, 8 * step + 8)
    return toys.xent(decode(params, encode(params, X[rows]))["logits"], DATA["label"][rows])


@functools.cache
def by_hand():
    """The weights before and after each of three steps of SGD, and the losses."""
    weights, losses = [WEIGHTS], []
    for step in range(3):
        loss, grads = jax.jit(jax.value_and_grad(loss_of), static_argnums=1)(weights[-1], step)
        weights.append(jax.tree.map(lambda w, g: w - 0.1 * g, weights[-1], grads))
        losses.append(float(loss))
    return weights, losses


@functools.cache
def trained(style):
    """With state, and an average of the weights."""
    losses = []
    trainer = nets.trainer(
        style,
        stateful=True,
        optimizer=optax.chain(SGD, kd.optim.ema_params(decay=0.5, debias=False)),
        callbacks={"note": toys.callback(on_step_end=lambda ctx: losses.append(ctx.loss))},
    )
    return kd.export.TrainedModel(trainer, trainer.train()[0]), losses


def running_mean():
    mean = 0
    for step, weights in enumerate(by_hand()[0][:3]):
        mean = 0.5 * mean + 0.5 * encode(weights, X[8 * step : 8 * step + 8]).mean(0)
    return mean


def evaluated_logits():
    weights = by_hand()[0][-1]
    return decode(weights, encode(weights, X) - running_mean())["logits"]


@styles
def test_losses_and_tied_weights_follow_a_hand_written_loop(style):
    model, losses = trained(style)
    toys.assert_close(losses, by_hand()[1])
    toys.assert_close(plain(model.state.params), by_hand()[0][-1])


@styles
def test_state_changes_in_training_and_is_read_in_evaluation(style):
    model, _ = trained(style)
    toys.assert_close(jax.tree.leaves(model.state.collections), [running_mean()])
    toys.assert_close(model.predict(toys.pipeline())["preds"]["logits"], evaluated_logits())


@styles
def test_an_average_of_the_weights_is_kept(style):
    average = functools.reduce(
        lambda a, b: jax.tree.map(lambda x, y: (x + y) / 2, a, b), by_hand()[0]
    )
    state = kd.optim.UseEmaParams().transform(trained(style)[0].state)
    toys.assert_close(plain(state.params), average)


@styles
def test_the_exported_forward_pass_runs_on_any_batch(style, tmp_path):
    trained(style)[0].export(tmp_path, platforms=["cpu"])
    forward = jax.export.deserialize(bytearray((tmp_path / "forward.jax_exported").read_bytes()))
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    logits = forward.call(weights, {"x": X[:5]})["logits"]
    toys.assert_close(logits, evaluated_logits()[:5])


@styles
def test_the_module_comes_back_with_its_weights_and_state(style):
    module = trained(style)[0].module()
    if style == "equinox":
        call = jax.vmap(module, in_axes=(0, None), out_axes=(0, None))
        output, _ = call(X, nets.eqx.nn.State(module))
    elif style == "functional":
        output, _ = module(X, train=False, key=None)
    else:
        output = module(X, train=False) if style == "linen" else module(X)
    toys.assert_close(output["logits"], evaluated_logits())


@pytest.mark.parametrize("style", ["equinox", "nnx"])
def test_the_instance_is_as_it_was_after_training(style):
    model = trained(style)[0].trainer.model
    assert type(model.model) is type(trained(style)[0].module())
    fresh = nets.make(style, stateful=True)
    leaves = (jax.tree.leaves((x.model, x.state)) for x in (model, fresh))
    for after, before in zip(*leaves, strict=True):
        assert not isinstance(after, jax.Array) or jnp.all(after == before)


@styles
def test_names_freeze_weights_under_microbatches_and_fsdp(style):
    fsdp = kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
    state, _ = nets.trainer(
        style,
        optimizer=kd.optim.partial_updates(SGD, mask=kd.optim.exclude("hidden")),
        num_microbatches=2,
        num_train_steps=1,
        sharding=kd.sharding.ShardingStrategy(devices=2, params=fsdp),
    ).train()
    assert not state.params["mix"].is_fully_replicated
    toys.assert_same_bits(plain(state.params)["hidden"], WEIGHTS["hidden"])
    toys.assert_close(plain(state.params), by_hand()[0][1] | {"hidden": WEIGHTS["hidden"]})


@styles
def test_dropout_is_fresh_for_each_step_and_example_and_resumes_exactly(style, tmp_path):
    logits = []
    same = toys.pipeline({"x": np.ones((8, 4), np.float32), "label": np.zeros(8, np.int32)})
    note = toys.callback(
        needs=["preds.logits"], on_step_end=lambda ctx: logits.extend(ctx.get("preds.logits"))
    )
    fields = {"rate": 0.5, "stateful": True, "train_ds": same, "optimizer": optax.sgd(1e-9)}
    whole, _ = nets.trainer(style, **fields, callbacks={"note": note}).train()
    assert len(np.unique(np.round(logits, 3), axis=0)) > 18  # Of 24, from 256 masks.
    fields |= {"workdir": tmp_path, "optimizer": optax.sgd(0.1)}
    whole, _ = nets.trainer(style, **fields | {"workdir": None}).train()
    nets.trainer(style, **fields, stop_after_steps=2).train()
    toys.assert_same_bits(nets.trainer(style, **fields).train()[0], whole)

    loader = kd.ckpts.PartialKauldronLoader(
        workdir=tmp_path, new_to_old={"params.head": "params.head"}
    )
    loaded = nets.trainer(style, init_transform=loader).init_state().params
    toys.assert_same_bits(plain(loaded), WEIGHTS | {"head": plain(whole.params)["head"]})


@styles
@pytest.mark.parametrize("param_dtype", [None, "bfloat16"])
def test_precision_reaches_the_products(style, param_dtype):
    precision = kd.train.Precision("bfloat16", param_dtype=param_dtype)
    trainer = nets.trainer(style, precision=precision)
    # In Linen, a bare `x @ w` stays as it is.
    assert ("11 of 14" if style == "linen" else "14 of 14") in trainer.check()
    state = trainer.init_state()
    assert state.params["mix"].dtype == (param_dtype or "float32")
    logits = kd.export.TrainedModel(trainer, state).predict(toys.pipeline())["preds"]["logits"]
    error = np.abs(logits - decode(WEIGHTS, encode(WEIGHTS, X))["logits"]).max()
    assert logits.dtype == np.float32
    assert 1e-4 < error < 0.1


@styles
def test_an_evaluator_calls_another_method(style):
    evaluator = kd.evals.Evaluator(
        run=kd.evals.Once(0),
        ds=toys.pipeline(num_epochs=1),
        model_method="encode",
        losses={"mean": kd.losses.Value(values="preds")},
        metrics={},
    )
    trainer = nets.trainer(style, evals={"codes": evaluator})
    scalars = trainer.evals["codes"].evaluate(trainer.init_state(), 0).scalars()
    toys.assert_close(scalars["losses/mean"], encode(WEIGHTS, X).mean())


@styles_with_layers
def test_interms_and_hooks_reach_the_layers(style):
    seen = []
    hook = kd.hooks.Hook(layers="hidden", direction="both", actions=[lambda _, x: x])
    manager = kd.hooks.HookManager({"look": hook})
    key = "interms.hidden.__call__[0]"
    note = toys.callback(needs=[key], on_step_end=lambda ctx: seen.append(ctx.get(key)))
    nets.trainer(style, num_train_steps=1, callbacks={"hooks": manager, "note": note}).train()

    def loss(hidden):
        return toys.xent(decode(WEIGHTS, jnp.tanh(hidden))["logits"], DATA["label"][:8])

    hidden = nets.dense(WEIGHTS["hidden"], X[:8])
    toys.assert_close(seen, [hidden])
    found = [result.value for result in manager.reports["look"].results]
    toys.assert_close(found, [hidden, jax.grad(loss)(hidden)])


@styles_with_layers
def test_the_overview_lists_the_layers(style):
    table = kd.inspect.get_colab_model_overview(nets.trainer(style)).set_index("Path")
    assert table.loc["hidden", "Module"] == ("Dense" if style == "linen" else "Linear")
    assert table.loc["hidden", "Own Params"] == 40


@styles_with_layers
def test_lora_trains_adapters_that_merge_into_the_module(style):
    trainer = nets.trainer(
        style,
        model=kd.nn.Lora(nets.make(style), layers="hidden|head", rank=2, alpha=6),
        optimizer=kd.optim.partial_updates(SGD, mask=kd.optim.select("lora")),
    )
    model = kd.export.TrainedModel(trainer, trainer.train()[0])
    merged = jax.tree.map(np.copy, WEIGHTS)
    for name in ("hidden", "head"):
        adapter = model.state.params[name]["lora"]
        assert np.abs(adapter["b"]).max() > 1e-3
        merged[name]["kernel"] += 3 * adapter["a"] @ adapter["b"]
    logits = decode(merged, encode(merged, X))["logits"]
    toys.assert_close(model.predict(toys.pipeline())["preds"]["logits"], logits)
    module = model.module()
    call = {"equinox": jax.vmap(module), "linen": functools.partial(module, train=False)}
    toys.assert_close(call.get(style, module)(X)["logits"], logits)


def test_functions_have_no_layers_and_the_errors_show_a_way_around():
    with pytest.raises(UserError, match=r"A Functional has no layers.*`apply`"):
        nets.trainer("functional", model=kd.nn.Lora(nets.make("functional"), layers="head")).check()
    manager = kd.hooks.HookManager({"look": kd.hooks.Hook(layers="head", actions=[print])})
    with pytest.raises(UserError, match=r"A Functional has no layers.*`apply`"):
        nets.trainer("functional", callbacks={"hooks": manager}).check()
