"""What the published presets cost a GPU, beside the originals: calculated, or measured with random weights.

    .venv/bin/python tests/bench/presets.py [--only 3b base]    # calculated, on any machine
    .venv/bin/python tests/bench/presets.py --device cuda       # measured

One GPU makes one rank's passes and the optimizer's step, in bf16. Nothing is sharded, and no gradient is sent.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
import time
import traceback
from statistics import median

import published
import tables
import torch
import torch.distributed as dist

import common
from data.batching import loader
from data.run import costs, meters

MEASURED = ["3b", "4b", "9b", "1.4b", "2.8b", "base", "huge", "base_finetune", "4m", "e2e"]
COMPILED = ["base_finetune", "3b"]


def rehearse(name, folder, *flags):
    """(config, the rehearsal with full rows)."""
    preset = published.PRESETS[name]
    command = [*preset.flags.format(folder).split(), "--dry_run", "--precision=bf16", f"--out_dir={folder}/run"]
    with contextlib.redirect_stdout(sys.stderr), costs.as_first_of(preset.ranks):
        cfg = preset.script.parse_config([*command, *flags])
        return cfg, preset.script.rehearsal(cfg)


def sides(name, folder, *flags):
    """(config, ours on typical data, the original's or None)."""
    cfg, full = rehearse(name, folder, *flags)
    with contextlib.redirect_stdout(sys.stderr), costs.as_first_of(published.PRESETS[name].ranks):
        return cfg, *published.PRESETS[name].sides(cfg, full)


def calculated_row(name, folder):
    preset = published.PRESETS[name]
    cfg, ours, theirs = sides(name, folder)
    _, full = rehearse(name, folder)
    ours, full = (common.rehearsed_costs(side, cfg, preset.ranks) for side in (ours, full))
    if not theirs.blocks:  # a peer names nothing to shard
        cfg.parallel = "ddp"
    theirs = common.rehearsed_costs(theirs, cfg, preset.ranks)
    return [
        preset.title,
        f"{ours.flops_per_device / 1e12:.3g}; {theirs.flops_per_device / 1e12:.3g}",
        f"{ours.flops_per_device / theirs.flops_per_device:.2f}×",
        f"{ours.memory_per_device / 1e9:.1f}; {theirs.memory_per_device / 1e9:.1f}",
        f"{full.flops_per_device / 1e12:.3g}; {full.memory_per_device / 1e9:.1f}",
    ]


def random_like(tensor, device):
    """Norms' gains, and such buffers as the pixels' deviation, are ones."""
    made = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    if not tensor.is_floating_point():
        return made
    return made.normal_(0, 0.02) if tensor.ndim > 1 and isinstance(tensor, torch.nn.Parameter) else made.fill_(1)


def prepared(rehearsal, cfg, device):
    """update(passes=None), on real tensors."""
    costs.replace_tensors(rehearsal.model, lambda tensor: random_like(tensor, device))
    is_mae = hasattr(cfg, "decoder_depth")
    if is_mae or not rehearsal.blocks:  # a peer gets torch's own choice of kernels
        common._allow_cudnn_attention(True)
    wrapper = common.parallelize(rehearsal.model, rehearsal.blocks, cfg, device, fixed_shapes=is_mae)
    optimizers = rehearsal.optimizers()
    usual = loader.to_device(list(rehearsal.passes), device)

    def update(passes=usual):
        for batch in passes * rehearsal.accumulation:
            with common.autocast(cfg.precision, device):
                terms = rehearsal.losses(batch)
            common.weighted_sum(terms, {name: term.total for name, term in terms.items()}).backward()
        for optimizer in optimizers:
            optimizer.step()
        wrapper.zero_grad(set_to_none=False)  # as under DDP

    return update


def seconds_for(work, device):
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measured(rehearsal, cfg, device, rounds=3):
    """(seconds, peak bytes, FLOPs), or None if it does not fit. The rehearsal's weights are freed."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        common._allow_cudnn_attention(False)
    try:
        update = prepared(rehearsal, cfg, device)
        with meters.FlopCounter() as counter:
            seconds_for(update, device)
        seconds_for(update, device)
        return median(seconds_for(update, device) for _ in range(rounds)), meters.peak_memory(device), counter.total
    except torch.OutOfMemoryError:
        return None
    finally:
        update = None
        costs.replace_tensors(rehearsal.model, lambda tensor: torch.empty_like(tensor, device="meta"))
        gc.collect()
        torch.cuda.empty_cache()


def cell(result):
    return f"{1000 * result[0]:,.0f} ms, {result[1] / 1e9:.1f} GB" if result else "out of memory"


def measured_row(name, folder, device):
    cfg, our_side, their_side = sides(name, folder)
    ours = measured(our_side, cfg, device)
    theirs = measured(their_side, cfg, device) if their_side else None
    _, full_side = rehearse(name, folder)
    full = ours if hasattr(cfg, "decoder_depth") else measured(full_side, cfg, device, rounds=1)
    peak = meters.peak_tflops(device, cfg.precision)
    return [
        published.PRESETS[name].title.partition(",")[0],
        cell(ours),
        cell(theirs) if their_side else "not installed",
        f"{theirs[0] / ours[0]:.2f}×" if ours and theirs else "",
        f"{ours[2] / ours[0] / 1e12 / peak:.0%}" if ours and peak else "",
        cell(full),
    ]


def compiled_row(name, folder, device):
    """Under DDP and FSDP, each in a group of one."""
    cells = [published.PRESETS[name].title.partition(",")[0]]
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    for parallel in ("ddp", "fsdp"):
        cfg, ours, _ = sides(name, folder, "--compile", f"--parallel={parallel}")
        cells.append(cell(measured(ours, cfg, device)))
    dist.destroy_process_group()
    return cells


def kernel_row(uses_cudnn, folder, device):
    """LoRA on batches whose shapes all differ, as in training."""
    cfg, ours, _ = sides("e2e", folder)
    update = prepared(ours, cfg, device)
    common._allow_cudnn_attention(uses_cudnn)
    rows = published.lora_bench.draw_rows("", 8 * 56)
    batches = [published.lora_batches.for_loss(some, cfg.seq_len, "clm") for some in loader.chunks(rows, 8)]
    batches = loader.to_device(batches, device)
    update()
    seconds = sum(seconds_for(lambda batch=batch: update([batch]), device) for batch in batches[:50]) / 50
    with torch.profiler.profile() as profile:
        seconds_for(lambda: [update([batch]) for batch in batches[50:]], device)
    events = profile.key_averages()
    busy = sum(event.self_device_time_total for event in events if event.device_type.name == "CUDA") / 6e6
    kernels = {event.key.removeprefix("aten::_scaled_dot_product_") for event in events if "::_scaled_dot" in event.key}
    return [
        "allowed" if uses_cudnn else "off, as in the scripts",
        ", ".join(f"`{kernel}`" for kernel in sorted(kernels) if "backward" not in kernel),
        f"{1000 * seconds:.0f} ms",
        f"{1 - busy / seconds:.0%}",
    ]


def surviving(make_row, cases, *args):
    """A case that fails does not cost the others their rows."""
    for case in cases:
        began = time.monotonic()
        try:
            yield make_row(case, *args)
        except Exception:
            traceback.print_exc()
            yield [case, "FAILED"]
        print(f"{case}: {time.monotonic() - began:.0f} s", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="", help="measure on it")
    parser.add_argument("--only", nargs="+", choices=published.PRESETS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        published.write_configs(folder)
        if not args.device:
            header = ["Preset", "TFLOP: ours; original", "Ratio", "GB: ours; original", "Full rows: TFLOP; GB"]
            return tables.show(header, surviving(calculated_row, args.only or published.PRESETS, folder))
        with common.processes(args.device) as device:
            header = ["An update of", "Ours", "The original", "Speed-up", "MFU", "Ours, with full rows"]
            tables.show(header, surviving(measured_row, args.only or MEASURED, folder, device))
            if not args.only or "e2e" in args.only:
                header = ["cuDNN's attention", "Kernel", "An update of `e2e`", "The GPU is idle"]
                tables.show(header, surviving(kernel_row, [False, True], folder, device))
            chosen = [name for name in COMPILED if name in (args.only or COMPILED)]
            tables.show(["With `--compile`", "DDP", "FSDP"], surviving(compiled_row, chosen, folder, device))


if __name__ == "__main__":
    main()
