"""The LoRA demo's files: records of the shapes world, and a tiny GPT-2 with random weights."""

from __future__ import annotations

import torch

from .. import shapes
from ..console import say
from ..formats import files, weights

DEMO = files.cache_dir() / "lora-demo-1"


def write_demo() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    say(f"writing the demo's files to {DEMO}")
    torch.manual_seed(0)
    with files.create_folder(DEMO) as folder, weights.loading("the demo's model"):
        shapes.write_records(folder)
        vocab_size = shapes.write_tokenizer(folder / "gpt2")
        config = GPT2Config(
            vocab_size=vocab_size,
            n_embd=96,
            n_layer=3,
            n_head=4,
            n_positions=128,
            bos_token_id=0,
            eos_token_id=0,
            initializer_range=0.12,
        )
        GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")
