"""Frozen weights are stored once a run, and no fault in that copy loses the run."""

import json
import os
import pathlib
import shutil
import socket

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import checkpoints, kd
from kauldron_lite.checkpoints import (
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    _frozen,
    _store,
)
from kauldron_lite.state import TrainState
from tests import toys
from tests.checkpoints import test_processes
from tests.checkpoints.test_faults import either_store, files_in, names_in  # noqa: F401

BASE = np.random.default_rng(0).normal(size=(2, 512, 520)).astype(np.float32)  # Over 1 MiB each


def state_at(step, **params):
    params = {"a": BASE[0], "b": BASE[1], "head": np.full(3, step, np.float32)} | params
    state = TrainState(step=np.int32(step), params=params, collections={}, opt_state=())
    return jax.device_put(state)


def started(workdir, *steps, **options):
    """A checkpointer as a new run leaves it."""
    with Checkpointer(workdir=workdir, **options) as ckpt:
        checkpoints.note_start(ckpt, state_at(0), is_new=True)
        for step in steps:
            ckpt.save(state_at(step), step=step, metrics={"score": -step})
    return ckpt


def resumed(workdir, init=lambda: state_at(0)):
    return checkpoints.resume(Checkpointer(workdir=workdir), state_at(0), init)[0]


def shared_by(ckpt, step):
    return list(json.loads((ckpt.path(step) / "manifest.json").read_text()).get("frozen", ()))


def contents(folder):
    return {file: file.read_bytes() for file in files_in(folder)}


def size_of(folder):
    return sum(file.stat().st_size for file in files_in(folder))


def damage(workdir, how="flip"):
    folder = pathlib.Path(workdir) / "checkpoints/frozen"
    file = (
        folder / "manifest.json"
        if how == "manifest"
        else max(files_in(folder), key=os.path.getsize)
    )
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:-1] if how == "cut" else content)
    if how == "gone":
        shutil.rmtree(folder)


@pytest.mark.usefixtures("either_store")
def test_the_best_and_the_latest_restore_after_the_others_have_gone(tmp_path):
    ckpt = started(tmp_path, 1, max_to_keep=1, best_metric_path="score")
    first = contents(tmp_path / "checkpoints/frozen")
    with ckpt:
        for step, score in (2, 5), (3, 0), (4, 0):
            ckpt.save(state_at(step), step=step, metrics={"score": score})
    assert (names_in(tmp_path), ckpt.best_step) == (["ckpt_2", "ckpt_4", "frozen"], 2)
    assert contents(tmp_path / "checkpoints/frozen") == first
    for step in 2, 4:
        assert size_of(ckpt.path(step)) < 10_000
        toys.assert_same_bits(ckpt.replace().restore(state_at(0), step=step), state_at(step))


def test_a_weight_that_changes_by_one_bit_goes_back_into_the_step(tmp_path):
    changed = BASE[0].copy()
    changed[7, 7] = np.nextafter(changed[7, 7], np.float32(9))
    with started(tmp_path, 1) as ckpt:
        ckpt.save(state_at(2, a=changed), step=2)
    assert [shared_by(ckpt, step) for step in (1, 2)] == [["params.a", "params.b"], ["params.b"]]
    toys.assert_same_bits(ckpt.restore(state_at(0), step=1), state_at(1))
    shutil.rmtree(tmp_path / "checkpoints/frozen")
    toys.assert_same_bits(resumed(tmp_path), state_at(2, a=changed))
    toys.assert_same_bits(ckpt.restore(state_at(0), step=1), state_at(1))


def test_nothing_is_shared_before_a_weight_has_moved_or_if_little_stays(tmp_path):
    with started(tmp_path, 0) as ckpt:
        ckpt.save(state_at(0, a=-BASE[0], b=-BASE[1]), step=1)
    assert names_in(tmp_path) == ["ckpt_0", "ckpt_1"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_a_fingerprint_tells_values_and_places_but_no_shardings(dtype):
    def of(array):
        return _frozen._fingerprints(["params"], {"params": array})["params"]

    x = np.arange(-32, 32).reshape(8, 8).astype(dtype)
    others = [x, x.T, x[::-1], x[:, ::-1], -x, np.roll(x, 1), 0 * x, x.reshape(4, 16)]
    assert len(set(map(of, others))) == len(others)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    assert of(jax.device_put(x, jax.NamedSharding(mesh, jax.P("b", "a")))) == of(x)


def test_fingerprints_are_part_of_the_format():
    leaves = {"params.w": np.arange(6, dtype=np.float32).reshape(2, 3), "params.s": np.int8(-1)}
    assert _frozen._fingerprints(leaves, leaves) == {
        "params.s": "int8[]:6c63d5830922ca05",
        "params.w": "float32[2, 3]:df718940c21292bb",
    }


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("how", ["cut", "flip", "gone", "manifest"])
def test_a_resume_rebuilds_a_damaged_copy_and_sets_no_step_aside(tmp_path, how, caplog):
    ckpt = started(tmp_path, 1, 2)
    damage(tmp_path, how)
    before = contents(tmp_path)
    for read in ckpt.restore, ckpt.resume:
        with pytest.raises(DamagedCheckpointError, match="ckpt_2 needs its run's frozen weights"):
            read(state_at(0))
    with pytest.raises(DamagedCheckpointError, match=r"has failed.* another `params\.b`"):
        resumed(tmp_path, lambda: state_at(0, b=BASE[0]))
    assert contents(tmp_path) == before
    toys.assert_same_bits(resumed(tmp_path), state_at(2))
    assert names_in(tmp_path) == ["ckpt_1", "ckpt_2", "frozen"]
    assert "has been rebuilt" in caplog.text


def test_a_damaged_step_is_still_set_aside(tmp_path):
    files_in(started(tmp_path, 1, 2).path(2))[0].write_bytes(b"")
    toys.assert_same_bits(resumed(tmp_path, init=None), state_at(1))


@pytest.mark.parametrize("how", ["cut", "gone", "manifest"])
def test_a_running_job_writes_a_broken_copy_again(tmp_path, how):
    with started(tmp_path, 1) as ckpt:
        damage(tmp_path, how)
        ckpt.save(state_at(2), step=2)
    for step in 1, 2:
        toys.assert_same_bits(ckpt.restore(state_at(0), step=step), state_at(step))


def test_a_step_that_is_copied_elsewhere_says_what_it_lacks(tmp_path):
    started(tmp_path / "run", 1)
    with Checkpointer(workdir=tmp_path / "other") as other:
        checkpoints.note_start(other, state_at(0, a=BASE[1]), is_new=True)
        other.save(state_at(5, a=BASE[1]), step=5)
    for name in "new", "other":
        shutil.copytree(tmp_path / "run/checkpoints/ckpt_1", tmp_path / name / "checkpoints/ckpt_1")
    with pytest.raises(CheckpointError, match="frozen holds other weights"):
        other.restore(state_at(0), step=1)
    loader = kd.ckpts.PartialKauldronLoader(
        workdir=tmp_path / "new", new_to_old={"params.b": "params.a", "params.head": "params.head"}
    )
    with pytest.raises(CheckpointError, match="Copy that run's folder `checkpoints/frozen` here"):
        loader.transform(state_at(0))
    shutil.copytree(tmp_path / "run/checkpoints/frozen", tmp_path / "new/checkpoints/frozen")
    toys.assert_same_bits(loader.transform(state_at(0)).params, state_at(1, b=BASE[0]).params)


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("moment", ["first save", "rebuilding"])
def test_a_kill_between_any_two_changes_loses_nothing(tmp_path, monkeypatch, moment):
    """A copy of the workdir, made before each change to it, is what a kill there would leave."""
    run, copies = tmp_path / "run", []
    ckpt = started(run, *[1] * (moment == "rebuilding"))

    def after_a_copy(change):
        def wrapped(*args, **kwargs):
            copies.append(shutil.copytree(run, tmp_path / str(len(copies))))
            return change(*args, **kwargs)

        return wrapped

    if moment == "rebuilding":
        damage(run)
    with monkeypatch.context() as patch, ckpt:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        patch.setattr(_store, "_walk", after_a_copy(_store._walk))
        resumed(run) if moment == "rebuilding" else ckpt.save(state_at(1), step=1)

    assert len(copies) >= 4
    for workdir in [*copies, run]:
        found = checkpoints.resume(Checkpointer(workdir=workdir), state_at(0), lambda: state_at(0))
        if found or moment == "rebuilding" or workdir == run:
            toys.assert_same_bits(found[0], state_at(1))
            assert len(list((workdir / "checkpoints/frozen").iterdir())) == 2
        else:  # What a run that never saved has left binds no later run.
            assert "frozen" not in names_in(workdir)


def test_a_full_disk_is_an_error_and_leaves_nothing(disk):
    with pytest.raises(CheckpointError, match=r"Could not save .*frozen: .*No space left"):
        started(disk, 1)
    assert names_in(disk) == []


class Wide(nn.Module):
    """Its base holds numbers that adding a zero could change."""

    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        for name in "ab":
            start = np.concatenate([[-0.0, 1e-40], BASE[0].flat[2:]]).astype(np.float32)
            weight = self.param(name, lambda _, start=start: jnp.asarray(start))
            x = x + weight[:4]
        return {"logits": nn.Dense(3, name="head")(x)}


def trainer(workdir, steps, trained=("head",), optimizer=None, **fields):
    optimizer = kd.optim.partial_updates(optimizer or optax.sgd(0.1), kd.optim.select([*trained]))
    defaults = {
        "model": Wide(),
        "optimizer": optimizer,
        "checkpointer": Checkpointer(save_interval_steps=2, max_to_keep=None),
    }
    return toys.trainer(workdir=workdir, num_train_steps=steps, **defaults | fields)


def test_a_run_loses_its_copy_and_resumes_to_the_same_bits_and_is_read_by_others(tmp_path):
    def adam(workdir, steps):
        late = kd.evals.Evaluator(run=kd.evals.StandaloneEveryCheckpoint(), ds=toys.pipeline())
        return trainer(workdir, steps, optimizer=optax.adam(0.1), evals={"late": late})

    expected = adam(None, 4).replace(evals={}).train()[0]
    adam(tmp_path, 2).train()
    damage(tmp_path)
    toys.assert_same_bits((run := adam(tmp_path, 4)).train()[0], expected)
    assert [size_of(run.checkpointer.path(step)) < 10_000 for step in (2, 4)] == [True, True]
    damage(tmp_path, "gone")
    run.train()  # It has finished, and so only mends.
    run.continuous_eval(timeout=5)
    assert toys.steps(tmp_path, "late") == [2, 4]


def test_a_callback_changes_a_frozen_weight_and_a_resume_freezes_others(tmp_path):
    def change(ctx):
        if ctx.step == 3:
            params = ctx.state.params
            ctx.replace_state(ctx.state.replace(params=params | {"a": params["a"] + 1}))

    callbacks = {"change": toys.callback(on_step_end=change)}
    states = {4: trainer(tmp_path, 4, callbacks=callbacks).train()[0]}
    states[6] = trainer(tmp_path, 6).train()[0]
    states[8] = (run := trainer(tmp_path, 8, trained=["b"])).train()[0]
    found = [shared_by(run.checkpointer, step) for step in (2, 4, 6, 8)]
    assert found == [["params.a", "params.b"], ["params.b"], ["params.b"], []]
    for step, state in states.items():
        toys.assert_same_bits(run.checkpointer.restore(run.state_specs, step=step), state)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_a_run_that_freezes_nothing_writes_steps_that_stand_alone(tmp_path, name, compiled):
    run = trainer(tmp_path, 2).replace(optimizer=getattr(optax, name)(0.1))
    run.train()
    assert (names_in(tmp_path), shared_by(run.checkpointer, 2)) == (["ckpt_2"], [])
    assert any("_hash" in program for program in compiled) == (name == "sgd")


TWO_PROCESSES = """
import sys
import jax, numpy as np

workdir, address, index = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from kauldron_lite import checkpoints

sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))
base = np.random.default_rng(0).random(2**19, np.float32)

def state_at(step):
    whole = {"base": base, "head": np.full(4, step, np.float32)}
    place = lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
    return {"params": jax.tree.map(place, whole)}

with checkpoints.Checkpointer(workdir=workdir, max_to_keep=1) as ckpt:
    checkpoints.note_start(ckpt, state_at(0), is_new=True)
    for step in 1, 2:
        ckpt.save(state_at(step), step=step)
if index == "0":
    for file in ckpt.path(2).parent.glob("frozen/arrays_*/ocdbt.process_1/d/*"):
        file.write_bytes(b"damaged")
state, _ = checkpoints.resume(ckpt, state_at(0), lambda: state_at(0))
for shard in state["params"]["base"].addressable_shards:
    np.testing.assert_array_equal(shard.data, base[shard.index])
"""


def test_two_processes_share_and_rebuild_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [test_processes.start(TWO_PROCESSES, tmp_path, address, i) for i in (0, 1)]
    for _, errors, status in test_processes.finish(*processes):
        assert (status, "has been rebuilt" in errors) == (0, True), errors
    ckpt = Checkpointer(workdir=tmp_path)
    assert (names_in(tmp_path), shared_by(ckpt, 2)) == (["ckpt_2", "frozen"], ["params.base"])
    base = np.random.default_rng(0).random(2**19, np.float32)
    expected = {"params": {"base": base, "head": np.full(4, 2, np.float32)}}
    toys.assert_same_bits(ckpt.restore(expected), expected)
