"""The train step: forward pass, gradients, precision, and the programs compiled from them."""

from kauldron_lite.step._batches import Batches as Batches
from kauldron_lite.step._batches import Span as Span
from kauldron_lite.step._batches import Stack as Stack
from kauldron_lite.step._batches import layout_of as layout_of
from kauldron_lite.step._batches import size_of as size_of
from kauldron_lite.step._batches import stack_batches as stack_batches
from kauldron_lite.step._chunk import MAX_CHUNK as MAX_CHUNK
from kauldron_lite.step._chunk import ChunkArgs as ChunkArgs
from kauldron_lite.step._chunk import ChunkProgram as ChunkProgram
from kauldron_lite.step._chunk import ChunkResult as ChunkResult
from kauldron_lite.step._chunk import equations as equations
from kauldron_lite.step._compiler import determinism_options as determinism_options
from kauldron_lite.step._compiler import operations as operations
from kauldron_lite.step._convolutions import is_slow_in_loop as is_slow_in_loop
from kauldron_lite.step._flops import Flops as Flops
from kauldron_lite.step._flops import count_flops as count_flops
from kauldron_lite.step._forward import Auxiliaries, forward, forward_with_loss
from kauldron_lite.step._gauges import TokenCount
from kauldron_lite.step._linen import kind_of as kind_of
from kauldron_lite.step._linen import watch_layers as watch_layers
from kauldron_lite.step._non_finite import Diagnosis as Diagnosis
from kauldron_lite.step._non_finite import NonFiniteError
from kauldron_lite.step._non_finite import non_finite_keys as non_finite_keys
from kauldron_lite.step._precision import Precision
from kauldron_lite.step._probe import Probe as Probe
from kauldron_lite.step._program import Program as Program
from kauldron_lite.step._recompute import forward_context as forward_context
from kauldron_lite.step._recompute import full_context as full_context
from kauldron_lite.step._recompute import recompute_context as recompute_context
from kauldron_lite.step._specs import require_backward as require_backward
from kauldron_lite.step._specs import require_losses as require_losses
from kauldron_lite.step._specs import row_specs as row_specs
from kauldron_lite.step._specs import source_spec_of as source_spec_of
from kauldron_lite.step._specs import state_specs_of as state_specs_of
from kauldron_lite.step._specs import trained_weights as trained_weights
from kauldron_lite.step._specs import warn_of_lost_updates as warn_of_lost_updates
from kauldron_lite.step._train_step import Backward as Backward
from kauldron_lite.step._train_step import TrainStep
from kauldron_lite.step._trees import describe as describe
from kauldron_lite.step._trees import inputs_read as inputs_read
from kauldron_lite.step._trees import on_mesh as on_mesh
from kauldron_lite.step._trees import require_same_specs as require_same_specs
from kauldron_lite.step._trees import specs_of as specs_of
from kauldron_lite.step._twins import set_twin as set_twin
from kauldron_lite.step._twins import twin_of as twin_of
from kauldron_lite.step._twins import with_earlier_traces as with_earlier_traces

__all__ = [
    "Auxiliaries",
    "NonFiniteError",
    "Precision",
    "TokenCount",
    "TrainStep",
    "forward",
    "forward_with_loss",
]
