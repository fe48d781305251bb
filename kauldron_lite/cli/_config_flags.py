"""From `--cfg=FILE[:ARGS]` and `--cfg.a.b=VALUE` to a `Trainer`."""

import argparse
import gc
import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kauldron_lite._errors import UserError

if TYPE_CHECKING:
    from kauldron_lite.konfig import ConfigFile
    from kauldron_lite.train import Trainer

_OVERRIDE = re.compile(r"--cfg\.((?:\[[^\]]*\]|[^=])*)(?:=(.*))?", re.DOTALL)


def add_config_flags(parser: argparse.ArgumentParser, *, takes_point: bool = True) -> None:
    """Makes a command take a config and its overrides."""
    parser.add_argument(
        "--cfg", required=True, metavar="FILE[:ARGS]", help="a Python file with get_config()"
    )
    add_compat_flag(parser)
    if takes_point:
        parser.add_argument(
            "--sweep_point", default="{}", metavar="JSON", help="the values that `launch` sweeps"
        )
    parser.epilog = (
        "--cfg.a.b=VALUE sets a field of the config, for instance --cfg.seed=1. "
        "The default of --cfg.workdir is runs/<name of FILE>."
    )


def add_compat_flag(parser: argparse.ArgumentParser) -> None:
    """Makes a command take configs and libraries that import Kauldron."""
    parser.add_argument(
        "--compat", action="store_true", help="make `import kauldron` give this package"
    )


def names(text: str) -> list[str]:
    """Reads a flag's `A,B`."""
    if not all(found := [name.strip() for name in text.split(",")]):
        raise argparse.ArgumentTypeError(f"expected names between commas, not {text!r}")
    return found


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The other arguments, and the text of each override by its path, in the order given."""
    flags: list[str] = []
    overrides: dict[str, str] = {}
    remaining = iter(argv)
    for arg in remaining:
        if not (match := _OVERRIDE.fullmatch(arg)):
            flags.append(arg)
            continue
        path, text = match.groups()
        if text is None and (text := next(remaining, "--")).startswith("--"):
            raise UserError(f"{arg} needs a value, as in {arg}=VALUE.")
        overrides.pop(path, None)
        overrides[path] = text
    return flags, overrides


def load_trainer(args: argparse.Namespace) -> "Trainer":
    """Joins any other processes, and resolves the config that the flags describe."""
    prepare_to_train()
    from kauldron_lite import konfig, sharding

    sharding.initialize_from_environment()
    return resolve_trainer(konfig.ConfigFile(args.cfg), args.sweep_point, args.overrides)


def prepare_to_train() -> None:
    """Called only now, so that `--help` does not wait for JAX."""
    import_the_trainer()
    _cache_compilations()


def import_the_trainer() -> None:
    """Spares the garbage collector its passes over modules, which live as long as the process."""
    if "jax" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module("kauldron_lite.train")
            gc.freeze()
        finally:
            gc.enable()


def _cache_compilations() -> None:
    """Lets a resume reuse compiled programs, unless the user has set JAX's cache up.

    The cache holds machine code, so it belongs to the user and not in a workdir that others read.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "kauldron_lite", "jax"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def resolve_trainer(file: "ConfigFile", point: str, texts: Mapping[str, str]) -> "Trainer":
    """The file's trainer, with the values of a sweep's point and then those of the flags."""
    from kauldron_lite import konfig

    values = konfig.ConfigDict.from_json(point)
    overrides = {path: values[path] for path in values}
    overrides |= {path: konfig.FlagText(text) for path, text in texts.items()}
    cfg = file.build(overrides)
    if "__qualname__" not in cfg:
        raise UserError(f"get_config() in {file.path} must return a kd.train.Trainer(...).")
    if "workdir" not in overrides and "workdir" in cfg and cfg.workdir is None:
        cfg.workdir = f"runs/{file.path.stem}"
    return konfig.resolve(cfg)
