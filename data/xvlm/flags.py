"""The original X-VLM's flags and YAML files as ours, the task that a command names, and the checks of the flags."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import UserError, blame
from ..formats import files, text
from ..run import fields, flags
from ..run.fields import AnyConfig
from ..run.flags import OldFlag, no_effect

OLD_FLAGS = {
    "checkpoint": OldFlag("init"),
    "output_dir": OldFlag("out_dir"),
    "evaluate": OldFlag("mode", "eval"),
    "bs": OldFlag(kind="int"),  # the last stage's --global_batch
    "dist": OldFlag(kind="str", refusal="give it to launch/xvlm.sh, which starts the processes"),
    "batch_size_train": OldFlag("batch_size"),
    "num_warmup_steps": OldFlag("warmup_steps"),
    "sched": OldFlag("lr_scheduler"),
    "ckpt_frequent_step": OldFlag("save_every"),
    "eval_steps": OldFlag("eval_every"),
    **no_effect("output_hdfs", "the ranks exchange their results directly"),
    **no_effect("opt schedular_lr grad_accumulate_steps", "it had none in the original"),
    **no_effect("coco_file sc_beam_size syncbn", "it had none in the original"),
    **no_effect("fp16_opt_level fp16_loss_scale", "--precision chooses fp16, whose loss scale adjusts itself"),
    **no_effect("rng_seed", "--seed decides everything"),
    **no_effect("region_num_workers", "the --workers read both streams"),
    **no_effect("patch_size num_dec_layers", "it follows from the towers"),
    **no_effect("vlue_test", "VLUE's entries are recognised by their fields"),
}

# ---------------------------------------------------------------------------------------------------------------------
# YAML files

LAYOUT = ["image_key", "is_image_rpath", "caption_key", "tokenized", "batch_size"]  # keys that both streams have
SECTIONS = {  # in each section of the original's files, the flag for each key
    "images": {
        **{key: key for key in LAYOUT},
        "num_workers": "workers",
    },
    "regions": {
        **{key: f"region_{key}" for key in LAYOUT},
        "num_workers": "region_num_workers",
        **{key: key for key in ("iter_perc", "max_images", "max_regions", "min_perc_in_image", "careful_hflip")},
    },
    "optimizer": {key: key for key in ("opt", "lr", "weight_decay", "lr_mult")},
    "schedular": {
        **{key: key for key in ("sched", "epochs", "num_warmup_steps")},
        "lr": "schedular_lr",
        "num_training_steps": "steps",
    },
    "accelerator": {
        "SYNCBN": "syncbn",
        "FP16_OPT_LEVEL": "fp16_opt_level",
        "FP16_LOSS_SCALE": "fp16_loss_scale",
        "RNG_SEED": "rng_seed",
        "GRAD_ACCUMULATE_STEPS": "grad_accumulate_steps",
        "CLIP_GRAD_NORM": "clip",
    },
}


def read(url: str) -> dict[str, Any]:
    """A YAML file's values by flag, with the original's sections flattened."""
    flat = {}
    for name, value in text.read_yaml(url, as_text=True).items():
        if name not in SECTIONS or not isinstance(value, dict):
            flat[name] = value
            continue
        for key, item in value.items():
            if key not in SECTIONS[name]:
                raise UserError(f"{url}: {name}.{key} is not a setting; choose from {', '.join(SECTIONS[name])}")
            flat[SECTIONS[name][key]] = item
    return flat


def in_file(config: type, given: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """The settings in the YAML file that one of the `given` flags names, if it does."""
    url = given.get(flag)
    if not url:
        return {}
    with blame(flag):
        return flags.typed_flags(config, OLD_FLAGS, read(url), url)


# ---------------------------------------------------------------------------------------------------------------------
# The command


PLAIN_NAMES = {"retrieval": "itr_flickr", "captioning": "coco_captioning", "grounding": "refcoco_bbox"}  # of tasks


def listing(tasks: Iterable[str]) -> str:
    """For --help."""
    plain = ", ".join(f"{name} is {task}" for name, task in PLAIN_NAMES.items())
    return textwrap.fill(f"Tasks: {', '.join(tasks)}. Also, {plain}.", 120)


def last_stage_in(run: str) -> str:
    """The folder with a run's final checkpoints, which is a sub-folder if its task has two stages."""
    finetune = files.join(run, "finetune")
    return finetune if run and files.is_dir(finetune) else run


def read_command(
    config: type, presets: Iterable[str], argv: Sequence[str] | None, about: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the settings for every stage, those of --config). The file is for one stage, except in how the run starts."""
    given = flags.parse_flags(config, presets, OLD_FLAGS, argv, about, read_config=lambda _: {})
    from_file = in_file(config, given, "config")
    for flag in ["preset", *fields.named(config, "per_start")]:
        if flag in from_file:
            given.setdefault(flag, from_file[flag])
    with blame("init"):
        given["init"] = last_stage_in(given.get("load_ckpt_from") or given.get("init", ""))
    return given, from_file


def task_named(given: Mapping[str, Any], from_file: Mapping[str, Any], tasks: Sequence[str], default: str) -> str:
    """The task as given; else that of the run's folder; else, where nothing is trained, that of --init."""
    name = given.get("task") or from_file.get("task")
    if not name:
        name = flags.stored_config(last_stage_in(given.get("out_dir", ""))).get("task")
    if not name and given.get("mode", "train") != "train":
        name = flags.stored_config(given.get("init")).get("task")
    name = re.sub(r"^(coco_capt_domain).*", r"\1", name or default)  # the original lets this one have any suffix
    name = PLAIN_NAMES.get(name, name)
    if name not in tasks:
        raise UserError(f"--task cannot be {name!r}; choose from {', '.join(tasks)}")
    return name


REPLACING = {"train_data": "train_file", "val_data": "val_file", "region_data": "train_file_regions"}


def translate(given: Mapping[str, Any], from_file: Mapping[str, Any]) -> dict[str, Any]:
    """One stage's settings: its file's, and the command's over them."""
    settings = {**from_file, **given}
    batch = settings.pop("bs", 0)
    if batch > 0:
        settings.setdefault("global_batch", batch)
    if "epochs" in given or ("epochs" in from_file and "steps" not in from_file):
        settings["steps"] = given.get("steps")  # epochs replace the --steps of a preset or a task
    for new, old in REPLACING.items():
        if settings.get(new) and settings.get(old):
            raise UserError(f"--{new} and --{old} name the same part of the data; give one of them")
    return settings


def file_flags(config: type) -> list[str]:
    """The flags that name a stage's own data."""
    return [flag for flag in fields.named(config, "source") if flag != "domain_file"]


GO_WITH_THE_FILES = ["image_root", "vqa_root", "vg_root", "det_file", "val_gt_file", "test_gt_file"]


def usable_defaults(config: type, defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A task's defaults. The original's paths among them hold only if the command names no data of its own."""
    names_data = settings.get("preset") == "demo" or any(settings.get(flag) for flag in file_flags(config))
    if not names_data:
        return dict(defaults)
    paths = [*file_flags(config), *GO_WITH_THE_FILES, *(["answer_list"] if settings.get("train_data") else [])]
    return {flag: value for flag, value in defaults.items() if flag not in paths}


def replaced_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Empty values for the data that a preset or a checkpoint names, where the command names other data instead."""
    empty: dict[str, Any] = {}
    if settings.get("train_data"):
        empty.update(train_file=[], train_file_regions=[], val_file=[], test_file=[])
    if settings.get("train_data") and settings.get("preset") == "demo":
        empty.update(image_root="", answer_list="")
    if settings.get("region_data"):
        empty.update(train_file_regions=[])
    if settings.get("val_data") or settings.get("val_split"):
        empty.update(val_file=[], test_file=[], val_gt_file="", test_gt_file="")
    if settings.get("val_file") or settings.get("val_split"):
        empty.update(val_data="")
    return empty


def check_config(cfg: AnyConfig) -> None:
    fields.check_ranges(cfg)
    if cfg.sc_baseline_type == "sample" and cfg.sc_train_sample_n < 2:
        raise UserError(f"--sc_train_sample_n must be at least 2, not {cfg.sc_train_sample_n}")


def old_names(row: Mapping[str, Any], lr_mult: float, epoch_length: int) -> dict[str, Any]:
    """A row of the log under the keys of the original's log.txt, for wandb and TensorBoard."""
    renamed = {f"train_{key}": value for key, value in row.items() if key.startswith(("loss", "lr"))}
    return {**renamed, "train_lr_large": row["lr"] * lr_mult, "epoch": (row["step"] - 1) // epoch_length}
