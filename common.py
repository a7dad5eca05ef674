"""What the ranks do together, and what must therefore be right in every recipe. The loops call it; it calls no loop.

A rank is one of a run's processes. Every rank makes the same calls into this file, in the same order.

Sections: processes, parallelism and precision, the check of low precision, the dry run, loss terms, the update, Muon,
evaluation, checkpoints, logging.
This file also runs on Python 3.8 with torch 2.0.1, so anything newer is imported where it is used.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Dict, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    from data import former
    from data.batching import loader
    from data.batching.order import Tally, check_corruption, generator
    from data.console import has_terminal, local_rank, rank, say, track, world_size
    from data.errors import UserError, blame, first_line, some
    from data.formats import deferred, files
    from data.formats.tensorfiles import Stored
    from data.run import checkpoints, costs, disk, effects, fields, folders, locks, meters, metrics, mishaps
    from data.run import precision as low_precision
    from data.run.comparison import Comparison
    from data.run.fields import AnyConfig
    from data.run.pace import Pace
else:  # installed as nanorecipes
    from .data import former
    from .data.batching import loader
    from .data.batching.order import Tally, check_corruption, generator
    from .data.console import has_terminal, local_rank, rank, say, track, world_size
    from .data.errors import UserError, blame, first_line, some
    from .data.formats import deferred, files
    from .data.formats.tensorfiles import Stored
    from .data.run import checkpoints, costs, disk, effects, fields, folders, locks, meters, metrics, mishaps
    from .data.run import precision as low_precision
    from .data.run.comparison import Comparison
    from .data.run.fields import AnyConfig
    from .data.run.pace import Pace

T = TypeVar("T")

_device = torch.device("cpu")  # this rank's, for the meters

# ---------------------------------------------------------------------------------------------------------------------
# Processes


@contextmanager
def started(
    cfg: AnyConfig, demos: Mapping[Path, Callable[[], None]], device_name: str = "", **meeting: Any
) -> Iterator[tuple[torch.device, StopRequest]]:
    """Around all that a script does: yields this rank's device, once the ranks have met. Fills in --precision.

    `demos` has what writes each demo's folder, in case a flag points into it. `meeting` is passed to `processes`.
    """
    metrics.hash_of_script(cfg.__module__)  # now, since it may be edited while it runs
    _prepare(cfg, demos)
    with ExitStack() as stack:
        stack.enter_context(effects.watching(type(cfg)))
        effects.note_used(type(cfg), "offline", "device", "dist_url", "dist_backend", "no_set_device_rank")
        stack.enter_context(mishaps.explained(cfg))
        stop = stack.enter_context(StopRequest(cfg.out_dir, listen=cfg.mode == "train"))
        device = stack.enter_context(processes(device_name or cfg.device, **meeting))
        stack.enter_context(exclusive(cfg.out_dir, cfg.mode))
        cfg.precision = pick_precision(cfg.precision, device)
        try:
            yield device, stop
        except _StoppedWhileScoring:
            on_rank_0(lambda: files.remove(stop.file))  # that request has been honoured
            if on_rank_0(lambda: files.exists(files.join(cfg.out_dir, "DONE"))):
                say("stopped while scoring again a run that was already done")
            else:
                _unfinished("stopped during the final scoring; the same command finishes it")
        else:
            _conclude_command(cfg, stop)


def _prepare(cfg: AnyConfig, demos: Mapping[Path, Callable[[], None]]) -> None:
    if cfg.offline:
        os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    for folder, write in demos.items():
        is_named = any(str(folder) in str(value) for value in vars(cfg).values())
        if is_named and not files.is_whole(folder):
            write()  # before the ranks meet: afterwards, transformers saves a model only on rank 0


def _conclude_command(cfg: AnyConfig, stop: StopRequest) -> None:
    if cfg.mode in ("eval", "sample", "export") and rank() == 0 and folders.recorded_config(cfg.out_dir) == {}:
        metrics.write_config(cfg.out_dir, fields.as_json(cfg))  # whose results these are
    if not stop.was_agreed:  # a run that was stopped has not come to all of its flags
        effects.report(cfg)


def _pick_device(name: str, index: int) -> torch.device:
    kinds = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [kind for kind, is_present in kinds.items() if is_present]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if kind not in present or (number and not number.isdigit()):
        raise UserError(f"--device {name} is not available here; choose from {', '.join(present)}")
    if kind != "cuda":
        return torch.device(kind)

    visible = torch.cuda.device_count()
    if number:
        index = int(number)
    elif visible == 1 and "LOCAL_RANK" not in os.environ:  # Slurm may show each task only its own GPU
        index = 0
    if index >= visible:
        raise UserError(f"GPU {index} is asked for, but {visible} are visible; start one process each")
    torch.cuda.set_device(index)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    _allow_cudnn_attention(False)
    return torch.device("cuda", index)


def _allow_cudnn_attention(allowed: bool) -> None:
    """It makes a plan for each new shape, which takes far longer than the attention."""
    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(allowed)


def _find_master() -> None:
    """Set MASTER_ADDR and MASTER_PORT where the launcher did not."""
    nodes = re.match(r"([^,\[]+)(?:\[(\d+)[^\]]*\]([^,]*))?", os.environ.get("SLURM_STEP_NODELIST", ""))
    if nodes:  # the first of "gpu[03-07,11],cpu1" is gpu03
        os.environ.setdefault("MASTER_ADDR", "".join(nodes.groups("")))
    elif str(world_size()) in (os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"), os.environ.get("MPI_LOCALNRANKS")):
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    if "MASTER_ADDR" not in os.environ:
        raise UserError("set MASTER_ADDR to the host name of rank 0, or start the script with torchrun")
    os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ.get("SLURM_JOB_ID", 9500)) % 10000))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them, and each CPU update faults every page in again."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


@contextmanager
def processes(device_name: str, url: str = "env://", backend: str = "", pin: bool = True) -> Iterator[torch.device]:
    """Join the other ranks, if a launcher started any, and yield this one's device. Without `pin`, that is device 0."""
    global _device
    device = _device = _pick_device(device_name, local_rank() if pin else 0)
    if device.type == "cpu":
        keep_freed_memory()
    if world_size() == 1:
        loader.share_cores(gather)
        yield device
        return
    if device.type == "mps":
        raise UserError("several processes cannot share MPS; start one, or add --device cpu")
    if backend == "nccl" and device.type != "cuda":
        say("nccl needs GPUs; using gloo")
    if backend in ("", "nccl"):
        backend = "nccl" if device.type == "cuda" else "gloo"
    if url == "env://":
        _find_master()
    dist.init_process_group(backend, url, timedelta(seconds=files.timeout_seconds()), world_size(), rank())
    loader.share_cores(gather)
    yield device
    dist.barrier()  # not after an error: the other ranks may never get here
    if torch.__version__ >= "2.1":  # torch 2.0's gloo can deadlock here, over the interpreter's lock
        dist.destroy_process_group()


def sum_over_ranks(values: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def gather(items: list[T]) -> list[T]:
    """Every rank's items, in rank order, on every rank."""
    if world_size() == 1:
        return items
    everyone: list[Any] = [None] * world_size()
    dist.all_gather_object(everyone, items)
    return [item for theirs in everyone for item in theirs]


def on_rank_0(work: Callable[[], T]) -> T:
    """Do something once. Every rank gets its result, or its UserError."""
    try:
        outcome: list[Any] = [work() if rank() == 0 else None]
    except UserError as error:
        outcome = [error]
    if world_size() > 1:
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


class StopRequest:
    """Within `with`, SIGTERM, SIGUSR1 and Ctrl-C only raise a flag, as does a STOP file in the run's folder."""

    final_scoring: ClassVar[StopRequest | None] = None  # the request that may cut `measure` short

    def __init__(self, out_dir: str, listen: bool = True) -> None:
        self.file = files.join(out_dir, "STOP")
        self.signals = loader.STOP_SIGNALS if listen else ()
        self.signalled_at: float | None = None
        self.looked_at = -math.inf
        self.file_seen = False
        self.was_agreed = False  # all ranks know of it

    def __enter__(self) -> StopRequest:
        self.handlers = {number: signal.signal(number, self._note) for number in self.signals}
        return self

    def __exit__(self, *_: object) -> None:
        StopRequest.final_scoring = None
        self.release()

    def begin_final_scoring(self) -> None:
        """Everything is saved, so from here on a request need not wait for the end of an evaluation."""
        StopRequest.final_scoring = self

    def release(self) -> None:
        """Give the signals their usual meaning back."""
        if self.signalled_at is None:  # otherwise keep them: a launcher may send its signal twice
            for number, handler in self.handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self.signalled_at is None:
            self.signalled_at = time.monotonic()
            if number == signal.SIGINT and rank() == 0:
                os.write(2, b"\nstopping, with a checkpoint; press Ctrl-C again to quit without one\n")
        elif number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:
            raise SystemExit(130)

    def pending(self) -> bool:
        """This rank's view. `agree` combines the views."""
        may_look = files.is_local(self.file) or time.monotonic() > self.looked_at + 10  # remote storage is slow to ask
        if rank() == 0 and may_look:
            self.looked_at = time.monotonic()
            self.file_seen = files.exists(self.file)
        asked_by_launcher = os.path.exists(os.environ.get("NANORECIPES_STOP_FILE", ""))
        return self.file_seen or asked_by_launcher or self.signalled_at is not None


class _StoppedWhileScoring(Exception):
    """Raised on all ranks together."""


def stopped(step: int, checkpoint_folder: str) -> None:
    _unfinished(f"stopped after update {step}; the same command goes on from {checkpoint_folder}")


def _unfinished(message: str) -> None:
    """Tell the user, and a launcher that asks, that the run has more to do."""
    say(message)
    if rank() == 0 and "NANORECIPES_UNFINISHED_FILE" in os.environ:
        files.write_bytes(os.environ["NANORECIPES_UNFINISHED_FILE"], b"")


@contextmanager
def exclusive(out_dir: str, mode: str) -> Iterator[None]:
    """Training is refused in a folder where another run is alive. The other modes may look at it meanwhile."""
    with ExitStack() as stack:
        if mode == "train":
            on_rank_0(lambda: stack.enter_context(locks.hold(out_dir)))
        yield


# ---------------------------------------------------------------------------------------------------------------------
# Parallelism and precision

DTYPES = low_precision.DTYPES


def pick_precision(name: str, device: torch.device) -> Any:
    if name != "auto":
        return name
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "bf16" if has_bf16 else "fp32"


def autocast(precision: str, device: torch.device) -> Any:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def parallelize(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    cfg: AnyConfig,
    device: torch.device,
    trial: Trial | None = None,
    fixed_shapes: bool = False,
    eager: Sequence[nn.Module] = (),
) -> nn.Module:
    """Move the model to the device and return what the loop calls. Build the optimizer afterwards.

    `blocks` are its repeated layers, the unit of sharding, recomputation and compilation; those in `eager` are never
    compiled. Parameter names stay as they are. Every rank must have built the same weights, and must run every block in
    every forward pass. With `fixed_shapes`, all batches are alike, and kernels are made for their sizes.
    """
    has_group = dist.is_available() and dist.is_initialized()
    if _will_shard(cfg):
        _shard(model, blocks, cfg, device)
    place(model, blocks, cfg, device, trial)
    if fixed_shapes and device.type == "cuda":
        _allow_cudnn_attention(True)
    for block in blocks:
        if cfg.compile and block not in eager:
            _compile(block, fixed_shapes)
        if cfg.gradient_checkpointing:
            block.forward = functools.partial(_recompute, block.forward)  # type: ignore[method-assign]
    if not has_group or cfg.parallel != "ddp":
        return model
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if device.type == "cpu" and world_size() > 2:
        wrapper.register_comm_hook(None, _average_in_rank_order)
    return wrapper


def place(
    model: nn.Module, blocks: Sequence[nn.Module], cfg: AnyConfig, device: torch.device, trial: Trial | None = None
) -> None:
    """Move the model to the device, in the run's precision. In training, `parallelize` does this."""
    if trial:
        _choose_fp32_parts(model, trial, cfg, device)
    low_precision.round_frozen(blocks, cfg.precision)
    if _is_sharded(model):
        _forget_gathered_weights(model)
    else:
        model.to(device)


def _shard(model: nn.Module, blocks: Sequence[nn.Module], cfg: AnyConfig, device: torch.device) -> None:
    """Without FSDP's mixed precision, which would also round the residual stream, the norms and the positions."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if cfg.parallel == "hybrid":  # shard within each node, replicate across nodes
        nodes = gather([local_rank()]).count(0)
        mesh = init_device_mesh(device.type, (nodes, world_size() // nodes), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device.type, (world_size(),))
    unmade = deferred.hollow_out(model)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=not cfg.zero2)
    fully_shard(model, mesh=mesh)
    if unmade:
        _make_my_rows(model, unmade, device)


def deferred_weights(cfg: AnyConfig) -> Any:
    """Around the building of a model for `parallelize`. Under FSDP no rank holds it whole: each makes only its rows.

    The code within is written as for any model, and the weights come out the same; see data/formats/deferred.py.
    """
    return deferred.deferring() if _will_shard(cfg) else nullcontext()


def _will_shard(cfg: AnyConfig) -> bool:
    return dist.is_available() and dist.is_initialized() and cfg.parallel != "ddp"


@torch.no_grad()
def _make_my_rows(model: nn.Module, unmade: Mapping[str, Tensor], device: torch.device) -> None:
    """The largest go first, while there is most room: a random weight is drawn whole for the sake of a few rows."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    sharded: dict[str, Any] = dict(model.named_parameters())
    for name in sorted(unmade, key=lambda name: -unmade[name].numel()):
        rows = _my_rows(sharded[name])
        sharded[name].to_local().copy_(unmade[name][rows.start : rows.stop])


def _is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "unshard")


def _forget_gathered_weights(model: Any) -> None:
    """FSDP makes room for whole weights once, in the types that they have at its first pass."""
    units: list[Any] = list(filter(_is_sharded, model.modules()))
    for unit in units:
        group = unit._get_fsdp_state()._fsdp_param_group
        for weight in group.fsdp_params if group else []:
            weight.all_gather_outputs = []
            vars(weight).pop("_unsharded_param", None)
            weight.orig_dtype = weight.sharded_param.dtype


def _compile(block: nn.Module, fixed_shapes: bool) -> None:
    import torch._dynamo

    torch._dynamo.config.optimize_ddp = False  # its splitting of graphs fails on blocks with stochastic depth
    dynamic = None if fixed_shapes else True  # with False, each block's drop rate would be compiled anew
    block.forward = torch.compile(block.forward, dynamic=dynamic)  # type: ignore[method-assign]


def _recompute(forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _average_in_rank_order(_: Any, bucket: Any) -> Any:
    """A ring adds in an order that depends on DDP's buckets, which differ in the first update after a resume."""
    gradients = bucket.buffer()
    theirs = [torch.empty_like(gradients) for _ in range(world_size())]

    def average(_: object) -> Tensor:
        return gradients.copy_(functools.reduce(torch.add, theirs) / len(theirs))

    gathering: Any = dist.all_gather(theirs, gradients, async_op=True)
    return gathering.get_future().then(average)


_average_in_rank_order.__annotations__ = {}  # DDP compares annotations with classes, and ours are text


def sync_gradients(parallel: Any, last: bool) -> Any:
    """Around a micro-batch's forward and backward pass: replicas share their gradients only after the last.

    FSDP reduces to its shards in every pass, since it would otherwise hold whole gradients in between.
    """
    if _is_sharded(parallel):
        parallel.set_requires_all_reduce(last)
    if hasattr(parallel, "no_sync") and not last:  # DDP
        return parallel.no_sync()
    return nullcontext()


def zero_gradients(parallel: nn.Module) -> None:
    """Under DDP they lie in its buckets. Freed, they would be allocated a second time in the next pass."""
    parallel.zero_grad(set_to_none=not isinstance(parallel, DistributedDataParallel))


def trained(model: nn.Module, leave_out: Iterable[Tensor] = ()) -> dict[str, nn.Parameter]:
    """The weights that require a gradient, by name. `leave_out` is for those that another optimizer takes."""
    left_out = set(leave_out)
    return {name: p for name, p in model.named_parameters() if p.requires_grad and p not in left_out}


def summary(model: nn.Module, cfg: AnyConfig, hardware: str | torch.device) -> str:
    """The line that a run starts with."""
    if isinstance(hardware, torch.device):
        hardware = f"{world_size()} x {hardware.type}"
    size = sum(p.numel() for p in trained(model).values())
    return f"training {size:,} parameters on {hardware} in {cfg.precision}"


# ---------------------------------------------------------------------------------------------------------------------
# The check of low precision


class Trial(NamedTuple):
    """What shows whether a model works in bf16 or fp16: the gradients of a few rows, beside those in fp32."""

    rows: Callable[[], Any]  # makes a small batch, the same on every rank
    start: Start  # a run keeps the choice that it has made
    parts: Mapping[str, Sequence[nn.Module]] = {}  # by name, what could stay in fp32 while the rest does not
    losses: Callable[[Any], Mapping[str, Term]] | None = None  # of that batch; default: model(batch, named=True)


def _choose_fp32_parts(model: nn.Module, trial: Trial, cfg: AnyConfig, device: torch.device) -> None:
    """Fill in --keep_fp32, and act on it."""
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
    if cfg.precision == "fp32" and not uses_tf32:
        return
    if cfg.keep_fp32 == "auto":
        cfg.keep_fp32 = _stored_choice(trial.start, cfg) or _check_precision(model, trial, cfg, device)
    _keep_fp32_parts(trial.parts, cfg)
    if cfg.keep_fp32 != "none":
        torch.backends.cuda.matmul.allow_tf32 = False


def _keep_fp32_parts(parts: Mapping[str, Sequence[nn.Module]], cfg: AnyConfig) -> None:
    low_precision.keep_in_fp32(low_precision.modules_named(cfg.keep_fp32, parts))
    if cfg.keep_fp32 == "all":
        cfg.precision = "fp32"


def _stored_choice(start: Start, cfg: AnyConfig) -> str:
    is_same_model = start.resume or cfg.mode != "train"
    then = start.meta["config"] if start.meta and is_same_model else {}
    choice = then.get("keep_fp32", "auto")
    if choice == "auto" or (choice != "all" and then["precision"] != cfg.precision):
        return ""
    if choice != "none":
        say(f"note: --keep_fp32 {choice}, as in the run of {start.path}")
    return choice


def _check_precision(model: nn.Module, trial: Trial, cfg: AnyConfig, device: torch.device) -> str:
    if not _is_sharded(model):
        needed = costs.bytes_of([*model.parameters(), *trained(model).values()])
        if any(gather([needed > 0.9 * meters.capacity(device)])):
            say(f"warning: {cfg.precision} is not checked, since the model does not fit the device in fp32")
            return "none"
        model.to(device)
    batch = loader.to_device(trial.rows(), device)

    def loss_in(precision: str) -> Tensor:
        with autocast(precision, device):
            return _total(trial.losses(batch) if trial.losses else model(batch, named=True))

    return Comparison(model, trial.parts, loss_in, sum_over_ranks, device).least_in_fp32(cfg.precision)


def _total(terms: Mapping[str, Term]) -> Tensor:
    return weighted_sum(terms, {name: term.total.float() for name, term in terms.items()})


# ---------------------------------------------------------------------------------------------------------------------
# The dry run


def dry_run(
    cfg: AnyConfig, demos: Mapping[Path, Callable[[], None]], rehearse: Callable[[AnyConfig], costs.Rehearsal]
) -> None:
    """Say what the run would cost on --world_size devices, which are GPUs unless --device names another kind."""
    if cfg.mode != "train":
        raise UserError(f"--dry_run tells what training would cost; leave out --mode {cfg.mode}")
    if torch.__version__ < "2.4":
        raise UserError("--dry_run needs torch 2.4 or later; it can run on any machine")
    if rank() != 0:
        return
    costs.require_free(cfg.output)
    _prepare(cfg, demos)
    ranks = cfg.world_size or world_size()
    with costs.as_first_of(ranks):
        rehearsal = rehearse(cfg)
    with costs.as_first_of(1):
        costs.report(rehearsed_costs(rehearsal, cfg, ranks), cfg, ranks, rehearsal.steps, cfg.output)


def rehearsed_costs(rehearsal: costs.Rehearsal, cfg: AnyConfig, ranks: int) -> costs.Costs:
    is_gpu = cfg.device == "auto" or cfg.device.startswith("cuda")
    if cfg.precision == "auto":
        cfg.precision = "bf16" if is_gpu else "fp32"
    if cfg.keep_fp32 != "auto":  # without weights, there is no telling what the check would find
        _keep_fp32_parts(rehearsal.parts, cfg)
    low_precision.round_frozen(rehearsal.blocks, cfg.precision)
    costs.hollow_out(rehearsal.model)
    if cfg.gradient_checkpointing:
        for block in rehearsal.blocks:
            block.forward = functools.partial(_recompute, block.forward)  # type: ignore[method-assign]

    def loss_of(batch: Any) -> Tensor:
        with autocast(cfg.precision, torch.device("cpu")):
            return _total(rehearsal.losses(batch))

    return costs.count(rehearsal, loss_of, cfg, ranks, is_gpu)


# ---------------------------------------------------------------------------------------------------------------------
# Loss terms


class Term(NamedTuple):
    """One term of the loss, for one forward pass. Every pass of an update, on every rank, returns the same names.

    The loop divides `total` by the whole update's count of `over`, so the result does not depend on how the update is
    split over ranks and passes. For a value that is a mean already, `over` is "passes".
    """

    total: Tensor  # a sum over this pass's tokens, images or boxes
    over: str  # what it is a sum over: a key of the model's `counts`, or "passes"
    weight: float = 1.0  # its factor in the loss; with 0 it is only logged


class Counts(Dict[str, Any]):
    """How many targets, images and so on there are, by name."""

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"a loss term is over {name!r}, which nothing counts. "
            f"Choose from {', '.join(self)}, or add it to the model's `counts`"
        )


def count_over_ranks(each_pass: Sequence[Mapping[str, int | Tensor]], device: torch.device) -> Counts:
    """The counts of a whole update, from those of this rank's passes. Each is at least 1, since it is divided by."""

    def on_device(count: int | Tensor) -> Tensor:
        return count.float() if isinstance(count, Tensor) else torch.full((), float(count), device=device)

    names = list(each_pass[0])
    mine = torch.stack([on_device(sum(counts[name] for counts in each_pass)) for name in names])
    totals = sum_over_ranks(mine).round().clamp(min=1)
    return Counts(zip(names, totals), passes=len(each_pass) * world_size())


def _check_terms(terms: Mapping[str, Term]) -> None:
    for name, term in terms.items():
        if not isinstance(term, Term):
            raise UserError(
                f"the loss term {name!r} does not say how it is averaged. Write Term(total, over=NAME, weight=0.1) "
                'for a sum over what the model counts as NAME, or Term(mean, over="passes") for a mean'
            )
        if not isinstance(term.total, Tensor) or term.total.numel() != 1:
            raise UserError(f"the loss term {name!r} must be a tensor of one number: take its .sum(), and no .item()")


def means(terms: Mapping[str, Term], counts: Counts) -> dict[str, Tensor]:
    """This pass's share of each term's mean over the whole update."""
    _check_terms(terms)
    return {name: term.total.reshape(()) / counts[term.over] for name, term in terms.items()}


def by_log_name(values: Mapping[str, T]) -> dict[str, T]:
    """Terms are logged as loss_<name>. A lone one named "main" is not, since it is the loss itself."""
    if list(values) == ["main"]:
        return {}
    return {f"loss_{name}": value for name, value in values.items()}


def detached(loss: Tensor, term_means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a pass adds to the update's row in the log."""
    row = {"loss": loss, **by_log_name(term_means)}
    return {key: value.detach() for key, value in row.items()}


def weighted_sum(terms: Mapping[str, Term], term_means: Mapping[str, Tensor]) -> Tensor:
    weighted = [terms[name].weight * mean for name, mean in term_means.items()]
    return functools.reduce(torch.add, weighted)


# ---------------------------------------------------------------------------------------------------------------------
# The update

MAX_FAILURES = 5  # non-finite updates in a row that end a run
SCALE_GROWTH_INTERVAL = 2000  # finite fp16 updates after which the loss scale doubles


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on, besides weights and optimizer. Equal on every rank."""

    step: int = 0
    positions: dict[str, int] = dataclasses.field(default_factory=dict)  # samples consumed, by stream
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # Tally.KEYS and skipped_updates, summed
    fp16_scale: float = 65536.0
    since_overflow: int = 0
    failures: int = 0  # non-finite updates in a row
    stopping: bool = False  # a rank has asked to stop
    best: float | None = None  # the best validation score so far, in a recipe that keeps its best weights
    judged_by: Any = None  # the validation data that this score is of

    def loss_scale(self, precision: str) -> float:
        """What the loss is multiplied by, so that small gradients survive in fp16."""
        return self.fp16_scale if precision == "fp16" else 1.0

    def advance(self, row: dict[str, float], taken: Mapping[str, int], precision: str, ends_step: bool = True) -> None:
        """Count an update, made or skipped, and the samples that it has `taken` from each stream.

        In fp16 the row gets its "loss_scale". Without `ends_step`, another update of the same step follows.
        """
        number = self.step + 1
        if ends_step:
            self.step = number
        # A new dict, since the loader may still be reading ahead from the old one.
        moved = {stream: self.positions.get(stream, 0) + count for stream, count in taken.items()}
        self.positions = {**self.positions, **moved}

        finite = is_finite(row)
        overflowed = not finite and math.isfinite(row["loss"]) and self.loss_scale(precision) > 1
        if precision == "fp16":
            row["loss_scale"] = self.fp16_scale
            self._adjust_scale(finite, overflowed)
        if finite:
            self.failures = 0
            return
        self.counts["skipped_updates"] += 1
        if not overflowed:  # overflows are how fp16 finds its scale, and no failure
            self.failures += 1
            say(f"update {number} skipped: loss {row['loss']:.4g}, gradient norm {row['grad_norm']:.4g}")
        if self.failures >= MAX_FAILURES:
            raise UserError(f"{self.failures} updates in a row were not finite; checkpoints are kept. Try a lower --lr")

    def _adjust_scale(self, finite: bool, overflowed: bool) -> None:
        self.since_overflow = self.since_overflow + 1 if finite else 0
        if overflowed:
            self.fp16_scale /= 2
        elif self.since_overflow >= SCALE_GROWTH_INTERVAL:
            self.fp16_scale *= 2
            self.since_overflow = 0

    def should_save(self, every: int | None, steps: int) -> bool:
        """When due, unless updates are failing; always on a stop and at the end."""
        return self.stopping or is_due(self.step, 0 if self.failures else every, steps)


def is_due(step: int, every: int | None, steps: int) -> bool:
    """At every multiple of `every`, if that is not 0, and at the end."""
    return step == steps or bool(every and step % every == 0)


def lr_factor(schedule: str, step: int, warmup: int, steps: int) -> float:
    """The share of the peak rate for update `step`, counted from 0."""
    if step < warmup:
        return step / warmup
    done = min(1.0, (step - warmup) / max(1, steps - warmup))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def seed_step(seed: int, step: int) -> None:
    """Dropout depends on seed, step and rank alone, so no generator state is saved."""
    torch.manual_seed(int(generator(seed, step, rank()).randint(2**31)))


def _gradients(optimizers: Sequence[Optimizer]) -> list[Any]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [p.grad for group in groups for p in group["params"] if p.grad is not None]


def _local_parts(tensors: Iterable[Any]) -> list[Tensor]:
    """What this rank holds of each tensor: under FSDP some rows, or none."""
    parts = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    return [part for part in parts if part.numel()]


def agree(progress: Progress, shares: Tensor, tallies: Sequence[Tally], stop: StopRequest | None) -> list[float]:
    """Sum `shares` over the ranks. The same reduction brings the sample counts and any wish to stop into `progress`."""
    wants_to_stop = stop is not None and stop.pending()
    my_counts = [sum(tally.counts[key] for tally in tallies) for key in Tally.KEYS]
    from_host = torch.tensor([wants_to_stop, *my_counts]).float().to(shares.device, non_blocking=shares.is_cuda)
    totals = sum_over_ranks(torch.cat([shares, from_host])).tolist()

    wishes_to_stop, *counts = totals[len(shares) :]
    progress.stopping = wishes_to_stop > 0
    if stop is not None:
        stop.was_agreed = progress.stopping
    for key, count in zip(Tally.KEYS, counts):
        progress.counts[key] = progress.counts.get(key, 0) + int(count)
    progress.counts.setdefault("skipped_updates", 0)
    return totals[: len(shares)]


def reduce_update(
    optimizers: Sequence[Optimizer],
    progress: Progress,
    shares: Sequence[Mapping[str, Tensor]],
    tallies: Sequence[Tally],
    scale: float,
    stop: StopRequest | None,
) -> tuple[dict[str, float], float]:
    """(losses, gradient norm) of the whole update, the same on every rank. `shares` has each pass's part of the losses.

    This is the update's one reduction besides the gradients', and its only wait for the device.
    """
    losses: dict[str, Any] = {}
    for share in shares:
        for key, value in share.items():
            losses[key] = losses.get(key, 0) + value

    gradients = _gradients(optimizers)
    shards = gradients[0].device_mesh.size(-1) if hasattr(gradients[0], "device_mesh") else 1
    squared_norm = torch.stack(torch._foreach_norm(_local_parts(gradients))).square().sum()
    squared_norm = squared_norm * (shards / world_size())  # ranks with the same shard are to count it once
    mine = torch.stack([squared_norm, *(loss.float() for loss in losses.values())])
    total_squared_norm, *totals = agree(progress, mine, tallies, stop)
    return dict(zip(losses, totals)), math.sqrt(total_squared_norm) / scale


def is_finite(row: Mapping[str, float]) -> bool:
    return math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"])


def clip_gradients(optimizers: Sequence[Optimizer], norm: float, limit: float, scale: float) -> None:
    """Shrink the gradients to a norm of `limit`, unless that is 0, and take the loss scale out of them."""
    shrink = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
    if shrink / scale != 1:
        torch._foreach_mul_(_local_parts(_gradients(optimizers)), shrink / scale)


def set_lr(optimizer: Optimizer, lr: float, peak: float) -> None:
    """Follow the schedule, which stands at `lr` and peaks at `peak`.

    A parameter group that was made with another rate than `peak` keeps that ratio. Its "lr_scale" is one more factor.
    """
    for group in optimizer.param_groups:
        own_peak = group.setdefault("initial_lr", group["lr"])
        ratio = own_peak / peak if own_peak and peak else 1.0
        group["lr"] = lr * ratio * group.get("lr_scale", 1.0)


# ---------------------------------------------------------------------------------------------------------------------
# Muon


def orthogonalised(x: Tensor) -> Tensor:
    """(matrices, rows, columns), with each singular value brought near 1 by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:  # so that `gram` is the smaller of the two squares
        return orthogonalised(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # no singular value s is above 1 now
    for _ in range(5):  # s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.mT
        higher_powers = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, higher_powers, x, beta=3.4445)
    return x


class Muon(Optimizer):
    """Nesterov momentum, after which each matrix's update is made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to the size of AdamW's, whose rate and weight decay it then takes (Liu et al. 2025). A weight
    in a group with "stacked": 3 is three matrices, one below the other. torch's own Muon knows neither that nor shards,
    and always multiplies in bf16, which is slow on most CPUs.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, precision: str = "fp32") -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95, "stacked": 1})
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # of the Newton-Schulz steps

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """In each turn every rank orthogonalises one whole weight, and sends the result to the others."""
        weights = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        weights.sort(key=lambda pair: pair[0].numel())  # so that those of a turn take about as long
        for turn in loader.chunks(weights, world_size()):
            for owner, (p, group) in enumerate(turn):
                direction = whole_tensor(self._direction(p, group["momentum"]))
                if owner == rank():
                    mine = direction.reshape(group["stacked"], -1, p.shape[1])
            if rank() < len(turn):
                mine = orthogonalised(mine).flatten(0, 1).contiguous()
            for owner, (p, group) in enumerate(turn):
                update = mine if owner == rank() else direction.new_empty(p.shape)
                if world_size() > 1:
                    dist.broadcast(update, owner)
                self._apply(update, p, group)

    def _direction(self, p: Any, momentum: float) -> Tensor:
        if "momentum_buffer" not in self.state[p]:
            self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        average = self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - momentum)
        return p.grad.lerp(average, momentum).to(self.dtype)

    def _apply(self, update: Tensor, p: Any, group: Mapping[str, Any]) -> None:
        longer_side = max(len(p) // group["stacked"], p.shape[1])
        if hasattr(p, "device_mesh"):
            rows = _my_rows(p)
            update = update[rows.start : rows.stop]
            p = p.to_local()
        p.mul_(1 - group["lr"] * group["weight_decay"])
        p.sub_(update, alpha=group["lr"] * 0.2 * math.sqrt(longer_side))


def muon_from(
    adamw: Optimizer, model: nn.Module, layers: Iterable[nn.Module], fused: Mapping[str, int], precision: str
) -> Muon:
    """Take the matrices of all nn.Linear within `layers` out of `adamw`. Each keeps its rate and its weight decay.

    `fused` says which are several in one, by a part of their name in the model, as in {"qkv": 3}.
    """
    within = {module for layer in layers for module in layer.modules()}
    stacked = {}
    for name, module in model.named_modules():
        if module in within and isinstance(module, nn.Linear):
            stacked[module.weight] = max(fused.get(part, 1) for part in name.split("."))

    groups = []
    for group in adamw.param_groups:
        rates: dict[str, Any] = {key: group[key] for key in ("lr", "lr_scale", "weight_decay") if key in group}
        for count in sorted({stacked[p] for p in group["params"] if p in stacked}):
            params = [p for p in group["params"] if stacked.get(p) == count]
            groups.append({"params": params, "stacked": count, **rates})
        group["params"] = [p for p in group["params"] if p not in stacked]
    if not groups:
        raise UserError("--optimizer muon is for hidden matrices, and none of them trains; leave the flag out")
    return Muon(groups, adamw.defaults["lr"], precision=precision)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


@contextmanager
def evaluating(model: Any, cfg: AnyConfig, device: torch.device) -> Iterator[None]:
    """Eval mode without gradients. A sharded model is gathered, so ranks may do different amounts of work."""
    units = [module for module in model.modules() if hasattr(module, "unshard")]
    _share_statistics(model)
    if units:
        model._get_fsdp_state()._lazy_init()  # or the first block to run would take itself for the root
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    was_training = model.training
    model.eval()
    eager: Any = torch.compiler.set_stance("force_eager") if cfg.compile else nullcontext()  # shapes keep changing
    with eager, torch.no_grad(), autocast(cfg.precision, device):
        yield
    model.train(was_training)
    for unit in units:
        unit.set_reshard_after_forward(not cfg.zero2 and unit is not model, recurse=False)
        unit.reshard()
    if units:
        model._get_fsdp_state()._comm_ctx.post_forward_order.clear()  # steers prefetching, and now differs by rank


def _batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if getattr(module, "track_running_stats", False)}


def _share_statistics(model: nn.Module) -> None:
    """Give every rank the BatchNorm statistics of rank 0, which are those that get saved."""
    if world_size() > 1:
        for norm in _batch_norms(model).values():
            for statistic in norm.buffers():
                dist.broadcast(statistic, 0)


def measure(
    work: Callable[[Any], T],
    requests: Sequence[Any],
    label: str,
    device: torch.device,
    build: Callable[[Any], Any] | None = None,
    workers: int = 0,
) -> list[T]:
    """work(build(request)) for each request, in order and on every rank. Without `build`, work(request).

    The ranks take the requests in turn, so the results are the same at any world size. `build` runs in the loader's
    workers. The results are pickled, and should hold nothing that lies on a GPU.
    """
    mine = requests[rank() :: world_size()]
    loading = loader.prefetch(build, mine, workers, device) if build else nullcontext(iter(mine))
    my_results = []
    with loading as inputs:
        for item in track(inputs, label, len(mine)):
            if StopRequest.final_scoring and StopRequest.final_scoring.pending():
                break
            my_results.append(work(item))
    by_rank = gather([my_results])
    if sum(map(len, by_rank)) < len(requests):
        raise _StoppedWhileScoring
    return [by_rank[number % world_size()][number // world_size()] for number in range(len(requests))]


def term_sums(terms: Mapping[str, Term], counts: Mapping[str, int | Tensor]) -> dict[str, tuple[float, float]]:
    """A held-out batch's (total, count) for each term, for `term_averages`."""
    _check_terms(terms)
    known = Counts(counts, passes=1)
    return {name: (float(term.total), float(known[term.over])) for name, term in terms.items()}


def term_averages(each_batch: Iterable[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    """Each term's mean over all held-out batches. One that had nothing to count is left out."""
    totals: dict[str, float] = {}
    counts: dict[str, float] = {}
    for sums in each_batch:
        for name, (total, count) in sums.items():
            totals[name] = totals.get(name, 0.0) + total
            counts[name] = counts.get(name, 0.0) + count
    return {name: total / counts[name] for name, total in totals.items() if counts[name]}


def report(out_dir: str, scores: Mapping[str, float]) -> None:
    """Print an evaluation and write it to eval.json."""
    width = max(map(len, scores))
    say("\n".join(f"{key:<{width}}  {round(value, 4)}" for key, value in scores.items()))
    on_rank_0(lambda: metrics.write_evaluation(out_dir, scores))
    on_rank_0(lambda: metrics.keep_evaluation(out_dir, scores))


# ---------------------------------------------------------------------------------------------------------------------
# Checkpoints


class Place(NamedTuple):
    """Where a recipe looks for its starting weights."""

    flag: str  # that named it
    path: str  # empty if the flag was not given
    resume: bool = False  # go on from there, with its optimizer and its step
    best: bool = False  # prefer the run's best weights to its latest


class Start(NamedTuple):
    """Where the weights come from: a checkpoint of ours (`meta`), another project's file, or nowhere."""

    path: str = ""
    resume: bool = False
    meta: dict[str, Any] | None = None
    theirs: Any = None  # what the recipe has read from another project's file

    def require_same(self, identity: Mapping[str, Any]) -> None:
        """A run that is resumed must be the same run. `identity` holds, by flag, what may not change."""
        if self.resume and self.meta:
            checkpoints.require_same(self.path, self.meta, identity)

    def step_score(self) -> dict[str, float]:
        """For eval.json: the update that these weights are from, if it is known."""
        return {"step": self.meta["step"]} if self.meta else {}


def find_start(
    cfg: AnyConfig, places: Sequence[Place], open_theirs: Callable[[str], tuple[str, Any]], needs_weights: bool = True
) -> Start:
    """The first of the places that has weights. The run's own folder may be empty; any other place must have some.

    What is no checkpoint of ours goes to `open_theirs`, which returns (file, content) or raises a UserError.
    """
    if cfg.mode == "train":
        on_rank_0(lambda: folders.require_trainable(cfg.out_dir))
    named = [place for place in places if place.path]
    for number, place in enumerate(named, 1):
        with blame(place.flag):
            start = _start_at(place, cfg, open_theirs)
        if start:
            _announce(start, cfg, passed_over=named[number:])
            return start
    if needs_weights and cfg.mode != "train":
        raise UserError(f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir or --init")
    return Start()


def _start_at(place: Place, cfg: AnyConfig, open_theirs: Callable[[str], tuple[str, Any]]) -> Start | None:
    weights_only = not (place.resume and cfg.mode == "train")
    ours = find_checkpoint(files.join(place.path, "best"), weights_only) if place.best else None
    ours = ours or find_checkpoint(place.path, weights_only)
    if ours:
        folder, meta = ours
        return Start(folder, place.resume, meta)
    if (place.flag, place.path) == ("out_dir", cfg.out_dir):
        return None
    file, content = open_theirs(place.path)
    return Start(file, place.resume, theirs=content)


def _announce(start: Start, cfg: AnyConfig, passed_over: Sequence[Place]) -> None:
    """Say which weights are taken, which are not, and what this command has set otherwise than their run."""
    resumes = start.resume and cfg.mode == "train"
    then = start.meta["config"] if start.meta else {}
    if not resumes:  # or `Checkpointer.restore` says it
        say(f"weights: {start.path}")
    for place in passed_over:
        is_same_command = resumes and then.get(place.flag) == place.path
        if place.flag != "out_dir" and not is_same_command:
            say(f"note: --{place.flag} {place.path} has no effect, since {start.path} comes first")
    script = metrics.hash_of_script(cfg.__module__)
    if start.meta and start.meta.get("script", script) != script:
        say(f"note: the script differs from the one that wrote {start.path}")
    changes = effects.changes(cfg, then, all_given=resumes)
    if changes:
        say(f"note: unlike in the run of {start.path}, {changes}")


def find_checkpoint(path: str, weights_only: bool = False) -> tuple[str, dict[str, Any]] | None:
    """(folder, meta.json) of the newest undamaged checkpoint that `path` holds or is. The ranks share the hashing."""

    def verify_together(folder: str) -> dict[str, Any]:
        outcome = _outcome_of(lambda: checkpoints.verify(folder, weights_only, rank(), world_size()))
        _raise_any(gather([outcome] if isinstance(outcome, UserError) else []))
        return outcome

    folders = on_rank_0(lambda: checkpoints.committed(path))
    return checkpoints.newest_sound(folders, path, verify_together, weights_only)


def _outcome_of(work: Callable[[], Any]) -> Any:
    """Its result or its UserError, to be told to other ranks."""
    try:
        return work()
    except UserError as error:
        return error


def _raise_any(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


class Checkpointer:
    """Saves and restores a run: whatever requires a gradient, wherever it hangs, and the state of every optimizer.

    `also` names further tensors of the model. The checkpoints of multiples of `milestone` are never pruned.
    `intervals` are the updates between saves, where --save_every does not say it all.
    """

    def __init__(
        self,
        cfg: AnyConfig,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        identity: Mapping[str, Any],
        also: Iterable[str] = (),
        milestone: int = 0,
        intervals: Sequence[int | None] = (),
    ) -> None:
        _require_one_optimizer_each(model, optimizers)
        self.cfg = cfg
        self.model = model
        self.optimizers = optimizers
        self.identity = identity
        self.milestone = milestone
        self.names = {*trained(model), *also}
        for name, norm in _batch_norms(model).items():
            if norm.training:  # its statistics are learnt too
                self.names.update(norm.state_dict(prefix=f"{name}."))
        self._folder = ""
        for optimizer in optimizers[1:]:
            groups = optimizer.param_groups
            size = sum(p.numel() for group in groups for p in group["params"])
            say(f"{type(optimizer).__name__} takes {size:,} parameters, at a peak rate of {groups[0]['lr']:g}")
        size = disk.checkpoint_bytes(model, optimizers, self.names)
        saves = (cfg.steps, intervals or [cfg.save_every], cfg.keep_checkpoints, milestone)
        on_rank_0(lambda: disk.warn_if_short(cfg.out_dir, size, *saves))

    @property
    def folder(self) -> str:
        """That of the latest checkpoint. Rank 0 gets it once it is committed, and so may read it."""
        _join_saves()
        return self._folder

    def restore(self, start: Start, judged_by: Any = None) -> Progress:
        """The optimizers' state and the place in the run, if `start` is a checkpoint to resume. The model is loaded.

        A recipe that keeps its best weights gives, as `judged_by`, JSON values that identify its validation data.
        """
        if not (start.resume and start.meta):
            return Progress(judged_by=judged_by)
        now = _class_names(self.optimizers)
        then = start.meta.get("optimizers", now)
        if sorted(then) != sorted(now):
            raise UserError(
                f"{start.path} was trained with {' and '.join(then)}, and the script now has {' and '.join(now)}.\n"
                "Start a new run with another --out_dir (and --init to keep the weights)"
            )
        load_optimizer(self.optimizers, self.model, checkpoints.listed(start.path, "optimizer").items())
        say(f"resuming from {start.path} after update {start.meta['step']}")
        progress = Progress(**start.meta["progress"])
        if judged_by is None or progress.step >= self.cfg.steps:  # no new score will be compared with the best one
            return progress
        if progress.best is not None and progress.judged_by not in (None, judged_by):
            say("the validation data has changed, so the best weights are chosen anew")
            on_rank_0(lambda: folders.set_aside(self.cfg.out_dir, ["best"]))
            progress.best = None
        progress.judged_by = judged_by
        return progress

    def save(self, progress: Progress, log: Log) -> None:
        """Training goes on while the files are written. At a stop and at the end, this waits for the commit."""
        log.flush()
        self._folder = self._save(progress, self.optimizers, self.milestone)

    def save_best(self, progress: Progress, score: float) -> None:
        """Replace <out_dir>/best by the present weights."""
        progress.best = score
        self._save(progress, None, 0)

    def _save(self, progress: Progress, optimizers: Sequence[Optimizer] | None, milestone: int) -> str:
        what = (self.cfg, self.model, self.names, optimizers, progress, self.identity, milestone)
        if progress.stopping or progress.step >= self.cfg.steps:
            return save_checkpoint(*what)
        follows_best = optimizers and [(save.step, save.is_best) for save in _saves] == [(progress.step, True)]
        if not follows_best:  # or copies of the weights would pile up
            wait_for_saves()
        save = _Save(*what)
        save.in_background()
        return save.folder


def _class_names(optimizers: Sequence[Optimizer]) -> list[str]:
    return [type(optimizer).__name__ for optimizer in optimizers]


def _require_one_optimizer_each(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    holders = Counter(p for group in groups for p in group["params"])
    if not holders.keys() <= set(model.parameters()):
        raise UserError(
            "an optimizer holds a weight that is not the model's, and would not be saved. "
            "Make it an attribute of the model, and take the optimizers' weights after common.parallelize"
        )
    in_none = [name for name, p in trained(model).items() if holders[p] == 0]
    in_several = [name for name, p in trained(model).items() if holders[p] > 1]
    if in_none:
        raise UserError(
            f"no optimizer has {some(in_none, 3)}, which would never change. "
            "Give each to one of `optimizers` in train(), or freeze it with requires_grad_(False)"
        )
    if in_several:
        raise UserError(
            f"two optimizers have {some(in_several, 3)}, which would be stepped twice. "
            "Take each out of one, as with make_optimizer(model, cfg, leave_out=weights)"
        )


def whole_tensor(tensor: Any) -> Tensor:
    """The tensor itself or, if FSDP has sharded it, the rows of all ranks, each of which must call this.

    Not `full_tensor()`: its coalesced all-gather makes gloo's two threads race over a string, and corrupt the heap.
    """
    if not hasattr(tensor, "device_mesh"):
        return torch.as_tensor(tensor)
    mesh = tensor.device_mesh
    local = tensor.detach().to_local()
    rows_each = math.ceil(len(tensor) / mesh.size(-1))
    shards = local.new_empty(mesh.size(-1), rows_each, *tensor.shape[1:])
    mine = torch.zeros_like(shards[0])
    mine[: len(local)] = local  # the last ranks may hold fewer rows
    dist.all_gather(list(shards), mine, mesh.get_group(mesh.ndim - 1))
    return shards.flatten(0, 1)[: len(tensor)]


def _as_list(optimizer: Optimizer | Sequence[Optimizer]) -> Sequence[Optimizer]:
    return [optimizer] if isinstance(optimizer, Optimizer) else optimizer


def _optimizer_state(optimizers: Sequence[Optimizer], model: nn.Module) -> dict[str, Any]:
    """Under the keys `<parameter>/<field>`."""
    state_of = {p: state for optimizer in optimizers for p, state in optimizer.state.items()}
    named = {}
    for name, p in model.named_parameters():
        for field, value in sorted(state_of.get(p, {}).items()):
            if value is not None:
                named[f"{name}/{field}"] = value
    return named


def save_checkpoint(
    cfg: AnyConfig,
    model: nn.Module,
    names: Iterable[str],
    optimizer: Optimizer | Sequence[Optimizer] | dict[str, Tensor] | None,
    progress: Progress,
    identity: Mapping[str, Any],
    milestone: int = 0,
) -> str:
    """Save the model's tensors `names` and the optimizers, then prune, sparing multiples of `milestone`.

    Every rank calls this and writes its share. It returns the folder once that is committed.
    An optimizer that is not torch's is given as its named tensors. Without any, these are the best weights so far,
    and they replace those in <out_dir>/best.
    """
    wait_for_saves()
    save = _Save(cfg, model, names, optimizer, progress, identity, milestone)
    outcomes = gather([save.write(save.share)])
    on_rank_0(lambda: save.commit(outcomes))
    return save.folder


def _my_rows(tensor: Any) -> range:
    """Those that FSDP gives this rank. The last ranks may get fewer than the others, or none."""
    mesh = tensor.device_mesh
    rows_each = math.ceil(len(tensor) / mesh.size(-1))
    first = min(len(tensor), rows_each * mesh.get_coordinate()[-1])
    return range(first, min(len(tensor), first + rows_each))


def _my_share(tensors: Mapping[str, Any], of_rank_0: Container[str], near: Container[int]) -> dict[str, Tensor]:
    """What this rank is to write. Ranks that hold the same rows take turns, so that each has about as much.

    The tensors `of_rank_0` may differ between the ranks. Ranks that are not `near` write only what no other holds.
    """
    loads: dict[tuple[int, ...], dict[int, int]] = {}  # for each set of ranks with the same rows: their values so far
    share = {}
    for key, tensor in sorted(tensors.items(), key=lambda item: (-item[1].numel(), item[0])):
        if hasattr(tensor, "device_mesh"):
            mesh = tensor.device_mesh
            holders = tuple(mesh.mesh[..., mesh.get_coordinate()[-1]].flatten().tolist())
            rows = _my_rows(tensor)
            if not rows:
                continue
            key, tensor = checkpoints.key_of_rows(key, rows), tensor.detach().to_local()
        else:
            holders = (0,) if key in of_rank_0 else tuple(range(world_size()))
        if holders not in loads:
            loads[holders] = dict.fromkeys([holder for holder in holders if holder in near] or holders, 0)
        load = loads[holders]
        writer = min(load, key=load.__getitem__)
        load[writer] += tensor.numel()
        if writer == rank():
            share[key] = tensor
    return share


class _Save:
    """One checkpoint on its way: every rank writes its share, and rank 0 commits when it has heard from all."""

    numbers: ClassVar[Iterator[int]] = itertools.count()

    def __init__(
        self,
        cfg: AnyConfig,
        model: nn.Module,
        names: Iterable[str],
        optimizer: Optimizer | Sequence[Optimizer] | dict[str, Tensor] | None,
        progress: Progress,
        identity: Mapping[str, Any],
        milestone: int,
    ) -> None:
        self.step = progress.step
        self.is_best = not optimizer
        self.run = files.join(cfg.out_dir, "best") if self.is_best else cfg.out_dir
        self.folder = checkpoints.folder_for(self.run, self.step)
        self.keep = 1 if self.is_best else cfg.keep_checkpoints
        self.milestone = milestone
        self.may_prune = not progress.failures  # while updates fail, the older checkpoints may be the only good ones
        self.error: Exception | None = None  # of a save in the background
        self.patience = files.timeout_seconds()  # of rank 0, for the other ranks' shares after it has written its own
        self.meta = {
            "step": progress.step,
            "progress": dataclasses.asdict(progress),
            "identity": dict(identity),
            "config": fields.as_json(cfg),
            "cache": str(files.cache_dir()),
            "script": metrics.hash_of_script(cfg.__module__),
        }
        if optimizer is None or isinstance(optimizer, dict):
            moments = optimizer or {}
            of_rank_0 = set(moments)
        else:
            moments = _optimizer_state(_as_list(optimizer), model)
            of_rank_0 = set()
            self.meta["optimizers"] = _class_names(_as_list(optimizer))
        moments = {
            key: value if isinstance(value, Tensor) else torch.as_tensor(value) for key, value in moments.items()
        }
        state = model.state_dict()
        buffers = state.keys() - dict(model.named_parameters()).keys()  # such as each rank's BatchNorm statistics

        with _losing_nothing():
            on_rank_0(lambda: checkpoints.begin(self.folder))
        sees_folder = not files.is_local(self.folder) or files.is_dir(self.folder)  # machines may share no disk
        near = set(gather([rank()] if sees_folder else []))
        groups = {
            "model": _my_share({name: state[name] for name in names}, buffers, near).items(),
            "optimizer": _my_share(moments, of_rank_0, near).items(),
        }
        self.share = checkpoints.packed(groups, rank())

    def write(self, share: Iterable[tuple[str, memoryview]]) -> Any:
        """This rank's outcome: the hashes of its files, or an error."""
        return _outcome_of(lambda: checkpoints.write_share(self.folder, share))

    def commit(self, outcomes: Sequence[Any]) -> None:
        """On rank 0, with every rank's outcome."""
        with _losing_nothing():
            try:
                _raise_any(outcomes)
                hashes = {name: digest for theirs in outcomes for name, digest in theirs.items()}
                checkpoints.commit(self.folder, hashes, self.meta)
            except UserError:
                with suppress(UserError, OSError):
                    if not checkpoints.is_committed(self.folder):
                        checkpoints.remove(self.folder)
                raise
            if self.may_prune:
                checkpoints.prune(self.run, self.step, self.keep, self.milestone)
            if self.is_best:  # a start that was killed may have left best weights of a later step
                checkpoints.remove_later(self.run, self.step)

    def in_background(self) -> None:
        """Copy this rank's share, and leave the rest to a thread."""
        self.key = f"save/{next(self.numbers)}"
        self.thread = threading.Thread(target=self._finish, args=(list(self.share), list(_saves)), daemon=True)
        self.thread.start()
        _saves.append(self)

    def _finish(self, share: list[tuple[str, memoryview]], earlier: list[_Save]) -> None:
        try:
            try:
                outcome = self.write(share)
            except Exception as error:  # or rank 0 would wait for this rank in vain
                outcome = UserError(f"cannot write {self.folder}: {first_line(error)}")
            share.clear()
            outcomes = self._to_rank_0(outcome)
            for save in earlier:  # a checkpoint's `progress.best` must not be ahead of the weights in best/
                save.thread.join()
                outcomes.append(save.error)
            if rank() == 0:
                self.commit([outcome for outcome in outcomes if outcome is not None])
        except Exception as error:
            self.error = error

    def _to_rank_0(self, outcome: Any) -> list[Any]:
        """Through the store at which the ranks met, since a thread's collective would cross those of training."""
        if world_size() == 1:
            return [outcome]
        store = dist.distributed_c10d._get_default_store()
        store.set(f"{self.key}/{rank()}", json.dumps(outcome, default=str))  # an error as its text
        store.add(self.key, 1)
        if rank() > 0:
            return []
        since = time.monotonic()
        while store.add(self.key, 0) < world_size():
            if time.monotonic() > since + self.patience:
                raise UserError(f"not every rank has written its share of {self.folder}")
            time.sleep(0.02)
        keys = [f"{self.key}/{other}" for other in range(world_size())]
        outcomes = [json.loads(store.get(key)) for key in keys]
        for key in [self.key, *keys]:
            store.delete_key(key)
        return [UserError(theirs) if isinstance(theirs, str) else theirs for theirs in outcomes]


_saves: list[_Save] = []  # those begun in the background since the ranks last waited for them


@contextmanager
def _losing_nothing() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        remark = "; earlier checkpoints are intact"
        raise UserError(str(error).replace(remark, "") + remark) from None


def _join_saves() -> None:
    for save in _saves:
        save.thread.join()


def _check_saves() -> None:
    """Raise the error of a save that has failed in the background, on every rank."""
    if _saves:
        on_rank_0(lambda: _raise_any(save.error for save in _saves))


def wait_for_saves() -> None:
    """Return once every checkpoint that was begun is committed. Every rank calls this."""
    if not _saves:
        return
    if rank() > 0:
        _join_saves()
    gather([])  # unlike rank 0's thread, a collective notices at once that a rank has died
    _join_saves()
    _check_saves()
    _saves.clear()


def _end_saves(cause: type[BaseException] | None) -> None:
    """After the loop. A save outlives an error of training, though other ranks may be gone; a second Ctrl-C ends it."""
    if cause is None:
        return wait_for_saves()
    for save in _saves:
        save.patience = 60
    if issubclass(cause, Exception):
        _join_saves()
    _saves.clear()


def load_optimizer(
    optimizer: Optimizer | Sequence[Optimizer], model: nn.Module, state: Iterable[tuple[str, Tensor | Stored]]
) -> None:
    """Restore moments named `<parameter>/<field>`, whatever the world size that saved them.

    Of those that are still in their files, a rank reads only its rows.
    """
    parameters: dict[str, Any] = dict(model.named_parameters())
    owner_of = {p: owner for owner in _as_list(optimizer) for group in owner.param_groups for p in group["params"]}
    for key, value in state:
        name, _, field = key.rpartition("/")
        p = parameters[name]
        if p not in owner_of:  # it has been frozen since
            continue
        if value.shape and hasattr(p, "device_mesh"):
            moment = _sharded_like(p, value)
        else:
            moment = value.whole() if isinstance(value, Stored) else value.clone()
            if moment.ndim or owner_of[p].defaults.get("fused"):  # only fused optimizers count steps on the device
                moment = moment.to(p.device)
        owner_of[p].state[p][field] = moment


def _sharded_like(p: Any, value: Tensor | Stored) -> Tensor:
    from torch.distributed.tensor import DTensor

    rows = _my_rows(p)
    local = value.rows(rows.start, rows.stop) if isinstance(value, Stored) else value[rows.start : rows.stop].clone()
    whole = torch.empty(value.shape, device="meta")
    return DTensor.from_local(local.contiguous(), p.device_mesh, p.placements, shape=whole.shape, stride=whole.stride())


# ---------------------------------------------------------------------------------------------------------------------
# Logging


MAX_EMPTY_UPDATES = 20  # a run whose first updates all lack a gradient ends after so many


def _brief(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{key} {value:.4g}" for key, value in row.items())


def finish(out_dir: str, step: int) -> None:
    StopRequest.final_scoring = None  # another stage may follow
    on_rank_0(lambda: files.write_bytes(files.join(out_dir, "DONE"), f"{step}\n".encode()))
    say(f"done after {step} updates; results are in {out_dir}")


class Log:
    """A training run's meters, progress bar and records. Every rank makes the same calls, and rank 0 writes.

    `old_names` gives the original's keys for a row; wandb and TensorBoard get them too.
    """

    def __init__(
        self, cfg: AnyConfig, progress: Progress, old_names: Callable[[dict[str, Any]], dict[str, Any]] = dict
    ) -> None:
        from tqdm import tqdm

        self.cfg = cfg
        self.progress = progress
        self.old_names = old_names
        self.named: set[str] = set()  # corrupt samples already reported by this rank
        self.warned_of_cuts = False
        self.has_learnt = progress.step >= MAX_EMPTY_UPDATES
        self.drawn_at = time.monotonic()
        on_rank_0(self._open)
        progress.stopping = False
        hidden = not has_terminal()
        self.bar = tqdm(total=cfg.steps, initial=progress.step, disable=hidden, dynamic_ncols=True, unit="update")
        self.pace = Pace(cfg, _device, progress.step)
        self._restart_meters()

    def _open(self) -> None:
        cfg = self.cfg
        config = fields.as_json(cfg)
        if not checkpoints.committed(cfg.out_dir):
            folders.clear_for_new_run(cfg.out_dir)
        has_updates_left = self.progress.step < cfg.steps
        if has_updates_left or not folders.recorded_config(cfg.out_dir):
            metrics.write_config(cfg.out_dir, {**config, "world_size": world_size()})
        if has_updates_left:
            files.remove(files.join(cfg.out_dir, "DONE"))
        else:
            say(f"all {cfg.steps} updates have been made. To train on, raise --steps; for a new run, change --out_dir")
        if has_updates_left and (getattr(cfg, "warmup_steps", None) or 0) >= cfg.steps:
            say(f"warning: the run ends within its warm-up of {cfg.warmup_steps:g} updates; lower --warmup_steps")
        if has_updates_left and (getattr(cfg, "eval_every", None) or 0) > cfg.steps:
            say(f"note: --eval_every {cfg.eval_every} is more than the run's {cfg.steps} updates")
        if self.progress.stopping:  # that request has been honoured
            files.remove(files.join(cfg.out_dir, "STOP"))
        effects.note_used(type(cfg), *metrics.flags_used(config))
        self.records = metrics.Records(config, self.progress.step, say)

    def _restart_meters(self) -> None:
        self.first_step = self.progress.step
        self.first_sample = self.progress.counts.get("samples", 0)
        self.seconds = {"step_time": 0.0, "data_time": 0.0}

    @contextmanager
    def timing(self, meter: str) -> Iterator[None]:
        """Adds to "step_time", a whole update, or to "data_time", the part of it spent waiting for batches."""
        start = time.perf_counter()
        yield
        self.seconds[meter] += time.perf_counter() - start

    def wait_for(self, updates: Iterator[T]) -> T:
        """The next update's batches. Its time runs from here to `end_update`."""
        self.began_at = time.perf_counter()
        self.began_step = self.progress.step
        batches = next(updates)
        self.waited = time.perf_counter() - self.began_at
        self.seconds["data_time"] += self.waited
        self.pace.begin_update(self.began_step)
        return batches

    def end_update(self, tallies: Sequence[Tally], max_corrupt_rate: float = 1.0) -> None:
        seconds = time.perf_counter() - self.began_at
        self.seconds["step_time"] += seconds
        self.pace.end_update(self.began_step, seconds, self.waited, tallies)
        self.check_data(tallies, max_corrupt_rate)

    def check_data(self, tallies: Sequence[Tally], max_corrupt_rate: float = 1.0) -> None:
        """Name the first few corrupt samples, warn once about cut rows, and stop if too much is corrupt."""
        for note in (note for tally in tallies for note in tally.notes):
            if len(self.named) < 5 and note not in self.named:
                self.named.add(note)
                self.bar.write(f"warning: replaced a corrupt sample ({note})")
        if self.progress.counts["cut_rows"] and not self.warned_of_cuts:
            self.warned_of_cuts = True
            cut = gather([tally.cut for tally in tallies if tally.cut])
            example = f", such as {cut[0]}" if cut else ""
            advice = f"metrics.jsonl counts them as cut_rows; raise {self._limits()} to keep them whole"
            say(f"warning: rows longer than the token limit are cut{example}. {advice}")
        check_corruption(self.progress.counts, max_corrupt_rate)

    def _limits(self) -> str:
        return fields.stated(self.cfg, "Length", among=effects.read(type(self.cfg))) or "the token limit"

    def _require_gradients(self, row: Mapping[str, float]) -> None:
        """Stop a run that, from its start, has had nothing to learn from."""
        self.has_learnt = self.has_learnt or row.get("grad_norm") != 0
        if not self.has_learnt and self.progress.step >= min(self.cfg.steps, MAX_EMPTY_UPDATES):
            cause = "the data has no targets, or every loss term has the weight 0"
            if self.progress.counts["cut_rows"]:
                cause = f"the rows are cut before their first target. Raise {self._limits()}"
            raise UserError(f"no update has had a gradient, so nothing can be learnt: {cause}")

    def step(self, row: Mapping[str, float], validation: Mapping[str, float]) -> None:
        """Call after every update. A row is written when one is due, and whenever there is a validation."""
        self._require_gradients(row)
        step = self.progress.step
        counts = self.progress.counts
        speed = (counts["samples"] - self.first_sample) / self.seconds["step_time"]
        self.bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed:.1f} samples/s", refresh=False)
        self.bar.update()
        self.pace.end_step(step)
        if not is_due(step, self.cfg.log_every, self.cfg.steps) and not validation:
            return

        times = {meter: seconds / (step - self.first_step) for meter, seconds in self.seconds.items()}
        val = {key if key.startswith("val_") else f"val_{key}": value for key, value in validation.items()}
        full = {"step": step, **row, **times, "samples_per_s": speed, **self._load(times["step_time"]), **counts, **val}
        self._restart_meters()
        if self.bar.disable:
            left = timedelta(seconds=round(times["step_time"] * (self.cfg.steps - step)))
            say(f"step {step}/{self.cfg.steps}  {_brief(row)}  {speed:.1f} samples/s  {left} left")
        if validation:
            say(f"step {step}  {_brief(val)}")
            on_rank_0(lambda: metrics.write_evaluation(self.cfg.out_dir, {"step": step, **validation}))
        on_rank_0(lambda: self.records.add(full, self.old_names(full)))
        _check_saves()

    def _load(self, step_time: float) -> dict[str, float]:
        """A device's mean TFLOP/s, their share of its peak if that is known, and the most bytes that any has held."""
        by_rank = gather([(self.pace.flops(), meters.peak_memory(_device))])
        tflops = sum(flops for flops, _ in by_rank) / len(by_rank) / step_time / 1e12
        peak = meters.peak_tflops(_device, self.cfg.precision)
        load = {"tflops": tflops} if tflops else {}
        if tflops and peak:
            load["mfu"] = tflops / peak
        return {**load, "peak_memory": max(memory for _, memory in by_rank)}

    def flush(self) -> None:
        """Call before each checkpoint, so that the run's folder has every row up to it."""
        are_curves_due = time.monotonic() > self.drawn_at + 30 or self.progress.step == self.cfg.steps  # they are slow
        if are_curves_due:
            self.drawn_at = time.monotonic()
        draw = are_curves_due and not self.progress.stopping  # a stop leaves no time
        on_rank_0(lambda: self.records.flush(draw))

    def __enter__(self) -> Log:
        return self

    def __exit__(self, cause: type[BaseException] | None, *_: object) -> None:
        self.bar.close()
        self.pace.close()
        if rank() == 0:
            self.records.close()
        _end_saves(cause)


former.keep_names(__name__, "common")
