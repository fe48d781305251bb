"""A point uses an earlier one's traces only if tracing again would give the same."""

import inspect
import pathlib
import sys
import types

import jax
import pytest

from kauldron_lite import konfig
from kauldron_lite.launch._traces import KeptTraces
from kauldron_lite.step._linen import LinenAdapter
from kauldron_lite.train._check import checked_job
from tests import toys

CONFIG = """
import flax.linen as nn, jax, numpy as np
import helper
from kauldron_lite import konfig, kontext, losses, train
from tests import toys

with konfig.imports():
    import optax
    from kauldron_lite import kd

SCALE, LOG = 1.0, []


class Model(nn.Module):
    x: kontext.Key = "batch.x"
    rate: float = 0.2

    @nn.compact
    def __call__(self, x):
        "In the model"
        x = nn.Dropout(self.rate, deterministic=not self.has_rng("dropout"))(nn.relu(x))
        return {"logits": SCALE * helper.scale * nn.Dense(3)(x)}


def jitter(batch, key):
    return batch | {"x": batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)}


def get_config():
    cfg = kd.train.Trainer(num_train_steps=3, aux={"lr": 0.1}, model=Model())
    cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
    cfg.eval_ds = kd.data.InMemoryPipeline(loader=toys.blobs, batch_size=24)
    cfg.train_ds = kd.data.InMemoryPipeline(
        loader=toys.blobs, batch_size=24, shuffle=True, batch_transforms=[jitter]
    )
    weight = optax.linear_schedule(1.0, end_value=2.0, transition_steps=3)
    cfg.train_losses = {"x": kd.losses.SoftmaxCrossEntropyWithIntLabels(**toys.KEYS, weight=weight)}
    cfg.schedules = {"lr": optax.cosine_decay_schedule(cfg.ref.aux.lr, 5)}
    cfg.optimizer = optax.adam(cfg.ref.schedules["lr"])
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(3))}
    "In the config"
    return cfg
"""


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """What the model has been traced for so far."""
    seen, init, apply = [], LinenAdapter.init, LinenAdapter.apply
    monkeypatch.setattr(LinenAdapter, "init", lambda *x: seen.append("init") or init(*x))
    monkeypatch.setattr(
        LinenAdapter,
        "apply",
        lambda *x: seen.append("train" if "dropout" in x[2] else "eval") or apply(*x),
    )
    monkeypatch.setitem(sys.modules, "helper", helper := types.ModuleType("helper"))
    helper.scale = 1.0
    return seen


def trainer(values=None, config="", model=""):
    text = CONFIG.replace('"In the config"', config).replace('"In the model"', model)
    pathlib.Path("point.py").write_text(text)
    return konfig.resolve(konfig.ConfigFile("point.py").build(values))


def test_a_further_point_traces_no_model_and_equals_a_run_alone(traces, tmp_path):
    kept, point = KeptTraces(), {"seed": 2**32 - 1, "aux.lr": 0.03}
    for name, values in {"first": {}, "second": point}.items():
        with kept.shared_with(made := trainer(values | {"workdir": name}), values):
            state, _ = made.train()
        assert traces == ["init", "train", "eval"]
    toys.assert_same_bits(state, trainer(point | {"workdir": "alone"}).train()[0])
    for collection in "train", "eval":
        first, *rows = (toys.rows(tmp_path / x, collection) for x in ("first", "second", "alone"))
        assert first != rows[0] == rows[1]


def traced_again(traces, first, second, point=None):
    """What the second of two points traces in its checks. Each is made just before its turn."""
    kept = KeptTraces()
    for arguments, values in (first, {}), (second, point or {}):
        traces.clear()
        with kept.shared_with(made := trainer(**arguments), values):
            checked_job(made)
    return set(traces)


ALL = {"init", "train", "eval"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cfg.optimizer.b1 = 0.8; cfg.aux.lr = 3e-4; cfg.seed = 1", set()),
        ("cfg.optimizer.nesterov = True", {"train"}),
        ("cfg.schedules.other = 1.0", {"train"}),
        ("cfg.model = Model(rate=0.3)", ALL),
        ("cfg.train_losses.x.weight.end_value = 3.0", ALL),
        ("globals()['SCALE'] = 2.0", ALL),
        ("helper.scale = 2.0", ALL),
        ("cfg.aux.setting = kd.nn.Identity()", ALL),  # Any call may change a library's settings.
    ],
)
def test_what_differs_is_traced(traces, line, expected):
    assert traced_again(traces, {}, {"config": line}) == expected


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ("x * {}", set()),
        ("abs(x) ** {}", {"train"}),  # An exponent stays a constant.
        ("sum(x * k for k in (1.5, {}))", {"train"}),  # The first point has one number for both.
    ],
)
def test_so_is_a_number_without_a_place_of_its_own(traces, update, expected):
    line = f"cfg.optimizer = optax.stateless_with_tree_map(lambda x, _: {update})"
    assert traced_again(traces, *({"config": line.format(x)} for x in (1.5, 2.5))) == expected


def test_so_is_a_point_whose_config_file_had_other_arguments(traces):
    assert traced_again(traces, {}, {}, {"__args__.kernels": "fast"}) == ALL


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ({"model": "np.random.rand()"}, ALL),
        ({"model": "LOG.append(1)"}, ALL),
        ({"config": "cfg.trainstep = type('Own', (train.TrainStep,), {})()"}, ALL),
        ({"config": "cfg.train_losses.y = type('Own', (losses.Value,), {})(values='step')"}, ALL),
        ({"config": "cfg.optimizer = optax.lbfgs()"}, {"train"}),  # It runs the model.
        (
            {"config": "cfg.rng_streams = train.RngStreams([train.RngStream('a', eval=True)])"},
            {"eval"},
        ),
    ],
)
def test_what_cannot_be_compared_is_traced_each_time(traces, code, expected):
    assert traced_again(traces, code, code) == expected


def test_a_model_that_calls_python_reaches_its_own_points_objects():
    kept = KeptTraces()
    for _ in range(2):
        made = trainer(model="jax.debug.callback(LOG.append, 1)")
        log = inspect.unwrap(type(made.model).__call__).__globals__["LOG"]
        with kept.shared_with(made, {}):
            made.trainstep.init(made.batch_spec, skip_optimizer=True)
            jax.effects_barrier()
            assert log == [1]
            log.clear()  # As a callback that reports them would.
