"""Continuous evaluation: a job beside the trainer that evaluates its checkpoints."""

import contextlib
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time

import optax
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.train import _continuous_eval
from tests import toys

EVERY, LAST = kd.evals.StandaloneEveryCheckpoint(), kd.evals.StandaloneLastCheckpoint()


def trainer_in(workdir, max_to_keep=None, **fields):
    """Saves at 2, 4, 6 and 7. The loss of an evaluation at step s is 1 - s."""
    defaults = {
        "workdir": workdir,
        "num_train_steps": 7,
        "optimizer": optax.sgd(1.0, momentum=0.0),
        "eval_ds": toys.scalar_trainer([1, 1]).train_ds,
        "checkpointer": kd.ckpts.Checkpointer(save_interval_steps=2, max_to_keep=max_to_keep),
        "evals": {"every": kd.evals.Evaluator(run=EVERY), "last": kd.evals.Evaluator(run=LAST)},
    }
    return toys.scalar_trainer([1, 1], **defaults | fields)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    trainer_in(workdir := tmp_path_factory.mktemp("finished")).train()
    return workdir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def between_looks(monkeypatch):
    """Functions to call, one each time that the watching job has nothing to do."""
    actions = []
    clock = type("Clock", (), {"now": 0.0})()

    def sleep(seconds):
        clock.now += seconds
        if actions:
            actions.pop(0)()

    clock.sleep, clock.monotonic = sleep, lambda: clock.now
    monkeypatch.setattr(_continuous_eval, "time", clock)
    return actions


def evaluated(workdir, name="every"):
    rows = toys.rows(workdir, name)
    assert all(row["losses/total"] == 1 - row["step"] for row in rows)
    return [row["step"] for row in rows]


def files(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


def leave_unfinished(run, **status):
    (run / "train_complete.txt").unlink(missing_ok=True)
    status = {"state": "running", "step": 7, "host": "elsewhere", "pid": 1, "updated": 0} | status
    (run / "status.json").write_text(json.dumps(status))


def test_after_training_it_evaluates_each_checkpoint_and_touches_no_file_of_the_trainer(run):
    (run / "checkpoints" / "ckpt_9").mkdir()  # As if a save had begun.
    before = files(run)
    results = trainer_in(run).continuous_eval()
    assert {name: aux.scalars()["losses/total"] for name, aux in results.items()} == {
        "every": -6,
        "last": -6,
    }
    assert (evaluated(run), evaluated(run, "last")) == ([2, 4, 6, 7], [7])
    after = files(run)
    assert before.items() <= after.items()
    assert {path.parent.name for path in after.keys() - before.keys()} == {"every", "last"}
    assert (run / "checkpoints" / "ckpt_9").is_dir()


def test_it_can_start_first_and_ends_with_the_training(tmp_path, between_looks, capsys):
    trainer = trainer_in(tmp_path / "run", max_to_keep=1)

    def interrupted_at_4():
        def interrupt(_):
            raise KeyboardInterrupt

        stop = toys.callback(kd.callbacks.Once(4), on_step_end=interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.replace(callbacks={"stop": stop}).train()

    between_looks += [interrupted_at_4, lambda: None, trainer.train]
    trainer.continuous_eval(["every", "last"])
    assert (evaluated(trainer.workdir), evaluated(trainer.workdir, "last")) == ([4, 7], [7])
    warnings = [line for line in capsys.readouterr().out.splitlines() if "missed" in line]
    assert warnings == [
        f"Warning: every missed step {step}: deleted before it could be read." for step in (2, 6)
    ]


def test_it_survives_the_deletion_of_what_it_is_reading(run, monkeypatch, capsys):
    from kauldron_lite.checkpoints import _orbax

    def read(path, layout, real=_orbax.read):
        if "ckpt_4" in path.parts:
            shutil.rmtree(run / "checkpoints" / "ckpt_4")
        return real(path, layout)

    monkeypatch.setattr(_orbax, "read", read)
    trainer_in(run).continuous_eval("every")
    assert evaluated(run) == [2, 6, 7]
    assert "every missed step 4" in capsys.readouterr().out


def damage(run, step):
    arrays = (run / "checkpoints" / f"ckpt_{step}").glob("*/**/*")
    max(filter(pathlib.Path.is_file, arrays), key=os.path.getsize).write_bytes(b"")


def test_a_damaged_checkpoint_is_left_out_but_a_damaged_last_one_is_an_error(run, capsys):
    damage(run, 4)
    damage(run, 7)
    with pytest.raises(kd.ckpts.DamagedCheckpointError, match="ckpt_7"):
        trainer_in(run).continuous_eval("every")
    assert evaluated(run) == [2, 6]
    assert "ckpt_4 is damaged" in capsys.readouterr().out


class Counting(kd.evals.Evaluator):
    calls: list
    dies_at: int | None = None

    def evaluate(self, state, step):
        self.calls.append(step)
        result = super().evaluate(state, step)
        if step == self.dies_at:
            self.writer.write_scalars(step, {"half": 1.0})
            raise KeyboardInterrupt
        return result


@pytest.mark.parametrize("dies_at", [2, 6])
def test_a_restart_redoes_only_the_step_that_was_cut_short(run, dies_at):
    calls = []

    def watch(**fields):
        evals = {"every": Counting(run=EVERY, calls=calls, **fields)}
        return trainer_in(run, evals=evals).continuous_eval()

    with pytest.raises(KeyboardInterrupt):
        watch(dies_at=dies_at)
    watch()
    assert watch() == {}
    assert calls == sorted([2, 4, 6, 7, dies_at])
    assert evaluated(run) == [2, 4, 6, 7]
    assert not any("half" in row for row in toys.rows(run, "every"))


def test_rows_from_when_the_evaluator_ran_inside_training_are_kept(run):
    trainer = trainer_in(run)
    with contextlib.closing(trainer.evals["every"].writer) as writer:
        writer.write_scalars(3, {"losses/total": -2})
    trainer.continuous_eval("every")
    assert evaluated(run) == [3, 4, 6, 7]


def test_the_results_of_an_earlier_and_longer_run_are_not_taken_for_done(run):
    (run / "every").mkdir()
    (run / "every" / "evaluated.json").write_text('{"step": 100}')
    with pytest.raises(UserError, match="up to step 100 are another run's"):
        trainer_in(run).continuous_eval("every")


def test_two_jobs_cannot_share_an_evaluator(run, between_looks):
    leave_unfinished(run)

    def second_job():
        with pytest.raises(UserError, match="in use by process"):
            trainer_in(run).continuous_eval("every")
        (run / "train_complete.txt").touch()
        trainer_in(run).continuous_eval("last")

    between_looks.append(second_job)
    trainer_in(run).continuous_eval("every")
    assert (evaluated(run), evaluated(run, "last")) == ([2, 4, 6, 7], [7])


def test_a_trainer_that_never_starts(tmp_path, between_looks):
    with pytest.raises(UserError, match=r"never started.* 5 seconds"):
        trainer_in(tmp_path).continuous_eval(timeout=5)


def test_a_trainer_that_died(run, between_looks):
    leave_unfinished(run)
    with pytest.raises(UserError, match=r"was last 'running' at step 7.* 5 seconds"):
        trainer_in(run).continuous_eval(timeout=5)
    assert evaluated(run) == [2, 4, 6, 7]
    assert not (run / "last" / "metrics.jsonl").exists()


@pytest.mark.parametrize("sign_of_life", ["heartbeat", "process"])
def test_a_slow_trainer_is_waited_for(run, between_looks, sign_of_life):
    leave_unfinished(run, host=socket.gethostname(), pid=os.getpid(), updated=time.time())
    for beat in range(10):
        if sign_of_life == "heartbeat":
            between_looks.append(lambda beat=beat: leave_unfinished(run, updated=beat))
        else:
            between_looks.append(lambda: None)
    between_looks.append((run / "train_complete.txt").touch)
    assert list(trainer_in(run).continuous_eval("last", timeout=0.3)) == ["last"]


class SeesOptimizer(kd.evals.EvaluatorBase):
    def evaluate(self, state, step):
        return state.opt_state is not None


@pytest.mark.parametrize(
    ("other", "is_restored"),
    [
        (kd.evals.Evaluator(run=LAST), False),
        (SeesOptimizer(run=LAST, discard_opt=True), False),
        (SeesOptimizer(run=LAST), True),
        (
            kd.evals.Evaluator(
                run=LAST, losses={"momentum": kd.losses.Value(values="opt_state[0].trace.w")}
            ),
            True,
        ),
    ],
)
def test_the_optimizers_state_is_read_only_if_an_evaluator_needs_it(run, other, is_restored):
    evals = {"other": other, "spy": SeesOptimizer(run=LAST, discard_opt=True)}
    assert trainer_in(run, evals=evals).continuous_eval()["spy"] is is_restored


def test_checkpoints_outside_the_workdir(run, tmp_path):
    (tmp_path / "far").mkdir()
    shutil.move(run / "checkpoints", tmp_path / "far")
    checkpointer = kd.ckpts.Checkpointer(workdir=tmp_path / "far")
    trainer_in(run, checkpointer=checkpointer).continuous_eval("last")
    assert evaluated(run, "last") == [7]


def test_what_cannot_work_is_refused(run):
    inline = {"inline": kd.evals.Evaluator(run=kd.evals.EveryNSteps(2))}
    typo = {"a": kd.evals.Evaluator(run=EVERY, losses={"l": kd.losses.Value(values="pred")})}
    for trainer, names, message in [
        (trainer_in(run), "evry", "Did you mean 'every'"),
        (trainer_in(run, evals=inline), "inline", "runs inside training"),
        (trainer_in(run, evals=inline), None, "no evaluator to run"),
        (trainer_in(run, evals=typo), None, r"evals\.a: .*'preds'"),
        (trainer_in(None), None, "needs a workdir"),
        (trainer_in(run, checkpointer=None), None, "checkpoints to watch"),
    ]:
        with pytest.raises(UserError, match=message):
            trainer.continuous_eval(names)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="ended without a checkpoint"):
        trainer_in(run).continuous_eval()


CONFIG = """
import pathlib
import time

from kauldron_lite import konfig
from tests import toys

with konfig.imports():
    from kauldron_lite import kd


def wait_for_the_test(ctx):
    while not pathlib.Path(f"go_past_{ctx.step}").exists():
        time.sleep(0.02)


def get_config():
    toy = toys.trainer()
    names = "train_losses", "train_metrics", "optimizer"
    return kd.train.Trainer(
        **{name: getattr(toy, name) for name in names},
        model=toys.Mlp(dropout=0.2),
        train_ds=toys.pipeline(shuffle=True),
        eval_ds=toys.pipeline(toys.blobs(21, seed=1)),
        num_train_steps=22,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=5, max_to_keep=1),
        callbacks={"pace": toys.callback(on_checkpoint_save=wait_for_the_test)},
        evals={
            "inline": kd.evals.Evaluator(run=kd.evals.EveryNSteps(5)),
            "apart": kd.evals.Evaluator(run=kd.evals.StandaloneEveryCheckpoint()),
        },
    )
"""


def test_a_killed_watcher_beside_a_trainer_gives_the_numbers_of_inline_evaluation(tmp_path):
    (tmp_path / "paced.py").write_text(CONFIG)
    run, root = tmp_path / "runs" / "paced", pathlib.Path(toys.__file__).parents[1]
    processes = contextlib.ExitStack()

    def start(*flags):
        process = subprocess.Popen(
            [sys.executable, "-m", "kauldron_lite.main", "--cfg=paced.py", *flags],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(root)},
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    def read_until(process, text):
        lines = []
        while text not in "".join(lines):
            lines.append(process.stdout.readline())
            assert lines[-1], f"The process ended before {text!r}: {lines}"
        return "".join(lines)

    def go_past(step):
        (tmp_path / f"go_past_{step}").touch()

    with processes:
        watcher, trainer = start("--eval_names=apart", "--timeout=300"), start()
        read_until(watcher, "apart at step 5")
        watcher.kill()
        watcher.wait()
        go_past(5)
        go_past(10)
        read_until(trainer, "inline at step 15")
        while (run / "checkpoints" / "ckpt_10").exists() and trainer.poll() is None:
            time.sleep(0.02)

        watcher = start("--eval_names=apart", "--timeout=300")
        said = read_until(watcher, "apart at step 15")
        for step, following in (15, 20), (20, 22):
            go_past(step)
            said += read_until(watcher, f"apart at step {following}")
        go_past(22)
        assert (trainer.wait(300), watcher.wait(300)) == (0, 0)

    assert "apart missed step 10" in said
    assert "apart at step 5" not in said
    inline = {row["step"]: row for row in toys.rows(run, "inline")}
    assert toys.rows(run, "apart") == [inline[step] for step in (5, 15, 20, 22)]
    assert [path.name for path in run.glob("checkpoints/ckpt_*")] == ["ckpt_22"]
