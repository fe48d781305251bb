"""The watchdog. Each stall lasts until the test has seen what it waits for."""

import json
import math
import os
import signal
import threading
import time

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.comparison import _reading
from kauldron_lite.loop import Patience, _watchdog
from kauldron_lite.loop._clock import Clock
from tests import toys
from tests.faults import runs
from tests.sharding.test_processes import run_two

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(_watchdog, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(_watchdog, "_SIGNAL_SECONDS", 0.1)
    monkeypatch.setattr(_watchdog, "_TIMES_THE_LONGEST", 0)


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def complaint(workdir):
    return json.loads((workdir / "status.json").read_text()).get("stalled", "")


def stalling(workdir, stall, lookahead=None, warning=0.2):
    def source():
        for number in range(100):
            if number == 7:
                stall()
            yield {"x": np.float32([number])}

    return toys.scalar_trainer(
        [0],
        workdir=workdir,
        train_ds=kd.data.IterablePipeline(source, lookahead=lookahead),
        setup=kd.train.Setup(stall_warning_secs=warning),
    )


@pytest.mark.parametrize("lookahead", [None, 0])
def test_a_wait_for_data_is_told_and_saved_and_changes_nothing(tmp_path, capsys, lookahead):
    def stall():
        wait_until((tmp_path / "checkpoints/ckpt_7").exists)
        assert "waiting for the data" in complaint(tmp_path)
        assert _reading.read_status(tmp_path)[:2] == ("stalled", 7)

    assert stalling(tmp_path, stall, lookahead).train()[0].params["w"] == 1 - sum(range(10))
    assert "in stall\n" in capsys.readouterr().out and not complaint(tmp_path)


@posix
@pytest.mark.parametrize("lookahead", [None, 0])
def test_sigterm_ends_a_run_whose_data_hangs(tmp_path, lookahead):
    released, reached = threading.Event(), threading.Event()

    def stall():
        reached.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait(120)

    trainer = stalling(tmp_path, stall, lookahead, warning=None)
    with pytest.raises(SystemExit, match="143"):
        trainer.replace(callbacks={"at": runs.once_at(7, lambda _: reached.set())}).train()
    released.set()
    assert trainer.checkpointer.all_steps == [7]


def test_a_callback_is_named_and_a_first_evaluation_is_no_alarm(tmp_path, capsys):
    stall = runs.once_at(3, lambda _: wait_until(lambda: "a callback" in complaint(tmp_path)))
    slow = {"slow": lambda state: time.sleep(0.5) or {}}
    setup = kd.train.Setup(stall_warning_secs=0.1)
    toys.scalar_trainer(
        np.ones(10), workdir=tmp_path, callbacks={"a": stall}, evals=slow, setup=setup
    ).train()
    said = capsys.readouterr().out
    assert "waiting for a callback" in said and "slow at step 10" in said
    assert "waiting for evals" not in said and "waiting for a compilation" not in said


def test_skipping_batches_is_no_stall_and_sets_no_pace(monkeypatch):
    clock, waits = Clock(), []
    dog = _watchdog.Watchdog(Patience(), clock, None, None, save=None, write_status=None)
    monkeypatch.setattr(dog, "_consider", lambda activity, still: waits.append(activity))
    monkeypatch.setattr(_watchdog, "_SIGNAL_SECONDS", math.inf)
    batches = kd.data.IterablePipeline(lambda: ({"x": np.float32([n])} for n in range(9)))
    before_each_tick = [
        lambda: clock.move("data wait"),
        lambda: next(batches.iter_from(5, None)),
        lambda: None,
        lambda: clock.move("steps"),
    ]

    def tick(_):
        if not before_each_tick:
            return True
        before_each_tick.pop(0)()
        return False

    monkeypatch.setattr(dog._done, "wait", tick)
    dog._watch()
    assert waits == ["data wait"] and clock.longest["data wait"] == 0


def test_patience_follows_the_pace(monkeypatch):
    monkeypatch.undo()
    assert Patience().before_warning("steps", 60) == 600
    assert Patience(limit=30).before_warning("steps", 0.1) == 30
    assert Patience(warning=5).before_warning("evals.eval", 2) == 20
    assert Patience(warning=5).before_warning("compilation", 2) == 3600
    with pytest.raises(UserError, match="stall_limit_secs must be a positive number"):
        kd.train.Setup(stall_limit_secs=0)


@posix
def test_two_processes_heal_alike_and_name_one_that_hangs(tmp_path):
    statuses, outputs = run_two(str(tmp_path), script=__file__.replace("test_stalls", "worker"))
    found = [json.loads(next(x for x in out.splitlines() if x.startswith("{"))) for out in outputs]
    assert found[0] == found[1] and found[0]["rewinds"] == [4] and found[0]["w"] == -7
    assert "`batch.x` was already not finite" in found[0]["error"]
    assert "waiting for process 1, which is waiting for a callback" in outputs[0]
    assert statuses[0] == 75 and statuses[1]
    assert _reading.read_status(tmp_path / "hung")[0] == "stalled"
