import json
import sys

import grain
import numpy as np
import pytest
from PIL import Image

from kauldron_lite import kd
from kauldron_lite._errors import UserError

FIELDS = {"shuffle": False, "batch_size": 4, "num_workers": 0}
IMAGES = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)

# What these libraries warn of in their own code is not ours to fix.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def only_batch(ds):
    (batch,) = ds.one_pass()
    return batch


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json(tmp_path, encoding):
    examples = [{"x": [n, 0.5], "name": f"é{n}"} for n in range(2)]
    (path := tmp_path / "a.json").write_text(json.dumps(examples, ensure_ascii=False), encoding)
    batch = only_batch(kd.data.py.Json(path, **FIELDS))
    assert (batch["x"].tolist(), batch["name"].tolist()) == ([[0, 0.5], [1, 0.5]], ["é0", "é1"])


@pytest.mark.parametrize("text", [None, " ", "{}", "[1,", "{}\n{"])
def test_a_bad_json_file_is_named(tmp_path, text):
    if text:
        (tmp_path / "a.json").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=r"a\.json"):
        only_batch(kd.data.py.Json(tmp_path / "a.json", **FIELDS))


def test_hugging_face(tmp_path):
    import datasets

    assert datasets.config.HF_HUB_OFFLINE
    table = {"image": [*map(Image.fromarray, IMAGES)], "text": [*"abcd"]}
    datasets.Dataset.from_dict(table).to_parquet(tmp_path / "pictures" / "train.parquet")
    ds = kd.data.py.HuggingFace(
        tmp_path / "pictures", split="train[1:]", cache_dir=tmp_path / "cache", **FIELDS
    )
    np.testing.assert_array_equal(only_batch(ds)["image"], IMAGES[1:])
    assert only_batch(ds)["text"].tolist() == [*"bcd"]
    scaled = ds.replace(transforms=[kd.data.ValueRange(key="image", vrange=(0, 255))])
    np.testing.assert_allclose(only_batch(scaled)["image"], IMAGES[1:], rtol=1e-6)


@pytest.fixture
def tfds(monkeypatch):
    pytest.importorskip("array_record")
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    return sys.modules["tensorflow_datasets"]


def test_prepared_tfds_files(tfds, tmp_path):
    paths = [tmp_path / f"{n}.png" for n in range(4)]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)

    class Pictures(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        url_infos = None

        def _info(self):
            label = tfds.features.ClassLabel(names=[*"abcd"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "n": label})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((n, {"image": path, "n": n}) for n, path in enumerate(paths))

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Pictures(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=offline
    )
    ds = kd.data.py.Tfds("pictures", split="train[50%:]", data_dir=tmp_path, **FIELDS)
    np.testing.assert_array_equal(only_batch(ds)["image"], IMAGES[2:])
    assert ds.classes_by_field() == {"n": [*"abcd"]}
    assert only_batch(ds.replace(num_workers=1))["n"].tolist() == [2, 3]
    undecoded = ds.replace(decoders={"image": tfds.decode.SkipDecoding()})
    assert undecoded.data_source[0]["image"] == paths[2].read_bytes()
    with pytest.raises(UserError, match="Did you mean 'train'"):
        only_batch(ds.replace(split="trian"))
    assert "tensorflow" not in sys.modules


def test_absent_tfds_files_give_the_command(tfds, tmp_path):
    with pytest.raises(UserError) as error:
        only_batch(kd.data.py.Tfds("beans", split="train", data_dir=tmp_path / "a b", **FIELDS))
    command = f"tfds build beans --file_format=array_record '--data_dir={tmp_path / 'a b'}'"
    assert str(error.value).endswith(command)


def test_our_transforms_work_in_a_plain_grain_pipeline():
    class IsOdd(kd.data.FilterTransform):
        def filter(self, element):
            return element["x"].flat[0] % 2

    ds = grain.MapDataset.source([{"x": np.full((2, 2, 1), i)} for i in range(4)]).filter(IsOdd())
    ds = ds.map(kd.data.Cast(key="x", dtype=np.float32))
    ds = ds.random_map(kd.data.RandomCrop(key="x", shape=(1, 1, 1)), seed=0)
    assert [(ex["x"].item(), ex["x"].dtype) for ex in ds] == [(1, np.float32), (3, np.float32)]
