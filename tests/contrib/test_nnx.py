import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from kauldron_lite import kd, konfig, kontext
from kauldron_lite._errors import UserError
from tests import toys

linen_from_nnx = kd.contrib.nn.linen_from_nnx
X = toys.blobs(8)["x"]


class Net(nnx.Module):
    x: kontext.Key = "batch.x"

    def __init__(self, dropout=0.0, dtype=None, *, rngs):
        self.hidden = nnx.Linear(4, 8, use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(8, 3, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        features = self.encode(x)
        self.sow(nnx.Intermediate, "features", features)
        return {"logits": self.head(features)}

    def encode(self, x):
        return self.dropout(nnx.tanh(self.norm(self.hidden(x))))


@dataclasses.dataclass(kw_only=True)
class KdNet(kd.contrib.knnx.KdNnxModule):
    x: kontext.Key = "batch.x"
    width: int = 8

    def setup(self, rngs):
        self.hidden = nnx.Linear(4, self.width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(self.width, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(self.width, 3, rngs=rngs)

    def __call__(self, x):
        return {"logits": self.head(nnx.tanh(self.norm(self.hidden(x))))}


class LinenNet(nn.Module):
    x: kontext.Key = "batch.x"
    is_training = kd.nn.train_property()

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8, use_bias=False, name="hidden")(x)
        x = nn.BatchNorm(not self.is_training, momentum=0.5, name="norm")(x)
        return {"logits": nn.Dense(3, name="head")(nn.tanh(x))}


def run(model, x=X, *, is_training=True, rngs=None, **options):
    with kd.nn.set_train_property(is_training):
        variables = model.init(jax.random.key(0), x)
        return model.apply(variables, x, rngs=rngs, mutable=True, **options)


def curves(model, workdir, state=None):
    evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(5), ds=toys.pipeline())}
    trainer = toys.trainer(model=model, workdir=workdir, log_metrics_every=1, evals=evals)
    start = state or trainer.init_state()
    end, _ = trainer.train(start)
    return start, (end, toys.rows(workdir), toys.rows(workdir, "eval"))


@pytest.fixture(scope="module")
def in_linen(tmp_path_factory):
    return curves(LinenNet(), tmp_path_factory.mktemp("linen"))


@pytest.mark.parametrize("model", [linen_from_nnx(Net), KdNet()], ids=["wrapped", "knnx"])
def test_the_same_network_learns_the_same_as_in_linen(model, in_linen, tmp_path):
    start, expected = in_linen
    _, found = curves(model, tmp_path, start)
    assert len(found[1]) == 10
    assert found[1][-1]["losses/total"] < found[1][0]["losses/total"]
    toys.assert_close(found, expected)


def test_a_run_with_dropout_and_batch_norm_resumes_bit_for_bit(tmp_path):
    trainer = toys.trainer(model=linen_from_nnx(Net, 0.5), log_metrics_every=1)
    whole, _ = trainer.replace(workdir=tmp_path / "whole").train()
    trainer.replace(workdir=tmp_path / "parts", stop_after_steps=4).train()
    resumed, _ = trainer.replace(workdir=tmp_path / "parts").train()
    toys.assert_same_bits(resumed, whole)
    assert toys.rows(tmp_path / "parts") == toys.rows(tmp_path / "whole")
    assert list(whole.collections) == ["batch_stats"]


class OwnSeed(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(x)


@pytest.mark.parametrize("model", [linen_from_nnx(nnx.Dropout, 0.5), linen_from_nnx(OwnSeed)])
def test_dropout_follows_the_runs_streams_and_is_off_in_evaluation(model):
    streams, ones = kd.train.RngStreams(seed=0), np.ones(64, np.float32)
    first, again, second = (run(model, ones, rngs=streams.train_rngs(n))[0] for n in (0, 0, 1))
    assert set(first.tolist()) == {0, 2}
    assert (first == again).all()
    assert (first != second).any()
    assert (run(model, ones, is_training=False)[0] == 1).all()


def test_a_stream_of_the_users_reaches_the_model():
    class Noise(nnx.Module):
        def __init__(self, rngs):
            self.rngs = rngs

        def __call__(self, x):
            return x + jax.random.normal(self.rngs.noise(), x.shape)

    def output(noise, default):
        rngs = {"noise": jax.random.key(noise), "default": jax.random.key(default)}
        return run(linen_from_nnx(Noise), rngs=rngs)[0]

    assert (output(0, 0) == output(0, 1)).all()
    assert (output(0, 0) != output(1, 0)).all()


def test_keys_come_from_the_instance():
    class Keyed(nnx.Module):
        x: kontext.Key

        def __init__(self, x):
            self.x = x

    assert kontext.get_keypaths(linen_from_nnx(Keyed, x="batch.image")) == {"x": "batch.image"}
    assert not kontext.is_key_annotated(linen_from_nnx(nnx.Linear, 4, 3))


def test_sown_values_and_other_methods_can_be_reached():
    model = linen_from_nnx(Net)
    _, variables = run(model, capture_intermediates=True)
    features, _ = run(model, method="encode")
    toys.assert_same_bits(variables["intermediates"]["features"], (features,))
    assert len(variables["intermediates"]["__call__"]) == 1
    assert not hasattr(model, "decode")


def test_a_linen_parent_can_call_it_twice():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = linen_from_nnx(Net)
            return layer(x)["logits"], layer(x)["logits"], layer.encode(x)

    (first, second, features), _ = run(Twice(), capture_intermediates=True)
    toys.assert_same_bits(first, second)
    assert features.shape == (8, 8)


def test_a_nested_config_trains_every_kind_of_param_and_keeps_constants(tmp_path):
    with konfig.imports():
        from flax import nnx as lazy_nnx

        from kauldron_lite import kd as lazy_kd

    wrap = lazy_kd.contrib.nn.linen_from_nnx
    layers = wrap(lazy_nnx.Sequential, wrap(lazy_nnx.LoRALinear, 4, 3, lora_rank=2), lazy_nnx.tanh)

    class Shift(nnx.Module):
        def __init__(self, rngs):
            self.by, self.scale = jax.random.normal(rngs(), (3,)), np.ones(3, np.float32)

        def __call__(self, x):
            return x * self.scale + self.by

    layers = [konfig.resolve(layers), linen_from_nnx(Shift)]
    model = kd.nn.Sequential(inputs="batch.x", layers=layers, outputs="logits")
    trainer = toys.trainer(model=model, workdir=tmp_path)
    start, (end, _) = trainer.init_state(), trainer.train()
    before, after = map(kontext.flatten_with_path, (start.params, end.params))
    assert sorted(start.collections["constants"]["layers_1"]) == ["by", "scale"]
    toys.assert_same_bits(end.collections, start.collections)
    assert sorted(key.rpartition(".")[2] for key in after) == ["bias", "kernel", "lora_a", "lora_b"]
    assert all((before[key] != after[key]).any() for key in after)
    loaded = kd.export.load(tmp_path, model=model).state
    toys.assert_same_bits(loaded.params, end.params)


def test_the_names_of_the_bridges_stay_as_they_are_in_released_checkpoints():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linen_from_nnx(nnx.Linear, 4, 3)(x), linen_from_nnx(Net)(x)

    with kd.nn.set_train_property(False):
        params = jax.eval_shape(Parent().init, jax.random.key(0), X)["params"]
    assert sorted(params) == ["KeyedNnx_0", "Nnx_0"]


def test_tied_weights_stay_one_parameter():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = (nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in "ab")
            self.b.kernel = self.a.kernel

        def __call__(self, x):
            return self.b(self.a(x))

    output, variables = run(linen_from_nnx(Tied))
    (kernel,) = jax.tree.leaves(variables)
    toys.assert_close(output, X @ kernel @ kernel)


def test_partitioning_metadata_is_followed():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    layer = linen_from_nnx(nnx.Linear, 4, 4, kernel_init=init)
    trainer = toys.trainer(
        model=kd.nn.Sequential(inputs="batch.x", layers=[layer], outputs="logits"),
        sharding=kd.sharding.ShardingStrategy(devices=2, mesh={"data": 1, "model": 2}),
        optimizer=optax.sgd(0.1),
    )
    kernel = trainer.train()[0].params["layers_0"]["kernel"]
    assert kernel.sharding.spec == jax.P(None, "model")


def test_precision_is_refused_until_the_layers_set_their_own():
    with pytest.raises(UserError, match=r"does not reach.* Net\.head sets no.*jnp\.bfloat16"):
        toys.trainer(model=linen_from_nnx(Net), precision="bfloat16").check()
    trainer = toys.trainer(model=linen_from_nnx(Net, dtype=jnp.bfloat16), precision="bfloat16")
    assert "(100%)" in trainer.check()


def test_a_hook_on_a_layer_inside_is_refused():
    hook = kd.hooks.Hook(layers="hidden", actions=[kd.hooks.Inspect()])
    callbacks = {"hooks": kd.hooks.HookManager(hooks={"look": hook})}
    with pytest.raises(UserError, match="'hidden' matches no layer"):
        toys.trainer(model=linen_from_nnx(Net), callbacks=callbacks).check()


def test_mistakes_are_named():
    with pytest.raises(UserError, match="not an instance"):
        linen_from_nnx(OwnSeed())
    with pytest.raises(UserError, match="Leave `rngs` out"):
        linen_from_nnx(Net, rngs=nnx.Rngs(0))
    with pytest.raises(UserError, match="gives a Dense"):
        run(linen_from_nnx(nn.Dense, 3))
    with pytest.raises(UserError, match="must define setup"):
        run(kd.contrib.knnx.KdNnxModule())
    with pytest.raises(AttributeError, match="Did you mean 'knnx'"):
        _ = kd.contrib.knx
