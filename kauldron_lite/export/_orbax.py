"""The layout "orbax": the parameter tree by name, for Orbax's `StandardCheckpointer`."""

import pathlib
import tempfile
from typing import Any

from kauldron_lite.sharding import is_primary

LAYOUT = "orbax"


def files_of(params: Any) -> dict[str, bytes]:
    """The files of a checkpoint of host arrays, by relative path. Only one process makes them."""
    import orbax.checkpoint as ocp

    if not is_primary():
        return {}
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "params")
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(folder, params)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
