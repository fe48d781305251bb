import pathlib

import numpy as np
import pytest

from kauldron_lite import kd, konfig
from tests import toys

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"
SHORT_CHAINS = {"model.eval_sampler.num_steps": 2}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("ebm_moons", SHORT_CHAINS),
        ("ebm_score_matching", SHORT_CHAINS),
        ("ebm_digits", SHORT_CHAINS),
        ("gan", {}),
        ("flow_matching", {"model.depth": 1, "model.width": 8}),
    ],
)
def test_a_config_trains_evaluates_and_draws(name, overrides, tmp_path):
    short = {"num_train_steps": 4, "evals.eval.num_batches": 1, "eval_ds.batch_size": 64}
    trainer = konfig.resolve(
        konfig.ConfigFile(str(CONFIGS / f"{name}.py")).build(short | overrides)
    )
    sharding = kd.sharding.ShardingStrategy(devices=1)
    trainer = trainer.replace(workdir=tmp_path, sharding=sharding, checkpointer=None)
    state, _ = trainer.train()
    first, last = (row["metrics/mmd"] for row in toys.rows(tmp_path, "eval"))
    assert 0 < last != first
    pictures = trainer.evals["eval"].evaluate(state, 5).compute().summary_values
    assert pictures
    for picture in pictures.values():
        assert picture.ndim == 4
        assert 0 <= np.min(picture) < np.max(picture) <= 1
