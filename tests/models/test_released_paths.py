import json
import subprocess
import sys

import pytest

from kauldron_lite import konfig, nn

RELEASED_MODULES = {
    "ConvNet": "_classifiers",
    "Detokenize": "_hub",
    "Gpt2": "_gpt2",
    "Lora": "_lora",
    "Mlp": "_classifiers",
    "Sampler": "_sampler",
    "Tokenize": "_hub",
    "Vit": "_vit",
    "VitEncoder": "_vit",
}


def test_the_models_are_imported_only_once_one_is_named():
    script = """
import sys
from kauldron_lite import kd
kd.train.Trainer, kd.nn.Dropout, kd.ckpts.SafetensorsLoader
assert "Gpt2" in dir(kd.nn)
assert "kauldron_lite.models" not in sys.modules
from kauldron_lite.nn import *
assert Gpt2 is kd.nn.Gpt2 is sys.modules["kauldron_lite.models"].Gpt2
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("name", "module"), RELEASED_MODULES.items())
def test_a_released_config_that_holds_the_class_itself_still_opens(name, module):
    saved = json.dumps({"cls": {"__const__": f"kauldron_lite.nn.{module}:{name}"}})
    assert konfig.resolve(konfig.ConfigDict.from_json(saved)) == {"cls": getattr(nn, name)}
    assert konfig.differences(saved, konfig.ConfigDict(cls=getattr(nn, name)).to_json()) == []


def test_a_wrong_name_is_offered_a_model():
    with pytest.raises(AttributeError, match="Did you mean 'Gpt2'"):
        _ = nn.Gpt
