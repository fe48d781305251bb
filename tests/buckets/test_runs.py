"""Whole runs with their workdir in a bucket."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

from kauldron_lite import cli, kd, konfig, kxm, launch
from kauldron_lite._paths import as_path
from kauldron_lite.launch._plan import Run
from tests import toys
from tests.faults import kill_and_resume
from tests.faults.test_rewinds import counting, weight_after

CONFIG = """
from kauldron_lite import konfig
from tests.faults import config

with konfig.imports():
    from kauldron_lite import kd


def get_config():
    cfg = config.get_config()
    cfg.num_train_steps = 200
    cfg.checkpointer.max_to_keep = None
    cfg.evals["late"] = kd.evals.Evaluator(run=kd.evals.StandaloneEveryCheckpoint())
    return cfg
"""

WATCH_CLOSELY = """
import sys, time
from kauldron_lite import cli

time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.1))  # Between two looks.
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def config(tmp_path, monkeypatch, request):
    """A run of 200 steps that saves every 50. Its processes share what they compile.

    They also find a TensorFlow, as on Colab, and fail if they turn to it for a path.
    """
    (tmp_path / "watched.py").write_text(CONFIG)
    (site := tmp_path / "site").mkdir()
    (site / "tensorflow.py").write_text("raise ImportError('TensorFlow was used')")
    for folder in (request.config.rootpath, site):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "watched.py"


def test_a_run_is_killed_and_resumed_to_the_same_bits_beside_a_watcher(
    server, bucket, objects, download, config, tmp_path
):
    """The first trainer dies with all of step 150 uploaded but its manifest."""
    has_listed, is_stuck, is_killed = (threading.Event() for _ in range(3))

    def on_request(method, name):
        if (method, name) == ("GET", "run/checkpoints/"):
            has_listed.set()
        is_fatal = (method, name) == ("POST", "run/checkpoints/ckpt_150/manifest.json")
        if is_fatal and not is_stuck.is_set():
            is_stuck.set()
            is_killed.wait()
            return 503
        return None

    def start(*arguments):
        flags = [f"--cfg={config}", f"--cfg.workdir={bucket}/run"]
        command = [sys.executable, "-c", WATCH_CLOSELY, *arguments, *flags]
        stack.callback((process := stack.enter_context(subprocess.Popen(command))).kill)
        return process

    def wait_until(holds, process):
        while not holds():
            assert process.poll() is None
            time.sleep(0.01)

    def has_evaluated(step):
        return json.loads(objects["run/late/evaluated.json"][0]) == {"step": step}

    server.on_request = on_request
    with contextlib.ExitStack() as stack:
        stack.callback(is_killed.set)
        watcher = start("eval", "--timeout=300")
        unbroken = konfig.resolve(konfig.ConfigFile(str(config)).build({"workdir": tmp_path / "a"}))
        unbroken.train()
        unbroken.continuous_eval()
        wait_until(has_listed.is_set, watcher)  # So every checkpoint is news to it.
        trainer = start("train")
        wait_until(is_stuck.is_set, trainer)
        trainer.kill()
        trainer.wait()
        is_killed.set()
        wait_until(lambda: has_evaluated(100), watcher)
        assert any("ckpt_150" in name for name in objects)
        assert (start("train").wait(), watcher.wait()) == (0, 0)

    copy = download() / "run"
    kill_and_resume.assert_same_run(copy, tmp_path / "a")
    assert toys.steps(copy, "late") == [50, 100, 150, 200]
    assert toys.rows(copy, "late") == toys.rows(tmp_path / "a", "late")
    assert len(list(copy.glob("checkpoints/ckpt_150/arrays_*"))) == 1


def test_a_sweep_is_launched_compared_evaluated_and_exported(
    bucket, objects, config, tmp_path, capfd, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = [f"--cfg={config}", f"--cfg.workdir={bucket}/sweep", "--cfg.num_train_steps=3"]
    assert cli.main(["launch", *flags, "--sweep=seed=[1]"]) == 0
    run = f"{bucket}/sweep/seed=1"
    assert kd.inspect.read_metrics(run)[-1]["step"] == 3
    assert toys.steps(as_path(run), "late") == [3]  # By the launch's watcher.

    capfd.readouterr()
    assert cli.main(["compare", f"{bucket}/sweep", "--csv=runs.csv"]) == 0
    assert "seed=1" in capfd.readouterr().out

    data = konfig.resolve(konfig.ConfigFile(str(config)).build({})).eval_ds
    metrics = {"accuracy": kd.metrics.Accuracy(**toys.KEYS)}
    evals = {"again": kd.evals.Evaluator(run=kd.evals.Once(0), ds=data, metrics=metrics)}
    kd.train.Trainer.eval_only(aux={"workdir": run}, workdir=f"{bucket}/e", evals=evals).train()
    assert toys.steps(as_path(f"{bucket}/e"), "again") == [3]

    pytest.importorskip("safetensors")
    for again in ([], ["--overwrite"]):
        assert cli.main(["export", run, f"--out={bucket}/model", *again]) == 0
    assert sorted(name for name in objects if not name.startswith(("sweep/", "e/"))) == [
        "model/forward.jax_exported",
        "model/model.safetensors",
    ]
    state = kd.export.load(run).state
    blank = state.replace(params=jax.tree.map(np.zeros_like, state.params))
    loaded = kd.ckpts.SafetensorsLoader(source=f"{bucket}/model").transform(blank)
    toys.assert_same_bits(loaded.params, state.params)
    assert not list(tmp_path.glob("gs:*"))  # Nobody took the URL for a local path.


def test_a_launch_sees_its_processes_end_when_the_bucket_refuses(server, bucket, capsys):
    server.on_request = lambda *_: 403
    scripts = "raise SystemExit(1)", "import time; time.sleep(100)"
    trainer, watcher = ([sys.executable, "-c", script] for script in scripts)
    assert launch.run_here([Run(as_path(bucket), kxm.Job(), trainer, watcher)], 1) == 1
    assert "1 of 1 runs failed" in capsys.readouterr().err


def test_snapshots_reach_the_bucket(bucket, objects):
    hook = kd.hooks.Hook(layers="head", actions=[kd.hooks.Snapshot()], max_executions=1)
    callbacks = {"hooks": kd.hooks.HookManager(hooks={"h": hook})}
    toys.trainer(workdir=bucket, num_train_steps=1, callbacks=callbacks).train()
    assert "snapshots/h/step_1/head.forward.0.npz" in objects


def test_a_run_is_rewound(bucket):
    (trainer := counting(run := f"{bucket}/run", num_train_steps=4)).train()
    trainer.rewind(2, skip_batches=3)
    aside = kd.ckpts.Checkpointer(workdir=f"{run}/checkpoints/abandoned_1")
    assert aside.restore(trainer.state_specs).params["w"] == weight_after(range(4))
    assert toys.steps(as_path(aside.workdir)) == [1, 2, 3, 4]
    assert trainer.train()[0].params["w"] == weight_after(range(2), range(5, 7))
