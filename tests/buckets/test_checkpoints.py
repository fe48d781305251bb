import pathlib
import socket
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite.checkpoints import (
    Checkpointer,
    CheckpointError,
    MissingCheckpointError,
    PartialKauldronLoader,
)
from kauldron_lite.checkpoints._store import Store
from tests import toys
from tests.checkpoints import test_frozen, test_loaders, test_processes

EXIT_AT_ONCE = """
import concurrent.futures, sys, threading, time
import jax.numpy as jnp, numpy as np
from kauldron_lite._paths import as_path
from kauldron_lite.checkpoints import Checkpointer

def tell_when_the_pools_are_closed(pool):
    try:
        while pool.submit(time.sleep, 0.01).result() is None:
            pass
    except RuntimeError:
        print("closed", flush=True)
    %s

pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(int).result()
%s
threading.Thread(target=tell_when_the_pools_are_closed, args=[pool]).start()
"""

SAVE_A_HALF = """
import sys
import jax, numpy as np

workdir, address, index = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from kauldron_lite.checkpoints import Checkpointer

sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))
whole = np.arange(4000, dtype=np.float32)
state = [jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)]
with Checkpointer(workdir=workdir) as ckpt:
    ckpt.save(state, step=1)
for shard in ckpt.resume(state)[0][0].addressable_shards:
    np.testing.assert_array_equal(shard.data, whole[shard.index])
"""


def state_at(step, host_arrays=1, device_arrays=1):
    on_host = [np.full(1000, step + index / 4) for index in range(host_arrays)]
    on_device = [jnp.asarray(np.full(1000, step, np.float32)) for _ in range(device_arrays)]
    return {"device": on_device, "host": on_host}


def saved(bucket, *steps, **options):
    with Checkpointer(workdir=bucket, **options) as ckpt:
        for step in steps:
            ckpt.save(state_at(step), step=step, force=True)
    return ckpt


def folders(objects):
    return sorted({name.split("/")[1] for name in objects})


def test_steps_are_saved_replaced_rotated_and_restored(bucket, objects, download):
    ckpt = saved(bucket, 1, 2, 3, 3, max_to_keep=2)
    assert (ckpt.all_steps, folders(objects)) == ([2, 3], ["ckpt_2", "ckpt_3"])
    assert len(list(ckpt.path(3).iterdir())) == 2
    for reader in (ckpt, Checkpointer(workdir=download())):
        toys.assert_same_bits(reader.restore(state_at(0)), state_at(3))
    with pytest.raises(MissingCheckpointError, match="ckpt_1"):
        ckpt.restore(state_at(0), step=1)


def test_resume_sets_damage_aside_and_removes_an_unfinished_save(bucket, objects, caplog):
    ckpt = saved(bucket, 1, 2, 3, 4, max_to_keep=None)
    del objects["checkpoints/ckpt_4/manifest.json"]
    del objects[lost := next(name for name in objects if "ckpt_3" in name and "/d/" in name)]
    objects[next(name for name in objects if "ckpt_2" in name and "/d/" in name)] = b"cut", 1
    toys.assert_same_bits(ckpt.resume(state_at(0))[0], state_at(1))
    assert [name[:9] for name in folders(objects)] == ["ckpt_1", "damaged_2", "damaged_3"]
    assert f"{lost.split('/', 2)[2]} is missing" in caplog.text


def test_frozen_weights_are_uploaded_once_and_rebuilt_only_if_damaged(server, bucket, objects):
    ckpt = test_frozen.started(bucket, 1, max_to_keep=1)
    first = {name: x for name, x in objects.items() if "/frozen/" in name}
    with ckpt:
        ckpt.save(test_frozen.state_at(2), step=2)
    assert folders(objects) == ["ckpt_2", "frozen"]
    assert {name: x for name, x in objects.items() if "/frozen/" in name} == first
    objects[max(first, key=lambda name: len(first[name][0]))] = b"cut", 1
    toys.assert_same_bits(test_frozen.resumed(bucket), test_frozen.state_at(2))
    server.on_request = lambda method, name: 403 if "/frozen/" in name and "/d/" in name else None
    with pytest.raises(CheckpointError, match=r"^Could not read .*frozen: .*Forbidden"):
        test_frozen.resumed(bucket, init=None)


def test_a_refused_read_is_not_damage(server, bucket, objects):
    ckpt = saved(bucket, 1)
    server.on_request = lambda method, name: 403 if "/d/" in name else None
    with pytest.raises(CheckpointError, match=r"Could not read .*ckpt_1: .*Forbidden"):
        ckpt.resume(state_at(0))
    assert folders(objects) == ["ckpt_1"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_manifest_that_cannot_be_seen_is_not_an_unfinished_save(server, bucket, objects, status):
    ckpt, before = saved(bucket, 1), dict(objects)
    server.on_request = lambda method, name: status if "manifest.json" in name else None
    with pytest.raises(OSError, match=r"ckpt_1/manifest\.json"):
        ckpt.resume(state_at(0))
    assert objects == before


def test_two_processes_each_upload_their_shards(bucket, objects):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [test_processes.start(SAVE_A_HALF, bucket, address, index) for index in (0, 1)]
    for _, errors, status in test_processes.finish(*processes):
        assert status == 0, errors
    assert any("ocdbt.process_1/d/" in name for name in objects)
    restored = Checkpointer(workdir=bucket).restore([np.zeros(4000, np.float32)])
    toys.assert_same_bits(restored, [np.arange(4000, dtype=np.float32)])


def test_weights_are_loaded_from_kauldrons_run_and_from_ours(bucket, objects):
    def load(run):
        loader = PartialKauldronLoader(workdir=run, new_to_old=test_loaders.EVERYTHING)
        return test_loaders.initialise(loader, test_loaders.new_state())

    for file in filter(pathlib.Path.is_file, (run := test_loaders.KAULDRON_RUN).rglob("*")):
        objects[f"theirs/{file.relative_to(run).as_posix()}"] = file.read_bytes(), 1
    with Checkpointer(workdir=f"{bucket}/ours") as ckpt:
        ckpt.save(load(f"{bucket}/theirs"), step=2)
    assert test_loaders.values_of(load(f"{bucket}/ours")) == test_loaders.VALUES


def test_a_name_that_a_url_would_escape(bucket, objects):
    ckpt = saved(f"{bucket}/a b,c=1~é%41+;", 1)
    toys.assert_same_bits(ckpt.restore(state_at(0)), state_at(1))
    assert {name.partition("/")[0] for name in objects} == {"a b,c=1~é%41+;"}


def test_the_arrays_on_devices_are_written_in_one_transaction(server, bucket):
    """So that a failure ends all their writes. Without one, shapes go first and values later."""
    requests = []
    server.on_request = lambda *request: requests.append(request)
    with Checkpointer(workdir=bucket) as ckpt:
        ckpt.save(state_at(1, host_arrays=0, device_arrays=20), step=1)
    commits = [method for method, name in requests if name.endswith("process_0/manifest.ocdbt")]
    assert commits.count("POST") == 1


@pytest.mark.parametrize(
    ("host_arrays", "allowed"), [(0, 0), (0, 1), (20, 0), (20, 1), (20, 2), (20, 3)]
)
def test_nothing_is_still_being_written_when_a_save_has_failed(
    server, bucket, objects, host_arrays, allowed, monkeypatch
):
    """One upload fails among many. None may come once the cleaning up has begun.

    How TensorStore batches writes depends on timing. Only two uploads are certain, and four with
    arrays on the host: a data file and a manifest for their shapes, and again for their values.
    """
    uploads, late, cleaning = iter(range(10**6)), [], threading.Event()

    def abandon(*args, abandon=Store.abandon):
        cleaning.set()
        abandon(*args)

    def on_request(method, name):
        if method == "POST" and "ckpt_1" in name and cleaning.is_set():
            late.append(name)
        return 403 if method == "POST" and "ocdbt" in name and next(uploads) == allowed else None

    monkeypatch.setattr(Store, "abandon", abandon)
    server.on_request, ckpt = on_request, Checkpointer(workdir=bucket)
    with pytest.raises(CheckpointError, match=r"Could not save .*ckpt_1: .*Forbidden"), ckpt:
        ckpt.save(state_at(1, host_arrays, device_arrays=20), step=1)
    saved(bucket, 2)
    assert cleaning.is_set()
    assert (late, folders(objects)) == ([], ["ckpt_2"])


def test_a_save_outlives_the_thread_pools_of_a_process_that_exits(server, bucket):
    """The arrays' uploads are held up until Python has closed its pools."""
    closed = threading.Event()
    server.on_request = lambda method, name: "ocdbt" in name and not closed.wait(300)
    save = "Checkpointer(workdir=sys.argv[1]).save([jnp.ones(3), np.ones(2)], step=1)"
    command = [sys.executable, "-c", EXIT_AT_ONCE % ("", save), bucket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        closed.set()
    assert (line, process.returncode) == ("closed\n", 0)
    restored = Checkpointer(workdir=bucket).restore([np.zeros(3, np.float32), np.zeros(2)])
    toys.assert_same_bits(restored, [np.ones(3, np.float32), np.ones(2)])


def test_a_host_can_be_looked_up_while_the_process_exits(bucket, objects):
    """A long save has to connect anew. Here, the first connection is that late."""
    script = EXIT_AT_ONCE % ("path.write_text('late')", "path = as_path(sys.argv[1]); _client()")
    script = f"from kauldron_lite._buckets import _client{script}"
    subprocess.run([sys.executable, "-c", script, f"{bucket}/file"], check=True)
    assert objects["file"][0] == b"late"
