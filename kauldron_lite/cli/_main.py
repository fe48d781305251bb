"""Parses the command line, runs a command, and turns its outcome into an exit status."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable, Sequence

from kauldron_lite import __version__, compat
from kauldron_lite._errors import UserError
from kauldron_lite.cli._commands import add_commands
from kauldron_lite.cli._config_flags import split_overrides

_USER_ERROR = 1
_INTERRUPTED = 130
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `kauldron-lite` and returns its exit status.

    A `UserError`, or a full or failing store, is printed in a few lines. Others keep a traceback.
    """
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int | None:
    parser = argparse.ArgumentParser(
        prog="kauldron-lite", description="Trains and evaluates JAX models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    add_commands(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    flags, overrides = split_overrides(argv)
    args, unknown = parser.parse_known_args(flags, argparse.Namespace(overrides=overrides))
    if "cfg" not in args:
        unknown += [f"--cfg.{path}" for path in overrides]
    if unknown:
        raise UserError(
            f"Unknown arguments: {' '.join(unknown)}. See --help. "
            "A field of the config is set with --cfg.NAME=VALUE."
        )
    if getattr(args, "compat", False):
        compat.install()
    return args.run(args)


def exit_status(command: Callable[[], int | None]) -> int:
    """Runs a command, and prints a user's mistake with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows lacks most letters.
    try:
        return command() or 0
    except (UserError, OSError) as error:
        if not isinstance(error, UserError) and error.errno not in _DISK_ERRORS:
            raise
        notes = [x for x in getattr(error, "__notes__", ()) if "JAX_TRACEBACK_FILTERING" not in x]
        print(f"error: {error}", *notes, sep="\n", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt as interrupt:
        if interrupt.args:  # A second Ctrl-C. A normal exit would wait for saves and devices.
            print(interrupt, flush=True)
            os._exit(_INTERRUPTED)
        return _INTERRUPTED
