"""The `check` command."""

import argparse
from typing import TYPE_CHECKING

from kauldron_lite._errors import UserError
from kauldron_lite.cli._config_flags import add_config_flags, load_trainer, resolve_trainer

if TYPE_CHECKING:
    from kauldron_lite.train import Trainer


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `check`."""
    add_config_flags(parser)
    parser.add_argument(
        "--compile",
        nargs="?",
        const=True,
        metavar="TARGET",
        help="also compile the step, and print its memory, FLOPs and collectives: for this "
        "machine, or for one that is not here, such as v5e:2x2, h100:8, t4 or cpu:4",
    )


def check(args: argparse.Namespace) -> None:
    """Trace training and evaluation by shape, and print the parameters. Writes nothing."""
    if args.compile is None:
        print(load_trainer(args).check())
        return
    # Imported here so that `--help` does not wait for JAX.
    import jax

    from kauldron_lite import inspect, konfig

    jax.config.update("jax_enable_compilation_cache", False)
    if args.compile is True:
        _compile(load_trainer(args), "this machine", None)
    else:
        target = inspect.find_target(args.compile)
        trainer = resolve_trainer(konfig.ConfigFile(args.cfg), args.sweep_point, args.overrides)
        trainer = trainer.replace(sharding=target.adapt(trainer.sharding))
        _compile(trainer, target.name, target.capacity)


def _compile(trainer: "Trainer", place: str, capacity: int | None) -> None:
    from kauldron_lite import inspect

    if trainer.setup.eval_only:
        raise UserError("--compile is for a train step, which an eval-only trainer does not have.")
    print(trainer.check().removesuffix("No problem was found."), end="")
    mesh = trainer.sharding.device_mesh
    kind = mesh.devices.flat[0].device_kind
    print(f"Compiling for {place}: {mesh.size} x {kind}, mesh {dict(mesh.shape)}\n", flush=True)
    step = inspect.compile_step(trainer, capacity)
    print(inspect.describe_step(step), flush=True)
    if not step.fits:
        raise UserError(inspect.describe_shortfall(step, trainer))
