"""What a running update costs: its arithmetic, its memory and, with --profile, where its time goes."""

from __future__ import annotations

import math
import os
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..console import say
from ..formats import files

PEAK_TFLOPS = {  # dense 16-bit products, from NVIDIA's data sheets. The first name that fits counts
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "V100": 125,
    "T4": 65,
}


def flops_of(operation: str, args: Sequence[Any], output: Any) -> int:
    """Of a matrix product, a convolution or an attention, with two for each multiply-add. All else counts as 0."""
    if operation in ("mm", "bmm", "mv"):
        return 2 * output.numel() * args[0].shape[-1]
    if operation in ("addmm", "addmm_", "baddbmm", "addmv"):
        return 2 * output.numel() * args[1].shape[-1]
    if operation == "convolution":
        return 2 * output.numel() * math.prod(args[1].shape[1:])
    if operation == "convolution_backward":
        d_output, _, weight, *_, wanted = args
        return 2 * d_output.numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])  # for the input and for the weight
    if operation.startswith("_scaled_dot_product"):
        is_backward = operation.endswith("backward")
        queries, keys = args[1:3] if is_backward else args[:2]
        products = 5 if is_backward else 2  # the backward pass computes the scores again
        return 2 * products * queries.numel() * keys.shape[-2]
    return 0


class FlopCounter(TorchDispatchMode):
    """Adds up the FLOPs within `with`. Unlike torch's counter it changes no operation, so it can watch real updates."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled blocks stay compiled, and are seen by the products that they call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        operation, _, _ = func.__name__.partition(".")
        self.total += flops_of(operation, args, output)
        return output


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """What the device can do at best, if that is known."""
    if device.type != "cuda" or precision == "fp32":
        return None
    words = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
    return next((peak for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on a GPU, or that the process has taken on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def capacity(device: torch.device) -> int:
    """Bytes of memory that the device has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Profile:
    """Traces from its creation until `finish`."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        activities = [torch.profiler.ProfilerActivity.CPU]
        if self.on_gpu:
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self.profiler = torch.profiler.profile(activities=activities)
        self.profiler.start()

    def finish(self, url: str) -> None:
        """Write the trace, and print the ten operations that took longest."""
        self.profiler.stop()
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace.json")
            self.profiler.export_chrome_trace(str(trace))
            files.write_bytes(url, trace.read_bytes())
        operations = [event for event in self.profiler.key_averages() if event.device_type.name == "CPU"]
        operations.sort(key=self._milliseconds, reverse=True)
        total = sum(map(self._milliseconds, operations)) or 1.0
        lines = [f"the costliest operations, by their own time on the {'GPU' if self.on_gpu else 'host'}:"]
        for event in operations[:10]:
            spent = self._milliseconds(event)
            lines.append(f"  {spent / total:6.1%} {spent:10.1f} ms {event.count:7} calls  {event.key[:70]}")
        say("\n".join([*lines, f"the trace is {url}; Perfetto and chrome://tracing open it"]))

    def _milliseconds(self, event: Any) -> float:
        return (event.self_device_time_total if self.on_gpu else event.self_cpu_time_total) / 1000
