"""What `check --compile` says of a compiled step."""

import collections
from collections.abc import Iterator

import jax

from kauldron_lite._tables import format_table
from kauldron_lite.inspect._compiled import CompiledStep
from kauldron_lite.sharding import FSDPSharding
from kauldron_lite.train import Trainer


def describe_step(step: CompiledStep) -> str:
    """Its memory, FLOPs and collectives."""
    sizes = step.memory | {"Total": step.total, "Available": step.capacity}
    rows = [(name, _in_bytes(size)) for name, size in sizes.items()]
    parts = [format_table(("Memory", "On each device"), rows, right=[1])]
    by_kind = collections.defaultdict(list)
    for collective in step.collectives:
        by_kind[collective.kind].append(collective.size)
    if by_kind:
        header = ("Collective", "Count", "Largest result", "All results")
        cells = [(k, str(len(x)), _in_bytes(max(x)), _in_bytes(sum(x))) for k, x in by_kind.items()]
        parts.append(format_table(header, sorted(cells), right=[1, 2, 3]))
    elif step.hlo is not None:
        parts.append("Collectives: none")
    flops = f"FLOPs a step: {'at least ' * step.flops.is_lower_bound}{step.flops.total:.3g}"
    parts.append(f"{flops} in matrix products and convolutions, on all devices together")
    if step.fits:
        parts.append(f"It fits, with {_in_bytes(step.capacity - step.total)} to spare.")
    return "\n\n".join(parts)


def describe_shortfall(step: CompiledStep, trainer: Trainer) -> str:
    """By how much it does not fit, and what to try."""
    lines = ["The step does not fit."]
    if (short := step.total - step.capacity) > 0:
        lines = [f"The step does not fit: each device is {_in_bytes(short)} short."]
    if step.refusal:
        lines.append(f"The compiler says: {step.refusal}")
    return "\n".join([*lines, "Try:", *(f"  - {remedy}" for remedy in _remedies(step, trainer))])


def _remedies(step: CompiledStep, trainer: Trainer) -> Iterator[str]:
    """Those that the trainer does not use to the full."""
    state = step.memory["Weights"] + step.memory["Optimizer state"]
    if state < step.capacity:
        yield from _for_activations(step, trainer)
    else:
        yield f"a smaller state, which alone takes {_in_bytes(state)}: LoRA, or a lighter optimizer"
    is_whole = (x.sharding.is_fully_replicated for x in jax.tree.leaves(trainer.state_specs.params))
    if all(is_whole) and not isinstance(trainer.sharding.params, FSDPSharding):
        several = ", on several devices" * (trainer.sharding.device_mesh.size == 1)
        fsdp = "kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding())"
        yield f"FSDP{several}: cfg.sharding = {fsdp}"
    else:
        yield "FSDP over more devices"
    if trainer.sharding.platform == "gpu":
        yield "more of the GPU than the 75% that JAX takes by default: XLA_CLIENT_MEM_FRACTION=0.95"


def _for_activations(step: CompiledStep, trainer: Trainer) -> Iterator[str]:
    lengths = [x.shape[0] for x in jax.tree.leaves(trainer.batch_spec) if x.shape]
    each = min(lengths, default=1) // trainer.sharding.num_batch_shards
    now, temporaries = trainer.trainstep.num_microbatches, step.memory.get("Temporaries", 0)
    if counts := [n for n in range(now + 1, each + 1) if each % n == 0]:
        room = step.capacity - step.total + temporaries  # At best they shrink in proportion.
        count = next((n for n in counts if temporaries * now / n <= room), counts[0])
        yield f"microbatches: --cfg.num_microbatches={count}, or up to {each}"
    match getattr(trainer.model, "remat", None):
        case False:
            yield "remat, which recomputes activations: --cfg.model.remat=True"
        case None:
            yield "remat, which recomputes activations: nn.remat around the model's blocks"
    if trainer.precision.compute_dtype == "float32":
        yield "half precision: --cfg.precision=bfloat16"


def _in_bytes(size: int) -> str:
    """
    >>> _in_bytes(1000), _in_bytes(3 * 2**29)
    ('1000 B', '1.50 GiB')
    """
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{size} B"
