"""MAE weights as Graphcore, Meta and transformers store them. Our own tensor names are Meta's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..batching import crops
from ..errors import UserError
from ..formats import files, text, weights
from ..formats.vit import from_transformers, to_transformers

HUB_CONFIG = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "decoder_width": "decoder_hidden_size",
    "decoder_depth": "decoder_num_hidden_layers",
    "decoder_heads": "decoder_num_attention_heads",
    "input_size": "image_size",
    "patch_size": "patch_size",
    "norm_eps": "layer_norm_eps",
    "norm_pix_loss": "norm_pix_loss",
    "mask_ratio": "mask_ratio",
}
ACTIVATIONS = {"erf": "gelu", "tanh": "gelu_pytorch_tanh"}
RELEASED_HEADS = {768: 12, 1024: 16, 1280: 16}  # by width; a file of weights does not state them


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]  # float32, under our names
    settings: dict[str, Any]  # the flags that the file implies
    epoch: int | None = None  # the last finished one
    optimizer: Any = None


def _sizes(state: Mapping[str, Tensor]) -> dict[str, Any]:
    def depth(prefix: str) -> int:
        return len({name.split(".")[1] for name in state if name.startswith(prefix)})

    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    sizes: dict[str, Any] = {"width": width, "patch_size": patch, "depth": depth("blocks.")}
    if width in RELEASED_HEADS:
        sizes["heads"] = RELEASED_HEADS[width]
    if "pos_embed" in state:
        sizes["input_size"] = patch * math.isqrt(state["pos_embed"].shape[1] - 1)
    if "mask_token" in state:
        sizes.update(decoder_width=state["mask_token"].shape[-1], decoder_depth=depth("decoder_blocks."))
    for task, head in [("finetune", "head.weight"), ("probe", "head.1.weight")]:
        if head in state:
            sizes.update(task=task, nb_classes=len(state[head]), global_pool="fc_norm.weight" in state)
    return sizes


def read(path: str, offline: bool = False) -> Checkpoint:
    """A file of Graphcore's or Meta's, or a transformers file, folder or hub name. The keys tell which."""
    is_file = files.exists(path) and not files.is_dir(path)
    content = weights.read(path if is_file else weights.model_file(path, weights.MODEL_FILES, offline))
    state, config_file = weights.state_in(content), ""
    if any("embeddings.cls_token" in name for name in state):
        state, beside = from_transformers(state), re.sub(r"[^/]*$", "config.json", path, count=1)
        config_file = beside * files.exists(beside) if is_file else weights.model_file(path, ["config.json"], offline)
    if getattr(state.get("patch_embed.proj.weight"), "ndim", 0) != 4:
        raise UserError(f"{path} is not a masked autoencoder's checkpoint: it has no patch projection")
    config, optimizer = text.read_json(config_file) if config_file else {}, content.get("optimizer")
    stated = {ours: config[theirs] for ours, theirs in HUB_CONFIG.items() if theirs in config}
    if config.get("hidden_act", "gelu") not in (*ACTIVATIONS.values(), "gelu_new"):
        raise UserError(f"{path} uses the activation {config['hidden_act']}; this script has GELU only")
    if config.get("hidden_act", "gelu") != "gelu" or "ipu_state" in (optimizer or {}):  # an IPU's GELU is always tanh
        stated["gelu_type"] = "tanh"
    if hasattr(content.get("args"), "norm_pix_loss"):
        stated["norm_pix_loss"] = content["args"].norm_pix_loss
    return Checkpoint(state, {**_sizes(state), **stated}, content.get("epoch"), optimizer)


def moments(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """AdamW's state from one of Meta's pre-training files, which numbers the tensors: first those without decay."""
    trained = [name for name in checkpoint.weights if not name.endswith("pos_embed")]
    names = sorted(trained, key=lambda name: checkpoint.weights[name].ndim > 1)
    state = (checkpoint.optimizer or {}).get("state", {})
    shapes = [getattr(state.get(i, {}).get("exp_avg"), "shape", None) for i in range(len(state))]
    if shapes == [checkpoint.weights[name].shape for name in names]:
        for number, name in enumerate(names):
            yield from ((f"{name}/{field}", torch.as_tensor(value).float()) for field, value in state[number].items())


def write_transformers(folder: str, state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    """A folder that ViTMAEForPreTraining loads."""
    config = {
        "architectures": ["ViTMAEForPreTraining"],
        "model_type": "vit_mae",
        **{theirs: settings[ours] for ours, theirs in HUB_CONFIG.items()},
        "intermediate_size": 4 * settings["width"],
        "decoder_intermediate_size": 4 * settings["decoder_width"],
        "hidden_act": ACTIVATIONS[settings["gelu_type"]],
        "num_channels": 3,
        "qkv_bias": True,
    }
    preprocessing = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": settings["input_size"], "width": settings["input_size"]},
        "resample": 3,  # bicubic
        "image_mean": crops.MEAN,
        "image_std": crops.STD,
    }
    content = safetensors.torch.save(to_transformers(state), {"format": "pt"})
    files.write_bytes(files.join(folder, "model.safetensors"), content)
    text.write_json(files.join(folder, "preprocessor_config.json"), preprocessing)
    text.write_json(files.join(folder, "config.json"), config)
