import pickle
import sys

import pytest
from etils import epath

from kauldron_lite import cli, kd
from kauldron_lite._errors import UserError
from kauldron_lite._paths import as_path
from kauldron_lite.launch._sweep import digest
from tests import toys
from tests.faults import kill_and_resume


def test_what_another_process_writes_and_deletes_is_seen_at_once(bucket, objects):
    folder = as_path(bucket) / "run"
    (folder / "a").write_text("first")
    assert [path.name for path in folder.iterdir()] == ["a"]
    assert not (folder / "b/c").exists()
    del objects["run/a"]
    objects["run/b/c"] = b"second", 1
    assert list(folder.iterdir()) == list(folder.glob("*")) == [folder / "b"]
    assert (folder / "b").is_dir() and (folder / "b/c").read_text() == "second"
    assert not (folder / "a").exists()


@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")  # As gcsfs does.
def test_files_and_folders_behave_as_local_ones(bucket, objects):
    folder = as_path(bucket) / "a b,c=1~é"
    objects[f"{folder.name}/old/"] = b"", 1  # As TensorFlow marks a folder.
    with (folder / "old/file").open("wb") as file:
        file.write(content := bytes(range(256)) * 2**15)
    assert list((folder / "old").iterdir()) == [folder / "old/file"]
    moved = (folder / "old").rename(folder / "new") / "file"
    with moved.open("rb") as file:
        assert file.read(5) + file.read() == content
    assert moved.stat().length == len(content) and not (folder / "old/file").exists()
    with pytest.raises(FileExistsError):
        moved.rename(folder / "new")
    folder.rmtree()
    assert not objects
    for act in (moved.read_bytes, moved.stat, moved.unlink, moved.rmtree, moved.iterdir):
        with pytest.raises(FileNotFoundError, match="new/file"):
            act()
    moved.unlink(missing_ok=True)
    moved.rmtree(missing_ok=True)


def test_an_append_is_refused_and_loses_nothing(bucket):
    with (path := as_path(bucket) / "log").open("w") as file:
        file.write("é")
    with pytest.raises(OSError, match=r"cannot append: 'gs://.*/log'"):
        path.open("a")
    assert path.read_bytes() == "é".encode()


def test_a_path_keeps_its_kind_and_its_place(bucket):
    path = as_path(f"{bucket}/run")
    for same in (epath.Path(path), pickle.loads(pickle.dumps(path)), (path / "a").parent.resolve()):
        assert (type(same), str(same)) == (type(path), f"{bucket}/run")


@pytest.mark.parametrize(("status", "reason"), [(401, "Unauthorized"), (403, "Forbidden")])
def test_a_bucket_that_refuses_is_named_before_training(server, bucket, status, reason):
    server.on_request = lambda *_: status
    with pytest.raises(UserError, match=f"workdir {bucket}/run: .*{reason}"):
        toys.trainer(workdir=f"{bucket}/run").train()


@pytest.mark.parametrize("command", ["train", "compare", "export"])
def test_a_command_names_a_bucket_that_refuses(server, bucket, command, capsys, tmp_path):
    server.on_request = lambda *_: 403
    flags = {
        "train": [f"--cfg={kill_and_resume.CONFIG}", f"--cfg.workdir={bucket}/run"],
        "compare": [f"{bucket}/run"],
        "export": [f"{bucket}/run", f"--out={tmp_path}/model"],
    }
    assert cli.main([command, *flags[command]]) == 1
    error = capsys.readouterr().err
    assert "Forbidden" in error and f"{bucket}/run" in error


@pytest.mark.usefixtures("server")
def test_a_bucket_that_does_not_exist_is_not_made():
    with pytest.raises(UserError, match=r"workdir gs://absent/run: .*No such bucket"):
        toys.trainer(workdir="gs://absent/run").train()


@pytest.mark.parametrize("scheme", ["s3", "az", "hf"])
def test_other_stores_are_refused_before_training(scheme, capsys):
    workdir, refusal = f"{scheme}://bucket/run", "cannot be a workdir"
    with pytest.raises(UserError, match=refusal):
        toys.trainer(workdir=workdir).train()
    with pytest.raises(UserError, match=refusal):
        kd.ckpts.Checkpointer(workdir=workdir).save({}, step=1)
    with pytest.raises(UserError, match=refusal):
        kd.train.Trainer.eval_only(aux={"workdir": workdir}, evals={}).train()
    flags = [f"--cfg={kill_and_resume.CONFIG}", f"--cfg.workdir={workdir}", "--dry_run"]
    assert cli.main(["launch", *flags]) != 0
    assert refusal in capsys.readouterr().err


@pytest.mark.parametrize("workdir", ["gcs://b/run", "gs://", "gs://b/run[1]", "gs://b/run#2"])
def test_a_url_that_would_be_misread_is_refused(workdir):
    with pytest.raises(UserError, match=r"Cannot use gc?s://"):
        toys.trainer(workdir=workdir)


def test_a_missing_gcsfs_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match=r"'gcsfs'. Run: pip install '.*\[gcs\]'"):
        toys.trainer(workdir="gs://bucket/run")


def test_a_bucket_has_one_job_name_from_any_folder(bucket, tmp_path, monkeypatch, capsys):
    flags = [f"--cfg={kill_and_resume.CONFIG}", f"--cfg.workdir={bucket}/run"]
    command = ["launch", *flags, "--slurm", "--dry_run"]
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        assert cli.main(command) == 0
        assert f"--job-name=run~{digest(f'{bucket}/run')} " in capsys.readouterr().out
    assert cli.main([*command, f"--slurm_logs={bucket}/logs"]) != 0
    assert f"Slurm cannot write to {bucket}/logs" in capsys.readouterr().err
