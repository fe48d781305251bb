"""Where arrays live: meshes, the layout of parameters and batches, and several processes."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.sharding._fallback import warn_of_cpu_fallback as warn_of_cpu_fallback
from kauldron_lite.sharding._mesh import current_mesh as current_mesh
from kauldron_lite.sharding._mesh import data_axis as data_axis
from kauldron_lite.sharding._mesh import for_any_device as for_any_device
from kauldron_lite.sharding._mesh import target_device as target_device
from kauldron_lite.sharding._processes import all_reduce_max as all_reduce_max
from kauldron_lite.sharding._processes import barrier as barrier
from kauldron_lite.sharding._processes import exchange_bytes as exchange_bytes
from kauldron_lite.sharding._processes import (
    initialize_from_environment as initialize_from_environment,
)
from kauldron_lite.sharding._processes import is_primary as is_primary
from kauldron_lite.sharding._rules import FSDPSharding, PathRules
from kauldron_lite.sharding._shares import put_whole as put_whole
from kauldron_lite.sharding._strategy import ShardingStrategy
from kauldron_lite.sharding._trees import (
    FIRST_DIM,
    REPLICATED,
    ShardingTree,
    device_put,
    with_sharding_constraint,
)

__all__ = [
    "FIRST_DIM",
    "REPLICATED",
    "FSDPSharding",
    "PathRules",
    "ShardingStrategy",
    "ShardingTree",
    "device_put",
    "with_sharding_constraint",
]

__getattr__ = explain_missing_names(__name__)
