"""Times implementations of the same work in turn, each in a process of its own so that its memory is its own."""

import argparse
import multiprocessing
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch

sys.path[:0] = [str(Path(__file__).parents[2])]
sys.path.append(str(Path(__file__).parents[1]))  # for steps.py
sys.path.append(str(Path(sys.prefix, "peers")))  # where tests/run.sh installs them


def parser(about):
    flags = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--device", default="cpu")
    flags.add_argument("--rounds", type=int, default=7, help="timed rounds, after the one that compares the results")
    return flags


def _timed(work, device):
    start = time.perf_counter()
    result = work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def _peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    with suppress(OSError):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS, in bytes


def _matmul_flops(work):
    """Linear layers and convolutions. Attention's own products are left out, so the share is a lower bound."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        work()
    return sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))


def _serve(build, device, pipe):
    work = build()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading the model
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for request, number in iter(pipe.recv, None):
        if request == "run":
            pipe.send((*_timed(lambda number=number: work(number), device), _peak_bytes(device)))
        else:
            pipe.send(_matmul_flops(lambda number=number: work(number)))


def matmul_rate(device):
    size = 8192 if device.type == "cuda" else 2048
    torch.backends.cuda.matmul.allow_tf32 = True
    x = torch.randn(size, size, device=device)
    return 2 * size**3 / min(_timed(lambda: x @ x, device)[1] for _ in range(3))


def compare(title, sides, device, rounds, tolerance=1e-4):
    """`sides` maps names, ours first, to picklable builders of work(round), which returns numbers that must agree."""
    context, device, pipes, servers = multiprocessing.get_context("spawn"), torch.device(device), {}, []
    for name, build in sides.items():
        pipes[name], theirs = context.Pipe()
        servers.append(context.Process(target=_serve, args=(build, device, theirs), daemon=True))
        servers[-1].start()
        theirs.close()

    def ask(name, request, number):
        pipes[name].send((request, number))
        return pipes[name].recv()

    ours = next(iter(sides))
    results = {name: ask(name, "run", 0)[0] for name in sides}
    print(f"\n{title}")
    for name, result in results.items():
        print(f"  first result of {name}: {[round(value, 6) for value in result[:4]]}")
        tolerance = max(tolerance, 1e-2) if device.type == "cuda" else tolerance  # TF32
        torch.testing.assert_close(result, results[ours], rtol=tolerance, atol=tolerance)
    timings, rates = [], []
    for number in range(1, rounds + 1):
        timings.append({name: ask(name, "run", number) for name in sides})
        rates.append(matmul_rate(device))
    for name in sides:
        ratios = sorted(timing[name][1] / timing[ours][1] for timing in timings)
        line = (
            f"  {name:<24} {median(t[name][1] for t in timings):7.3f} s, peak {timings[-1][name][2] / 2**30:5.2f} GiB"
        )
        print(
            line
            if name == ours
            else f"{line}; {ours} is {median(ratios):.2f}x as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    flops, rate = ask(ours, "flops", rounds), median(rates)
    share = flops / timings[-1][ours][1] / rate
    print(f"  last round: {flops / 1e9:.0f} GFLOP, at {share:.0%} of the matmul rate of {rate / 1e9:.0f} GFLOP/s")
    for pipe, server in zip(pipes.values(), servers):
        pipe.send(None)
        server.join()
