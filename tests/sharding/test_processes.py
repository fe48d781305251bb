"""Two processes on loopback, with two CPU devices each."""

import contextlib
import ipaddress
import json
import os
import pathlib
import runpy
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from kauldron_lite import sharding
from kauldron_lite._errors import UserError

WORKER = pathlib.Path(__file__).with_name("worker.py")


def run_two(*args, script=WORKER):
    with contextlib.ExitStack() as stack:
        dead_proxy = stack.enter_context(socket.socket())
        dead_proxy.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        env = os.environ | {
            "PYTHONPATH": str(WORKER.parents[2]),
            "JAX_PLATFORMS": "cpu",
            "KAULDRON_LITE_COORDINATOR": f"127.0.0.1:{port}",
            "KAULDRON_LITE_NUM_PROCESSES": "2",
            "KAULDRON_LITE_CPU_DEVICES": "2",
            "grpc_proxy": f"http://127.0.0.1:{dead_proxy.getsockname()[1]}",
        }
        processes = []
        for index in "01":
            process = subprocess.Popen(
                [sys.executable, script, *args],
                env=env | {"KAULDRON_LITE_PROCESS_ID": index},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    if "CPU collectives would listen" in outputs[0]:
        pytest.skip("This machine's name is not on loopback.")
    return [process.returncode for process in processes], outputs


@pytest.fixture(scope="module")
def found():
    statuses, outputs = run_two()
    assert statuses == [0, 0], outputs
    lines = [next(x for x in output.splitlines() if x.startswith("{")) for output in outputs]
    first, second = map(json.loads, lines)
    assert (first.pop("primary"), second.pop("primary")) == (True, False)
    first["addresses"] += second.pop("addresses")
    assert second.items() <= first.items()
    return first


def test_a_sigterm_to_one_becomes_a_vote_that_both_see(found):
    assert found["votes"] == [1, 1, 2**40 + 1, -5]


def test_shares_become_one_batch(found):
    assert [*found["batches"], found["device_put"]] == [list(range(8))] * 3
    assert found["key"] == jax.random.key_data(jax.random.key(7)).tolist()


def test_two_processes_train_like_one(found):
    alone = runpy.run_path(WORKER)["weights_after_training"](sharding.ShardingStrategy(devices=1))
    np.testing.assert_allclose(found["weights"], alone, atol=1e-6)


def test_evaluation_sees_each_example_once_and_shards_what_it_can(found):
    assert found["uneven"] == found["first is empty"] == [[[0, 0, 0, 4], True]]
    assert found["both are empty"] == []
    assert found["prime"] == [
        [[0, 1, 7, 8], True],
        [[2, 3, 9], False],
        [[4, 5], False],
        [[6, 10], False],
    ]
    assert found["model axis across hosts"] == [[[1, 2, 3, 4], False]]


def test_shares_that_cannot_be_joined_are_refused(found):
    assert "only the axis that splits it may span processes" in found["refused layout"]
    assert "may differ only in length" in found["refused shapes"]


def test_every_socket_is_on_loopback(found):
    addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in found["addresses"]]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


def test_an_exception_in_one_ends_both():
    statuses, outputs = run_two("raise", "1")
    assert statuses[0] != 0
    assert statuses[1] == 1
    assert "The data ran away." in outputs[1]


@pytest.mark.skipif(sys.platform == "win32", reason="There is no SIGKILL.")
def test_killing_the_coordinator_ends_the_other():
    statuses, _ = run_two("SIGKILL", "0")
    assert statuses[0] == -signal.SIGKILL
    assert statuses[1] != 0


def test_one_process_needs_no_setup_and_no_device(monkeypatch):
    for name in ("process_count", "process_index", "devices"):
        monkeypatch.delattr(jax, name)
    sharding.initialize_from_environment()
    sharding.barrier("alone")
    assert sharding.is_primary()
    assert sharding.all_reduce_max([True, 2**40, -1]) == [1, 2**40, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"NUM_PROCESSES": ""}, "also set KAULDRON_LITE_NUM_PROCESSES"),
        ({"COORDINATOR": "127.0.0.1"}, "must be host:port"),
        ({"NUM_PROCESSES": "two"}, "NUM_PROCESSES must be a whole number"),
        ({"PROCESS_ID": "2"}, "must be below the 2 processes"),
        ({}, r"CPU collectives would listen at .*192\.0\.2\.1"),
    ],
)
def test_a_bad_environment_is_refused_before_connecting(monkeypatch, changes, message):
    values = {"COORDINATOR": "127.0.0.1:1234", "NUM_PROCESSES": "2", "PROCESS_ID": "0"} | changes
    monkeypatch.setattr(os, "environ", {f"KAULDRON_LITE_{k}": v for k, v in values.items()})
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", ("192.0.2.1", 0))])
    monkeypatch.delattr(jax.distributed, "initialize")
    with pytest.raises(UserError, match=message):
        sharding.initialize_from_environment()
