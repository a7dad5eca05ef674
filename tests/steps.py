"""The middle of the recipes' loops, on one rank, for tests and benchmarks that bring their own batches."""

import torch

import common


def backward(model, micro_batches, *args, precision="fp32", **options):
    """The forward and backward passes of an update. Further arguments go to the model. Returns the losses."""
    device = next(model.parameters()).device
    counts = common.count_over_ranks([model.counts(batch) for batch in micro_batches], device)
    shares = []
    for batch in micro_batches:
        with common.autocast(precision, device):
            terms = model(batch, *args, named=True, **options)
        means = common.means(terms, counts)
        loss = common.weighted_sum(terms, means)
        loss.backward()
        shares.append(common.detached(loss, means))
    return {key: torch.stack([share[key] for share in shares]).sum() for key in shares[0]}


def step(optimizer, progress, losses, lr, peak, clip=0.0, precision="fp32"):
    """The rest of the update. Returns the row that would be logged."""
    scale = progress.loss_scale(precision)
    losses, grad_norm = common.reduce_update([optimizer], progress, [losses], [], scale, None)
    row = {**losses, "lr": lr, "grad_norm": grad_norm}
    if common.is_finite(row):
        common.clip_gradients([optimizer], grad_norm, clip, scale)
        common.set_lr(optimizer, lr, peak)
        optimizer.step()
    optimizer.zero_grad()
    progress.advance(row, {}, precision)
    return row
