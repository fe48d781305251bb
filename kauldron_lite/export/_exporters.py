"""What `Trainer.exporter` can be."""

import abc
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from kauldron_lite._errors import UserError, import_extra, require_count, require_folder_name
from kauldron_lite._inherit import Inheriting, inherit, is_filled
from kauldron_lite._paths import as_path
from kauldron_lite.data import Pipeline, classes_of
from kauldron_lite.export import _files
from kauldron_lite.export._inference import PLATFORMS, Inference, require_platforms
from kauldron_lite.export._layouts import lost_training, require_layout
from kauldron_lite.optim import with_eval_weights
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import RngStreams, TrainState
from kauldron_lite.step import Precision
from kauldron_lite.train import Trainer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelExporter(Inheriting, abc.ABC):
    """Base of the exporters. Every process calls `export` when training finishes or stops.

    Attributes:
        name: The name of the exported files.
        workdir: The run's folder.
        rng_streams: The random streams of the forward pass.
    """

    name: str = "train_model"
    workdir: epath.PathLike | None = inherit("workdir")
    rng_streams: RngStreams = inherit("rng_streams")

    @abc.abstractmethod
    def export(self, *, model: Any, state: TrainState, element_spec: Any) -> None:
        """Writes the model out.

        Args:
            model: The trainer's model.
            state: The final state, with the weights to evaluate.
            element_spec: The shapes and types of a batch.
        """

    def check_trainer(self, trainer: Trainer) -> None:
        """Called before step 1. Override it to raise early if `export` would fail.

        Args:
            trainer: The trainer that is about to run.
        """


class NoopExporter(ModelExporter):
    """Writes nothing."""

    def export(self, *, model: Any, state: TrainState, element_spec: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class JaxModelExporter(ModelExporter):
    """Exports the forward pass with `jax.export`, and the weights beside it as `.safetensors`.

    Give it as `Trainer.exporter`. Both files are replaced whenever `train()` finishes or stops.

    Attributes:
        batch_specs: The dimensions of a batch that may vary, as for `jax.export`: one string, or
            one for each field.
        model_method: The method of the model to call in place of `__call__`.
        platforms: Where the forward pass can run.
        vjp_order: How many times it can be differentiated.
        path_template: Its file, with `{workdir}` and `{name}` filled in.
        precision: The types that the model computes in.
        sharding: The mesh whose axes the model may name.
        train_ds: The data whose class names go into the weights' file.
        layout: "orbax" or one of the model's `export_layouts`, to write in place of those two
            files. Its folder is `path_template` without the suffix.
    """

    batch_specs: Any = "b, ..."
    model_method: str | None = None
    platforms: Sequence[str] = PLATFORMS
    vjp_order: int = 1
    path_template: str = "{workdir}/{name}.jax_exported"
    precision: Precision = inherit("precision")
    sharding: ShardingStrategy = inherit("sharding")
    train_ds: Pipeline | None = inherit("train_ds")
    layout: str | None = None

    def __post_init__(self) -> None:
        for module in ("flatbuffers", "safetensors"):
            import_extra(module, extra="export")
        require_folder_name("an exported model", self.name)
        require_platforms(self.platforms)
        require_count("JaxModelExporter.vjp_order", self.vjp_order, least=0)
        rest = self.path_template.replace("{workdir}", "").replace("{name}", "")
        if "{" in rest or "}" in rest or rest.endswith(".safetensors"):
            raise UserError(f"path_template must be like {JaxModelExporter.path_template!r}.")

    def check_trainer(self, trainer: Trainer) -> None:
        if self._lacks_workdir:
            _log.warning("The model will not be exported, since there is no workdir.")
        elif self.layout is not None:
            require_layout(trainer.model, self.layout)
            if problem := lost_training(trainer, trainer.state_specs, self.layout):
                raise UserError(problem)
        elif type(self).export is JaxModelExporter.export:  # A subclass may export another model.
            self._forward(trainer.model, trainer.state_specs.replace(step=0), trainer.batch_spec)

    def export(self, *, model: Any, state: TrainState, element_spec: Any) -> None:
        self._require_filled("workdir", "rng_streams", "precision", "sharding")
        if self._lacks_workdir:
            _log.warning("The model is not exported, since there is no workdir.")
            return
        state = with_eval_weights(state)
        path = as_path(self.path_template.format(workdir=self.workdir, name=self.name))
        classes = classes_of(self.train_ds) if is_filled(self.train_ds) else {}
        if self.layout is None:
            forward = self._forward(model, state, element_spec)
            weights = _files.weights_file(state, classes)
            folder, files = path.parent, {f"{path.stem}.safetensors": weights, path.name: forward}
        else:
            require_layout(model, self.layout)
            folder = path = path.parent / path.stem
            files = _files.layout_files(model, state, self.layout, classes)
        _files.write(folder, files, overwrite=True)
        _log.info("Exported the model to %s.", path)

    def _forward(self, model: Any, state: TrainState, element_spec: Any) -> bytes:
        return Inference.of(self, model).serialize(
            state,
            element_spec,
            method=self.model_method,
            platforms=self.platforms,
            batch_specs=self.batch_specs,
            vjp_order=self.vjp_order,
        )

    @property
    def _lacks_workdir(self) -> bool:
        return self.workdir is None and "{workdir}" in self.path_template
