"""The resources of a job."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import require_count, require_within


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnlyInsideGoogle:
    """The fields of Kauldron's `Job` that only Google's clusters use.

    Attributes:
        add_jax_flags: Has no effect.
        args: Has no effect.
        bazel_args: Has no effect.
        cell: Has no effect.
        citc_source: Has no effect.
        constraints: Has no effect.
        debug: Has no effect.
        executor: Has no effect.
        files: Has no effect.
        interpreter_info: Has no effect.
        name: Has no effect.
        priority: Has no effect.
        requirements: Has no effect.
        target: Has no effect.
        use_interpreter: Has no effect.
    """

    add_jax_flags: Any = None
    args: Any = None
    bazel_args: Any = None
    cell: Any = None
    citc_source: Any = None
    constraints: Any = None
    debug: Any = None
    executor: Any = None
    files: Any = None
    interpreter_info: Any = None
    name: Any = None
    priority: Any = None
    requirements: Any = None
    target: Any = None
    use_interpreter: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(_OnlyInsideGoogle):
    """The resources that a run asks of Slurm, as the trainer's `xm_job`.

    A launch on this machine uses only `env_vars`.

    Attributes:
        platform: The GPUs of each node, by the cluster's name for them: "h100=4", "h100" for one,
            or "gpu=4" for any kind. `None` or "cpu" takes none.
        nodes: How many machines.
        cpus: The cores of each node. `None` leaves it to the cluster.
        memory: The memory of each node, such as "64G". `None` leaves it to the cluster.
        partition: The queue. `None` takes the cluster's default.
        minutes: The time limit, 4 or more, after which the run saves and queues again.
        max_requeues: How often the job may queue itself again.
        sbatch: Other options of `sbatch`, such as `{"account": "lab"}`. `True` gives a bare flag.
        env_vars: Added to the environment of every process.
    """

    platform: str | None = None
    nodes: int = 1
    cpus: int | None = None
    memory: str | None = None
    partition: str | None = None
    minutes: int = 240
    max_requeues: int = 50
    sbatch: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    env_vars: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        require_count("xm_job.nodes", self.nodes)
        require_within("xm_job.cpus", None if isinstance(self.cpus, str) else self.cpus, 0)
        require_count("xm_job.minutes", self.minutes, least=4)  # Up to 3 are kept for the save.
        require_count("xm_job.max_requeues", self.max_requeues, least=0)

    @property
    def _without_effect(self) -> list[str]:
        names = (field.name for field in dataclasses.fields(_OnlyInsideGoogle))
        return [name for name in names if getattr(self, name) is not None]
