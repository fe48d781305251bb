"""A model in evaluation mode, run here or serialised to run elsewhere."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, import_extra, located
from kauldron_lite.export._files import by_path, weights_by_path
from kauldron_lite.external import require_method
from kauldron_lite.sharding import ShardingStrategy, for_any_device
from kauldron_lite.state import Context, RngStreams, TrainState
from kauldron_lite.step import Precision, forward, specs_of

PLATFORMS = ("cpu", "cuda", "tpu")


def require_platforms(platforms: Sequence[str]) -> None:
    """Refuses what `jax.export` cannot compile for."""
    known = (*PLATFORMS, "rocm")
    if not (platforms and set(platforms) <= set(known)):
        raise UserError(f"platforms must be a list with some of {known}, not {platforms!r}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Inference:
    """Runs a model as an evaluator does."""

    model: Any
    rng_streams: RngStreams
    precision: Precision
    sharding: ShardingStrategy

    @classmethod
    def of(cls, owner: Any, model: Any) -> "Inference":
        """With the settings of a trainer or an exporter."""
        return cls(model, owner.rng_streams, owner.precision, owner.sharding)

    def look_up(
        self, state: TrainState, batch: Any, number: Any, keys: Sequence[str], method: str | None
    ) -> dict[str, Any]:
        """The values at `keys` after the forward pass on batch number `number`."""
        require_method(self.model, method)
        context = Context.from_state_and_batch(state=state, batch=batch)
        rngs = self.rng_streams.eval_rngs(number)
        with self.sharding.set_global_mesh(), self.precision.apply():
            context = forward(
                context, model=self.model, rngs=rngs, is_training=False, method=method
            )
        return {key: kontext.get_by_path(context, key) for key in keys}

    def serialize(
        self,
        state: TrainState,
        element_spec: Any,
        *,
        method: str | None = None,
        platforms: Sequence[str] = PLATFORMS,
        batch_specs: Any = "b, ...",
        vjp_order: int = 0,
    ) -> bytes:
        """`(weights, inputs) -> preds` for one device. Each is a dict by dotted path."""
        import_extra("flatbuffers", extra="export")
        require_platforms(platforms)
        sharding = ShardingStrategy(
            devices=jax.local_devices()[:1],
            mesh=dict.fromkeys(self.sharding.device_mesh.axis_names, 1),
            logical_axis_rules=self.sharding.logical_axis_rules,
        )
        alone, step = dataclasses.replace(self, sharding=sharding), int(state.step)
        weights, spec = weights_by_path(state), specs_of(element_spec)
        variables = jax.tree.structure((state.params, state.collections))

        def export(spec: Any, read: Iterable[str], **options: Any) -> jax.export.Exported:
            fields = by_path(spec, "batch")

            def run(values: dict[str, Any], inputs: dict[str, Any]) -> Any:
                params, others = jax.tree.unflatten(variables, [values[name] for name in weights])
                leaves = [inputs.get(k, jnp.zeros(x.shape, x.dtype)) for k, x in fields.items()]
                batch = jax.tree.unflatten(jax.tree.structure(spec), leaves)
                now = state.replace(step=jnp.int32(step), params=params, collections=others)
                with for_any_device():
                    preds = alone.look_up(now, batch, 0, ["preds"], method)["preds"]
                return preds if isinstance(preds, jax.Array) else by_path(preds, "preds")

            inputs = {name: fields[name] for name in read}
            return jax.export.export(jax.jit(run), **options)(specs_of(weights), inputs)

        # JAX drops the arguments that no output depends on, but only where shapes are fixed.
        names = sorted(by_path(spec, "batch"))
        kept = export(spec, names).module_kept_var_idx
        read = [name for i, name in enumerate(names, start=len(weights)) if i in kept]
        if isinstance(batch_specs, str):
            batch_specs = jax.tree.map(lambda x: batch_specs if x.shape else None, spec)
        with located(f"the forward pass with the free dimensions {batch_specs}"):
            free = jax.export.symbolic_args_specs(spec, batch_specs)
            return bytes(export(free, read, platforms=platforms).serialize(vjp_order))
