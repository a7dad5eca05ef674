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
    *(
        (f"detector.blocks.{3 * i + j}.", f"detection_head.reg_convs.0.{i}.{part}.")
        for i in range(2)
        for j, part in enumerate(("conv", "bn"))
    ),
    ("detector.box.", "detection_head.reg_preds.0."),
    ("detector.objectness.", "detection_head.obj_preds.0."),
    ("projector.", "vis_proj."),
]
CLASS_BRANCH = {"reg_convs": "cls_convs", "obj_preds": "cls_preds"}  # it has no effect, but their model has its tensors
UNUSED = re.compile(r"^detection_head\.cls_|^vision_encoder\.visual\.(proj$|ln_post\.)")


def read(url: str) -> openflamingo.Checkpoint:
    content = weights.read(url)
    state = content.get("model_state_dict", content)
    tensors = {openflamingo.WRAPPERS.sub("", key): value for key, value in state.items() if isinstance(value, Tensor)}
    if "vis_proj.weight" not in tensors:
        raise UserError(f"{url} is not a CoVLM checkpoint: it has no vis_proj.weight")
    return openflamingo.Checkpoint(tensors, content["total_step"] - 1 if "total_step" in content else None, None, False)


def settings(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The flags that can be read off the keys."""
    stem, size = state.get("detection_head.stems.0.conv.weight"), openflamingo.settings(state).get("vocab_size")
    return {**({"vocab_size": size} if size else {}), **({} if stem is None else {"head_width": len(stem)})}


def _renamed(name: str, pairs: list[tuple[str, str]]) -> str:
    return next((new + name[len(old) :] for old, new in pairs if name.startswith(old)), name)


def import_weights(state: Mapping[str, Tensor], layout: openflamingo.Layout) -> dict[str, Tensor]:
    pairs = [(theirs, ours) for ours, theirs in NAMES]
    return openflamingo.import_weights({_renamed(k, pairs): t for k, t in state.items() if not UNUSED.match(k)}, layout)


def export_weights(state: Mapping[str, Tensor], layout: openflamingo.Layout) -> dict[str, Tensor]:
    theirs = {}
    for name, tensor in openflamingo.export_weights(state, layout).items():
        name = _renamed(name, [*NAMES, ("vision_encoder.", "vision_encoder.visual.")])
        theirs[name] = tensor
        theirs.update({name.replace(old, new): tensor.clone() for old, new in CLASS_BRANCH.items() if old in name})
    if "lang_encoder.embed_out.weight" in theirs:  # GPT-NeoX's head had only that name then
        del theirs["lang_encoder.lm_head.weight"]
    return theirs
