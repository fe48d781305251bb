"""Users' paths, read alike everywhere."""

import os
import re

from etils import epath

from kauldron_lite._buckets import BucketPath
from kauldron_lite._errors import UserError, import_extra


def as_path(location: epath.PathLike) -> epath.Path:
    """A local or remote path, with a leading `~` expanded.

    >>> str(as_path("gs://bucket/~"))
    'gs://bucket/~'
    """
    try:
        path = epath.Path(os.fspath(location)).expanduser()
    except KeyError:  # epath does not know the scheme.
        raise UserError(f"Cannot use {location}: give a local path, or one in gs://.") from None
    if not str(path).startswith("gs://"):
        return path
    if not re.fullmatch(r"gs://[^*?#\[\]]+", str(path)):
        raise UserError(
            f"Cannot use {location}: it needs a bucket's name, and none of the characters "
            "* ? # [ ], which gcsfs and Orbax would misread."
        )
    import_extra("gcsfs", extra="gcs")
    return BucketPath(path)


def as_readable(location: epath.PathLike) -> epath.Path:
    """Like `as_path`, for a place that is only read, which may be in any store that fsspec has."""
    if is_remote(path := as_path(location)) and not isinstance(path, BucketPath):
        try:
            path.exists()
        except ImportError as error:
            raise UserError(
                f"Cannot read {location}: {error}. Or copy it to this machine."
            ) from None
    return path


def as_workdir(location: epath.PathLike) -> epath.Path:
    """Like `as_path`, for a place that has to hold checkpoints."""
    if is_remote(path := as_path(location)) and not isinstance(path, BucketPath):
        raise UserError(
            f"{path} cannot be a workdir: Orbax keeps checkpoints only on a file system or in "
            "gs://. Use one of those, and copy the run from there."
        )
    return path


def is_remote(path: epath.PathLike) -> bool:
    """Whether a path is a URL. An object store has no locks, appends or atomic renames.

    >>> is_remote("gs://bucket/run"), is_remote("runs/digits")
    (True, False)
    """
    return "://" in os.fspath(path)
