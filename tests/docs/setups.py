"""What a page takes for granted, and what must hold after its examples have run.

Each function is named for its page, with `_` for `-`. It runs in the page's temporary folder and
gets the module that the examples will run in. They run at its `yield`. Most pages need none.
"""

import contextlib
import io
import json
import pathlib
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax

from kauldron_lite import cli, kd, konfig
from tests import toys
from tests.data.loaders import chats
from tests.docs import pages
from tests.models import decoders, gpt2s
from tests.models.test_image_models import with_json


def digits(**overrides):
    return konfig.ConfigFile("configs/digits.py").build({"num_train_steps": 2} | overrides)


def inside_a_config(page, cfg):
    """For a page whose examples are lines of a `get_config`."""
    file = konfig.ConfigFile("configs/digits.py").module
    vars(page).update(cfg=cfg, kd=file.kd, konfig=konfig, optax=file.optax)


def nothing(page, monkeypatch):
    yield


def readme(page, monkeypatch):
    _, config = pages.blocks(pages.README, "python")[0]
    pathlib.Path("my_config.py").write_text(config, encoding="utf-8")
    yield
    assert cli.main(["train", "--cfg=my_config.py", "--cfg.seed=1"]) == 0
    assert toys.rows(pathlib.Path("runs/my_config"), "eval")[-1]["metrics/accuracy"] > 0.9


def concepts(page, monkeypatch):
    pages.save_files(pages.DOCS / "tutorials/first-run.md")
    yield


def chat(page, monkeypatch):
    """A folder with the model's name stands in for the Hub."""
    chats.save_tokenizer(pathlib.Path(chats.SMOLLM2))
    records = [chats.record(f"Question {i}?", f"Answer {i}.") for i in range(200)]
    chats.write(pathlib.Path("chats.jsonl"), *records)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pathlib.Path("cache").absolute()))
    yield
    assert next(iter(page.streamed.replace(seed=0, num_workers=0)))["mask"].shape == (8, 512)


def checkpoints(page, monkeypatch):
    """The model is that of the recorded Kauldron run."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, batch):
            x = nn.BatchNorm(True, name="norm")(nn.Dense(4, name="body")(batch["x"]))
            return nn.Dense(2, name="head")(x)

    cfg = digits()
    cfg.model = Model()
    cfg.train_ds = cfg.eval_ds = toys.pipeline({"x": np.ones((8, 3), np.float32)})
    cfg.train_losses, cfg.train_metrics = {"mean": kd.losses.Value(values="preds")}, {}
    cfg.optimizer = optax.adam(0.1)
    inside_a_config(page, cfg)

    shutil.copytree(pages.ROOT / "tests/checkpoints/kauldron_run", "runs/kauldron")
    encoder = {"kernel": np.ones((3, 4), np.float32), "bias": np.ones(4, np.float32)}
    with kd.ckpts.Checkpointer(workdir="runs/pretrain") as checkpointer:
        checkpointer.save({"params": {"encoder": encoder}}, step=1)
    yield
    assert konfig.resolve(page.cfg).init_state().step == 2


def custom_step(page, monkeypatch):
    inside_a_config(page, konfig.ConfigFile("configs/gan.py").build({}))
    yield
    state, _ = toys.scalar_trainer([2], trainstep=page.Extragradient(), num_train_steps=1).train()
    assert state.params["w"] == 1 - 2


def large_data(page, monkeypatch):
    """Ten images stand in for MNIST."""
    yield
    made = [x for x in vars(page).values() if isinstance(x, kd.data.py.Tfds)]
    assert [len(x.data_source) for x in made] == [9]
    pathlib.Path("lines.txt").write_text("one\ntwo\n", encoding="utf-8")
    lines = page.Lines(path="lines.txt", shuffle=False, num_workers=0, seed=0)
    assert [example["text"] for example in lines.one_pass()] == ["one\n", "two\n"]


def launching(page, monkeypatch):
    inside_a_config(page, digits())
    yield


def sweeps(page, monkeypatch):
    inside_a_config(page, digits())
    page.cfg.model.layers = [nn.Dense(10)]
    yield
    assert page.table["status"].tolist() == ["finished"] * 4
    for point in [*page.sweep(), *page.sweep_optimizer()]:
        konfig.resolve(digits(**point))


def logging(page, monkeypatch):
    yield
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        toys.trainer(writer=page.writer).writer.write_scalars(1, {"a": 2})
    assert printed.getvalue() == "train 1 {'a': 2}\n"


def sharding(page, monkeypatch):
    """Each strategy lays out a model with the names that it expects."""

    class Parts(nn.Module):
        x: kd.kontext.Key = "batch.x"

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1, name="head")(nn.Dense(2**19, name="encoder")(x))

    def shard(strategy, model, layer):
        """The shape of the part of that layer's kernel that one device holds."""
        trainer = toys.scalar_trainer(np.ones((8, 4)), 8, model=model, sharding=strategy)
        kernel = trainer.state_specs.params[layer]["kernel"]
        return kernel.sharding.shard_shape(kernel.shape)

    yield
    assert shard(page.two_devices, Parts(), "encoder") == (4, 2**19)
    assert shard(page.fsdp, Parts(), "encoder") == (4, 2**16)
    assert shard(page.mixed, Parts(), "encoder") == (4, 2**16)
    assert shard(page.tensor_parallel, page.Mlp(), "up") == (4, 64)
    assert shard(page.by_metadata, page.Mlp(), "up") == (4, 64)


def trackers(page, monkeypatch):
    """The writer is only built here. tests/writers runs it, offline."""
    inside_a_config(page, digits())
    yield


def as_on_the_hub(model, name):
    """A folder with the model's name stands in for the Hub, and holds a tiny one."""
    folder = shutil.copytree(model, pathlib.Path(name))
    words = ["The", "quick", "brown", "fox", *(f"word{i}" for i in range(28))]
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "vocab": dict(zip(words, range(32), strict=True)),
            "unk_token": "fox",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def photos_and_models(teacher=None):
    """Folders with the models' names stand in for the Hub, and hold tiny ones."""
    for name in "pets", "stamps":
        toys.colour_folder(pathlib.Path(name))
    with_json("dinov2_encoder", pathlib.Path("facebook/dinov2-small"))
    with_json("resnet_basic", pathlib.Path("microsoft/resnet-18"))
    if teacher:
        with_json("vit", pathlib.Path(teacher), id2label=dict(enumerate(["blue", "green", "red"])))


def images(page, monkeypatch):
    photos_and_models()
    yield
    assert kd.nn.from_pretrained("tuned").class_names == ("blue", "green", "red")


def language_models(page, monkeypatch):
    as_on_the_hub(decoders.TINY / "llama", decoders.SMOLLM2)
    yield
    assert all(page.answers)
    text = np.asarray(page.own["tokens"])[1:, :6]
    likeliest = np.argmax(jax.jit(page.Bigram().apply)(page.variables, text)["logits"], -1)
    np.testing.assert_array_equal(text[:, 2:], np.asarray(likeliest)[:, 1:-1])


def pretrained(page, monkeypatch):
    as_on_the_hub(gpt2s.FOLDER, gpt2s.DISTILGPT2)
    tiny = gpt2s.tiny()
    monkeypatch.setattr(kd.nn, "Gpt2", lambda **fields: tiny.clone(**fields | {"num_layers": 2}))
    yield
    params = page.trainer.init_state(skip_optimizer=True).params
    assert "lora" in params["h_0"]["attn"]["c_attn"]


def models_and_optimizers(page, monkeypatch):
    yield
    checkpointer, specs = page.trainer.checkpointer, page.trainer.state_specs
    saved = [checkpointer.restore(specs, step=step).params for step in (10, 20)]
    toys.assert_close(page.model.state.params, jax.tree.map(lambda *x: np.mean(x, 0), *saved))
    jax.eval_shape(page.optimizer.init, saved[0])


def nnx(page, monkeypatch):
    yield
    assert page.trainer.state_specs.params["head"]["kernel"].shape == (64, 10)
