"""A vision transformer's weights under Meta's names and under transformers', and at another image size."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

HUB_NAMES = [  # (ours, transformers' on the hub); the first that fits the start of a name is used
    ("cls_token", "vit.embeddings.cls_token"),
    ("pos_embed", "vit.embeddings.position_embeddings"),
    ("patch_embed.proj.", "vit.embeddings.patch_embeddings.projection."),
    ("blocks.", "vit.encoder.layer."),
    ("norm.", "vit.layernorm."),
    ("decoder_blocks.", "decoder.decoder_layers."),
    ("", "decoder."),
]
HUB_BLOCK_NAMES = [
    (".norm1.", ".layernorm_before."),
    (".norm2.", ".layernorm_after."),
    (".attn.proj.", ".attention.output.dense."),
    (".mlp.fc1.", ".intermediate.dense."),
    (".mlp.fc2.", ".output.dense."),
]
HUB_QKV = [".attention.attention.query.", ".attention.attention.key.", ".attention.attention.value."]
FUSED_QKV = ".attn.qkv."  # ours holds those three, one above the other
OTHER_SPELLINGS = [  # (transformers 5 in memory or as it saves, the hub's)
    ("vit.layers.", "vit.encoder.layer."),
    (".decoder_encoder.layer.", ".decoder_layers."),
    (".attention.o_proj.", ".attention.output.dense."),
    (".attention.q_proj.", ".attention.attention.query."),
    (".attention.k_proj.", ".attention.attention.key."),
    (".attention.v_proj.", ".attention.attention.value."),
]


def _our_name(name: str) -> str:
    if not name.startswith(("vit.", "decoder.")):  # a bare ViTMAEModel
        name = f"vit.{name}"
    for other, hub in OTHER_SPELLINGS:
        name = name.replace(other, hub)
    for ours, hub in HUB_BLOCK_NAMES:
        name = name.replace(hub, ours)
    for ours, hub in HUB_NAMES:
        if name.startswith(hub):
            return ours + name[len(hub) :]
    return name


def _hub_name(name: str) -> str:
    for ours, hub in HUB_NAMES:
        if name.startswith(ours):
            name = hub + name[len(ours) :]
            break
    for ours, hub in HUB_BLOCK_NAMES:
        name = name.replace(ours, hub)
    return name


def from_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {_our_name(name): tensor for name, tensor in state.items()}
    query, _, _ = HUB_QKV
    for name in [name for name in renamed if query in name]:
        parts = [name.replace(query, part) for part in HUB_QKV]
        if all(part in renamed for part in parts):
            renamed[name.replace(query, FUSED_QKV)] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def to_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for our_name, tensor in state.items():
        name = _hub_name(our_name)
        if FUSED_QKV in name:
            for part, third in zip(HUB_QKV, tensor.chunk(3)):
                renamed[name.replace(FUSED_QKV, part)] = third.clone()  # safetensors refuses shared memory
        else:
            renamed[name] = tensor.contiguous()
    return renamed


def resize_positions(table: Tensor, grid: int) -> Tensor:
    """(1, 1 + old * old, D) -> (1, 1 + grid * grid, D), bicubically; the class token's row stays."""
    old = math.isqrt(table.shape[1] - 1)
    square = table[:, 1:].unflatten(1, (old, old)).permute(0, 3, 1, 2)  # (1, D, old, old)
    resized = F.interpolate(square, (grid, grid), mode="bicubic", align_corners=False)
    patch_rows = resized.flatten(2).transpose(1, 2)  # (1, grid * grid, D)
    return torch.cat([table[:, :1], patch_rows], 1)
