"""Direct preference optimisation on a file of `prompt`, `chosen` and `rejected`.

kauldron-lite train --cfg=configs/dpo.py:model=HuggingFaceTB/SmolLM2-135M-Instruct,path=pairs.jsonl

The reference is the model under the adapters, so there is one copy of its weights.
"""

import dataclasses

import chat
import jax
import jax.numpy as jnp

from kauldron_lite import konfig, kontext, losses

with konfig.imports():
    from kauldron_lite import kd


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    path: str
    model: str = chat.SMOLLM2
    rank: int = 8


def get_config(args: ConfigArgs):
    cfg = chat.get_config(args)
    with_reference(cfg, args.rank)
    cfg.aux.update(lr=1e-4, beta=0.1, length=256, epochs=1)
    cfg.aux.chats.update(pairs=True, pack=False)
    cfg.train_losses = {"dpo": Dpo(beta=cfg.ref.aux.beta)}
    cfg.train_metrics = {"accuracy": Accuracy()}
    return cfg


def with_reference(cfg, rank):
    """Dropout is off, or the model would differ from its reference before any update."""
    if not rank:
        raise SystemExit("rank must be 1 or more: the reference is the model without adapters.")
    cfg.model.with_reference = True
    cfg.rng_streams = kd.train.RngStreams([kd.train.RngStream("dropout", train=False)])


def log_probs(preds, batch, temperature=None):
    """Of each token of the answers, and 0 elsewhere."""
    values = losses.token_log_probs(
        preds["hidden"], preds["head"], batch["targets"], temperature=temperature, class_axis=0
    )
    return jnp.where(batch["mask"], values, 0)


def margins(preds, batch):
    """How much further the chosen answer has risen above the reference than the rejected one."""
    gains = (log_probs(preds, batch) - log_probs(preds["reference"], batch)).sum(-1)
    return gains[:, 0] - gains[:, 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dpo(losses.Loss):
    """-log sigmoid(beta × margin), for each pair. A larger `beta` stays nearer the reference."""

    preds: kontext.Key = "preds"
    batch: kontext.Key = "batch"
    beta: float = 0.1

    def get_values(self, preds, batch):
        return -jax.nn.log_sigmoid(self.beta * margins(preds, batch))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy(losses.Loss):
    """The share of pairs with a positive margin. A tie counts as half."""

    preds: kontext.Key = "preds"
    batch: kontext.Key = "batch"

    def get_values(self, preds, batch):
        return (jnp.sign(margins(preds, batch)) + 1) / 2
