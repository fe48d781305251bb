import flax.struct
import jax
import numpy as np
import pytest
from flax import traverse_util

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests.compat import record_kauldron as recording


@pytest.mark.parametrize(
    "name", ["attention", "autoencoder", "embedding", "encoder", "parallel", "post", "pre"]
)
def test_paths_and_outputs_are_kauldrons(name, installed):
    from kauldron import modules

    with np.load(recording.RECORD) as file:
        recorded = traverse_util.unflatten_dict(dict(file), sep="/")[name]
    case, params = recording.cases(modules)[name], recorded["params"]
    assert jax.tree.map(np.shape, recording.weight_shapes(*case)) == jax.tree.map(np.shape, params)
    found = recording.results(*case, params)
    assert found.keys() == recorded["results"].keys()
    for key, value in found.items():
        np.testing.assert_allclose(value, recorded["results"][key], atol=1e-5)


def test_the_standard_sizes(installed):
    from kauldron.modules import vit

    assert vit.VIT_SIZES["B"] == (768, 12, 3072, 12) and len(vit.VIT_SIZES) == 10
    assert vit.ViTSpec.from_variant_string("ViT-mu/4") == vit.ViTSpec(32, 1, 128, 2, 4)
    assert "patch_size" not in vit.ViTSpec.from_variant_string("L").kwargs


@pytest.mark.parametrize(
    ("module", "kwargs", "message"),
    [
        (kd.nn.LearnedEmbedding(), {"shape": (2, 3), "axis": -1}, "from -2 to -2"),
        (kd.nn.PreNormBlock.from_spec(3), {"tokens": recording.X}, "3 heads do not divide"),
        (kd.nn.PatchifyEmbed(5, 4), {"images": recording.IMAGE}, "No patch of 5×5"),
        (
            kd.nn.VitAutoEncoder(kd.nn.PatchifyEmbed(2, 4)),
            {"image": np.ones((5, 5, 1), "f")},
            "4 tok",
        ),
    ],
)
def test_sizes_that_do_not_fit(module, kwargs, message):
    with pytest.raises(UserError, match=message):
        jax.eval_shape(lambda: module.init(jax.random.key(0), **kwargs))


def test_a_collecting_state_concatenates_arrays_and_numbers():
    @flax.struct.dataclass
    class Seen(kd.metrics.CollectingState):
        rows: np.ndarray
        mean: float

    first, second = Seen(np.ones((2, 3)), np.float32(1)), Seen(np.zeros((1, 3)), 0.0)
    seen = Seen.empty().merge(first).merge(second).merge(first).finalize().compute()
    assert seen.rows[:, 0].tolist() == [1, 1, 0, 1, 1] and seen.mean.tolist() == [1, 0, 1]
    assert first.compute().mean.tolist() == [1]
