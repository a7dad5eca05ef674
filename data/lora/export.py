"""The LoRA recipe's export: one model in several layouts, and what tells each of their users how to prompt it."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..formats import files, weights
from ..run import exports
from ..run.fields import AnyConfig
from . import adapters, encoders, original
from .samples import PAIRS_TEMPLATE

ORIGINAL_FILE = "model.pt"

PLACES = {
    "merged": "transformers: the adapter is merged into the weights",
    "adapter": 'PEFT: `PeftModel.from_pretrained(base_model, "THIS_FOLDER/adapter")`',
    "base": "The model that the adapter belongs to",
    ORIGINAL_FILE: "microsoft/LoRA's `gpt2_beam.py`, as `--init_checkpoint`; and nanorecipes",
}
USAGE = """
| Path | For |
|---|---|
{places}

```python
from transformers import pipeline

generate = pipeline("text-generation", "THIS_FOLDER/merged")
generate({prompt}, return_full_text=False)
```

That gives the text of `--beam 1 --no_repeat_ngram_size 0`. transformers' beam search is another one than ours, and
its rule against repeated n-grams counts the prompt's too.
"""


def write(folder: str, model: Any, cfg: AnyConfig, step: float | None) -> None:
    """`model` is the script's."""
    tokenizer, prompt_format = _prompting(cfg)
    has_own_base = bool(model.changed or model.pretrained.intersection(model.trained()))
    base = original.hub_name(cfg.model_card)
    if has_own_base or base.startswith(str(files.cache_dir())):
        base = ""  # only the export will have it
    is_original = model.config.model_type == "gpt2" and not (cfg.lora_dim and cfg.lora_targets)
    write_weights = _for_the_original if is_original else _for_any_model
    read_back, model_card = write_weights(folder, model, base, tokenizer, cfg)

    how = f"with a LoRA adapter of rank {cfg.lora_dim}" if cfg.lora_dim else "fine-tuned in all its weights"
    family = "GPT-2" if model.config.model_type == "gpt2" else f"A {model.config.model_type} model"
    start = getattr(tokenizer, "eos_token", "<|endoftext|>") + " " if encoders.takes_pairs(cfg) else ""
    is_plain = cfg.data_kind == "plain"
    prompt = f'"{start}Once upon a time"' if is_plain else '[{"role": "user", "content": "YOUR CONTEXT"}]'
    places = [f"| `{name}` | {use} |" for name, use in PLACES.items() if files.exists(files.join(folder, name))]
    exports.write(
        folder,
        cfg,
        weights=read_back,
        summary=f"{family} of {model.config.num_hidden_layers} layers, {how}",
        step=step,
        prompt_format=prompt_format,
        inside={"model_card": model_card},
        usage=USAGE.format(places="\n".join(places), prompt=prompt),
    )


def is_pretrained_model(path: str, cfg: AnyConfig) -> bool:
    """Whether `path` is the export of a fully tuned model, all of which --model_card brings."""
    return exports.read(path).get("weights") == "merged" and exports.stored_flags(path)["model_card"] == cfg.model_card


def _prompting(cfg: AnyConfig) -> tuple[Any, str]:
    """The tokenizer, with the run's format as its chat template, and that format in short."""
    encoder = encoders.encoder_for(cfg)
    tokenizer = None
    with suppress(UserError):  # a model that only ever read token ids may have none
        tokenizer = encoder.tokenizer
    end = getattr(tokenizer, "eos_token", None) or "<|endoftext|>"
    if cfg.data_kind == "plain":
        return tokenizer, f"{end} {{text}}{end}" if encoders.takes_pairs(cfg) else f"{{text}}{end}"
    if tokenizer is not None and isinstance(encoder, encoders.ChatEncoder):
        tokenizer.chat_template = encoder.form.template
        example = [{"role": "user", "content": "{context}"}, {"role": "assistant", "content": "{completion}"}]
        return tokenizer, tokenizer.apply_chat_template(example, tokenize=False)
    if tokenizer is not None:
        tokenizer.chat_template = PAIRS_TEMPLATE
    return tokenizer, f"{{context}}{end} {{completion}}{end}"


def _greedy(model: Any, cfg: AnyConfig) -> Any:
    from transformers import GenerationConfig

    ends = [*model.ends, *cfg.eos_token_id]
    pad = next(iter(ends), None)
    return GenerationConfig(do_sample=False, max_new_tokens=cfg.eval_len, eos_token_id=ends, pad_token_id=pad)


def _located(model: str) -> str:
    return os.path.abspath(model) if os.path.isdir(model) else model


def _for_the_original(folder: str, model: Any, base: str, tokenizer: Any, cfg: AnyConfig) -> tuple[str, str]:
    """GPT-2 with an adapter of queries and values, or with none. Returns our weights' place and our model's."""
    state = model.state_dict()
    model.config.eos_token_id = model.ends[0]
    weights.require_place([name for name in model.own_weights() if not original.is_adapter(name)], "GPT-2's layout")
    alpha = (cfg.lora_alpha or 0) * (math.sqrt(cfg.lora_dim) if cfg.rslora else 1)  # the original divides by the rank
    original.write_transformers(f"{folder}/merged", state, alpha / (cfg.lora_dim or 1), model.config, tokenizer)
    exports.save_pretrained(f"{folder}/merged", _greedy(model, cfg))
    original.write_original(f"{folder}/{ORIGINAL_FILE}", state)
    if cfg.lora_dim:
        if not base:
            original.write_transformers(f"{folder}/base", state, 0.0, model.config, tokenizer)
        original.write_peft(f"{folder}/adapter", state, _located(base or f"{folder}/base"), alpha, cfg.lora_dropout)
    return ORIGINAL_FILE, "merged"  # merged/ for its config and tokenizer; model.pt replaces its weights


def _for_any_model(folder: str, model: Any, base: str, tokenizer: Any, cfg: AnyConfig) -> tuple[str, str]:
    """Returns our weights' place and our model's."""
    layers = {name: model.get_submodule(name) for name in model.projections}
    adapted = {name: layer for name, layer in layers.items() if hasattr(layer, "lora_A")}
    matrices = {f"{name}.{matrix}" for name in adapted for matrix in ("lora_A", "lora_B")}
    weights.require_place(set(model.own_weights()) - matrices, "transformers' layout")
    state = {name: tensor for name, tensor in model.state_dict().items() if name in model.pretrained}
    beside = [_greedy(model, cfg), *([] if tokenizer is None else [tokenizer])]
    if adapted:
        lm = _save_model(f"{folder}/base", model, _narrowed(state), beside)
        theirs = {name: f"{lm.base_model_prefix}.{name.removeprefix(model.prefix)}" for name in layers}
        renamed = {theirs[name]: layer for name, layer in adapted.items()}
        base = _located(base or f"{folder}/base")
        adapters.write_peft(f"{folder}/adapter", renamed, list(theirs.values()), base, cfg)
        exports.save_pretrained(f"{folder}/adapter", *beside[1:])
    for name, layer in adapted.items():
        change = layer.scale * layer.lora_B.detach() @ layer.lora_A.detach()  # (out, in)
        state[f"{name}.weight"].add_(change.T if layer.is_transposed else change)  # in place: the model may be large
    _save_model(f"{folder}/merged", model, state, beside)
    return ("adapter", "base") if adapted else ("merged", "merged")


def _narrowed(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In 16 bits, as most models are published, if that loses nothing."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in state.values()):
            return {name: tensor.to(dtype) for name, tensor in state.items()}
    return dict(state)


def _save_model(folder: str, model: Any, state: Mapping[str, Tensor], beside: list[Any]) -> Any:
    """By transformers itself, whose names in a file are not always those in memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="eager")
    body = {name.removeprefix(model.prefix): tensor for name, tensor in state.items() if name != "head.weight"}
    lm.base_model.load_state_dict(body, assign=True)
    head = torch.nn.Parameter(state["head.weight"]) if "head.weight" in state else lm.get_input_embeddings().weight
    lm.get_output_embeddings().weight = head
    if files.is_local(folder):
        lm.save_pretrained(files.locate(folder).path, max_shard_size="5GB")
    else:
        exports.save_pretrained(folder, lm)
    exports.save_pretrained(folder, *beside)
    return lm
