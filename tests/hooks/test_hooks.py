import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd, kontext
from kauldron_lite._errors import UserError
from tests import toys

hooks = kd.hooks


def run(hook, trainer=None, **fields):
    """Trains with one hook, and returns its report."""
    manager = hooks.HookManager(hooks={"h": hook})
    (trainer or doubling([1, 2, 3])).replace(callbacks={"hooks": manager}, **fields).train()
    return manager.reports["h"]


def keeping(**fields):
    return hooks.Hook(actions=[lambda ctx, tensor: tensor], **fields)


@pytest.mark.parametrize("devices", [1, 4])
def test_tensors_equal_those_computed_by_hand(devices):
    trainer = toys.trainer(sharding=kd.sharding.ShardingStrategy(devices=devices))
    params = jax.device_get(trainer.replace(stop_after_steps=2).train()[0].params)
    batch = next(trainer.train_ds.iter_from(2))
    hidden = batch["x"] @ params["hidden"]["kernel"] + params["hidden"]["bias"]
    logits = np.tanh(hidden) @ params["head"]["kernel"] + params["head"]["bias"]
    at_logits = (jax.nn.softmax(logits) - np.eye(3)[batch["label"]]) / 8
    at_hidden = at_logits @ params["head"]["kernel"].T * (1 - np.tanh(hidden) ** 2)

    results = run(keeping(direction="both", when=hooks.Once(3)), trainer).results
    assert [(x.step, x.layer_name, x.is_forward) for x in results] == [
        (3, layer, is_forward) for is_forward in (True, False) for layer in ("hidden", "head")
    ]
    toys.assert_close([x.value for x in results], [hidden, logits, at_hidden, at_logits], 1e-6)


class Double(nn.Module):
    def __call__(self, x):
        return 2 * x


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return Double(name="double")(x), None


class Doubling(toys.Scalar):
    """`8 * w * x`, by three calls of the layer `block.double`."""

    style: str = "repeated"

    @nn.compact
    def __call__(self, x):
        x = super().__call__(x)
        kind = {"remat": nn.remat, "scan+remat": nn.remat, "jit": nn.jit, "vmap": nn.vmap}
        block = kind.get(self.style, lambda cls: cls)(Block)
        if self.style.startswith("scan"):
            return nn.scan(block, length=3)(name="block")(x, None)[0]
        block = block(name="block")
        return block(block(block(x)[0])[0])[0]


def doubling(xs, style="repeated", **fields):
    return toys.scalar_trainer(xs, model=Doubling(style=style), **fields)


@pytest.mark.parametrize("style", ["repeated", "remat", "jit", "vmap", "scan", "scan+remat"])
def test_one_tensor_a_call_under_every_transform(style):
    hook = keeping(layers=r"block\.double", direction="both")
    results = run(hook, doubling([1, 3], style, batch_size=2, num_train_steps=1)).results
    outputs, gradients = [[2, 6], [4, 12], [8, 24]], [[2, 2], [1, 1], [0.5, 0.5]]
    assert [x.value.tolist() for x in results] == outputs + gradients


def test_microbatches_and_a_loss_scale():
    trainer = doubling([1, 3], "scan", batch_size=2, num_train_steps=1)
    hook = keeping(layers=r"block\.double", direction="both")
    results = run(hook, trainer, num_microbatches=2, precision="float16").results
    assert [x.value.item() for x in results] == [2, 4, 8, 6, 12, 24, 2, 1, 0.5, 2, 1, 0.5]


# On the batches 1, 2, 3, 1, 2, 3… the gradient norm is 8, 16, 24, 8, 16, 24…
@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({"when": hooks.EveryNSteps(4)}, [4, 8]),
        ({"when": hooks.EveryNEpochs(2)}, [6]),
        ({"when": hooks.StepRange(3, 5)}, [3, 4, 5]),
        ({"max_executions": 2}, [1, 2]),
        ({"when": hooks.GradNorm(above=16)}, [3, 6, 9]),
        ({"when": hooks.GradNorm(below=16), "max_executions": 3}, [1, 4, 7]),
        ({"when": [hooks.GradNorm(above=10), hooks.GradNorm(below=20)]}, [2, 5, 8]),
        ({"when": [hooks.GradNorm(above=10), hooks.StepRange(4, 7)]}, [5, 6]),
        ({"when": [hooks.GradNorm(above=20), hooks.EveryNSteps(2)]}, [6]),
        ({"when": hooks.Loss(above=0)}, [1]),
        ({"when": hooks.Memory(above=1e9)}, []),
        ({"when": hooks.Metadata("phase", "late")}, []),
        ({"enabled": False}, []),
    ],
)
def test_when_a_hook_fires(fields, steps, shared=doubling([1, 2, 3])):  # noqa: B008
    report = run(
        hooks.Hook(layers="block", actions=[lambda ctx, _: ctx.index or None], **fields), shared
    )
    assert [result.step for result in report.results if result.value == 1] == steps
    assert report.executions == len(steps)
    assert (report.seconds > 0) or not steps


def test_other_callbacks_can_switch_hooks():
    manager = hooks.HookManager(
        hooks={"off": keeping(enabled=False), "late": keeping(when=hooks.Metadata("phase", "late"))}
    )

    def switch(ctx):
        (manager.enable if ctx.step == 4 else manager.disable)("off")
        manager.metadata["phase"] = "late" if ctx.step == 8 else "early"

    switcher = toys.callback(kd.callbacks.EveryNSteps(4), on_step_end=switch)
    doubling([1], callbacks={"hooks": manager, "switch": switcher}).train()
    fired = {name: {x.step for x in report.results} for name, report in manager.reports.items()}
    assert fired == {"off": {5, 6, 7, 8}, "late": {9, 10}}
    with pytest.raises(UserError, match="'off'"):
        manager.enable("of")


def test_an_unknown_value_fires_nothing(monkeypatch):
    monkeypatch.setattr("kauldron_lite.hooks._manager.memory_in_use", lambda device: None)
    assert run(keeping(when=hooks.Memory(below=1e9))).executions == 0


def test_the_actions(tmp_path, capsys):
    actions = [hooks.Inspect(), hooks.TrackGradients(), hooks.RecordActivations(), hooks.Snapshot()]
    hook = hooks.Hook(
        layers=r"block\.double",
        direction="both",
        actions=[*actions, hooks.Alert("look"), hooks.Pause()],
        max_executions=1,
    )
    trainer = doubling([0, 3], batch_size=2, workdir=tmp_path)
    first = {}
    for result in run(hook, trainer).results:
        first.setdefault(result.action, result.value)
    assert list(first["Inspect"].values()) == [(2,), 3, 3, 0, 6, 0.5, 0]
    assert (
        first["RecordActivations"].tolist()
        == np.load(first["Snapshot"])["tensor"].tolist()
        == [0, 6]
    )
    assert first["Snapshot"] == tmp_path / "snapshots/h/step_1/block.double.forward.0.npz"
    assert (
        first["TrackGradients"]
        == toys.rows(tmp_path)[0]["hooks/h/block.double/grad_norm"]
        == 8**0.5
    )
    assert "Warning: Hook 'h', step 1, output of 'block.double': look" in capsys.readouterr().out
    assert trainer.checkpointer.all_steps == [1]
    assert run(hook, trainer).results == []  # The resume knows that it has fired.
    assert trainer.checkpointer.all_steps == [1, 10]


def test_inspect_counts_what_is_not_finite():
    statistics = hooks.Inspect()(None, np.array([np.nan, np.inf, 1, 3], jnp.bfloat16))
    assert (statistics["mean"], statistics["non_finite_fraction"]) == (2, 0.5)


class Idle(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return toys.Scalar(name="scale")(Double(name="before")(x))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": "scal"}, "matches no layer.*'scale'"),
        ({"layers": "*"}, "not a valid regular expression"),
        ({"direction": "backward"}, "'before' lies on no path"),
        ({"direction": "back"}, "'backward'"),
        ({"when": 10}, "trigger or condition"),
        ({"actions": [hooks.Inspect]}, r"Inspect\(\)"),
        ({"actions": [hooks.TrackGradients()]}, "nothing to do in a forward hook"),
        ({"actions": [hooks.Snapshot()]}, "needs a workdir"),
    ],
)
def test_refused_before_training(fields, message):
    with pytest.raises(UserError, match=message):
        manager = hooks.HookManager(hooks={"h": hooks.Hook(**fields)})
        toys.scalar_trainer([1], model=Idle(), callbacks={"hooks": manager}).check()


def test_a_hook_sees_the_state_that_a_later_callback_put_in():
    def reset(ctx):
        ctx.replace_state(ctx.state.replace(params={"w": np.float32(5)}))

    manager = hooks.HookManager(hooks={"h": keeping(layers="block", when=hooks.Once(2))})
    doubling([1], callbacks={"hooks": manager, "reset": toys.callback(on_step_begin=reset)}).train()
    assert [x.value.item() for x in manager.reports["h"].results] == [10, 20, 40]


def test_a_silent_hook_is_not_replayed_beside_a_busy_one():
    silent = keeping(when=hooks.GradNorm(above=1e9))
    manager = hooks.HookManager(hooks={"busy": keeping(), "silent": silent})
    doubling([1], callbacks={"hooks": manager}).train()
    assert manager.reports["busy"].executions == 10
    assert manager.reports["silent"] == hooks.HookReport()
