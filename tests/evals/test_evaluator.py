"""What an evaluator computes, when it runs, and which mistakes it reports before step 1."""

import dataclasses
import itertools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from kauldron_lite import kd, kontext
from kauldron_lite._errors import UserError
from tests import toys

EVERY_STEP = kd.evals.EveryNSteps(1)


def values(xs, batch_size=2, **fields):
    return toys.pipeline({"x": np.asarray(xs, np.float32)}, batch_size, **fields)


def batches(*xs):
    return [{"x": np.asarray(x, np.float32)} for x in xs]


def with_evaluator(trainer_fields=(), **fields):
    """Training takes w from 1 down by 1 a step, and the evaluator's loss is the mean of w * x."""
    evaluator = kd.evals.Evaluator(**{"run": EVERY_STEP, "ds": values([1, 1])} | fields)
    defaults = {"num_train_steps": 2, "evals": {"test": evaluator}}
    return toys.scalar_trainer([1] * 4, 4, **defaults | dict(trainer_fields))


def losses(trainer, times=1):
    trainer.check()
    state = trainer.init_state()
    results = [trainer.evals["test"].evaluate(state, 0) for _ in range(times)]
    return [result.scalars()["losses/total"] for result in results]


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 2), (4, 2), (4, 4), (4, 8)])
def test_the_remainder_counts_once(devices, batch_size):
    trainer = with_evaluator(
        {"sharding": kd.sharding.ShardingStrategy(devices=devices)},
        ds=values([0, 0, 0, 0, 10], batch_size, shuffle=True),
        summaries={"seen": kd.summaries.HistogramSummary(tensor="batch.x")},
    )
    trainer.check()
    output = trainer.evals["test"].evaluate(trainer.init_state(), 0).compute()
    assert output.loss_values == {"losses/value": 2.0, "losses/total": 2.0}
    assert sorted(output.summary_values["summaries/seen"].tensor) == [0, 0, 0, 0, 10]


@pytest.mark.parametrize(
    "ds",
    [
        values([1, 2, 6], num_epochs=1),
        values([1, 2, 6], num_epochs=3),
        values([1, 2, 6]),
        kd.data.IterablePipeline(source=batches([1, 2], [6])),
        kd.data.IterablePipeline(source=lambda: iter(batches([1, 2], [6])), num_epochs=1),
    ],
)
def test_each_evaluation_is_one_whole_pass(ds):
    assert losses(with_evaluator(ds=ds), times=2) == [3.0, 3.0]


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: lambda: it])
def test_data_that_can_be_read_only_once_is_refused_before_training(wrap):
    ds = kd.data.IterablePipeline(source=wrap(iter(batches([1], [2], [3]))), num_epochs=1)
    with pytest.raises(UserError, match=r"evals\.test: .*(only once|exhausted)"):
        with_evaluator(ds=ds, run=kd.evals.Once(2)).check()


def test_endless_data_needs_num_batches(monkeypatch):
    monkeypatch.setattr("kauldron_lite.evals._evaluator._MAX_UNKNOWN_BATCHES", 20)

    def counting():
        return ({"x": np.float32([n])} for n in itertools.count())

    for num_epochs in None, 1:
        ds = kd.data.IterablePipeline(source=counting, num_epochs=num_epochs)
        with pytest.raises(UserError, match=r"evals\.test: .*num_batches"):
            with_evaluator(ds=ds).check()
        assert losses(with_evaluator(ds=ds, num_batches=3), times=2) == [1.0, 1.0]


@pytest.mark.parametrize(("num_batches", "mean"), [(1, 1.5), (50, 3.0)])
def test_num_batches_ends_a_pass_early_but_never_lengthens_it(num_batches, mean):
    trainer = with_evaluator(ds=values([1, 2, 6]), num_batches=num_batches)
    assert losses(trainer, times=2) == [mean, mean]


@pytest.mark.parametrize("cache", [False, True])
def test_cache_keeps_the_first_pass(cache):
    passes = itertools.count()
    ds = kd.data.IterablePipeline(source=lambda: batches(*[[next(passes)]] * 2), num_epochs=1)
    first, second = losses(with_evaluator(ds=ds, cache=cache), times=2)
    assert second - first == (0 if cache else 1)


class TwoWays(nn.Module):
    x: kontext.Key = "batch.x"
    is_training = kd.nn.train_property()

    def setup(self):
        self.w = self.param("w", lambda _: jnp.float32(1))

    def __call__(self, x):
        return self.w * x + 100 * self.is_training

    def tripled(self, x):
        return 3 * self(x)


def test_the_model_its_mode_and_its_method():
    assert losses(with_evaluator({"model": TwoWays()})) == [1.0]
    assert losses(with_evaluator(model=TwoWays(), model_method="tripled")) == [3.0]
    with pytest.raises(UserError, match=r"evals\.test: .*'trippled'.*'tripled'"):
        with_evaluator(model=TwoWays(), model_method="trippled").check()


def test_ema_weights_are_evaluated_and_training_keeps_its_own(tmp_path):
    optimizer = optax.chain(optax.sgd(1.0), kd.optim.ema_params(decay=0.5, debias=False))
    fields = {"optimizer": optimizer, "workdir": tmp_path}
    state, _ = with_evaluator(fields, init_transform=kd.optim.UseEmaParams()).train()
    assert [row["losses/total"] for row in toys.rows(tmp_path, "test")] == [1, 0.5, -0.25]
    assert state.params["w"] == -1


@dataclasses.dataclass(frozen=True)
class SetWeights(kd.ckpts.InitTransform):
    change: object

    def transform(self, state):
        return state.replace(params=self.change(state.params))


def test_an_init_transform_may_need_real_values_or_suit_another_model():
    on_host = SetWeights(lambda params: {"w": np.asarray(params["w"]) * 5})
    assert losses(with_evaluator(init_transform=on_host)) == [5.0]
    nested = SetWeights(lambda params: {"layers_0": params})
    model = kd.nn.Sequential(inputs="batch.x", layers=[toys.Scalar()])
    assert losses(with_evaluator(model=model, init_transform=nested)) == [1.0]


class Squares(kd.evals.RunStrategy):
    def should_eval_in_train(self, step):
        return step in (1, 4, 9)


def test_when_evaluators_run(tmp_path):
    expected = {
        "steps": (kd.evals.EveryNSteps(4), [0, 4, 8, 10]),
        "later": (kd.evals.EveryNSteps(4, skip_first=True), [4, 8, 10]),
        "once": (kd.evals.Once(7), [7]),
        "epochs": (kd.evals.EveryNEpochs(2), [6, 10]),
        "squares": (Squares(), [1, 4, 9]),
    }
    evals = {name: kd.evals.Evaluator(run=run) for name, (run, _) in expected.items()}
    evals["apart"] = kd.evals.Evaluator(run=kd.evals.StandaloneEveryCheckpoint())
    evals["function"] = lambda state: {"weights": {"w": state.params["w"]}}
    toys.scalar_trainer([1, 1, 1], evals=evals, eval_ds=values([1, 1]), workdir=tmp_path).train()

    for name, (_, steps) in expected.items():
        rows = [(row["step"], row["losses/total"]) for row in toys.rows(tmp_path, name)]
        assert rows == [(step, 1 - step) for step in steps]
    assert toys.rows(tmp_path, "function") == [
        {"step": step, "metrics/weights/w": 1 - step} for step in (3, 6, 9, 10)
    ]
    assert not (tmp_path / "apart").exists()


def test_maybe_eval_in_a_loop_of_ones_own():
    trainer = with_evaluator(run=kd.evals.EveryNSteps(2))
    evaluator, state = trainer.evals["test"], trainer.init_state()
    assert evaluator.maybe_eval(step=1, state=state) is None
    assert evaluator.maybe_eval(step=2, state=state).scalars()["losses/total"] == 1


def test_an_evaluator_with_only_summaries(tmp_path, capsys):
    summaries = {"x": kd.summaries.HistogramSummary(tensor="preds")}
    with_evaluator({"workdir": tmp_path}, losses={}, summaries=summaries).train()
    (events,) = (tmp_path / "test").glob("*tfevents*")
    assert events.read_bytes().count(b"summaries/x") == 3
    assert "test at step 2: done" in capsys.readouterr().out


def grid(rows):
    """Values [b, 3] and a mask [b]. In a batch of 3 that mask could lie along either axis."""
    return {"x": np.ones((rows, 3), np.float32), "mask": np.ones(rows, bool)}


MASKED = {"losses": {"value": kd.losses.Value(values="preds", mask="batch.mask")}}
AMBIGUOUS = r"two ways.*mask='batch.mask' has shape \(3,\).*values='preds' has shape \(3, 3\)"
GRAD_NORM = kd.metrics.TreeReduce(metric=kd.metrics.Norm(tensor="grads", axis=None))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metrics": {"m": kd.metrics.Norm(tensor="batch.xx")}}, "metrics/m.*'batch.x'"),
        (
            {"summaries": {"s": kd.summaries.HistogramSummary(tensor="pred")}},
            "summaries/s.*'preds'",
        ),
        ({"ds": toys.pipeline({"y": np.ones(8)})}, "Scalar.x.*'batch.y'"),
        (
            {"losses": {"l2": kd.losses.L2(preds="preds[:, None]", targets="batch.x")}},
            r"preds='preds\[:, None\]' has shape \(2, 1\).*targets='batch.x' has shape \(2,\)",
        ),
        (MASKED | {"ds": toys.pipeline(grid(6), 3)}, AMBIGUOUS),
        (MASKED | {"ds": toys.pipeline(grid(7), 4)}, f"last batch.*{AMBIGUOUS}"),
        (
            MASKED | {"ds": kd.data.IterablePipeline(source=[grid(4), grid(3)])},
            f"last batch.*{AMBIGUOUS}",
        ),
        ({"losses": {}}, "nothing to compute"),
        ({"init_transform": kd.optim.UseEmaParams()}, "kd.optim.ema_params"),
        ({"init_transform": kd.optim.UseEmaParams(), "discard_opt": True}, "discard_opt"),
    ],
)
def test_a_mistake_shows_before_step_1(fields, message, tmp_path):
    trainer = with_evaluator({"workdir": tmp_path / "run"}, run=kd.evals.Once(2), **fields)
    with pytest.raises(UserError, match=rf"(?s)^evals\.test: .*{message}"):
        trainer.train()
    assert not (tmp_path / "run").exists()


def test_a_last_batch_that_is_never_reached_is_no_mistake():
    assert losses(with_evaluator(**MASKED, ds=toys.pipeline(grid(7), 4), num_batches=1)) == [1.0]


def test_an_inherited_metric_on_gradients_says_what_to_do():
    with pytest.raises(UserError, match=r"metrics/norm reads 'grads'.*metrics of its own"):
        with_evaluator({"train_metrics": {"norm": GRAD_NORM}}).check()
    assert losses(with_evaluator({"train_metrics": {"norm": GRAD_NORM}}, metrics={})) == [1.0]
    optional = {"norm": kd.metrics.SkipIfMissing(metric=GRAD_NORM)}
    assert losses(with_evaluator({"train_metrics": optional})) == [1.0]


def test_a_failed_check_names_the_batch_and_the_step():
    trainer = with_evaluator(
        {"model": toys.Scalar(start=0), "checkify_error_categories": checkify.nan_checks},
        ds=values([1, 1, np.inf, 1]),
    )
    with pytest.raises(UserError, match=r"evals\.test: A check failed on batch 1 at step 0: nan"):
        trainer.train()


class OwnSchedule(kd.evals.Evaluator):
    def maybe_eval(self, *, step, state):
        return None


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: with_evaluator(run=100), "EveryNSteps"),
        (lambda: with_evaluator(num_batches=0), "num_batches"),
        (lambda: with_evaluator(ds=batches([1])), "Pipeline, not a list"),
        (lambda: with_evaluator(init_transform=kd.optim.UseEmaParams), "init_transform"),
        (lambda: toys.trainer(evals={"a": kd.evals.Evaluator(run=EVERY_STEP)}), "eval_ds"),
        (lambda: toys.trainer(evals={"a": kd.evals.Evaluator}), "or a function"),
        (lambda: toys.trainer(evals={"train": dict.copy}), "cannot name an evaluator"),
        (lambda: toys.trainer(evals={"../up": dict.copy}), "cannot name an evaluator"),
        (lambda: OwnSchedule(run=EVERY_STEP), "RunStrategy"),
        (lambda: kd.evals.Evaluator(run=EVERY_STEP).evaluate(None, 0), "model is not set"),
        (lambda: toys.trainer(evals={"a": lambda s: 1.0}).evals["a"].evaluate(None, 0), "a dict"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()
