import numpy as np

from kauldron_lite import kd


def test_an_empty_state_merges_from_either_side():
    mean = kd.metrics.AverageState.from_values(np.array([1.0, 3.0]))
    empty, state = kd.train.AuxiliariesState(), kd.train.AuxiliariesState(metric_states={"m": mean})
    for merged in (empty | state, state | empty, empty | state | state):
        assert merged.scalars() == {"metrics/m": 2.0}
    assert (empty | empty).scalars() == {}
