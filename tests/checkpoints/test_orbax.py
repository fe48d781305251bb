"""What a save assumes of Orbax, beyond its public interface."""

import asyncio
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from kauldron_lite.checkpoints import Checkpointer, CheckpointError
from tests import toys

EXIT_BEFORE_THE_COMMIT = """
import sys, threading
import jax.numpy as jnp, numpy as np
from kauldron_lite.checkpoints import Checkpointer, _orbax

def write(folder, arrays, on_copied, write=_orbax.write):
    # The main thread counts as ended only once Python has closed its thread pools.
    write(folder, arrays, lambda: (on_copied(), threading.main_thread().join()))

_orbax.write = write
Checkpointer(workdir=sys.argv[1]).save([jnp.ones(3), np.ones(2)], step=1)
"""


def test_a_failed_write_from_the_host_waits_for_the_others(tmp_path, monkeypatch):
    handler, written = ocp.type_handlers.NumpyHandler, []

    async def write(self, value, *args, write=handler._open_and_write):
        if not value.any():
            raise OSError("The first has failed")
        await write(self, value, *args)
        written.append(int(value[0]))

    monkeypatch.setattr(handler, "_open_and_write", write)
    ckpt = Checkpointer(workdir=tmp_path)
    with pytest.raises(CheckpointError, match="The first has failed"), ckpt:
        ckpt.save([np.full(1000, index) for index in range(20)], step=1)
    assert sorted(written) == list(range(1, 20))
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_save_returns_before_any_array_on_the_host_is_written(tmp_path, monkeypatch):
    handler, has_returned = ocp.type_handlers.NumpyHandler, threading.Event()

    async def write(*args, write=handler._open_and_write):
        assert await asyncio.to_thread(has_returned.wait, 100)
        await write(*args)

    monkeypatch.setattr(handler, "_open_and_write", write)
    state = [np.full(3, index) for index in range(100)]
    with Checkpointer(workdir=tmp_path) as ckpt:
        ckpt.save(state, step=1)
        has_returned.set()
    toys.assert_same_bits(ckpt.restore(state), state)


def test_nothing_after_the_copy_needs_a_thread_pool(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_BEFORE_THE_COMMIT, tmp_path], check=True)
    restored = Checkpointer(workdir=tmp_path).restore([jnp.zeros(3), np.zeros(2)])
    toys.assert_same_bits(restored, [jnp.ones(3), np.ones(2)])
