"""Paths in Google Cloud Storage that go through gcsfs, and never remember a listing.

Where TensorFlow is installed, epath's paths use it and raise its errors. Elsewhere they share a
client that caches listings for good, so that one process never sees what another writes.
"""

import asyncio
import concurrent.futures
import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from etils.epath import PathLike, gpath, register_path_cls, stat_utils


@register_path_cls  # So that `epath.Path(path)`, as Orbax calls it, keeps the class.
class BucketPath(gpath.PosixGPath):
    """A `gs://` location. A folder exists while it holds an object. Failures are `OSError`s."""

    def resolve(self, strict: bool = False) -> Self:
        return self

    def stat(self) -> stat_utils.StatResult:
        with self._gcsfs() as fs:
            info = fs.info(str(self))
        return stat_utils.StatResult(
            is_directory=info["type"] == "directory",
            length=info["size"],
            mtime=int(info["mtime"].timestamp()) if "mtime" in info else 0,
            owner=None,
            group=None,
            mode=None,
        )

    def exists(self) -> bool:
        with self._gcsfs() as fs:
            return fs.exists(str(self))

    def is_dir(self) -> bool:
        try:
            return self.stat().is_directory
        except FileNotFoundError:
            return False

    def iterdir(self) -> Iterator[Self]:
        with self._gcsfs() as fs:
            found = self._paths(fs.ls(str(self), detail=False))
        # TensorFlow and gcsfuse mark a folder with an empty object, which is listed inside it.
        return (path for path in found if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:  # type: ignore[override]
        with self._gcsfs() as fs:
            return self._paths(fs.glob(str(self / pattern)))

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:  # type: ignore[override]
        if "a" in mode:  # gcsfs would drop what the object holds.
            raise OSError(errno.ENOTSUP, "A bucket cannot append", str(self))
        if "b" not in mode:
            options["encoding"] = options.get("encoding") or "utf-8"
        with self._gcsfs() as fs:
            return fs.open(str(self), mode, **options)

    def read_bytes(self) -> bytes:
        with self._gcsfs() as fs:  # One request, which a replacement cannot come in the middle of.
            return fs.cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        try:
            with self._gcsfs() as fs:  # Unlike an open file, it keeps nothing if it is interrupted.
                fs.pipe_file(str(self), data)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such bucket", str(self)) from None
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self))

    def unlink(self, missing_ok: bool = False) -> None:
        with _suppress_missing(missing_ok), self._gcsfs() as fs:
            fs.rm_file(str(self))

    def rmtree(self, missing_ok: bool = False) -> None:
        with _suppress_missing(missing_ok), self._gcsfs() as fs:
            fs.rm(str(self), recursive=True)

    def rename(self, target: PathLike) -> Self:
        """Moves an object, or those of a folder one by one."""
        if type(self)(target).exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(target))
        return self.replace(target)

    def replace(self, target: PathLike) -> Self:
        with self._gcsfs() as fs:
            fs.mv(str(self), os.fspath(target), recursive=True)
        return type(self)(target)

    def _paths(self, names: list[str]) -> Iterator[Self]:
        return (type(self)(f"gs://{name}") for name in names)

    @contextlib.contextmanager
    def _gcsfs(self) -> Iterator[Any]:
        try:
            yield _client()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:  # gcsfs, aiohttp and google-auth each have classes of their own.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise OSError(errno.EIO, reason, str(self)) from error


def _suppress_missing(missing_ok: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext()


@functools.cache
def _client() -> Any:
    import gcsfs

    loop = asyncio.new_event_loop()
    loop.set_default_executor(_InlineExecutor())
    threading.Thread(target=loop.run_forever, name="kauldron_lite gcsfs", daemon=True).start()
    # A zonal bucket would otherwise leave each object unfinalized, with no sure size.
    return gcsfs.GCSFileSystem(loop=loop, use_listings_cache=False, finalize_on_close=True)


class _InlineExecutor(concurrent.futures.ThreadPoolExecutor):
    """Works at once. A real pool would refuse to look a host up for a save that outlives `main`."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
