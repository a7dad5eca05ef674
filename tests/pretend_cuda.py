"""A CUDA device that is only pretended, so that `--device cuda` can be tested on any machine.

Tensors stay on the CPU, and those "on the device" are known by their storage, which views and `.data` share. What CUDA
refuses raises here too, and each place where the host would wait for the device is counted by its line.
Not covered: DDP, FSDP, compiling, pinned memory, streams, other threads, and CUDA's own rules for autocast.
"""

import functools
import json
import linecache
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import common
from data.batching import wording
from data.run import predictor

CUDA = torch.device("cuda", 0)
CARD = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
PEAK_MEMORY = 3 << 30
ANSWERS = {  # of torch.cuda's functions
    "get_device_capability": (CARD.major, CARD.minor),
    "get_device_name": CARD.name,
    "get_device_properties": CARD,
    "max_memory_allocated": PEAK_MEMORY,
    "reset_peak_memory_stats": None,
    "empty_cache": None,
    "set_device": None,
}
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
TAKES_HOST_SCALARS = ("_foreach_", "fill", "masked_fill", "index_fill", "where")  # as pointwise operations do
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LIBRARIES = (sys.prefix, sys.base_prefix, __file__, "<")


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def calling_line():
    """As "file:function: text", of the innermost call that is neither a library's nor another mode's."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(LIBRARIES) or frame.f_code.co_name.startswith("__torch_"):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return f"{Path(file).name}:{frame.f_code.co_name}: {linecache.getline(file, frame.f_lineno).strip()}"


class Device:
    def __init__(self):
        self.storages = weakref.WeakSet()
        self.waits = Counter()  # by calling line
        self.is_at_work = False  # in a call for the device, whose inner tensors torch makes on what it sees: the CPU
        self.destination = None  # in a call that names one: whether that is the device

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self.storages

    def take(self, tensor):
        with torch._C.DisableTorchFunction():
            self.storages.add(tensor.untyped_storage())

    def wait(self):
        self.waits[calling_line()] += 1

    def call(self, func, args, kwargs, destination=None):
        before = self.is_at_work, self.destination
        self.is_at_work, self.destination = destination is not False, destination
        try:
            return func(*args, **kwargs)
        finally:
            self.is_at_work, self.destination = before

    def move(self, tensor, to_device, non_blocking=False):
        if self.holds(tensor) == to_device:
            return tensor
        if not non_blocking:
            self.wait()
        return self.call(torch.clone, [tensor], {}, to_device)


class Calls(TorchFunctionMode):
    """What Python code asks of tensors: where they are, to be moved, and to be made on a device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            wanted = getattr(func.__self__, "__name__", "")
            return PROPERTIES[wanted] if wanted in PROPERTIES and self.device.holds(args[0]) else func(*args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as", "pin_memory"):
            return getattr(self, name)(*args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self.from_values(func, args, kwargs)
        if kwargs.get("device") is not None:
            to_device = is_cuda(kwargs["device"])
            return self.device.call(func, args, {**kwargs, "device": "cpu"} if to_device else kwargs, to_device)
        if any(map(self.device.holds, tensors_in([*args, *kwargs.values()]))):
            return self.on_device(name, func, args, kwargs)
        return func(*args, **kwargs)

    def on_device(self, name, func, args, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        if name in ("numpy", "tolist"):
            return func(self.cpu(args[0]), **kwargs)
        if name == "get_device":
            return CUDA.index
        if name in ("__getitem__", "__setitem__") and self.device.holds(args[0]) and uploads(*args[1:]):
            self.device.wait()
        if name == "one_hot":  # only the CPU's version checks the range of the values
            with mock.patch.object(self.device, "waits", Counter()):
                return self.device.call(func, args, kwargs)
        result = self.device.call(func, args, kwargs)
        if name == "__deepcopy__":  # it copies the storage, and not the tensor
            self.device.take(result)
        return result

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (CUDA if self.device.holds(args[0]) else args[0].device, args[0].dtype, *args[1:])
        place, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if place is not None and place.type == "meta":
            return self.device.call(tensor.to, args, kwargs, destination=False)
        moved = tensor if place is None else self.device.move(tensor, is_cuda(place), non_blocking)
        return moved.to(dtype or moved.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)

    def cuda(self, tensor, device=None, non_blocking=False):
        return self.device.move(tensor, True, non_blocking)

    def cpu(self, tensor):
        return self.device.move(tensor, False)

    def type_as(self, tensor, other):
        return self.to(tensor, other)

    def pin_memory(self, tensor):
        if self.device.holds(tensor):
            raise RuntimeError("only dense CPU tensors can be pinned")
        return tensor

    def from_values(self, func, args, kwargs):
        """The host has the values first, so making such a tensor on the device is an upload."""
        place = kwargs.get("device")
        if place is None and isinstance(args[0], Tensor) and self.device.holds(args[0]):
            place = CUDA
        if place is None:
            return func(*args, **kwargs)
        made = func(*args, **{**kwargs, "device": "cpu" if is_cuda(place) else place})
        return self.device.move(made, is_cuda(place))


def uploads(index, value=None):
    """Whether x[index], or x[index] = value, first makes a tensor of Python's values."""
    parts = index if isinstance(index, tuple) else (index,)
    scatters = any(isinstance(part, Tensor) and part.ndim and part.dtype != torch.bool for part in parts)
    has_list = any(isinstance(part, (list, range, np.ndarray)) for part in parts)
    return has_list or (scatters and isinstance(value, (int, float)))


class Operations(TorchDispatchMode):
    """Every kernel, those of the backward pass too: its inputs must be in one place, and its results are there."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = self.device
        name = func.overloadpacket.__name__
        inputs = [] if name == "lift_fresh" else list(tensors_in([*args, *kwargs.values()]))
        on_host = [tensor for tensor in inputs if not device.holds(tensor)]
        reads_device = len(on_host) < len(inputs)
        if reads_device:
            self.check(name, func, args, kwargs, on_host)

        ends_on_device = reads_device if inputs else device.is_at_work
        if device.destination is not None:
            ends_on_device = device.destination
        if ends_on_device and any(isinstance(value, torch.Generator) for value in [*args, *kwargs.values()]):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        if ends_on_device:
            stay = [tensor.untyped_storage() for tensor in on_host]  # a view of one of these, or a copy into it
            for tensor in tensors_in([result]):
                if tensor.untyped_storage() not in stay:
                    device.take(tensor)
        return result

    def check(self, name, func, args, kwargs, on_host):
        if name in ("copy_", "_foreach_copy_"):
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if on_host and not non_blocking:
                self.device.wait()
        elif name in INDEXING:
            self.check_indexing(func, *args)
        else:
            self.require_on_device(name, func, args, on_host)
            if NEEDS_VALUES.intersection(func.tags) and kwargs.get("output_size") is None:
                self.device.wait()

    def require_on_device(self, name, func, args, on_host):
        takes_scalars = torch.Tag.pointwise in func.tags or name.startswith(TAKES_HOST_SCALARS)
        for tensor in on_host:
            is_written = name.endswith("_") and tensor is args[0]
            if tensor.ndim or is_written or not takes_scalars:
                raise mixed(func)

    def check_indexing(self, func, tensor, indices, value=None, accumulate=False, *_):
        """Indices may be on the host, at the price of an upload. A mask must first be counted."""
        holds = self.device.holds
        if not holds(tensor) or (value is not None and value.ndim and not holds(value)):
            raise mixed(func)
        indices = list(tensors_in(indices))
        masks = [index for index in indices if index.dtype == torch.bool]
        only_fills = value is not None and value.numel() == 1 and len(indices) == 1 and not accumulate
        if not all(map(holds, indices)) or (masks and not only_fills):
            self.device.wait()


def mixed(func):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")


def for_the_cpu(function, position=0):
    """The function, with "cpu" for "cuda" as its device type."""

    def mapped(*args, **kwargs):
        if kwargs.get("device_type") == "cuda":
            kwargs["device_type"] = "cpu"
        if args[position : position + 1] == ("cuda",):
            args = (*args[:position], "cpu", *args[position + 1 :])
        return function(*args, **kwargs)

    return mapped


def with_one_gpu(function):
    """Only within this function: elsewhere torch would go on to start CUDA itself."""

    def patched(*args, **kwargs):
        with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
            return function(*args, **kwargs)

    return patched


@contextmanager
def pretending():
    """Yields the Device."""
    device = Device()
    stand_ins = [
        *((torch.cuda, name, mock.Mock(return_value=answer)) for name, answer in ANSWERS.items()),
        (torch.cuda, "synchronize", lambda *_: device.wait()),
        (torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state()),
        (torch.cuda, "set_rng_state", lambda state, *_: torch.set_rng_state(state)),
        (torch.autocast, "__init__", for_the_cpu(torch.autocast.__init__, position=1)),
        (torch, "is_autocast_enabled", for_the_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", for_the_cpu(torch.get_autocast_dtype)),
        (common, "_pick_device", with_one_gpu(common._pick_device)),
        (predictor, "_device_named", with_one_gpu(predictor._device_named)),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(Calls(device))
        stack.enter_context(Operations(device))
        yield device


_for_good = ExitStack()


def _install(report):
    device = _for_good.enter_context(pretending())
    wording.WATCHED_WORDS = 1  # so that a short run gets past the first words, which the host reads
    wait_for = common.Log.wait_for
    begun = set()  # a run with several stages has a log for each

    def begin_update(log, updates):
        if log in begun:
            with open(report, "a") as file:
                print(json.dumps(device.waits), file=file)
        begun.add(log)
        device.waits.clear()
        return wait_for(log, updates)

    if report:
        common.Log.wait_for = begin_update


def patch(report=None):
    """For a harness.Job. The file `report` is for `waits_of_updates`."""
    return functools.partial(_install, report)


def waits_of_updates(report):
    """For each update but the last, which runs on into the final scoring: {calling line: waits}."""
    return [json.loads(line) for line in Path(report).read_text().splitlines()]
