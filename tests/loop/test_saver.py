import jax
import pytest

from kauldron_lite import kd
from kauldron_lite.loop import _saver
from tests import toys


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only there does a save borrow arrays")
def test_a_large_state_is_on_disk_before_the_next_update(tmp_path, monkeypatch):
    monkeypatch.setattr(_saver, "_LARGE_BYTES", 1)
    seen = []

    class Watcher(kd.callbacks.Callback):
        def on_step_end(self, ctx):
            seen.append(kd.ckpts.Checkpointer(workdir=tmp_path).latest_step)

    toys.scalar_trainer(
        [1] * 3,
        num_train_steps=3,
        workdir=tmp_path,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=1),
        callbacks={"watcher": Watcher()},
    ).train()
    assert seen == [None, 1, 2]
