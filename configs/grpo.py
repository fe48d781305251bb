"""GRPO: the model answers each prompt several times, and moves towards its better answers.

kauldron-lite train --cfg=configs/grpo.py:model=HuggingFaceTB/SmolLM2-135M-Instruct

The toy task is to answer in capitals. For a task of your own, change `PROMPTS` and `reward`.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import chat
import dpo
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import callbacks, konfig, kontext, losses, nn

with konfig.imports():
    from kauldron_lite import kd

TOPICS = ["cats", "rain", "music", "the sea", "bread", "trains", "winter", "the moon"]
PROMPTS = [f"Shout something about {topic}!" for topic in TOPICS]


def reward(prompt, answer):
    """Any Python, with no state of its own. Here, the share of the answer that is capitals."""
    return sum(map(str.isupper, answer)) / max(len(answer), 1)


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    model: str = chat.SMOLLM2
    rank: int = 8


def get_config(args: ConfigArgs):
    cfg = chat.tuning(args.model, args.rank, lr=5e-4)
    dpo.with_reference(cfg, args.rank)
    cfg.update(num_train_steps=30, log_metrics_every=1)
    cfg.aux.update(temperature=1.0, num_tokens=16, num_prompts=2, group_size=8, beta=0.02)
    bot = kd.nn.Chatbot(
        cfg.ref.model, num_tokens=cfg.ref.aux.num_tokens, temperature=cfg.ref.aux.temperature
    )
    rollouts = Rollouts(
        bot=bot,
        precision=kd.train.Precision(cfg.ref.precision),
        prompts=PROMPTS,
        reward=reward,
        num_prompts=cfg.ref.aux.num_prompts,
        group_size=cfg.ref.aux.group_size,
    )
    cfg.train_ds = kd.data.OnPolicyPipeline(make_batch=rollouts)
    cfg.train_losses = {"grpo": Grpo(beta=cfg.ref.aux.beta, temperature=cfg.ref.aux.temperature)}
    cfg.train_metrics = {"reward": kd.losses.Value(values="batch.reward")}
    cfg.callbacks = {"reward": ShowReward()}
    return cfg


@dataclasses.dataclass
class ShowReward(callbacks.Callback):
    """The loss stays near 0 however well the model does, so this prints what does tell."""

    def on_step_end(self, ctx):
        mean = ctx.metrics["train/metrics/reward"]
        logging.getLogger("kauldron_lite").info("reward at step %d: %.4g", ctx.step, mean)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollouts:
    """Makes a batch: `group_size` answers to each of `num_prompts` prompts, with their rewards."""

    bot: nn.Chatbot
    precision: object
    prompts: Sequence
    reward: Callable
    num_prompts: int
    group_size: int

    def __call__(self, state, key):
        if self.group_size < 2:
            raise SystemExit("group_size must be 2 or more: answers are judged against each other.")
        choice_key, sample_key = jax.random.split(key)
        chosen = jax.random.randint(choice_key, self.num_prompts, 0, len(self.prompts))
        prompts = [self.prompts[i] for i in np.repeat(np.asarray(chosen), self.group_size)]
        with self.precision.apply():
            samples = self.bot.sample(state.params, prompts, sample_key)
        rewards = np.array(list(map(self.reward, prompts, samples["texts"])), float)
        if not np.isfinite(rewards).all():
            index = np.isfinite(rewards).argmin()
            raise SystemExit(f"The reward of {samples['texts'][index]!r} is not a finite number.")
        groups = rewards.reshape(-1, self.group_size)
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )
        return {
            "inputs": samples["tokens"][:, :-1],
            "targets": samples["tokens"][:, 1:],
            "mask": samples["mask"][:, 1:],
            "reward": np.float32(rewards),
            "advantage": np.float32(advantages).reshape(-1, 1),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(losses.Loss):
    """For each token: -advantage × ratio + beta × KL, averaged over the batch's answer tokens.

    A batch makes one update, so the ratio of the new probability to the old is 1 and needs no
    clipping. Only its gradient counts. Probabilities are at the temperature of the sampling.
    """

    preds: kontext.Key = "preds"
    batch: kontext.Key = "batch"
    mask: kontext.Key = "batch.mask"
    beta: float = 0.02
    temperature: float = 1.0

    def get_values(self, preds, batch):
        own = dpo.log_probs(preds, batch, self.temperature)
        values = -batch["advantage"] * jnp.exp(own - jax.lax.stop_gradient(own))
        if self.beta:  # Else the reference is never computed.
            gap = dpo.log_probs(preds["reference"], batch, self.temperature) - own
            values += self.beta * (jnp.expm1(gap) - gap)
        return values
