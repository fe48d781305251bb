"""Users' paths, read alike everywhere."""

import os

from etils import epath


def as_path(location: epath.PathLike) -> epath.Path:
    """A local or remote path, with a leading `~` expanded.

    >>> str(as_path("gs://bucket/~"))
    'gs://bucket/~'
    """
    return epath.Path(os.fspath(location)).expanduser()


def is_remote(path: epath.PathLike) -> bool:
    """Whether a path is a URL. An object store has no locks, appends or atomic renames.

    >>> is_remote("gs://bucket/run"), is_remote("runs/digits")
    (True, False)
    """
    return "://" in os.fspath(path)
