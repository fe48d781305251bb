"""Compiles for devices that are not here. Each kind is skipped where its plugin is not installed.

`make gpu-compile` installs CUDA's, and runs the tests for an H100 and a T4.
"""

import importlib.util
import json
import os
import pathlib
import re

import jax
import numpy as np
import optax
import pytest

from kauldron_lite import inspect, kd, konfig
from kauldron_lite._errors import UserError
from kauldron_lite.inspect import _targets
from kauldron_lite.inspect._compiled import _FOR_AN_ABSENT_GPU
from tests import toys

DIGITS = pathlib.Path(__file__).parents[2] / "configs" / "digits.py"
TOKENS = np.arange(64 * 24, dtype=np.int32).reshape(64, 24) % 256
FSDP = kd.sharding.FSDPSharding(min_size_to_shard_mb=0.01)


def needing(package, *names):
    is_absent = importlib.util.find_spec(package) is None
    skip = pytest.mark.skipif(is_absent, reason=f"needs {package}")
    return [pytest.param(name, marks=skip) for name in names]


GPUS = needing("jax_cuda12_plugin", "h100", "t4")
FOURS = ["cpu:4", *needing("libtpu", "v5e:2x2"), *needing("jax_cuda12_plugin", "h100:4", "t4:4")]


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    for name in (*_targets._TPU_OFFLINE, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "TPU_LIBRARY_PATH"):
        monkeypatch.setenv(name, "")  # So that it is put back.
        monkeypatch.delenv(name)


def compiled(trainer, name):
    target = inspect.find_target(name)
    trainer = trainer.replace(sharding=target.adapt(trainer.sharding))
    trainer.check()
    return trainer, inspect.compile_step(trainer, target.capacity)


def small_gpt(precision="bfloat16", **fields):
    sizes = {"vocab_size": 256, "max_length": 24, "hidden_size": 64, "num_heads": 2}
    return toys.trainer(
        model=kd.nn.Gpt2(**sizes, num_layers=1, tokens="batch.x"),
        train_ds=toys.pipeline({"x": TOKENS, "label": TOKENS}, batch_size=64),
        train_metrics={},
        precision=precision,
        **{"sharding": kd.sharding.ShardingStrategy(params=FSDP)} | fields,
    )


def later_gathers(step):
    """Those outside the forward pass, which is where the weights are gathered, by name."""
    lines = [x for x in step.hlo.splitlines() if re.search(r" all-(gather|to-all)(-start)?\(", x)]
    assert lines, "FSDP gathers weights."
    names = ["".join(re.findall(r'op_name="(.*?)"', line)) for line in lines]
    return [name for name in names if "jvp(" not in name or "transpose(" in name]


@pytest.mark.parametrize("name", FOURS)
def test_the_digits_only_sum_their_gradients(name):
    trainer, step = compiled(konfig.resolve(konfig.ConfigFile(str(DIGITS)).build({})), name)
    assert trainer.sharding.device_mesh.size == 4
    assert step.fits
    assert step.memory["Weights"] == 4 * 9610
    assert step.memory["Optimizer state"] == pytest.approx(2 * 4 * 9610, abs=8)  # And counters.
    assert {x.kind for x in step.collectives} == {"all-reduce"}
    assert sum(x.size for x in step.collectives) == pytest.approx(4 * 9610, abs=64)  # And scalars.
    assert step.flops.total == 2 * 64 * (2 * 64 * 128 + 3 * 128 * 10)


@pytest.mark.parametrize("name", FOURS)
def test_under_fsdp_no_gradient_is_gathered(name):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    trainer, step = compiled(small_gpt(optimizer=optimizer), name)
    sizes = [4 * x.size for x in jax.tree.leaves(trainer.state_specs.params)]
    weights = sum(size // 4 if size > 0.01 * 2**20 else size for size in sizes)
    assert step.memory["Weights"] == weights < sum(sizes) / 3
    assert step.memory["Optimizer state"] == 2 * weights + 4
    assert {x.kind for x in step.collectives} & {"all-reduce", "reduce-scatter"}
    assert later_gathers(step) == []


def test_a_gathered_gradient_would_be_seen():
    def flatten(grads, _):
        return jax.tree.map(lambda x: x / jax.numpy.vdot(x, x), grads)

    assert later_gathers(compiled(small_gpt(optimizer=optax.stateless(flatten)), "cpu:4")[1])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", GPUS)
def test_a_half_precision_step_compiles_for_a_gpu(name, precision):
    trainer, step = compiled(small_gpt(precision), name)
    assert ("__cudnn$fmha" in step.hlo) == (name == "h100")
    assert trainer.sharding.platform == "gpu"
    assert step.fits
    assert step.collectives == []


def with_an_odd_vocabulary(kind, folder):
    if kind == "gpt2":
        trainer = small_gpt()
        return trainer.replace(model=trainer.model.clone(vocab_size=50257))
    sizes = {"vocab_size": 50257, "hidden_size": 64, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "llama"}))
    keys = {"hidden": "preds.hidden", "head": "preds.head", "labels": "batch.label"}
    return small_gpt().replace(
        model=kd.nn.from_pretrained(folder, tokens="batch.x"),
        train_losses={"xent": kd.losses.ChunkedSoftmaxCrossEntropy(**keys)},
    )


@pytest.mark.parametrize("kind", ["gpt2", "decoder"])
@pytest.mark.parametrize("name", needing("jax_cuda12_plugin", "h100"))
def test_a_chunk_is_one_cuda_graph_with_no_float32_logits(name, kind, tmp_path, monkeypatch):
    monkeypatch.setitem(_FOR_AN_ABSENT_GPU, "xla_dump_to", str(tmp_path / "dump"))
    _, step = compiled(with_an_odd_vocabulary(kind, tmp_path), name)
    (launches,) = tmp_path.glob("dump/*_run.thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", launches.read_text(), re.MULTILINE) == ["kCommandBuffer"]
    kernels = re.findall(r"%(\S+) = (.*) (?:fusion|custom-call|copy)\(", step.hlo)
    rows = 64 * 24 // (1 if kind == "gpt2" else 8)
    logits = rf"(\w+)\[(?:{rows}|64,{rows // 64}),(502\d\d)\]"
    assert {x for _, results in kernels for x in re.findall(logits, results)} == {("bf16", "50264")}
    assert "__cudnn$fmha" in step.hlo


@pytest.mark.parametrize("batch_specs", ["b, ...", "..."], ids=["free", "fixed"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", GPUS)
def test_a_half_precision_export_compiles_for_a_gpu(name, precision, batch_specs, tmp_path):
    here = small_gpt(precision, sharding=kd.sharding.ShardingStrategy(devices=1))
    there = here.replace(sharding=inspect.find_target(name).adapt(here.sharding))
    kd.export.TrainedModel(there, here.init_state()).export(tmp_path, batch_specs=batch_specs)
    forward = jax.export.deserialize(bytearray((tmp_path / "forward.jax_exported").read_bytes()))
    weights = kd.kontext.flatten_with_path(there.state_specs.params)
    tokens = jax.ShapeDtypeStruct(TOKENS.shape, np.int32, sharding=there.sharding.replicated)
    program = jax.jit(forward.call).lower(weights, {"x": tokens}).compile(_FOR_AN_ABSENT_GPU)
    assert program.out_info["logits"].dtype == precision
    assert [x.platform for x in program.output_shardings["logits"].device_set] == ["gpu"]


@pytest.mark.parametrize(
    ("name", "topology", "options"),
    [
        ("v5e:2x2", "v5e:2x2", {}),
        ("v6e:1x1", "v6e:1x1", {"chips_per_host_bounds": (1, 1, 1)}),
        ("V4:2x2x1", "v4:2x2x1", {"chip_config_name": "megacore"}),
    ],
)
def test_libtpu_is_told_to_contact_nothing_before_it_loads(name, topology, options, monkeypatch):
    seen = []

    def describe(*args, **kwargs):
        seen.append((args, kwargs))
        return jax.experimental.topologies.TopologyDescription(jax.devices())

    monkeypatch.setenv("ENABLE_RUNTIME_UPTIME_TELEMETRY", "1")  # JAX sets it on a TPU's host.
    monkeypatch.setattr(_targets, "import_extra", lambda *_, **__: seen.append(dict(os.environ)))
    monkeypatch.setattr(_targets.topologies, "get_topology_desc", describe)
    assert inspect.find_target(name).capacity > 15 * 2**30
    variables, asked = seen
    assert variables["TPU_SKIP_MDS_QUERY"] == "1"
    assert variables["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"
    assert asked == ((topology, "tpu"), options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"devices": 4}, "asks for 4 devices, and cpu:2 has 2"),
        ({"devices": "tpu"}, "names devices of this machine"),
        ({"mesh": {"data": -1, "model": 4}}, "does not fit 2 device"),
    ],
)
def test_a_layout_that_the_target_cannot_take(fields, message):
    with pytest.raises(UserError, match=message):
        compiled(toys.trainer(sharding=kd.sharding.ShardingStrategy(**fields)), "cpu:2")
