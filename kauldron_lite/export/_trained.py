"""A run's model with its weights."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from kauldron_lite import konfig, kontext
from kauldron_lite._errors import UserError, require_count
from kauldron_lite._paths import as_path
from kauldron_lite.checkpoints import Checkpointer, MissingCheckpointError, PartialKauldronLoader
from kauldron_lite.data import (
    Classes,
    Pipeline,
    check_classes,
    classes_of,
    is_read,
    keys_of,
    without_text,
)
from kauldron_lite.export import _files
from kauldron_lite.export._inference import Inference
from kauldron_lite.export._layouts import lost_training, require_layout
from kauldron_lite.external import ExternalModule
from kauldron_lite.models import Lora
from kauldron_lite.optim import UseEmaParams, has_eval_weights, with_eval_weights
from kauldron_lite.state import TrainState
from kauldron_lite.step import describe
from kauldron_lite.train import Trainer, warn_of_training_weights

_log = logging.getLogger(__name__)


def load(
    workdir: epath.PathLike,
    *,
    step: int | str = "latest",
    ema: bool | UseEmaParams = False,
    **fields: Any,
) -> "TrainedModel":
    """Loads the model and weights of a run, to predict with or to export.

    The model is rebuilt from the run's `config.json`, which imports and calls what it names. Load
    only runs that you trust.

    Args:
        workdir: The run's folder, which is only read.
        step: "latest", a number, or "best" by the checkpointer's `best_metric_path`.
        ema: Whether to take the average that `kd.optim.ema_params` has kept. Frozen weights and
            batch statistics are taken as they are. With several averages, pass a
            `kd.optim.UseEmaParams`.
        **fields: Fields of a `kd.train.Trainer` to use in place of the run's. A run built in Python
            needs `model`, and `checkpointer` for "best", and `optimizer` if that holds the weights.
    """
    workdir = as_path(workdir)
    number = _find_step(workdir, step, fields.pop("checkpointer", None))
    trainer = Trainer.eval_only(aux={"workdir": workdir}, **fields)
    if ema and trainer.optimizer is None:
        raise UserError(f"Cannot rebuild the optimizer of {workdir} for its EMA. Pass optimizer=.")
    parts = ["step", "params", "collections"]
    warn_of_training_weights(workdir, specs := trainer.state_specs)
    loader = PartialKauldronLoader(workdir=workdir, step=number, new_to_old={x: x for x in parts})
    state = loader.transform(specs.replace(opt_state=None, loss_scale=None))
    swap = ema if isinstance(ema, UseEmaParams) else UseEmaParams(partial_ok=True)
    if ema:
        jax.eval_shape(swap.transform, specs)  # Says so, before any reading, if it has no average.
    if ema or has_eval_weights(specs.opt_state):
        loader = dataclasses.replace(loader, new_to_old={"opt_state": "opt_state"})
        state = loader.transform_after_optimizer(state.replace(opt_state=specs.opt_state))
        state = with_eval_weights(state)
        state = (swap.transform(state) if ema else state).replace(opt_state=None)
    return TrainedModel(trainer, state)


def _find_step(workdir: epath.Path, step: int | str, checkpointer: Any) -> int:
    if (latest := Checkpointer(workdir=workdir).latest_step) is None:
        raise MissingCheckpointError(f"There is no checkpoint in {workdir}.")
    if step == "latest":
        return latest
    if step != "best":
        require_count("step, unless 'latest' or 'best',", step, least=0)
        return int(step)
    if checkpointer is None and (config := workdir / "config.json").exists():
        checkpointer = konfig.ConfigDict.from_json(config.read_text()).get("checkpointer")
        if isinstance(checkpointer, konfig.ConfigDict):
            checkpointer = konfig.resolve(checkpointer)
    if not getattr(checkpointer, "best_metric_path", None):
        raise UserError(
            f"The config of {workdir} does not tell which checkpoint is best. Pass "
            "checkpointer=kd.ckpts.Checkpointer(best_metric_path=..., best_mode=...)."
        )
    if (best := checkpointer.replace(workdir=workdir).best_step) is None:
        raise UserError(f"No checkpoint of {workdir} has {checkpointer.best_metric_path!r}.")
    return best


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """A model with its trained weights, in evaluation mode. `kd.export.load` reads one from a run.

    Attributes:
        trainer: The trainer that has the model.
        state: The weights. If the optimizer prescribes other weights for evaluation, they are
            swapped in.

    Examples:
        >>> import optax
        >>> from kauldron_lite import kd
        >>> digits = kd.data.loaders.Digits(split="test")
        >>> ds = kd.data.InMemoryPipeline(loader=digits, batch_size=355)
        >>> model = kd.nn.Mlp(inputs="batch.image", hidden_sizes=[], num_classes=10)
        >>> trainer = kd.train.Trainer(train_ds=ds, model=model, optimizer=optax.sgd(0.1))
        >>> state = trainer.init_state()  # Or the state that `train()` returns
        >>> TrainedModel(trainer, state).predict(ds, ["preds.logits"])["preds.logits"].shape
        (355, 10)
    """

    trainer: Trainer = dataclasses.field(repr=False)
    state: TrainState = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", with_eval_weights(self.state))

    @functools.cached_property
    def classes(self) -> Classes:
        """The classes that the training data's loader numbered, by field, such as `label`."""
        return classes_of(self.trainer.train_ds)

    def predict(
        self, ds: Pipeline, keys: str | Sequence[str] = "preds", *, method: str | None = None
    ) -> dict[str, Any]:
        """Runs the model over a data set.

        Args:
            ds: The data, with at least the fields that the model reads. Each example comes once, in
                the order of the source, even if `ds` shuffles.
            keys: What to return, such as `preds.logits` or `batch.name`. Keys below `batch` may be
                text.
            method: The method of the model to call in place of `__call__`.

        Returns:
            For each key, NumPy arrays with one row an example.
        """
        if not isinstance(ds, Pipeline):
            raise UserError(
                f"predict takes a kd.data.Pipeline, not a {type(ds).__name__}. For a dict of "
                "arrays, pass kd.data.InMemoryPipeline(loader=lambda: arrays, batch_size=...)."
            )
        if jax.process_count() > 1:
            raise UserError("predict runs in one process. Load the run in a job of its own.")
        keys = (keys,) if isinstance(keys, str) else tuple(keys)
        self._check_classes(ds, keys)
        computed = tuple(k for k in keys if kontext.Path.from_str(k).parts[:1] != ("batch",))
        batches, results = _unshuffled(ds).update_from_root_cfg(self.trainer).one_pass(), []
        for number, batch in enumerate(batches):
            numbers = self.trainer.sharding.put_batch(without_text(batch))
            try:
                found = self._look_up(self.state, numbers, np.int32(number), computed, method)
            except Exception as error:
                if unlike := _unlike(numbers, self.trainer.batch_spec):
                    raise UserError(f"The model cannot take this data: {unlike}.") from error
                raise
            found |= {k: kontext.get_by_path({"batch": batch}, k) for k in keys if k not in found}
            results.append(jax.device_get(found))
            _require_rows(results[-1], like=results[0], batch=batch)
        if not results:
            raise UserError("The data is empty. Is it an exhausted iterator?")
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        return {key: joined[key] for key in keys}

    def module(self) -> Any:
        """A copy of the model as it was written, with these weights, in evaluation mode.

        An NNX or Equinox model comes back as an instance; `eqx.nn.State(module)` is its trained
        state. A Linen module comes back bound, and a `Functional` as its `apply` with the weights
        and state filled in. The adapters of a `Lora` are merged.
        """
        model, params = self.trainer.model, self.state.params
        if isinstance(model, Lora):
            model, params = model.model, model.merge(params)
        variables = {"params": params, **self.state.collections}
        is_external = isinstance(model, ExternalModule)
        return model.with_variables(variables) if is_external else model.bind(variables)

    def export(
        self,
        out: epath.PathLike,
        *,
        layout: str | None = None,
        overwrite: bool = False,
        **forward_options: Any,
    ) -> list[epath.Path]:
        """Writes the weights and the forward pass into a folder, and returns the files.

        Args:
            out: The folder. Other files in it stay.
            layout: "orbax" or one of the model's `export_layouts`, such as "huggingface". It writes
                the model's files for that library, and no forward pass.
            overwrite: Whether files of the same names may be replaced.
            **forward_options: `method` is the model's method to export. `platforms` says where it
                can run, by default on "cpu", "cuda" and "tpu". `batch_specs`, by default "b, ...",
                names the dimensions that may vary as for `jax.export`, in one string or one for
                each field. `vjp_order=1` lets it be differentiated.
        """
        out, model = as_path(out), self.trainer.model
        if layout is None:
            spec = self.trainer.batch_spec
            forward = self._inference.serialize(self.state, spec, **forward_options)
            files = {
                _files.WEIGHTS: _files.weights_file(self.state, self.classes),
                _files.FORWARD: forward,
            }
        elif forward_options:
            raise UserError(f"A layout has no forward pass: leave out {min(forward_options)}.")
        else:
            require_layout(model, layout)
            if problem := lost_training(self.trainer, self.state, layout):
                _log.warning(problem)
            files = _files.layout_files(model, self.state, layout, self.classes)
        _files.write(out, files, overwrite=overwrite, outdated=[_files.FORWARD])
        return [out / name for name in files]

    def _check_classes(self, ds: Pipeline, keys: Sequence[str]) -> None:
        """Only the fields in use count, since new examples may have a made-up label."""
        if classes_of(ds):
            inputs = keys_of([self.trainer.model])
            known = {f: x for f, x in self.classes.items() if is_read(f, {*inputs, *keys})}
            remedy = "Give its loader classes=, from this model's `classes`."
            check_classes(known, ds, "The data", "the training data", inputs, remedy)

    @functools.cached_property
    def _inference(self) -> Inference:
        return Inference.of(self.trainer, self.trainer.model)

    @functools.cached_property
    def _look_up(self) -> Any:
        return jax.jit(self._inference.look_up, static_argnums=(3, 4))


def _unshuffled(ds: Any) -> Any:
    if parts := getattr(ds, "datasets", None):
        ds = ds.replace(datasets=[_unshuffled(part) for part in parts])
    return ds.replace(shuffle=False) if getattr(ds, "shuffle", False) else ds


def _unlike(batch: Any, trained_on: Any) -> str:
    """Names the fields whose examples have another shape than in training."""
    now, then = (kontext.flatten_with_path(x, prefix="batch") for x in (batch, trained_on))
    return "; ".join(
        f"`{key}` is {describe(now[key])}, but was {describe(then[key])} in training"
        for key in now
        if key in then and now[key].shape[1:] != then[key].shape[1:]
    )


def _require_rows(found: dict[str, Any], *, like: dict[str, Any], batch: Any) -> None:
    """Refuses values that cannot be joined into one row an example."""
    rows = next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), 0)
    for key, value in found.items():
        for x, first in zip(jax.tree.leaves(value), jax.tree.leaves(like[key]), strict=True):
            if np.shape(x) != (rows, *np.shape(first)[1:]):
                raise UserError(
                    f"{key!r} holds {describe(np.asarray(x))} for a batch of {rows}. Choose keys "
                    "that have one row for each example, of the same shape in every batch."
                )
