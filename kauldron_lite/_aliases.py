"""The other names under which this process can import this package. `compat` adds one."""

from collections.abc import Callable

ALIASES: dict[str, Callable[[], None]] = {}
"""For each name, the function that sets it up. A process that we start must call it too."""

HOW_TO_ALIAS = (
    "To run what imports Kauldron on kauldron_lite, add --compat to the command, or call "
    "kauldron_lite.compat.install() first. See docs/from-kauldron.md."
)
