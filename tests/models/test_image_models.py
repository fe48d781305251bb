"""ViT, DINOv2 and ResNet against tiny ones that `transformers` saved, and what they gave there."""

import functools
import json
import pathlib
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from safetensors import numpy as safetensors

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.models import decoders

TINY = pathlib.Path(__file__).with_name("tiny_image_models")
NAMES = sorted(x.name for x in TINY.iterdir() if not x.name.endswith("_lora"))
with np.load(TINY.with_name("transformers_image_models.npz")) as file:
    RECORDED = {name: x.astype(np.float32) for name, x in file.items()}
IMAGES = RECORDED["images"]


def tiny(name, **options):
    return kd.nn.from_pretrained(TINY / name, **options)


def load(model):
    return decoders.load(model, IMAGES)


@functools.cache
def weights(name):
    return load(tiny(name))


def output(model, variables, images=IMAGES):
    preds = jax.jit(model.apply)(variables, images)
    return preds.get("logits", preds["hidden"])


def assert_matches(found, name):
    np.testing.assert_allclose(found, RECORDED[name], rtol=0, atol=1e-4)


class Pets:
    def __call__(self):
        return {"image": IMAGES, "label": np.array([0, 1])}

    def classes_by_field(self):
        return {"label": ["cat", "Bär"]}


def trainer(model, **fields):
    data = kd.data.InMemoryPipeline(loader=Pets(), batch_size=2)
    return toys.trainer(model=model, train_ds=data, num_train_steps=1, train_metrics={}, **fields)


def trained(model, variables):
    collections = dict(variables)
    state = kd.train.TrainState(
        step=0, params=collections.pop("params"), collections=collections, opt_state=None
    )
    return kd.export.TrainedModel(trainer(model), state)


def with_json(name, folder, file="config.json", **changes):
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    old = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(old | changes))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_output_is_that_of_transformers(name):
    assert_matches(output(tiny(name), weights(name)), name)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_another_resolution_interpolates_the_positions(name):
    model = tiny(name, remat=True)
    assert_matches(output(model, weights(name), RECORDED["wide_images"]), f"wide_{name}")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_batch_statistics_train_as_in_pytorch_or_stay(is_frozen):
    model, before = tiny("resnet", freeze_batch_stats=is_frozen, remat=True), weights("resnet")
    with kd.nn.set_train_property(True):
        preds, after = jax.jit(lambda x: model.apply(x, IMAGES, mutable="batch_stats"))(before)
    assert_matches(preds["logits"], "resnet" if is_frozen else "resnet_training")
    if is_frozen:
        toys.assert_same_bits(after["batch_stats"], before["batch_stats"])
        return
    old, new = (x["batch_stats"]["embeddings"]["normalization"] for x in (before, after))
    assert_matches(new["mean"], "resnet_mean")
    # PyTorch divides the squares of the 128 values by 127.
    assert_matches(0.9 * old["var"] + (new["var"] - 0.9 * old["var"]) * 128 / 127, "resnet_var")


@pytest.mark.parametrize("name", NAMES)
def test_an_export_holds_the_tensors_that_transformers_saved(name, tmp_path):
    trained(tiny(name), weights(name)).export(tmp_path, layout="huggingface")
    ours, saved = (safetensors.load_file(x / "model.safetensors") for x in (tmp_path, TINY / name))
    toys.assert_same_bits(ours, {k: x for k, x in saved.items() if not k.startswith("pooler.")})
    assert kd.nn.from_pretrained(tmp_path).class_names == tiny(name).class_names


def test_a_new_head_trains_with_adapters_and_exports_with_its_classes(tmp_path, caplog):
    source = with_json("resnet", tmp_path / "source", "preprocessor_config.json", size=16)
    model = kd.nn.Lora(kd.nn.from_pretrained(source, num_classes=2), layers=r".*shortcut.*", rank=2)
    optimizer = kd.optim.partial_updates(optax.sgd(0.5), kd.optim.select(["lora", "classifier"]))
    run = trainer(model, optimizer=optimizer)
    state, _ = run.train()
    toys.assert_same_bits(state.params["embeddings"], weights("resnet")["params"]["embeddings"])
    kd.export.TrainedModel(run, state).export(out := tmp_path / "out", layout="huggingface")
    assert "leaves out" not in caplog.text

    again = kd.nn.from_pretrained(out)
    assert (again.class_names, again.image_size) == (("cat", "Bär"), (16, 16))
    expected = output(model, {"params": state.params, **state.collections})
    toys.assert_close(output(again, variables := load(again)), expected)
    imported = model.import_params({}, "huggingface", out)
    variables = variables.pop("params") | {"collections": variables}
    toys.assert_same_bits(imported, traverse_util.flatten_dict(variables, sep="."))


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_pefts_adapters_and_head_give_its_logits_and_export_as_they_came(name, tmp_path):
    model = kd.nn.Lora.from_peft(tiny(name), source := TINY / f"{name}_lora")
    assert_matches(output(model, variables := load(model)), f"{name}_lora")
    trained(model, variables).export(tmp_path, layout="peft")
    files = (x / "adapter_model.safetensors" for x in (tmp_path, source))
    toys.assert_same_bits(*map(safetensors.load_file, files))
    ours, pefts = (json.loads((x / "adapter_config.json").read_text()) for x in (tmp_path, source))
    assert len(ours.pop("target_modules")) == 4
    assert ours.pop("base_model_name_or_path") == str(TINY / name)
    assert ours.items() <= pefts.items()


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_half_precision_reaches_every_product_but_the_positions(name):
    with kd.train.Precision("bfloat16").apply():
        jaxpr = jax.make_jaxpr(tiny(name).apply)(weights(name), IMAGES)
    products = [x for x in jaxpr.eqns if "precision" in x.params and not x.params["precision"]]
    assert {str(x.aval.dtype) for eqn in products for x in eqn.invars} == {"bfloat16"}
    assert {str(x.dtype) for x in jaxpr.out_avals} == {"float32"}


def test_an_image_skips_a_branch_whole_and_only_in_training():
    model, variables = (
        tiny("dinov2_encoder", config={"drop_path_rate": 0.5}),
        weights("dinov2_encoder"),
    )

    def distinct(is_training):
        with kd.nn.set_train_property(is_training):
            preds = jax.jit(model.apply)(
                variables, IMAGES[[0] * 64], rngs={"dropout": jax.random.key(0)}
            )
        return len(np.unique(np.round(preds["features"][:, 0], 3)))

    assert (distinct(True), distinct(False)) == (4, 1)  # Two branches, each kept or skipped


MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.25]
STATISTICS = {"image_mean": MEAN, "image_std": STD}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (STATISTICS | {"size": 20}, ((20, 20), MEAN, STD)),
        (STATISTICS | {"size": {"height": 8, "width": 12}}, ((8, 12), MEAN, STD)),
        (STATISTICS | {"size": {"shortest_edge": 32}, "crop_size": 24}, ((24, 24), MEAN, STD)),
        ({"size": {"shortest_edge": 32}, "do_normalize": False}, ((32, 32), [0] * 3, [1] * 3)),
        (
            {"size": 8, "image_mean": 51, "image_std": 102, "do_rescale": False},
            ((8, 8), [0.2] * 3, [0.4] * 3),
        ),
        ({}, ((16, 16), [0.5] * 3, [0.5] * 3)),
    ],
)
def test_the_preprocessing_is_at_hand(given, expected, tmp_path, caplog):
    model = kd.nn.from_pretrained(with_json("vit", tmp_path, "preprocessor_config.json", **given))
    assert model.image_size == expected[0]
    np.testing.assert_allclose([model.image_mean, model.image_std], expected[1:])
    assert ("does not say how its images are prepared" in caplog.text) == (not given)


@pytest.mark.parametrize(
    ("name", "images", "message"),
    [
        ("vit", IMAGES.transpose(0, 3, 1, 2), r"width, 3\], not float32\[2, 3, 16, 16\]\. Move"),
        ("resnet", IMAGES[0], r"\[batch, height, width, 3\], not float32\[16, 16, 3\]"),
        ("resnet", IMAGES[..., :1], r"width, 3\], not float32\[2, 16, 16, 1\]"),
        ("dinov2", np.ones((2, 16, 16, 3), np.uint8), "not uint8.* image_mean and image_std"),
        ("dinov2", IMAGES[:, :15, :13], "do not tile images of 15×13. Try 16×12"),
    ],
)
def test_an_image_in_another_layout_is_refused_with_the_expected_one(name, images, message):
    with pytest.raises(UserError, match=message):
        jax.eval_shape(tiny(name).init, jax.random.key(0), images)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("vit", {"model_type": "swin"}, "model_type='swin' is not supported.* 'resnet', 'vit'"),
        ("vit", {"architectures": ["ViTForMaskedImageModeling"]}, "not an image classifier"),
        ("vit", {"num_attention_heads": 3}, "num_attention_heads=3 does not divide"),
        ("vit", {"patch_size": 0}, "Each side of patch_size"),
        ("vit", {"id2label": {"1": "ant"}}, "id2label must name the classes 0, 1, 2"),
        ("vit", {"id2label": {"0": "a", "1": "b"}}, r"classifier\.\w+ is \[3.*needs \[2"),
        ("dinov2", {"num_register_tokens": 4}, "num_register_tokens=4 is not supported"),
        ("dinov2", {"num_hidden_layers": 1}, r"no place for its tensor encoder\.layer\.1"),
        ("resnet", {"depths": [1, 2, 1]}, "2 hidden_sizes for 3 depths"),
        ("resnet", {"layer_type": "wide"}, "layer_type"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(UserError, match=f"{tmp_path}: .*{message}"):
        load(kd.nn.from_pretrained(with_json(name, tmp_path, **changes)))


def test_a_mean_that_is_not_finite_is_refused(tmp_path):
    source = with_json("vit", tmp_path, "preprocessor_config.json", image_mean=[0, np.inf, 0])
    with pytest.raises(UserError, match=r"preprocessor_config\.json: image_mean must be"):
        _ = kd.nn.from_pretrained(source).image_mean


def test_the_config_names_the_classes_of_a_new_head():
    named = {"id2label": {0: "cat", 1: "dog"}}
    assert tiny("vit_encoder", num_classes=2, config=named).class_names == ("cat", "dog")
    assert tiny("vit", num_classes=3).class_names == ()
    with pytest.raises(UserError, match="names 2 classes, but num_classes is 3"):
        tiny("vit", num_classes=3, config=named)


def test_an_argument_for_the_other_kind_of_model_is_refused():
    with pytest.raises(UserError, match="an image model, so it takes no tokens"):
        tiny("vit", tokens="batch.text")
    with pytest.raises(UserError, match="a language model, so it takes no num_classes"):
        tiny("../tiny_decoders/llama", num_classes=2)
    with pytest.raises(UserError, match="num_classes must be a whole number"):
        tiny("vit", num_classes=0)
