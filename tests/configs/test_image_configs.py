import pathlib

import jax
import numpy as np
import pytest

from kauldron_lite import kd, konfig
from kauldron_lite.step import trained_weights
from tests import toys
from tests.models.test_image_models import TINY, load, output, with_json

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


def test_the_teacher_is_frozen_sees_its_own_normalisation_and_is_not_exported(tmp_path):
    """distill.py is image_folder.py's fine-tuning, and a teacher."""
    source = with_json(
        "vit", tmp_path / "teacher", id2label=dict(enumerate(["blue", "green", "red"]))
    )
    folder = toys.colour_folder(tmp_path / "colours")
    spec = f"{CONFIGS}/distill.py:path={folder},model={TINY / 'dinov2_encoder'},size=8,teacher="
    with pytest.raises(SystemExit, match=r"no classifier of \['blue', 'green', 'red'\]"):
        konfig.ConfigFile(spec + str(TINY / "vit")).build({})

    cfg = konfig.ConfigFile(spec + str(source)).build({"aux.batch_size": 9})
    trainer = konfig.resolve(cfg).replace(sharding=kd.sharding.ShardingStrategy(devices=1))
    trainer.check()
    trained = kd.export.TrainedModel(trainer, trainer.init_state(skip_optimizer=True))
    moves = trained_weights(trainer.trainstep, trained.state)
    assert (
        not any(jax.tree.leaves(moves["teacher"])) and moves["student"]["layer_0"]["norm1"]["bias"]
    )

    variables = load(teacher := kd.nn.from_pretrained(source))
    found = trained.predict(trainer.eval_ds, "preds.teacher_logits")["preds.teacher_logits"]
    images = np.float32(trainer.eval_ds.loader()["image"] / 127.5 - 1)  # As a ViT has them
    toys.assert_close(found, output(teacher, variables, images))

    trained.export(tmp_path / "out", layout="huggingface")
    student = kd.nn.from_pretrained(tmp_path / "out")
    assert student.class_names == teacher.class_names
    toys.assert_same_bits(load(student)["params"], jax.device_get(trained.state.params["student"]))
