"""Everything about a trainer at once."""

import html
from typing import Any

from etils import epy

from kauldron_lite import kontext
from kauldron_lite._errors import import_extra
from kauldron_lite.inspect import _batch, _schedules
from kauldron_lite.inspect._display import new_table
from kauldron_lite.inspect._model import get_colab_model_overview
from kauldron_lite.inspect._specs import plot_context, plot_sharding, require_trainer
from kauldron_lite.loop import last_step_of
from kauldron_lite.state import by_tag
from kauldron_lite.train import Trainer


def show_trainer_info(
    trainer: Trainer,
    *,
    print_cfg: bool = True,
    inspect_dataset: bool = True,
    inspect_params: bool = True,
    inspect_sharding: bool = True,
    inspect_connected: bool = True,
    profile_statix: bool = False,
) -> None:
    """Shows the chosen sections: in a notebook as tables and plots, and elsewhere as text.

    Args:
        trainer: The trainer to show.
        print_cfg: The config, if the trainer was resolved from one.
        inspect_dataset: The statistics and images of the first batch.
        inspect_params: The model, the context's keys and the schedules.
        inspect_sharding: The layout of the state.
        inspect_connected: The keys that the model, losses, metrics and summaries read.
        profile_statix: Has no effect, as in Kauldron.
    """
    require_trainer("show_trainer_info", trainer)
    if print_cfg and trainer.raw_cfg is not None:
        _show("Config", trainer.raw_cfg)
    if inspect_dataset and not trainer.setup.eval_only:
        batch: Any = next(iter(trainer.train_ds), {})
        _show("Batch statistics", _batch.get_batch_stats(batch))
        if epy.is_notebook() and _batch.image_fields(batch):
            _show("Batch images", _batch.plot_batch(batch))
    if inspect_params:
        overview = get_colab_model_overview(trainer)
        _show(f"Model: {overview['Own Params'].sum():,} parameters", overview)
        _show("Context", plot_context(trainer))
        if trainer.schedules:
            _show("Schedules", _schedules_of(trainer))
    if inspect_connected:
        _show("Keys that are read", _connections(trainer))
    if inspect_sharding:
        _show(f"Sharding over {dict(trainer.sharding.device_mesh.shape)}", plot_sharding(trainer))


def _show(title: str, content: Any) -> None:
    if not epy.is_notebook():
        print(f"{title}\n\n{content}\n")
        return
    ipython = import_extra("IPython.display", extra="notebook")
    ipython.display(ipython.HTML(f"<h4>{html.escape(title)}</h4>"), content)


def _schedules_of(trainer: Trainer) -> Any:
    last_step = last_step_of(trainer.train_ds, trainer.num_train_steps)
    if not (num_steps := last_step or trainer.stop_after_steps):
        return "Set num_train_steps to see them."
    if epy.is_notebook():
        return _schedules.plot_schedules(trainer.schedules, num_steps)
    steps, curves = _schedules.sample(trainer.schedules, num_steps, num_points=11)
    return new_table(("Step", *curves), zip(steps, *curves.values(), strict=True))


def _connections(trainer: Trainer) -> Any:
    aux = trainer.trainstep.aux
    readers = {"model": trainer.model}
    for group in "losses", "metrics", "summaries":
        readers |= by_tag(group, getattr(aux, group))
    rows = [
        (name, argument, key)
        for name, reader in readers.items()
        for argument, key in kontext.flatten_with_path(kontext.get_keypaths(reader)).items()
    ]
    return new_table(("Reader", "Argument", "Key"), rows)
