"""OpenFlamingo's checkpoint files, to and from the names of train_flamingo.py."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import UserError
from ..formats import files, weights

STALE_BUFFERS = re.compile(r"\.(inv_freq|masked_bias|(attention|attn)\.bias|attn_mask|attn_bias|logit_scale)$")
WRAPPERS = re.compile(r"^(module\.)+|(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")


class Layout(NamedTuple):
    """Where a language model keeps its parts, as names within it."""

    layers: str  # such as gpt_neox.layers
    embedding: str
    head: str  # the same as `embedding` if the two are tied
    rows: list[int]  # of the added tokens


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]  # under the file's own names, less those of wrappers
    epoch: int | None  # the last finished one, in a training file
    optimizer: dict[str, Any] | None
    counts_epochs: bool = True  # otherwise `epoch` is the last finished update


def read(url: str) -> Checkpoint:
    """A released state dict, or a training file, as .pt or .safetensors."""
    content = weights.read(url)
    state = content.get("model_state_dict", content)
    tensors = {WRAPPERS.sub("", key): value for key, value in state.items() if isinstance(value, Tensor)}
    hint = "; for CoVLM's add --arch grounded" * ("vis_proj.weight" in tensors)
    if not any(key.startswith("perceiver.") for key in tensors):
        raise UserError(f"{url} is not an OpenFlamingo checkpoint: none of its keys starts with `perceiver.`" + hint)
    return Checkpoint(tensors, content.get("epoch"), content.get("optimizer_state_dict"))


def latest_in(run: str) -> str:
    """The newest checkpoint_<epoch>.pt that OpenFlamingo left in a run's folder, or nothing."""
    names = [name for name in files.names_in(run) if re.fullmatch(r"checkpoint_\d+\.pt", name)]
    return files.join(run, max(names, key=lambda name: int(name[11:-3]))) if names else ""


def file_at(path: str) -> str:
    """The file itself or, in a folder, a released checkpoint.pt or the newest training file."""
    if not files.is_dir(path):
        return path
    released = files.join(path, "checkpoint.pt")
    if not files.exists(released) and not latest_in(path):
        raise UserError(f"{path} holds no checkpoint; give a run's folder, one of its checkpoints, or a file")
    return released if files.exists(released) else latest_in(path)


def settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The flags that can be read off the keys; the files store no config."""
    blocks = [re.search(r"(\d+)\.gated_cross_attn_layer\.|gated_cross_attn_layers\.(\d+)\.", key) for key in state]
    tables = [v for k, v in state.items() if re.search(r"\.(embed_in|embed_tokens|wte|word_embeddings)\.weight$", k)]
    has_head = any(re.fullmatch(r"lang_encoder\.(embed_out|lm_head)\.weight", key) for key in state)
    found = {
        "cross_attn_every_n_layers": min((int(match[1] or match[2]) + 1 for match in blocks if match), default=None),
        "vocab_size": len(tables[0]) if tables else None,
        "train_head_rows": False if has_head else None,  # those rows were frozen while the rest learnt to use them
    }
    return {flag: value for flag, value in found.items() if value is not None}


def _our_name(key: str, layout: Layout) -> str:
    layers = re.escape(layout.layers)
    for pattern, replacement in [
        (r"^perceiver\.layers\.(\d+)\.0\.", r"perceiver.layers.\1."),
        (r"^perceiver\.layers\.(\d+)\.1\.", r"perceiver.layers.\1.ff."),
        (rf"^lang_encoder\.{layers}\.(\d+)\.gated_cross_attn_layer\.(attn\.)?", r"gated.\1."),
        (r"^lang_encoder\.gated_cross_attn_layers\.(\d+)\.(attn\.)?", r"gated.\1."),
        (rf"^lang_encoder\.{layers}\.(\d+)\.decoder_layer\.", rf"lm.{layout.layers}.\1."),
        (r"^lang_encoder\.old_decoder_blocks\.", f"lm.{layout.layers}."),
        (r"^lang_encoder\.(embed_out|lm_head)\.weight$", f"lm.{layout.head}"),
        (r"^lang_encoder\.", "lm."),
        (r"^vision_encoder\.(visual\.)?", "vision.network."),
    ]:
        name, found = re.subn(pattern, replacement, key)
        if found:
            return name
    return key


def _their_name(name: str, layout: Layout) -> str:
    name = re.sub(r"^perceiver\.layers\.(\d+)\.(ff\.)?", lambda m: f"perceiver.layers.{m[1]}.{1 if m[2] else 0}.", name)
    name = re.sub(r"^gated\.(\d+)\.(?=norm|to_)", r"gated.\1.attn.", name)
    name = re.sub(r"^gated\.(\d+)\.", rf"lang_encoder.{layout.layers}.\1.gated_cross_attn_layer.", name)
    name = re.sub(rf"^lm\.{re.escape(layout.layers)}\.(\d+)\.", rf"lm.{layout.layers}.\1.decoder_layer.", name)
    return re.sub(r"^vision\.network\.", "vision_encoder.", re.sub(r"^lm\.", "lang_encoder.", name))


def _tables(layout: Layout) -> dict[str, str]:
    """Our parameter of added rows, by the table that holds them in their files."""
    return {f"lm.{layout.head}": "head_rows", f"lm.{layout.embedding}": "token_rows"}


def import_weights(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    ours = {_our_name(key, layout): value for key, value in state.items() if not STALE_BUFFERS.search(key)}
    for table, rows in _tables(layout).items():
        if table in ours and len(ours[table]) > max(layout.rows):
            ours[rows] = ours[table][layout.rows]
    return ours


def export_weights(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """`state` has the connector, both tables, the added rows, and any other tensor that is to be kept."""
    ours = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
    for table, rows in _tables(layout).items():
        ours[table][layout.rows] = ours.pop(rows)
    theirs = {_their_name(name, layout): tensor for name, tensor in ours.items()}
    # Every name that the head goes by: their loading is not strict, and would lose it in silence.
    for head in ["lm_head.weight", *(["embed_out.weight"] if layout.layers.startswith("gpt_neox") else [])]:
        theirs[f"lang_encoder.{head}"] = ours[f"lm.{layout.head}"]
    return theirs


def import_optimizer(checkpoint: Checkpoint, layout: Layout, trained: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """AdamW's moments as (`<parameter>/<field>`, tensor), for those of `trained` that OpenFlamingo trained too."""
    optimizer = checkpoint.optimizer or {"param_groups": [], "state": {}}
    table = f"lm.{layout.embedding}"
    keys = [key for group in optimizer["param_groups"] for key in group["params"]]
    if all(isinstance(key, str) for key in keys):  # saved under FSDP
        names = [_our_name(WRAPPERS.sub("", key), layout) for key in keys]
    else:  # numbered in the order of the weights, the decayed ones first
        order = list(dict.fromkeys(_our_name(key, layout) for key in checkpoint.weights))
        names = [name for name in order if name.startswith("gated.")]
        names += [name for name in order if name.startswith("perceiver.") or name == table]
    moments = []
    for key, name in zip(keys, names):
        for field, value in optimizer["state"].get(key, {}).items():
            ours, value = (
                ("token_rows", value[layout.rows] if value.ndim == 2 else value) if name == table else (name, value)
            )
            if ours in trained:
                if value.ndim and value.shape != trained[ours].shape:
                    raise UserError(f"the optimizer state does not fit {ours}; take the weights alone with --init")
                moments.append((f"{ours}/{field}", value.float()))
    return moments
