"""The real ViT, DINOv2 and ResNet beside `transformers`: as published, and after an export.

    python -m benchmarks.image_check PYTHON [MODEL ...]

PYTHON has PyTorch, `transformers` and PEFT. It runs this file too, on what the first run saved.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

MODELS = ("google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50")
CLASSES, TOLERANCE = ["ant", "bee", "cow"], 1e-3
RNG = np.random.default_rng(0)
IMAGES = {
    "224×224": RNG.normal(size=(2, 224, 224, 3)).astype(np.float32),
    "112×336": RNG.normal(size=(2, 112, 336, 3)).astype(np.float32),
}
SMALL = RNG.normal(size=(2, 112, 112, 3)).astype(np.float32)


class Loader:
    def __call__(self):
        return {"image": SMALL, "label": np.array([0, 2])}

    def classes_by_field(self):
        return {"label": CLASSES}


def ours(name, folder):
    """Saves the published model's outputs, and a new head with adapters after three steps."""
    import jax
    import optax

    from kauldron_lite import kd

    keys = {"logits": "preds.logits", "labels": "batch.label"}
    data = kd.data.InMemoryPipeline(loader=Loader(), batch_size=2)
    model = kd.nn.from_pretrained(name)
    trainer = kd.train.Trainer(
        model=model,
        train_ds=data,
        train_losses={"mean": kd.losses.Value(values="preds.features")},
        optimizer=optax.adam(1e-3),
        num_train_steps=3,
    )
    state, values = trainer.init_state(skip_optimizer=True), {}
    for size, images in IMAGES.items():
        preds = jax.jit(model.apply)({"params": state.params, **state.collections}, images)
        values[size] = preds.get("logits", preds["hidden"])

    trainer = trainer.replace(
        model=kd.nn.Lora(kd.nn.from_pretrained(name, num_classes=3), layers=".*"),
        train_losses={"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)},
        optimizer=kd.optim.partial_updates(
            trainer.optimizer, kd.optim.select(["lora", "classifier"])
        ),
    )
    trained = kd.export.TrainedModel(trainer, trainer.train()[0])
    values["tuned"] = trained.predict(data, "preds.logits")["preds.logits"]
    for layout in {"huggingface", "peft"} & set(trainer.model.export_layouts):
        trained.export(folder / layout, layout=layout)
    np.savez(folder / "ours.npz", **values)


def peer(name, folder):
    """Prints the largest differences."""
    import peft
    import torch
    import transformers

    def gap(model, images, expected):
        options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
        with torch.no_grad():
            output = model.eval()(pixel_values=torch.tensor(images).permute(0, 3, 1, 2), **options)
        found = output.logits if "logits" in output else output.last_hidden_state
        return float(np.abs(found.numpy() - expected).max())

    values, classifier = np.load(folder / "ours.npz"), transformers.AutoModelForImageClassification
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(name)
    gaps = {size: gap(model, images, values[size]) for size, images in IMAGES.items()}

    model, problems = classifier.from_pretrained(folder / "huggingface", output_loading_info=True)
    assert not any(problems.values()), problems
    assert list(model.config.id2label.values()) == CLASSES
    gaps["huggingface"] = gap(model, SMALL, values["tuned"])
    if (folder / "peft").exists():
        base = classifier.from_pretrained(name, num_labels=3, ignore_mismatched_sizes=True)
        gaps["peft"] = gap(
            peft.PeftModel.from_pretrained(base, folder / "peft"), SMALL, values["tuned"]
        )
    print(json.dumps(gaps))


def main(python, *names):
    worst = 0.0
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            ours(name, pathlib.Path(folder))
            command = [python, __file__, "--peer", name, folder]
            gaps = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        print(name, ", ".join(f"{key}: {gap:.1e}" for key, gap in gaps.items()), flush=True)
        worst = np.max([worst, *gaps.values()])
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--peer":
        peer(sys.argv[2], pathlib.Path(sys.argv[3]))
    else:
        sys.exit(main(*sys.argv[1:]))
