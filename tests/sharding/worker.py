"""One of the two processes that test_processes.py starts. It prints its findings as JSON."""

import json
import os
import signal
import sys
import time

import jax
import numpy as np
import psutil

from kauldron_lite import sharding
from kauldron_lite._errors import UserError


def whole(strategy, array):
    return np.asarray(jax.jit(lambda x: x, out_shardings=strategy.replicated)(array)).tolist()


def evaluate(strategy, shares):
    batches = ({"loss": np.array(share, "f")} for share in shares[jax.process_index()])
    return [
        [whole(strategy, batch["loss"]), not batch["loss"].is_fully_replicated]
        for batch in strategy.global_batches(batches)
    ]


def refusal(function, *args):
    try:
        function(*args)
    except UserError as error:
        return str(error)


def weights_after_training(strategy):
    rows = np.random.default_rng(0).normal(size=(3, 8, 4)).astype("f")
    share = np.split(rows, jax.process_count(), axis=1)[jax.process_index()]

    def update(weights, x):
        return weights - 0.1 * jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(weights), None

    train = jax.jit(lambda weights, batches: jax.lax.scan(update, weights, batches)[0])
    start = strategy.put_replicated(np.zeros(4, "f"))
    return whole(strategy, train(start, strategy.put_batch(share, stacked=True)))


def cooperate():
    me = jax.process_index()
    plain = sharding.ShardingStrategy()
    grid = sharding.ShardingStrategy(mesh={"model": 2, "data": 2})
    across = sharding.ShardingStrategy(mesh={"model": 4})
    share = np.arange(4) + 4 * me
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    if me == 1:
        signal.raise_signal(signal.SIGTERM)
    with sharding.ShardingStrategy(devices=2).set_global_mesh():
        votes = sharding.all_reduce_max([len(signals), me == 0, 2**40 + me, -5 - me])
        sharding.barrier("voted")
    key = plain.put_replicated(jax.random.key(7))
    found = {
        "primary": sharding.is_primary(),
        "votes": votes,
        "batches": [whole(s, s.put_batch(share)) for s in (plain, grid)],
        "device_put": whole(plain, sharding.device_put(share, sharding.FIRST_DIM)),
        "key": whole(plain, jax.random.key_data(key)),
        "weights": weights_after_training(plain),
        "uneven": evaluate(plain, [[[0, 0, 0]], [[4]]]),
        "first is empty": evaluate(plain, [[], [[0, 0, 0, 4]]]),
        "both are empty": evaluate(plain, [[[]], []]),
        "prime": evaluate(plain, [[[0, 1], [2, 3], [4, 5], [6]], [[7, 8], [9], [], [10]]]),
        "model axis across hosts": evaluate(across, [[[1, 2]], [[3, 4]]]),
        "refused layout": refusal(across.put_batch, share),
        "refused shapes": refusal(list, plain.global_batches([np.zeros((2, 1 + me))])),
        "addresses": sorted({c.laddr.ip for c in psutil.Process().net_connections() if c.laddr}),
    }
    print(json.dumps(found))


def lose_one(how, victim):
    sharding.barrier("started")
    if jax.process_index() == victim:
        if how == "raise":
            raise RuntimeError("The data ran away.")
        if how == "exit":
            sys.exit(2)
        os.kill(os.getpid(), getattr(signal, how))
    while True:
        sharding.all_reduce_max([0])
        time.sleep(0.1)


if __name__ == "__main__":
    sharding.initialize_from_environment()
    if sys.argv[1:]:
        lose_one(sys.argv[1], int(sys.argv[2]))
    cooperate()
