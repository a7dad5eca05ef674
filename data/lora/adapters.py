"""Which projections get an adapter, and of what size; and adapters in PEFT's layout, read and written."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ..errors import UserError, some
from ..formats import files, text, weights
from ..run.fields import AnyConfig
from . import original
from .samples import PAIRS_TEMPLATE

T = TypeVar("T")

QUERIES_AND_VALUES = ("q_proj", "v_proj", "qkv_proj", "query_key_value", "c_attn")  # the paper's choice, and PEFT's

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_KEY = re.compile(r"base_model\.model\.(?P<layer>.+)\.(?P<matrix>lora_[AB])\.weight")
BASE_MODEL = re.compile(r"^(model|transformer|gpt_neox)\.")  # what a causal LM calls all that is not its head
# Any other setting that is turned on is refused, so that a later PEFT's new methods are too.
UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config lora_alpha
    lora_dropout lora_ga_config megatron_core modules_to_save peft_type peft_version qalora_group_size r rank_pattern
    revision runtime_config target_modules task_type unsloth_fixed use_rslora
""".split()
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights; the others change the base too

# ---------------------------------------------------------------------------------------------------------------------
# From the flags to the layers


def chosen(cfg: AnyConfig, projections: Sequence[str]) -> dict[str, tuple[int, float]]:
    """The (rank, alpha) of each of a model's projections that is to have an adapter."""
    if cfg.lora_targets != ["all"]:
        _require_known("lora_targets", cfg.lora_targets, projections)
        targets = cfg.lora_targets or QUERIES_AND_VALUES
        projections = [name for name in projections if any(_ends_with(name, target) for target in targets)]
    _require_known("lora_ranks", cfg.lora_ranks, projections)
    _require_known("lora_alphas", cfg.lora_alphas, projections)
    return {
        name: (_value_for(name, cfg.lora_ranks, cfg.lora_dim), _value_for(name, cfg.lora_alphas, cfg.lora_alpha or 0))
        for name in projections
    }


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _require_known(flag: str, endings: Iterable[str], projections: Sequence[str]) -> None:
    for ending in endings:
        if not any(_ends_with(name, ending) for name in projections):
            choices = [*dict.fromkeys(map(_leaf, projections)), *(["or all"] if flag == "lora_targets" else [])]
            raise UserError(f"--{flag}: no projection's name ends in {ending}; choose from {', '.join(choices)}")


def _value_for(name: str, by_ending: Mapping[str, T], usual: T) -> T:
    """The longest ending that fits decides."""
    fitting = [ending for ending in by_ending if _ends_with(name, ending)]
    return by_ending[max(fitting, key=len)] if fitting else usual


def is_matrix(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


# ---------------------------------------------------------------------------------------------------------------------
# Reading PEFT's


def peft_folder(path: str) -> str:
    """The folder of the PEFT adapter that `path` is, or is a file of. It is empty for anything else."""
    folder = os.path.dirname(path) or "." if files.basename(path) in (PEFT_CONFIG, *PEFT_WEIGHTS) else path
    return folder if path and files.exists(files.join(folder, PEFT_CONFIG)) else ""


def read_peft(folder: str, prefix: str) -> dict[str, Tensor]:
    """Its tensors under our names, which begin with `prefix`. One that is no LoRA matrix keeps its name."""
    state = {}
    for key, tensor in _tensors_in(folder).items():
        found = PEFT_KEY.fullmatch(key)
        name = f"{prefix}{BASE_MODEL.sub('', found['layer'])}.{found['matrix']}" if found else key
        state[name] = tensor.float()
    return state


def _tensors_in(folder: str) -> dict[str, Tensor]:
    return weights.read(weights.model_file(folder, PEFT_WEIGHTS, offline=True))


def peft_flags(folder: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags under which the model has this adapter's layers, ranks and scales, and is asked as it was."""
    url = files.join(folder, PEFT_CONFIG)
    config = _read_config(url)
    ranks = _ranks_in(folder, may_leave_out=given.get("init_partial", False))
    alphas = {layer: _by_pattern(config.get("alpha_pattern") or {}, layer, url) for layer in ranks}
    flags = {
        "lora_dim": config["r"],
        "lora_alpha": float(config["lora_alpha"]),
        "rslora": bool(config.get("use_rslora")),
        "lora_targets": _targets_of(config, list(ranks)),
        "lora_ranks": {BASE_MODEL.sub("", layer): rank for layer, rank in ranks.items() if rank != config["r"]},
        "lora_alphas": {
            BASE_MODEL.sub("", layer): float(alpha) for layer, alpha in alphas.items() if alpha is not None
        },
    }
    if files.exists(files.join(folder, "chat_template.jinja")):
        template = text.read_text(files.join(folder, "chat_template.jinja"))
        flags["chat_template"] = "pairs" if template.strip() == PAIRS_TEMPLATE else template
    if "model_card" not in given:
        flags["model_card"] = _base_of(config, url)
    return flags


def _read_config(url: str) -> dict[str, Any]:
    config = text.read_json(url)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        kind = config.get("peft_type") if isinstance(config, dict) else None
        raise UserError(f"{url}: its peft_type is {kind}, and only LORA is read")
    if type(config.get("r")) is not int or type(config.get("lora_alpha")) not in (int, float):
        raise UserError(f'{url} needs a number for "r" and for "lora_alpha"')
    refused = [name for name, value in config.items() if value and name not in UNDERSTOOD]
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        settings = some([f"{name} {config[name]!r}"[:60] for name in refused], 4)
        raise UserError(f"{url}: cannot honour {settings}. Merge the adapter in PEFT, and give that to --model_card")
    return config


def _ranks_in(folder: str, may_leave_out: bool) -> dict[str, int]:
    """By PEFT's name of each projection in the blocks."""
    ranks = {}
    others = []
    for key, tensor in _tensors_in(folder).items():
        found = PEFT_KEY.fullmatch(key)
        if not found or not re.search(r"\.\d+\.", found["layer"]):
            others.append(key.removeprefix("base_model.model."))
        elif found["matrix"] == "lora_A":
            ranks[found["layer"]] = len(tensor)
    if others and not may_leave_out:
        raise UserError(
            f"{folder}: cannot honour {some(others, 3)}, since only the blocks' projections have adapters here. "
            "Merge the adapter in PEFT and give that to --model_card, or leave those out with --init_partial"
        )
    if not ranks:
        raise UserError(f"{folder} has no adapter for any projection in the model's blocks")
    return ranks


def _by_pattern(patterns: Mapping[str, T], layer: str, url: str) -> T | None:
    """PEFT's keys are regular expressions for the end of a name, and the first that fits decides."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?(?:{key})", layer)), None)
    except re.error as error:
        raise UserError(f"{url}: a key of alpha_pattern is no regular expression: {error}") from None


def _targets_of(config: Mapping[str, Any], layers: Sequence[str]) -> list[str]:
    """Short names if the config has them, and otherwise every layer's."""
    stated = config.get("target_modules")
    has_exceptions = config.get("exclude_modules") or config.get("layers_to_transform") is not None
    if isinstance(stated, list) and not has_exceptions:
        layers = [target for target in stated if any(_ends_with(layer, target) for layer in layers)]
    return sorted(BASE_MODEL.sub("", layer) for layer in layers)


def _base_of(config: Mapping[str, Any], url: str) -> str:
    base = config.get("base_model_name_or_path")
    if not base or (base.startswith(("/", ".")) and not os.path.exists(base)):
        raise UserError(f"{url}: its base model, {base}, is not here; give --model_card")
    if config.get("revision") not in (None, "main"):
        raise UserError(f"{url} is for the revision {config['revision']} of {base}; give its folder to --model_card")
    return base


# ---------------------------------------------------------------------------------------------------------------------
# Writing PEFT's


def write_peft(folder: str, layers: Mapping[str, Any], projections: Sequence[str], base: str, cfg: AnyConfig) -> None:
    """`layers` are those with adapters, and `projections` all that could have one, by transformers' names."""
    ranks = {name: len(layer.lora_A) for name, layer in layers.items()}
    divisors = {name: math.sqrt(rank) if cfg.rslora else rank for name, rank in ranks.items()}
    alphas = {name: round(layer.scale * divisors[name], 10) for name, layer in layers.items()}
    ((usual_rank, _),) = Counter(ranks.values()).most_common(1)
    ((usual_alpha, _),) = Counter(alphas.values()).most_common(1)
    leaves = set(map(_leaf, layers))
    in_every_block = all(name in layers for name in projections if _leaf(name) in leaves)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted(leaves if in_every_block else layers),
        "r": usual_rank,
        "rank_pattern": {name: rank for name, rank in ranks.items() if rank != usual_rank},
        "lora_alpha": usual_alpha,
        "alpha_pattern": {name: alpha for name, alpha in alphas.items() if alpha != usual_alpha},
        "use_rslora": cfg.rslora,
        "lora_dropout": cfg.lora_dropout,
        "fan_in_fan_out": any(layer.is_transposed for layer in layers.values()),
        "bias": "none",
    }
    tensors = {
        f"base_model.model.{name}.{matrix}.weight": getattr(layer, matrix)
        for name, layer in layers.items()
        for matrix in ("lora_A", "lora_B")
    }
    original.write_tensors(files.join(folder, PEFT_WEIGHTS[0]), tensors)
    text.write_json(files.join(folder, PEFT_CONFIG), config)
