"""Fine-tunes a language model on a file of conversations. It needs the extra `pretrained`.

kauldron-lite train --cfg=configs/chat.py:model=HuggingFaceTB/SmolLM2-135M-Instruct,path=chats.jsonl
kauldron-lite chat runs/chat
"""

import dataclasses
import functools
import itertools
import logging
import textwrap

import jax

from kauldron_lite import evals, konfig, nn

with konfig.imports():
    import operator
    from dataclasses import replace

    import optax

    from kauldron_lite import kd

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    path: str
    model: str = SMOLLM2  # A name on the Hugging Face Hub, or a folder.
    rank: int = 8  # Of LoRA's adapters. 0 trains every weight instead.


def get_config(args: ConfigArgs):
    cfg = tuning(args.model, args.rank, lr=5e-4 if args.rank else 2e-5)
    cfg.aux.update(length=512, batch_size=2 * jax.device_count(), epochs=3, eval_every=50)
    cfg.aux.chats = kd.data.loaders.Chat(
        args.path, tokenizer=args.model, length=cfg.ref.aux.length, pack=True
    )
    cfg.train_ds = rows(cfg, "train", num_epochs=cfg.ref.aux.epochs)
    cfg.eval_ds = rows(cfg, "validation")
    cfg.train_losses = {
        "xent": kd.losses.ChunkedSoftmaxCrossEntropy(
            hidden="preds.hidden",
            head="preds.head",
            labels="batch.targets",
            mask="batch.mask",
            class_axis=0,
        )
    }
    cfg.checkpointer.save_interval_steps = cfg.ref.aux.eval_every
    run = kd.evals.EveryNSteps(cfg.ref.aux.eval_every)
    cfg.evals = {
        "eval": kd.evals.Evaluator(run=run, num_batches=32),
        "samples": operator.call(Samples, run=run, num_prompts=3, num_tokens=48),  # Called later.
    }
    return cfg


def tuning(source, rank, lr):
    """The model and the optimizer, which dpo.py and grpo.py share."""
    cfg = kd.train.Trainer(log_metrics_every=10)
    cfg.precision = "bfloat16" if has_fast_bfloat16() else "float32"
    cfg.aux = {"lr": lr}
    cfg.checkpointer = kd.ckpts.Checkpointer(save_interval_steps=None, save_interval_secs=300)
    cfg.model = kd.nn.from_pretrained(source, dtype="float32", remat=False)
    # After a short warm-up the rate stays, so it need not know the number of steps.
    cfg.schedules = {"learning_rate": optax.linear_schedule(cfg.ref.aux.lr / 5, cfg.ref.aux.lr, 4)}
    cfg.optimizer = kd.optim.named_chain(
        clip=optax.clip_by_global_norm(1.0),
        adam=optax.adam(learning_rate=cfg.ref.schedules["learning_rate"]),
    )
    if rank:
        cfg.model.dtype = cfg.ref.precision  # Frozen weights need no more bits than their products.
        cfg.model = kd.nn.Lora(model=cfg.model, layers=".*", rank=rank, alpha=16)
        cfg.optimizer = kd.optim.partial_updates(cfg.optimizer, mask=kd.optim.select("lora"))
    return cfg


def has_fast_bfloat16():
    """A TPU has, and so has an NVIDIA GPU from Ampere on."""
    device = jax.devices()[0]
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (generation.isdigit() and int(generation) >= 8)


def rows(cfg, split, **fields):
    loader = replace(cfg.ref.aux.chats, split=split)
    return kd.data.InMemoryPipeline(
        loader=loader, batch_size=cfg.ref.aux.batch_size, shuffle=True, **fields
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Samples(evals.EvaluatorBase):
    """The likeliest answers to the first held-out prompts, on the console and in TensorBoard."""

    num_prompts: int
    num_tokens: int

    def evaluate(self, state, step):
        with self.base_cfg.precision.apply():
            answers = self.bot.sample(state.params, self.prompts)["texts"]
        questions = [prompt["messages"][-1]["content"] for prompt in self.prompts]
        texts = [
            f"> {textwrap.shorten(q, 200)}\n{a}" for q, a in zip(questions, answers, strict=True)
        ]
        shown = textwrap.indent("\n".join(texts), "  ")
        logging.getLogger("kauldron_lite").info("Answers at step %d:\n%s", step, shown)
        self.writer.write_texts(step, {"answers": texts})
        self.writer.flush()

    @functools.cached_property
    def prompts(self):
        return list(itertools.islice(self.base_cfg.eval_ds.loader.prompts(), self.num_prompts))

    @functools.cached_property
    def bot(self):
        chats = self.base_cfg.eval_ds.loader
        return nn.Chatbot(
            self.base_cfg.model,
            tokenizer=chats.tokenizer,
            revision=chats.revision,
            template=chats.template,
            num_tokens=self.num_tokens,
        )
