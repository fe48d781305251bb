"""What XLA needs to be quick. Options are set for one program, never globally."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from kauldron_lite._errors import UserError

_COMMAND_BUFFER = "xla_gpu_enable_command_buffer"
# What a CUDA graph may hold. The option replaces XLA's own list, so this one repeats it.
_GRAPHED = (
    *("FUSION", "DYNAMIC_SLICE_FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL"),
    *("COLLECTIVES_KERNEL", "CONDITIONAL"),
    # Ours: whole loops, so that the host launches no kernel of a chunk.
    *("WHILE", "CONVOLUTION"),
)
_FOR_SPEED: dict[str, dict[str, Any]] = {
    # Without it, XLA copies the optimizer's state at every step in case the update is refused.
    "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
    "gpu": {
        "xla_gpu_graph_min_graph_size": 1,
        # It has the host work out where a scan slices, which keeps every loop out of the graph.
        "xla_disable_hlo_passes": "fusion-dynamic-memcpy-rewriter",
    },
}
_FOR_SMALL_STEPS = {
    # Handing a small operation to another thread takes longer than doing it.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    # Such a step is mostly element-wise work, which AVX-512 speeds up where there is any.
    "xla_cpu_prefer_vector_width": 512,
}
# The default order starts every operation early, and so holds an EMA's new weights all at once.
# This one costs up to a twentieth of the speed.
_FOR_LARGE_STATES = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_SMALL_ARRAY, _LARGE_STATE_BYTES = 2**15, 2**26
_LIGHT_EFFORT = ("xla_backend_optimization_level", 1)
_DETERMINISTIC = ("xla_gpu_deterministic_ops", True)


def loop_options(
    platform: str, largest_array: int, state_bytes: int = 0, *, deterministic: bool
) -> dict[str, Any]:
    """The options that this XLA knows. One that only adds speed is left out if it is not."""
    wanted = _FOR_SPEED.get(platform, {})
    if platform == "cpu" and largest_array <= _SMALL_ARRAY:
        wanted = wanted | _FOR_SMALL_STEPS
    if platform == "cpu" and state_bytes >= _LARGE_STATE_BYTES:
        wanted = wanted | _FOR_LARGE_STATES
    if platform == "gpu" and (kinds := [x for x in _GRAPHED if _are_known((_COMMAND_BUFFER, x))]):
        wanted = wanted | {_COMMAND_BUFFER: ",".join(kinds)}
    options = list(wanted.items())
    if not _are_known(*options):
        options = [option for option in options if _are_known(option)]
    return dict(options) | determinism_options(deterministic)


def determinism_options(deterministic: bool) -> dict[str, Any]:
    """What `Setup.deterministic` asks of a program."""
    if deterministic and not _are_known(_DETERMINISTIC):
        raise UserError(f"Setup.deterministic needs {_DETERMINISTIC[0]}, which this XLA lacks.")
    return dict([_DETERMINISTIC] * deterministic)


def one_off_options(platform: str, *, deterministic: bool) -> dict[str, Any]:
    """For a program that runs once, and on the CPU would take longer to optimise than to run."""
    is_light = platform == "cpu" and _are_known(_LIGHT_EFFORT)
    return dict([_LIGHT_EFFORT] * is_light) | determinism_options(deterministic)


def operations(jaxpr: Any) -> Iterator[Any]:
    """Every primitive operation of a traced program, nested ones included."""
    if isinstance(jaxpr, list | tuple):
        for item in jaxpr:
            yield from operations(item)
    for equation in getattr(jaxpr, "eqns", ()):
        yield equation
        yield from operations(list(equation.params.values()))


@functools.cache
def _are_known(*options: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
