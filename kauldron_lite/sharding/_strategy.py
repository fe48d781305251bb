"""The layout of a whole run."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kauldron_lite._errors import UserError, require_count
from kauldron_lite.sharding import _shares
from kauldron_lite.sharding._mesh import count_shards, make_mesh, use_mesh
from kauldron_lite.sharding._processes import is_alone
from kauldron_lite.sharding._shapes import follow_metadata, follow_params, lay_out, shape_of
from kauldron_lite.sharding._trees import FIRST_DIM, REPLICATED, ShardingTree, as_array, spec_of

_T = TypeVar("_T")
# The default of `ds`, and so what reading it gives. Used as a sharding, it explains itself.
_RENAMED = "ShardingStrategy.ds (now called batch)"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ShardingStrategy:
    """Which devices a run uses, and how its arrays are sharded over them.

    The first five fields are each a `kd.sharding.ShardingTree`.

    Attributes:
        batch: The sharding of a batch. One whose size does not divide is replicated, never padded.
        params: The sharding of the weights. By default Flax's partitioning metadata is followed,
            and the rest is replicated.
        collections: Likewise, for the model's other variables, such as `batch_stats`.
        opt_state: By default an array that mirrors a parameter, such as Adam's moments, is sharded
            like it, and the rest is replicated.
        aux: The sharding of a step's losses, metrics and summaries.
        devices: A count, a platform such as "cpu", or a list. None takes all. A count is taken
            evenly from the processes.
        mesh: Axes and their sizes, of which one may be -1, or a `jax.sharding.Mesh`. None is
            `{"data": -1, "model": 1}`. Axes are always of JAX's type Auto.
        logical_axis_rules: Pairs of a name in `nn.with_logical_partitioning` and a mesh axis.
        ds: An older name for the argument `batch`.

    Examples:
        >>> strategy = ShardingStrategy(mesh={"data": -1, "model": 2})
        >>> dict(strategy.device_mesh.shape)  # On 8 devices
        {'data': 4, 'model': 2}
    """

    batch: ShardingTree = FIRST_DIM
    params: ShardingTree = REPLICATED
    collections: ShardingTree = None
    opt_state: ShardingTree = None
    aux: ShardingTree = REPLICATED
    devices: int | str | Sequence[Any] | None = None
    mesh: Mapping[str, int] | Mesh | None = None
    logical_axis_rules: Sequence[tuple[str, Any]] = ()
    ds: dataclasses.InitVar[ShardingTree] = _RENAMED

    # Kauldron's subclasses constrain a state to this. Here the step lays it out by itself.
    state: ClassVar[None] = None

    def __post_init__(self, ds: ShardingTree) -> None:
        if ds is not _RENAMED:
            if self.batch is not FIRST_DIM:
                raise UserError("ShardingStrategy takes batch or its older name ds, not both.")
            object.__setattr__(self, "batch", ds)
        if isinstance(self.mesh, Mapping):
            for name, size in self.mesh.items():
                if size != -1:
                    require_count(f"The size of the mesh axis {name!r}, unless -1,", size)
        elif self.mesh is not None and not (isinstance(self.mesh, Mesh) and self.devices is None):
            raise UserError(
                'ShardingStrategy.mesh takes sizes, such as {"data": -1, "model": 2}, or a '
                f"jax.sharding.Mesh with devices=None. It got {self.mesh!r}."
            )

    @functools.cached_property
    def device_mesh(self) -> Mesh:
        """The mesh that `devices` and `mesh` describe."""
        return make_mesh(self.devices, self.mesh)

    @property
    def _device_list(self) -> list[Any]:
        """The devices of the mesh, those of other processes included."""
        return list(self.device_mesh.devices.flat)

    @property
    def platform(self) -> str:
        """The kind of the devices: "cpu", "gpu" or "tpu"."""
        return self._device_list[0].platform

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        """A whole copy on each device."""
        return NamedSharding(self.device_mesh, PartitionSpec())

    @functools.cached_property
    def num_batch_shards(self) -> int:
        """What a batch's size must be a multiple of to be split. A function counts as FIRST_DIM."""
        counts = []
        for leaf in jax.tree.leaves(self.batch):
            layout = FIRST_DIM if callable(leaf) else leaf
            mesh, spec = spec_of(layout, self.device_mesh, "batch", ndim=1)
            counts.append(count_shards(mesh, spec[0] if spec else None, "batch"))
        return math.lcm(*counts)

    @contextlib.contextmanager
    def set_global_mesh(self) -> Iterator[None]:
        """Makes constraints and bare PartitionSpecs refer to this mesh, inside `jit` or outside."""
        rules = self.logical_axis_rules or nn.get_logical_axis_rules()
        with use_mesh(self.device_mesh), nn.logical_axis_rules(rules):
            yield

    def state_shardings(self, abstract_state: Any) -> Any:
        """A sharding for each leaf of a train state, with Flax's metadata boxes removed.

        Args:
            abstract_state: A `kd.train.TrainState` of shapes and types, such as
                `trainer.state_specs`.
        """
        state = abstract_state
        with self.set_global_mesh():
            layout = None if self.params is REPLICATED else self.params
            params = lay_out(layout, follow_metadata(state.params, "params"), "params")
            collections = follow_metadata(state.collections, "collections")
            collections = lay_out(self.collections, collections, "collections")
            opt_state = follow_params(state.opt_state, params)
            if opt_state is not None:
                opt_state = lay_out(self.opt_state, opt_state, "opt_state")
        rest = jax.tree.map(shape_of, state.replace(params=None, collections=None, opt_state=None))
        state = rest.replace(params=params, collections=collections, opt_state=opt_state)
        return jax.tree.map(lambda leaf: leaf.sharding or self.replicated, state)

    def batch_shardings(self, batch_spec: Any) -> Any:
        """A sharding for each leaf of a global batch. A size that does not divide is not split.

        Args:
            batch_spec: The batch, or its shapes and types.
        """
        shapes = jax.tree.map(shape_of, batch_spec)
        with use_mesh(self.device_mesh):
            shapes = lay_out(self.batch, shapes, "batch", any_batch_size=True)
        return jax.tree.map(lambda leaf: leaf.sharding or self.replicated, shapes)

    def put_batch(self, host_batch: _T, *, stacked: bool = False) -> _T:
        """Puts a batch on the devices, sharded as the trainer does it, with no communication.

        Args:
            host_batch: This process's shard of the global batch. All shards must have one size.
            stacked: Whether the arrays hold several steps' batches along one more leading axis.
        """
        shardings = self._share_shardings(host_batch, stacked=stacked)
        if shardings is None:
            raise UserError(
                "This batch cannot be split so that each process feeds only its own devices, on "
                f"the mesh {dict(self.device_mesh.shape)}. Its size must be a multiple of "
                f"{self.num_batch_shards}, and only the axis that splits it may span processes."
            )
        if is_alone():
            return jax.device_put(host_batch, shardings)
        host_batch = jax.tree.map(as_array, host_batch)
        return jax.tree.map(jax.make_array_from_process_local_data, shardings, host_batch)

    def _share_shardings(self, share: Any, *, stacked: bool = False) -> Any:
        """The shardings for equal shares like this one, or None if processes need each other's."""
        leaves, structure = jax.tree.flatten(share)
        key = (structure, stacked, *(np.shape(leaf)[stacked:] for leaf in leaves))
        if key not in self._known_shares:
            shapes = jax.tree.map(lambda leaf: _shares.global_shape(leaf, stacked=stacked), share)
            shardings = self.batch_shardings(shapes)
            if not jax.tree.all(jax.tree.map(_shares.stays_on_host, shardings, shapes)):
                shardings = None
            elif stacked:
                shardings = jax.tree.map(lambda s: s.update(spec=(None, *s.spec)), shardings)
            self._known_shares[key] = shardings
        return self._known_shares[key]

    @functools.cached_property
    def _known_shares(self) -> dict[Any, Any]:
        return {}

    def put_replicated(self, tree: _T) -> _T:
        """Puts a copy on each device, with no communication.

        Args:
            tree: Values that are the same in every process.
        """
        return jax.tree.map(lambda leaf: _shares.put_whole(leaf, self.replicated), tree)

    def global_batches(self, host_batches: Iterable[Any]) -> Iterator[Any]:
        """Global batches that hold each example of each process once, with no padding.

        The processes communicate at each batch, so all must iterate, in their main threads.

        Args:
            host_batches: This process's batches. The shards may be unequal or empty.
        """
        for share, alike in _shares.in_lockstep(host_batches):
            if alike and self._share_shardings(share) is not None:
                yield self.put_batch(share)
            else:
                batch = _shares.join_shares(share)
                yield jax.tree.map(_shares.put_whole, batch, self.batch_shardings(batch))
