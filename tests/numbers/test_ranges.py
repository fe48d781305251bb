"""Every numeric argument of a public name refuses what is out of its range, and names itself."""

import datetime
import inspect
import math
import re

import optax
import pytest

from kauldron_lite import kd, konfig
from kauldron_lite._errors import UserError
from tests import toys
from tests.numbers import public

# What the product hands out, and bases or functions that are tested through their users.
NO_SETTINGS = {
    *("StepContext", "HookContext", "HookReport", "HookResult", "Histogram", "NonFiniteError"),
    *("Loss", "Pipeline", "DataSourceBase", "PyGrainPipeline", "concat_field", "truncate_field"),
    "load",
}
SIGNED = {
    *("weight", "axis", "index", "indices", "ord", "broadcast_dims", "above", "below", "mesh"),
    *("PartialKauldronLoader.step", "RngStreams.seed", "weight_decay"),
    *("softmax_axis", "Fork.step", "ShowMistakes.mean"),
}
NOT_WHEN_MADE = {
    *("devices", "max_bytes", "max_pixels"),  # Refused by name once there is something to count.
    *("profile_duration_ms", "every_secs"),  # Kauldron's, and documented to have no effect.
}
REQUIRED = {
    "axis": 0,
    "data_source": [{"x": 1}],
    "datasets": [kd.data.py.DataSource([{"x": 1}], shuffle=False)],
    "decay": 0.9,
    "encoder": kd.nn.Identity(),
    "energy": kd.nn.Identity(),
    "indices": [0],
    "key": "x",
    "layers": "head",
    "loader": toys.blobs,
    "make_batch": lambda state, key: toys.blobs(),
    "metric": "eval/losses/total",
    "model": toys.Mlp(),
    "name": "name",
    "optimizer": optax.sgd(1.0),
    "path": "nowhere",
    "pattern": "a -> a",
    "ranges": {"seed": [0]},
    "rate": 0.5,
    "reduction": "sum",
    "run": kd.evals.EveryNSteps(1),
    "sampler": kd.ebm.Langevin(0.1, 1),
    "schedules": {"lr": optax.constant_schedule(1.0)},
    "shape": (1,),
    "shuffle": False,
    "source": [toys.blobs()],
    "split": "train",
    "tokenizer": "nowhere",
    "train_ds": toys.pipeline(),
    "vrange": (0, 1),
    "workdir": "nowhere",
}
FURTHER = {
    "Hook": {"actions": [print]},
    "InMemoryPipeline": {"batch_size": 1},
    "Resize": {"size": (2, 2)},
}


def numeric_arguments():
    for callee in public.callables():
        if callee.__name__ in NO_SETTINGS and callee is not kd.hooks.Loss:
            continue
        try:
            parameters = inspect.signature(callee).parameters
        except ValueError:  # An exception has none.
            continue
        for name, parameter in parameters.items():
            kind = re.sub(r"Callable\[.*\]", "", str(parameter.annotation))
            if re.search(r"\b(int|float|timedelta)\b", kind) and name not in NOT_WHEN_MADE:
                yield pytest.param(callee, name, kind, id=f"{callee.__name__}.{name}")


def make(callee, **given):
    parameters = inspect.signature(callee).parameters.values()
    needed = [x for x in parameters if x.default is x.empty and x.kind != x.VAR_KEYWORD]
    arguments = {x.name: REQUIRED.get(x.name, 1) for x in needed}
    further = {} if given.keys() & {"min_size", "max_size"} else FURTHER.get(callee.__name__, {})
    return callee(**arguments | further | given)


def shaped(number, kind):
    """`number` in the container that the annotation `kind` asks for."""
    if "timedelta" in kind:
        return datetime.timedelta(-1)
    if re.search(r"tuple\[(\w+), \1\]", kind):
        return (1, number) if number != -1 else (-1, -1)
    if "Mapping" in kind:
        return {"a": number}
    return [number] if "Sequence[int" in kind or "Sequence[float" in kind else number


@pytest.mark.parametrize(("callee", "name", "kind"), list(numeric_arguments()))
def test_a_negative_number_or_nan_is_refused_by_name(callee, name, kind):
    is_signed = SIGNED & {name, f"{callee.__name__}.{name}"}
    for number in [-1] * (not is_signed) + [math.nan] * ("float" in kind):
        with pytest.raises(UserError, match=name if len(name) > 1 else callee.__name__):
            make(callee, **{name: shaped(number, kind)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: kd.nn.Dropout(1.5), "Dropout.rate must be a number from 0 to 1, not 1.5"),
        (lambda: kd.nn.Dropout(-1), "Dropout.rate must be a number from 0 to 1, not -1"),
        (lambda: kd.nn.Mlp(dropout=1.5), "Mlp.dropout"),
        (lambda: kd.nn.ConvNet(dropout=1.5), "ConvNet.dropout"),
        (lambda: kd.ckpts.Checkpointer(save_interval_secs=-5), "save_interval_secs .* not -5"),
        (lambda: kd.nn.Mlp(hidden_sizes=[0]), "Each of Mlp.hidden_sizes .* 1 or more, not 0"),
        (lambda: kd.nn.ConvNet(channels=[8, 0]), "Each of ConvNet.channels"),
        (lambda: kd.nn.Mlp(num_classes=0), "Mlp.num_classes"),
        (lambda: kd.nn.VitEncoder(0, 8, 1, 2), "VitEncoder.num_heads"),
        (lambda: kd.nn.VitEncoder(1, 8, 1, 2, mlp_size=0), "VitEncoder.mlp_size"),
        (lambda: kd.losses.L2(weight=math.inf), "L2.weight must be finite"),
        (lambda: kd.metrics.RocAuc(unique_labels=[0, 1, 1]), "each once"),
        (lambda: kd.optim.ema_params(decay=0.5, accumulator_dtype="int8"), "accumulator_dtype"),
    ],
)
def test_other_values_out_of_range(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_negative_decay_may_be_meant_and_so_only_warns(caplog):
    kd.optim.decay_to_init(-0.1)
    assert "weight_decay is negative" in caplog.text


def test_a_real_module_in_a_config_is_checked_once_its_references_are_known():
    cfg = konfig.ConfigDict(width=4, rate=0.5)
    cfg.model = kd.nn.Mlp(hidden_sizes=[cfg.ref.width], dropout=cfg.ref.rate)
    assert konfig.resolve(cfg)["model"] == kd.nn.Mlp(hidden_sizes=(4,), dropout=0.5)
    cfg.width = 0
    with pytest.raises(UserError, match="hidden_sizes"):
        konfig.resolve(cfg)
