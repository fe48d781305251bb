"""Files that grow a record at a time and survive a kill, and the base of their writers."""

import dataclasses
import functools
import os
import tempfile
import time
import weakref
from collections import deque
from typing import IO, Any

from etils import epath

from kauldron_lite._errors import UserError
from kauldron_lite._files import sync
from kauldron_lite._paths import as_path, is_remote
from kauldron_lite.writers._base import WriterBase

_SECONDS_BETWEEN_UPLOADS = 60
_RECENT_RECORDS = 4096


class LogFile:
    """An open file with no buffer: readers see a record as soon as it is written.

    An object store cannot append, so there a local copy grows and is uploaded from time to time.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._is_local = not is_remote(path)
        self._uploaded = time.monotonic()
        self._file: IO[bytes]
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._is_local:
            path.touch()
            sync(path.parent)
            self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
            self._opened, self._workdir = os.fstat(self._file.fileno()), os.stat(path.parent.parent)
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._write_all(path.read_bytes() if path.exists() else b"")
        self._size = self._file.seek(0, os.SEEK_END)
        self.close = weakref.finalize(self, self._file.close)

    def is_in_place(self) -> bool:
        """Whether its path still leads to it, as it was left. Raises if the workdir has gone."""
        if not self._is_local or _is_at(self._path, self._opened, self._size):
            return True
        if not _is_at(workdir := self._path.parent.parent, self._workdir):
            raise UserError(
                f"The workdir {workdir} was moved or deleted during the run. Launch again with "
                "the workdir at its new place."
            )
        return False

    def write(self, record: bytes, *, over: bytes = b"") -> None:
        """Appends `record`, or puts it over a no longer end of the file. A failure undoes it."""
        start = self._size - len(over)
        try:
            self._file.seek(start)
            self._write_all(record)
        except OSError as error:
            self._file.truncate(self._size)
            self._file.seek(start)
            self._write_all(over)
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        self._size = start + len(record)
        if not self._is_local and time.monotonic() > self._uploaded + _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        if self._is_local:
            os.fsync(self._file.fileno())
            return
        self._file.seek(0)
        self._path.write_bytes(self._file.read())
        self._uploaded = time.monotonic()

    def _write_all(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]


def _is_at(path: epath.Path, known: os.stat_result, size: int | None = None) -> bool:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return os.path.samestat(found, known) and size in (None, found.st_size)


@dataclasses.dataclass
class Output:
    """What all writers of one class and folder share, so that copies of a writer cannot clash."""

    folder: epath.Path
    file: LogFile | None = None
    last_step: int | None = None
    recent: deque[tuple[int, bytes]] = dataclasses.field(  # The last steps and their records
        default_factory=lambda: deque(maxlen=_RECENT_RECORDS)
    )

    def is_open(self) -> bool:
        """Whether `file` can take a record. One that was removed, replaced or cut is closed."""
        if self.file and not self.file.is_in_place():
            self.file.close()
            self.file = None
        return self.file is not None


_outputs: weakref.WeakValueDictionary[Any, Output] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FileWriter(WriterBase):
    """A writer that keeps a file open in `<workdir>/<collection>`."""

    @functools.cached_property
    def _folder(self) -> epath.Path | None:
        self._require_filled("workdir")
        return None if self.workdir is None else as_path(self.workdir) / self.collection

    @functools.cached_property
    def _output(self) -> Output | None:
        """None where nothing is to be written."""
        if self._folder is None:
            return None
        return _outputs.setdefault((type(self), self._folder), Output(self._folder))

    def flush(self) -> None:
        if self._output and self._output.is_open() and self._output.file:
            self._output.file.flush()

    def close(self) -> None:
        if self._output and (file := self._output.file):
            self._output.file = None
            try:
                file.flush()
            finally:
                file.close()
