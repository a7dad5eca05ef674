"""X-VLM's weights: the original's names and ours, one task's as another's start, and other resolutions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..formats import vit

State = dict[str, Tensor]

DERIVED = ("position_ids", "relative_position_index", "attn_mask")
TIED = re.compile(r"\.(predictions|lm_head)\.decoder\.(weight|bias)$")
# (ours, the original's) as parts of names. "qkv/q" is the q third of the tensor "qkv".
CLIP = [
    ("vision.cls_token", "vision_encoder.class_embedding"),
    ("vision.pos_embed", "vision_encoder.pos_embed.weight"),
    ("vision.patch_embed.proj.weight", "vision_encoder.patch_embed.weight"),
    ("vision.norm_pre.", "vision_encoder.pre_layrnorm."),
    ("vision.norm.", "vision_encoder.post_layernorm."),
    ("vision.blocks.", "vision_encoder.encoder.layers."),
    (".norm1.", ".layer_norm1."),
    (".norm2.", ".layer_norm2."),
    (".attn.proj.", ".self_attn.out_proj."),
    *((f".attn.qkv/{part}.", f".self_attn.{part}_proj.") for part in "qkv"),
]
LAYER = [
    (".words.", ".embeddings.word_embeddings."),
    (".positions.", ".embeddings.position_embeddings."),
    (".kinds.", ".embeddings.token_type_embeddings."),
    (".embedding_norm.", ".embeddings.LayerNorm."),
    (".own.query.", ".attention.self.query."),
    (".own_kv/k.", ".attention.self.key."),
    (".own_kv/v.", ".attention.self.value."),
    (".own.out.", ".attention.output.dense."),
    (".own.norm.", ".attention.output.LayerNorm."),
    (".cross.query.", ".crossattention.self.query."),
    (".cross_kv/k.", ".crossattention.self.key."),
    (".cross_kv/v.", ".crossattention.self.value."),
    (".cross.out.", ".crossattention.output.dense."),
    (".cross.norm.", ".crossattention.output.LayerNorm."),
    (".up.", ".intermediate.dense."),
    (".down.", ".output.dense."),
    (".last_norm.", ".output.LayerNorm."),
    (".layers.", ".encoder.layer."),
]
HEADS = {
    "bert": [
        (".head.dense.", ".cls.predictions.transform.dense."),
        (".head.norm.", ".cls.predictions.transform.LayerNorm."),
        (".head.bias", ".cls.predictions.bias"),
    ],
    "roberta": [
        (".head.dense.", ".lm_head.dense."),
        (".head.norm.", ".lm_head.layer_norm."),
        (".head.bias", ".lm_head.bias"),
    ],
}
LAYOUTS = {  # the first whose modules are all there
    "VQA": {"text", "decoder"},
    "captioning": {"decoder"},
    "NLVR": {"cls_head"},
    "NLVR domain": {"ta_head"},
    "GeoText": {"spatial_head"},
    "pre-training": {"itm_head", "text.head"},
    "retrieval": {"itm_head"},
    "box grounding": {"bbox_head"},
}
DROPPABLE = "vision_proj text_proj temp itm_head bbox_head ta_head cls_head spatial_head model_map text.head".split()


def _modules(names: Iterable[str]) -> set[str]:
    return {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2)}


def layout_of(names: Iterable[str]) -> str:
    modules = _modules(names)
    return next((layout for layout, needed in LAYOUTS.items() if needed <= modules), "unknown")


def _swap(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        name = name.replace(old, new)
    return name


def _join_parts(state: Mapping[str, Tensor]) -> State:
    joined = {name: tensor for name, tensor in state.items() if "/" not in name}
    for name in {re.sub("/[qkv]", "/?", name) for name in state if "/" in name}:
        parts = [state[key] for key in (name.replace("?", part) for part in "qkv") if key in state]
        joined[name.replace("/?", "")] = torch.cat(parts) if len({p.shape for p in parts}) == 1 else parts[0]
    return joined


def rename(state: Mapping[str, Tensor], patterns: Sequence[tuple[str, str]]) -> State:
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in patterns:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return _join_parts(renamed)


def _shift_downsampling(name: str, by: int) -> str:
    """The original has it at the end of a Swin stage, timm at the start of the next."""
    return re.sub(r"layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) + by}.downsample", name)


def _cross_layers(names: Iterable[str], tower: str) -> list[int]:
    return sorted({int(name.split(".")[2]) for name in names if name.startswith(tower) and ".cross." in name})


def _is_doubled(names: Iterable[str]) -> bool:
    return bool(_modules(names) & {"cls_head", "ta_head"})


def from_original(theirs: Mapping[str, Tensor]) -> State:
    is_clip, is_swin = "vision_encoder.class_embedding" in theirs, any("relative_position_bias" in n for n in theirs)
    shift = int(any(name.startswith("vision_encoder.layers.0.downsample") for name in theirs))
    state = {}
    for name, tensor in theirs.items():
        if name.endswith(DERIVED) or TIED.search(name):
            continue
        if name.startswith("vision_encoder."):
            name = _swap(name, [(theirs, ours) for ours, theirs in CLIP] if is_clip else [])
            name = _shift_downsampling(name, shift).replace("vision_encoder.", "vision.swin." if is_swin else "vision.")
            tensor = tensor.reshape(1, -1, tensor.shape[-1]) if name.endswith(("cls_token", "pos_embed")) else tensor
        elif name.startswith(("text_encoder.", "text_decoder.")):
            name = re.sub(
                r"^text_(en|de)coder\.((bert|roberta)\.)?", lambda m: "text." if m[1] == "en" else "decoder.", name
            )
            name = _swap(name, [(theirs, ours) for ours, theirs in [*HEADS["bert"], *HEADS["roberta"], *LAYER]])
        state[name] = tensor.reshape(1) if name == "temp" else tensor
    state = _join_parts(state)
    for name in [name for name in state if ".cross_kv." in name]:  # ours stand beside the layers; NLVR's are shared
        tower, _, layer, _, kind = name.split(".")
        number = int(layer) - min(_cross_layers(state, tower), default=0)
        state[f"{tower}.cross_kv.{number // (1 + _is_doubled(state))}.{kind}"] = state.pop(name)
    return state


def to_original(ours: Mapping[str, Tensor], roberta: bool) -> State:
    is_clip, family, state = "vision.norm_pre.weight" in ours, "roberta" if roberta else "bert", {}
    for name, tensor in ours.items():
        names, (tower, part, *rest) = [name], [*name.split("."), ""]
        if part == "cross_kv":
            count = 1 + _is_doubled(ours)
            layers = _cross_layers(ours, tower)[count * int(rest[0]) :][:count]
            names = [f"{tower}.layers.{layer}.cross_kv.{rest[1]}" for layer in layers]
        for name in names:
            parts = "kv" if "_kv." in name else "qkv" if is_clip and ".qkv." in name else ""
            for letter, piece in zip(parts, tensor.chunk(len(parts) or 1)):
                state[name.replace("kv.", f"kv/{letter}.")] = piece
            state.update({} if parts else {name: tensor})
    theirs = {}
    for name, tensor in state.items():
        tower = name.split(".")[0]
        if tower == "vision":
            tensor = tensor[0].squeeze(0) if is_clip and name.endswith(("cls_token", "pos_embed")) else tensor
            name = _swap(
                name, [*(CLIP if is_clip else []), ("vision.swin.", "vision."), ("vision.", "vision_encoder.")]
            )
            name = _shift_downsampling(name, -1)
        elif tower in ("text", "decoder"):
            inner = f"{family}." if f"{tower}.head.bias" in ours and ".head." not in name else ""
            name = _swap(name, [*HEADS[family], *LAYER]).removeprefix(f"{tower}.")
            name = f"text_{'en' if tower == 'text' else 'de'}coder.{inner}{name}"
            if name.endswith(("predictions.bias", "lm_head.bias")):
                theirs[name.replace(".bias", ".decoder.bias")] = tensor
                theirs[name.replace(".bias", ".decoder.weight")] = ours[f"{tower}.words.weight"]
        theirs[name] = tensor.reshape(()) if name == "temp" else tensor
    return theirs


def adapt(state: Mapping[str, Tensor], own: Mapping[str, Tensor], first_fusion: int) -> tuple[State, list[str]]:
    """Another task's weights under the names of the model whose tensors are `own`, and the heads that it drops."""
    have, want, adapted = _modules(state), _modules(own), {}
    widths = {
        t.shape[-1]
        for t in (state.get("text.cross_kv.0.weight"), own.get("decoder.cross_kv.0.weight"))
        if t is not None
    }
    for name, tensor in state.items():
        names, layer = [name], re.match(r"text\.layers\.(\d+)\.(.*)", name)
        number = int(layer[1]) - first_fusion if layer else -1
        if name.startswith("text.") and "decoder" in want - have:
            copy = name.replace("text.", "decoder.", 1)
            if "text" not in want:  # captioning: the encoder becomes the decoder
                names = [copy]
            elif layer:  # VQA: the decoder starts from the fusion layers
                names += [f"decoder.layers.{number}.{layer[2]}"] if number >= 0 else []
            elif "cross_kv" not in name or len(widths) == 1:  # the image's projections fit the question's states
                names.append(copy)
        elif layer and number >= 0 and _is_doubled(own) and not _is_doubled(state):
            names = [f"text.layers.{first_fusion + 2 * number + i}.{layer[2]}" for i in range(2)]
        adapted.update(dict.fromkeys(names, tensor))
    dropped = [module for module in DROPPABLE if module in _modules(adapted) - want]
    kept = {name: t for name, t in adapted.items() if not _modules([name]) & set(dropped)}
    return {name: _resized(name, tensor, own.get(name, tensor)) for name, tensor in kept.items()}, dropped


def _resized(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape != like.shape and tensor.ndim == like.ndim and tensor.shape[-1] == like.shape[-1]:
        if name == "vision.pos_embed":
            return vit.resize_positions(tensor.float(), math.isqrt(like.shape[1] - 1))
        if name.endswith("relative_position_bias_table"):
            return resize_window(tensor, (math.isqrt(len(like)) + 1) // 2)
    return tensor


def resize_window(table: Tensor, window: int) -> Tensor:
    """Swin's ((2w - 1)^2, heads) biases for another window: a cubic spline through geometrically spread offsets."""
    side = math.isqrt(len(table))
    steps, low, high = np.arange(side // 2), 1.01, 1.5
    while high - low > 1e-6:
        ratio = (low + high) / 2
        low, high = (low, ratio) if (ratio**steps).sum() > window - 1 else (ratio, high)
    reach = (ratio**steps).cumsum()
    source = np.concatenate([-reach[::-1], [0], reach])
    target = np.arange(1 - window, window).clip(source[0], source[-1])

    def basis(x: np.ndarray) -> np.ndarray:  # not-a-knot: the outer two points on either side are no knots
        x, knots = (values / max(1, source[-1]) for values in (x[:, None], source[2:-2]))
        return np.hstack([x ** np.arange(min(4, side)), np.maximum(x - knots, 0) ** 3])

    spline = torch.from_numpy(basis(target) @ np.linalg.inv(basis(source)))
    return torch.einsum("ay,yxh,bx->abh", spline, table.double().view(side, side, -1), spline).flatten(0, 1).float()
