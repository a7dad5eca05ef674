"""microsoft/LoRA's flags as ours, the flags that are left open, and the checks of several flags together."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..console import say
from ..errors import UserError
from ..run import checkpoints, fields
from ..run.fields import AnyConfig
from ..run.flags import OldFlag, no_effect

OLD_FLAGS = {
    "init_checkpoint": OldFlag("init"),
    "work_dir": OldFlag("out_dir"),
    "random_seed": OldFlag("seed"),
    "max_step": OldFlag("steps"),
    "max_epoch": OldFlag("num_epochs"),
    "grad_acc": OldFlag("gradient_accumulation_steps"),
    "scheduler": OldFlag("lr_scheduler"),
    "warmup_step": OldFlag("warmup_steps"),
    "adam_epislon": OldFlag("adam_epsilon"),
    "log_interval": OldFlag("log_every"),
    "eval_interval": OldFlag("eval_every"),
    "save_interval": OldFlag("save_every"),
    "fp16": OldFlag("precision", "fp16"),
    "data": OldFlag(kind="str"),  # the beam search script's input
    "platform": OldFlag(kind='Literal["local", "philly", "k8s", "azure"]'),
    "vocab": OldFlag(kind="str", notice="the tokenizer comes with --model_card"),
    **no_effect("add_bos add_eos", "text always gets its separator and its end", "bool"),
    **no_effect("local_rank rank", "the launcher sets it", "int"),
    **no_effect("roll_interval roll_lr roll_step eval_epoch", "the original never reads it either", "float"),
}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """The original's flags that are more than another name for one of ours."""
    if given.pop("platform", "") == "azure":
        raise UserError("--platform azure needs Horovod; leave it out, and start with torchrun, srun or mpirun")
    if "data" in given or "sample_file" in given:  # a command line of the original's beam search or decoding script
        given = {"mode": "eval", "generate": True, **given}
    if "data" in given:
        if given["mode"] == "train":
            raise UserError("--data is the input of the beam search; in training give --train_data or --valid_data")
        given["valid_data"] = given.pop("data")
    deals_anew = "val_fraction" in given or given.keys() >= {"train_data", "val_split"}
    if deals_anew or given.keys() & {"val_data", "valid_data"}:  # either replaces a preset's or a stored run's
        given = {"val_data": "", "valid_data": "", **given}
    if given.get("val_data") and given.get("valid_data"):
        raise UserError("--valid_data is the original's name for --val_data; give one of them")
    if given.get("val_data"):
        given.setdefault("input_file", "")
    if given.keys() & {"steps", "num_epochs"}:  # either replaces the length of a preset, or of a stored run
        given = {"steps": None, "num_epochs": None, "schedule_steps": None, **given}
    if os.environ.get("PT_OUTPUT_DIR"):
        given.setdefault("out_dir", os.environ["PT_OUTPUT_DIR"])
    return given


def require_weights(cfg: AnyConfig, given: Mapping[str, Any]) -> None:
    """The pretrained model is evaluated only if it is named, never in place of a missing run."""
    has_weights = cfg.init or cfg.sample_file or "model_card" in given or checkpoints.committed(cfg.out_dir)
    if cfg.mode != "train" and not has_weights:
        lacking = f", and {cfg.out_dir} has none" if "out_dir" in given or cfg.mode != "predict" else ""
        raise UserError(f"--mode {cfg.mode} needs weights{lacking}; give --out_dir, --init or --model_card")


def check_config(cfg: AnyConfig) -> None:
    fields.check_ranges(cfg)
    if cfg.dry_run:  # it needs no data
        return
    if (cfg.generate or cfg.mode in ("sample", "predict")) and cfg.eval_len >= cfg.seq_len:
        raise UserError(f"--eval_len {cfg.eval_len} leaves no room for the context within --seq_len {cfg.seq_len}")
    if cfg.mode == "train" and not cfg.train_data:
        raise UserError("nothing to train on: give --train_data")
    if cfg.mode == "train" and not (cfg.steps or cfg.num_epochs or cfg.lr_scheduler == "cycle"):
        raise UserError("give the length of the run with --steps or --num_epochs")
    if cfg.mode == "eval" and not (cfg.val_data or cfg.valid_data or cfg.input_file or cfg.train_data):
        raise UserError("nothing to evaluate: give --val_data")
    if cfg.mode == "train" and cfg.lr_scheduler in ("inv_sqrt", "dev_perf"):
        say(f"--lr_scheduler {cfg.lr_scheduler} keeps the rate constant, as it does in the original")


def check_against_model(cfg: AnyConfig, positions: int, vocab_size: int) -> None:
    if cfg.seq_len > positions:
        raise UserError(f"--seq_len {cfg.seq_len} is more than the {positions} positions of {cfg.model_card}")
    if not all(0 <= token < vocab_size for token in cfg.eos_token_id):
        raise UserError(f"--eos_token_id must be below the vocabulary's size, {vocab_size}")


def fill_in(cfg: AnyConfig, stored_rank: int, path: str) -> None:
    """The flags left as None, given the rank of the adapter in the starting weights at `path`."""
    if cfg.lora_dim is None:
        cfg.lora_dim = stored_rank
    if cfg.lora_alpha is None:
        if stored_rank:
            raise UserError(f"{path} does not store its adapter's alpha; give --lora_alpha (32 in the paper's runs)")
        cfg.lora_alpha = 128.0


def cycle_points(cfg: AnyConfig) -> tuple[list[int], list[float]]:
    """The steps and the rates that --lr_scheduler cycle passes through."""
    with suppress(ValueError):
        steps = [int(word) for word in cfg.i_steps.split(",")]
        rates = [float(word) for word in cfg.i_lrs.split(",")]
        if len(steps) == len(rates) and steps == sorted(steps):
            return steps, rates
    raise UserError("--i_steps and --i_lrs must be lists of equal length, the steps rising: 0,100,500 and 0,1e-3,0")
