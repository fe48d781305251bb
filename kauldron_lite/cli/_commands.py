"""The commands. Each is a function of the parsed flags, and its docstring is its help."""

import argparse
from collections.abc import Callable
from typing import Any

from kauldron_lite.cli._chat import add_chat_flags, chat
from kauldron_lite.cli._check import add_check_flags, check
from kauldron_lite.cli._compare import add_compare_flags, compare
from kauldron_lite.cli._config_flags import add_config_flags, load_trainer, names
from kauldron_lite.cli._export import add_export_flags, export
from kauldron_lite.cli._launch import add_launch_flags, launch
from kauldron_lite.cli._recovery import add_replay_flags, add_rewind_flags, replay, rewind


def add_commands(commands: Any) -> None:
    """Declares every command and its flags, given the result of `add_subparsers`."""

    def add(name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        parser.set_defaults(run=run)
        return parser

    add_config_flags(add("train", _train))
    add_check_flags(add("check", check))
    add_compare_flags(add("compare", compare))
    add_export_flags(add("export", export))
    add_chat_flags(add("chat", chat))
    add_rewind_flags(add("rewind", rewind))
    add_replay_flags(add("replay", replay))

    evaluate = add("eval", _evaluate)
    add_config_flags(evaluate)
    evaluate.add_argument(
        "--eval_names",
        type=names,
        metavar="A,B",
        help="the evaluators to run (default: all standalone ones)",
    )
    evaluate.add_argument(
        "--timeout",
        type=_seconds,
        default=3600.0,
        metavar="SECONDS",
        help="how long to wait for the trainer; inf waits forever (default: 3600)",
    )

    add_launch_flags(add("launch", launch))


def _train(args: argparse.Namespace) -> None:
    """Train, or resume from the workdir's latest checkpoint."""
    load_trainer(args).train()


def _evaluate(args: argparse.Namespace) -> None:
    """Evaluate a run's checkpoints as they appear, until its training has ended."""
    load_trainer(args).continuous_eval(args.eval_names, timeout=args.timeout)


def _seconds(text: str) -> float | None:
    try:
        if (seconds := float(text)) >= 0:
            return None if seconds == float("inf") else seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, not {text!r}")
