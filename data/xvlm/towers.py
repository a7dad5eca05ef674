"""The sizes and pretrained weights of X-VLM's two towers, from the original's config files, a folder or the hub."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..formats import files, text, vit, weights
from . import original as xvlm

Spec = dict[str, Any]

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # CLIP's, for every tower
VIT_B = dict(width=768, depth=12, heads=12, hidden=3072, patch=16, local_depth=4)
VISION: dict[str, Spec] = {
    "swin": dict(kind="swin", embed_dim=128, depths=[2, 2, 18, 2], heads=[4, 8, 16, 32]),
    "clip": dict(VIT_B, kind="clip", eps=1e-5, act="quick_gelu"),
    "deit": dict(VIT_B, kind="deit", eps=1e-6, act="gelu"),
}
STANDARD_WEIGHTS = {  # where the original keeps them, and the same on the hub
    "swin": ("data/swin_base_patch4_window7_224_22k.pth", "timm/swin_base_patch4_window7_224.ms_in22k"),
    "clip": ("data/clip-vit-base-patch16.bin", "openai/clip-vit-base-patch16"),
    "deit": ("data/deit_base_patch16_224-b5f2ef4d.pth", "facebook/deit-base-patch16-224"),
}
SHIPPED = r"config_(swinB_\d+|clipvitB|bert|roberta)\.json"  # the original's files need not be there
KINDS = {"swin": "swin", "clip": "clip", "clip_vision_model": "clip", "vit": "deit", "vit_mae": "deit"}
VISION_KEYS = {  # ours: its names in the original's and transformers' files
    "width": ("vision_width", "hidden_size"),
    "depth": ("num_hidden_layers", "depth"),
    "heads": ("num_attention_heads", "num_heads"),
    "hidden": ("intermediate_size",),
    "patch": ("patch_size",),
    "local_depth": ("local_attn_depth",),
    "eps": ("layer_norm_eps",),
    "act": ("hidden_act",),
    "embed_dim": ("embed_dim",),
    "depths": ("depths",),
}
BERT = dict(
    hidden_size=768,
    num_hidden_layers=12,
    num_attention_heads=12,
    intermediate_size=3072,
    vocab_size=30522,
    max_position_embeddings=512,
    type_vocab_size=2,
    layer_norm_eps=1e-12,
    hidden_dropout_prob=0.1,
    attention_probs_dropout_prob=0.1,
    initializer_range=0.02,
)
ROBERTA = dict(BERT, vocab_size=50265, max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5)
HUB_NAMES = {"bert-base-uncased": "google-bert/bert-base-uncased", "roberta-base": "FacebookAI/roberta-base"}


def read_config(url: str) -> dict[str, Any]:
    if not url or re.fullmatch(SHIPPED, files.basename(url)) and not files.exists(url):
        return {}
    content = text.read_json(url)
    if not isinstance(content, dict):
        raise UserError(f"{url}: expected a JSON object")
    return content


def _hub_config(name: str, offline: bool) -> dict[str, Any]:
    is_file = files.exists(name) and not files.is_dir(name)
    return {} if not name or is_file else read_config(weights.model_file(name, ["config.json"], offline))


def vision_spec(kind: str, name: str, stated: dict[str, Any], offline: bool) -> Spec:
    """`name` is the pretrained tower, if the user chose one, and `stated` the content of --vision_config."""
    config = _hub_config(name, offline)
    config = {**config, **config.get("vision_config", {})}
    if "model_type" in config:
        if config["model_type"] not in KINDS:
            raise UserError(f"{name} is a {config['model_type']}; the tower must be a Swin, CLIP, ViT or ViTMAE")
        kind = KINDS[config["model_type"]]
    kind = "swin" if "swin" in config.get("architecture", "") else kind  # timm's config
    spec, config = dict(VISION[kind]), {**config, **stated}
    given = {ours: config[key] for ours, keys in VISION_KEYS.items() for key in keys if key in config and ours in spec}
    if kind == "deit" and "embed_dim" in config:  # timm's name for a ViT's width
        given.setdefault("width", config["embed_dim"])
    spec.update(given)
    if kind != "swin":
        spec.update(hidden=given.get("hidden", 4 * spec["width"]))
        spec.update(local_depth=given.get("local_depth", max(1, spec["depth"] // 3)))
        if spec["act"] not in ("gelu", "quick_gelu", "gelu_pytorch_tanh"):
            raise UserError(f"the activation {spec['act']} is not supported")
    return spec


def standard_weights(kind: str, stated: dict[str, Any]) -> str:
    local, hub = STANDARD_WEIGHTS[kind]
    file = stated.get("ckpt") or local
    return file if files.exists(file) or file != local else hub


def text_encoder(name: str, use_roberta: bool) -> str:
    """The original's folders under data/ stand for the hub's models when they are not there."""
    name = name or ("roberta-base" if use_roberta else "bert-base-uncased")
    return name if files.exists(name) else HUB_NAMES.get(name.removeprefix("data/").rstrip("/"), name)


def text_spec(name: str, stated: dict[str, Any], use_roberta: bool, offline: bool) -> Spec:
    config = _hub_config(name, offline)
    if config.get("model_type", "bert") not in ("bert", "roberta"):
        raise UserError(f"{name} is a {config['model_type']}; the text encoder must be a BERT or a RoBERTa")
    is_roberta, config = use_roberta or config.get("model_type") == "roberta", {**config, **stated}
    spec: Spec = {key: config.get(key, default) for key, default in (ROBERTA if is_roberta else BERT).items()}
    spec.update(fusion_layer=config.get("fusion_layer", spec["num_hidden_layers"] // 2), roberta=is_roberta)
    if not 0 < spec["fusion_layer"] < spec["num_hidden_layers"]:
        raise UserError(f"fusion_layer {spec['fusion_layer']} leaves no text layer or no fusion layer")
    return spec


def _read_weights(name: str, offline: bool) -> dict[str, Tensor]:
    is_file = files.exists(name) and not files.is_dir(name)
    return weights.state_in(weights.read(name if is_file else weights.model_file(name, weights.MODEL_FILES, offline)))


SWIN_NAMES = [  # transformers', on disk and in memory, to timm's
    (r"^swin\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^encoder\.", ""),
    (r"^layernorm", "norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(self|relative_position_bias)\.relative", "attn.relative"),
    (r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_proj)", r"attn.qkv/\1"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
]
CLIP_NAMES = [
    (r"^vision_model\.(embeddings\.)?", ""),
    ("^patch_embedding", "patch_embed"),
    ("^position_embedding", "pos_embed"),
]
CLASSIFIERS = ("head", "classifier", "pooler", "vit.pooler", "decoder", "mask_token", "fc_norm")


def vision_weights(name: str, kind: str, offline: bool) -> dict[str, Tensor]:
    """Under our names, and for pixels normalised by MEAN and STD."""
    state = {key: t for key, t in _read_weights(name, offline).items() if not key.startswith(CLASSIFIERS)}
    if kind == "clip":
        state = {key: t for key, t in state.items() if not key.startswith(("text_", "visual_", "logit_"))}
    if kind != "deit":
        state = xvlm.rename(state, SWIN_NAMES if kind == "swin" else CLIP_NAMES)
    elif any("embeddings.cls_token" in key for key in state):
        state = vit.from_transformers(state)
        stated = weights.preprocessing(name, offline)
        mean, std = (torch.tensor(stated.get(key, ours)).view(3, 1, 1) for key, ours in [("mean", MEAN), ("std", STD)])
        weight = state["patch_embed.proj.weight"] / std  # the projection takes over the change of normalisation
        state["patch_embed.proj.bias"] += (weight * (torch.tensor(MEAN).view(3, 1, 1) - mean)).sum((1, 2, 3))
        state["patch_embed.proj.weight"] = weight * torch.tensor(STD).view(3, 1, 1)
    return xvlm.from_original({f"vision_encoder.{key}": tensor for key, tensor in state.items()})


def text_weights(name: str, spec: Spec, every_other: bool, offline: bool) -> dict[str, Tensor]:
    """Under our names. With `every_other`, the fusion layers take every second one of the later layers."""
    state, first = {}, spec["fusion_layer"]
    for key, tensor in _read_weights(name, offline).items():
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        layer = re.search(r"\.layer\.(\d+)\.", key)
        number = int(layer.group(1)) if layer else 0
        if every_other and number >= first:
            number = first + (number - first) // 2 if (number - first) % 2 else spec["num_hidden_layers"]
        if number < spec["num_hidden_layers"] and "pooler" not in key and "seq_relationship" not in key:
            state["text_encoder." + re.sub(r"\.layer\.\d+\.", f".layer.{number}.", key)] = tensor
    return xvlm.from_original(state)
