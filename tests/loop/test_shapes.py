"""Batches of varying shapes, as length buckets give them."""

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.data import Cursor, Stream
from kauldron_lite.loop._source import DataSource
from kauldron_lite.step import size_of
from tests import toys


def buckets(widths, rows=1, count=40):
    """Batch n is all n."""
    return kd.data.IterablePipeline(
        source=[{"x": np.full((rows, widths[n % len(widths)]), n, "f")} for n in range(count)]
    )


@pytest.mark.parametrize("widths", [(2, 4, 8), (8, 8, 8, 2)])
def test_they_are_used_in_order_across_a_resume(tmp_path, widths):
    trainer = toys.scalar_trainer(
        [0], train_ds=buckets(widths), num_train_steps=40, log_metrics_every=7, workdir=tmp_path
    )
    for stop in 11, None:
        state, _ = trainer.replace(stop_after_steps=stop).train()
    assert state.params["w"] == 1 - sum(range(40))
    losses = [(n, (1 - sum(range(n - 1))) * (n - 1)) for n in (1, 7, 14, 21, 28, 35, 40)]
    assert [(row["step"], row["losses/total"]) for row in toys.rows(tmp_path)] == losses


def test_a_halt_between_two_shapes_skips_that_batch_alone():
    ds = buckets((2, 4, 8))
    ds.source[22]["x"][:] = np.nan
    callbacks = {"guard": kd.callbacks.NanGuard()}
    trainer = toys.scalar_trainer([0], train_ds=ds, num_train_steps=40, callbacks=callbacks)
    assert trainer.train()[0].params["w"] == 1 - sum(range(40)) + 22


def test_their_memory_follows_the_data():
    ds = buckets(range(200, 260), rows=32, count=600)
    source = DataSource(Stream(ds, ds.element_spec), kd.sharding.ShardingStrategy(devices=1), None)
    blocks = list(source._stacked(((batch, Cursor()) for batch in ds.source), 0, np.inf))
    stacks = {id(x.batches): x.batches for block, _ in blocks for x in block.segments}
    assert size_of(list(stacks.values())) < 4 * size_of(ds.source)
