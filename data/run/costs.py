"""--dry_run: what a run would cost, found by making an update with tensors that have shapes but no values."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from ..console import say
from ..errors import UserError
from ..formats import files, text
from . import disk, meters
from .fields import AnyConfig

GPUS_IN_A_NODE = 8  # over which --parallel hybrid is taken to shard


class Rehearsal(NamedTuple):
    """A step of a run, as one rank would make it, without weights or data."""

    model: nn.Module  # built on the meta device
    blocks: Sequence[nn.Module]  # as for common.parallelize
    passes: Sequence[Any]  # made-up batches, one for each kind of forward pass, as large as the flags allow
    accumulation: int  # how often each of them is made in a step
    losses: Callable[[Any], Mapping[str, Any]]  # a batch's loss terms
    optimizers: Callable[[], Sequence[torch.optim.Optimizer]]
    steps: int | None  # None if it depends on the data
    also_saved: Iterable[str] = ()  # tensors that checkpoints hold besides the trained ones
    intervals: Sequence[int | None] = ()  # this and `milestone` as for common.Checkpointer
    milestone: int = 0
    parts: Mapping[str, Sequence[nn.Module]] = {}  # as for common.Trial


class Costs(NamedTuple):
    parameters: int
    trained_parameters: int
    flops_per_update: int  # of all devices together
    flops_per_device: int
    memory_per_device: int
    checkpoint_bytes: int
    run_bytes: int | None  # of all checkpoints that are kept


@contextmanager
def as_first_of(ranks: int) -> Iterator[None]:
    """Have `rank` and `world_size` answer as if a launcher had started so many processes."""
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)):
        yield


def bytes_of(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if isinstance(tensor, Tensor))


class Ledger(meters.FlopCounter):
    """Also follows the bytes of the tensors that are made within `with`, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.alive = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.known.update(_storages((args, kwargs)))  # an output that shares an input's memory takes none
        output = super().__torch_dispatch__(func, types, args, kwargs)
        for storage in _storages(output):
            if storage not in self.known:
                self.known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return output

    def _change(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    leaves, _ = tree_flatten(values)
    return [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor)]


class WithoutValues(TorchFunctionMode):
    """Whoever asks for the values of a tensor that has none gets ones."""

    ASKING = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__")

    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self.is_gpu = is_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in self.ASKING and hasattr(args[0], "fake_mode"):
            args = (torch.ones(args[0].shape, dtype=args[0].dtype), *args[1:])
        if func.__name__ == "scaled_dot_product_attention" and self.is_gpu:
            args = args[:4]  # without dropout, with which only a CPU stores the attention weights
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def replace_tensors(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Put make(tensor) in the place of each weight and buffer. Tied weights stay tied."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in {**module._parameters, **module._buffers}.items():
            if tensor is None:
                continue
            if tensor not in made:
                is_weight = isinstance(tensor, nn.Parameter)
                made[tensor] = nn.Parameter(make(tensor), tensor.requires_grad) if is_weight else make(tensor)
            setattr(module, name, made[tensor])


def hollow_out(model: nn.Module) -> None:
    """Give the model tensors that pass for a CPU's, as autocast needs, and take no memory."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        replace_tensors(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))


def count(
    rehearsal: Rehearsal, loss_of: Callable[[Any], Tensor], cfg: AnyConfig, ranks: int, is_gpu: bool = True
) -> Costs:
    """Make the step. `loss_of(batch)` is a forward pass; the model has been through `hollow_out`."""
    model = rehearsal.model
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients_stay = ranks > 1 or rehearsal.accumulation > 1  # or else they appear as the activations go
    if gradients_stay:
        for p in trained:
            p.grad = torch.zeros_like(p)
    optimizers = rehearsal.optimizers()
    with WithoutValues(is_gpu), Ledger() as passes:
        for batch in rehearsal.passes:
            loss_of(batch).backward()
    with WithoutValues(is_gpu), Ledger() as stepping:
        for optimizer in optimizers:
            optimizer.step()

    weights = bytes_of([*model.parameters(), *model.buffers()])
    gradients = bytes_of(trained)
    moments = bytes_of(value for one in optimizers for state in one.state.values() for value in state.values())
    shards = _shards(cfg.parallel, ranks)
    in_passes = (weights + moments + (gradients if gradients_stay else 0)) / shards + passes.peak
    if shards > 1:
        in_passes += _gathered(rehearsal, cfg.zero2)
    in_stepping = (weights + gradients + stepping.peak) / shards
    batches = rehearsal.accumulation * bytes_of(tree_flatten(list(rehearsal.passes))[0])

    state = model.state_dict(keep_vars=True)
    checkpoint = bytes_of({*trained, *(state[name] for name in rehearsal.also_saved)}) + moments
    flops = passes.total * rehearsal.accumulation
    return Costs(
        parameters=sum(p.numel() for p in model.parameters()),
        trained_parameters=sum(p.numel() for p in trained),
        flops_per_update=flops * ranks + stepping.total,  # the ranks share Muon's products
        flops_per_device=flops + stepping.total // ranks,
        memory_per_device=round(max(in_passes, in_stepping) + batches),
        checkpoint_bytes=checkpoint,
        run_bytes=checkpoint * _checkpoints_kept(cfg, rehearsal) if rehearsal.steps else None,
    )


def _shards(parallel: str, ranks: int) -> int:
    return {"ddp": 1, "fsdp": ranks, "hybrid": min(ranks, GPUS_IN_A_NODE)}[parallel]


def _gathered(rehearsal: Rehearsal, zero2: bool) -> int:
    """What FSDP holds whole during a pass: all that is in no block, the running block and the next, with gradients."""

    def with_gradients(weights: set[nn.Parameter]) -> int:
        return bytes_of(weights) + bytes_of(p for p in weights if p.requires_grad)

    blocks = [set(block.parameters()) for block in rehearsal.blocks]
    outside = set(rehearsal.model.parameters()).difference(*blocks)
    in_use = 2 * max(map(with_gradients, blocks), default=0)
    return with_gradients(outside) + in_use + (sum(map(bytes_of, blocks)) if zero2 else 0)


def _checkpoints_kept(cfg: AnyConfig, rehearsal: Rehearsal) -> int:
    intervals = rehearsal.intervals or [cfg.save_every]
    return disk.checkpoints_kept(rehearsal.steps or 0, intervals, cfg.keep_checkpoints, rehearsal.milestone)


def report(costs: Costs, cfg: AnyConfig, ranks: int, steps: int | None, output: str) -> None:
    """Print the costs, and store them in the JSON file `output` if one is named."""
    if costs.run_bytes is None:
        whole_run = "depends on the data; --steps gives it"
    else:
        whole_run = f"{_scaled(costs.run_bytes, 'B')} after {steps:,} updates; --keep_checkpoints limits it"
    rows = {
        "parameters": f"{costs.parameters:,}, of which {costs.trained_parameters:,} train",
        "an update": f"{_scaled(costs.flops_per_update, 'FLOP')}, {_scaled(costs.flops_per_device, 'FLOP')} a device",
        "memory a device": f"{_scaled(costs.memory_per_device, 'B')} of tensors; leave a tenth more for the allocator",
        "a checkpoint": _scaled(costs.checkpoint_bytes, "B"),
        "disk for the run": whole_run,
    }
    say(f"calculated for full rows, with --world_size {ranks} --parallel {cfg.parallel} --precision {cfg.precision}")
    say("\n".join(f"  {name:<18}{value}" for name, value in rows.items()))
    if output:
        text.write_json(output, {**costs._asdict(), "world_size": ranks, "precision": cfg.precision})


def require_free(output: str) -> None:
    """--output may replace an earlier dry run's figures, and nothing else."""
    if output and files.exists(output):
        is_ours = not files.is_dir(output) and b'"flops_per_update"' in files.read_bytes(output)
        if not is_ours:
            raise UserError(f"--output {output} exists, and is no dry run's file; name another")


def _scaled(number: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:,.1f} P{unit}"
