"""How much a Flamingo gains from the right images on its held-out conversations, with the sampling error.

    python tests/bench/shuffled.py runs/chat

The run must have been evaluated. Each gain is paired, and its standard error takes a conversation as one draw.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

sys.path[:0] = [str(Path(__file__).parents[2])]

import train_flamingo as flamingo  # noqa: E402
from data.flamingo import batches, questions, streams  # noqa: E402


@torch.no_grad()
def losses(run):
    """For each conversation: its summed loss, that with the images that eval.json's score gave it, and its targets."""
    cfg = flamingo.parse_config(["--mode", "eval", "--out_dir", run, "--precision", "fp32"])
    _, held_out, _ = flamingo.open_data(cfg, training=False)
    held_out = [stream for stream in held_out if stream.name == "chat"]
    model = flamingo.load_model(cfg, flamingo.find_start(cfg), torch.device("cpu")).eval()
    build = model.builder(cfg, held_out, training=False)
    for request in streams.held_out_requests(held_out, cfg.eval_samples, cfg.eval_batch_size):
        batch, _ = build(request)
        latents = model.see(batch.images)
        wrong_latents = latents[batches.others_images(batch.image_counts.tolist())]
        own, shuffled = (
            model.surprise(model.hidden(batch, seen)[batch.predictors], batch.targets)
            for seen in (latents, wrong_latents)
        )
        owners = ((batch.positions == 0) & batch.mask).flatten().cumsum(0)[batch.predictors]
        for owner in owners.unique():
            is_its = owners == owner
            yield float(own[is_its].sum()), float(shuffled[is_its].sum()), int(is_its.sum())


def matches(run):
    """For each conversation: 100 for each exact answer, the same with shuffled images, and its questions."""
    own, shuffled = (
        json.loads(Path(run, "samples", f"{name}.json").read_text()) for name in ("chat", "chat_shuffled_images")
    )
    totals = defaultdict(lambda: np.zeros(3))
    for pair in zip(own, shuffled, strict=True):
        points = [100 * questions.is_exact(row["answer"], row["references"]) for row in pair]
        totals[pair[0]["question_id"]] += [*points, 1]
    return totals.values()


def report(name, conversations):
    own, shuffled, counts = np.array(list(conversations)).T
    difference = (own - shuffled).sum() / counts.sum()
    residuals = own - shuffled - difference * counts  # of a ratio of two sums
    error = residuals.std(ddof=1) * len(counts) ** 0.5 / counts.sum()
    means = f"{own.sum() / counts.sum():.3f}, shuffled {shuffled.sum() / counts.sum():.3f}"
    print(f"{name}: {means}, difference {difference:+.3f} +- {error:.3f} ({counts.sum():.0f} in {len(counts)} rows)")


if __name__ == "__main__":
    report("loss", losses(sys.argv[1]))
    report("exact match", matches(sys.argv[1]))
