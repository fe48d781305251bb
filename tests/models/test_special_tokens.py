import pytest

from kauldron_lite import kd


def test_special_tokens_are_added_and_skipped_on_request(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<s>": 1}, unk_token="a"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert kd.nn.Tokenize(tmp_path)("a") == [0]
    assert kd.nn.Tokenize(tmp_path, add_special_tokens=True)("a") == [1, 0]
    assert kd.nn.Detokenize(tmp_path)([1, 0]) == "<s> a"
    assert kd.nn.Detokenize(tmp_path, skip_special_tokens=True)([1, 0]) == "a"
