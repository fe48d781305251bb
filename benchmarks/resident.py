"""The peak resident memory of a run that saves a state of 1 GB, and of its resume.

Run it with `python -m benchmarks.resident`. The hand-written loop saves with Orbax, and waits.
"""

import sys
import tempfile

import jax
import optax
import orbax.checkpoint as ocp

from benchmarks import deep
from benchmarks.memory import peak_megabytes
from kauldron_lite import kd

LAYERS, WIDTH, STEPS = 20, 2048, 6  # With Adam's two moments, 1.007 GB.
OPTIMIZER = optax.adam(1e-3)


def ours(folder, start):
    checkpointer = kd.ckpts.Checkpointer(save_interval_steps=STEPS // 2, max_to_keep=1)
    fields = {"workdir": folder, "num_train_steps": start + STEPS, "checkpointer": checkpointer}
    deep.trainer(LAYERS, WIDTH, OPTIMIZER, **fields).train()


def by_hand(folder, start):
    init, update = deep.by_hand(LAYERS, WIDTH, OPTIMIZER)
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        if start:
            here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
            specs = jax.tree.map(lambda x: x.update(sharding=here), jax.eval_shape(init))
        state = checkpointer.restore(f"{folder}/{start}", specs) if start else init()
        for step in range(start + 1, start + STEPS + 1):
            state, _ = update(state, deep.data(WIDTH)["x"])
            if step % (STEPS // 2) == 0:
                checkpointer.save(f"{folder}/{step}", state)


ARMS = {"ours": ours, "hand-written": by_hand}


def measure() -> dict[str, float]:
    """The higher peak of each arm's two launches, in MB."""
    peaks = {}
    for arm in ARMS:
        with tempfile.TemporaryDirectory() as folder:
            launches = (("-m", "benchmarks.resident", arm, folder, start) for start in (0, STEPS))
            peaks[arm] = max(peak_megabytes(*arguments) for arguments in launches)
    return peaks


if __name__ == "__main__":
    if sys.argv[1:]:
        ARMS[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    else:
        print(measure())
