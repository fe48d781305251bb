import dataclasses
import json
import pathlib
import shutil
import types

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite._inherit import Inheriting, fill, inherit
from kauldron_lite.checkpoints import (
    AbstractPartialLoader,
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    MultiTransform,
    PartialKauldronLoader,
)
from kauldron_lite.state import TrainState

KAULDRON_RUN = pathlib.Path(__file__).parent / "kauldron_run"
VALUES = json.loads((KAULDRON_RUN / "values.json").read_text())
EVERYTHING = {name: name for name in ("params", "collections", "opt_state", "step")}


def zeros(**shapes):
    return {name: jax.device_put(np.zeros(shape, np.float32)) for name, shape in shapes.items()}


def dense(inputs, outputs):
    return zeros(kernel=(inputs, outputs), bias=outputs)


def new_state(**layers):
    layers = layers or {"body": dense(3, 4), "norm": zeros(scale=4, bias=4), "head": dense(4, 2)}
    collections = {"batch_stats": {"norm": zeros(mean=4, var=4)}} if "norm" in layers else {}
    step = jax.device_put(np.int32(0))
    return TrainState(step=step, params=layers, collections=collections, opt_state=None)


def initialise(transform, state):
    state = transform.transform(state)
    state = state.replace(opt_state=optax.adam(0.1).init(state.params))
    return transform.transform_after_optimizer(state)


def values_of(state):
    return {name: leaf.tolist() for name, leaf in kontext.flatten_with_path(state).items()}


@pytest.fixture(scope="module", params=["kauldron", "ours"])
def workdir(request, tmp_path_factory):
    """A run with the same state, saved by either library."""
    if request.param == "kauldron":
        return KAULDRON_RUN
    loader = PartialKauldronLoader(workdir=KAULDRON_RUN, new_to_old=EVERYTHING)
    with Checkpointer(workdir=tmp_path_factory.mktemp("run")) as ckpt:
        ckpt.save(initialise(loader, new_state()), step=2)
    return ckpt.workdir


def test_by_default_the_weights_and_collections_are_loaded(workdir):
    values = values_of(initialise(PartialKauldronLoader(workdir=workdir), new_state()))
    for name, value in values.items():
        loaded = name.startswith(("params", "collections"))
        assert value == VALUES[name] if loaded else not np.any(value)


def test_the_step_and_the_optimizer_are_loaded_on_request(workdir):
    loader = PartialKauldronLoader(workdir=workdir, new_to_old=EVERYTHING, step=2)
    assert values_of(initialise(loader, new_state())) == VALUES


def test_the_step_comes_from_the_state_and_not_the_folders_name(tmp_path):
    workdir = tmp_path / "width=[4]"
    shutil.copytree(KAULDRON_RUN / "checkpoints/ckpt_2", workdir / "checkpoints/ckpt_1")
    (workdir / "checkpoints/ckpt_5.orbax-checkpoint-tmp/default").mkdir(parents=True)
    loader = PartialKauldronLoader(workdir=workdir, new_to_old={"step": "step"})
    assert loader.transform(new_state()).step == 2


def test_renamed_parts_get_the_new_sharding_and_buffers_of_their_own(workdir):
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    split = NamedSharding(mesh, PartitionSpec(None, "x"))
    whole = NamedSharding(mesh, PartitionSpec())
    layers = {
        name: jax.device_put(dense(3, 4), {"kernel": kernel, "bias": whole})
        for name, kernel in {"left": split, "right": whole, "new": whole}.items()
    }
    new_to_old = {
        "params.left": "params.body",
        "params.right": "params.body",
        "params.new.bias": "opt_state.0.mu.body.bias",
    }
    state = PartialKauldronLoader(workdir=workdir, new_to_old=new_to_old).transform(
        new_state(**layers)
    )
    assert [state.params[name]["kernel"].sharding for name in ("left", "right")] == [split, whole]
    values = values_of(jax.jit(lambda x: x, donate_argnums=0)(state))
    assert values["params.left.kernel"] == VALUES["params.body.kernel"]
    assert values["params.right.kernel"] == VALUES["params.body.kernel"]
    assert values["params.new.bias"] == VALUES["opt_state[0].mu.body.bias"]
    assert not np.any(values["params.new.kernel"])


def test_a_new_head_on_a_loaded_body(workdir, caplog):
    loader = PartialKauldronLoader(
        workdir=workdir,
        ignore_model_keys=["head", "**.bias"],
        ignore_restored_keys=["head.*", "**.norm", "haed"],
    )
    values = values_of(loader.transform(new_state(body=dense(3, 4), head=dense(4, 7))))
    assert values["params.body.bias"] == VALUES["params.body.bias"]
    assert not np.any(values["params.head.kernel"])
    assert caplog.text.count("matches nothing") == 1 and "'haed'" in caplog.text


@pytest.mark.parametrize(
    ("new_to_old", "message"),
    [
        ({"params.bdy": "params.body"}, "the new state lacks. Did you mean 'params.body'"),
        ({"params.body": "params.bdy"}, "ckpt_2 lacks. Did you mean 'params.body'"),
        ({"params.body": "params.head"}, "kernel is float32[4, 2] in the checkpoint, but"),
        ({"params.body": "params.norm"}, "params.body.kernel is not in the checkpoint"),
        ({"params": "params"}, "params.head.bias is only in the checkpoint"),
        ({"opt_state[0].nu.bdy": "params.body"}, "Did you mean 'opt_state.0.nu.body'"),
    ],
)
def test_a_path_or_shape_that_does_not_match(workdir, new_to_old, message):
    loader = PartialKauldronLoader(workdir=workdir, new_to_old=new_to_old)
    with pytest.raises(UserError) as error:
        initialise(loader, new_state(body=dense(3, 4)))
    assert message in str(error.value)


def test_missing_and_damaged_sources(tmp_path, saved, state_at):
    loader = PartialKauldronLoader(workdir=tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no checkpoint in"):
        loader.transform(state_at(0))
    next(saved(1).path(1).glob("arrays_*/d/*")).write_bytes(b"damaged")
    with pytest.raises(DamagedCheckpointError):
        loader.transform(state_at(0))


def test_bad_settings():
    with pytest.raises(UserError, match=r"write \['head'\]"):
        PartialKauldronLoader(workdir="run", ignore_model_keys="head")
    with pytest.raises(UserError, match="new_to_old must be a dict"):
        PartialKauldronLoader(workdir="run", new_to_old={})
    with pytest.raises(UserError, match="first is not an InitTransform"):
        MultiTransform(first="run")


def test_resuming_in_kauldrons_workdir_explains_and_moves_nothing(tmp_path):
    workdir = shutil.copytree(KAULDRON_RUN, tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"Kauldron wrote .*PartialKauldronLoader"):
        Checkpointer(workdir=workdir).resume(new_state())
    assert [path.name for path in (workdir / "checkpoints").iterdir()] == ["ckpt_2"]


def test_multi_transform_keeps_its_order_and_is_filled_by_the_trainer():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Append(AbstractPartialLoader, Inheriting):
        seed: int = inherit("seed")

        def transform(self, state):
            return [*state, self.seed]

        def transform_after_optimizer(self, state):
            return [*state, -self.seed]

    multi = fill(MultiTransform(z=Append(), a=Append(seed=1)), types.SimpleNamespace(seed=7))
    assert multi.transform_after_optimizer(multi.transform([])) == [7, 1, -7, -1]
