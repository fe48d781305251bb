"""What is particular to NNX and Equinox models."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from kauldron_lite import kd, kontext
from kauldron_lite._errors import UserError
from tests import toys

X = toys.blobs()["x"]
KEY = jax.random.key(0)
XENT = {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds", labels="batch.label")}
ExternalModule = functools.partial(kd.nn.ExternalModule, keys="batch.x")


def trainer_of(model, **fields):
    defaults = {"train_losses": XENT, "train_metrics": {}, "train_ds": toys.pipeline()}
    return toys.trainer(model=model, **defaults | {"num_train_steps": 2} | fields)


def first_forward(model, key="preds", **fields):
    trainer = trainer_of(model, **fields)
    return kd.export.TrainedModel(trainer, trainer.init_state()).predict(toys.pipeline(), key)[key]


class NnxCnn(nnx.Module):
    """The layers and signatures of the model in Flax's MNIST tutorial."""

    def __init__(self, *, rngs: nnx.Rngs):
        self.conv1 = nnx.Conv(1, 32, kernel_size=(3, 3), rngs=rngs)
        self.batch_norm1 = nnx.BatchNorm(32, rngs=rngs)
        self.dropout1 = nnx.Dropout(rate=0.025)
        self.conv2 = nnx.Conv(32, 64, kernel_size=(3, 3), rngs=rngs)
        self.batch_norm2 = nnx.BatchNorm(64, rngs=rngs)
        self.avg_pool = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))
        self.linear1 = nnx.Linear(3136, 256, rngs=rngs)
        self.dropout2 = nnx.Dropout(rate=0.025)
        self.linear2 = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x, rngs: nnx.Rngs | None = None):
        x = self.avg_pool(nnx.relu(self.batch_norm1(self.dropout1(self.conv1(x), rngs=rngs))))
        x = self.avg_pool(nnx.relu(self.batch_norm2(self.conv2(x))))
        x = nnx.relu(self.dropout2(self.linear1(x.reshape(x.shape[0], -1)), rngs=rngs))
        return self.linear2(x)


class EquinoxCnn(eqx.Module):
    """Those of the model in Equinox's."""

    layers: list

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.layers = [
            eqx.nn.Conv2d(1, 3, kernel_size=4, key=keys[0]),
            eqx.nn.MaxPool2d(kernel_size=2),
            jax.nn.relu,
            jnp.ravel,
            eqx.nn.Linear(1728, 512, key=keys[1]),
            jax.nn.sigmoid,
            eqx.nn.Linear(512, 64, key=keys[2]),
            jax.nn.relu,
            eqx.nn.Linear(64, 10, key=keys[3]),
            jax.nn.log_softmax,
        ]

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("style", ["equinox", "nnx"])
def test_the_models_of_the_mnist_tutorials_learn(style):
    labels = np.arange(8, dtype=np.int32) % 2
    images = np.zeros((8, 28, 28), np.float32)
    images[labels == 0, :14], images[labels == 1, :, :14] = 1, 1
    if style == "nnx":
        model, images = ExternalModule(NnxCnn(rngs=nnx.Rngs(0))), images[..., None]
    else:
        model, images = ExternalModule(EquinoxCnn(KEY), per_example=True), images[:, None]
    trainer = trainer_of(
        model,
        train_ds=toys.pipeline({"x": images, "label": labels}),
        optimizer=optax.adam(1e-3),
        num_train_steps=25,
        precision="bfloat16" if style == "equinox" else "float32",
    )
    _, aux = trainer.train()
    assert aux.scalars()["losses/xent"] < 0.5
    assert "(100%)" in trainer.replace(precision="float16").check()


class NnxKeyed(nnx.Module):
    x: kontext.Key = "batch.x"

    def __init__(self):
        self.layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.table, self.calls = jnp.arange(3.0), nnx.Variable(0)

    def __call__(self, x):
        self.calls[...] += 1
        self.sow(nnx.Intermediate, "doubled", 2 * x)
        return self.layer(x) + self.table


class EquinoxKeyed(eqx.Module):
    layer: eqx.nn.Linear
    table: jax.Array
    x: kontext.Key = "batch.x"

    def __call__(self, x):
        return jax.vmap(self.layer)(x) + self.table


def test_an_nnx_instance_with_keys_is_a_model_with_counters_constants_and_sown_values():
    model = NnxKeyed()
    state, _ = trainer_of(model).train()
    expected = {"Variable": {"calls": np.int32(2)}, "constants": {"table": model.table}}
    toys.assert_same_bits(state.collections, expected)
    assert model.calls.get_value() == 0
    toys.assert_close(first_forward(model, "interms.doubled[0]"), 2 * X)


def test_an_equinox_instance_with_keys_is_a_model_whose_integers_are_not_trained():
    model = EquinoxKeyed(eqx.nn.Linear(4, 3, key=KEY), jnp.arange(3))
    state, _ = trainer_of(model).train()
    toys.assert_same_bits(state.collections, {"constants": {"table": model.table}})
    toys.assert_close(first_forward(model), model(X))


def test_equinox_batch_norm_follows_its_own_library():
    def make():
        norm = eqx.nn.BatchNorm(3, axis_name="batch", mode="batch", momentum=0.5)
        return eqx.nn.Sequential([eqx.nn.Linear(4, 3, key=KEY), norm])

    model, state = eqx.nn.make_with_state(make)()
    for given in ({"model": model, "state": state}, {"model": make()}):
        trainer = trainer_of(ExternalModule(**given, per_example=True), num_train_steps=1)
        trained = kd.export.TrainedModel(trainer, trainer.train()[0]).module()
        call = jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        toys.assert_close(
            *(jax.tree.leaves(x) for x in (eqx.nn.State(trained), call(X[:8], state)[1]))
        )
    with pytest.raises(UserError, match=r"make_with_state.*state=state"):
        trainer_of(ExternalModule(model, per_example=True)).check()


class NnxScanned(nnx.Module):
    def __init__(self):
        self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY)
        )

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)


class EquinoxScanned(eqx.Module):
    stack: eqx.nn.Linear

    def __init__(self):
        self.stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(
            jax.random.split(KEY)
        )

    @eqx.filter_jit
    def __call__(self, x):
        step = jax.checkpoint(lambda x, layer: (jnp.tanh(jax.vmap(layer)(x)), None))
        return jax.lax.scan(step, x, self.stack)[0]


@pytest.mark.parametrize("cls", [EquinoxScanned, NnxScanned])
def test_hooks_lora_and_precision_reach_into_the_models_own_scan(cls):
    manager = kd.hooks.HookManager(
        {"look": kd.hooks.Hook(layers="stack", actions=[lambda _, x: x])}
    )
    trainer = trainer_of(
        kd.nn.Lora(ExternalModule(cls()), layers="stack", rank=2),
        optimizer=kd.optim.partial_updates(optax.sgd(0.1), mask=kd.optim.select("lora")),
        callbacks={"hooks": manager},
    )
    model = kd.export.TrainedModel(trainer, trainer.train()[0])
    assert model.state.params["stack"]["lora"]["a"].shape == (2, 4, 2)
    results = [result.value for result in manager.reports["look"].results]
    assert len(results) == 4
    toys.assert_close(np.tanh(results[1]), cls()(X[:8]))
    preds = model.predict(toys.pipeline())["preds"]
    toys.assert_close(preds, model.module()(X))
    assert np.abs(preds - cls()(X)).max() > 1e-2
    assert "(100%)" in trainer.replace(precision="bfloat16", callbacks={}).check()


class Stacking(eqx.Module):
    layers: list

    def __call__(self, x):
        stack = jax.tree.map(lambda *parts: jnp.stack(parts), *self.layers)
        return jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0]


def test_layers_still_stack_in_a_call():
    model = Stacking([eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY)])
    toys.assert_close(first_forward(ExternalModule(model, per_example=True)), jax.vmap(model)(X))


class Tied(nnx.Module):
    def __init__(self):
        self.a, self.b = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        self.b.kernel = self.a.kernel

    def __call__(self, x):
        return self.b(self.a(x))


class Distilling(nn.Module):
    teacher: nn.Module
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="student")(x) + self.teacher(x)


@pytest.mark.parametrize("parent", [Distilling, nn.remat(Distilling)])
def test_an_instance_inside_a_linen_model_keeps_its_weights_and_ties(parent):
    teacher = Tied()
    state = trainer_of(parent(kd.nn.ExternalModule(teacher))).init_state()
    expected = {"a": {"kernel": teacher.a.kernel[...], "bias": teacher.a.bias[...]}}
    toys.assert_same_bits(state.params["teacher"], expected | {"b": {"bias": teacher.b.bias[...]}})


def test_lora_refuses_a_tied_weight():
    with pytest.raises(UserError, match="weight of b is tied"):
        trainer_of(kd.nn.Lora(ExternalModule(Tied()), layers="b")).check()


def test_one_array_in_two_places_of_an_equinox_model_is_pointed_out(caplog):
    trainer_of(
        ExternalModule(Stacking([eqx.nn.Linear(4, 4, key=KEY)] * 2), per_example=True)
    ).check()
    assert "`params.layers.0.weight` and `params.layers.1.weight` start as one" in caplog.text


def test_an_nnx_parameter_is_sharded_as_it_asks():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"), eager_sharding=False)
    model = ExternalModule(nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0)))
    sharding = kd.sharding.ShardingStrategy(devices=2, mesh={"data": 1, "model": 2})
    state, _ = trainer_of(model, sharding=sharding).train()
    assert state.params["kernel"].sharding.spec == jax.P(None, "model")


def test_linen_apply_works_outside_a_trainer():
    model = ExternalModule(inner := Tied())
    with kd.nn.set_train_property(False):
        toys.assert_close(model.apply(model.init(KEY, X), X), inner(X))


class Growing(nnx.Module):
    def __init__(self, name):
        self.layer, self.count, self.name = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), 0, name

    def __call__(self, x):
        setattr(self.layer if self.name == "cache" else self, self.name, self.count + 1)
        return self.layer(x)


@pytest.mark.parametrize(("name", "shown"), [("cache", "layer.cache"), ("count", "count")])
def test_a_model_that_changes_its_structure_is_named(name, shown):
    with pytest.raises(UserError, match=f"Growing changes its own structure.*`{shown}`"):
        trainer_of(ExternalModule(Growing(name))).check()


class Forgetful(eqx.Module):
    index: eqx.nn.StateIndex
    returns: bool

    def __call__(self, x, memory: eqx.nn.State):
        memory = memory.set(self.index, x)
        return (x, memory) if self.returns else x


@pytest.mark.parametrize(
    ("returns", "message"), [(False, r"must return \(output, state\)"), (True, "each example")]
)
def test_state_that_would_be_lost_is_refused(returns, message):
    model = Forgetful(eqx.nn.StateIndex(jnp.zeros(4)), returns)
    with pytest.raises(UserError, match=message):
        trainer_of(ExternalModule(model, per_example=True)).check()


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        (lambda: ExternalModule(eqx.nn.Linear(4, 3, key=KEY)), "per_example=True"),
        (lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)), "got the whole batch"),
    ],
)
def test_the_commonest_mistakes_get_a_hint(model, hint):
    with pytest.raises((TypeError, ValueError, AttributeError), match=hint):
        trainer_of(model()).check()


def test_an_abstract_model_is_refused_where_its_weights_are_needed():
    model = ExternalModule(nnx.eval_shape(lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0))))
    with pytest.raises(UserError, match=r"holds no value for `params\.bias`"):
        trainer_of(model).init_state()


class Block(nnx.Module):
    def __init__(self, key):
        self.mlp = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(key)), jnp.tanh)


class Extra(nnx.Variable):
    pass


class Containers(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(Block)(jax.random.split(KEY))
        self.heads = nnx.Dict({name: nnx.Linear(4, 3, rngs=nnx.Rngs(0)) for name in "ab"})
        self.last, self.train = nnx.Intermediate(0.0), True

    def __call__(self, x):
        scan = nnx.scan(lambda x, block: block.mlp(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        self.last.set_value(h := scan(x, self.blocks))
        return sum(head(h) for head in self.heads.values()) / len(self.heads)


class Sowing(nnx.Module):
    def __call__(self, x):
        self.sow(Extra, "same", x)
        return x


def test_nnx_containers_and_every_kind_of_intermediate_work():
    expected = (model := Containers())(X)
    toys.assert_close(first_forward(ExternalModule(Containers())), expected)
    last = first_forward(ExternalModule(Containers()), "interms.last[0]")
    toys.assert_close(last, model.last.get_value())
    toys.assert_close(first_forward(ExternalModule(Sowing()), "interms.same[0]"), X)


def test_a_linen_module_inside_an_nnx_one_runs():
    model = nnx.bridge.ToNNX(nn.Dense(3), rngs=nnx.Rngs(0)).lazy_init(X)
    toys.assert_close(first_forward(ExternalModule(model)), model(X))


class Remembering(nnx.Module):
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)
        return x


def test_a_list_that_grows_is_named_and_the_users_stays_empty():
    with pytest.raises(UserError, match="it sets `seen`"):
        trainer_of(ExternalModule(model := Remembering())).check()
    assert model.seen == []


class Inferring(eqx.Module):
    dropout: eqx.nn.Dropout

    def inference(self, x, key):
        return self.dropout(x, key=key)

    __call__ = inference


def test_a_method_may_be_named_inference():
    toys.assert_close(first_forward(ExternalModule(Inferring(eqx.nn.Dropout(0.5)))), X)


def test_layers_that_a_call_stacks_are_watched_as_the_first():
    model = Stacking([eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY)])
    trainer = trainer_of(ExternalModule(model, per_example=True))
    assert list(kd.inspect.get_colab_model_overview(trainer)["Path"]) == ["", "layers.0"]


@pytest.mark.parametrize("style", ["equinox", "nnx"])
def test_lora_refuses_a_normalised_weight(style):
    if style == "nnx":
        model = nnx.WeightNorm(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    else:
        model = eqx.nn.WeightNorm(eqx.nn.Linear(4, 3, key=KEY))
    with pytest.raises(UserError, match="is normalised before each call"):
        trainer_of(kd.nn.Lora(ExternalModule(model, per_example=True), layers="layer.*")).check()


def test_an_instance_that_a_linen_module_holds_bare_is_pointed_out(caplog):
    trainer_of(Distilling(Tied())).check()
    assert "Distilling.teacher holds a bare Tied" in caplog.text
