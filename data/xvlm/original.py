"""X-VLM's weights: the original's names and ours, one task's weights as another's start, and other resolutions.

We fuse projections that the original keeps apart. While names are translated, "qkv/q" is the q part of "qkv".
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..formats import vit

State = dict[str, Tensor]

# ---------------------------------------------------------------------------------------------------------------------
# Names

DERIVED = ("position_ids", "relative_position_index", "attn_mask")  # buffers in the original's files; we compute them
TIED = re.compile(r"\.(predictions|lm_head)\.decoder\.(weight|bias)$")  # its second names for two tensors

# (ours, the original's), as parts of names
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
    (".attn.qkv/q.", ".self_attn.q_proj."),
    (".attn.qkv/k.", ".self_attn.k_proj."),
    (".attn.qkv/v.", ".self_attn.v_proj."),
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
LAYOUTS = {  # a file is of the first kind whose modules it has
    "VQA": {"text", "decoder"},
    "captioning": {"decoder"},
    "NLVR": {"cls_head"},
    "NLVR domain": {"ta_head"},
    "GeoText": {"spatial_head"},
    "pre-training": {"itm_head", "text.head"},
    "retrieval": {"itm_head"},
    "box grounding": {"bbox_head"},
}
DROPPABLE = [  # heads that --init may bring to a task that has no use for them
    "vision_proj",
    "text_proj",
    "temp",
    "itm_head",
    "bbox_head",
    "ta_head",
    "cls_head",
    "spatial_head",
    "model_map",
    "text.head",
]
NLVR_HEADS = ["cls_head", "ta_head"]  # in the original's files, these tell that each fusion layer stands twice

# Every module that the original has too, under our names. A weight that matches none was added by a user.
_BLOCK = r"blocks\.\d+\.(norm1|norm2|attn\.qkv|attn\.proj|mlp\.fc1|mlp\.fc2)"
_TOWER_MODULES = [
    rf"vision\.(patch_embed\.proj|norm_pre|norm|{_BLOCK})",
    rf"vision\.swin\.(patch_embed\.(proj|norm)|norm|layers\.\d+\.(downsample\.(norm|reduction)|{_BLOCK}))",
    r"(text|decoder)\.(words|positions|kinds|embedding_norm|cross_kv\.\d+|head\.(dense|norm))",
    r"(text|decoder)\.layers\.\d+\.((own|cross)\.(query|out|norm)|own_kv|up|down|last_norm)",
]
_TOWER_TENSORS = [
    *(rf"{module}\.(weight|bias)" for module in _TOWER_MODULES),
    r"vision\.(cls_token|pos_embed)",
    r"vision\.swin\.layers\.\d+\.blocks\.\d+\.(attn\.relative_position_(bias_table|index)|attn_mask)",
    r"(text|decoder)\.head\.bias",
]
_HEAD_TENSORS = [
    r"(vision_proj|text_proj|ta_head|model_map\.fc)\.(weight|bias)",
    r"(itm|bbox|cls|spatial)_head\.[013]\.(weight|bias)",
    r"temp",
]


def lies_in(name: str, modules: Iterable[str]) -> bool:
    """Whether one of the modules is on a tensor's path. Only whole names count: "temp" does not match "temporal"."""
    return any(f".{module.strip('.')}." in f".{name}." for module in modules)


def is_tower_weight(name: str) -> bool:
    """Whether the original's vision tower, text encoder or decoder has this tensor."""
    return any(re.fullmatch(pattern, name) for pattern in _TOWER_TENSORS)


def is_pretrained_weight(name: str) -> bool:
    """Whether a pretrained vision tower or BERT must bring this tensor."""
    return is_tower_weight(name) and not lies_in(name, ["head", "cross", "cross_kv"])


def without_place(names: Collection[str]) -> list[str]:
    """The tensors that the original's files have no name for, or that would make a file look like NLVR's."""

    def has_place(name: str) -> bool:
        if lies_in(name, NLVR_HEADS) and not _is_doubled(names):
            return False
        return is_tower_weight(name) or any(re.fullmatch(pattern, name) for pattern in _HEAD_TENSORS)

    return [name for name in names if not has_place(name)]


def _modules(names: Iterable[str]) -> set[str]:
    """The first part of each name, and its first two parts."""
    modules = set()
    for name in names:
        path = name.split(".")
        modules.update([path[0], ".".join(path[:2])])
    return modules


def layout_of(names: Iterable[str]) -> str:
    """Which task's weights these are, for the message about --init."""
    modules = _modules(names)
    return next((layout for layout, needed in LAYOUTS.items() if needed <= modules), "unknown")


def _numbers(pattern: str, names: Iterable[str]) -> list[int]:
    """The distinct numbers that the pattern's group finds at the start of the names."""
    matches = [re.match(pattern, name) for name in names]
    return sorted({int(match[1]) for match in matches if match})


def _fusion_layers(names: Iterable[str], tower: str) -> list[int]:
    return _numbers(rf"{tower}\.layers\.(\d+)\.cross\.", names)


def _is_doubled(ours: Collection[str]) -> bool:
    """Whether there are two fusion layers for each projection of the image, as in NLVR."""
    projections = _numbers(r"text\.cross_kv\.(\d+)\.", ours)
    return bool(projections) and len(_fusion_layers(ours, "text")) == 2 * len(projections)


def _to_theirs(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for ours, theirs in pairs:
        name = name.replace(ours, theirs)
    return name


def _to_ours(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for ours, theirs in pairs:
        name = name.replace(theirs, ours)
    return name


def _shift_downsampling(name: str, by: int) -> str:
    """The original has it at the end of a Swin stage, and timm at the start of the next."""
    return re.sub(r"layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) + by}.downsample", name)


def _join_parts(state: Mapping[str, Tensor]) -> State:
    """The parts "qkv/q", "qkv/k" and "qkv/v" become the tensor "qkv"."""
    joined = {name: tensor for name, tensor in state.items() if "/" not in name}
    parts_of: dict[str, list[Tensor]] = {}
    for letter in "qkv":
        for name, tensor in state.items():
            if f"/{letter}" in name:
                parts_of.setdefault(name.replace(f"/{letter}", ""), []).append(tensor)
    for name, parts in parts_of.items():
        are_alike = len({part.shape for part in parts}) == 1
        joined[name] = torch.cat(parts) if are_alike else parts[0]  # which the loader then reports as mis-shaped
    return joined


def rename(state: Mapping[str, Tensor], patterns: Sequence[tuple[str, str]]) -> State:
    """Apply each (regular expression, replacement) to every name, and join the parts of fused tensors."""
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in patterns:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return _join_parts(renamed)


# ---------------------------------------------------------------------------------------------------------------------
# From the original's files


def _text_name_from_original(name: str) -> str:
    name = re.sub(r"^text_encoder\.((bert|roberta)\.)?", "text.", name)
    name = re.sub(r"^text_decoder\.((bert|roberta)\.)?", "decoder.", name)
    return _to_ours(name, [*HEADS["bert"], *HEADS["roberta"], *LAYER])


def _gather_cross_projections(state: State) -> None:
    """The original's stand in each fusion layer, ours in a list beside the layers. Two of NLVR's layers share one."""
    layers_for_each = 2 if _modules(state) & set(NLVR_HEADS) else 1
    for name in [name for name in state if ".cross_kv." in name]:
        tower, _, layer, _, kind = name.split(".")
        first_fusion = min(_fusion_layers(state, tower), default=0)
        number = (int(layer) - first_fusion) // layers_for_each
        state[f"{tower}.cross_kv.{number}.{kind}"] = state.pop(name)


def from_original(theirs: Mapping[str, Tensor]) -> State:
    is_clip = "vision_encoder.class_embedding" in theirs
    is_swin = any("relative_position_bias" in name for name in theirs)
    downsamples_last = any(name.startswith("vision_encoder.layers.0.downsample") for name in theirs)
    state = {}
    for name, tensor in theirs.items():
        if name.endswith(DERIVED) or TIED.search(name):
            continue
        if name.startswith("vision_encoder."):
            if is_clip:
                name = _to_ours(name, CLIP)
            if downsamples_last:
                name = _shift_downsampling(name, 1)
            name = name.replace("vision_encoder.", "vision.swin." if is_swin else "vision.")
            if name.endswith(("cls_token", "pos_embed")):
                tensor = tensor.reshape(1, -1, tensor.shape[-1])
        elif name.startswith(("text_encoder.", "text_decoder.")):
            name = _text_name_from_original(name)
        elif name == "temp":
            tensor = tensor.reshape(1)  # FSDP cannot shard a scalar
        state[name] = tensor
    state = _join_parts(state)
    _gather_cross_projections(state)
    return state


# ---------------------------------------------------------------------------------------------------------------------
# To the original's files


def _spread_cross_projections(ours: Mapping[str, Tensor]) -> State:
    """Put each `cross_kv` into the fusion layer that uses it, or into both of NLVR's."""
    layers_for_each = 2 if _is_doubled(ours) else 1
    state = {}
    for name, tensor in ours.items():
        match = re.fullmatch(r"(text|decoder)\.cross_kv\.(\d+)\.(\w+)", name)
        if not match:
            state[name] = tensor
            continue
        tower, number, kind = match.groups()
        first = layers_for_each * int(number)
        for layer in _fusion_layers(ours, tower)[first : first + layers_for_each]:
            state[f"{tower}.layers.{layer}.cross_kv.{kind}"] = tensor
    return state


def _split_fused(state: Mapping[str, Tensor], is_clip: bool) -> State:
    split = {}
    for name, tensor in state.items():
        if "_kv." in name:
            letters = "kv"
        elif is_clip and ".qkv." in name:  # Swin and DeiT have it fused in the original too
            letters = "qkv"
        else:
            split[name] = tensor
            continue
        for letter, part in zip(letters, tensor.chunk(len(letters))):
            split[name.replace("kv.", f"kv/{letter}.")] = part
    return split


def _text_name_to_original(name: str, family: str, has_head: bool) -> str:
    """With a language head, the original's model wraps the layers in a module named after the family."""
    tower, _, _ = name.partition(".")
    prefix = "text_encoder." if tower == "text" else "text_decoder."
    if has_head and ".head." not in name:
        prefix += f"{family}."
    return prefix + _to_theirs(name, [*HEADS[family], *LAYER]).removeprefix(f"{tower}.")


def to_original(ours: Mapping[str, Tensor], roberta: bool) -> State:
    """For tensors that `without_place` does not name."""
    is_clip = "vision.norm_pre.weight" in ours
    family = "roberta" if roberta else "bert"
    theirs = {}
    for name, tensor in _split_fused(_spread_cross_projections(ours), is_clip).items():
        tower, _, _ = name.partition(".")
        if tower == "vision":
            if is_clip and name.endswith(("cls_token", "pos_embed")):
                tensor = tensor[0].squeeze(0)
            if is_clip:
                name = _to_theirs(name, CLIP)
            name = name.replace("vision.swin.", "vision.").replace("vision.", "vision_encoder.")
            name = _shift_downsampling(name, -1)
        elif tower in ("text", "decoder"):
            is_head_bias = name == f"{tower}.head.bias"
            name = _text_name_to_original(name, family, has_head=f"{tower}.head.bias" in ours)
            if is_head_bias:  # add the names that TIED matches
                theirs[name.replace(".bias", ".decoder.bias")] = tensor
                theirs[name.replace(".bias", ".decoder.weight")] = ours[f"{tower}.words.weight"]
        elif name == "temp":
            tensor = tensor.reshape(())
        theirs[name] = tensor
    return theirs


# ---------------------------------------------------------------------------------------------------------------------
# From one task to another


def _fusion_place(name: str, first_fusion: int) -> tuple[int, str] | None:
    """For a tensor of the text encoder's fusion layers: the layer's number among them, and the rest of its name."""
    match = re.fullmatch(r"text\.layers\.(\d+)\.(.*)", name)
    if not match or int(match[1]) < first_fusion:
        return None
    return int(match[1]) - first_fusion, match[2]


def _encoder_as_decoder(state: Mapping[str, Tensor]) -> State:
    """For captioning."""
    return {re.sub(r"^text\.", "decoder.", name): tensor for name, tensor in state.items()}


def _decoder_from_fusion_layers(state: Mapping[str, Tensor], own: Mapping[str, Tensor], first_fusion: int) -> State:
    """For VQA: the encoder's tensors but for its text layers. The image's projections are taken only if they fit."""
    decoder = {}
    for name, tensor in state.items():
        if place := _fusion_place(name, first_fusion):
            number, rest = place
            decoder[f"decoder.layers.{number}.{rest}"] = tensor
        elif name.startswith("text.") and not name.startswith("text.layers."):
            decoder[name.replace("text.", "decoder.", 1)] = tensor
    projection = "decoder.cross_kv.0.weight"
    if projection in decoder and decoder[projection].shape[-1] != own[projection].shape[-1]:
        return {name: tensor for name, tensor in decoder.items() if not lies_in(name, ["cross_kv"])}
    return decoder


def _with_fusion_layers_doubled(state: Mapping[str, Tensor], first_fusion: int) -> State:
    """For NLVR."""
    doubled = {}
    for name, tensor in state.items():
        if place := _fusion_place(name, first_fusion):
            number, rest = place
            doubled[f"text.layers.{first_fusion + 2 * number}.{rest}"] = tensor
            doubled[f"text.layers.{first_fusion + 2 * number + 1}.{rest}"] = tensor
        else:
            doubled[name] = tensor
    return doubled


def adapt(state: Mapping[str, Tensor], own: Mapping[str, Tensor], first_fusion: int) -> tuple[State, list[str]]:
    """Another task's weights under the names of the model whose tensors are `own`, and the heads that it drops."""
    wanted = _modules(own)
    needs_decoder = "decoder.cross_kv" in wanted and "decoder" not in _modules(state)
    if needs_decoder and "text" not in wanted:
        state = _encoder_as_decoder(state)
    elif needs_decoder:
        state = {**state, **_decoder_from_fusion_layers(state, own, first_fusion)}
    elif _is_doubled(own) and not _is_doubled(state):
        state = _with_fusion_layers_doubled(state, first_fusion)

    unwanted = _modules(state) - wanted
    dropped = [module for module in DROPPABLE if module in unwanted]
    adapted = {}
    for name, tensor in state.items():
        if _modules([name]).isdisjoint(dropped):
            adapted[name] = _resized(name, tensor, like=own.get(name, tensor))
    return adapted, dropped


def _resized(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """Positions are interpolated for another resolution. Any other mismatch is left for the loader to report."""
    if tensor.shape == like.shape or tensor.ndim != like.ndim or tensor.shape[-1] != like.shape[-1]:
        return tensor
    if name == "vision.pos_embed":
        return vit.resize_positions(tensor.float(), math.isqrt(like.shape[1] - 1))
    if name.endswith("relative_position_bias_table"):
        return resize_window(tensor, (math.isqrt(len(like)) + 1) // 2)
    return tensor


def _spread_offsets(count: int, farthest: int) -> np.ndarray:
    """`count` offsets on either side of 0, whose gaps grow by one ratio so that the last is about `farthest`."""
    exponents = np.arange(count)
    low = 1.01
    high = 1.5
    while high - low > 1e-6:  # the original's bisection, whose bounds and precision decide the result
        ratio = (low + high) / 2
        if (ratio**exponents).sum() > farthest:
            high = ratio
        else:
            low = ratio
    positive = (ratio**exponents).cumsum()
    return np.concatenate([-positive[::-1], [0], positive])


def resize_window(table: Tensor, window: int) -> Tensor:
    """Swin's ((2w - 1)^2, heads) biases for another window: a cubic spline through geometrically spread offsets."""
    from scipy.interpolate import make_interp_spline

    side = math.isqrt(len(table))
    if side == 1:
        return table.float().repeat((2 * window - 1) ** 2, 1)
    known = _spread_offsets(side // 2, window - 1)
    wanted = np.arange(1 - window, window).clip(known[0], known[-1])
    biases = table.double().numpy().reshape(side, side, -1)
    for axis in (0, 1):
        biases = make_interp_spline(known, biases, k=min(3, side - 1), axis=axis)(wanted)
    return torch.from_numpy(biases).flatten(0, 1).float()
