"""Models of any style as Linen modules: NNX, Equinox and plain functions."""

from kauldron_lite.external._adapters import Adapter as Adapter
from kauldron_lite.external._adapters import Dense as Dense
from kauldron_lite.external._functional import Functional as Functional
from kauldron_lite.external._layers import LayerCall as LayerCall
from kauldron_lite.external._layers import Watcher as Watcher
from kauldron_lite.external._layers import watching as watching
from kauldron_lite.external._models import as_module as as_module
from kauldron_lite.external._models import explain_layers as explain_layers
from kauldron_lite.external._models import require_method as require_method
from kauldron_lite.external._models import warn_of_bare_instances as warn_of_bare_instances
from kauldron_lite.external._module import ExternalModule as ExternalModule
from kauldron_lite.external._precision import computing_in as computing_in
