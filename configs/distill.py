"""Teaches a small image model what a larger one has learnt from the same folder.

kauldron-lite train --cfg=configs/image_folder.py:path=pets,model=facebook/dinov2-small
kauldron-lite export runs/image_folder --out=tuned --layout=huggingface
kauldron-lite train --cfg=configs/distill.py:path=pets,teacher=tuned,model=microsoft/resnet-18
"""

import dataclasses

import flax.linen as nn
import image_folder
import numpy as np

from kauldron_lite import konfig, kontext
from kauldron_lite.data.loaders import ImageFolder
from kauldron_lite.nn import from_pretrained, set_train_property

with konfig.imports():
    import operator

    from kauldron_lite import kd


@dataclasses.dataclass(frozen=True)
class ConfigArgs:
    path: str
    teacher: str  # A classifier of these classes, as `export --layout=huggingface` writes it.
    model: str = "microsoft/resnet-18"  # The student
    size: int | None = None  # Both see the same images; by default of the student's size.
    stream: bool = False


def get_config(args: ConfigArgs):
    classes, teacher = ImageFolder(args.path).vocabulary(), from_pretrained(args.teacher)
    if list(getattr(teacher, "class_names", ())) != classes:
        raise SystemExit(
            f"{args.teacher} is no classifier of {classes}. Fine-tune it on them first."
        )
    cfg = image_folder.fine_tuning(args, classes)
    cfg.aux.update(temperature=2.0, teacher_share=0.9)
    # On blends that no label describes well, the teacher has the most to add.
    cfg.train_ds.batch_transforms["mix"] = kd.data.augment.MixUp(num_classes=len(classes))

    ours = cfg.eval_ds.batch_transforms["normalize"]
    cfg.model = operator.call(
        Distillation,
        student=cfg.model,
        teacher=kd.nn.from_pretrained(args.teacher),
        scale=tuple(np.divide(ours.std, teacher.image_std).tolist()),
        shift=tuple((np.subtract(ours.mean, teacher.image_mean) / teacher.image_std).tolist()),
    )
    cfg.train_losses["xent"].weight = 1 - cfg.ref.aux.teacher_share
    cfg.train_losses["kl"] = kd.losses.KLDivergence(
        logits="preds.logits",
        teacher_logits="preds.teacher_logits",
        temperature=cfg.ref.aux.temperature,
        weight=cfg.ref.aux.teacher_share,
    )
    cfg.optimizer.layers.layers = ["student.embeddings", r"student\.layer_\d+"]
    cfg.optimizer = kd.optim.partial_updates(cfg.optimizer, mask=kd.optim.select("student"))
    return cfg


class Distillation(nn.Module):
    """Gives the student's predictions, and the teacher's logits. An export is of the student."""

    student: nn.Module
    teacher: nn.Module
    scale: tuple[float, ...]  # With `shift`, turns the student's normalisation into the teacher's.
    shift: tuple[float, ...]
    image: kontext.Key = "batch.image"

    export_layouts = ("huggingface",)

    def __call__(self, image):
        with set_train_property(False):
            taught = self.teacher(image * np.float32(self.scale) + np.float32(self.shift))
        return self.student(image) | {"teacher_logits": taught["logits"]}

    @nn.nowrap
    def export_params(self, params, layout):
        return self.student.export_params(params["student"], layout)

    @nn.nowrap
    def export_collections(self, collections, layout):
        own = {name: x.get("student", {}) for name, x in collections.items()}
        return self.student.export_collections(own, layout)

    @nn.nowrap
    def with_classes(self, classes):
        return self.clone(student=self.student.with_classes(classes))

    @nn.nowrap
    def export_files(self, layout):
        return self.student.export_files(layout)
