"""CoVLM's checkpoint files, to and from the names of train_flamingo.py's grounded model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import UserError
from ..flamingo import original as openflamingo
from ..formats import weights

NAMES = [  # (ours, theirs)
    ("detector.stem.", "detection_head.stems.0.conv."),
    ("detector.stem_norm.", "detection_head.stems.0.bn."),
    ("detector.blocks.0.", "detection_head.reg_convs.0.0.conv."),
    ("detector.blocks.1.", "detection_head.reg_convs.0.0.bn."),
    ("detector.blocks.3.", "detection_head.reg_convs.0.1.conv."),
    ("detector.blocks.4.", "detection_head.reg_convs.0.1.bn."),
    ("detector.box.", "detection_head.reg_preds.0."),
    ("detector.objectness.", "detection_head.obj_preds.0."),
    ("projector.", "vis_proj."),
]
NOT_RENAMED = ["relation.", "pos_enc."]  # layers of flags whose code CoVLM never released
CLASS_BRANCH = {"reg_convs": "cls_convs", "obj_preds": "cls_preds"}  # it has no effect, but their model has its tensors
USAGE = "## In CoVLM\n\n`checkpoint.pt` has the layout of CoVLM's files, and `config.json` the flags to use it with."
UNUSED = re.compile(r"^detection_head\.cls_|^vision_encoder\.visual\.(proj$|ln_post\.)")


def read(url: str) -> openflamingo.Checkpoint:
    content = weights.read(url)
    tensors = openflamingo.tensors_in(content)
    if "vis_proj.weight" not in tensors:
        raise UserError(f"{url} is not a CoVLM checkpoint: it has no vis_proj.weight")
    last_update = content["total_step"] - 1 if "total_step" in content else None
    return openflamingo.Checkpoint(tensors, last_update, optimizer=None, counts_epochs=False)


def settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The flags that can be read off the keys."""
    found = {}
    vocab_size = openflamingo.settings(state).get("vocab_size")
    if vocab_size:
        found["vocab_size"] = vocab_size
    stem = state.get("detection_head.stems.0.conv.weight")
    if stem is not None:
        found["head_width"] = len(stem)
    return found


def has_place(name: str) -> bool:
    """Whether CoVLM's layout can hold a tensor of ours that is not a pretrained tower's."""
    layer, dot, _ = name.rpartition(".")
    known_layers = [ours for ours, _ in NAMES] + NOT_RENAMED
    return name in openflamingo.ADDED_ROWS or layer + dot in known_layers


def _renamed(name: str, prefixes: list[tuple[str, str]]) -> str:
    for old, new in prefixes:
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def import_weights(state: Mapping[str, Tensor], layout: openflamingo.Layout) -> dict[str, Tensor]:
    prefixes = [(theirs, ours) for ours, theirs in NAMES]
    renamed = {_renamed(key, prefixes): tensor for key, tensor in state.items() if not UNUSED.match(key)}
    return openflamingo.import_weights(renamed, layout)


def export_weights(state: Mapping[str, Tensor], layout: openflamingo.Layout) -> dict[str, Tensor]:
    prefixes = [*NAMES, ("vision_encoder.", "vision_encoder.visual.")]
    theirs = {}
    for name, tensor in openflamingo.export_weights(state, layout).items():
        name = _renamed(name, prefixes)
        theirs[name] = tensor
        for box_layer, class_layer in CLASS_BRANCH.items():
            if box_layer in name:
                theirs[name.replace(box_layer, class_layer)] = tensor.clone()
    if "lang_encoder.embed_out.weight" in theirs:  # CoVLM's version of transformers knows no other name for it
        del theirs["lang_encoder.lm_head.weight"]
    return theirs
