"""Where a pretrained model came from: the files that it loads, and those that an export carries."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping
from typing import Any, Self

from kauldron_lite._errors import UserError, located
from kauldron_lite._hub import Source, fetch, lasting_name, read_json
from kauldron_lite.models._hub_config import with_changes
from kauldron_lite.models._tensors import INDEX

_GENERATION, PREPROCESSOR = "generation_config.json", "preprocessor_config.json"
_COMPANIONS = (
    _GENERATION,
    PREPROCESSOR,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """A folder or a name on the Hub, and its config with the user's changes."""

    source: str
    revision: str | None
    stop_tokens: tuple[int, ...]
    config_json: str = dataclasses.field(repr=False)  # Text, since a module is hashable.

    @classmethod
    def read(cls, source: Source, revision: str | None, changes: Mapping[str, Any]) -> Self:
        """Fetches the config, but no weights."""
        folder = fetch(source, ["config.json", "adapter_config.json", _GENERATION], revision)
        if not (folder / "config.json").exists():
            is_peft = (folder / "adapter_config.json").exists()
            hint = " It holds adapters: load them with kd.nn.Lora.from_peft." * is_peft
            raise UserError(f"{source} has no config.json.{hint}")
        with located(f"The config of {source}"):
            config = with_changes(read_json(folder / "config.json"), changes)
        generation = read_json(folder / _GENERATION) if (folder / _GENERATION).exists() else {}
        stops = None if "eos_token_id" in changes else generation.get("eos_token_id")
        stops = config.get("eos_token_id") if stops is None else stops
        stops = [stops] if isinstance(stops, int) else stops or []
        return cls(lasting_name(source), revision, tuple(stops), json.dumps(config))

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.config_json)

    def fetch_weights(self) -> pathlib.Path:
        """The folder with the safetensors files."""
        return fetch(self.source, ["model*.safetensors", INDEX], self.revision)

    def files(self, dtype: str, **changes: Any) -> dict[str, str | bytes]:
        """All that `transformers` needs beside weights of this type, with changes to the config."""
        folder = fetch(self.source, _COMPANIONS, self.revision)
        config = self.config | changes | {"dtype": dtype, "torch_dtype": dtype}
        found = {x: (folder / x).read_bytes() for x in _COMPANIONS if (folder / x).exists()}
        return {"config.json": json.dumps(config, indent=2) + "\n", **found}
