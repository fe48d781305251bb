"""Trains one example, shrunk, on Kauldron if that is installed, and else on this package.

python -m benchmarks.gemma_check.train EXAMPLE.py FOLDER
"""

import importlib.util
import json
import pathlib
import runpy
import sys

import ml_collections

STEPS, BATCH_SIZE, LENGTH = 4, 2, 32
FIELDS = {
    "mtnt/en-fr": ("src", "dst"),
    "glue/cola": ("sentence", "label"),
    "ai2dcaption": ("image", "caption"),
    "argilla/distilabel-math-preference-dpo": (
        "instruction",
        "chosen_response",
        "rejected_response",
    ),
}


def call(name, **fields):
    return {"__qualname__": name if ":" in name else f"{__package__}.small:{name}", **fields}


def shrink(node, folder, workers):
    """Replaces each size, data set and remote path below `node`, and leaves the rest."""
    if isinstance(node, list | tuple):
        for child in node:
            shrink(child, folder, workers)
    if not isinstance(node, ml_collections.ConfigDict):
        return node
    callee = str(node.get("__qualname__")).rpartition(".")[2]
    for key in list(node.keys()):
        if (child := shrink(node[key], folder, workers)) is not node[key]:
            node[key] = child
    match callee:
        case "Gemma3_4B":
            node.config, node.dtype = call("model_config"), call("numpy:dtype", **{"0": "float32"})
        case "LoRA":
            node.dtype = call("numpy:dtype", **{"0": "float32"})
        case "Gemma3Tokenizer":
            node.path = str(folder / "tokenizer.model")
        case "LoadCheckpoint":
            node["path"] = None
            node["path"] = str(folder / "checkpoint")
        case "SkipLoRA":
            node.wrapped = call("WithoutEmptyDicts", wrapped=node.wrapped)
        case "Seq2SeqTask" | "ContrastiveTask" if node.max_length:
            node.max_length = LENGTH
        case "Pad":
            node.max_length = 192
        case "EveryNSteps":
            node["0"] = STEPS
        case "SamplerEvaluator":
            node.max_new_tokens, node.cache_length = 4, 512
        case "Tfds" | "HuggingFace":
            return call(
                "kauldron.kd:data.py.DataSource",
                data_source=call("rows", count=8, fields=FIELDS[node.get("name") or node.path]),
                batch_size=node.batch_size and BATCH_SIZE,
                num_epochs=node.num_epochs,
                transforms=node.transforms,
                shuffle=False,
                num_workers=0 if node.num_epochs else workers,
            )
    return node


def export_and_sample(trainer, state, name, folder):
    """What Gemma says, from the weights that it has read from our export."""
    import jax
    import numpy as np
    from gemma import gm

    from kauldron_lite import kd

    kd.export.TrainedModel(trainer, state).export(folder / f"{name}_export", layout="orbax")
    params = gm.ckpts.load_params(folder / f"{name}_export")
    jax.tree.map(np.testing.assert_array_equal, params, state.params)
    model = trainer.model
    if isinstance(model, gm.nn.AnchoredPolicy):
        model, params = model.policy, params["policy"]
    if not isinstance(model, gm.nn.LoRA):
        model = model.copy(return_last_only=None, parent=None)
    tokenizer = gm.text.Gemma3Tokenizer(folder / "tokenizer.model")
    sampler = gm.text.Sampler(model=model, params=params, tokenizer=tokenizer, cache_length=512)
    return sampler.sample("abc", max_new_tokens=4)


def main(example, folder):
    if is_ours := importlib.util.find_spec("kauldron") is None:
        from kauldron_lite import compat

        compat.install()
    from kauldron import konfig

    from benchmarks.gemma_check import small

    if not (folder / "checkpoint").exists():
        small.write_tokenizer(folder / "tokenizer.model")
        small.write_checkpoint(folder / "checkpoint")
    name = f"{example.stem}_{'ours' if is_ours else 'kauldron'}"
    cfg = shrink(runpy.run_path(example)["get_config"](), folder, workers=int(is_ours))
    cfg.init_transform = call("FixedAdapters", wrapped=cfg.init_transform)
    cfg.workdir, cfg.writer = str(folder / name), call("Recorder")
    cfg.num_train_steps, cfg.log_metrics_every = STEPS, 1
    if "gs://" in (text := cfg.to_json()) or "CheckpointPath" in text:
        sys.exit(f"{example} names a remote file for which there is no stand-in.")
    trainer = konfig.resolve(cfg)
    state, _ = trainer.train()

    first = int(is_ours)  # Kauldron counts from 0, and makes one more update after evaluating.
    result = {
        f"{part}/{tag}@{step - first if part == 'train' else step}": value
        for part, step, tag, value in small.WRITTEN
        if tag.startswith(("losses/", "summaries/"))
        and (step - first < STEPS if part == "train" else step == STEPS)
    }
    sample = export_and_sample(trainer, state, name, folder) if is_ours else None
    (folder / f"{name}.json").write_text(json.dumps({"written": result, "sample": sample}))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]).resolve())
