import os
import shutil

import numpy as np
import pytest
from PIL import Image

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders import ImageFolder, Split
from tests import toys


@pytest.fixture
def folder(tmp_path):
    """Twelve images, each in the grey of its number."""
    for number in range(12):
        (path := tmp_path / "pets" / ("cat" if number < 8 else "dog")).mkdir(
            exist_ok=True, parents=True
        )
        Image.new("L", (4 + number, 4), number).save(path / f"{number:02}.png")
    return ImageFolder(tmp_path / "pets", size=(2, 2), channels=1)


def stream(source, **fields):
    fields = {"batch_size": 4, "shuffle": False, "num_workers": 0, "seed": 0} | fields
    return kd.data.py.DataSource(source, **fields)


def greys(batches):
    return [int(x) for batch in batches for x in batch["image"][:, 0, 0, 0]]


def test_a_streamed_part_has_the_images_and_classes_of_a_loaded_one(folder):
    part = Split(loader=folder, split="train", fraction=0.25, stratify="label")
    ds = stream(part, batch_size=9)
    toys.assert_same_bits(next(iter(ds)), part())
    assert ds.classes_by_field() == {"label": ["cat", "dog"]}


def test_a_class_too_small_to_stratify_is_named(folder):
    (folder.path / "emu").mkdir()
    (folder.path / "dog/11.png").rename(folder.path / "emu/11.png")
    with pytest.raises(UserError, match=r"only one of \['emu'\]"):
        len(Split(loader=folder, split="train", stratify="label"))


def test_a_damaged_image_is_named_once_and_replaced_only_in_training(folder, caplog):
    (damaged := folder.path / "cat/03.png").write_bytes(damaged.read_bytes()[:45])
    ds = stream(folder, num_epochs=2)
    assert greys(ds) == [0, 1, 2, 4, *range(4, 12)] * 2
    assert greys(ds.one_pass()) == [0, 1, 2, *range(4, 12)]
    replaced, left_out = caplog.messages
    assert replaced.startswith(f"{damaged}: Cannot read it") and "takes its place" in replaced
    assert left_out.startswith(f"{damaged}: Cannot read it") and "left out" in left_out


@pytest.mark.filterwarnings("ignore")
def test_a_file_with_any_header_byte_changed_is_read_or_left_out(tmp_path, caplog):
    (folder := tmp_path / "cat").mkdir()
    Image.new("RGB", (4, 4)).save(folder / "sound.tif")
    sound = (folder / "sound.tif").read_bytes()
    for place in range(140):
        (folder / f"{place}.tif").write_bytes(sound[:place] + b"\2" + sound[place + 1 :])
    read = greys(stream(ImageFolder(tmp_path, size=(2, 2), max_pixels=10**4)).one_pass())
    assert len(read) + caplog.text.count("It is left out") == 141


def test_a_folder_that_is_all_damaged_or_gone_is_an_error(folder):
    for path in folder.path.rglob("*.png"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"100 examples in a row are unreadable.*00\.png"):
        next(iter(stream(folder)))
    shutil.rmtree(folder.path)
    with pytest.raises(UserError, match=r"00\.png: Cannot read it: No such file"):
        list(stream(folder).one_pass())


@pytest.mark.skipif(os.name != "posix", reason="Windows lets few users make links.")
def test_a_link_to_nothing_is_refused_before_its_turn(folder):
    (folder.path / "dog/98.png").symlink_to("11.png")
    assert len(ImageFolder(folder.path)) == 13
    (folder.path / "dog/99.png").symlink_to("gone.png")
    with pytest.raises(UserError, match=r"99\.png is a link to a file that does not exist"):
        next(iter(stream(folder)))


def test_workers_and_a_resume_train_alike_past_a_damaged_image(folder, tmp_path, caplog):
    (folder.path / "dog/09.png").write_text("<html>Not found</html>")

    def trainer(workers, **fields):
        flatten = [lambda batch, key: {"x": batch["image"][:, 0, 0, 0] / 1}]
        ds = stream(folder, shuffle=True, balance="label", batch_transforms=flatten)
        ds = ds.replace(num_workers=workers)
        return toys.scalar_trainer([0], train_ds=ds, num_train_steps=7, **fields)

    resumed = {"workdir": tmp_path / "run", "checkpointer": kd.ckpts.Checkpointer()}
    trainer(0, stop_after_steps=4, **resumed).train()
    state, _ = trainer(1, **resumed).train()
    batches = trainer(0).train_ds.take(7)
    assert state.params["w"] == 1 - sum(np.mean(batch["x"]) for batch in batches)
    assert "09.png: Cannot read it" in caplog.text
