import json

import flax.linen as nn
import numpy as np
import pytest

from kauldron_lite import kd
from tests import toys


def with_eval_losses(losses, workdir, stop=None, **settings):
    """Trains with `losses[s - 1]` as the evaluation of step s. Returns the step reached."""
    evaluator = kd.evals.FunctionEvaluator(
        run=kd.evals.EveryNSteps(1, skip_first=True), fn=lambda s: {"loss": losses[int(s.step) - 1]}
    )
    state, _ = toys.scalar_trainer(
        [1.0],
        num_train_steps=len(losses),
        stop_after_steps=stop,
        evals={"eval": evaluator},
        callbacks={"stop": kd.callbacks.EarlyStopping(metric="eval/metrics/loss", **settings)},
        workdir=workdir,
    ).train()
    return state.step


def test_early_stopping_across_restarts(tmp_path, capsys):
    losses = [1, 2, 3, 4, 5, 6, 7]
    assert with_eval_losses(losses, tmp_path, stop=3, patience=3) == 3
    assert with_eval_losses(losses, tmp_path, patience=3) == 4
    assert with_eval_losses(losses, tmp_path, patience=3) == 4
    assert "already stopped by callbacks.stop" in capsys.readouterr().out
    assert with_eval_losses(losses, tmp_path, patience=5) == 6


def test_early_stopping_by_mode_and_min_delta():
    scores = [1, 2, 2.25, 2.75, 3, 3.25, np.nan, 9]
    assert with_eval_losses(scores, None, mode="max", min_delta=0.5, patience=3) == 7


def test_early_stopping_on_a_train_metric_starts_afresh_with_each_run():
    stop = kd.callbacks.EarlyStopping(metric="train/losses/total", mode="max", patience=2)
    trainer = toys.scalar_trainer(
        [1], log_metrics_every=3, num_train_steps=20, callbacks={"s": stop}
    )
    assert [trainer.train()[0].step for _ in range(2)] == [9, 9]


class ForgetsTheWarmUp(kd.callbacks.EarlyStopping):
    def on_step_end(self, ctx):
        super().on_step_end(ctx)
        if ctx.step <= 9:
            self.readings.clear()


class BeginsItsOwnWay(kd.callbacks.EarlyStopping):
    def on_train_begin(self, ctx):
        self.readings = [(0, np.inf)]


class AsksForMore(kd.callbacks.EarlyStopping):
    def on_step_end(self, ctx):
        self.mode, self.min_delta = "min", 100 * (ctx.step >= 9)
        super().on_step_end(ctx)


@pytest.mark.parametrize(
    ("kind", "last"), [(ForgetsTheWarmUp, 18), (BeginsItsOwnWay, 6), (AsksForMore, 9)]
)
def test_early_stopping_judges_the_readings_and_settings_as_they_are_now(kind, last):
    stop = kind(metric="train/losses/total", mode="max", patience=2)
    trainer = toys.scalar_trainer(
        [1], log_metrics_every=3, num_train_steps=20, callbacks={"s": stop}
    )
    assert trainer.train()[0].step == last


def test_history_is_kept_across_a_resume(tmp_path):
    def run(**fields):
        history = kd.callbacks.History(when=kd.callbacks.EveryNSteps(2))
        evals = {"val": lambda state: {"w": state.params["w"]}}
        toys.scalar_trainer(
            [1, 2, 3], num_train_steps=6, evals=evals, callbacks={"history": history}, **fields
        ).train()
        return history

    run(workdir=tmp_path, stop_after_steps=4)
    history = run(workdir=tmp_path)
    assert history.state_dict() == run().state_dict()
    # The losses of the six steps are 1, 0, -6, -5, -12 and -24.
    assert history["train/losses/total"] == [0, -5, -24]
    assert [row["train/losses/total"] for row in history.epochs] == [-5 / 3, -41 / 3]
    assert [(row["epoch"], row["val/metrics/w"]) for row in history.epochs] == [(0, -5), (1, -11)]
    assert history["val/metrics/w"] == [-5, -11]


def test_throughput(tmp_path):
    meter = kd.callbacks.Throughput(
        when=kd.callbacks.EveryNSteps(5), flops_per_token=6, peak_flops=1e9
    )
    toys.trainer(
        tokens=kd.train.TokenCount(key="batch.x"),
        callbacks={"speed": meter},
        sharding=kd.sharding.ShardingStrategy(devices=2),
        workdir=tmp_path,
    ).train()
    row = json.loads((tmp_path / "train" / "metrics.jsonl").read_text().splitlines()[-1])
    assert row["perf_stats/tokens_seen"] == 10 * 8 * 4
    assert row["perf_stats/tokens_per_sec"] > 0
    assert row["perf_stats/mfu"] == pytest.approx(row["perf_stats/tokens_per_sec"] * 6 / 2e9)


@pytest.mark.parametrize("wrap", [lambda x: x, nn.remat], ids=["plain", "recomputed"])
def test_mfu_counts_the_products_of_each_shape_of_batch(wrap, tmp_path):
    class Model(nn.Module):
        x: kd.kontext.Key = "batch.x"

        @nn.compact
        def __call__(self, x):
            def layer(_, x):
                return nn.tanh(nn.Dense(3)(x))

            return wrap(layer)(self, x)

    def source():
        return ({"x": np.ones((size, 5), np.float32)} for size in [2, 2, 4, 2, 6, 6])

    meter = kd.callbacks.Throughput(when=kd.callbacks.EveryNSteps(3), peak_flops=1e3)
    toys.trainer(
        model=Model(),
        train_ds=kd.data.IterablePipeline(source=source, num_epochs=1),
        train_losses={"value": kd.losses.Value(values="preds")},
        train_metrics={},
        num_train_steps=6,
        tokens=kd.train.TokenCount(key="batch.x"),
        callbacks={"speed": meter},
        sharding=kd.sharding.ShardingStrategy(devices=2),
        workdir=tmp_path,
    ).train()
    rows = [row for row in kd.train.read_rows(tmp_path / "train") if "perf_stats/mfu" in row]
    # Each input meets three weights, forward and for their gradient.
    per_token = [row["perf_stats/mfu"] * 2e3 / row["perf_stats/tokens_per_sec"] for row in rows]
    assert per_token == pytest.approx([2 * 2 * 3] * 2)


def test_mfu_needs_no_tokens(tmp_path):
    meter = kd.callbacks.Throughput(when=kd.callbacks.Once(10), peak_flops=1e12)
    toys.trainer(callbacks={"speed": meter}, workdir=tmp_path).train()
    assert 0 < kd.train.read_rows(tmp_path / "train")[-1]["perf_stats/mfu"] < 1


def test_layer_statistics(tmp_path):
    stats = kd.callbacks.LayerStats(when=kd.callbacks.Once(1))
    trainer = toys.scalar_trainer([-3.0], callbacks={"stats": stats}, workdir=tmp_path)
    trainer.train()
    row = toys.rows(tmp_path)[0]
    names = ("norm", "mean", "std", "max_abs")
    assert [row[f"layers/grads.w/{name}"] for name in names] == [3, -3, 0, 3]
    assert [row[f"layers/params.w/{name}"] for name in names] == [1, 1, 0, 1]
