"""Writes a checkpoint of format 1 whose optimizer state is in bfloat16. It is never written again.

PYTHONPATH=<the first release's clone> python tests/release/record_bfloat16.py
"""

import pathlib
import shutil
import tempfile

import flax.linen as nn
import numpy as np
import optax

from kauldron_lite import kd, kontext

FOLDER = pathlib.Path(__file__).parent / "format_1_bfloat16"


class Model(nn.Module):
    x: kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, use_bias=False, name="head")(x)


def trainer(workdir, steps, rate=0.1):
    adam = optax.inject_hyperparams(optax.adam)(rate, b2=0.9)
    return kd.train.Trainer(
        workdir=workdir,
        model=Model(),
        train_ds=kd.data.InMemoryPipeline(loader=lambda: {"x": np.eye(3)}, batch_size=1),
        train_losses={"size": kd.losses.AbsoluteValue(values="preds")},
        optimizer=kd.optim.named_chain(adam=adam, ema=kd.optim.ema_params(decay=0.5)),
        precision=kd.train.Precision("bfloat16", param_dtype="bfloat16"),
        sharding=kd.sharding.ShardingStrategy(devices=1),
        num_train_steps=steps,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        state, _ = trainer(run, 3).train()
        shutil.copytree(f"{run}/checkpoints", FOLDER / "checkpoints")
        shutil.copy(f"{run}/element_spec.json", FOLDER)
    leaves = kontext.flatten_with_path({"params": state.params, "opt_state": state.opt_state})
    np.savez(FOLDER / "values.npz", **{key: np.asarray(x, float) for key, x in leaves.items()})
