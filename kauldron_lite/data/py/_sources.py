"""Pipelines over a source: anything with `__len__` and `__getitem__`."""

import dataclasses
import functools
import json
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, import_extra, located
from kauldron_lite._paths import as_readable
from kauldron_lite.data._classes import Classes, classes_of
from kauldron_lite.data._examples import column_of, is_indexed
from kauldron_lite.data._pipeline import untransformed
from kauldron_lite.data._sampling import Sampling
from kauldron_lite.data.loaders._files import PathLike
from kauldron_lite.data.loaders._json import json_values
from kauldron_lite.data.py import _published
from kauldron_lite.data.py._graph import ORDER, Seeds, has_gaps, import_grain
from kauldron_lite.data.py._pipeline import PyGrainPipeline


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DataSourceBase(Sampling, PyGrainPipeline):
    """The base class of pipelines over an indexed source of examples.

    A subclass has the source as its property or field `data_source`.

    Attributes:
        shuffle: Whether each epoch has its own random order, over the whole source.
    """

    shuffle: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sampling(shuffle=self.shuffle)

    def _examples(self, seeds: Seeds, *, once: bool) -> Any:
        source, dataset = self.data_source, import_grain().MapDataset  # type: ignore[attr-defined]
        if not is_indexed(source):
            raise UserError(
                f"{self._name}.data_source must support indexing, as a list does, and a "
                f"{type(source).__name__} does not. See InMemoryPipeline and IterablePipeline."
            )
        # Wrapped even if it is a MapDataset: a slice of a shuffle would change with each epoch.
        ds = dataset.source(source)
        if isinstance(source, dataset) and has_gaps(source):
            ds = ds.filter(lambda _: True)  # The wrapper hides the filters within.
        if self._is_sampled and len(ds) and not once:
            if has_gaps(ds):
                raise UserError(f"{self._name} cannot sample from a source that has a filter.")
            rows = self._sampler(functools.partial(column_of, source), len(ds), seeds(ORDER))
            return dataset.range(len(ds)).map_with_index(functools.partial(_sampled, ds, rows))
        return ds.shuffle(seeds(ORDER)) if self.shuffle else ds


def _sampled(ds: Any, rows: Callable[[int], np.ndarray], index: int, place: int) -> Any:
    """Grain's `index` runs on through the epochs."""
    return ds[int(rows(index // len(ds))[place])]


class _WithClasses(DataSourceBase):
    """Its source may say what its numbers stand for."""

    def classes_by_field(self) -> Classes:
        """The names of the source's `ClassLabel`s, as Hugging Face and TFDS have them."""
        source = untransformed(self).data_source  # type: ignore[attr-defined]
        features: Any = getattr(getattr(source, "dataset_info", source), "features", None)
        return classes_of(source) or {
            field: list(feature.names)
            for field, feature in (features.items() if hasattr(features, "items") else ())
            if type(feature).__name__ == "ClassLabel" and feature.num_classes
        }


@dataclasses.dataclass(frozen=True, eq=False)
class DataSource(_WithClasses):
    """Streams the examples of any object with `__len__` and `__getitem__`.

    Attributes:
        data_source: That object, such as a list, a `grain.sources.ArrayRecordDataSource`, a
            `grain.MapDataset`, or the loader `ImageFolder` or `Chat`.

    Examples:
        >>> examples = [{"x": n} for n in range(5)]
        >>> ds = DataSource(examples, batch_size=2, shuffle=False, num_workers=0, seed=0)
        >>> [batch["x"].tolist() for batch in ds.take(3)]
        [[0, 1], [2, 3], [0, 1]]
    """

    data_source: Any = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Json(DataSourceBase):
    """Reads examples from a JSON file, which is kept in memory.

    Attributes:
        path: A file of one JSON list, or of JSON Lines.
    """

    path: PathLike

    @functools.cached_property
    def data_source(self) -> list[Any]:
        """The list of examples. The file is read on first use."""
        try:
            examples = json.loads(as_readable(self.path).read_bytes())
        except json.JSONDecodeError as error:  # It may have a value on each line.
            with located(str(self.path)):
                if not error.doc.strip():
                    raise UserError("It is empty.") from None
                return [value for _, value in json_values(error.doc, None, is_list=False)]
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read {self.path} as JSON: {error}") from None
        if isinstance(examples, list):
            return examples
        if not os.fspath(self.path).lower().endswith((".jsonl", ".ndjson")):
            raise UserError(f"{self.path} holds a {type(examples).__name__}, not a list.")
        return [examples]


@dataclasses.dataclass(frozen=True, eq=False)
class HuggingFace(_WithClasses):
    """Streams a data set that `datasets.load_dataset` loads. It needs the extra `huggingface`.

    `HF_HUB_OFFLINE=1` keeps it off the network.

    Attributes:
        path: A name on the Hugging Face Hub, or a folder.
        config: The name of the data set's configuration, if it has several.
        split: The split, such as "train" or "train[:10%]".
        data_dir: The folder of the data within `path`.
        cache_dir: Where `datasets` keeps its files. None is its own default.
    """

    path: PathLike
    config: str | None = None
    _: dataclasses.KW_ONLY
    split: str
    data_dir: PathLike | None = None
    cache_dir: PathLike | None = None

    @functools.cached_property
    def data_source(self) -> Any:
        """The `datasets.Dataset`, which is loaded on first use."""
        return import_extra("datasets", extra="huggingface").load_dataset(
            os.fspath(self.path),
            name=self.config,
            split=self.split,
            data_dir=self.data_dir and os.fspath(self.data_dir),
            cache_dir=self.cache_dir and os.fspath(self.cache_dir),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Tfds(_WithClasses):
    """Streams a data set by its name in TensorFlow Datasets, without TensorFlow.

    `mnist`, `fashion_mnist`, `cifar10` and `cifar100` are downloaded from their publishers. Any
    other must have been prepared in `data_dir` as ArrayRecord files.

    Attributes:
        name: The name, with a configuration or a version if it needs one.
        split: A name, a slice such as "train[:10%]" or "test[-500:]", or several joined by "+".
        data_dir: Where the files are. None is the user's cache folder for the four downloads, and
            TFDS's own folder for the others.
        decoders: Passed on to TFDS, for prepared files.
    """

    name: str
    _: dataclasses.KW_ONLY
    split: str
    data_dir: PathLike | None = None
    decoders: Mapping[str, Any] | None = None

    @functools.cached_property
    def data_source(self) -> Any:
        """The indexed examples, which are downloaded or opened on first use."""
        if (name := self.name.partition(":3.")[0]) not in _published.SITES:
            return self._prepared()
        if self.decoders:
            raise UserError(f"{name} is read without TFDS, so it takes no decoders.")
        return _published.load(name, self.split, self.data_dir)

    def _prepared(self) -> Any:
        tfds = import_extra("tensorflow_datasets", extra="tfds")
        # Unlike `tfds.data_source`, this neither downloads nor runs a data set's own code.
        files = import_extra("tensorflow_datasets.core.read_only_builder", extra="tfds")
        try:
            builder = files.builder_from_files(self.name, data_dir=self.data_dir)
        except tfds.core.DatasetNotFoundError:
            builder = None
        formats = builder.info.available_file_formats() if builder else ()
        if builder is None or tfds.core.FileFormat.ARRAY_RECORD not in formats:
            command = ["tfds", "build", self.name, "--file_format=array_record"]
            command += [f"--data_dir={self.data_dir}"] * bool(self.data_dir)
            other = " It is there in another format, so choose a new data_dir." if builder else ""
            raise UserError(
                f"{self.name!r} has no ArrayRecord files in {self.data_dir or 'the TFDS folder'}, "
                f"and only {', '.join(_published.SITES)} need none.{other} Prepare it once, in "
                f"any environment that has TensorFlow:\n  {shlex.join(command)}"
            )
        _published.require_splits(self.name, self.split, list(builder.info.splits))
        decoders = dict(self.decoders) if self.decoders else None
        return builder.as_data_source(split=self.split, decoders=decoders)
