import dataclasses
import json
import subprocess
import sys

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.flax import load_file

from kauldron_lite import cli, kd, konfig, kontext
from kauldron_lite._errors import UserError
from tests import toys

DATA = toys.blobs(11, seed=1)
X = DATA["x"]

CONFIG = """
from kauldron_lite import konfig

with konfig.imports():
    import optax
    from kauldron_lite import kd
    from tests import toys


def get_config():
    return kd.train.Trainer(
        model=toys.Cnn(),
        train_ds=kd.data.InMemoryPipeline(loader=toys.blobs, batch_size=8),
        train_losses={
            "xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(
                logits="preds.logits", labels="batch.label"
            )
        },
        optimizer=optax.chain(optax.sgd(0.1), kd.optim.ema_params(decay=0.5, debias=False)),
        num_train_steps=3,
        log_metrics_every=1,
        checkpointer=kd.ckpts.Checkpointer(
            save_interval_steps=1, best_metric_path="train/losses/total", best_mode="max"
        ),
        exporter=kd.export.JaxModelExporter(),
        sharding=kd.sharding.ShardingStrategy(devices=2),
    )
"""

ELSEWHERE = """
import json, sys
for name in ("kauldron_lite", "flax"):
    sys.modules[name] = None
import jax, numpy as np
from safetensors.numpy import load_file

forward = jax.export.deserialize(bytearray(open("forward.jax_exported", "rb").read()))
weights, x = load_file("model.safetensors"), np.float32(json.load(sys.stdin))
print(json.dumps([forward.call(weights, {"x": x[:n]})["logits"].tolist() for n in (1, 11)]))
"""


@dataclasses.dataclass
class Run:
    config: object
    workdir: object
    trainer: object
    state: object


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (config := folder / "config.py").write_text(CONFIG)
    cfg = konfig.ConfigFile(str(config)).build({"workdir": str(folder / "run")})
    trainer = konfig.resolve(cfg)
    return Run(config, folder / "run", trainer, jax.device_get(trainer.train()[0]))


@pytest.fixture(scope="module")
def trained(run):
    return kd.export.load(run.workdir)


@pytest.fixture(scope="module")
def logits(run):
    with kd.nn.set_train_property(False):
        variables = {"params": run.state.params, **run.state.collections}
        return jax.jit(toys.Cnn().apply)(variables, X)["logits"]


def untrained(model, **fields):
    trainer = toys.trainer(model=model, **fields)
    return kd.export.TrainedModel(trainer, trainer.init_state(skip_optimizer=True))


def read(folder, forward="forward.jax_exported", weights="model.safetensors"):
    exported = jax.export.deserialize(bytearray((folder / forward).read_bytes()))
    return exported, load_file(folder / weights)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_load_gives_the_latest_weights(run, trained):
    toys.assert_same_bits(trained.state, run.state.replace(opt_state=None))


def test_load_gives_the_best_step(run):
    worst_loss = max(toys.rows(run.workdir), key=lambda row: row["losses/total"])["step"]
    assert worst_loss != 3
    assert kd.export.load(run.workdir, step="best").state.step == worst_loss


def test_ema_weights_at_a_step_match_an_average_by_hand(run):
    start, first = run.trainer.init_state().params, kd.export.load(run.workdir, step=1).state
    average = kd.export.load(run.workdir, step=1, ema=True).state
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, *jax.device_get((start, first.params)))
    toys.assert_close(average.params, halfway, 1e-6)
    toys.assert_same_bits(average.collections, first.collections)


def test_a_run_built_in_python_asks_for_what_it_cannot_rebuild(tmp_path, capsys):
    trainer = toys.trainer(workdir=tmp_path, num_train_steps=1, precision="float16")
    state, _ = trainer.train()
    model = trainer.model
    for options, message in [
        ({}, r"(?s)only a description.*Pass model="),
        ({"model": model, "ema": True}, "Pass optimizer="),
        (
            {"model": model, "ema": True, "optimizer": trainer.optimizer},
            "needs kd.optim.ema_params",
        ),
        ({"model": model, "step": "best"}, "Pass checkpointer="),
        ({"model": model, "step": 7}, "There is no .*ckpt_7"),
        ({"model": model, "step": "last"}, "unless 'latest' or 'best'"),
        ({"model": toys.Mlp(width=5)}, "hidden.kernel"),
        ({"modle": model}, "Did you mean 'model'"),
    ]:
        with pytest.raises(UserError, match=message):
            kd.export.load(tmp_path, **options)
    toys.assert_same_bits(kd.export.load(tmp_path, model=model).state.params, state.params)
    assert cli.main(["export", str(tmp_path), f"--out={tmp_path / 'out'}"]) == 1
    assert "--cfg=FILE" in capsys.readouterr().err


def test_predict_gives_every_example_in_order_with_text_and_without_labels(trained, logits):
    arrays = {"x": X, "name": np.array(["é" * n for n in range(11)])}
    ds = toys.pipeline(arrays, shuffle=True, num_epochs=3)
    keys = ["preds.logits", "batch.name", "interms.head.__call__[0]"]
    found = trained.predict(ds, keys)
    assert list(found) == keys
    assert found["batch.name"].tolist() == arrays["name"].tolist()
    toys.assert_close((found[keys[0]], found[keys[2]]), (logits, logits))


def test_predict_reads_a_stream(trained, logits):
    ds = kd.data.IterablePipeline(source=[{"x": X[:8]}, {"x": X[8:]}], num_epochs=1)
    toys.assert_close(trained.predict(ds), {"preds": {"logits": logits}})


def test_predict_keeps_the_order_of_a_grain_source(trained, logits):
    source = [{"x": x} for x in X]
    ds = kd.data.py.DataSource(data_source=source, shuffle=True, batch_size=8, num_workers=0)
    toys.assert_close(trained.predict(ds), {"preds": {"logits": logits}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": "preds.logit"}, "preds.logits"),
        ({"keys": "step"}, r"'step' holds int32\[\] for a batch of 8"),
        ({"method": "encode"}, "no 'encode'"),
        ({"ds": [DATA]}, "takes a kd.data.Pipeline.*pass kd.data.InMemoryPipeline"),
        ({"ds": toys.pipeline({"y": X})}, "batch.y"),
    ],
)
def test_predict_names_mistakes(trained, options, message):
    with pytest.raises(UserError, match=message):
        trained.predict(**{"ds": toys.pipeline(DATA)} | options)


def test_the_command_writes_what_runs_without_this_package(run, logits, tmp_path, capsys):
    out = tmp_path / "new" / "out"
    assert cli.main(["export", str(run.workdir), f"--out={out}"]) == 0
    assert "Exported step 3" in capsys.readouterr().out
    assert names(out) == ["forward.jax_exported", "model.safetensors"]
    weights = load_file(out / "model.safetensors")
    assert len(weights) == 8
    toys.assert_same_bits(weights["head.kernel"], run.state.params["head"]["kernel"])
    variance = run.state.collections["batch_stats"]["norm"]["var"]
    toys.assert_same_bits(weights["collections.batch_stats.norm.var"], variance)

    command, given = [sys.executable, "-c", ELSEWHERE], json.dumps(X.tolist())
    printed = subprocess.check_output(command, cwd=out, input=given, text=True)
    one, eleven = map(np.float32, json.loads(printed))
    toys.assert_close((one, eleven), (logits[:1], logits), 1e-6)


def test_the_command_takes_a_step_and_a_config(run, tmp_path):
    flags = [f"--out={tmp_path}", "--step=2", "--ema", f"--cfg={run.config}", "--platforms=cpu"]
    assert cli.main(["export", str(run.workdir), *flags]) == 0
    assert read(tmp_path)[0].platforms == ("cpu",)
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"step": "2"}
        average = run.trainer.checkpointer.restore(run.trainer.state_specs, step=2).opt_state[1]
        toys.assert_same_bits(file.get_tensor("head.bias"), average.ema_params["head"]["bias"])


def test_a_run_with_no_checkpoint_is_an_error(tmp_path, capsys):
    assert cli.main(["export", str(tmp_path), f"--out={tmp_path / 'out'}"]) == 1
    assert capsys.readouterr().err == f"error: There is no checkpoint in {tmp_path}.\n"
    assert names(tmp_path) == []


def test_the_exporter_writes_the_same_at_the_end_of_training(run, logits):
    forward, weights = read(run.workdir, "train_model.jax_exported", "train_model.safetensors")
    toys.assert_close(forward.call(weights, {"x": X})["logits"], logits)
    assert forward.has_vjp()


def test_the_exporter_follows_a_run_that_goes_on(tmp_path):
    exporter = kd.export.JaxModelExporter(path_template="{workdir}/out/{name}.bin", name="m")
    trainer = toys.trainer(workdir=tmp_path, exporter=exporter)
    trainer.replace(stop_after_steps=1).train()
    state, _ = trainer.train()
    assert names(tmp_path / "out") == ["m.bin", "m.safetensors"]
    weights = load_file(tmp_path / "out/m.safetensors")
    toys.assert_same_bits(weights["head.bias"], state.params["head"]["bias"])


@pytest.mark.parametrize(
    "fields", [{"platforms": "cpu"}, {"path_template": "{step}"}, {"name": "../x"}]
)
def test_a_bad_exporter_is_refused_at_once(fields):
    with pytest.raises(UserError):
        kd.export.JaxModelExporter(**fields)


@flax.struct.dataclass
class Output:
    logits: jax.Array


class WholeBatch(nn.Module):
    @nn.compact
    def __call__(self, batch):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "tensor"))
        x = nn.Dense(4, kernel_init=init)(batch["x"])
        _ = batch["label"]
        return Output(jax.lax.with_sharding_constraint(x, jax.P("data", "tensor")))


def test_a_sharded_model_in_bfloat16_runs_on_one_device_with_only_what_it_reads(tmp_path):
    trained = untrained(
        WholeBatch(),
        sharding=kd.sharding.ShardingStrategy(mesh={"data": -1, "tensor": 2}),
        precision=kd.train.Precision("bfloat16", param_dtype="bfloat16"),
    )
    trained.export(tmp_path)
    forward, weights = read(tmp_path)
    assert (forward.nr_devices, weights["Dense_0.kernel"].dtype) == (1, jnp.bfloat16)
    expected = jnp.float32(jnp.bfloat16(X) @ weights["Dense_0.kernel"])
    toys.assert_close(forward.call(weights, {"x": X}), {"logits": expected})


def test_an_nnx_model_with_a_free_length(tmp_path):
    from flax import nnx

    wrap = kd.contrib.nn.linen_from_nnx
    layers = [
        lambda x: x[..., None],
        wrap(nnx.Sequential, wrap(nnx.Linear, 1, 2), wrap(nnx.Dropout, 0.5)),
    ]
    trained = untrained(kd.nn.Sequential(inputs="batch.x", layers=layers))
    trained.export(tmp_path, batch_specs={"x": "b, n", "label": "b"})
    forward, weights = read(tmp_path)
    expected = X[:, :3, None] @ weights["layers_1.layers.0.kernel"]
    toys.assert_close(forward.call(weights, {"x": X[:, :3]}), expected)


class WithLayout(nn.Module):
    x: kontext.Key = "batch.x"
    export_layouts = ("torch",)

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(x)

    def export_params(self, params, layout):
        return {"weight": params["head"]["kernel"].T}

    def export_files(self, layout):
        return {"config.json": layout}


def test_a_layout_replaces_an_export_only_when_asked(tmp_path):
    trained = untrained(WithLayout())
    (tmp_path / "notes.txt").write_text("mine")
    trained.export(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match=r"model\.safetensors exists"):
        trained.export(tmp_path, layout="torch")
    assert (tmp_path / "model.safetensors").read_bytes() == before
    with pytest.raises(UserError, match="Did you mean 'torch'"):
        trained.export(tmp_path, layout="troch")

    trained.export(tmp_path, layout="torch", overwrite=True)
    assert names(tmp_path) == ["config.json", "model.safetensors", "notes.txt"]
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        toys.assert_same_bits(file.get_tensor("weight").T, trained.state.params["head"]["kernel"])


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    from etils import epath

    trained, kind = untrained(WithLayout()), type(epath.Path(tmp_path))
    write = kind.write_bytes

    def fill_up(path, data):
        if path.name == "config.json":
            raise OSError(28, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(kind, "write_bytes", fill_up)
    with pytest.raises(UserError, match="No space left"):
        trained.export(tmp_path / "out", layout="torch")
    assert names(tmp_path) == []
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot export to"):
        trained.export(tmp_path / "file", layout="torch")


def test_two_arrays_with_one_path_are_refused(tmp_path):
    trained = untrained(WithLayout())
    params = trained.state.params | {"head.bias": jnp.zeros(3)}
    with pytest.raises(UserError, match=r"Two arrays have the path 'head\.bias'"):
        kd.export.TrainedModel(trained.trainer, trained.state.replace(params=params)).export(
            tmp_path
        )


def test_data_of_another_shape_is_named():
    trainer = toys.trainer()
    trained = kd.export.TrainedModel(trainer, trainer.init_state())
    with pytest.raises(UserError, match=r"`batch\.x` is float32\[8, 3\], but was float32\[8, 4\]"):
        trained.predict(toys.pipeline({"x": X[:, :3]}))
