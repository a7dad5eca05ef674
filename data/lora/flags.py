"""microsoft/LoRA's flags as ours, the flags that are left open, and the checks of several flags together."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..console import say
from ..errors import UserError, blame
from ..formats import files, text
from ..run import checkpoints, exports, fields
from ..run.fields import AnyConfig
from ..run.flags import OldFlag, no_effect, stored_config
from . import adapters, export, families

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
BLANK_LINE = 628  # GPT-2's token for two line feeds, at which the paper's presets stop
BEFORE_THESE_FLAGS: dict[str, Any] = dict(lora_targets=[], lora_ranks={}, lora_alphas={}, rslora=False)  # of older runs


class ForGPT2(int):
    """A default of the original's that nobody has chosen, and that other models are better off without."""


def defaults(_has_checkpoint: bool) -> dict[str, Any]:
    return {"no_repeat_ngram_size": ForGPT2(4)}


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


def complete(given: dict[str, Any]) -> dict[str, Any]:
    """What follows from some flags: an adapter's settings, a template's text, and one beam for sampling."""
    if "lora_targets" in given:
        given["lora_targets"] = " ".join(given["lora_targets"]).replace(",", " ").replace("all-linear", "all").split()
    with blame("init"):
        given = {**_brought_by_init(given), **given}
    template = given.get("chat_template", "auto")
    if template not in ("auto", "plain", "pairs") and "{{" not in template:  # its text is what a run stores
        if not files.exists(template):
            raise UserError(f"--chat_template cannot be {template!r}; give auto, plain, pairs or a file that exists")
        given["chat_template"] = text.read_text(template)
    if any(given.get(flag) for flag in ("temperature", "top_p", "top_k")):
        given.setdefault("beam", 1)
    return given


def _brought_by_init(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that win over a preset's, since an adapter would also load on another base, or at another scale."""
    init = given.get("init", "")
    stored = stored_config(init)
    has_any_model = exports.read(init).get("weights", export.ORIGINAL_FILE) != export.ORIGINAL_FILE
    if peft := adapters.peft_folder(init):
        brought = adapters.peft_flags(peft, given)
    elif "model_card" in stored and (has_any_model or given.get("preset") == "chat"):
        sizes = ["lora_dim", "lora_alpha", *BEFORE_THESE_FLAGS] if stored["lora_dim"] else []
        brought = {flag: {**BEFORE_THESE_FLAGS, **stored}[flag] for flag in ["model_card", *sizes]}
    else:
        return {}
    for flag in brought.keys() & {"lora_dim", "lora_alpha", "lora_alphas", "rslora"}:
        if given.get(flag) not in (brought[flag], None) and not given.get("init_partial"):
            raise UserError(f"{init} has --{flag} {brought[flag]}, not {given[flag]}; drop it, or add --init_partial")
    return brought


def temperature(cfg: AnyConfig) -> float:
    """0 if the likeliest token is taken."""
    narrows = cfg.top_k or cfg.top_p < 1
    return float(bool(narrows)) if cfg.temperature is None else cfg.temperature


def require_weights(cfg: AnyConfig, given: Mapping[str, Any]) -> None:
    """The pretrained model is evaluated only if it is named, never in place of a missing run."""
    has_weights = cfg.init or cfg.sample_file or "model_card" in given or checkpoints.committed(cfg.out_dir)
    if cfg.mode != "train" and not has_weights:
        lacking = f", and {cfg.out_dir} has none" if "out_dir" in given or cfg.mode != "predict" else ""
        raise UserError(f"--mode {cfg.mode} needs weights{lacking}; give --out_dir, --init or --model_card")


def check_config(cfg: AnyConfig) -> None:
    fields.check_ranges(cfg)
    if temperature(cfg) and cfg.beam > 1:
        raise UserError(f"--temperature, --top_p and --top_k draw one text; give --beam 1, not {cfg.beam}")
    if min(cfg.lora_ranks.values(), default=1) < 1:
        raise UserError("--lora_ranks must be at least 1; leave a projection out with --lora_targets")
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
    if cfg.mode == "train" and not cfg.lora_dim:
        say(f"note: --lora_dim is 0, so every weight of {cfg.model_card} is tuned; for an adapter give --lora_dim 16")
    if families.is_gpt2(cfg):
        if cfg.lora_dim and (cfg.lora_ranks or cfg.lora_alphas) and not cfg.lora_targets:
            raise UserError("the original's adapter has one rank and one alpha; for others give --lora_targets too")
        return
    if isinstance(cfg.no_repeat_ngram_size, ForGPT2):
        cfg.no_repeat_ngram_size = 0
    if cfg.eos_token_id == [BLANK_LINE] and cfg.preset not in ("", "chat"):
        cfg.eos_token_id = []


def require_same_model(path: str, meta: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    checkpoints.require_same(path, {**meta, "identity": {**BEFORE_THESE_FLAGS, **meta["identity"]}}, identity)


def cycle_points(cfg: AnyConfig) -> tuple[list[int], list[float]]:
    """The steps and the rates that --lr_scheduler cycle passes through."""
    with suppress(ValueError):
        steps = [int(word) for word in cfg.i_steps.split(",")]
        rates = [float(word) for word in cfg.i_lrs.split(",")]
        if len(steps) == len(rates) and steps == sorted(steps):
            return steps, rates
    raise UserError("--i_steps and --i_lrs must be lists of equal length, the steps rising: 0,100,500 and 0,1e-3,0")
