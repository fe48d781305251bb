import flax.linen as nn
import jax
import numpy as np
import pytest

from kauldron_lite import kd, kontext
from kauldron_lite._errors import UserError
from tests import toys

KERNEL = np.arange(32, dtype=np.float32).reshape(4, 8)


class Backbone(kd.nn.Preloaded):
    on_load: object = None
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True, name="norm")(nn.Dense(8, name="hidden")(x))
        return {"logits": nn.Dense(3, name="head")(x)}

    @nn.nowrap
    def load_variables(self, specs):
        kernel = self.on_load(specs) if self.on_load else None
        return {
            "params": {"hidden": {"kernel": KERNEL if kernel is None else kernel}},
            "batch_stats": {"norm": {"mean": np.full(8, 2.0)}},
        }


class Parent(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return nn.remat(Backbone)(name="teacher")(x)


@pytest.mark.parametrize(
    ("model", "path"),
    [(Backbone(), ""), (Parent(), ".teacher"), (kd.nn.Lora(Backbone(), layers="hidden"), "")],
)
def test_a_run_starts_from_the_weights_wherever_the_module_sits(model, path):
    state = toys.trainer(model=model).init_state()
    params = kontext.get_by_path(state, f"params{path}")
    toys.assert_same_bits(params["hidden"]["kernel"], KERNEL)
    assert np.std(params["head"]["kernel"]) > 0.1
    mean = kontext.get_by_path(state, f"collections.batch_stats{path}.norm.mean")
    toys.assert_same_bits(mean, np.full(8, 2, np.float32))


def test_only_a_new_run_loads_and_it_is_told_the_sharding_and_type(tmp_path):
    seen = []
    trainer = toys.trainer(
        model=Backbone(seen.append),
        workdir=tmp_path,
        num_train_steps=1,
        precision=kd.train.Precision("bfloat16", param_dtype="bfloat16"),
        sharding=kd.sharding.ShardingStrategy(
            devices=2, params=kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
        ),
    )
    trainer.check()
    assert not seen
    trainer.train()
    state, _ = trainer.replace(num_train_steps=2).train()
    (specs,) = seen
    spec, kernel = specs["params"]["hidden"]["kernel"], state.params["hidden"]["kernel"]
    assert (spec.dtype, spec.sharding) == (jax.numpy.bfloat16, kernel.sharding)
    assert not kernel.is_fully_replicated


def test_weights_of_another_shape_are_named():
    with pytest.raises(UserError, match=r"`params.hidden.kernel` with shape \(8, 4\).* \(4, 8\)"):
        toys.trainer(model=Backbone(lambda _: KERNEL.T)).init_state()


def test_a_cached_trace_hides_no_module(monkeypatch):
    monkeypatch.setattr("kauldron_lite.nn._preloaded.Preloads._has_met_any", False)
    jitted = nn.jit(Backbone)

    class Outer(Parent):
        @nn.compact
        def __call__(self, x):
            return jitted(name="teacher")(x)

    for _ in range(2):
        state = toys.trainer(model=Outer()).init_state()
        toys.assert_same_bits(state.params["teacher"]["hidden"]["kernel"], KERNEL)
