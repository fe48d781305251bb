"""Files that were damaged between two launches."""

import json
import shutil

import pytest

from kauldron_lite import kd
from tests import toys
from tests.faults import runs
from tests.faults.kill_and_resume import logs


def largest_file(folder):
    return max(
        (x for x in folder.glob("arrays_*/**/*") if x.is_file()), key=lambda x: x.stat().st_size
    )


def flip_a_bit(folder):
    content = bytearray((file := largest_file(folder)).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(folder):
    (file := largest_file(folder)).write_bytes(file.read_bytes()[:-1])


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, empty])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(halfway, unbroken, damage, capsys):
    damage(halfway / "checkpoints/ckpt_8")
    rows_at_start = []
    spy = toys.callback(on_train_begin=lambda ctx: rows_at_start.extend(toys.steps(halfway)))
    assert unbroken.is_reached_by(runs.trainer(halfway, {"spy": spy}))
    (aside,) = halfway.glob("checkpoints/damaged_8_*")
    printed = capsys.readouterr().out
    assert "ckpt_8 is damaged" in printed and f"set aside as {aside.name}" in printed
    assert rows_at_start == [1, 2, 3, 4]


def test_with_no_sound_checkpoint_every_launch_is_an_error(halfway):
    flip_a_bit(halfway / "checkpoints/ckpt_4")
    empty(halfway / "checkpoints/ckpt_8")
    trainer = runs.trainer(halfway)
    for _ in range(2):
        with pytest.raises(kd.ckpts.DamagedCheckpointError, match=r"No checkpoint in .* is valid"):
            trainer.train()
    assert toys.steps(halfway) == list(range(1, 9))


def test_a_run_whose_checkpoints_were_removed_says_that_it_starts_again(halfway, unbroken, capsys):
    shutil.rmtree(halfway / "checkpoints")
    assert unbroken.is_reached_by(runs.trainer(halfway))
    assert "had reached step 8 but has no checkpoint" in capsys.readouterr().out


def test_cut_logs_and_damaged_notes_do_not_stop_a_resume(halfway, unbroken, capsys):
    with (halfway / "train/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "losses/total": 7.0}\n{"step": 10, "losses/to')
    (events,) = halfway.glob("train/events.*")
    events.write_bytes(events.read_bytes() + events.read_bytes()[:20])
    for name in ("status.json", "config.json", "element_spec.json"):
        (halfway / name).write_bytes(b'{"\xff')
    assert unbroken.is_reached_by(runs.trainer(halfway))
    assert logs(halfway) == logs(unbroken.workdir)
    assert "The old config.json cannot be compared" in capsys.readouterr().out
    assert json.loads((halfway / "config.json").read_text())["num_train_steps"] == 14


@pytest.mark.parametrize("content", [b'{"\xff', b"[1]", b'{"step": "x"}'])
def test_a_damaged_status_does_not_stop_a_new_run(tmp_path, content):
    (tmp_path / "status.json").write_bytes(content)
    runs.trainer(tmp_path, num_train_steps=0, evals={}).train()
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "finished"
