import errno
import json
import math
import os
import signal
import stat

import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite.writers import JsonlWriter, _files, read_rows


@pytest.fixture
def writer(tmp_path):
    return JsonlWriter(workdir=tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train" / "metrics.jsonl"


def steps(path):
    return [row["step"] for row in read_rows(path.parent)]


def test_a_row_is_visible_with_no_flush(writer, path):
    writer.write_scalars(100, {"losses/total": 0.31})
    assert path.read_text() == '{"step": 100, "losses/total": 0.31}\n'


@pytest.mark.parametrize("remembered", [3, 4096])
def test_rows_come_in_any_order(remembered, tmp_path, path, monkeypatch):
    monkeypatch.setattr(_files, "_RECENT_RECORDS", remembered)
    writer, expected, rng = JsonlWriter(workdir=tmp_path), {}, np.random.default_rng(0)
    for newest in range(60):
        step, row = max(newest - int(rng.integers(8)), 0), {"ab"[newest % 2]: 10 ** (newest % 7)}
        writer.write_scalars(step, row)
        expected[step] = expected.get(step, {"step": step}) | row
        assert read_rows(path.parent) == [expected[step] for step in sorted(expected)]


def test_a_late_row_rewrites_only_the_end_of_the_file(writer, path):
    for step in (1, 2, 3):
        writer.write_scalars(step, {"a": step})
    before = path.stat()
    writer.write_scalars(2, {"b": 0})
    assert os.path.samestat(path.stat(), before)


def test_a_step_that_stands_twice_is_not_written_over(writer, path):
    path.parent.mkdir()
    path.write_text('{"step": 1, "long": 12345}\n{"step": 1, "a": 1}\n')
    writer.write_scalars(1, {"b": 2})
    assert read_rows(path.parent) == [{"step": 1, "long": 12345}, {"step": 1, "a": 1, "b": 2}]


def test_numbers_are_exact(writer, path):
    big = 2**62 + 1
    row = {"a": big, "b": np.int64(big), "c": jnp.bfloat16(0.5), "d": True, "e": np.float64(0.1)}
    writer.write_scalars(jnp.array(1), row)
    expected = f'{{"step": 1, "a": {big}, "b": {big}, "c": 0.5, "d": 1, "e": 0.1}}\n'
    assert path.read_text() == expected


def test_non_finite_values_are_strings_in_the_file_and_floats_when_read(writer, path):
    writer.write_scalars(1, {"a": math.nan, "b": math.inf})
    writer.write_scalars(1, {"c": -math.inf})
    assert json.loads(path.read_text()) == {
        "step": 1,
        "a": "NaN",
        "b": "Infinity",
        "c": "-Infinity",
    }
    expected = {"step": 1, "a": math.nan, "b": math.inf, "c": -math.inf}
    np.testing.assert_equal(read_rows(path.parent), [expected])


def test_calls_for_one_step_merge_across_copies_and_closes(writer, path):
    writer.write_scalars(1, {"a": 0.123456789})
    writer.replace().write_scalars(1, {"b": 2})
    writer.write_scalars(1, {"a": 1})
    writer.close()
    writer.write_scalars(1, {"c": 3})
    writer.write_scalars(2, {"a": 4})
    assert read_rows(path.parent) == [{"step": 1, "a": 1, "b": 2, "c": 3}, {"step": 2, "a": 4}]


def test_an_earlier_step_goes_in_its_place(writer, path):
    for step, tag in [(1, "a"), (5, "a"), (3, "a"), (1, "b"), (6, "a")]:
        writer.write_scalars(step, {tag: 0})
    assert steps(path) == [1, 3, 5, 6]
    assert read_rows(path.parent)[0] == {"step": 1, "a": 0, "b": 0}


def test_a_kill_at_any_byte_leaves_each_step_once(writer, path):
    for step in (1, 2, 3):
        writer.write_scalars(step, {"a": step})
    writer.close()
    whole = path.read_bytes()
    for size in range(whole.index(b"\n"), len(whole)):
        path.write_bytes(whole[:size])
        last = whole[:size].count(b"}")
        assert writer.last_step() == last
        assert steps(path) == list(range(1, last + 1))
        for step in range(last + 1, 4):
            writer.write_scalars(step, {"a": step})
        writer.rewind(3)
        assert path.read_bytes() == whole


def test_rewind(writer, path):
    for step in (0, 10, 20):
        writer.write_scalars(step, {"a": step})
    writer.rewind(15)
    assert steps(path) == [0, 10]
    writer.rewind(-1)
    assert steps(path) == []
    assert writer.last_step() is None


@pytest.mark.parametrize("damage", [b"\0\0\0", b'{"step": 2, "a"', b"[2]", b"\xff", b""])
def test_a_damaged_line_fails_a_reader_but_not_a_resume(writer, path, damage, caplog):
    path.parent.mkdir()
    path.write_bytes(b'{"step": 1}\n' + damage + b'\n{"step": 3}\n')
    with pytest.raises(UserError, match=r"Line 2 of .*metrics.jsonl"):
        read_rows(path.parent)
    writer.rewind(3)
    assert steps(path) == [1, 3]
    assert "damaged line 2" in caplog.text


def test_a_failed_rewind_leaves_the_file_whole(writer, path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in (1, 2):
        writer.write_scalars(step, {})
    writer.close()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        writer.rewind(1)
    assert steps(path) == [1, 2]


@pytest.mark.parametrize("step", [1, 2], ids=["merged", "appended"])
def test_a_write_that_fits_only_in_part_raises_and_changes_nothing(writer, path, step):
    resource = pytest.importorskip("resource")
    writer.write_scalars(1, {"a": 1})
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(OSError, match=r"metrics\.jsonl"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 3, limits[1]))
        try:
            writer.write_scalars(step, {"b": 2})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    writer.write_scalars(3, {"a": 3})
    assert steps(path) == [1, 3]


@pytest.mark.parametrize("row", [{"step": 1}, {3: 1}, {"a": "text"}, {"a": np.ones(2)}])
def test_bad_rows_are_refused(writer, path, row):
    with pytest.raises(UserError, match=repr(next(iter(row)))):
        writer.write_scalars(1, row)
    assert not path.exists()


def test_a_mount_that_cannot_sync_a_folder_is_written_to(writer, path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_files_only)
    for step in (1, 2):
        writer.write_scalars(step, {})
    writer.rewind(1)
    assert steps(path) == [1]
