"""Prints, for the published presets, the calculated bytes that a rank sends in an update and the memory of its state.

.venv/bin/python tests/bench/cluster.py
"""

import compare  # noqa: F401 (it puts the repository on the path)
import torch

import train_flamingo as flamingo
import train_mae_ipu as mae
import train_xvlm as xvlm
from data.xvlm import towers

VIT_L = 303_000_000
RANKS = (8, 64, 512)


def count(*modules):
    return sum(p.numel() for module in modules for p in module.parameters() if p.requires_grad)


def language_model(width, depth, tables):
    return 12 * depth * width**2 + tables * 50_300 * width


def presets():
    """(name, trained parameters, frozen ones)."""
    perceiver = count(flamingo.Perceiver(1024, 6, 64))
    for name, width, depth, tables in [("3b", 2048, 24, 1), ("4b", 2560, 32, 2), ("9b", 4096, 32, 1)]:
        gated_blocks = depth // flamingo.PRESETS[name]["cross_attn_every_n_layers"]
        trained = perceiver + gated_blocks * count(flamingo.GatedBlock(width, 1024))
        yield f"Flamingo `{name}`", trained, VIT_L + language_model(width, depth, tables)
    for name, width, depth in [("1.4b", 2048, 24), ("2.8b", 2560, 32)]:
        added = count(flamingo.Detector(width, 256)) + 1024 * width  # with the projector
        yield f"Grounded `{name}`", VIT_L + language_model(width, depth, 2) + added, 0
    for name in ("base", "large", "huge"):
        yield f"MAE `{name}`", count(mae.MaskedAutoencoder(mae.Config(**mae.PRESETS[name]))), 0
    parts = xvlm.Parts(towers.vision_spec("swin", "", {}, True), towers.text_spec("", {}, False, True), None)
    yield "X-VLM `4m`, `16m`", count(xvlm.Pretraining(xvlm.Config(image_res=224), parts)), 0
    yield "LoRA `e2e`", 24 * 2 * 2 * 4 * 1024, language_model(1024, 24, 1)


def gigabytes(values):
    return " / ".join(f"{value / 1e9:.3g}" for value in values)


def sent(total):
    """What a rank sends of bytes that go around a ring, for each number of ranks."""
    return gigabytes((ranks - 1) / ranks * total for ranks in RANKS)


def main():
    print("| Preset | Trained; frozen (millions) | Sent, DDP | Sent, FSDP | State, DDP | State, FSDP |")
    print("|---|---|---|---|---|---|")
    with torch.device("meta"):
        for name, trained, frozen in presets():
            state = 16 * trained + 2 * frozen  # float32 weights, gradients and two moments; frozen weights in bf16
            cells = [
                name,
                f"{trained / 1e6:.4g}; {frozen / 1e6:.0f}",
                sent(8 * trained),  # float32 gradients, reduced and then gathered
                sent(2 * (4 * trained + 2 * frozen) + 4 * trained),  # weights gathered twice, and gradients reduced
                gigabytes([state]),
                gigabytes(state / ranks for ranks in RANKS),
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
