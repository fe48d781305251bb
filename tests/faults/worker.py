"""One of two processes. Only the second has a NaN, asks for a rewind, and at last hangs."""

import json
import pathlib
import sys
import threading

import jax
import numpy as np

from kauldron_lite import kd, sharding
from tests import toys


def trainer(name, act=lambda ctx: None, **fields):
    """The seventh batch has a NaN, and every other lowers the weight by 1."""
    folder, is_second = pathlib.Path(sys.argv[1]), jax.process_index() == 1
    batches = [{"x": np.float32([1, np.nan if n == 6 and is_second else 1])} for n in range(20)]
    return toys.scalar_trainer(
        [0],
        workdir=folder / name,
        num_train_steps=8,
        train_ds=kd.data.IterablePipeline(batches),
        sharding=kd.sharding.ShardingStrategy(),
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=4),
        callbacks={"act": toys.callback(on_step_end=lambda ctx: is_second and act(ctx))},
        **fields,
    )


def main():
    sharding.initialize_from_environment()
    found = {}
    try:
        trainer("run").train()
    except kd.train.NonFiniteError as error:
        found["error"] = str(error)
    trainer("run").rewind(4)
    state, _ = trainer("run", lambda ctx: len(ctx.rewinds) < 2 and ctx.request_rewind(4, 3)).train()
    found["w"] = float(state.params["w"])
    found["rewinds"] = sorted({x.step for x in state._progress.record.rewinds})
    print(json.dumps(found), flush=True)

    setup = kd.train.Setup(stall_limit_secs=2)
    trainer("hung", lambda ctx: ctx.step == 3 and threading.Event().wait(), setup=setup).train()


if __name__ == "__main__":
    main()
