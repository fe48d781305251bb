import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys
from tests.data.loaders import chats
from tests.models import decoders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("model"))


class Parrot(nn.Module):
    """Says its script after each line break. It has no stop tokens of its own."""

    script: tuple[int, ...]

    def __call__(self, tokens, *, start, cache_size):
        following = (
            jnp.zeros(273, int).at[np.array(self.script[:-1])].set(np.array(self.script[1:]))
        )
        return {"logits": nn.one_hot(following[tokens], 273)}


def test_a_prompt_has_the_tokens_of_training_and_the_answer_ends_with_the_turn(folder, tmp_path):
    records = [chats.record("Hi", "Ho", "Again?", "Ok"), chats.record("Go", "Ok")]
    loader = kd.data.loaders.Chat(
        chats.write(tmp_path / "c", *records), tokenizer=folder, length=99
    )
    parrot = Parrot(tuple(kd.nn.Tokenize(folder)("\nOk<|im_end|>x")))
    bot = kd.nn.Chatbot(parrot, tokenizer=folder, num_tokens=8)
    found = bot.sample({}, list(loader.prompts()))
    assert found["texts"] == ["Ok", "Ok"]
    for tokens, length, row in zip(
        found["tokens"], found["lengths"], loader()["inputs"], strict=True
    ):
        np.testing.assert_array_equal(tokens[:length], row[:length])
    assert found["mask"].sum(1).tolist() == [3, 3]
    toys.assert_same_bits(bot.sample({}, [records[0]["messages"][:-1], "Go"]), found)


def test_the_prompts_of_a_split_come_once_each(folder, tmp_path):
    records = [chats.record(f"{i % 10}?", f"{i}") | {"tools": [{"name": "f"}]} for i in range(20)]
    path = chats.write(tmp_path / "c", *records)
    train, held_out = (
        list(kd.data.loaders.Chat(path, tokenizer=folder, split=split, fraction=0.3).prompts())
        for split in ("train", "validation")
    )
    assert len(held_out) == 3
    assert sorted(train + held_out, key=str) == [
        {"messages": chats.turns(f"{i}?"), "tools": [{"name": "f"}]} for i in range(10)
    ]


def test_a_prompt_that_ends_with_the_assistants_turn_is_left_out(folder, tmp_path):
    twice = chats.record("Hi", "Ho", {"role": "assistant", "content": "Ho again"})
    path = chats.write(tmp_path / "c", twice, chats.record("Go", "Ok"))
    prompts = list(kd.data.loaders.Chat(path, tokenizer=folder).prompts())
    assert prompts == [{"messages": chats.turns("Go"), "tools": None}]


def test_a_prompt_has_its_records_system_message_as_in_training(folder, tmp_path):
    system = {"system": "Be brief."}
    path = chats.write(tmp_path / "c", chats.record("Go", "Ok") | system)
    (row,) = kd.data.loaders.Chat(path, tokenizer=folder, length=99)()["inputs"]
    bot = kd.nn.Chatbot(Parrot((0, 1)), tokenizer=folder, num_tokens=1)
    found = bot.sample({}, [chats.record("Go") | system])
    length = found["lengths"][0] - 1
    np.testing.assert_array_equal(found["tokens"][0, :length], row[:length])


def test_padding_stays_within_the_positions_of_a_gpt2(folder):
    class Silent(kd.nn.Gpt2):
        def __call__(self, tokens, *, start, cache_size):
            assert 32 < cache_size <= self.max_length
            return {"logits": jnp.zeros((*tokens.shape, 273))}

    bot = kd.nn.Chatbot(Silent(max_length=60), tokenizer=folder, num_tokens=2)
    assert bot.sample({}, ["Hello"])["tokens"].shape == (1, 60)
    with pytest.raises(UserError, match=r"more than the 60 of Gpt2\.max_length"):
        bot.answer({}, "x" * 60)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("Hi", "must be a list"),
        ([], "no prompt"),
        (["Hi", chats.turns("Hi", "Ho")], "Prompt 1.*ends with the assistant's turn"),
        ([{"role": "user", "content": "Hi"}], "needs 'messages'"),
        ([[{"role": "human", "content": "Hi"}]], "no role 'human'"),
        (["\ud800"], "not a valid character"),
        (["x" * 200], "and an answer of 128 are more than the 256"),
    ],
)
def test_a_bad_prompt(folder, prompts, message):
    with pytest.raises(UserError, match=message):
        kd.nn.Chatbot(kd.nn.from_pretrained(folder)).sample({}, prompts)


def test_a_model_with_no_tokenizer_or_with_nans(folder):
    class Broken(nn.Module):
        def __call__(self, tokens, **_):
            return {"logits": jnp.full((*tokens.shape, 273), jnp.nan)}

    with pytest.raises(UserError, match="A Broken is not from from_pretrained"):
        kd.nn.Chatbot(Broken())
    with pytest.raises(UserError, match="logits are NaN"):
        kd.nn.Chatbot(Broken(), tokenizer=folder, num_tokens=1).answer({}, "Hi")


def test_a_reference_starts_from_the_same_collections_and_leaves_them_alone():
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x):
            count = self.variable("cache", "count", jnp.zeros, ())
            count.value += 1
            return {"y": nn.Dense(1, name="dense")(x), "count": count.value}

    model, x = kd.nn.Lora(Counting(), "dense", with_reference=True), np.ones((1, 2), "f")
    variables = jax.tree.map(jnp.ones_like, jax.eval_shape(model.init, jax.random.key(0), x))
    preds, after = model.apply(variables, x, mutable=["cache"])
    assert (preds["y"], preds["reference"]["y"]) == (3 + 2 * 2 * 8, 3)
    assert preds["count"] == preds["reference"]["count"] == after["cache"]["count"] == 2
    with pytest.raises(UserError, match="needs a model that gives a dict"):
        kd.nn.Lora(nn.Sequential([nn.Dense(1)]), ".*", with_reference=True).init(
            jax.random.key(0), x
        )


def test_a_reference_keeps_segments_apart():
    model = kd.nn.Lora(decoders.tiny("llama"), ".*", with_reference=True)
    weights = decoders.weights("llama")["params"]
    specs = decoders.specs(model)["params"]
    params = jax.tree.map_with_path(
        lambda path, x: kd.kontext.get_by_path(weights, kd.kontext.dotted(path), np.ones(x.shape)),
        specs,
    )
    tokens = np.tile(decoders.TOKENS, 2)[None]
    batch = {"segment_ids": np.broadcast_to(np.repeat([1, 2], 20), tokens.shape)}
    preds = jax.jit(model.apply)({"params": params}, tokens, batch=batch)
    decoders.assert_matches(preds["reference"]["logits"][0, :, 20:], "llama_logits")
