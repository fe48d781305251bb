"""A workdir of each released format opens, whole."""

import json
import pathlib
import shutil

import pytest

from kauldron_lite import cli, kd, konfig
from tests import toys


@pytest.fixture(params=["format_1", "format_2"])
def workdir(request, tmp_path):
    return shutil.copytree(pathlib.Path(__file__).parent / request.param, tmp_path / "run")


def trainer_of(workdir, **changes):
    cfg = konfig.ConfigDict.from_json((workdir / "config.json").read_text(encoding="utf-8"))
    return konfig.resolve(cfg).replace(**{"workdir": workdir} | changes)


def test_it_resumes_as_if_it_had_never_stopped(workdir, tmp_path):
    earlier = toys.rows(workdir)
    unbroken = trainer_of(workdir, stop_after_steps=None).replace(workdir=tmp_path / "unbroken")
    resumed = trainer_of(workdir, stop_after_steps=None)
    toys.assert_close(resumed.train()[0], unbroken.train()[0])
    assert toys.rows(workdir)[: len(earlier)] == earlier
    assert (earlier[-1]["step"], toys.steps(workdir, "eval")) == (6, [0, 3, 6, 9, 12])
    for name in "train", "eval":
        toys.assert_close(toys.rows(workdir, name), toys.rows(tmp_path / "unbroken", name))
    for name, callback in resumed.callbacks.items():
        toys.assert_close(callback.state_dict(), unbroken.callbacks[name].state_dict())


def test_it_resumes_with_another_batch_size_at_the_next_unseen_example(workdir):
    seen = []
    watch = toys.callback(on_step_end=lambda ctx: seen.append(ctx.batch["image"]))
    then = trainer_of(workdir)
    smaller = then.train_ds.replace(batch_size=20)
    for stop in 7, 8:
        changes = {"train_ds": smaller, "stop_after_steps": stop, "evals": {}}
        then.replace(callbacks={"watch": watch}, **changes).train()
    unseen = next(iter(then.train_ds.iter_from(6)))["image"]
    toys.assert_same_bits(seen, [unseen[:20], unseen[20:40]])


def test_the_description_of_a_format_1_run_that_was_built_in_python(tmp_path, capsys):
    trainer = toys.trainer(workdir=tmp_path, seed=5, precision="bfloat16", num_train_steps=1)
    trainer.train()
    config = json.loads((tmp_path / "config.json").read_text())
    config["rng_streams"] = "RngStreams(stream_overwrites=(), seed=5)"
    config["precision"] = (
        "Precision(compute_dtype='bfloat16', param_dtype=None, initial_loss_scale=32768.0, "
        "growth_interval=2000)"
    )
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    rebuilt = kd.train.Trainer.eval_only(aux={"workdir": tmp_path}, model=toys.Mlp())
    assert (rebuilt.precision, rebuilt.rng_streams) == (trainer.precision, trainer.rng_streams)
    trainer.train()
    assert "has changed" not in capsys.readouterr().out


def test_its_checkpoint_evaluates_as_it_did_then(workdir):
    trainer_of(workdir).continuous_eval(timeout=5)
    toys.assert_close(toys.rows(workdir, "late"), toys.rows(workdir, "eval")[-1:])


def test_its_model_loads_and_predicts_as_it_did_then(workdir):
    keys = ["preds.logits", "batch.label"]
    found = kd.export.load(workdir).predict(trainer_of(workdir).eval_ds, keys)
    then = toys.rows(workdir, "eval")[-1]["losses/xent"]
    toys.assert_close(toys.xent(*map(found.get, keys)), then)


def test_it_can_be_looked_at(workdir, capsys):
    assert [row["step"] for row in kd.inspect.read_metrics(workdir)] == [0, 1, 2, 3, 4, 6]
    assert cli.main(["compare", str(workdir)]) == 0
    assert "stopped" in capsys.readouterr().out
