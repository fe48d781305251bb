import sys

import pytest
from etils import epath

from kauldron_lite import kxm
from kauldron_lite.launch._plan import Run

CONFIG = """
import dataclasses, os, pathlib, signal
import numpy as np
from kauldron_lite import callbacks, konfig

with konfig.imports():
    import optax
    from flax import linen as nn
    from kauldron_lite import kd


@dataclasses.dataclass
class ConfigArgs:
    watched: bool = False
    noisy: bool = False


class Mishap(callbacks.Callback):
    # At step 3, once for each file that is named like the point's tag.
    def on_step_end(self, ctx):
        if ctx.step == 3 and (armed := pathlib.Path(f"{ctx.config.aux['tag']}.armed")).exists():
            armed.unlink()
            if armed.stem == "raises":
                raise RuntimeError("A bug.")
            for pid in [os.getppid()] * (armed.stem == "kills_all") + [os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    def on_checkpoint_save(self, ctx):
        with open("saves", "a") as file:
            print(os.getpid(), ctx.workdir.name, ctx.step, file=file)


def load():
    x = np.linspace(0, 1, 8, dtype=np.float32)[:, None]
    return {"x": x, "y": 2 * x}


def get_config(args):
    cfg = kd.train.Trainer(num_train_steps=4, aux={"lr": 0.1, "note": "", "tag": ""})
    cfg.model = kd.nn.Sequential(inputs="batch.x", layers=[nn.Dense(1)])
    cfg.train_ds = kd.data.InMemoryPipeline(loader=load, batch_size=8)
    cfg.train_losses = {"l2": kd.losses.L2(preds="preds", targets="batch.y")}
    cfg.optimizer = optax.sgd(cfg.ref.aux.lr)
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=2)
    if args.noisy:
        cfg.model.layers = [kd.nn.Dropout(0.2), nn.Dense(1)]
        cfg.train_ds.shuffle, cfg.train_ds.batch_size = True, 4
        cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
        cfg.callbacks["mishap"] = Mishap()
        run, ds = kd.evals.EveryNSteps(2), kd.data.InMemoryPipeline(loader=load, batch_size=8)
        cfg.evals["eval"] = kd.evals.Evaluator(run=run, ds=ds)
    if args.watched:
        run = kd.evals.StandaloneEveryCheckpoint()
        cfg.evals["late"] = kd.evals.Evaluator(run=run, ds=cfg.ref.train_ds)
    return cfg


def sweep():
    for lr in np.array([0.5, 0.25]):
        yield {"aux.lr": lr}


def sweep_optimizer():
    return [{"optimizer": optax.adam(learning_rate=0.5), "__args__.watched": True}]
"""

PRELUDE = """
import os, pathlib, signal, sys, time
marker = pathlib.Path(sys.argv[1], "train_complete.txt")
def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
def wait_for(text):
    while not (os.path.exists("notes") and text in open("notes").read()):
        time.sleep(0.01)
signal.alarm(100)  # Nothing outlives a test that fails.
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch, request):
    (tmp_path / "line.py").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


@pytest.fixture
def scripted(tmp_path):
    """Makes a run of two scripts, which stand in for the trainer and the watcher."""
    if sys.platform == "win32":
        pytest.skip("The scripts use signals.")

    def make(train, watch=None, name="run", args=(), **job):
        (workdir := tmp_path / name).mkdir(exist_ok=True)

        def command(script):
            return script and [sys.executable, "-c", PRELUDE + script, str(workdir), *args]

        return Run(epath.Path(workdir), kxm.Job(**job), command(train), command(watch))

    return make


@pytest.fixture
def notes(tmp_path):
    return lambda: (tmp_path / "notes").read_text().splitlines()
