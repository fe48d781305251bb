"""Format 1 kept the optimizer's state in the type of the weights. It opens, widened and whole."""

import json
import shutil

import jax
import numpy as np
import pytest

from kauldron_lite import kd, kontext
from tests import toys
from tests.release.record_bfloat16 import FOLDER, trainer


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "run")


def values_of(state):
    leaves = kontext.flatten_with_path({"params": state.params, "opt_state": state.opt_state})
    return {key: np.asarray(x, float) for key, x in leaves.items()}


def test_every_value_comes_back(workdir):
    manifest = json.loads((workdir / "checkpoints/ckpt_3/manifest.json").read_text())
    assert manifest["version"] == 1
    assert {dtype for _, dtype, _ in manifest["leaves"].values()} == {"bfloat16", "int32"}
    same = trainer(workdir, 3)
    parts = {name: name for name in ("params", "opt_state")}
    loader = kd.ckpts.PartialKauldronLoader(workdir=workdir, new_to_old=parts)
    restored = same.checkpointer.restore(same.state_specs)
    with np.load(FOLDER / "values.npz") as recorded:
        for state in restored, same.replace(init_transform=loader).init_state():
            toys.assert_same_bits(values_of(state), dict(recorded))
            assert {x.dtype.name for x in jax.tree.leaves(state.opt_state)} == {"float32", "int32"}


def test_it_trains_on_with_the_configs_exact_settings(workdir, capsys):
    state, _ = trainer(workdir, 5).train()
    assert state.opt_state["ema"].count == 5
    assert state.opt_state["adam"].hyperparams["learning_rate"] == np.float32(0.1)
    assert "hyperparams" not in capsys.readouterr().out


def test_another_rate_cannot_be_told_from_a_callbacks_and_so_is_pointed_out(workdir, capsys):
    state, _ = trainer(workdir, 4, rate=0.5).train()
    assert state.opt_state["adam"].hyperparams["learning_rate"] == pytest.approx(0.1, rel=2**-8)
    assert "learning_rate` is 0.5 in the config, but stays" in capsys.readouterr().out


def test_weights_are_still_never_cast(workdir):
    with pytest.raises(kd.ckpts.CheckpointError, match=r"params\.head\.kernel is bfloat16"):
        trainer(workdir, 4).replace(precision="bfloat16").train()
