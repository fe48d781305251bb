"""Everyone who reads a pipeline must see the same batches after its `batch_transforms`."""

import dataclasses
import itertools
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.faults import test_spikes as spikes

RAW = np.arange(24, dtype=np.int32)


def jitter(batch, key):
    """Whole numbers, so that no rounding can hide or feign a difference."""
    noise = jax.random.randint(key, batch["raw"].shape, 0, 64)
    return {"x": jnp.float32(64 * batch["raw"] + noise)}


def batches():
    return ({"raw": rows} for rows in RAW.reshape(-1, 8))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Own(kd.data.Pipeline):
    steps_per_epoch = 3

    def __iter__(self):
        while True:
            yield from batches()


class OwnSubclass(Own):
    def __iter__(self):
        yield from super().__iter__()

    def iter_from(self, step, state=None):
        return itertools.islice(self, step, None)


def in_memory(**fields):
    return toys.pipeline({"raw": RAW}, **{"batch_transforms": [jitter]} | fields)


def on_grain(**fields):
    examples = [{"raw": x} for x in RAW]
    return kd.data.py.DataSource(examples, shuffle=False, batch_size=8, num_workers=0, **fields)


PIPELINES = {
    "in memory": in_memory,
    "iterable": lambda **fields: kd.data.IterablePipeline(batches, steps_per_epoch=3, **fields),
    "on demand": lambda **x: kd.data.IterablePipeline(batches, steps_per_epoch=3, lookahead=1, **x),
    "grain": on_grain,
    "own": Own,
    "own subclass": OwnSubclass,
}


def first(ds, count=8):
    return np.array([batch["x"] for batch in itertools.islice(ds, count)])


@pytest.fixture(scope="module")
def expected():
    return first(in_memory(seed=0))


def trainer(ds, **fields):
    """Each loss is its batch's mean times the weight, and SGD takes that mean off the weight."""
    return toys.scalar_trainer([0], **{"train_ds": ds, "num_train_steps": 8, "seed": 0} | fields)


def weight(state):
    return float(state.params["w"])


def after(batches):
    return 1 - batches.mean(1).sum()


def test_each_batch_and_example_has_its_own_draws_that_follow_the_seed(expected):
    np.testing.assert_array_equal(expected // 64, np.resize(RAW, (8, 8)))
    assert len({tuple(row) for row in expected % 64}) == 8
    assert all(len(set(row)) > 1 for row in expected % 64)
    assert (first(in_memory(seed=1)) != expected).mean() > 0.9
    twice = [lambda batch, key: {"raw": jnp.int32(jitter(batch, key)["x"])}, jitter]
    x = first(in_memory(seed=0, batch_transforms=twice))
    assert (x // 64 == expected).all() and (x % 64 != expected % 64).mean() > 0.9


@pytest.mark.parametrize("kind", PIPELINES)
def test_every_way_to_read_every_pipeline_agrees(kind, expected):
    ds = PIPELINES[kind](seed=0, batch_transforms=[jitter])
    assert ds.element_spec == {"x": jax.ShapeDtypeStruct((8,), np.float32)}
    np.testing.assert_array_equal(first(ds), expected)
    np.testing.assert_array_equal(first(ds.iter_from(5), 3), expected[5:])
    np.testing.assert_array_equal(first(ds.one_pass()), expected[:3])


@pytest.mark.parametrize("kind", ["in memory", "on demand", "grain", "own subclass"])
def test_training_and_its_callbacks_see_those_batches(kind, expected):
    ds, seen = PIPELINES[kind](batch_transforms=[jitter]), []
    watch = toys.callback(kd.callbacks.EveryNSteps(3), on_step_end=lambda x: seen.append(x.batch))
    state, _ = trainer(ds, callbacks={"watch": watch}).train()
    assert weight(state) == after(expected)
    np.testing.assert_array_equal(first(seen), expected[2::3])


def test_on_policy_batches_are_transformed(expected):
    ds = kd.data.OnPolicyPipeline(
        make_batch=lambda state, key: {"raw": RAW.reshape(3, 8)[int(state.step) % 3]},
        batch_transforms=[jitter],
    )
    assert weight(trainer(ds).train()[0]) == after(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"steps_per_dispatch": 1},
        {"num_microbatches": 2},
        {"sharding": kd.sharding.ShardingStrategy(devices=4)},
    ],
    ids=str,
)
def test_how_the_run_is_cut_up_changes_nothing(fields, expected):
    assert weight(trainer(in_memory(), **fields).train()[0]) == after(expected)


def test_a_resume_a_replay_and_a_rewind_follow_the_cursor(tmp_path, expected):
    checkpointer = kd.ckpts.Checkpointer(save_interval_steps=4)
    run = trainer(in_memory(), workdir=tmp_path, checkpointer=checkpointer, num_train_steps=6)
    run.replace(stop_after_steps=4).train()
    assert weight(run.train()[0]) == after(expected[:6])
    np.testing.assert_array_equal(run.replay(6).batch["x"], expected[5])
    run.rewind(4, skip_batches=2)
    assert weight(run.train()[0]) == after(expected[[0, 1, 2, 3, 6, 7]])
    np.testing.assert_array_equal(run.replay(5).batch["x"], expected[6])


def test_batches_of_several_shapes_keep_their_numbers():
    source = [{"raw": RAW[: 4 + 4 * (n % 2)]} for n in range(8)]
    ds = kd.data.IterablePipeline(source, num_epochs=1, seed=0, batch_transforms=[jitter])
    assert weight(trainer(ds).train()[0]) == 1 - sum(batch["x"].mean() for batch in ds)


def test_another_seed_compiles_no_other_step(compiled):
    def compilations(seed):
        compiled.clear()
        trainer(in_memory(), seed=seed).train()
        return [name for name in compiled if "_run" in name]

    assert len(compilations(1)) == 1
    assert compilations(2) == []


class Plain(kd.evals.Evaluator):
    def step(self, **inputs):
        return super().step(**inputs)


@pytest.mark.parametrize("kind", [kd.evals.Evaluator, Plain])
def test_an_evaluator_sees_what_one_pass_shows(kind):
    seen = []
    ds = in_memory(batch_size=10, seed=3)
    run = trainer(
        in_memory(),
        evals={"eval": kind(run=kd.evals.Once(0), ds=ds)},
        callbacks={"watch": toys.callback(on_eval_batch=lambda ctx: seen.append(ctx.batch["x"]))},
        num_train_steps=1,
    )
    shown = np.concatenate([batch["x"] for batch in ds.one_pass()])
    aux = run.evals["eval"].evaluate(run.init_state(), 0)
    assert aux.scalars()["losses/value"] == pytest.approx(shown.mean(), rel=1e-6)
    run.train()
    np.testing.assert_array_equal(np.concatenate(seen[:3]), shown)


def test_a_pipeline_can_be_pickled(expected):
    ds = Own(seed=0, batch_transforms=[jitter])
    np.testing.assert_array_equal(first(pickle.loads(pickle.dumps(ds))), expected)


def test_a_draw_that_reaches_no_operation_is_allowed():
    """So is one by another thread."""
    ds = in_memory(seed=0, batch_transforms=[lambda batch, key: (random.random(), batch)[1]])
    assert set(ds.element_spec) == {"raw"}


def test_text_goes_around_the_transforms():
    ds = toys.pipeline({"raw": RAW, "name": RAW.astype(str)}, seed=0, batch_transforms=[jitter])
    assert next(iter(ds))["name"].tolist() == list("01234567")
    assert set(ds.element_spec) == {"name", "x"}


def test_a_position_is_still_told():
    ds = on_grain(seed=0, transforms=[Odd()], batch_transforms=[jitter], batch_drop_remainder=False)
    whole, iterator = list(ds.take(3)), ds.iter_from(0)
    next(iterator)
    toys.assert_same_bits(
        list(itertools.islice(ds.iter_from(1, iterator.get_state()), 2)), whole[1:]
    )


class Odd(kd.data.FilterTransform):
    def filter(self, element):
        return element["raw"] % 2


def halve(batch, key):
    return {"x": batch["raw"][:4]}


def mirror_by_chance(batch, key):
    return {"x": batch["raw"][::-1] if np.random.rand() < 0.5 else batch["raw"]}


def crop_by_chance(batch, key):
    first = random.randrange(4)
    return {"x": jnp.tile(batch["raw"][first : first + 4], 2)}


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (halve, r"train_ds: batch_transforms\[1\] \(halve\): It changes the batch size: `batch.x`"),
        (lambda batch, key: {"x": np.sqrt(batch["raw"])}, "cannot be traced"),
        (lambda batch, key: batch if batch["raw"][0] else {}, "cannot be traced"),
        (lambda batch, key: {"x": batch["raw"][batch["raw"] > 2]}, "cannot be traced"),
        (lambda batch, key: None, "Is `return` missing"),
        (lambda batch, key: (batch, key), "Return only the batch"),
        (lambda batch, key: {"x": batch["raw"] + np.random.rand(8)}, "same for every batch"),
        (lambda batch, key: {"x": batch["raw"] + random.random()}, "same for every batch"),
        (mirror_by_chance, "same for every batch"),
        (crop_by_chance, "same for every batch"),
        (lambda batch: batch, "must take a batch and a key"),
        (kd.data.RandomFlipLeftRight(key="raw"), "belongs in `transforms`"),
        (kd.data.augment.Normalize, r"Write Normalize\(...\)"),
    ],
)
def test_a_bad_transform_is_named_before_step_1(transform, words):
    with pytest.raises(UserError, match=words) as raised:
        trainer(in_memory(batch_transforms=[lambda batch, key: batch, transform])).check()
    assert "batch_transforms[1]" in str(raised.value)


def test_transforms_in_the_wrong_place_are_refused():
    with pytest.raises(UserError, match="Normalize belongs in `batch_transforms`"):
        in_memory(transforms=[kd.data.augment.Normalize()])
    with pytest.raises(UserError, match="Set batch_transforms on the Mix"):
        kd.data.py.Mix([on_grain(batch_transforms=[jitter])], batch_size=8)


def test_the_spike_guard_heals_as_if_the_data_had_come_transformed(tmp_path):
    """Its trials need the transform too: without it a batch has no targets."""

    def with_targets(batch, key):
        noise = jax.random.randint(key, batch["clean"].shape, -8, 9) / 64
        return {"x": batch["x"], "y": batch["clean"] + noise}

    def heal(workdir, ds):
        callbacks = spikes.sabotage(lambda x: x + 3)
        run = spikes.regression(workdir, callbacks=callbacks, train_ds=ds, num_train_steps=300)
        return run, run.train()[0].params, spikes.record(workdir)

    x = np.random.default_rng(0).normal(size=(400 * 16, 4)).astype(np.float32)
    raw = {"x": x, "clean": x @ spikes.WEIGHTS[:, None]}
    ds = toys.pipeline(raw, 16, seed=0, batch_transforms=[with_targets])
    run, params, (refused, rewinds) = heal(tmp_path / "a", ds)
    assert [rewind["by_guard"] for rewind in rewinds] == [True]
    ready = jax.tree.map(lambda *parts: np.concatenate(parts), *ds.take(400))
    _, expected, record = heal(tmp_path / "b", toys.pipeline(ready, 16))
    assert (refused, rewinds) == record
    logged = toys.rows(tmp_path / "a")[-1]["losses/total"]
    assert run.replay(300).loss_total == pytest.approx(logged, rel=1e-6)
    toys.assert_close(params, expected)
