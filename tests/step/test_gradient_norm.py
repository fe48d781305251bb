import jax
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.step._gradients import global_norm


@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
def test_the_norm_gathers_no_sharded_gradient(spec):
    layout = jax.NamedSharding(kd.sharding.ShardingStrategy().device_mesh, spec)
    grads = {"w": jax.device_put(np.full((16, 64), 2, np.float32), layout)}
    program = jax.jit(global_norm).lower(grads).compile()
    assert program(grads) == (64, True)
    assert "all-gather" not in program.as_text()
    assert "all-to-all" not in program.as_text()
