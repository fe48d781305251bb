"""Small local stand-ins for what Gemma's examples would download. `kauldron` must be importable."""

import dataclasses
import string
import zlib

import jax
import numpy as np
from flax import traverse_util
from gemma import gm
from kauldron import kd
from sentencepiece import sentencepiece_model_pb2

VOCABULARY = 262_144  # Gemma's code holds the numbers of its special tokens, so it cannot shrink.
WRITTEN = []


def write_tokenizer(path):
    """One token a letter, and Gemma 3's special tokens at their numbers."""
    proto = sentencepiece_model_pb2.ModelProto()
    kinds = proto.SentencePiece
    pieces = {i: (x, kinds.CONTROL) for i, x in enumerate(["<pad>", "<eos>", "<bos>"])}
    pieces[3] = ("<unk>", kinds.UNKNOWN)
    marks = {105: "start_of_turn", 106: "end_of_turn", 255_999: "start_of_image"}
    pieces |= {i: (f"<{x}>", kinds.USER_DEFINED) for i, x in marks.items()}
    letters = ["▁" * 14, "▁", "\n", *string.ascii_letters, *string.punctuation]
    pieces |= {200 + i: (x, kinds.NORMAL) for i, x in enumerate(letters)}
    for number in range(VOCABULARY):
        piece, kind = pieces.get(number, (f"[{number}]", kinds.NORMAL))
        proto.pieces.add(piece=piece, type=kind, score=-1)
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    path.write_bytes(proto.SerializeToString())


def model_config():
    """Gemma 3 4B with one local and one global layer of width 16, and a one-layer SigLIP."""
    full = gm.nn.Gemma3_4B.config
    vision = full.vision_encoder.copy(
        siglip_encoder=full.vision_encoder.siglip_encoder.copy(
            width=8, depth=1, mlp_dim=16, num_heads=2, parent=None
        ),
        num_mm_tokens_per_image_prepool=256,
        image_height=224,
        image_width=224,
        parent=None,
    )
    sizes = {"embed_dim": 16, "hidden_dim": 32, "num_heads": 2, "num_kv_heads": 1, "head_dim": 8}
    layers = full.attention_types[4:6]
    return dataclasses.replace(full, **sizes, attention_types=layers, vision_encoder=vision)


def noise(path, like):
    rng = np.random.default_rng(zlib.crc32(jax.tree_util.keystr(path).encode()))
    return rng.normal(0, 0.3, like.shape).astype(like.dtype)


def write_checkpoint(path):
    model = gm.nn.Gemma3_4B(config=model_config(), dtype=np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 4), np.int32))["params"]
    params = jax.device_put(jax.tree.map_with_path(noise, shapes))
    gm.ckpts.save_params(params, path, wait_until_finished=True)


def rows(count, fields):
    """Random examples with those fields. Text is bytes where TFDS gives it."""
    rng = np.random.default_rng(0)

    def text():
        return "".join(rng.choice([*"abcdefgh "], rng.integers(3, 9)))

    whole = [
        {name: text().encode() for name in ("src", "dst", "sentence", "caption")}
        | {name: text() for name in ("instruction", "chosen_response", "rejected_response")}
        | {"label": np.int64(row % 2), "image": rng.integers(256, size=(8, 8, 3), dtype=np.uint8)}
        for row in range(count)
    ]
    return [{name: row[name] for name in fields} for row in whole]


@dataclasses.dataclass(frozen=True)
class FixedAdapters(kd.ckpts.InitTransform):
    """Gives LoRA's weights, which no checkpoint holds, the same start under both trainers."""

    wrapped: kd.ckpts.InitTransform

    def transform(self, state):
        def start(path, x):
            is_adapter = "'lora'" in jax.tree_util.keystr(path)
            return jax.device_put(noise(path, x) * 0.1, x.sharding) if is_adapter else x

        state = self.wrapped.transform(state)
        return state.replace(params=jax.tree.map_with_path(start, state.params))


@dataclasses.dataclass(frozen=True)
class WithoutEmptyDicts(kd.ckpts.InitTransform):
    """Gemma's `SkipLoRA` leaves these where adapters were, and its loader then fails."""

    wrapped: kd.ckpts.InitTransform

    def transform(self, state):
        params = traverse_util.unflatten_dict(traverse_util.flatten_dict(state.params))
        return self.wrapped.transform(state.replace(params=params))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Recorder(kd.train.KDMetricWriter):
    """Also keeps the numbers and texts in `WRITTEN`."""

    def write_scalars(self, step, scalars):
        WRITTEN.extend((self.collection, int(step), tag, float(x)) for tag, x in scalars.items())
        super().write_scalars(step, scalars)

    def write_texts(self, step, texts):
        WRITTEN.extend((self.collection, int(step), tag, list(x)) for tag, x in texts.items())
        super().write_texts(step, texts)
