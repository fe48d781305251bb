"""Compiles a trainer's step from shapes alone, and measures what it needs."""

import dataclasses
import math
import re
from typing import Any

import jax
import psutil

from kauldron_lite._errors import UserError
from kauldron_lite.data import Stream, chain_of
from kauldron_lite.inspect._collectives import Collective, find_collectives
from kauldron_lite.loop import usual_batches
from kauldron_lite.step import (
    Batches,
    ChunkProgram,
    Flops,
    count_flops,
    source_spec_of,
    specs_of,
)
from kauldron_lite.train import Trainer

_FOR_AN_ABSENT_GPU: dict[str, Any] = {
    # XLA would guess the tiles of its own products, and fail for some shapes.
    "xla_gpu_enable_triton_gemm": False,
    # cuDNN plans its attention, and sizes its workspace, only on the GPU itself. This option
    # replaces the step's own, whose pass it therefore repeats.
    "xla_disable_hlo_passes": "cudnn-custom-call-compiler,fusion-dynamic-memcpy-rewriter",
}


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """The loop's program. Sizes are bytes on each device.

    Attributes:
        memory: What it holds while it runs, by purpose.
        capacity: What it may use.
        hlo: The optimised program, or None if the compiler refused it for its size.
        refusal: The compiler's words, if so.
    """

    memory: dict[str, int]
    capacity: int
    flops: Flops
    hlo: str | None
    refusal: str | None = None

    @property
    def total(self) -> int:
        """All of `memory`."""
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        """Whether a device has room for it."""
        return self.refusal is None and self.total <= self.capacity

    @property
    def collectives(self) -> list[Collective]:
        """The communication between devices."""
        return list(find_collectives(self.hlo or ""))


def compile_step(trainer: Trainer, capacity: int | None = None) -> CompiledStep:
    """Compiles for the devices of `trainer.sharding`. If they are not here, give their bytes."""
    state, (batches, transforms) = trainer.state_specs, _inputs(trainer, capacity)
    options = None
    if capacity is None:
        capacity = _capacity_here(trainer)
    elif trainer.sharding.platform == "gpu":
        options = _FOR_AN_ABSENT_GPU
    memory = {
        "Weights": _bytes_on_a_device((state.params, state.collections)),
        "Optimizer state": _bytes_on_a_device(state.opt_state),
        "Data": _bytes_on_a_device((batches.stacked, batches.examples)),
    }
    lowered = _lower(trainer, batches, transforms)
    flops = count_flops(trainer.trainstep.step, specs_of(state), trainer.batch_spec)
    try:
        compiled = lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if not re.match(r"RESOURCE_EXHAUSTED.*\bhbm\b", str(error), re.IGNORECASE):
            raise
        return _refused(memory, capacity, flops, str(error).splitlines()[0])
    if (stats := compiled.memory_analysis()) is None:
        raise UserError(f"The compiler for {trainer.sharding.platform} does not report on memory.")
    padding = max(stats.argument_size_in_bytes - sum(memory.values()), 0)
    results = stats.output_size_in_bytes - stats.alias_size_in_bytes
    memory["Temporaries"] = stats.temp_size_in_bytes
    memory["Code, results and padding"] = stats.generated_code_size_in_bytes + results + padding
    return CompiledStep(memory, capacity, flops, compiled.as_text())


def lower_step(trainer: Trainer) -> jax.stages.Lowered:
    """The loop's program for the devices that are here, ready to compile."""
    return _lower(trainer, *_inputs(trainer, None))


def _lower(trainer: Trainer, batches: Batches, transforms: Any) -> jax.stages.Lowered:
    program = ChunkProgram.plan(
        trainer.trainstep,
        trainer.state_specs,
        trainer.batch_spec,
        errors=trainer.checkify_error_categories,
        deterministic=trainer.setup.deterministic,
        transforms=transforms,
    )
    return program.lower(trainer.state_specs, batches)


def _inputs(trainer: Trainer, capacity: int | None) -> tuple[Batches, Any]:
    """The specs of a chunk's batches, and the trace of their transforms."""
    ds = trainer.train_ds
    stream = Stream(ds, source_spec_of(trainer.trainstep, ds))
    return usual_batches(stream, trainer.sharding, capacity), chain_of(ds).traced(stream.batch_spec)


def _capacity_here(trainer: Trainer) -> int:
    devices: set[Any] = trainer.sharding.replicated.addressable_devices
    limit = (next(iter(devices)).memory_stats() or {}).get("bytes_limit")
    return limit or psutil.virtual_memory().total // len(devices)  # CPU devices share it.


def _refused(memory: dict[str, int], capacity: int, flops: Flops, words: str) -> CompiledStep:
    """A TPU's compiler refuses a program that is too large, naming its size and the limit."""
    found = re.findall(r"([\d.]*\d)([KMGT])\b", words)
    sizes = [int(float(number) * 1024 ** ("KMGT".index(unit) + 1)) for number, unit in found]
    if len(sizes) >= 2:
        needed, capacity = sizes[:2]
        known = 0 if "temporaries" in words else sum(memory.values())
        memory = memory | {"Temporaries": max(needed - known, 0)}
    return CompiledStep(memory, capacity, flops, None, words)


def _bytes_on_a_device(specs: Any) -> int:
    leaves = jax.tree.leaves(specs)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
