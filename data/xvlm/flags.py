"""The original X-VLM's YAML files, whose nested keys become flags."""

from __future__ import annotations

from typing import Any

from ..errors import UserError
from ..formats import text

LAYOUT = "image_key is_image_rpath caption_key tokenized batch_size".split()
SECTIONS = {  # for each, its keys and their flags
    "images": {**{key: key for key in LAYOUT}, "num_workers": "workers"},
    "regions": {
        **{key: f"region_{key}" for key in [*LAYOUT, "num_workers"]},
        **{key: key for key in "iter_perc max_images max_regions min_perc_in_image careful_hflip".split()},
    },
    "optimizer": {key: key for key in "opt lr weight_decay lr_mult".split()},
    "schedular": {
        **{key: key for key in "sched epochs num_warmup_steps".split()},
        "lr": "schedular_lr",
        "num_training_steps": "steps",
    },
    "accelerator": {
        **{key: key.lower() for key in "SYNCBN FP16_OPT_LEVEL FP16_LOSS_SCALE RNG_SEED GRAD_ACCUMULATE_STEPS".split()},
        "CLIP_GRAD_NORM": "clip",
    },
}


def read(url: str) -> dict[str, Any]:
    flags = {}
    for name, value in text.read_yaml(url).items():
        if name not in SECTIONS or not isinstance(value, dict):
            flags[name] = value
            continue
        for key, item in value.items():
            if key not in SECTIONS[name]:
                raise UserError(f"{url}: {name}.{key} is not a setting; choose from {', '.join(SECTIONS[name])}")
            flags[SECTIONS[name][key]] = item
    return flags
