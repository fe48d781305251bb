"""Ready-made layouts for parameters: by size, and by name."""

import dataclasses
import functools
import logging
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.kontext import dotted
from kauldron_lite.sharding._mesh import count_shards, current_mesh, data_axis
from kauldron_lite.sharding._trees import ShardingTree

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FSDPSharding:
    """Fully sharded data parallelism, as the `params` of a `kd.sharding.ShardingStrategy`.

    It splits each large array along its longest dimension that divides and is not yet split. If
    there is none, it warns and leaves the array as it is.

    Attributes:
        min_size_to_shard_mb: Arrays of up to this many MiB are left as they are.
        axis: The mesh axis to split over. None takes the one that splits the batch.

    Examples:
        >>> from kauldron_lite import kd
        >>> strategy = kd.sharding.ShardingStrategy(params=FSDPSharding())
        >>> params = {"kernel": jax.ShapeDtypeStruct((1024, 4096), "float32")}
        >>> state = kd.train.TrainState(step=0, params=params, collections={}, opt_state=None)
        >>> strategy.state_shardings(state).params["kernel"].shard_shape((1024, 4096))  # 8 devices
        (1024, 512)
    """

    min_size_to_shard_mb: float = 4
    axis: str | None = None

    def __post_init__(self) -> None:
        size = self.min_size_to_shard_mb
        if not (isinstance(size, numbers.Real) and size >= 0):
            raise UserError(f"FSDPSharding.min_size_to_shard_mb must be 0 or more, not {size!r}.")

    def __call__(self, tree: Any) -> ShardingTree:
        """A `PartitionSpec` or None for each array.

        Args:
            tree: Arrays, or their shapes and types.
        """
        mesh = current_mesh()
        axis = self.axis or data_axis(mesh) or "data"
        shards = count_shards(mesh, axis, "FSDPSharding")

        def split(path: Any, array: Any) -> PartitionSpec | None:
            size_mb = math.prod(array.shape) * array.dtype.itemsize / 2**20
            spec = list(getattr(getattr(array, "sharding", None), "spec", ()))
            if size_mb <= self.min_size_to_shard_mb or axis in jax.tree.leaves(spec):
                return None
            spec += [None] * (array.ndim - len(spec))
            free = [d for d, n in enumerate(array.shape) if spec[d] is None and n % shards == 0]
            if not free:
                if (facts := (dotted(path) or "an array", shards, array.shape)) not in self._warned:
                    self._warned.add(facts)
                    message = "FSDPSharding cannot split %s: %d divides no free dimension of %s."
                    _logger.warning(message, *facts)
                return None
            spec[max(free, key=lambda dim: (array.shape[dim], dim))] = axis
            return PartitionSpec(*spec)

        return jax.tree.map_with_path(split, tree)

    @functools.cached_property
    def _warned(self) -> set[Any]:
        """A run lays its state out several times."""
        return set()


@dataclasses.dataclass(frozen=True)
class PathRules:
    r"""Shards arrays by their names, as in `PathRules({r".*\.up\.kernel": (None, "model")})`.

    Attributes:
        rules: From a regular expression, which must match a whole dotted path, to a mesh axis or
            None for each dimension, or to any leaf of a `kd.sharding.ShardingTree`. Every rule must
            match some array, and no two the same one.
        default: The sharding of the arrays that no rule matches, such as `FSDPSharding()`.
    """

    rules: Mapping[str, Any]
    default: ShardingTree = None

    def __post_init__(self) -> None:
        if not isinstance(self.rules, Mapping):
            raise UserError(f"PathRules takes a dict of patterns and layouts, not {self.rules!r}.")
        for pattern in self.rules:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise UserError(f"PathRules: '{pattern}' is not a pattern: {error}.") from None

    def __call__(self, tree: Any) -> ShardingTree:
        """The sharding of each array.

        Args:
            tree: Arrays, or their shapes and types.
        """
        paths = [dotted(path) for path, _ in jax.tree.leaves_with_path(tree)]
        matched_by: dict[str, str] = {}
        for pattern in self.rules:
            matches = [path for path in paths if re.fullmatch(pattern, path)]
            if not matches:
                hint = suggest(pattern.replace("\\", ""), paths)
                raise UserError(f"PathRules: '{pattern}' matches no whole path. {hint}")
            for path in matches:
                if (other := matched_by.setdefault(path, pattern)) != pattern:
                    raise UserError(f"PathRules: both '{other}' and '{pattern}' match {path}.")
        layouts = [self.rules[matched_by[p]] if p in matched_by else self.default for p in paths]
        layouts = [PartitionSpec(*x) if isinstance(x, list | tuple) else x for x in layouts]
        return jax.tree.unflatten(jax.tree.structure(tree), layouts)
