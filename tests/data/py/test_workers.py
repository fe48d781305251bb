"""Worker processes, on their own and under `kauldron-lite train`."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError

CONFIG = pathlib.Path(__file__).with_name("run_config.py")


def test_workers_give_the_same_batches_and_pass_their_errors_on():
    def describe(example):
        jax.config.update("jax_num_cpu_devices", 2 + example["x"])  # Fails once devices exist.
        if example["x"] == 6:
            raise KeyError("unreadable")
        if example["x"] == 8:
            os._exit(3)
        return example | {"pid": os.getpid(), "place": os.environ.get("PLACE", "")}

    ds = kd.data.py.DataSource(
        [{"x": x, "image": np.arange(9).reshape(3, 3, 1)} for x in range(10)],
        shuffle=False,
        batch_size=2,
        seed=0,
        num_workers=2,
        worker_init_fn=lambda *place: os.environ.update(PLACE=str(place)),
        transforms=[kd.data.RandomCrop(key="image", shape=(2, 2, 1)), describe],
    )
    here = ds.replace(num_workers=0, transforms=ds.transforms[:1])
    batches = iter(ds)
    for expected, place in zip(here.take(2), ["(0, 2)", "(1, 2)"], strict=True):
        batch = next(batches)
        np.testing.assert_array_equal(batch["image"], expected["image"])
        assert os.getpid() not in batch["pid"]
        assert batch["place"].tolist() == [place] * 2
    with pytest.raises(KeyError, match="unreadable") as error:
        list(batches)
    assert "in describe" in str(error.value.__cause__)
    with pytest.raises(RuntimeError, match="A data worker died"):
        next(ds.iter_from(4))


def start(case, workdir, reads, **env):
    reads.mkdir()
    command = ["-m", "kauldron_lite.main", f"--cfg={CONFIG}:{case}", f"--cfg.workdir={workdir}"]
    env |= {"READS": str(reads), "PYTHONPATH": str(CONFIG.parents[3]), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *command], env=os.environ | env, **pipes)


def finish(process):
    """The output. The workers share its pipe, so this fails if one outlives the trainer."""
    with process:
        try:
            return process.communicate(timeout=240)[0]
        finally:
            process.kill()


def workers_reads(folder, trainer_pid):
    files = [path for path in folder.iterdir() if path.name != str(trainer_pid)]
    return {int(path.name): [*map(int, path.read_text("utf-8").split())] for path in files}


def losses(workdir):
    lines = (workdir / "train" / "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line)["losses/total"] for line in lines]


@pytest.mark.skipif(os.name != "posix", reason="Needs SIGKILL.")
def test_a_killed_run_resumes_bit_for_bit_with_another_worker_count(tmp_path, monkeypatch, capsys):
    killed = start("kill", tmp_path / "run", tmp_path / "first", WORKERS="2", KILL="yes")
    output = finish(killed)
    assert killed.returncode == -signal.SIGKILL, output
    assert len(workers_reads(tmp_path / "first", killed.pid)) == 2

    def trainer_here(name, workers):
        (reads := tmp_path / f"{workers} workers").mkdir()
        monkeypatch.setenv("READS", str(reads))
        monkeypatch.setenv("WORKERS", str(workers))
        cfg = kd.konfig.ConfigFile(f"{CONFIG}:kill").build({"workdir": str(tmp_path / name)})
        return kd.konfig.resolve(cfg)

    monkeypatch.setattr(sys, "path", [*sys.path])
    trainer_here("run", workers=1).train()
    assert "Resuming from step" in capsys.readouterr().out
    (reads,) = workers_reads(tmp_path / "1 workers", os.getpid()).values()
    assert len(reads) <= 7 * 40  # The 30 steps take ten epochs, and three were done.

    unbroken, _ = (trainer := trainer_here("unbroken", workers=0)).train()
    state = kd.ckpts.Checkpointer(workdir=tmp_path / "run").restore(trainer.state_specs)
    jax.tree.map(np.testing.assert_array_equal, state, unbroken)
    assert losses(tmp_path / "run") == losses(tmp_path / "unbroken")
    assert len(losses(tmp_path / "run")) == 30


def test_two_hosts_see_each_example_once_an_epoch(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"KAULDRON_LITE_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
    env |= {"KAULDRON_LITE_NUM_PROCESSES": "2", "KAULDRON_LITE_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        hosts = {}
        for n in "01":
            hosts[n] = start(
                "hosts", tmp_path / "run", tmp_path / n, KAULDRON_LITE_PROCESS_ID=n, **env
            )
            stack.callback(hosts[n].kill)
        outputs = [finish(host) for host in hosts.values()]
    if "CPU collectives would listen" in outputs[0]:
        pytest.skip("This machine's name is not on loopback.")
    assert [host.returncode for host in hosts.values()] == [0, 0], outputs
    (first,), (second,) = (workers_reads(tmp_path / n, hosts[n].pid).values() for n in hosts)
    assert len(first) == len(second) == 40
    assert sorted(first[:20] + second[:20]) == sorted(first[20:] + second[20:]) == [*range(40)]
    assert len(losses(tmp_path / "run")) == 10
    assert all("Uneven shards give 3 and 3 batches." in output for output in outputs)


def test_a_resume_refuses_a_source_of_another_length(tmp_path):
    def train(count, steps):
        source = [{"x": np.ones(3)}] * count
        kd.train.Trainer(
            workdir=tmp_path,
            num_train_steps=steps,
            train_ds=kd.data.py.DataSource(source, shuffle=True, batch_size=8, num_workers=0),
            model=kd.nn.FlatAutoencoder(inputs="batch.x", encoder=nn.Dense(2), decoder=nn.Dense(3)),
            train_losses={"l2": kd.losses.L2(preds="preds.x", targets="batch.x")},
            optimizer=optax.sgd(0.1),
        ).train()

    train(16, steps=1)
    with pytest.raises(UserError, match="has 17 examples, but had 16"):
        train(17, steps=2)
