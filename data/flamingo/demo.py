"""The Flamingo demo's files: the shapes world, and a tiny vision tower and language model with random weights."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from .. import shapes
from ..console import say
from ..formats import files, weights

if TYPE_CHECKING:
    from transformers import GPTNeoXForCausalLM

DEMO = files.cache_dir() / "flamingo-demo-1"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def tiny_language_model(vocab_size: int) -> GPTNeoXForCausalLM:
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    config = GPTNeoXConfig(vocab_size=vocab_size, num_hidden_layers=2, initializer_range=0.06, **SIZES)
    return GPTNeoXForCausalLM(config)


def write_tower(folder: Path, initializer_range: float = 0.02) -> None:
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(
        image_size=shapes.SIZE, patch_size=8, num_hidden_layers=1, initializer_range=initializer_range, **SIZES
    )
    tower = ViTModel(config)
    nn.init.normal_(tower.embeddings.position_embeddings, std=0.3)  # positions are to weigh as much as the pixels
    tower.save_pretrained(folder)


def write_demo() -> None:
    say(f"writing the demo's files to {DEMO}")
    torch.manual_seed(0)
    with files.create_folder(DEMO) as folder, weights.loading("the demo's models"):
        shapes.write_world(folder)
        lm = tiny_language_model(shapes.write_tokenizer(folder / "lm"))
        nn.init.normal_(lm.get_output_embeddings().weight, std=0.3)  # wide enough for confident predictions
        lm.save_pretrained(folder / "lm")
        write_tower(folder / "vision")
