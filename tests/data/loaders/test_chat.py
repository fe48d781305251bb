import dataclasses
import gzip
import itertools
import json
import pickle
import tracemalloc

import flax.linen as nn
import hypothesis
import numpy as np
import pytest
import tokenizers
from hypothesis import strategies as st

from kauldron_lite import _hub, kd
from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders import Chat, _conversations, _corpus
from tests import toys
from tests.data.loaders import chats
from tests.data.loaders.chats import TEMPLATES, record, turns

HELLO = record("Hello", "Yes.")
CALL = {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
MANY = [record(f"Q{i}", "a" * (i * 7 % 40)) for i in range(40)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.save_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def chat(folder, tmp_path):
    def make(*records, **fields):
        defaults = {"tokenizer": folder, "length": 160, "cache_dir": tmp_path}
        return Chat(chats.write(tmp_path / "chats.jsonl", *records), **defaults | fields)

    return make


def shown(loader):
    """The text of each conversation, with what is learnt between « and »."""
    file = _hub.fetch(loader.tokenizer, ["tokenizer.json"]) / "tokenizer.json"
    decode, texts = tokenizers.Tokenizer.from_file(str(file)).decode, []
    columns = (x.reshape(-1, loader.length) for x in loader().values())
    for inputs, targets, mask, segments in zip(*columns, strict=True):
        assert not (mask | (inputs > 0) | (targets > 0))[segments == 0].any()
        for here in (segments == number for number in range(1, segments.max() + 1)):
            assert (inputs[here][1:] == targets[here][:-1]).all()
            pairs = [(inputs[here][0], False), *zip(targets[here], mask[here], strict=True)]
            runs = itertools.groupby(pairs, lambda pair: pair[1])
            parts = [(is_on, decode([x for x, _ in run], False)) for is_on, run in runs]
            texts.append("".join(f"«{text}»" if is_on else text for is_on, text in parts))
    return texts


EXPECTED = {
    "chatml": "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nSay Yes.<|im_end|>\n"
    "<|im_start|>assistant\n«Yes.<|im_end|>»\n<|im_start|>user\nYes.<|im_end|>\n"
    "<|im_start|>assistant«\n  é🙂 <|im_end|>»\n",
    "llama3": "<s><|head|>system<|/head|>\n\nDate: 26 Jul 2024<|eot|><|head|>user<|/head|>\n\n"
    "Say Yes.<|eot|><|head|>assistant<|/head|>\n\n«Yes.<|eot|>»<|head|>user<|/head|>\n\n"
    "Yes.<|eot|><|head|>assistant<|/head|>\n\n«é🙂<|eot|>»",
    "mistral": "<s>[INST] Say Yes.[/INST]« Yes.</s>»[INST] Yes.[/INST] «é🙂</s>»",
    "gemma": "<s><start_of_turn>user\nSay Yes.<end_of_turn>\n<start_of_turn>model\n"
    "«Yes.<end_of_turn>»\n<start_of_turn>user\nYes.<end_of_turn>\n<start_of_turn>model\n"
    "«é🙂<end_of_turn>»\n",
    "qwen3": "<|im_start|>user\nSay Yes.<|im_end|>\n<|im_start|>assistant\n«Yes.<|im_end|>»\n"
    "<|im_start|>user\nYes.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n"
    "«\n  é🙂 <|im_end|>»\n",
}


@pytest.mark.parametrize("style", sorted(TEMPLATES))
def test_the_mask_holds_each_answer_and_its_marker(chat, style, caplog):
    loader = chat(record("Say Yes.", "Yes.", "Yes.", "  é🙂 "), template=TEMPLATES[style])
    assert (shown(loader), caplog.messages) == ([EXPECTED[style]], [])


def learnt(loader):
    return [[x.partition("»")[0] for x in text.split("«")[1:]] for text in shown(loader)]


def test_only_the_last_turn_keeps_its_reasoning(chat):
    inline = record("A", "<think>\nhm\n</think>\n\nB", "C", "<think>\nso\n</think>\n\nD")
    apart = record("A", "B", "C", {"content": "D", "reasoning_content": "so"})
    expected = ["B<|im_end|>", "<think>\nso\n</think>\n\nD<|im_end|>"]
    assert learnt(chat(inline, apart, template=TEMPLATES["qwen3"])) == [expected] * 2


def test_a_tool_call_is_learnt_and_its_result_is_not(chat):
    call = record("A", CALL | {"content": None}, {"role": "tool", "content": "2"}, "Two")
    template = "{{ tools[0].name if tools }}" + TEMPLATES["llama3"]
    loader = chat(call | {"tools": [{"name": "sum"}]}, template=template)
    assert learnt(loader) == [['{"name": "add", "arguments": {"a": 1}}<|eom|>', "Two<|eot|>"]]
    assert shown(loader)[0].startswith("sum<s>")


PIECES = ["a", "é", "\n", "<|im_end|>", "<|im_start|>assistant\n", "assistant", "{{ x }}", "\u2028"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)


def test_no_text_can_pass_for_the_template(chat):
    @hypothesis.settings(max_examples=10)
    @hypothesis.given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS, TEXTS), min_size=8, max_size=8))
    def check(conversations):
        found = learnt(chat(*(record(*x) for x in conversations), length=400))
        assert found == [[f"{text}<|im_end|>" for text in x[1::2]] for x in conversations]

    check()


@pytest.mark.parametrize(("ending", "is_learnt"), [(" END\n", " END"), ("\n", "")])
def test_a_marker_may_be_plain_text_and_none_is_pointed_out(chat, ending, is_learnt, caplog):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + ending + "{% endfor %}"
    loader = chat(record("A", "B", "C", "D"), template=template)
    assert learnt(loader) == [[f"B{is_learnt}", f"D{is_learnt}"]]
    assert ("stopping is not learnt" in caplog.text) == (not is_learnt)


@pytest.mark.parametrize("order", ["{0}{1}", "{1}{0}"])
def test_a_template_that_mixes_turns_is_refused_and_not_guessed_at(chat, order):
    template = order.format(TEMPLATES["chatml"], "{{ messages[-1].content | length }}")
    with pytest.raises(UserError, match="line 1: The template changes other turns"):
        chat(HELLO, template=template)()


def test_the_forms_of_a_record(chat):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    same = [
        {"prompt": "Hello", "completion": "Yes.", "messages": None, "id": 7},
        {"prompt": HELLO["messages"][:1], "completion": HELLO["messages"][1:]},
        record({"content": parts}, {"content": "Yes.", "weight": 1, "tool_calls": None}),
        HELLO | {"system": "Be kind."},
    ]
    assert len(set(shown(chat(HELLO, *same)))) == 1
    assert "system\nBe brief.<|im_end|>" in shown(chat(HELLO | {"system": "Be brief."}))[0]
    only_last = [
        {"prompt": turns("A", "B", "C"), "completion": "D"},
        record("A", {"content": "B", "weight": 0}, "C", "D"),
    ]
    assert learnt(chat(*only_last)) == [["D<|im_end|>"]] * 2


RECORDS = [record("Café?", "Sí."), HELLO]
LINES = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in RECORDS)
FILES = {
    "array": json.dumps(RECORDS, indent=2).encode(),
    "blank_lines": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "crlf": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(LINES.encode()),
    "indented": "\n".join(json.dumps(x, indent=2) for x in RECORDS).encode(),
    "joined": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "no_last_break": LINES.rstrip().encode(),
    "utf16": LINES.encode("utf-16"),
    "windows_1252": LINES.encode("cp1252"),
}


@pytest.mark.parametrize("name", sorted(FILES))
def test_the_forms_of_a_file(chat, name):
    expected = (loader := chat(*RECORDS))()
    loader.path.write_bytes(FILES[name])
    toys.assert_same_bits(loader(), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "This is not JSON. Expecting value: line 3, character 15"),
        ('{"prompt": "a", "prompt": "b"}', "It has the key 'prompt' twice"),
        ('"text"', "Each conversation must be a JSON object"),
        (
            r'{"prompt": "\ud83d", "completion": ""}',
            r"It holds '\\ud83d', which is not a valid character",
        ),
        ({"conversations": []}, r"It needs 'messages', or .* for \['conversations'\]"),
        ({"prompt": "a", "completion": None}, r"It needs .* has values for \['prompt'\]"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, ".*set pairs=True"),
        ({"prompt": "a", "completion": 4}, "'completion' must be text or a list"),
        ({"messages": []}, "'messages' must be a list of one or more messages"),
        ({"messages": ["a"]}, r"messages\[0\]: A message must be an object"),
        ({"messages": [{"from": "gpt", "value": "a"}]}, r".*needs 'role' and 'content'.*'from'"),
        (record("a", {"role": "asistant", "content": "b"}), r"messages\[1\]: .* mean 'assistant'"),
        (record("a", {"text": "b"}), r"messages\[1\]: It needs 'role' and 'content'"),
        (record("a", {"content": "b", "weight": 0.5}), ".*'weight' must be 0 or 1"),
        (record("a", {"tool_calls": 1}), ".*'tool_calls' must be a list"),
        (record({"content": [{"type": "image"}]}), ".*'content' must be text"),
        (HELLO | {"tools": "add"}, "'tools' must be a list"),
        ({"messages": HELLO["messages"][::-1]}, "The chat template fails: Roles must alternate"),
    ],
)
def test_a_bad_line_is_named(chat, line, message):
    with pytest.raises(UserError, match=rf"chats\.jsonl: line 3: {message}"):
        chat(HELLO, "", line, HELLO, template=TEMPLATES["gemma"])()


def test_a_bad_item_of_an_array_is_named_by_its_line(chat):
    with pytest.raises(UserError, match="line 3: It needs"):
        chat("[", json.dumps(HELLO) + ",", "{}", "]")()


def test_a_bad_byte_far_into_a_file_is_named(chat):
    loader = chat(HELLO, " " * 2**22)
    loader.path.write_bytes(loader.path.read_bytes() + LINES.encode("cp1252"))
    with pytest.raises(UserError, match="line 3: This is not UTF-8"):
        loader()


@pytest.mark.parametrize("content", ["", "[]", record("No answer")])
def test_nothing_to_learn_from(chat, content):
    with pytest.raises(UserError, match=r"chats\.jsonl: It holds no conversation to learn from"):
        chat(content)()


def test_what_is_cut_or_left_out_is_counted(chat, caplog):
    fits, cut, late = record("A", "b" * 14), record("A", "b" * 15), record("A" * 30, "b")
    lost = {"system": "Be brief."} | fits
    loader = chat(fits, cut, cut, late, record("A"), lost, length=20, template=TEMPLATES["mistral"])
    whole, part = ["b" * 14 + "</s>"], ["b" * 15]
    assert learnt(loader) == [whole, part, part, whole]
    assert [message.partition(".jsonl: ")[2] for message in caplog.messages] == [
        "Cut at length=20 (length=36 would hold them all): 2 of 6 conversations, first at line 2.",
        "Left out, with no assistant token within length=20 (length=36 would hold them all): "
        "1 of 6 conversations, first at line 4.",
        "Left out, with no assistant token: 1 of 6 conversations, first at line 5.",
        "With a message or tool call that the template does not write: 1 of 6 conversations, "
        "first at line 6.",
    ]


def test_a_tool_call_that_the_template_ignores_is_counted(chat, caplog):
    chat(HELLO, record("A", CALL))()
    assert "template does not write: 1 of 2 conversations, first at line 2" in caplog.text


@pytest.mark.parametrize(("name", "message"), [("", "must be a file"), ("no", "No such file")])
def test_a_bad_path_is_named_before_the_tokenizer_is_fetched(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        Chat(tmp_path / name, tokenizer="./nowhere")()


def test_a_token_past_the_vocabulary(chat, tmp_path):
    small = chats.save_tokenizer(tmp_path / "small", vocab_size=271)
    loader = chat(HELLO, record("A", "<think>"), tokenizer=small)
    with pytest.raises(UserError, match="line 2: The token '<think>' has the number 271, past"):
        loader()
    assert dataclasses.replace(loader, vocab_size=272)()["targets"].max() == 271


def test_a_tokenizer_that_cannot_serve(chat, tmp_path):
    base = chats.save_tokenizer(tmp_path / "base", template=None)
    with pytest.raises(UserError, match=r"chats\.jsonl: The tokenizer .*base: .*no chat template"):
        chat(HELLO, tokenizer=base)()
    with pytest.raises(UserError, match="The chat template fails: Unexpected end"):
        chat(HELLO, template="{% for m in messages %}")()
    with pytest.raises(UserError, match="does not write the assistant's messages"):
        chat(HELLO, template="{{ messages[0].content }}")()
    (base / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="base: Cannot load it"):
        chat(HELLO, tokenizer=base)()
    (base / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"base: It has no tokenizer\.json"):
        chat(HELLO, tokenizer=base)()


def test_a_models_own_code_is_not_run(chat, tmp_path):
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    model = chats.save_tokenizer(tmp_path / "own", **own)
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(UserError, match="own files, which is never run"):
        chat(HELLO, tokenizer=model)()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"split": "test"}, "Chat.split must be None or 'train' or 'validation'"),
        ({"pack": True, "pairs": True}, "cannot pack pairs"),
        ({"template": "chat.jinja"}, "must be a template's text"),
        ({"tokenizer": len}, "a folder or a name"),
        ({"split": "train"}, "1 different prompts are too few"),
        ({"max_bytes": 1000}, "past max_bytes=1,000.*stream"),
    ],
)
def test_bad_settings(chat, fields, message):
    with pytest.raises(UserError, match=message):
        chat(HELLO, HELLO, **fields)()


def test_packing_fills_rows_with_the_same_whole_conversations(chat):
    plain = chat(*MANY, length=64, template=TEMPLATES["mistral"])
    packed = dataclasses.replace(plain, pack=True)
    assert sorted(shown(packed)) == sorted(shown(plain))
    segments = packed()["segment_ids"]
    assert len(segments) <= (segments > 0).sum() / 64 + 2
    assert np.isin(np.diff(segments)[segments[:, 1:] > 0], [0, 1]).all()


def test_the_splits_share_no_prompt_whatever_the_order_or_the_packing(chat):
    def prompts(records, **fields):
        loader = chat(*records, template=TEMPLATES["mistral"], fraction=0.25, **fields)
        return sorted(text.partition("[/INST]")[0] for text in shown(loader))

    records = MANY + [record(f"Q{i}", "other") for i in range(40)]
    train, held_out = (prompts(records, split=name) for name in ("train", "validation"))
    assert (len(train), len(held_out), set(train) & set(held_out)) == (60, 20, set())
    assert prompts(records[::-1], split="validation", pack=True) == held_out


def test_pairs(chat, caplog):
    prompt = turns("A", "B", "C")
    good, bad = (turns("A", "B", "C", answer) for answer in ("Good", "Bad"))
    forms = [
        {"prompt": prompt, "chosen": "Good", "rejected": "Bad"},
        {"prompt": prompt, "chosen": good[3:], "rejected": bad[3:]},
        {"prompt": "A", "chosen": good, "rejected": bad, "messages": good},
        {"prompt": "A", "chosen": "Good", "rejected": turns("", {"content": "", "weight": 0})[1:]},
    ]
    loader = chat(*forms, pairs=True)
    assert {x.shape for x in loader().values()} == {(3, 2, 160)}
    assert learnt(loader) == [["Good<|im_end|>"], ["Bad<|im_end|>"]] * 3
    assert len(set(shown(loader))) == 2
    assert "no assistant token: 1 of 4" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (HELLO, "needs 'chosen' and 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, "needs a 'prompt'"),
        ({"chosen": turns("A", "B"), "rejected": turns("C", "D")}, "identical up to"),
    ],
)
def test_a_bad_pair(chat, line, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        chat(line, pairs=True)()


def test_indexing_gives_the_same_rows_from_a_cache_that_follows_the_file(chat, monkeypatch, caplog):
    loader = chat(*MANY, record("A"), pack=True, split="train")
    rows = list(loader)
    toys.assert_same_bits({k: np.stack([row[k] for row in rows]) for k in rows[0]}, loader())
    assert len(pickle.dumps(loader)) < 3000  # A worker gets no tokens.
    with monkeypatch.context() as patch:
        patch.delattr(_corpus, "ChatTemplate")
        caplog.clear()
        toys.assert_same_bits(dataclasses.replace(loader)[-1], rows[-1])
        assert "no assistant token: 1 of 41" in caplog.text
    [cache] = (loader.cache_dir / "chats").iterdir()
    cache.write_bytes(cache.read_bytes()[:-5])
    with pytest.raises(UserError, match=f"damaged. Delete .*{cache.name}"):
        len(dataclasses.replace(loader))
    assert len(chat(HELLO)) == 1


def test_a_failed_pass_leaves_no_cache(chat, tmp_path):
    with pytest.raises(UserError, match="line 301"):
        len(chat(*[HELLO] * 300, "{"))
    assert not list((tmp_path / "chats").iterdir())
    with pytest.raises(UserError, match="Set cache_dir"):
        len(chat(HELLO, cache_dir=tmp_path / "chats.jsonl"))


def test_only_json_lines_may_be_larger_than_memory(chat):
    loader = chat(*[HELLO | {"note": "x" * 10**5}] * 200, max_bytes=1000)
    tracemalloc.start()
    count = sum(1 for _ in _conversations.read_records(loader.path, None, 1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, len(loader), peak < 10**7) == (200, 200, True)
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        len(chat(json.dumps(MANY), max_bytes=1000))


class Bigram(nn.Module):
    tokens: kd.kontext.Key = "batch.inputs"

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(512, 4)
        return {"hidden": embed(tokens), "head": embed.embedding}


def test_a_streamed_run_resumes_to_the_same_bits(chat, tmp_path):
    def train(name, steps, num_workers=0):
        loader = chat(*MANY, pack=True)
        ds = kd.data.py.DataSource(loader, shuffle=True, batch_size=4, num_workers=num_workers)
        keys = {"hidden": "preds.hidden", "head": "preds.head", "labels": "batch.targets"}
        losses = {"xent": kd.losses.ChunkedSoftmaxCrossEntropy(**keys, mask="batch.mask")}
        fields = {"train_losses": losses, "train_metrics": {}, "num_train_steps": steps}
        return toys.trainer(model=Bigram(), train_ds=ds, workdir=tmp_path / name, **fields).train()

    train("resumed", 3)
    toys.assert_same_bits(train("resumed", 9, num_workers=1)[0], train("whole", 9)[0])


def test_smollm2_gives_the_tokens_of_transformers(chat):
    try:
        folder = _hub.fetch(chats.SMOLLM2, _corpus.FILES)
    except UserError as error:
        pytest.skip(f"needs the tokenizer of SmolLM2: {error}")
    conversation = record("Say hi", "  Hi 🙂", "Hi 🙂", "def f():\n    pass\n")
    loader = chat(conversation, tokenizer=chats.SMOLLM2)
    peer = _hub.import_transformers().AutoTokenizer.from_pretrained(folder)
    tokens = peer.apply_chat_template(conversation["messages"])["input_ids"]
    rows = loader()
    assert rows["targets"][rows["segment_ids"] > 0].tolist() == tokens[1:]
    assert learnt(loader) == [["\n  Hi 🙂<|im_end|>", "def f():\n    pass\n<|im_end|>"]]
