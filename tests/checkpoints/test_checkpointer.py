import datetime
import math
import threading
import types

import jax
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import fill
from kauldron_lite.checkpoints import (
    Checkpointer,
    CheckpointError,
    MissingCheckpointError,
    NoopCheckpointer,
    _manifest,
    _orbax,
    _writing,
)


def save_with(checkpointer, state_at, name, values):
    with checkpointer:
        for step, value in enumerate(values, start=1):
            metrics = None if value is None else {name: value}
            checkpointer.save(state_at(step), step=step, metrics=metrics)


def test_it_saves_at_the_interval_and_the_listed_steps_but_never_at_zero(tmp_path, state_at):
    with Checkpointer(workdir=tmp_path, save_interval_steps=4, save_on_steps=[0, 5]) as ckpt:
        started = [step for step in range(10) if ckpt.maybe_save(state_at(step), step=step)]
    assert started == ckpt.all_steps == [4, 5, 8]
    assert [ckpt.when.next_step(step) for step in (0, 4, 5)] == [4, 5, 8]


def test_creating_and_reading_touch_no_file(tmp_path, state_at):
    ckpt, state = Checkpointer(workdir=tmp_path / "run"), state_at(0)
    assert (ckpt.all_steps, ckpt.latest_step, ckpt.best_step, ckpt.poll()) == ([], None, None, [])
    assert ckpt.resume(state) is None
    assert ckpt.restore(state, noop_if_missing=True) is state
    with pytest.raises(MissingCheckpointError, match="There is no checkpoint in"):
        ckpt.restore(state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ckpt", [NoopCheckpointer(), Checkpointer(workdir=None)])
def test_with_nowhere_to_save_nothing_is_saved(ckpt, state_at):
    state = state_at(1000)
    assert not ckpt.should_save(1000)
    assert not ckpt.save(state, step=1000)
    assert (ckpt.all_steps, ckpt.when.next_step(0), ckpt.path(1000)) == ([], None, None)
    assert ckpt.resume(state) is None
    assert ckpt.restore(state, noop_if_missing=True) is state


def test_the_workdir_is_inherited(tmp_path):
    with pytest.raises(UserError, match=r"Checkpointer\.workdir is not set"):
        _ = Checkpointer().all_steps
    filled = fill(Checkpointer(), types.SimpleNamespace(workdir=tmp_path))
    assert str(filled.path(3)) == str(tmp_path / "checkpoints" / "ckpt_3")


def test_a_relative_workdir_with_odd_characters(tmp_path, monkeypatch, saved, state_at):
    monkeypatch.chdir(tmp_path)
    assert saved(1, workdir="my rün [1] 50%20 #").restore(state_at(0)).step == 1
    assert (tmp_path / "my rün [1] 50%20 #" / "checkpoints" / "ckpt_1").is_dir()


def test_a_step_is_invisible_until_durable_and_then_reported_once(saved, state_at, monkeypatch):
    ckpt, release, finalize = saved(1, max_to_keep=1), threading.Event(), _orbax.finalize
    assert ckpt.poll() == [1]
    monkeypatch.setattr(_orbax, "finalize", lambda folder: release.wait() and finalize(folder))
    ckpt.save(state_at(2), step=2)
    try:
        assert (ckpt.poll(), ckpt.all_steps, ckpt.path(2).exists()) == ([], [1], False)
    finally:
        release.set()
    while not (steps := ckpt.poll()):
        pass
    assert (steps, ckpt.poll(), ckpt.all_steps) == ([2], [], [2])


def test_the_state_may_be_donated_as_soon_as_save_returns(tmp_path, state_at):
    advance = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    ckpt, state = Checkpointer(workdir=tmp_path), state_at(0)
    for step in (1, 2, 3):
        state = advance(state)
        ckpt.save(state, step=step)
    advance(state)
    for step in (1, 2, 3):
        assert ckpt.restore(state_at(0), step=step).params["head"]["kernel"][0, 0] == step


def test_an_existing_step_is_replaced_only_by_force(saved, state_at):
    ckpt = saved(1)
    with pytest.raises(CheckpointError, match=r"ckpt_1 exists\. Pass force=True"):
        ckpt.save(state_at(7), step=1)
    ckpt.save(state_at(7), step=1, force=True, progress="new")
    assert (ckpt.restore(state_at(0)).step, ckpt.read_progress(1)) == (7, "new")
    assert len(list(ckpt.path(1).iterdir())) == 2


def test_a_step_below_the_latest_is_saved(saved):
    assert saved(5, 2, max_to_keep=1).all_steps == [2, 5]


def test_a_missing_step_names_the_others(saved, state_at):
    with pytest.raises(MissingCheckpointError, match=r"ckpt_3\. The choices are '1', '2'"):
        saved(1, 2).restore(state_at(0), step=3)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [3, 4, 5]),
        ({"max_to_keep": None}, [1, 2, 3, 4, 5]),
        ({"max_to_keep": 1, "keep_period": 2}, [2, 4, 5]),
    ],
)
def test_retention(saved, options, kept):
    ckpt = saved(1, 2, 3, 4, 5, **options)
    assert sorted(x.name for x in ckpt.path(1).parent.iterdir()) == [f"ckpt_{n}" for n in kept]


def test_a_save_does_not_read_every_kept_manifest_again(tmp_path, state_at, monkeypatch):
    ckpt = Checkpointer(workdir=tmp_path, max_to_keep=1, keep_period=1)
    save_with(ckpt, state_at, "", [None] * 4)
    read, seen = _manifest.Manifest.read, set()
    monkeypatch.setattr(_manifest.Manifest, "read", lambda x: seen.add(x.name) or read(x))
    with ckpt:
        ckpt.save(state_at(5), step=5)
    assert (seen, ckpt.all_steps) == ({"ckpt_5"}, [1, 2, 3, 4, 5])


def test_the_best_gives_up_its_place_once_it_is_damaged(tmp_path, state_at):
    ckpt = Checkpointer(workdir=tmp_path, max_to_keep=1, best_metric_path="eval/metrics/x")
    save_with(ckpt, state_at, "eval/metrics/x", [9, 5])
    (ckpt.path(1) / "manifest.json").write_text("{}")
    with ckpt:
        ckpt.save(state_at(3), step=3, metrics={"eval/metrics/x": 1})
    assert (ckpt.all_steps, ckpt.best_step) == ([1, 2, 3], 2)


def test_retention_by_time(saved, monkeypatch):
    clock = iter([0, 40, 70, 100, 120])
    monkeypatch.setattr(_writing, "time", types.SimpleNamespace(time=lambda: next(clock)))
    minute = datetime.timedelta(minutes=1)
    assert saved(1, 2, 3, 4, 5, max_to_keep=1, keep_time_interval=minute).all_steps == [1, 3, 5]


def test_the_best_never_deletes_the_latest(tmp_path, state_at):
    name = "eval/losses/total"
    ckpt = Checkpointer(workdir=tmp_path, max_to_keep=1, best_metric_path=name, best_mode="min")
    save_with(ckpt, state_at, name, [1, 2, 3, 4, 5])
    restarted = ckpt.replace()
    assert (restarted.all_steps, restarted.best_step) == ([1, 5], 1)
    assert restarted.resume(state_at(0))[0].step == 5


def test_kauldrons_spelling_and_steps_without_a_finite_metric(tmp_path, state_at):
    ckpt = Checkpointer(workdir=tmp_path, max_to_keep=2, best_metric_path="eval.accuracy")
    save_with(ckpt, state_at, "eval/metrics/accuracy", [math.nan, 0.5, None, 0.5, 0.1, math.nan])
    assert (ckpt.all_steps, ckpt.best_step) == ([2, 4, 6], 2)


def test_a_misspelt_best_metric_is_reported(tmp_path, state_at, caplog):
    ckpt = Checkpointer(workdir=tmp_path, max_to_keep=1, best_metric_path="eval/losses/totl")
    with pytest.raises(UserError, match="Did you mean 'eval/losses/total'"):
        ckpt._check_metric_names(["eval/losses/total"])
    save_with(ckpt, state_at, "eval/losses/total", [1, 2])
    assert caplog.text.count("Did you mean 'eval/losses/total'") == 1
    assert (ckpt.all_steps, ckpt.best_step) == ([2], None)


@pytest.mark.parametrize(
    "options",
    [
        {"save_interval_steps": 0},
        {"max_to_keep": 0},
        {"keep_period": 1.5},
        {"keep_time_interval": 60},
        {"save_on_steps": 5},
        {"save_on_steps": [-1]},
        {"best_mode": "lowest"},
        {"best_metric_path": len},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_settings_name_the_field(options):
    with pytest.raises(UserError, match=f"Checkpointer.{next(iter(options))}"):
        Checkpointer(**options)
