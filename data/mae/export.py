"""What --mode export writes. Every task's folder has these, beside what data/run/exports.py adds:

checkpoint.pth                    as Graphcore's and Meta's scripts read it
model.safetensors, config.json    after pre-training, transformers' ViTMAE; else timm's, which transformers loads too
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from ..batching import crops
from ..console import say
from ..errors import some
from ..formats import files, text, weights
from ..run import exports, fields
from ..run.fields import AnyConfig
from . import original
from .batches import centre_share
from .classes import name_of

THEIR_FILE = "checkpoint.pth"
TIMM_ACTIVATIONS = {"erf": "gelu", "tanh": "gelu_tanh"}
PROBE_EPS = 1e-6  # of the BatchNorm in a probe's head

VIT_MAE_USAGE = """In transformers:

```python
from transformers import AutoImageProcessor, ViTMAEForPreTraining

processor = AutoImageProcessor.from_pretrained("THIS_FOLDER")
model = ViTMAEForPreTraining.from_pretrained("THIS_FOLDER")
```

Graphcore's and Meta's scripts take `checkpoint.pth` as `--finetune`."""
ENCODER_ONLY = "transformers' ViTMAE has no place for a cross-attention decoder, so its files hold the encoder alone"
ENCODER_USAGE = f"""{ENCODER_ONLY}:

```python
from transformers import AutoImageProcessor, ViTMAEModel

processor = AutoImageProcessor.from_pretrained("THIS_FOLDER")
encoder = ViTMAEModel.from_pretrained("THIS_FOLDER", mask_ratio=0.0)
```

`checkpoint.pth` has the decoder too. Graphcore's and Meta's scripts take it as `--finetune`."""
CLASSIFIER_USAGE = """In transformers, with timm installed:

```python
from transformers import pipeline

print(pipeline("image-classification", "THIS_FOLDER")("photo.jpg"))
```

In timm:

```python
import timm

model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
names = model.pretrained_cfg["label_names"]
```

`checkpoint.pth` has the layout of Graphcore's and Meta's scripts."""


def write(folder: str, state: Mapping[str, Tensor], cfg: AnyConfig, step: float | None) -> None:
    """On one rank. `state` has the model's tensors, under our names."""
    preprocessing = {
        "input_size": [3, cfg.input_size, cfg.input_size],
        "crop_pct": centre_share(cfg),
        "crop_mode": "center",
        "interpolation": "bicubic",
        "mean": crops.MEAN,
        "std": crops.STD,
    }
    settings = {**fields.values(cfg, *fields.BROUGHT_BY_INIT, variant=cfg.task), "centre_crop": centre_share(cfg)}
    content = {"model": dict(state), "settings": settings}
    if cfg.task == "pretrain":
        usage = _write_vit_mae(folder, state, {**vars(cfg), **settings})
        summary = "A vision transformer, pre-trained as a masked autoencoder"
        labels = []
    else:
        summary = f"A vision transformer that sorts images into {cfg.nb_classes} classes"
        labels = [name_of(number, cfg.class_names) for number in range(cfg.nb_classes)]
        usage = _write_timm(folder, _with_plain_head(state), cfg, labels, preprocessing)
        content["class_names"] = cfg.class_names
    weights.write(files.join(folder, THEIR_FILE), content)
    exports.write(folder, cfg, THEIR_FILE, summary, step, labels, preprocessing, usage=usage)


def _write_vit_mae(folder: str, state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> str:
    """Returns what the model card is to say."""
    is_cross = settings["decoder"] == "cross"
    if is_cross:
        say(f"note: {ENCODER_ONLY}; {THEIR_FILE} has both")
        state = {name: tensor for name, tensor in state.items() if not name.startswith(("decoder_", "mask_token"))}
    known = original.vit_mae_names(settings["depth"], settings["decoder_depth"])
    weights.require_place(set(state) - known, "ViTMAE's layout")
    original.write_transformers(folder, state, settings)
    return ENCODER_USAGE if is_cross else VIT_MAE_USAGE


def _with_plain_head(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A probe's head is a BatchNorm and a linear layer, which outside training are one linear layer."""
    plain = dict(state)
    if "head.0.running_var" in state:
        del plain["head.0.num_batches_tracked"]
        deviation = (plain.pop("head.0.running_var") + PROBE_EPS).sqrt()  # (D,)
        plain["head.weight"] = plain.pop("head.1.weight") / deviation  # (C, D)
        plain["head.bias"] = plain.pop("head.1.bias") - plain["head.weight"] @ plain.pop("head.0.running_mean")
    return plain


def _write_timm(
    folder: str, state: dict[str, Tensor], cfg: AnyConfig, labels: list[str], preprocessing: Mapping[str, Any]
) -> str:
    """As timm saves a model for the hub, unless the script has added tensors. Returns what the model card is to say."""
    known = {*original.vit_mae_names(cfg.depth, 0), "fc_norm.weight", "fc_norm.bias", "head.weight", "head.bias"}
    added = sorted(set(state) - known)
    if added:
        say(f"note: timm's layout has no place for {some(added)}, so only this script can load the export")
        for name in ("model.safetensors", "config.json"):  # those of an earlier export would be another model's
            files.remove(files.join(folder, name))
        return ""
    pooling = "avg" if cfg.global_pool else "token"
    config = {
        "architecture": "vit_base_patch16_224",  # whose sizes `model_args` replaces
        "num_classes": cfg.nb_classes,
        "num_features": cfg.width,
        "global_pool": pooling,
        "label_names": labels,
        "model_args": {
            "img_size": cfg.input_size,
            "patch_size": cfg.patch_size,
            "embed_dim": cfg.width,
            "depth": cfg.depth,
            "num_heads": cfg.heads,
            "global_pool": pooling,
            "act_layer": TIMM_ACTIVATIONS[cfg.gelu_type],
        },
        "pretrained_cfg": {
            **preprocessing,
            "fixed_input_size": True,
            "num_classes": cfg.nb_classes,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    files.write_bytes(files.join(folder, "model.safetensors"), safetensors.torch.save(state, {"format": "pt"}))
    text.write_json(files.join(folder, "config.json"), config)
    return CLASSIFIER_USAGE
