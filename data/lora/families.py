"""The pretrained models besides GPT-2, which run through transformers' own classes.

Our names for their weights are `body.` and the name inside the base model, and `head.weight` unless the head is tied.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..errors import UserError, blame
from ..formats import weights
from ..run.fields import AnyConfig
from . import original

# The model types whose tokens meet only in plain causal attention, and whose logits are a plain product.
# tests/lora/test_lora_families.py compares each with transformers, so to add one, name it here and run that.
FAMILIES = """
    cohere gemma gemma3_text gpt_neox granite llama mistral olmo olmo2 olmo3 phi3 qwen2 qwen3 smollm3 starcoder2
""".split()
UNSUPPORTED = (
    "quantization_config",
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
)


def is_gpt2(cfg: AnyConfig) -> bool:
    with blame("model_card"):
        return cfg.model_card in original.CARDS or _model_type(cfg.model_card, cfg.offline) == "gpt2"


@functools.lru_cache(8)  # the hub is asked once
def _model_type(card: str, offline: bool) -> str:
    return _config(card, offline).model_type


def _config(card: str, offline: bool) -> Any:
    from transformers import AutoConfig

    with weights.loading(card):
        return AutoConfig.from_pretrained(card, local_files_only=offline, trust_remote_code=False)


def read(card: str, offline: bool, attention: str, shapes_only: bool = False) -> Any:
    """transformers' causal LM, with the attention function that is registered under this name."""
    from transformers import AutoModelForCausalLM

    config = _config(card, offline)
    if config.model_type not in FAMILIES:
        raise UserError(f"{card} is of the type {config.model_type}; this recipe takes gpt2, {', '.join(FAMILIES)}")
    for setting in UNSUPPORTED:
        if getattr(config, setting, None):
            raise UserError(f"{card} has a {setting}, which this recipe cannot honour; give a model without it")
    if shapes_only:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)
    return weights.pretrained(AutoModelForCausalLM, card, local_files_only=offline, attn_implementation=attention)


def positions(config: Any) -> int:
    """How long a row may be. Beyond its first length, LongRoPE turns all rows of a batch by other angles."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long_rope = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long_rope else config.max_position_embeddings


def logit_scale(config: Any) -> float:
    """Cohere multiplies its logits, and Granite divides them."""
    if config.model_type == "cohere":
        return config.logit_scale
    return 1 / config.logits_scaling if config.model_type == "granite" else 1.0


def listed(tokens: int | list[int] | None) -> list[int]:
    """transformers' configs have one end token, several or none."""
    return [tokens] if isinstance(tokens, int) else list(tokens or [])
