import contextlib
import errno
import json
import os
import pathlib
import shutil
import tempfile
import zlib

import numpy as np
import pytest

from kauldron_lite.checkpoints import (
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    _orbax,
    _reading,
    _store,
)


def files_in(folder):
    return sorted(path for path in pathlib.Path(folder).rglob("*") if path.is_file())


def names_in(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def largest_array_file(folder):
    return max(pathlib.Path(folder).glob("arrays_*/**/d/*"), key=lambda file: file.stat().st_size)


@pytest.fixture(params=["file system", "object store"])
def either_store(request, monkeypatch):
    """Runs a test again with the steps that are taken where folders cannot be renamed."""
    monkeypatch.setattr(_store, "is_remote", lambda _: request.param == "object store")


def test_a_flipped_bit_a_cut_and_a_loss_are_found_in_every_file(saved, state_at):
    ckpt, state, random = saved(1), state_at(0), np.random.default_rng(0)
    files = files_in(ckpt.path(1))
    assert len(files) >= 5
    for file in files:
        content = file.read_bytes()
        versions = [content[:-1], b"", None]
        for position in random.integers(len(content), size=8):
            versions.append(flipped := bytearray(content))
            flipped[position] ^= 1 << random.integers(8)
        for version in versions:
            file.unlink() if version is None else file.write_bytes(version)
            with pytest.raises(DamagedCheckpointError, match=file.name):
                ckpt.restore(state, step=1)
        file.write_bytes(content)
    assert ckpt.restore(state).step == 1


def test_a_flipped_bit_in_the_version_is_damage(saved, state_at):
    ckpt = saved(1)
    manifest = ckpt.path(1) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(DamagedCheckpointError):
        ckpt.restore(state_at(0))


def test_resume_sets_damaged_steps_aside_and_takes_the_one_before(
    tmp_path, saved, state_at, caplog
):
    ckpt = saved(1, 2, 3)
    largest_array_file(ckpt.path(2)).write_bytes(b"cut")
    (ckpt.path(3) / "manifest.json").write_text("")
    ckpt.path(4).mkdir()
    assert ckpt.latest_step == 3
    before = len(files_in(tmp_path))
    state, progress = ckpt.resume(state_at(0))
    assert (state.step, progress, ckpt.all_steps) == (1, {"at": 1}, [1])
    assert caplog.text.count("It has been set aside as damaged_") == 3
    assert len(files_in(tmp_path)) == before
    assert saved(2).all_steps == [1, 2]


def test_a_run_with_no_sound_checkpoint_never_restarts_from_zero(saved, state_at):
    ckpt = saved(1)
    largest_array_file(ckpt.path(1)).unlink()
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match=r"No checkpoint in .* is valid"):
            ckpt.resume(state_at(0))
    with pytest.raises(MissingCheckpointError):
        ckpt.restore(state_at(0), noop_if_missing=True)


def test_a_folder_under_another_steps_name_is_not_taken_for_it(saved, state_at):
    ckpt = saved(1)
    shutil.copytree(ckpt.path(1), ckpt.path(2))
    with pytest.raises(DamagedCheckpointError, match="ckpt_2 holds step 1"):
        ckpt.restore(state_at(0))


def test_a_newer_format_is_neither_set_aside_nor_deleted(saved, state_at):
    ckpt, fields = saved(1, 2), {"version": 3, "new": "layout"}
    fields["crc32"] = zlib.crc32(json.dumps(fields).encode())
    (ckpt.path(2) / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        ckpt.resume(state_at(0))
    assert saved(3, max_to_keep=1).all_steps == [2, 3]


def test_an_input_output_error_is_not_damage(saved, state_at, monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    ckpt = saved(1, 2)
    monkeypatch.setattr(_reading, "checksum", fail)
    with pytest.raises(CheckpointError, match=r"Could not read .*ckpt_2: .*Input/output error"):
        ckpt.resume(state_at(0))
    assert ckpt.all_steps == [1, 2]


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize(("module", "stage"), [(_reading, "checksum"), (_orbax, "read")])
@pytest.mark.parametrize("step", [1, 2], ids=["replaced", "rotated away"])
def test_deletion_under_a_reader(saved, state_at, monkeypatch, module, stage, step):
    writer, original = saved(1, max_to_keep=1), getattr(module, stage)

    def after_a_save(*args):
        with writer:
            writer.save(state_at(2), step=step, force=True)
        return original(*args)

    monkeypatch.setattr(module, stage, after_a_save)
    with pytest.raises(MissingCheckpointError, match="ckpt_1"):
        writer.replace().restore(state_at(0))


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "rotating"])
def test_a_kill_between_any_two_changes_loses_nothing(tmp_path, saved, state_at, monkeypatch, step):
    """A copy of the workdir, made before each change to it, is what a kill there would leave."""
    ckpt, copies = saved(1, workdir=tmp_path / "run", max_to_keep=1), []

    def after_a_copy(change):
        def wrapped(*args, **kwargs):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
            return change(*args, **kwargs)

        return wrapped

    with monkeypatch.context() as patch, ckpt:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        patch.setattr(_store, "_walk", after_a_copy(_store._walk))
        ckpt.save(state_at(2), step=step, force=True)

    found = []
    for workdir in copies:
        ckpt, files = Checkpointer(workdir=workdir), files_in(workdir)
        found.append(int(ckpt.restore(state_at(0)).step))
        assert files_in(workdir) == files
        assert ckpt.resume(state_at(0))[0].step == found[-1]
        assert names_in(workdir) == [f"ckpt_{step}" for step in ckpt.all_steps]
        assert all(len(list(ckpt.path(step).iterdir())) == 2 for step in ckpt.all_steps)
    assert found == sorted(found)
    assert set(found) == {1, 2}


def test_everything_is_flushed_before_the_step_appears(saved, monkeypatch, tmp_path):
    early, late, fsync = set(), set(), os.fsync

    def record(descriptor):
        (late if "ckpt_1" in names_in(tmp_path) else early).add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    folder = pathlib.Path(saved(1).path(1))
    assert {path.stat().st_ino for path in [folder, *folder.rglob("*")]} <= early
    assert folder.parent.stat().st_ino in late


def test_a_second_writer_cannot_overwrite_a_step(tmp_path, saved, state_at, monkeypatch):
    other, finalize = saved(1, workdir=tmp_path / "other"), _orbax.finalize
    ckpt = Checkpointer(workdir=tmp_path)

    def after_the_other_writer(folder):
        shutil.copytree(other.path(1), ckpt.path(1))
        finalize(folder)

    monkeypatch.setattr(_orbax, "finalize", after_the_other_writer)
    ckpt.save(state_at(9), step=1)
    with pytest.raises(CheckpointError, match="already exists"):
        ckpt.save(state_at(2), step=2)
    assert (ckpt.restore(state_at(0)).step, names_in(tmp_path)) == (1, ["ckpt_1"])


@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "new"])
def test_a_full_file_system(disk, saved, state_at, step):
    ckpt = saved(1, workdir=disk, max_to_keep=1)
    files = files_in(disk)
    assert ckpt.poll() == [1]
    large = state_at(2).replace(params=np.random.default_rng(0).random(2**18))
    ckpt.save(large, step=step, force=True)
    with pytest.raises(CheckpointError, match=f"Could not save .*ckpt_{step}: .*No space left"):
        while not ckpt.poll():
            pass
    assert ckpt.resume(state_at(0))[0].step == 1
    assert (files_in(disk), names_in(disk)) == (files, ["ckpt_1"])
    assert saved(2, workdir=disk).all_steps == [1, 2]


@contextlib.contextmanager
def bound_by_permissions():
    """Root ignores permissions, and so becomes an ordinary user for a moment."""
    user = os.geteuid()
    try:
        os.seteuid(user or 65534)
    except OSError:
        pytest.skip("cannot give up root")
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_folder_and_an_unreadable_file(saved, state_at):
    with tempfile.TemporaryDirectory() as name:
        workdir, state = pathlib.Path(name), state_at(2)
        ckpt = saved(1, workdir=workdir)
        largest_array_file(ckpt.path(1)).chmod(0)
        for folder in (workdir, workdir / "checkpoints"):
            folder.chmod(0o555)
        with bound_by_permissions():
            with pytest.raises(CheckpointError, match=r"Could not save .*ckpt_2: .*Permission"):
                ckpt.save(state, step=2)
            with pytest.raises(CheckpointError, match=r"Could not read .*ckpt_1: .*Permission"):
                ckpt.resume(state)
        assert names_in(workdir) == ["ckpt_1"]
