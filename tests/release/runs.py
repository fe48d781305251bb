"""Runs whose events, rows, saved steps and weights were recorded on a release, in runs.json.

    PYTHONPATH=<the release's clone> python tests/release/runs.py

It uses public names alone, so that any release can run it.
"""

import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import flax.linen as nn
import jax
import numpy as np
import optax

from kauldron_lite import kd, kontext, sharding

KEYS = {"logits": "preds", "labels": "batch.label"}
EVENTS = [name for name in vars(kd.callbacks.Callback) if name.startswith("on_")]
EVENTS.remove("on_backward")
FIELDS = ("step", "epoch", "batch_number", "loss", "grad_norm", "lr", "tokens_seen", "reason")
SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 3, 20)


def examples(count=20):
    rng = np.random.RandomState(count)
    label = rng.randint(3, size=count).astype(np.int32)
    return {"x": np.float32(rng.normal(size=(count, 4)) + label[:, None]), "label": label}


def pipeline(arrays, batch_size=4, **fields):
    return kd.data.InMemoryPipeline(loader=lambda: arrays, batch_size=batch_size, **fields)


class Model(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(4, name="hidden")(x))
        return nn.Dense(3, name="head")(kd.nn.Dropout(0.25)(x))


class Stream:
    """Eleven batches of two sizes, with a position but no length."""

    position = 0

    def __iter__(self):
        while self.position < 11:
            self.position += 1
            rows = slice(self.position, self.position + (2 if self.position % 4 == 0 else 4))
            yield jax.tree.map(lambda column, rows=rows: column[rows], examples())

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def callback(when=None, needs=(), **events):
    members = {event: staticmethod(function) for event, function in events.items()}
    members |= {"needs": needs, "when": when or kd.callbacks.EveryNSteps(1)}
    return type("Recorded", (kd.callbacks.Callback,), members)()


def listener(log, when, needs=(), events=EVENTS):
    def hear(event):
        def on_event(ctx):
            values = [ctx.get(key) for key in needs]
            values = [x if x is None else x.tolist() for x in values]
            fields = [getattr(ctx, field) for field in FIELDS]
            log.append([event, *fields, dict(ctx.metrics or {}), values])

        return on_event

    return callback(when, needs, **{event: hear(event) for event in events})


def trainer(log, every=4, callbacks=None, **fields):
    defaults = {
        "seed": 7,
        "model": Model(),
        "train_ds": pipeline(examples(), shuffle=True),
        "eval_ds": pipeline(examples(6)),
        "train_losses": {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**KEYS, weight=0.7)},
        "train_metrics": {"accuracy": kd.metrics.Accuracy(**KEYS)},
        "schedules": {"lr": SCHEDULE},
        "optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(SCHEDULE, 0.9)),
        "num_train_steps": 13,
        "log_metrics_every": 3,
        "evals": {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(6))},
        "checkpointer": kd.ckpts.Checkpointer(save_interval_steps=4, max_to_keep=None),
        "tokens": kd.train.TokenCount(key="batch.x"),
        "sharding": kd.sharding.ShardingStrategy(devices=1),
        "callbacks": {"log": listener(log, kd.callbacks.EveryNSteps(every)), **(callbacks or {})},
    }
    return kd.train.Trainer(**defaults | fields)


def requests(log):
    def act(ctx):
        ctx.log({"twice": 2 * ctx.loss})
        if ctx.step == 2:
            ctx.request_save()
        if ctx.step == 4:
            halved = jax.tree.map(lambda x: x / 2, ctx.state.params)
            ctx.replace_state(ctx.state.replace(params=halved))
            ctx.request_eval()
        if ctx.step == 10:
            ctx.request_stop()

    callbacks = {
        "act": callback(kd.callbacks.EveryNSteps(2), on_step_end=act),
        "epoch": callback(on_epoch_begin=lambda ctx: ctx.request_eval()),
        "grads": listener(log, kd.callbacks.Once(7), ["grads.head.bias"], ["on_step_end"]),
    }
    return [trainer(log, callbacks=callbacks)]


def hooks(log):
    def note(ctx, tensor):
        log.append([ctx.hook_name, ctx.step, ctx.layer_name, ctx.is_forward, tensor[0].tolist()])

    hooks = {
        "low": kd.hooks.Hook(
            layers="head", when=kd.hooks.Loss(below=0.6), actions=[note], max_executions=4
        ),
        "late": kd.hooks.Hook(
            layers="hidden", direction="backward", when=kd.hooks.StepRange(8, 9), actions=[note]
        ),
    }
    summaries = {"grads": kd.summaries.HistogramSummary(tensor="grads.head.bias")}
    callbacks = {"hooks": kd.hooks.HookManager(hooks)}
    fields = {"train_summaries": summaries, "log_summaries_every": 5, "evals": {}}
    return [trainer(log, callbacks=callbacks, **fields)]


def epochs(log):
    evals = {
        "eval": kd.evals.Evaluator(run=kd.evals.EveryNEpochs(2)),
        "bias": lambda state: {"first": state.params["head"]["bias"][0]},
    }
    data = pipeline(examples(10), shuffle=True, drop_remainder=False, num_epochs=3)
    return [trainer(log, train_ds=data, num_train_steps=None, evals=evals)]


def float16(log):
    precision = kd.train.Precision("float16", initial_loss_scale=2.0**20, growth_interval=4)
    return [trainer(log, precision=precision, evals={}, log_metrics_every=1)]


def microbatches(log):
    return [trainer(log, num_microbatches=2, optimizer=optax.adamw(SCHEDULE), evals={})]


def skips(log):
    arrays = examples()
    arrays["x"][9] = np.nan
    callbacks = {"guard": kd.callbacks.NanGuard()}
    return [trainer(log, train_ds=pipeline(arrays), callbacks=callbacks, evals={})]


def stream(log):
    def launch(stop):
        data = kd.data.IterablePipeline(source=Stream(), num_epochs=1)
        heard = listener(log, kd.callbacks.EveryNSteps(4), (), set(EVENTS) - set(EPOCH_EVENTS))
        whole = trainer(log, train_ds=data, num_train_steps=None, stop_after_steps=stop)
        return whole.replace(callbacks={"log": heard})

    return [launch(5), launch(None), launch(None)]


def resumes(log):
    whole = trainer(log, every=1)
    return [whole.replace(stop_after_steps=stop) for stop in (0, 5, 7, None, None)]


def two_processes(log):
    def act(ctx):
        if ctx.step == 3 and jax.process_index() == 1:
            ctx.request_save()

    callbacks = {"act": callback(kd.callbacks.EveryNSteps(3), on_step_end=act)}
    whole = trainer(log, callbacks=callbacks, sharding=kd.sharding.ShardingStrategy())
    return [whole.replace(stop_after_steps=7), whole]


EPOCH_EVENTS = ("on_epoch_begin", "on_epoch_end")
RUNS = {
    run.__name__: run
    for run in (requests, hooks, epochs, float16, microbatches, skips, stream, resumes)
}


def observe(run, workdir):
    """What the launches of a run leave behind, as JSON."""
    log = []
    for launch in run(log):
        launch = launch.replace(workdir=workdir)
        state, aux = launch.train()
        log.append(["returned", int(state.step), aux.scalars()])
    rows = {
        file.parent.name: [
            {tag: x for tag, x in json.loads(line).items() if "perf_stats" not in tag}
            for line in file.read_text().splitlines()
        ]
        for file in sorted(workdir.glob("*/metrics.jsonl"))
    }
    weights = {key: x.tolist() for key, x in kontext.flatten_with_path(state.params).items()}
    saved = launch.checkpointer.all_steps
    return {"events": log, "rows": rows, "saved": saved, "weights": weights}


def observe_two_processes(workdir):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {
        "KAULDRON_LITE_COORDINATOR": f"127.0.0.1:{port}",
        "KAULDRON_LITE_NUM_PROCESSES": "2",
        "KAULDRON_LITE_CPU_DEVICES": "1",
    }
    command = [sys.executable, __file__, workdir]
    with subprocess.Popen(command, env=env | {"KAULDRON_LITE_PROCESS_ID": "1"}) as other:
        try:
            env["KAULDRON_LITE_PROCESS_ID"] = "0"
            first = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
            assert first.returncode == other.wait(timeout=60) == 0, first.stderr
        finally:
            other.kill()
    return json.loads((workdir / "observed.json").read_text())


if __name__ == "__main__" and sys.argv[1:]:
    sharding.initialize_from_environment()
    observed = observe(two_processes, workdir := pathlib.Path(sys.argv[1]))
    if jax.process_index() == 0:
        (workdir / "observed.json").write_text(json.dumps(observed))
elif __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder)
        found = {name: observe(run, root / name) for name, run in RUNS.items()}
        found["two_processes"] = observe_two_processes(root / "two_processes")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in found.items())
    pathlib.Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")
