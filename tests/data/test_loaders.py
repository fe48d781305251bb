import gzip
import struct

import numpy as np
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders import Digits, FashionMnist

IMAGES = np.random.RandomState(0).randint(0, 256, (3, 28, 28)).astype(np.uint8)
LABELS = np.array([9, 0, 4], np.uint8)


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def test_the_digits_are_split_by_class_with_no_overlap():
    train, test = Digits(split="train")(), Digits(split="test")()
    per_class = np.array([178, 182, 177, 183, 181, 182, 181, 179, 174, 180])
    assert np.bincount(test["label"]).tolist() == (per_class // 5).tolist()
    assert np.bincount(train["label"]).tolist() == (per_class - per_class // 5).tolist()
    assert not {x.tobytes() for x in train["image"]} & {x.tobytes() for x in test["image"]}
    assert (train["image"].shape, train["image"].max()) == ((1442, 8, 8, 1), 16)
    assert (train["image"].dtype, train["label"].dtype) == (np.uint8, np.int32)
    assert train["image"][0, 0, :, 0].tolist() == [0, 0, 5, 13, 9, 1, 0, 0]


def test_an_unknown_split_is_refused():
    with pytest.raises(UserError, match="Did you mean 'train'"):
        Digits(split="trian")


@pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
@pytest.mark.parametrize(("pack", "suffix"), [(gzip.compress, ".gz"), (bytes, ""), (bytes, ".gz")])
def test_idx_files_are_read(tmp_path, split, prefix, pack, suffix):
    (tmp_path / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES)))
    (tmp_path / f"{prefix}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))
    columns = FashionMnist(split, data_dir=tmp_path)()
    np.testing.assert_array_equal(columns["image"], IMAGES[..., None], strict=True)
    np.testing.assert_array_equal(columns["label"], LABELS.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "images-idx3-ubyte.gz is truncated"),
        (gzip.compress(idx(IMAGES))[:-20], "truncated"),
        (idx(IMAGES)[:-1], "2351 bytes of data, not 2352"),
        (b"<html>404 Not Found</html>", "not an IDX file"),
        (idx(IMAGES[:, :8]), "not an IDX file of 28×28"),
        (idx(IMAGES[:2]), "2 train images but 3 labels"),
    ],
    ids=["empty", "cut gzip", "cut", "a web page", "another size", "another count"],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    with pytest.raises(UserError, match=message):
        FashionMnist("train", data_dir=tmp_path)()


def test_absent_files_say_how_to_get_them(tmp_path):
    with pytest.raises(UserError, match="apt install dataset-fashion-mnist"):
        FashionMnist("train", data_dir=tmp_path)()
