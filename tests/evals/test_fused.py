"""The device loop of an evaluation, against one dispatch a batch."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.evals import _fused
from tests import toys


class OneByOne(kd.evals.Evaluator):
    def step(self, **inputs):
        return super().step(**inputs)


class Noisy(toys.Scalar):
    def __call__(self, x):
        return super().__call__(x) + jax.random.normal(self.make_rng("default"), x.shape)


def evaluate(kind, ds, **fields):
    summaries = {"seen": kd.summaries.HistogramSummary(tensor="preds")}
    evaluator = kind(run=kd.evals.Once(0), ds=ds, summaries=summaries)
    trainer = toys.scalar_trainer([1] * 4, 4, evals={"test": evaluator}, **fields)
    return trainer.evals["test"].evaluate(trainer.init_state(), 0).compute()


@pytest.fixture
def loops(monkeypatch):
    """The number of batches in each dispatch of the loop."""
    counts, unstack = [], _fused._unstack
    monkeypatch.setattr(_fused, "_unstack", lambda *x: counts.append(len(x[-1])) or unstack(*x))
    return counts


@pytest.mark.parametrize("devices", [1, 4])
def test_each_batch_has_its_own_data_and_random_numbers(devices, loops):
    ds = toys.pipeline({"x": np.arange(4 * 70 + 3, dtype=np.float32)}, 4)
    fields = {"model": Noisy(), "sharding": kd.sharding.ShardingStrategy(devices=devices)}
    fields["rng_streams"] = kd.train.RngStreams(
        [kd.train.RngStream("default", init=True, eval=True)]
    )
    plain, fused = (evaluate(kind, ds, **fields) for kind in (OneByOne, kd.evals.Evaluator))
    assert loops == [64, 6]
    toys.assert_close(fused.loss_values, plain.loss_values, 1e-6)
    toys.assert_close(*(x.summary_values["summaries/seen"].tensor for x in (fused, plain)), 1e-6)


def test_a_source_that_reuses_its_array_and_changes_its_size(loops):
    def source():
        shared = np.zeros(2, np.float32)
        for value, size in enumerate([2, 2, 2, 1, 0, 2, 2]):
            shared[:] = value
            yield {"x": shared[:size] if size == 2 else shared[:size].copy()}

    output = evaluate(kd.evals.Evaluator, kd.data.IterablePipeline(source=source, num_epochs=1))
    seen = output.summary_values["summaries/seen"].tensor
    assert (seen.tolist(), loops) == ([0, 0, 1, 1, 2, 2, 3, 5, 5, 6, 6], [3, 2])


def test_large_states_shorten_the_loop(loops):
    evaluate(kd.evals.Evaluator, toys.pipeline({"x": np.ones(5 * 2**17, np.float32)}, 2**17))
    assert loops == [3, 2]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU is slow at it")
@pytest.mark.parametrize("groups", [1, 2])
def test_only_convolutions_in_groups_stay_out_of_the_loop(groups, loops):
    class Grouped(nn.Module):
        x: kd.kontext.Key = "batch.x"

        @nn.compact
        def __call__(self, x):
            x = nn.Conv(4, 2, feature_group_count=groups)(x.reshape(-1, 2, 2))
            return {"logits": nn.Dense(3)(x.mean(1))}

    evaluator = kd.evals.Evaluator(run=kd.evals.Once(0), ds=toys.pipeline())
    trainer = toys.trainer(model=Grouped(), evals={"test": evaluator})
    assert trainer.evals["test"].evaluate(trainer.init_state(), 0).scalars()
    assert bool(loops) == (groups == 1)
