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
HUB_QKV = [f".attention.attention.{part}." for part in ("query", "key", "value")]
OTHER_SPELLINGS = [  # transformers 5 in memory, and as it saves, to the hub's
    ("vit.layers.", "vit.encoder.layer."),
    (".decoder_encoder.layer.", ".decoder_layers."),
    (".attention.o_proj.", ".attention.output.dense."),
    *((f".attention.{part}_proj.", name) for part, name in zip("qkv", HUB_QKV)),
]


def from_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in state.items():
        name = name if name.startswith(("vit.", "decoder.")) else f"vit.{name}"  # a bare ViTMAEModel
        for old, new in [*OTHER_SPELLINGS, *((hub, ours) for ours, hub in HUB_BLOCK_NAMES)]:
            name = name.replace(old, new)
        renamed[next((ours + name[len(hub) :] for ours, hub in HUB_NAMES if name.startswith(hub)), name)] = tensor
    for query in [name for name in renamed if HUB_QKV[0] in name]:
        parts = [query.replace(HUB_QKV[0], part) for part in HUB_QKV]
        if all(part in renamed for part in parts):
            renamed[query.replace(HUB_QKV[0], ".attn.qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def to_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in state.items():
        name = next(hub + name[len(ours) :] for ours, hub in HUB_NAMES if name.startswith(ours))
        for ours, hub in HUB_BLOCK_NAMES:
            name = name.replace(ours, hub)
        if ".attn.qkv." in name:
            renamed.update({name.replace(".attn.qkv.", part): t.clone() for part, t in zip(HUB_QKV, tensor.chunk(3))})
        else:
            renamed[name] = tensor.contiguous()
    return renamed


def resize_positions(table: Tensor, grid: int) -> Tensor:
    """(1, 1 + old * old, D) -> (1, 1 + grid * grid, D), bicubically; the class token's row stays."""
    old = math.isqrt(table.shape[1] - 1)
    square = table[:, 1:].unflatten(1, (old, old)).permute(0, 3, 1, 2)
    resized = F.interpolate(square, (grid, grid), mode="bicubic", align_corners=False)
    return torch.cat([table[:, :1], resized.flatten(2).transpose(1, 2)], 1)
