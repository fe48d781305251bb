"""The `chat` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from kauldron_lite._errors import UserError


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `chat`."""
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run's workdir")
    add("--step", default="latest", metavar="latest|best|N", help="default: latest")
    add("--system", metavar="TEXT", help="the system message (default: the template's)")
    add("--num_tokens", type=int, default=256, metavar="N", help="in an answer (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest")
    add("--top_p", type=float, metavar="P", help="draw from the likeliest tokens, up to this mass")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.epilog = "Each line of the input is a turn. An empty line starts a new conversation."


def chat(args: argparse.Namespace) -> None:
    """Chat with the language model that a run has trained."""
    # Imported here so that `--help` does not wait for JAX.
    import jax

    from kauldron_lite.export import load
    from kauldron_lite.models import Chatbot

    sys.path.insert(0, os.getcwd())  # Training could import the model from here.
    try:
        trained = load(args.workdir, step=int(args.step) if args.step.isdecimal() else args.step)
    except UserError as error:
        if "Pass " in str(error):
            error.add_note("In Python, give it to kd.export.load, and use kd.nn.Chatbot.")
        raise
    options = {name: getattr(args, name) for name in ("num_tokens", "temperature", "top_p")}
    bot = Chatbot(trained.trainer.model, **options, **_template_of(args.workdir))
    print(f"Step {int(trained.state.step)} of {args.workdir}.", file=sys.stderr)
    start = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages, key = start, jax.random.key(args.seed)
    for turn, line in enumerate(_lines()):
        if not line.strip():
            messages = start
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            with trained.trainer.precision.apply():
                answer = bot.answer(trained.state.params, asked, jax.random.fold_in(key, turn))
        except UserError as error:
            if messages is start or not sys.stdin.isatty():
                raise
            print(f"error: {error} An empty line starts a new conversation.", file=sys.stderr)
            continue
        print(answer, flush=True)
        messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):  # It gives `input` line editing.
        import readline  # noqa: F401
    print("An empty line starts a new conversation, and Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _template_of(workdir: str) -> dict[str, Any]:
    """The tokenizer and template that the run's training data was rendered with."""
    from kauldron_lite import konfig
    from kauldron_lite._paths import as_path

    config = konfig.ConfigDict.from_json((as_path(workdir) / "config.json").read_text())
    places = [config.get("train_ds")]
    while places:
        if isinstance(node := places.pop(0), konfig.ConfigDict):
            if node.get("__qualname__", "").endswith(("Chat", "Chatbot")):
                names = ("tokenizer", "revision", "template")
                return {name: node[name] for name in names if isinstance(node.get(name), str)}
            places += [node[name] for name in node]
    return {}
