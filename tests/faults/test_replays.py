"""Making a past update again, and forking a run."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

from kauldron_lite import cli, kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.faults import runs
from tests.faults.test_rewinds import back_from, counting, weight_after
from tests.faults.test_spikes import regression


def test_any_update_comes_back_beside_a_running_trainer(tmp_path, capsys):
    keys, seen, replayed = ("batch", "preds", "grads", "params"), {}, {}

    def note(ctx):
        seen[ctx.step] = [ctx.get(key) for key in keys]
        if ctx.step == 11:
            ctx.config.checkpointer.wait_until_finished()
            before = runs.files_in(tmp_path / "checkpoints"), toys.rows(tmp_path)
            replayed.update({step: runs.trainer(tmp_path).replay(step) for step in (3, 9, 11)})
            assert (runs.files_in(tmp_path / "checkpoints"), toys.rows(tmp_path)) == before

    runs.trainer(tmp_path, {"note": toys.callback(needs=keys, on_step_end=note)}).train()
    assert sorted(replayed) == [3, 9, 11]
    for step, context in replayed.items():
        toys.assert_same_bits(context.params, seen[step][-1])
        toys.assert_close([getattr(context, key) for key in keys], seen[step])
        assert context.step == step - 1 and "hidden" in context.interms
    assert capsys.readouterr().out.count("The loss matches the logged one") == 3


@pytest.fixture(scope="module")
def rewound(tmp_path_factory):
    """It passed over batches 4 to 8, and only checkpoints 2 and 10 are left."""
    counting(workdir := tmp_path_factory.mktemp("rewound"), callbacks=back_from(7, 4, 5)).train()
    for step in (4, 6, 8):
        shutil.rmtree(workdir / f"checkpoints/ckpt_{step}")
    return workdir


def test_a_replay_goes_through_skips_and_writes_nothing(rewound):
    before = runs.files_in(rewound)
    assert [counting(rewound).replay(x).batch["x"].item() for x in (1, 4, 5, 10)] == [0, 3, 9, 14]
    assert counting(rewound).replay(6).params["w"] == weight_after(range(4), [9])
    assert runs.files_in(rewound) == before


def test_a_replay_goes_through_refusals(tmp_path, capsys):
    fields = {"num_train_steps": 120, "checkpointer": None, "bad": [100, 101]}
    for trainer in regression(tmp_path, **fields), regression(**fields):
        trainer.train()
        toys.assert_same_bits(trainer.replay(103).params, trainer.replay(101).params)
    assert regression(tmp_path, guard=False, **fields).replay(102).loss_total > 1e4
    assert "differs" not in capsys.readouterr().out


def test_a_replay_says_what_differs(rewound, capsys):
    with pytest.raises(UserError, match=r"would not repeat the run in .*\n  seed: 0 -> 1"):
        counting(rewound, seed=1).replay(3)
    counting(rewound, optimizer=optax.sgd(2.0)).replay(5)  # A description does not show the rate.
    assert "Warning: The replay differs from the run: at step 4" in capsys.readouterr().out
    for step, message in [(0, "whole number"), (11, "ends at step 10"), (50, "reached step 10")]:
        with pytest.raises(UserError, match=message):
            counting(rewound).replay(step)


CONFIG = """
import numpy as np
from kauldron_lite import konfig

with konfig.imports():
    import optax
    from flax import linen as nn
    from kauldron_lite import kd


def load():
    x = np.linspace(0, 1, 40, dtype=np.float32)[:, None]
    return {"x": x, "y": np.where(x == x[21], np.nan, 2 * x), "id": np.arange(40)}


def get_config():
    cfg = kd.train.Trainer(num_train_steps=10, optimizer=optax.sgd(0.1))
    cfg.model = kd.nn.Sequential(inputs="batch.x", layers=[nn.Dense(1)])
    cfg.train_ds = kd.data.InMemoryPipeline(loader=load, batch_size=4)
    cfg.train_losses = {"l2": kd.losses.L2(preds="preds", targets="batch.y")}
    cfg.sharding = kd.sharding.ShardingStrategy(devices=1)
    return cfg
"""


def test_the_commands_find_a_bad_example_and_get_past_it(tmp_path, capsys):
    (tmp_path / "line.py").write_text(CONFIG)
    flags = [f"--cfg={tmp_path / 'line.py'}", f"--cfg.workdir={tmp_path / 'run'}"]
    assert cli.main(["train", *flags]) == 1
    capsys.readouterr()
    assert cli.main(["replay", *flags, "--step=6", "--top=2"]) == 0
    lines = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines()]
    header = lines.index(["Row", "of", "the", "batch", "Loss", "id", "x", "y"])
    assert lines[header + 2][:3] == ["1", "nan", "21"]
    assert ["layers_0", "nan"] in [line[:2] for line in lines]
    assert cli.main(["replay", *flags, "--step=6", "--cfg.optimizer.0=0.2"]) == 1
    assert "0.1 -> 0.2" in capsys.readouterr().err
    assert cli.main(["rewind", *flags, "--step=5", "--skip_batches=1"]) == 0
    assert cli.main(["train", *flags]) == 0


@pytest.mark.parametrize("step", [4, 12])
def test_a_fork_goes_on_bit_for_bit(tmp_path, finished, unbroken, step):
    parent = finished(max(step, 8))
    before = runs.files_in(parent.workdir)
    fork = kd.ckpts.Fork(workdir=parent.workdir, step=step)
    runs.trainer(tmp_path, init_transform=fork, stop_after_steps=step + 1).train()
    trainer = runs.trainer(tmp_path, init_transform=fork)
    toys.assert_same_bits(trainer.train()[0], unbroken.state)
    assert trainer.callbacks["history"].steps == unbroken.trainer.callbacks["history"].steps
    for name in ("train", "eval"):
        later = [row for row in toys.rows(unbroken.workdir, name) if row["step"] > step]
        assert later == (toys.rows(tmp_path, name) if later else [])
    assert runs.files_in(parent.workdir) == before
    with pytest.raises(UserError, match=f"began at step {step}.*Its checkpoints are: .*14"):
        trainer.replay(step)


def test_a_fork_keeps_the_data_position_and_the_skips(rewound, tmp_path):
    early, late = (kd.ckpts.Fork(workdir=rewound, step=step) for step in (2, -1))
    state = counting(tmp_path, init_transform=early).train()[0]
    assert state.params["w"] == weight_after(range(4), range(9, 15))
    assert json.loads((tmp_path / "recovery.json").read_text())["rewinds"]
    cooling = counting(None, init_transform=late, optimizer=optax.sgd(0.5), num_train_steps=12)
    assert cooling.train()[0].params["w"] == state.params["w"] - (15 + 16) / 2
    with pytest.raises(UserError, match=r"(?s)Cannot fork from .*ckpt_10.*opt_state"):
        cooling.replace(optimizer=optax.adam(0.1)).train()
    with pytest.raises(UserError, match=r"There is no .*ckpt_3.*2"):
        cooling.replace(init_transform=kd.ckpts.Fork(workdir=rewound, step=3)).train()


class Adapted(toys.Scalar):
    @toys.nn.compact
    def __call__(self, x):
        base = self.param("base", jax.nn.initializers.ones, (2**18,))
        return self.param("w", lambda _: np.float32(1)) * x * base[0]


def test_frozen_weights_follow_rewinds_and_forks(tmp_path):
    optimizer = kd.optim.partial_updates(optax.sgd(1.0, momentum=0.0), kd.optim.select("w"))
    (parent := counting(tmp_path / "a", model=Adapted(), optimizer=optimizer)).train()
    parent.rewind(4)
    fork = kd.ckpts.Fork(workdir=tmp_path / "a/checkpoints/abandoned_1", step=8)
    (child := parent.replace(workdir=tmp_path / "b", init_transform=fork)).train()
    final = parent.train()[0]
    shutil.rmtree(tmp_path / "a")
    assert (tmp_path / "b/checkpoints/frozen").is_dir()
    toys.assert_same_bits(child.checkpointer.restore(child.state_specs), final)


def test_a_rewind_has_its_frozen_weights_before_it_changes_anything(tmp_path):
    optimizer = kd.optim.partial_updates(optax.sgd(1.0, momentum=0.0), kd.optim.select("w"))
    trainer = counting(tmp_path / "a", model=Adapted(), optimizer=optimizer)

    def lose_and_rewind(ctx):
        if not ctx.rewinds:
            ctx.config.checkpointer.wait_until_finished()
            shutil.rmtree(tmp_path / "a/checkpoints/frozen")
            ctx.request_rewind(2)

    state = trainer.replace(callbacks={"a": runs.once_at(5, lose_and_rewind)}).train()[0]
    assert state.params["w"] == weight_after(range(10))
    trainer.replace(workdir=tmp_path / "b", num_train_steps=12).train(state=state)
    assert not (tmp_path / "b/checkpoints/frozen").exists()  # Nothing could rebuild it.


def test_a_fork_needs_the_other_run_only_to_start(rewound, tmp_path):
    parent = shutil.copytree(rewound, tmp_path / "parent")
    fields = {
        "init_transform": kd.ckpts.Fork(workdir=parent, step=2),
        "checkpointer": kd.ckpts.Checkpointer(),
    }
    dies = {"dies": runs.once_at(3, runs.raising(OSError))}
    with pytest.raises(OSError):
        counting(tmp_path / "child", callbacks=dies, **fields).train()
    shutil.rmtree(parent)
    state = counting(tmp_path / "child", **fields).train()[0]
    assert state.params["w"] == weight_after(range(4), range(9, 15))


def test_a_fork_onto_another_source_takes_no_position_and_no_skip(tmp_path, capsys):
    counting(tmp_path, "stateful", callbacks=back_from(7, 4, 5)).train()
    fork = kd.ckpts.Fork(workdir=tmp_path, step=2)
    state = counting(None, "function", init_transform=fork).train()[0]
    assert state.params["w"] == weight_after(range(10))
    assert "not the forked run's" in capsys.readouterr().out


def test_a_replay_claims_no_match_for_steps_that_no_row_checks(tmp_path, capsys):
    def halve(ctx):
        ctx.replace_state(ctx.state.replace(params={"w": ctx.state.params["w"] / 2}))

    fields = {"checkpointer": None, "log_metrics_every": 8}
    counting(tmp_path, callbacks={"a": runs.once_at(3, halve)}, **fields).train()
    counting(tmp_path, **fields).replay(5)
    assert "The replay differs from the run: at step 8" in capsys.readouterr().out
    with pytest.raises(OSError):
        counting(
            tmp_path, callbacks={"a": runs.once_at(10, runs.raising(OSError))}, **fields
        ).train()
    counting(tmp_path, **fields).replay(9)
    assert "at step 8. No later loss was logged" in " ".join(capsys.readouterr().out.split())
