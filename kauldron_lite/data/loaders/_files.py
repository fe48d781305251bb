"""Reads a user's file: up to a size limit, gzipped or not, in any usual text encoding."""

import codecs
import contextlib
import gzip
import io
import logging
import mmap
import os
import pathlib
import re
import zlib
from collections.abc import Callable, Iterator

from kauldron_lite._errors import UserError, located
from kauldron_lite._paths import is_remote

PathLike = str | os.PathLike[str]
Warn = Callable[[str], None]
MAX_BYTES = 2 * 10**9
HEAD_BYTES = 2**22

_SIGNS = {  # How a file starts: with a byte-order mark, or with the zeros of two Latin letters.
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"([^\0]\0){2}",
    "utf-16-be": rb"(\0[^\0]){2}",
}
_NOT_WESTERN = rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]|\xe2\x80"  # Another script, or damaged UTF-8.


@contextlib.contextmanager
def reading(path: PathLike, *damage: type[Exception]) -> Iterator[pathlib.Path]:
    """Names the file in each error. `damage` is what its parser raises for a bad file."""
    damage += (OSError, EOFError, zlib.error)
    with located(str(path)):
        if is_remote(path):
            raise UserError("A loader reads only local files. Copy it here, or mount its bucket.")
        try:
            yield pathlib.Path(path).expanduser()
        except UserError:
            raise
        except damage as error:
            raise UserError(f"Cannot read it: {getattr(error, 'strerror', 0) or error}") from error


def warn_about(path: PathLike) -> Warn:
    """Tells of a doubt that is no error, since the file may be meant as it is read."""
    return lambda doubt: logging.getLogger(__name__).warning("%s: %s", path, doubt)


def require_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise UserError(
            f"The data takes {size:,} bytes or more, past max_bytes={max_bytes:,}. "
            "Raise max_bytes, or stream the data with kd.data.py."
        )


def read_utf8(
    path: pathlib.Path, encoding: str | None, max_bytes: int, *, trust: bool = False
) -> memoryview:
    """The file's text as UTF-8, with no byte-order mark. Line ends stay as they are.

    With `trust`, a file whose first `HEAD_BYTES` are UTF-8 is left for the caller to check.
    """
    require_size(path.stat().st_size, max_bytes)
    data = _contents(path)
    if data[:2] == b"\x1f\x8b":
        packed, pieces = gzip.GzipFile(fileobj=io.BytesIO(data)), []
        while piece := packed.read(2**16):
            pieces.append(piece)
            require_size(packed.tell(), max_bytes)
        data = memoryview(b"".join(pieces))
    encoding = encoding or next((name for name in _SIGNS if re.match(_SIGNS[name], data)), None)
    with contextlib.suppress(UnicodeDecodeError):
        if trust and not encoding:
            codecs.getincrementaldecoder("utf-8")().decode(data[:HEAD_BYTES])
            return data[3:] if data[:3] == codecs.BOM_UTF8 else data
    return memoryview(_decode(data, encoding, path).removeprefix("\ufeff").encode())


def _contents(path: pathlib.Path) -> memoryview:
    with path.open("rb") as file:
        with contextlib.suppress(OSError, ValueError):  # A pipe or an empty file cannot be mapped.
            if os.name != "nt":  # There, an error's traceback would keep the file locked.
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(file.read())


def _decode(data: memoryview, encoding: str | None, path: pathlib.Path) -> str:
    try:
        return str(data, encoding or "utf-8")
    except LookupError:
        raise UserError(f"There is no text encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        if encoding or re.search(_NOT_WESTERN, data):
            line = bytes(data[: error.start]).count(b"\n") + 1
            raise UserError(
                f"line {line}: This is not {encoding or 'UTF-8 or Windows-1252'} text. Save it as "
                "UTF-8, or set encoding, such as 'cp1251', 'gbk' or 'shift_jis'."
            ) from None
    logging.getLogger(__name__).warning(
        "%s is not UTF-8, so it is read as Windows-1252. Set encoding to be sure.", path
    )
    return _decode(data, "Windows-1252", path)
