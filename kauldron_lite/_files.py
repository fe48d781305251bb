"""Writing files so that neither a kill nor a power cut leaves half of one."""

import errno
import os
import zlib
from collections.abc import Iterable

from etils import epath

from kauldron_lite._paths import is_remote


def replace_file(
    path: epath.Path, chunks: Iterable[bytes], *, draft_in: epath.Path | None = None
) -> None:
    """Gives a file new contents, atomically and durably.

    Args:
        path: The file, in a folder that exists.
        chunks: The contents, which may be read from the old ones as they are needed.
        draft_in: The folder in which a kill may leave a draft. By default the file's own.
    """
    if is_remote(path):  # An object appears only once all of it is uploaded.
        path.write_bytes(b"".join(chunks))
        return
    # Not named after the file: TensorBoard would load any name with "tfevents" in it.
    draft = (draft_in or path.parent) / f".draft_{zlib.crc32(path.name.encode()):08x}"
    with open(draft, "wb") as file:
        file.writelines(chunks)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: epath.Path) -> None:
    """Flushes a local file or folder to the disk. Windows and some mounts cannot do a folder."""
    if os.name == "posix" or not path.is_dir():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
