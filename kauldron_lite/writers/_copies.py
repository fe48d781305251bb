"""Keeping a copy of logs that are about to be cut back."""

from collections.abc import Iterable

from etils import epath


def copy_logs(workdir: epath.Path, target: epath.Path, collections: Iterable[str]) -> None:
    """Copies each collection's logs. Event files get names that TensorBoard does not load."""
    for folder in filter(lambda x: x.exists(), (workdir / name for name in collections)):
        for file in folder.iterdir():
            if file.name == "metrics.jsonl" or ".tfevents." in file.name:
                (target / folder.name).mkdir(parents=True, exist_ok=True)
                copy = target / folder.name / file.name.replace(".tfevents.", ".")
                file.copy(copy, overwrite=True)
