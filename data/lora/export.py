"""The LoRA recipe's export: one model in three layouts, and what tells each of their users how to prompt it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from ..errors import UserError
from ..formats import files
from ..run import exports
from ..run.fields import AnyConfig
from . import batches, original

ORIGINAL_FILE = "model.pt"

# samples.py's `_transcript` for transformers. A system's text opens the first turn.
CHAT_TEMPLATE = (
    "{% set system = messages[0].content | trim ~ '\n' if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}"
    "{% for turn in turns %}"
    "{{ '' if turns | length == 1 else 'User: ' if turn.role == 'user' else 'Assistant: ' }}"
    "{{ system if loop.first else '' }}{{ turn.content | trim }}{{ eos_token if loop.last else '\n\n' }}"
    "{% endfor %}"
)

USAGE = """
| Path | For |
|---|---|
| `merged/` | transformers: the adapter is merged into the weights |
| `adapter/` | PEFT: `PeftModel.from_pretrained(base_model, "THIS_FOLDER/adapter")`, on `base/` if that is here |
| `model.pt` | microsoft/LoRA's `gpt2_beam.py`, as `--init_checkpoint`; and nanorecipes |

```python
from transformers import pipeline

generate = pipeline("text-generation", "THIS_FOLDER/merged")
generate({prompt}, return_full_text=False)
```

That gives the text of `--beam 1 --no_repeat_ngram_size 0`. transformers' beam search is another one than ours, and
its rule against repeated n-grams counts the prompt's too.
"""


def write(
    folder: str, state: Mapping[str, Tensor], config: Any, cfg: AnyConfig, has_own_base: bool, step: float | None
) -> None:
    """`config` is transformers'. With `has_own_base`, the adapter belongs to other weights than --model_card's."""
    from transformers import GenerationConfig

    tokenizer = None
    with suppress(UserError):  # a model that only ever read token ids may have none
        tokenizer = batches.encoder_for(cfg).tokenizer
    is_plain = cfg.data_kind == "plain"
    if tokenizer is not None and not is_plain:
        tokenizer.chat_template = CHAT_TEMPLATE
    end = getattr(tokenizer, "eos_token", None) or "<|endoftext|>"

    alpha = cfg.lora_alpha or 0
    original.write_transformers(f"{folder}/merged", state, alpha / (cfg.lora_dim or 1), config, tokenizer)
    greedy = GenerationConfig(
        do_sample=False,
        max_new_tokens=cfg.eval_len,
        eos_token_id=[config.eos_token_id, *cfg.eos_token_id],
        pad_token_id=config.eos_token_id,
    )
    exports.save_pretrained(f"{folder}/merged", greedy)
    original.write_original(f"{folder}/{ORIGINAL_FILE}", state)
    if cfg.lora_dim:
        base = original.hub_name(cfg.model_card)
        if has_own_base or base.startswith(str(files.cache_dir())):
            base = f"{folder}/base"
            original.write_transformers(base, state, 0.0, config, tokenizer)
        base = os.path.abspath(base) if os.path.isdir(base) else base
        original.write_peft(f"{folder}/adapter", state, base, alpha, cfg.lora_dropout)

    how = f"with a LoRA adapter of rank {cfg.lora_dim}" if cfg.lora_dim else "fine-tuned in all its weights"
    prompt = f'"{end} Once upon a time"' if is_plain else '[{"role": "user", "content": "YOUR CONTEXT"}]'
    exports.write(
        folder,
        cfg,
        weights=ORIGINAL_FILE,
        summary=f"GPT-2 of {config.n_layer} layers, {how}",
        step=step,
        prompt_format=f"{end} {{text}}{end}" if is_plain else f"{{context}}{end} {{completion}}{end}",
        inside={"model_card": "merged"},  # for its config and tokenizer; model.pt replaces its weights
        usage=USAGE.format(prompt=prompt),
    )
