import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from kauldron_lite import kd
from kauldron_lite._errors import UserError

with np.load(pathlib.Path(__file__).with_name("kauldron_vit.npz")) as file:
    KAULDRON = traverse_util.unflatten_dict(dict(file), sep=".")


def shapes(model, *shape):
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(shape))["params"]
    return jax.tree.map(lambda x: x.shape, params)


@pytest.mark.parametrize("mode", ["gap", "cls_token"])
def test_the_vit_gives_kauldrons_logits_from_its_weights(mode):
    encoder = kd.nn.VitEncoder.from_variant_str(
        "mu/2", hidden_size=8, num_layers=2, mlp_size=12, prepend_cls_token=mode == "cls_token"
    )
    model = kd.nn.Vit(encoder=encoder, num_classes=5, mode=mode)
    image, params = KAULDRON["image"], KAULDRON[mode]["params"]
    assert shapes(model, *image.shape) == jax.tree.map(np.shape, params)
    logits = jax.jit(model.apply)({"params": params}, image)["logits"]
    np.testing.assert_allclose(logits, KAULDRON[mode]["logits"], atol=1e-5)


def test_variant_strings():
    encoder = kd.nn.VitEncoder.from_variant_str("ViT-Ti/16")
    assert encoder == kd.nn.VitEncoder.from_spec(3, 192, 12, 16, mlp_size=768)
    assert kd.nn.VitEncoder.from_variant_str("G", patch_size=(2, 4)).hidden_size == 1664


@pytest.mark.parametrize(
    ("text", "message"),
    [("Tiny/16", "Did you mean 'Ti'"), ("B", "'B/16'"), ("B/0", "'B/16'"), ("B/x", "'B/16'")],
)
def test_a_bad_variant_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        kd.nn.VitEncoder.from_variant_str(text)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (kd.nn.Vit(kd.nn.VitEncoder(2, 8, 1, 4)), "Patches of 4×4 do not tile"),
        (kd.nn.Vit(kd.nn.VitEncoder(3, 8, 1, 2)), "3 heads do not divide"),
        (kd.nn.Vit(kd.nn.VitEncoder(2, 8, 1, 2), mode="cls_token"), "prepend_cls_token=True"),
        (kd.nn.Vit(kd.nn.VitEncoder(2, 8, 1, 2), mode="gaps"), "Did you mean 'gap'"),
        (kd.nn.ConvNet(channels=(2, 2, 2)), "sides of 8 or more"),
    ],
)
def test_a_model_that_does_not_suit_the_images_says_why(model, message):
    with pytest.raises(UserError, match=message):
        shapes(model, 1, 6, 6, 1)


def test_the_mlp_flattens_and_drops_out_in_training_only():
    model, x = kd.nn.Mlp(hidden_sizes=(5,), num_classes=3, dropout=0.5), KAULDRON["image"]

    def run(is_training):
        with kd.nn.set_train_property(is_training):
            return jax.jit(model.init_with_output)(jax.random.key(0), x)

    preds, variables = run(False)
    first, head = jax.device_get([variables["params"][name] for name in ("hidden_0", "head")])
    expected = np.maximum(x.reshape(2, -1) @ first["kernel"], 0) @ head["kernel"]
    np.testing.assert_allclose(preds["logits"], expected, atol=1e-5)
    assert not np.allclose(run(True)[0]["logits"], expected)


def test_the_conv_net_halves_the_image_at_each_stage():
    found = shapes(kd.nn.ConvNet(), 1, 28, 28, 1)
    assert found["conv_1"]["kernel"] == (3, 3, 32, 64)
    assert found["mlp"]["hidden_0"]["kernel"] == (7 * 7 * 64, 256)
    assert found["mlp"]["head"]["kernel"] == (256, 10)
