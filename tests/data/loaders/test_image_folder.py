import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders import ImageFolder


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (4, 2), "red")).save(path, **options)
    return path


def test_classes_come_from_folders_and_strays_are_left_out(tmp_path, caplog):
    for name in ("dog/b.JPG", "dog/pups/a.png", "cat/a.PNG", ".cache/a.png", "__MACOSX/cat/a.png"):
        save(tmp_path / name)
    for name in (".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "cat/b.heic"):
        (tmp_path / name).write_bytes(b"\0")
    loader = ImageFolder(tmp_path)
    found = loader()
    assert loader.vocabulary() == ["cat", "dog"]
    np.testing.assert_array_equal(found["label"], np.int32([0, 1, 1]), strict=True)
    assert (found["image"].shape, found["image"].dtype) == ((3, 2, 4, 3), np.uint8)
    assert "Left out 1 files" in caplog.text
    assert "b.heic" in caplog.text


def test_splits_share_their_classes(tmp_path):
    for name in ("train/ant", "train/caf\u00e9", "test/cafe\u0301"):
        save(tmp_path / name / "a.png")
    assert ImageFolder(tmp_path / "test", classes=ImageFolder(tmp_path / "train"))()["label"] == [1]
    assert ImageFolder(tmp_path / "test", classes=["b", "a", "café"])()["label"] == [2]
    with pytest.raises(UserError, match="'ant' is not a class"):
        ImageFolder(tmp_path / "train", classes=ImageFolder(tmp_path / "test"))()


GREY = Image.new("L", (2, 2), 100)
DEEP = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("name", "image", "options", "value"),
    [
        ("a.png", GREY, {}, 100),
        ("a.png", GREY.convert("P"), {}, 100),
        ("a.gif", GREY.convert("P"), {"transparency": 100}, 255),
        ("a.tif", GREY.convert("CMYK"), {}, 100),
        *((name, DEEP, {}, 100) for name in ("a.png", "a.tiff", "a.pgm")),
        ("a.png", Image.new("RGBA", (2, 2), (0, 0, 0, 155)), {}, 100),
        ("a.png", Image.new("LA", (2, 2), (7, 0)), {}, 255),
        ("a.bmp", Image.new("1", (2, 2), 1), {}, 255),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_kind_of_pixel_becomes_8_bits(tmp_path, name, image, options, value, channels):
    save(tmp_path / "x" / name, image, **options)
    expected = np.full((1, 2, 2, channels), value, np.uint8)
    found = ImageFolder(tmp_path, channels=channels)()["image"]
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_photo_is_turned_upright(tmp_path):
    pixels = np.kron(np.uint8([[0, 255]]), np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[0x112] = 6  # Turn it clockwise.
    save(tmp_path / "x/a.jpg", Image.fromarray(pixels), exif=exif, quality=100)
    found = ImageFolder(tmp_path, channels=1)()["image"][0, ..., 0]
    np.testing.assert_array_equal(found, np.rot90(pixels, -1))


def test_differing_sizes_need_a_size(tmp_path):
    save(tmp_path / "x/a.png")
    wide = np.zeros((2, 8), np.uint8)
    wide[:, 2:6] = 9
    save(tmp_path / "x/b.png", Image.fromarray(wide))
    with pytest.raises(UserError, match=r"b\.png has the size \(2, 8\), but .*a\.png has \(2, 4\)"):
        ImageFolder(tmp_path)()
    found = ImageFolder(tmp_path, size=(2, 4))()["image"]
    np.testing.assert_array_equal(found[1], np.full((2, 4, 3), 9))


@pytest.mark.parametrize("kept", [0, 30, 400])
@pytest.mark.parametrize("name", ["b.jpg", "b.png"])
def test_an_undecodable_image_is_named(tmp_path, name, kept):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8))
    save(tmp_path / "x/a.png", noise)
    path = save(tmp_path / "x" / name, noise)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{name}: Cannot read it"):
        ImageFolder(tmp_path)()


def test_limits_and_folders_of_another_layout(tmp_path):
    save(tmp_path / "x/a.png")
    with pytest.raises(UserError, match=r"a\.png: It has 8 pixels, past max_pixels=7"):
        ImageFolder(tmp_path, max_pixels=7)()
    with pytest.raises(UserError, match="24 bytes or more, past max_bytes=23"):
        ImageFolder(tmp_path, max_bytes=23)()
    with pytest.raises(UserError, match="Expected a folder for each class"):
        ImageFolder(tmp_path / "x")()
    save(tmp_path / "x/b.tif", Image.new("F", (4, 2)))
    with pytest.raises(UserError, match=r"b\.tif: Its 32-bit or signed pixels"):
        ImageFolder(tmp_path)()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_a_sensor_of_12_bits_is_not_darkened_in_silence(tmp_path, name, caplog):
    save(tmp_path / "x" / name, Image.fromarray(np.uint16([[0, 2000, 4095]])))
    assert ImageFolder(tmp_path, channels=1, bits=12)()["image"].ravel().tolist() == [0, 125, 255]
    assert ImageFolder(tmp_path, channels=1, bits=16)()["image"].ravel().tolist() == [0, 7, 15]
    assert not caplog.text
    ImageFolder(tmp_path)()
    assert f"{name}, becomes 15 of 255. Set bits" in caplog.text
    with pytest.raises(UserError, match=f"{name}: It has a pixel of 4095, which does not fit"):
        ImageFolder(tmp_path, bits=10)()


def deep_colour_png(pixel):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0" + pixel), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    ("name", "encode"), [("a.png", deep_colour_png), ("a.ppm", b"P6 1 1 65535\n".__add__)]
)
def test_nor_are_16_bit_colours(tmp_path, name, encode, caplog):
    save(tmp_path / "x" / name).write_bytes(encode(struct.pack(">3H", 0, 2056, 4112)))
    assert ImageFolder(tmp_path)()["image"].ravel().tolist() == [0, 8, 16]
    assert "becomes 16 of 255" in caplog.text
    with pytest.raises(UserError, match="bits=12 needs grey images"):
        ImageFolder(tmp_path, bits=12)()


def test_bits_without_an_effect_or_out_of_range(tmp_path, caplog):
    save(tmp_path / "x/a.png")
    ImageFolder(tmp_path, bits=12)()
    assert "bits=12 has no effect" in caplog.text
    with pytest.raises(UserError, match=r"ImageFolder\.bits"):
        ImageFolder(tmp_path, bits=17)


def fill(root, tops, below):
    for top, name in itertools.product(tops.split(), below.split()):
        save(root / top / name / "a.png")


@pytest.mark.parametrize("tops", ["train test", "Training val2017 test", "seg_train seg_test"])
def test_split_folders_are_not_taken_for_classes(tmp_path, tops, caplog):
    fill(tmp_path, tops, "cat dog")
    with pytest.raises(UserError, match=r"look like splits, not classes. .* set classes=\["):
        ImageFolder(tmp_path)()
    assert len(ImageFolder(tmp_path, classes=tops.split())()["label"]) == 2 * len(tops.split())
    assert not caplog.text


@pytest.mark.parametrize(
    ("tops", "below", "warning"),
    [
        ("train test", ".", "look like splits"),
        ("train test extra", "cat dog", "look like splits"),
        ("photos", "cat dog", "All images are in one class"),
        ("cat dog", "train test", "whose images are read together"),
        ("train car", "red blue", None),
        ("blood_test eye_test", "a b", None),
    ],
)
def test_folders_that_may_be_meant_so_are_read(tmp_path, tops, below, warning, caplog):
    fill(tmp_path, tops, below)
    assert set(ImageFolder(tmp_path)()["label"]) == set(range(len(tops.split())))
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_a_photo_is_turned_as_pillow_turns_it(tmp_path, name, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    path = save(tmp_path / "cat" / name, Image.frombytes("L", (3, 2), bytes(range(6))), exif=exif)
    with Image.open(path) as file:
        expected = np.asarray(ImageOps.exif_transpose(file))
    np.testing.assert_array_equal(ImageFolder(tmp_path, channels=1)[0]["image"][..., 0], expected)


def test_odd_exif_does_not_spoil_a_photo(tmp_path):
    """The first's resolution is text, which Pillow reads and cannot write."""
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    save(tmp_path / "cat/a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4))
    save(tmp_path / "cat/b.png", Image.new("RGB", (2, 4)), exif=b"Exif\0\0garbage!")
    assert ImageFolder(tmp_path)()["image"].shape == (2, 4, 2, 3)
