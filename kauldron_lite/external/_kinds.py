"""Which kinds of object are models."""

import sys
from typing import Any

from kauldron_lite._errors import UserError, brief
from kauldron_lite.external._functional import Functional

_FORMS = """\
    a Linen module:       Net()
    an NNX instance:      kd.nn.ExternalModule(Net(rngs=nnx.Rngs(0)), keys="batch.x")
    an Equinox instance:  kd.nn.ExternalModule(Net(key), keys="batch.x", per_example=True)
    a pair of functions:  kd.nn.ExternalModule(kd.nn.Functional(init, apply), keys="batch.x")"""


def no_model(field: str, model: Any) -> UserError:
    """The error for a `field` that holds something else."""
    given = f"the class {model.__name__}" if isinstance(model, type) else brief(model)
    return UserError(f"{field} must be an instance of a model, not {given}. It can be\n{_FORMS}")


def is_from(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, but imports nothing: an instance's library has been imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_foreign(model: Any) -> bool:
    """Whether it is a model, but none of Linen's."""
    libraries = ("flax.nnx", "equinox")
    return isinstance(model, Functional) or any(is_from(model, x, "Module") for x in libraries)
