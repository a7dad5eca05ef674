"""GPT-2's weights in other projects' layouts: transformers, microsoft/LoRA and PEFT.

Our names are those inside transformers' GPT2Model, plus `lora_A` and `lora_B` on each `attn.c_attn`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import UserError
from ..formats import files, text, weights
from ..run import exports

CARDS = {
    "gpt2.sm": "openai-community/gpt2",
    "gpt2.md": "openai-community/gpt2-medium",
    "gpt2.lg": "openai-community/gpt2-large",
}
STANDARD = {  # what the recipe's own GPT-2 computes
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def hub_name(card: str) -> str:
    return CARDS.get(card, card)


def _read_config(card: str, offline: bool) -> Any:
    from transformers import AutoConfig

    with weights.loading(card):
        config = AutoConfig.from_pretrained(hub_name(card), local_files_only=offline, trust_remote_code=False)
    for setting, value in STANDARD.items():
        if getattr(config, setting, None) != value:
            raise UserError(f"{card} is not a standard GPT-2: its {setting} is {getattr(config, setting, None)!r}")
    return config


def read_pretrained(card: str, offline: bool) -> tuple[Any, dict[str, Tensor]]:
    """(transformers' config, weights)."""
    from transformers import AutoModelForCausalLM

    _read_config(card, offline)
    model = weights.pretrained(AutoModelForCausalLM, hub_name(card), local_files_only=offline)
    return model.config, model.transformer.state_dict()


def read_shapes(card: str, offline: bool) -> tuple[Any, dict[str, Tensor]]:
    """Like `read_pretrained`, from the config alone: the weights are on the meta device."""
    from transformers import GPT2Model

    config = _read_config(card, offline)
    with torch.device("meta"):
        return config, GPT2Model(config).state_dict()


def read_original(url: str) -> dict[str, Tensor]:
    """One of microsoft/LoRA's files: an adapter, a whole model, or the pretrained weights that it starts from."""
    if files.is_dir(url):
        raise UserError(f"{url} holds no checkpoint of ours; a transformers model goes to --model_card")
    content = weights.read(url)
    state = {}
    for key, value in content.get("model_state_dict", content).items():
        name = re.sub(r"^(module\.)?(transformer\.)?", "", str(key))
        name = re.sub(r"\.[gw]$", ".weight", name)  # the names of OpenAI's first release
        name = re.sub(r"\.b$", ".bias", name)
        if isinstance(value, Tensor) and not re.search(r"\.attn\.(masked_)?bias$", name):  # causal masks
            state[name] = value
    if any(name.startswith("base_model.") for name in state):
        raise UserError(f"{url} is a PEFT adapter without its adapter_config.json; put that beside it")
    for name in ("lm_head.decoder.weight", "lm_head.weight"):  # tied to the embedding
        if name in state:
            state.setdefault("wte.weight", state.pop(name))
    return state


def is_adapter(name: str) -> bool:
    """Whether a tensor is part of an adapter, as the other layouts know it."""
    return name.endswith((".attn.c_attn.lora_A", ".attn.c_attn.lora_B"))


def rank_of(state: Mapping[str, Tensor]) -> int:
    return next((len(value) // 2 for name, value in state.items() if name.endswith("lora_A")), 0)


def spread(lora_b: Tensor) -> Tensor:
    """lora_B (2d, r) as the (3d, 2r) matrix that takes [A_q x | A_v x] to [q | 0 | v]."""
    q, v = lora_b.chunk(2)
    k = q[:, :0]  # d rows without a column
    return torch.block_diag(q, k, v)


def write_tensors(url: str, state: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in state.items()}
    files.write_bytes(url, safetensors.torch.save(tensors, metadata={"format": "pt"}))


def write_peft(folder: str, state: Mapping[str, Tensor], base: str, alpha: float, dropout: float) -> None:
    """PEFT cannot adapt only q and v of a fused layer, so this is an adapter of twice the rank, with zero blocks."""
    adapter = {
        f"base_model.model.transformer.{name}.weight": spread(tensor) if name.endswith("lora_B") else tensor
        for name, tensor in state.items()
        if "lora_" in name
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": 2 * rank_of(state),
        "lora_alpha": 2 * alpha,
        "lora_dropout": dropout,
        "target_modules": ["c_attn"],
        "fan_in_fan_out": True,
        "bias": "none",
    }
    write_tensors(files.join(folder, "adapter_model.safetensors"), adapter)
    text.write_json(files.join(folder, "adapter_config.json"), config)


def write_transformers(folder: str, state: Mapping[str, Tensor], scale: float, config: Any, tokenizer: Any) -> None:
    """A GPT2LMHeadModel folder, with `scale` times the adapter merged into its weights."""
    merged = {name: tensor for name, tensor in state.items() if "lora_" not in name}
    for layer in (name.removesuffix("lora_A") for name in state if name.endswith("lora_A")):
        change = spread(state[layer + "lora_B"]) @ state[layer + "lora_A"]  # (out, in)
        merged[layer + "weight"] = state[layer + "weight"] + scale * change.T
    write_tensors(files.join(folder, "model.safetensors"), {f"transformer.{k}": v for k, v in merged.items()})
    exports.save_pretrained(folder, config, *([] if tokenizer is None else [tokenizer]))


def write_original(url: str, state: Mapping[str, Tensor]) -> None:
    """For the original's gpt2_beam.py: the base and the unmerged adapter, under the prefix that its loader strips."""
    weights.write(url, {"model_state_dict": {f"module.transformer.{name}": tensor for name, tensor in state.items()}})
