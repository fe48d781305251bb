# `kd.nn` for editors, type checkers and the reference. They cannot follow its lazy imports.

from kauldron_lite.external import ExternalModule as ExternalModule
from kauldron_lite.external import Functional as Functional
from kauldron_lite.models import *
from kauldron_lite.nn import *
