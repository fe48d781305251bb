"""Tables and figures, from libraries that are imported on first use."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kauldron_lite._errors import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def new_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> "DataFrame":
    """A DataFrame that prints in full."""
    from kauldron_lite._dataframe import Table

    return Table(list(rows), columns=list(columns))


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of this many inches, which `plt.show()` shows in a script."""
    plt = import_extra("matplotlib.pyplot", extra="notebook")
    figure = plt.figure(figsize=(width, height), layout="constrained")
    if "inline" in plt.get_backend():
        plt.close(figure)  # Or a cell that ends with it would show it twice.
    return figure
