"""Writes tiny_image_models/ and transformers_image_models.npz. Run it with a Python that has
PyTorch, `transformers` and PEFT."""

import pathlib
import shutil

import numpy as np

HERE = pathlib.Path(__file__).parent
TINY = HERE / "tiny_image_models"

LABELS = {"id2label": {0: "ant", 1: "bee", 2: "cow"}}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SIZES |= {"image_size": 16, "layer_norm_eps": 0.01}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 2]}
# One with labels has a head.
CONFIGS = {
    "vit": ("vit", SIZES | LABELS | {"intermediate_size": 12}),
    "vit_encoder": ("vit", SIZES | {"intermediate_size": 12, "qkv_bias": False}),
    "dinov2": ("dinov2", SIZES | LABELS | {"mlp_ratio": 2, "image_size": 28}),
    "dinov2_encoder": ("dinov2", SIZES | {"use_swiglu_ffn": True, "num_hidden_layers": 1}),
    "resnet": ("resnet", STAGES | LABELS),
    "resnet_basic": ("resnet", STAGES | LABELS | {"layer_type": "basic", "hidden_act": "silu"}),
    "resnet_encoder": (
        "resnet",
        STAGES | {"downsample_in_first_stage": True, "downsample_in_bottleneck": True},
    ),
}


def add_noise(model):
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            noise = 0.3 * torch.randn_like(x)
            x += noise.abs() if name.endswith("running_var") else noise


def tiny_model(name):
    family, fields = CONFIGS[name]
    has_head = "id2label" in fields
    auto = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model(family, **fields))
    add_noise(model)
    model.save_pretrained(TINY / name)
    return auto.from_pretrained(TINY / name).eval()


def run(model, images):
    """The logits, or else the last hidden states with their channels last."""
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    output = model(pixel_values=images.permute(0, 3, 1, 2), **options)
    x = output.logits if "logits" in output else output.last_hidden_state
    return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


def with_adapters(name, model, images):
    targets = {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **targets)).eval()
    for weight in model.parameters():
        weight += 0.3 * torch.randn_like(weight) * weight.requires_grad
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(TINY / f"{name}_lora", save_embedding_layers=False)
    (TINY / f"{name}_lora" / "README.md").unlink()
    return run(model, images)


if __name__ == "__main__":
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(TINY, ignore_errors=True)
    images = torch.randn(2, 16, 16, 3).half().float()
    wide = torch.randn(1, 12, 36, 3).half().float()  # Fewer rows of patches, and more columns.
    values = {"images": images.half(), "wide_images": wide.half()}
    for name in CONFIGS:
        model = tiny_model(name)
        values[name], values[f"wide_{name}"] = run(model, images), run(model, wide)
        if name == "resnet":
            values["resnet_training"] = run(model.train(), images)
            stem = model.resnet.embedder.embedder.normalization
            values |= {"resnet_mean": stem.running_mean, "resnet_var": stem.running_var}
        elif name in ("vit", "dinov2"):
            values[f"{name}_lora"] = with_adapters(name, model, images)
    np.savez_compressed(HERE / "transformers_image_models.npz", **values)
