"""MAE weights as Graphcore, Meta and transformers store them. Our own tensor names are Meta's."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..batching import crops
from ..console import world_size
from ..errors import UserError
from ..formats import deferred, files, text, weights
from ..formats.vit import from_transformers, to_transformers
from ..run import exports

HUB_CONFIG = {  # our flag, and its key in transformers' config.json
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
ACTIVATIONS = {"erf": "gelu", "tanh": "gelu_pytorch_tanh"}  # --gelu_type, and its name in that file
STATED_BY_EXPORTS = (
    *HUB_CONFIG,
    "gelu_type",
    "centre_crop",
    "decoder",
    "predict_ratio",
)  # the flags in their checkpoint.pth
RELEASED_HEADS = {768: 12, 1024: 16, 1280: 16}  # by width; a file of weights does not state them


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]  # float32, under our names
    settings: dict[str, Any]  # the flags that the file implies
    epoch: int | None = None  # the last finished one
    optimizer: dict[str, Any] | None = None  # the state dict of torch's or PopTorch's


def _depth(state: Mapping[str, Tensor], stack: str) -> int:
    block_numbers = {name.split(".")[1] for name in state if name.startswith(f"{stack}.")}
    return len(block_numbers)


def _sizes(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The flags that can be read off the tensors."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    sizes: dict[str, Any] = {"width": width, "patch_size": patch, "depth": _depth(state, "blocks")}
    if width in RELEASED_HEADS:
        sizes["heads"] = RELEASED_HEADS[width]
    if "pos_embed" in state:
        patches = state["pos_embed"].shape[1] - 1
        sizes["input_size"] = patch * math.isqrt(patches)
    if "mask_token" in state:
        sizes["decoder_width"] = state["mask_token"].shape[-1]
        sizes["decoder_depth"] = _depth(state, "decoder_blocks")
    for task, head in [("finetune", "head.weight"), ("probe", "head.1.weight")]:
        if head in state:
            sizes["task"] = task
            sizes["nb_classes"] = len(state[head])
            sizes["global_pool"] = "fc_norm.weight" in state
    return sizes


def _hub_config(path: str, is_file: bool, offline: bool) -> dict[str, Any]:
    """The config.json of a transformers model. A lone file of weights need not have one beside it."""
    if not is_file:
        return text.read_json(weights.model_file(path, ["config.json"], offline))
    folder, slash, _ = path.rpartition("/")
    beside = f"{folder}{slash}config.json"
    return text.read_json(beside) if files.exists(beside) else {}


def _stated_in_config(config: Mapping[str, Any], path: str) -> dict[str, Any]:
    stated = {ours: config[theirs] for ours, theirs in HUB_CONFIG.items() if theirs in config}
    activation = config.get("hidden_act", "gelu")
    if activation in (ACTIVATIONS["tanh"], "gelu_new"):
        stated["gelu_type"] = "tanh"
    elif activation != ACTIVATIONS["erf"]:
        raise UserError(f"{path} uses the activation {activation}; this script has GELU only")
    return stated


def read(path: str, offline: bool = False) -> Checkpoint:
    """A file of Graphcore's or Meta's, or a transformers file, folder or hub name. The keys tell which."""
    path = exports.weights_in(path)
    is_file = files.exists(path) and not files.is_dir(path)
    content = weights.read(path if is_file else weights.model_file(path, weights.MODEL_FILES, offline))
    state = weights.state_in(content)
    config = {}
    if any("embeddings.cls_token" in name for name in state):
        state = from_transformers(state)
        config = _hub_config(path, is_file, offline)
    projection = state.get("patch_embed.proj.weight")
    if projection is None or projection.ndim != 4:
        raise UserError(f"{path} is not a masked autoencoder's checkpoint: it has no patch projection")

    settings = {**_sizes(state), **_stated_in_config(config, path)}
    if "nb_classes" in settings and isinstance(content.get("class_names"), list):  # our export
        settings["class_names"] = [str(name) for name in content["class_names"]]
    if isinstance(content.get("settings"), dict):  # our export, too
        settings.update({flag: value for flag, value in content["settings"].items() if flag in STATED_BY_EXPORTS})
    optimizer = content.get("optimizer")
    if optimizer and "ipu_state" in optimizer:  # Graphcore's, and an IPU's own GELU is the approximate one
        settings["gelu_type"] = "tanh"
    if hasattr(content.get("args"), "norm_pix_loss"):  # Meta's
        settings["norm_pix_loss"] = content["args"].norm_pix_loss
    return Checkpoint(state, settings, content.get("epoch"), optimizer)


@functools.lru_cache(1)
def read_foreign(path: str, offline: bool) -> Checkpoint:
    """`read`, kept in memory: a file is needed first for its flags and then for its weights."""
    return read(path, offline)


def implied_flags(path: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that another project's weights imply, at the least cost for a command with the `given` flags."""
    offline = given.get("offline", False)
    is_file = files.exists(path) and not files.is_dir(path)
    if given.get("dry_run") and not is_file:  # nothing but config.json is downloaded
        return _stated_in_config(_hub_config(path, is_file, offline), path)
    if given.get("parallel", "ddp") != "ddp" and world_size() > 1:  # no rank is to hold the whole file
        with deferred.deferring():
            return read(path, offline).settings
    return read_foreign(path, offline).settings


def moments(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """AdamW's state from one of Meta's pre-training files, as `<parameter>/<field>`. Other files give nothing."""
    trained = {name: tensor for name, tensor in checkpoint.weights.items() if not name.endswith("pos_embed")}
    undecayed = [name for name, tensor in trained.items() if tensor.ndim <= 1]
    decayed = [name for name, tensor in trained.items() if tensor.ndim > 1]
    names = undecayed + decayed  # the file only numbers the weights, in this order

    numbered = (checkpoint.optimizer or {}).get("state", {})
    if len(numbered) != len(names):
        return
    for number, name in enumerate(names):
        first_moment = numbered.get(number, {}).get("exp_avg")
        if first_moment is None or first_moment.shape != trained[name].shape:
            return
    for number, name in enumerate(names):
        for field, value in numbered[number].items():
            yield f"{name}/{field}", torch.as_tensor(value).float()


def vit_mae_names(depth: int, decoder_depth: int) -> set[str]:
    """Our names of the tensors for which transformers' ViTMAE has a place."""
    blocks = [f"blocks.{number}" for number in range(depth)]
    blocks += [f"decoder_blocks.{number}" for number in range(decoder_depth)]
    layers = ["patch_embed.proj", "norm", "decoder_embed", "decoder_norm", "decoder_pred"]
    for block in blocks:
        layers += [f"{block}.{layer}" for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")]
    names = {"cls_token", "pos_embed", "mask_token", "decoder_pos_embed"}
    for layer in layers:
        names.update([f"{layer}.weight", f"{layer}.bias"])
    return names


def write_transformers(folder: str, state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    """A folder that ViTMAEForPreTraining loads or, if `state` has no decoder, ViTMAEModel."""
    config = {
        "architectures": ["ViTMAEForPreTraining" if "mask_token" in state else "ViTMAEModel"],
        "model_type": "vit_mae",
        **{theirs: settings[ours] for ours, theirs in HUB_CONFIG.items()},
        "intermediate_size": 4 * settings["width"],
        "decoder_intermediate_size": 4 * settings["decoder_width"],
        "hidden_act": ACTIVATIONS[settings["gelu_type"]],
        "num_channels": 3,
        "qkv_bias": True,
    }
    size = settings["input_size"]
    preprocessing = {
        "image_processor_type": "BitImageProcessor",  # ViT's own squeezes an image into a square; this one crops it
        "size": {"shortest_edge": int(size / (settings.get("centre_crop") or 1))},
        "crop_size": {"height": size, "width": size},
        "resample": 3,  # bicubic
        "image_mean": crops.MEAN,
        "image_std": crops.STD,
    }
    content = safetensors.torch.save(to_transformers(state), {"format": "pt"})
    files.write_bytes(files.join(folder, "model.safetensors"), content)
    text.write_json(files.join(folder, "preprocessor_config.json"), preprocessing)
    text.write_json(files.join(folder, "config.json"), config)
