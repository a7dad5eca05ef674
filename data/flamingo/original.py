"""OpenFlamingo's checkpoint files, to and from the names of train_flamingo.py."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import UserError
from ..formats import files, weights
from . import trimming

STALE_BUFFERS = re.compile(r"\.(inv_freq|masked_bias|(attention|attn)\.bias|attn_mask|attn_bias|logit_scale)$")
WRAPPERS = re.compile(r"^(module\.)+|(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")
THEIR_GATED_BLOCK = re.compile(r"(\d+)\.gated_cross_attn_layer\.|gated_cross_attn_layers\.(\d+)\.")
THEIR_EMBEDDING = re.compile(r"\.(embed_in|embed_tokens|wte|word_embeddings)\.weight$")
THEIR_HEAD = r"^lang_encoder\.(embed_out|lm_head)\.weight$"
ADDED_ROWS = ("token_rows", "head_rows")
CONNECTOR = [  # our tensors that OpenFlamingo's model has too
    r"perceiver\.(latents|norm\.(weight|bias))",
    r"perceiver\.layers\.\d+\.norm_(media|latents)\.(weight|bias)",
    r"gated\.\d+\.(attn_gate|ff_gate|norm\.(weight|bias))",
    r"(perceiver\.layers|gated)\.\d+\.(to_q|to_kv|to_out|ff\.[013])\.weight",
    r"(perceiver\.layers|gated)\.\d+\.ff\.0\.bias",
]


class Layout(NamedTuple):
    """Where a language model keeps its parts, as names within it."""

    layers: str  # such as gpt_neox.layers
    embedding: str
    head: str  # equal to `embedding` if the two are tied
    rows: list[int]  # of the added tokens
    their_names: Mapping[str, str] | None = None  # ours by theirs, for modules that its own code calls otherwise


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]  # under the file's own names, less those of wrappers
    epoch: int | None  # the last finished one, in a training file
    optimizer: dict[str, Any] | None
    counts_epochs: bool = True  # otherwise `epoch` is the last finished update


# ---------------------------------------------------------------------------------------------------------------------
# Finding and reading a file


def tensors_in(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights of a state dict or of a training file, without the prefixes of DDP, FSDP and their like."""
    state = content.get("model_state_dict", content)
    return {WRAPPERS.sub("", key): value for key, value in state.items() if isinstance(value, Tensor)}


def read(url: str) -> Checkpoint:
    """A released state dict, or a training file, as .pt or .safetensors."""
    content = weights.read(url)
    tensors = tensors_in(content)
    if not any(key.startswith("perceiver.") for key in tensors):
        hint = "; for CoVLM's add --arch grounded" if "vis_proj.weight" in tensors else ""
        raise UserError(f"{url} is not an OpenFlamingo checkpoint: none of its keys starts with `perceiver.`{hint}")
    return Checkpoint(tensors, content.get("epoch"), content.get("optimizer_state_dict"))


def latest_in(run: str) -> str:
    """The newest checkpoint_<epoch>.pt that OpenFlamingo left in a run's folder, or nothing."""
    by_epoch = {}
    for name in files.names_in(run):
        if match := re.fullmatch(r"checkpoint_(\d+)\.pt", name):
            by_epoch[int(match[1])] = name
    return files.join(run, by_epoch[max(by_epoch)]) if by_epoch else ""


def file_at(path: str) -> str:
    """The file itself or, in a folder, a released checkpoint.pt or the newest training file."""
    if not files.is_dir(path):
        return path
    released = files.join(path, "checkpoint.pt")
    if files.exists(released):
        return released
    latest = latest_in(path)
    if not latest:
        raise UserError(f"{path} holds no checkpoint; give a run's folder, one of its checkpoints, or a file")
    return latest


def settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The flags that can be read off the keys; the files store no config."""
    found: dict[str, Any] = {}
    matches = [THEIR_GATED_BLOCK.search(key) for key in state]
    gated_layers = [int(match[1] or match[2]) for match in matches if match]
    if gated_layers:
        found["cross_attn_every_n_layers"] = min(gated_layers) + 1
    tables = [tensor for key, tensor in state.items() if THEIR_EMBEDDING.search(key)]
    if tables:
        found["vocab_size"] = len(tables[0])
    if any(re.match(THEIR_HEAD, key) for key in state):
        found["train_head_rows"] = False  # those rows were frozen while the rest learnt to use them
    return found


# ---------------------------------------------------------------------------------------------------------------------
# Weights


def has_place(name: str) -> bool:
    """Whether OpenFlamingo's layout can hold a tensor of ours that is not a pretrained tower's."""
    return name in (*ADDED_ROWS, trimming.STATE_NAME) or any(re.fullmatch(pattern, name) for pattern in CONNECTOR)


USAGE = """## In OpenFlamingo

`checkpoint.pt` is a state dict for the model that `open_flamingo.create_model_and_transforms` builds from the arguments
in `config.json`. Give a tower that has a copy under `pretrained/` by that path. Load it with `strict=False`."""


def _renamed(name: str, rules: list[tuple[str, str]]) -> str:
    """By the first (pattern, replacement) that fits."""
    for pattern, replacement in rules:
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


def _our_name(key: str, layout: Layout) -> str:
    layers = re.escape(layout.layers)
    rules = [
        (r"^perceiver\.layers\.(\d+)\.0\.", r"perceiver.layers.\1."),
        (r"^perceiver\.layers\.(\d+)\.1\.", r"perceiver.layers.\1.ff."),
        (rf"^lang_encoder\.{layers}\.(\d+)\.gated_cross_attn_layer\.(attn\.)?", r"gated.\1."),
        (r"^lang_encoder\.gated_cross_attn_layers\.(\d+)\.(attn\.)?", r"gated.\1."),
        (rf"^lang_encoder\.{layers}\.(\d+)\.decoder_layer\.", rf"lm.{layout.layers}.\1."),
        (r"^lang_encoder\.old_decoder_blocks\.", f"lm.{layout.layers}."),
        (THEIR_HEAD, f"lm.{layout.head}"),
        (r"^lang_encoder\.", "lm."),
        (r"^vision_encoder\.(visual\.)?", "vision.network."),
    ]
    if key.startswith("lang_encoder."):
        for theirs, ours in (layout.their_names or {}).items():
            key = key.replace(f".{theirs}.", f".{ours}.")
    return _renamed(key, rules)


def _their_name(name: str, layout: Layout) -> str:
    their_layer = rf"lang_encoder.{layout.layers}.\1"
    rules = [
        (r"^perceiver\.layers\.(\d+)\.ff\.", r"perceiver.layers.\1.1."),
        (r"^perceiver\.layers\.(\d+)\.", r"perceiver.layers.\1.0."),
        (r"^gated\.(\d+)\.(?=norm|to_)", f"{their_layer}.gated_cross_attn_layer.attn."),
        (r"^gated\.(\d+)\.", f"{their_layer}.gated_cross_attn_layer."),
        (rf"^lm\.{re.escape(layout.layers)}\.(\d+)\.", f"{their_layer}.decoder_layer."),
        (r"^lm\.", "lang_encoder."),
        (r"^vision\.network\.", "vision_encoder."),
    ]
    if name.startswith("lm."):
        for theirs, ours in (layout.their_names or {}).items():
            name = name.replace(f".{ours}.", f".{theirs}.")
    return _renamed(name, rules)


def tables(layout: Layout) -> dict[str, str]:
    """Our parameter of added rows, by the table that holds them in their files. Tied tables have one entry."""
    return {f"lm.{layout.head}": "head_rows", f"lm.{layout.embedding}": "token_rows"}


def import_weights(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    ours = {_our_name(key, layout): value for key, value in state.items() if not STALE_BUFFERS.search(key)}
    for table, rows in tables(layout).items():
        if table in ours and len(ours[table]) > max(layout.rows):
            ours[rows] = ours[table][layout.rows]
    return ours


def export_weights(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """`state` has the connector, both tables, the added rows, and any other tensor that is to be kept."""
    ours = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
    for table, rows in tables(layout).items():
        ours[table][layout.rows] = ours.pop(rows)
    theirs = {_their_name(name, layout): tensor for name, tensor in ours.items()}

    # Every name that the head goes by: their loading is not strict, and would lose it in silence.
    head = ours[f"lm.{layout.head}"]
    theirs["lang_encoder.lm_head.weight"] = head
    if layout.layers.startswith("gpt_neox"):
        theirs["lang_encoder.embed_out.weight"] = head
    return theirs


# ---------------------------------------------------------------------------------------------------------------------
# The optimizer's state


def _names_of_moments(keys: list[Any], checkpoint: Checkpoint, layout: Layout) -> list[str]:
    """Our name for each parameter that their optimizer lists."""
    if all(isinstance(key, str) for key in keys):  # saved under FSDP
        return [_our_name(WRAPPERS.sub("", key), layout) for key in keys]
    # Otherwise they are numbered in the order of the weights, the decayed ones first.
    in_order = dict.fromkeys(_our_name(key, layout) for key in checkpoint.weights)
    decayed = [name for name in in_order if name.startswith("gated.")]
    undecayed = [name for name in in_order if name.startswith("perceiver.") or name == f"lm.{layout.embedding}"]
    return decayed + undecayed


def import_optimizer(checkpoint: Checkpoint, layout: Layout, trained: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """AdamW's moments as (`<parameter>/<field>`, tensor), for those of `trained` that OpenFlamingo trained too."""
    if not checkpoint.optimizer:
        return []
    keys = []
    for group in checkpoint.optimizer["param_groups"]:
        keys += group["params"]

    moments = []
    for key, name in zip(keys, _names_of_moments(keys, checkpoint, layout)):
        is_table = name == f"lm.{layout.embedding}"  # of which we train only the added rows
        if is_table:
            name = "token_rows"
        if name not in trained:
            continue
        for field, value in checkpoint.optimizer["state"].get(key, {}).items():
            if is_table and value.ndim == 2:
                value = value[layout.rows]
            if value.ndim and value.shape != trained[name].shape:
                raise UserError(f"the optimizer state does not fit {name}; take the weights alone with --init")
            moments.append((f"{name}/{field}", value.float()))
    return moments
