"""TensorBoard's event files.

Only the messages come from tensorboardX. Its writer queues every scalar for a thread, sums
checksums in Python and hides a failed write.
"""

import dataclasses
import functools
import io
import operator
import re
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from kauldron_lite._errors import UserError, require_count
from kauldron_lite._files import replace_file
from kauldron_lite.writers._files import FileWriter, LogFile
from kauldron_lite.writers._values import as_numbers, check_value

_PREFIX = "events.out.tfevents."
_DEFAULT_BUCKETS = 30


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TensorBoardWriter(FileWriter):
    """Writes every kind of value to event files in `<workdir>/<collection>`."""

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        numbers = as_numbers(scalars).items()
        self._write(step, ({"tag": tag, "simple_value": number} for tag, number in numbers))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self._write(step, (_images(tag, array) for tag, array in images.items()))

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        buckets = dict.fromkeys(arrays, _DEFAULT_BUCKETS) | dict(num_buckets or {})
        self._write(step, (_histogram(tag, array, buckets[tag]) for tag, array in arrays.items()))

    def write_texts(self, step: int, texts: Mapping[str, Any]) -> None:
        self._write(step, (_text(tag, text) for tag, text in texts.items()))

    def rewind(self, step: int) -> None:
        if not (output := self._output):
            return
        self.close()
        output.last_step = step
        for path in _event_files(output.folder):
            size = sum(map(len, _records(path, until=step)))
            if not size:
                path.unlink()
            elif size < path.stat().length:
                replace_file(path, _records(path, until=step))

    def last_step(self) -> int | None:
        paths = _event_files(self._folder) if self._folder else []
        events = (event for path in paths for event, _ in _read(path))
        rows = (e for e in events if any(v.HasField("simple_value") for v in e.summary.value))
        return max((row.step for row in rows), default=None)

    def _write(self, step: int, values: Iterator[dict[str, Any]]) -> None:
        if not (output := self._output):
            return
        record = _record(step=operator.index(step), summary={"value": list(values)})
        if not (output.is_open() and output.file):
            # A new file, since a running TensorBoard does not follow one that was replaced.
            output.file = LogFile(output.folder / f"{_PREFIX}{time.time_ns()}")
            output.file.write(_record(file_version="brain.Event:2"))
            if output.last_step is not None:  # It also has to drop what `rewind` dropped.
                restart = _record(step=output.last_step + 1, session_log={"status": "START"})
                output.file.write(restart)
                output.last_step = None
        output.file.write(record)


def _images(tag: str, images: Any) -> dict[str, Any]:
    from PIL import Image

    if check_value(tag, images) != "images":
        raise UserError(f"{tag!r} is not an array of images. Log it with `write_values`.")
    images = np.asarray(images)
    if images.dtype != np.uint8:
        images = np.rint(np.nan_to_num(images.astype(float)).clip(0, 1) * 255).astype(np.uint8)
    _, height, width, channels = images.shape
    blobs = [b"%d" % width, b"%d" % height]
    for image in images:
        Image.fromarray(image[..., 0] if channels == 1 else image).save(png := io.BytesIO(), "PNG")
        blobs.append(png.getvalue())
    return _tensor(tag, "images", [len(blobs)], dtype="DT_STRING", string_val=blobs)


def _histogram(tag: str, array: Any, num_buckets: int) -> dict[str, Any]:
    require_count(f"The number of buckets of {tag!r}", num_buckets)
    values = np.asarray(array).astype(float)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    edges = 2 * np.linspace(low / 2, high / 2, num_buckets + 1)  # `high - low` could overflow.
    table = np.stack([edges[:-1], edges[1:], np.histogram(values, edges)[0]], axis=1)
    return _tensor(tag, "histograms", table.shape, dtype="DT_DOUBLE", double_val=table.ravel())


def _text(tag: str, text: Any) -> dict[str, Any]:
    if check_value(tag, text) != "text":
        raise UserError(f"{tag!r} is not text. Log it with `write_values`.")
    texts = np.asarray(text, dtype=object)
    blocks = [_code_block(item) for item in texts.flat]
    return _tensor(tag, "text", texts.shape, dtype="DT_STRING", string_val=blocks)


def _code_block(text: str | bytes) -> bytes:
    """Markdown that shows `text` as it is."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
    fence = "```" + max(re.findall("`+", text), default="")
    return f"{fence}\n{text}\n{fence}".encode(errors="backslashreplace")


def _tensor(tag: str, plugin: str, shape: Any, **content: Any) -> dict[str, Any]:
    tensor = {"tensor_shape": {"dim": [{"size": size} for size in shape]}, **content}
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": plugin}}, "tensor": tensor}


@functools.cache
def _event_type() -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event


def _record(**fields: Any) -> bytes:
    """An event as it lies in the file: its length, then itself, each with a checksum."""
    event = _event_type()(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _event_files(folder: epath.Path) -> list[epath.Path]:
    # Not `glob`, which would read brackets in the workdir's name as a pattern.
    paths = folder.iterdir() if folder.exists() else []
    return [path for path in paths if path.name.startswith(_PREFIX)]


def _read(path: epath.Path) -> Iterator[tuple[Any, bytes]]:
    """Each event with its record. Like TensorBoard, it ends at one that is cut short or damaged."""
    with path.open("rb") as file:
        while (head := file.read(12))[8:] == _checksum(head[:8]):
            event, checksum = file.read(int.from_bytes(head[:8], "little")), file.read(4)
            if checksum != _checksum(event):
                return
            yield _event_type().FromString(event), head + event + checksum


def _records(path: epath.Path, *, until: int) -> Iterator[bytes]:
    return (record for event, record in _read(path) if event.step <= until)
