"""What is read from a compiled step: memory, FLOPs, collectives and remedies."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import inspect, kd
from kauldron_lite.inspect._collectives import find_collectives
from kauldron_lite.loop import _source
from kauldron_lite.step import ChunkProgram, count_flops
from tests import toys

GIB = 2**30
X = jax.ShapeDtypeStruct((8, 8), np.float32)
PRODUCT = 2 * 8**3


@pytest.mark.parametrize("kind", ["resident", "streamed", "on demand"])
def test_it_is_the_program_that_the_loop_runs(kind, monkeypatch):
    programs, lower, call = [], ChunkProgram.lower, ChunkProgram.__call__

    def lower_and_keep(*args):
        programs.append(lower(*args))
        return programs[-1]

    def keep_and_call(*args):
        lower_and_keep(*args[:3])
        return call(*args)

    monkeypatch.setattr(ChunkProgram, "lower", lower_and_keep)
    monkeypatch.setattr(ChunkProgram, "__call__", keep_and_call)
    trainer = toys.trainer(
        train_ds=toys.pipeline(toys.blobs(256), 64),
        sharding=kd.sharding.ShardingStrategy(devices=2),
        num_train_steps=1,
    )
    if kind == "streamed":
        monkeypatch.setattr(_source, "_RESIDENT_BYTES_ON_CPU", 0)
    elif kind == "on demand":
        source = [toys.blobs(64)] * 2
        trainer = trainer.replace(train_ds=kd.data.IterablePipeline(source=source, lookahead=0))
    inspect.compile_step(trainer)
    trainer.train()
    assert len(programs) > 1
    assert programs[0].as_text() == programs[-1].as_text()


def test_huge_weights_are_measured_and_never_allocated():
    class Huge(nn.Module):
        @nn.compact
        def __call__(self, batch):
            layers = [nn.Dense(width) for width in [2**15] * 9 + [3]]
            return {"logits": nn.Sequential(layers)(batch["x"])}

    step = inspect.compile_step(trainer := toys.trainer(model=Huge()), 16 * GIB)
    assert step.memory["Weights"] == pytest.approx(32 * GIB, rel=1e-4)
    assert not step.fits
    advice = inspect.describe_shortfall(step, trainer)
    assert "a smaller state, which alone takes 96.01 GiB" in advice
    assert "FSDP, on several devices" in advice
    assert "microbatches" not in advice


def test_microbatches_mend_the_shortfall_that_they_are_offered_for():
    trainer = toys.trainer(
        model=toys.Mlp(width=512), train_ds=toys.pipeline(toys.blobs(4096), 4096)
    )
    whole = inspect.compile_step(trainer)
    capacity = whole.total - 2**20
    advice = inspect.describe_shortfall(dataclasses.replace(whole, capacity=capacity), trainer)
    assert "each device is 1.00 MiB short" in advice
    assert all(x in advice for x in ("--cfg.num_microbatches=2,", "remat", "FSDP", "bfloat16"))
    halves = inspect.compile_step(trainer.replace(num_microbatches=2))
    assert halves.total < capacity
    assert halves.flops == whole.flops
    tight = dataclasses.replace(whole, capacity=whole.total - whole.memory["Temporaries"] * 4 // 5)
    assert "--cfg.num_microbatches=8," in inspect.describe_shortfall(tight, trainer)


def test_a_compiler_that_refuses_a_large_program_still_gives_the_shortfall(monkeypatch):
    words = (
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space "
        "hbm. Used 20.25G of 15.75G hbm. Exceeded hbm capacity by 4.50G."
    )

    def refuse(*_):
        raise jax.errors.JaxRuntimeError(f"{words}\n\nTotal hbm usage >= 20.5G:")

    (trainer := toys.trainer()).check()
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    step = inspect.compile_step(trainer, 16 * GIB)
    assert "It fits" not in inspect.describe_step(step)
    assert f"4.50 GiB short.\nThe compiler says: {words}\n" in inspect.describe_shortfall(
        step, trainer
    )


def on_each_device(x):
    mesh = kd.sharding.ShardingStrategy(devices=2).device_mesh
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(jnp.matmul, mesh=mesh, **specs)(x, x)


@pytest.mark.parametrize(
    ("function", "products", "is_lower_bound"),
    [
        (lambda x: jax.lax.scan(lambda y, _: (y @ x, None), x, length=5)[0], 5, False),
        (lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x), 2, False),
        (lambda x: jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ x, x), 1, True),
        (lambda x: (x @ x, x)[1], 0, False),
        (jax.grad(lambda x: jnp.tanh(x @ x).sum()), 3, False),
        (on_each_device, 1, False),
    ],
    ids=["scan", "cond", "while", "unused", "grad", "shard_map"],
)
def test_flops(function, products, is_lower_bound):
    assert count_flops(function, X) == (products * PRODUCT, is_lower_bound)


@pytest.mark.parametrize("groups", [1, 2])
def test_each_gradient_of_a_convolution_costs_as_much_as_it_does(groups):
    def loss(x, kernel):
        y = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", feature_group_count=groups)
        return jnp.tanh(y).sum()

    arrays = np.ones((5, 4, 8, 8), np.float32), np.ones((6, 4 // groups, 3, 3), np.float32)
    forward = 2 * (5 * 6 * 4 * 4) * (4 // groups * 3 * 3)
    assert count_flops(loss, *arrays).total == forward
    assert count_flops(jax.grad(loss, (0, 1)), *arrays).total == 3 * forward


def test_an_asynchronous_collective_counts_once():
    hlo = """
      %start = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%x), dimensions={0}
      ROOT %done = bf16[8,4]{1,0} all-gather-done(%start)
    """
    assert list(find_collectives(hlo)) == [("all-gather", 64)]
