"""Events that go by the clock. Here it ticks a second whenever it is read."""

import itertools
import json
import math
import sys

import jax
import pytest

from kauldron_lite import kd, sharding
from kauldron_lite._errors import UserError
from kauldron_lite.loop._clock import Clock
from tests import toys
from tests.sharding.test_processes import run_two


def ticking(seconds=1.0):
    ticks = itertools.count(0.0, seconds)
    return property(lambda _: next(ticks))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(Clock, "elapsed", ticking())


def trainer(**fields):
    defaults = {"model": toys.Mlp(dropout=0.5), "num_train_steps": 60, "steps_per_dispatch": 2}
    return toys.trainer(**defaults | fields)


def timed(heard, seconds, **fields):
    when = kd.callbacks.EveryNSeconds(seconds)
    callbacks = {"timed": toys.callback(when, on_step_end=lambda ctx: heard.append(ctx.step))}
    return trainer(callbacks=callbacks | fields.pop("callbacks", {}), **fields)


def test_timed_callbacks_and_evaluations_come_now_and_then_and_change_no_bit(tmp_path):
    heard = []
    evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSeconds(60), ds=toys.pipeline())}
    state, _ = timed(heard, 30, evals=evals, workdir=tmp_path).train()
    toys.assert_same_bits(state, trainer().train()[0])
    evaluated = toys.steps(tmp_path, "eval")
    assert 2 < len(evaluated) < len(heard) < 20
    assert evaluated[-1] == 60
    assert min(b - a for a, b in itertools.pairwise(heard)) > 2


def test_a_time_that_is_not_reached_fires_nothing():
    timed(heard := [], 1e6).train()
    assert heard == []


def test_a_time_limit_leaves_the_run_unfinished_and_each_launch_goes_on(tmp_path, capsys):
    limited = trainer(workdir=tmp_path, callbacks={"limit": kd.callbacks.TimeLimit(seconds=60)})
    reached = [int(limited.train()[0].step)]
    assert 0 < reached[0] == limited.checkpointer.latest_step < 60
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "interrupted"
    assert "callbacks.limit: its limit of 60 seconds" in capsys.readouterr().out
    while not (tmp_path / "train_complete.txt").exists():
        state, _ = limited.train()
        reached.append(int(state.step))
        assert reached[-1] > reached[-2]
    toys.assert_same_bits(state, trainer().train()[0])


def test_a_time_limit_at_the_last_step_lets_the_run_finish(tmp_path):
    limit = {"limit": kd.callbacks.TimeLimit(seconds=0.1)}
    trainer(workdir=tmp_path, num_train_steps=1, callbacks=limit).train()
    assert (tmp_path / "train_complete.txt").read_text() == "finished at step 1\n"


def test_processes_with_different_clocks_act_at_the_same_steps(tmp_path):
    statuses, outputs = run_two(tmp_path, script=__file__)
    assert statuses == [0, 0], outputs
    first, second = ([x for x in output.splitlines() if x[:5] == "steps"] for output in outputs)
    assert first == second
    *heard, last = map(int, first[0].split()[1:])
    assert 0 < heard[0] < heard[1] < last < 60
    assert not (tmp_path / "train_complete.txt").exists()


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "60", None])
def test_a_time_that_is_not_positive_is_refused_by_name(seconds):
    with pytest.raises(UserError, match=r"EveryNSeconds\.n must be"):
        kd.callbacks.EveryNSeconds(seconds)
    with pytest.raises(UserError, match=r"TimeLimit\.seconds must be"):
        kd.callbacks.TimeLimit(seconds=seconds)


if __name__ == "__main__":
    sharding.initialize_from_environment()
    Clock.elapsed = ticking(1.0 if jax.process_index() else 1e-6)
    state, _ = timed(
        heard := [],
        20,
        workdir=sys.argv[1],
        callbacks={"limit": kd.callbacks.TimeLimit(seconds=100)},
        sharding=kd.sharding.ShardingStrategy(),
    ).train()
    print("steps", *heard, state.step)
