"""Graphcore's and Meta's flags and config files as ours, and the checks of several flags together."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping
from typing import Any

import torch

from ..console import say
from ..errors import UserError, blame
from ..formats import files, text
from ..run import effects, fields
from ..run.fields import AnyConfig
from ..run.flags import ANSWERING, SWITCH_OR_TEXT, OldFlag, no_effect, stored_config
from ..run.kinds import SWITCH_WORDS
from . import original

OLD_FLAGS = {
    "output": OldFlag("out_dir"),  # our own --output hides it; see `_is_run_folder`
    "output_dir": OldFlag("out_dir"),
    "finetune": OldFlag(kind="str"),  # --init, and a task that has classes
    "eval": OldFlag("mode", "eval"),
    "cls_token": OldFlag("global_pool", False),
    "accum_iter": OldFlag("gradient_accumulation_count"),
    "clip_grad": OldFlag("clip"),
    "num_workers": OldFlag("workers"),
    "print_freq": OldFlag("log_every"),
    "log": OldFlag("log_name"),
    "wandb_project_name": OldFlag("wandb_project"),
    "wandb_run_name": OldFlag("run_name"),
    "half": OldFlag(),
    "resume": OldFlag(kind=SWITCH_OR_TEXT),  # a switch for Graphcore, a file for Meta
    "checkpoint": OldFlag(kind="str"),  # the file in --output that Graphcore's --resume reads
    **no_effect("log_dir", "--tensorboard logs to the run's folder"),
    **no_effect("optimizer_step", "the learning rate is set before every update"),
    **no_effect("remap_so", "no custom op is needed"),
    **no_effect("device_iterations", "each call of the IPUs is one update"),
    **no_effect("embed_dim sequence_length", "it had none in the original"),
    **no_effect("resplit", "it had none in the original", "bool"),
    **no_effect("local_rank", "the launcher sets it"),
    **no_effect("pin_mem no_pin_mem", "memory is pinned on a GPU", "bool"),
    **no_effect("dist_on_itp", "MPI's variables are always read", "bool"),
    **no_effect("dist_eval", "the ranks always share an evaluation", "bool"),
}
DERIVED_FROM = {  # a flag that is None by default, and the flag that then decides it
    "steps": "epochs",
    "least_steps": "epochs",
    "warmup_steps": "warmup_epochs",
    "warmup_share": "warmup_epochs",
    "lr": "blr",
    "save_every": "saveckp_freq",
    "global_batch": "gradient_accumulation_count",
}
ANY_TASK = ("", "demo", "small", "small_cross", "photos")  # the values of --preset that do not decide the task
FILES_OF_ANSWERS = ("json", "jsonl", "csv", "tsv", "parquet", "safetensors")  # suffixes
GRAPHCORE_FINE_TUNING = {"rts": True, "memory_proportion": 0.12, "gelu_type": "tanh"}  # in their code, not their file
OF_THE_HEAD = ("task", "nb_classes", "class_names", "global_pool")
GRAPHCORE_KEYS = {"time": "step_time", "data": "data_time", "loss": "loss", "throughput": "samples_per_s", "LR": "lr"}


def _file_and_section(name: str) -> tuple[str, str]:
    if ".yml:" in name or ".yaml:" in name:
        file, _, section = name.rpartition(":")
        return file, section
    if not files.exists(name) and files.exists("configs.yml") and name in text.read_yaml("configs.yml"):
        return "configs.yml", name
    return name, ""


def read_config(name: str, presets: Container[str]) -> dict[str, Any]:
    """--config: a file of flags, or a section of Graphcore's configs.yml. One in ./configs.yml beats our preset."""
    file, section = _file_and_section(name)
    if not section and name in presets and not files.exists(name):
        return {"preset": name}
    content = text.read_yaml(file, as_text=True)
    sections = [key for key, value in content.items() if isinstance(value, dict)]
    if not section and not sections:
        return _with_out_dir(content)
    if not section and len(sections) == 1:
        section = sections[0]
    if section not in sections:
        raise UserError(f"name one of the sections, as in {file}:NAME; they are {', '.join(sections)}")
    return {"device": "ipu", **_with_out_dir(content[section])}


def _is_run_folder(given: Mapping[str, Any]) -> bool:
    """For Graphcore, --output is the run's folder. It stays that, unless it is a file of answers or of --dry_run."""
    output = str(given.get("output") or "")
    return bool(output) and given.get("mode") not in ANSWERING and files.extension(output) not in FILES_OF_ANSWERS


def _with_out_dir(content: Mapping[str, Any]) -> dict[str, Any]:
    """A file's `output` under our name, so that the flag --out_dir replaces it, and the flag --output need not."""
    return {"out_dir" if key == "output" and _is_run_folder(content) else key: value for key, value in content.items()}


def translate(given: dict[str, Any], models: Mapping[str, Mapping[str, int]]) -> None:
    """The originals' flags that are more than another name for one of ours. `models` has the sizes for --model."""
    if _is_run_folder(given):
        given["out_dir"] = given.pop("output")
    if "half" in given:
        given.setdefault("precision", "fp16" if given.pop("half") else "fp32")
    _translate_resume(given)
    if given.get("model"):
        _translate_model(given, models)
    _translate_finetune(given)
    for derived, flag in DERIVED_FROM.items():
        if flag in given:  # --epochs wins over a preset's or a checkpoint's --steps, and so on
            given.setdefault(derived, None)


def _translate_resume(given: dict[str, Any]) -> None:
    resume = given.pop("resume", "")
    file_name = given.pop("checkpoint", "checkpoint.pth")
    if resume and resume.lower() not in SWITCH_WORDS:
        given["resume_from_checkpoint"] = resume
    elif SWITCH_WORDS.get(resume.lower()):
        file = files.join(given.get("out_dir", "mae"), file_name)
        if files.exists(file):
            given["resume_from_checkpoint"] = file


def _translate_model(given: dict[str, Any], models: Mapping[str, Mapping[str, int]]) -> None:
    name = given["model"]
    sizes = models.get(name) or models.get(f"mae_{name}")
    if sizes is None:
        raise UserError(f"--model cannot be {name!r}; choose from {', '.join(models)}")
    for flag, size in sizes.items():
        given.setdefault(flag, size)
    if name not in models:  # the originals' classifiers are named without the prefix
        given.setdefault("task", _classifier_task(given))


def _classifier_task(given: Mapping[str, Any]) -> str:
    """The originals' probe is started with --cls_token."""
    return "probe" if given.get("global_pool") is False else "finetune"


def _translate_finetune(given: dict[str, Any]) -> None:
    """Only the originals' scripts for classifiers have --finetune, so it trains one unless the task is settled."""
    path = given.pop("finetune", "")
    if not path:
        return
    given.setdefault("init", path)
    is_settled = given.get("model") or given.get("preset", "") not in ANY_TASK
    if given.get("mode", "train") == "train" and not is_settled:
        given.setdefault("task", _classifier_task(given))


def choose_preset(given: dict[str, Any]) -> None:
    """Config's defaults are the originals', such as one image in an update, and would waste a user's first run."""
    is_plain = "preset" not in given and not given.get("config") and given.get("device") != "ipu"
    if given.get("train_data") and is_plain and given.get("mode", "train") == "train":
        say("no preset was named: training with --preset photos")
        given["preset"] = "photos"


def follow_graphcores_fine_tuning(cfg: AnyConfig, given: Mapping[str, Any]) -> None:
    """Their preset, or a section of their file, brings settings that it does not list. A resumed run keeps its own."""
    is_theirs = cfg.preset == "vit_base_finetune" or (cfg.config and not cfg.preset)
    if not (is_theirs and cfg.task == "finetune" and cfg.device == "ipu" and cfg.mode == "train"):
        return
    stored = stored_config(cfg.out_dir) or stored_config(cfg.resume_from_checkpoint)
    for flag, value in GRAPHCORE_FINE_TUNING.items():
        if flag not in given:
            setattr(cfg, flag, stored.get(flag, value))


def implied_by_start(
    given: Mapping[str, Any], task: str, has_checkpoint: bool, task_defaults: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """The task's defaults and, without a checkpoint of ours, the flags that another project's weights imply."""
    flag = "resume_from_checkpoint" if given.get("resume_from_checkpoint") else "init"
    if has_checkpoint or not given.get(flag):
        return task_defaults[task]
    with blame(flag):
        stated = original.implied_flags(given[flag], given)
    if flag == "init" and given.get("mode", "train") == "train":  # only the encoder's sizes bind a new task
        stated = {name: value for name, value in stated.items() if name not in OF_THE_HEAD}
    task = given.get("task") or stated.get("task", task)
    return {**task_defaults[task], **stated}


def forget_other_data(cfg: AnyConfig, given: Mapping[str, Any]) -> None:
    """The data that a command names replaces that of a preset or of a stored run, under whichever flag that had it."""
    for ours, theirs in [("train_data", "data_path"), ("val_data", "val_path")]:
        if given.get(ours) and given.get(theirs):
            raise UserError(f"--{ours} and --{theirs} name the same thing; give one")
    training = given.get("train_data") or given.get("data_path")
    if training:
        cfg.train_data = given.get("train_data", "")
        cfg.data_path = given.get("data_path", "")
        cfg.generated_data = given.get("generated_data", False)
    names_held_out = any(given.get(flag) for flag in ("val_data", "val_path", "val_split", "val_fraction"))
    if names_held_out or (training and cfg.mode != "train" and not _is_the_runs(training, cfg, given)):
        cfg.val_data = given.get("val_data", "")
        cfg.val_path = given.get("val_path", "")


def _is_the_runs(training: str, cfg: AnyConfig, given: Mapping[str, Any]) -> bool:
    places = [cfg.out_dir, given.get("resume_from_checkpoint"), given.get("init")]
    stored: dict[str, Any] = next(filter(None, map(stored_config, places)), {})
    then = stored.get("train_data") or stored.get("data_path") or ""
    return bool(then) and os.path.abspath(then) == os.path.abspath(training)


def check_config(cfg: AnyConfig) -> None:
    fields.check_ranges(cfg)
    effects.note_used(type(cfg), "model")  # it has given the sizes
    stacks = [("width", "heads")]
    if cfg.task == "pretrain":
        stacks.append(("decoder_width", "decoder_heads"))
    for whole, part in [("input_size", "patch_size"), *stacks]:
        if getattr(cfg, whole) % getattr(cfg, part):
            raise UserError(f"--{whole} {getattr(cfg, whole)} is not a multiple of --{part} {getattr(cfg, part)}")
    if any(getattr(cfg, width) % 4 for width, _ in stacks):
        raise UserError("--width and --decoder_width must be multiples of 4, for the position table")
    box_sides = [int(share * cfg.input_size) for share in cfg.cutmix_minmax]
    if box_sides and not (len(box_sides) == 2 and box_sides[0] < box_sides[1]):
        raise UserError("--cutmix_minmax takes two shares of an image's side, the smaller first, such as 0.2 0.8")
    has_data = cfg.generated_data or cfg.train_data or cfg.data_path
    if cfg.mode == "train" and not (has_data or cfg.compile_only or cfg.dry_run):
        raise UserError("nothing to train on: give --train_data or --generated_data")
    if cfg.device != "ipu" and (cfg.compile_only or cfg.ipu_model):
        raise UserError("--compile_only and --ipu_model need --device ipu")
    if cfg.mode == "train" and cfg.optimizer == "muon":
        _check_muon(cfg)
    if cfg.mode == "train" and cfg.cache_features:
        _check_cache(cfg)


def _check_cache(cfg: AnyConfig) -> None:
    if cfg.task != "probe":
        raise UserError(f"--cache_features needs a frozen encoder, as in --task probe; --task {cfg.task} trains it")
    if cfg.random_crop:
        raise UserError("--cache_features cannot serve random crops, which never recur; add --random_crop=false")


def _check_muon(cfg: AnyConfig) -> None:
    if cfg.task == "probe":
        raise UserError("--optimizer muon is for hidden matrices, and --task probe trains only a head; leave it out")
    if cfg.device == "ipu":
        raise UserError("--optimizer muon cannot run on IPUs, where the step is PopTorch's own; give --optimizer adamw")
    if torch.__version__ < "2.4":
        raise UserError(f"--optimizer muon needs torch 2.4 or later, not {torch.__version__}; give --optimizer adamw")


def replace_ineffective(cfg: AnyConfig) -> None:
    """Hardware flags that this command cannot follow: say so, and set what is used."""
    if cfg.device == "ipu" and cfg.dry_run:
        say("--dry_run counts for a GPU in place of each replica; --compile_only shows whether the model fits the IPUs")
        cfg.device = "auto"
        cfg.world_size = cfg.world_size or cfg.replica or 1
    if cfg.device == "ipu" and cfg.mode != "train":
        say(f"--mode {cfg.mode} runs on the host, in fp32")
        cfg.device = "cpu"
        cfg.precision = "fp32"
    if cfg.task == "probe" and cfg.mode == "train" and cfg.parallel != "ddp":
        say(f"--parallel {cfg.parallel} has no effect: the probe trains one small layer")
        cfg.parallel = "ddp"


def dashboard_row(row: Mapping[str, Any], updates_per_epoch: int) -> dict[str, Any]:
    """A row of the log under the keys of Graphcore's dashboards, and Meta's "train_loss"."""
    renamed = {}
    for theirs, ours in GRAPHCORE_KEYS.items():
        renamed[theirs] = row[ours]
        renamed[f"{theirs}_avg"] = row[ours]
    return {**renamed, "train_loss": row["loss"], "epoch": row["step"] / updates_per_epoch}
