"""What the language and image models of `from_pretrained` share."""

from typing import Any

from flax import linen as nn

from kauldron_lite._errors import located
from kauldron_lite.models._origin import Origin
from kauldron_lite.models._tensors import Tensors
from kauldron_lite.nn import Preloaded


class HubModel(Preloaded):
    """A model whose weights lie in files in the layout of `transformers`.

    Attributes:
        origin: Its folder or its name on the Hub, with its config.
        load_weights: Whether a new run starts from those files, or from random weights.
        remat: Whether it keeps only each block's input for the backward pass.
    """

    origin: Origin
    load_weights: bool
    remat: bool

    export_layouts = ("huggingface",)

    @nn.nowrap
    def load_variables(self, specs: Any) -> dict[str, Any]:
        """The source's variables, read one tensor at a time into their types and shardings."""
        if not self.load_weights:
            return {}
        with located(f"Cannot load {self.origin.source}"):
            return self._variables_in(Tensors.of_model(self.origin.fetch_weights()), specs)

    @nn.nowrap
    def _variables_in(self, tensors: Tensors, specs: Any) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def peft_config(self) -> dict[str, Any]:
        """What the config of PEFT's adapters says of their base model."""
        return {"base_model_name_or_path": self.origin.source, "revision": self.origin.revision}
