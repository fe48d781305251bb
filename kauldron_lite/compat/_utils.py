"""Kauldron's small helpers, and stand-ins for what exists only inside Google."""

import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from kauldron_lite import konfig, nn, sharding

_log = logging.getLogger(__name__)

get_model_inputs = nn.model_inputs


def replicated() -> NamedSharding:
    """`REPLICATED` as a sharding that JAX takes, on the mesh in use."""
    return NamedSharding(sharding.current_mesh(), PartitionSpec())


def first_dim() -> NamedSharding:
    """`FIRST_DIM` likewise: the first dimension is split as that of a batch is."""
    mesh = sharding.current_mesh()
    return NamedSharding(mesh, PartitionSpec(sharding.data_axis(mesh)))


def freeze_dict_attrs(obj: Any, attrs: Iterable[str]) -> None:
    """Makes the dicts among these fields of a frozen dataclass hashable."""
    for name in attrs:
        object.__setattr__(obj, name, konfig.with_hashable_dicts(getattr(obj, name)))


def enum_iter(
    iter: Iterable[Any],
    *,
    init_step: int = 0,
    total_steps: int | None = None,
    log_xm: bool = False,
    **bar: Any,
) -> Iterator[tuple[int, Any]]:
    """Numbers the items from `init_step` up to `total_steps`, with a progress bar on a terminal."""
    total = None if total_steps is None or total_steps < 0 else total_steps
    numbers = itertools.count(init_step) if total is None else range(init_step, total)
    bar = {"initial": init_step, "total": total, "disable": None, "leave": False} | bar
    yield from tqdm(zip(numbers, iter, strict=False), **bar)


class _Status:
    """Where a library reports its progress."""

    on_xmanager = False

    @property
    def is_lead_host(self) -> bool:
        return jax.process_index() == 0

    def log(self, msg: str, *, stacklevel: int = 1) -> None:
        _log.warning("%s", msg, stacklevel=stacklevel + 1)  # Less would not be shown.

    log_status = log

    def warn(self, msg: str, category: Any = None, *, stacklevel: int = 1) -> None:
        warnings.warn(msg, category, stacklevel=stacklevel + 1)


status = _Status()


class DashboardsBase:
    """Describes plots for a service inside Google. Nothing here asks for one."""


class NoopDashboard(DashboardsBase):
    """No plots."""


class JobRequirements(dict):
    """XManager's resources for a job."""

    def __init__(self, **resources: Any) -> None:
        super().__init__(resources)
        _log.warning(
            "xm.JobRequirements(%s) has no effect. On Slurm, set kxm.Job's memory and cpus.",
            ", ".join(resources),
        )
