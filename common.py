"""What must be right in every recipe. The loops call these functions; nothing here calls a loop back.

Sections: flags, processes, parallelism and precision, loading, the update, checkpoints, logging.
This file also runs on Python 3.8 with torch 2.0.1, so anything newer is imported where it is used.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import difflib
import functools
import hashlib
import inspect
import json
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    from data.batching.order import Tally, check_corruption, generator
    from data.errors import UserError, blame, some
    from data.formats import files, text
    from data.run import checkpoints, locks, metrics
else:  # installed as nanorecipes
    from .data.batching.order import Tally, check_corruption, generator
    from .data.errors import UserError, blame, some
    from .data.formats import files, text
    from .data.run import checkpoints, locks, metrics

T = TypeVar("T")

# ---------------------------------------------------------------------------------------------------------------------
# Flags

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
PRECISION_NAMES = {"amp": "fp16", "amp_fp16": "fp16", "amp_bf16": "bf16", "amp_bfloat16": "bf16"}
# How one start of a script runs, as opposed to what the run is. Never taken over from a checkpoint.
PER_START = """mode out_dir config init init_partial offline device precision parallel zero2 compile wandb
    tensorboard""".split()


@dataclasses.dataclass
class OldFlag:
    """A flag of the original script that is not a field of the config."""

    field: str = ""  # the field that it sets
    value: Any = None  # for a switch: the value that the field gets
    kind: str = "bool"  # without a field: the type of its value, written as an annotation
    notice: str = ""  # without a field: why it has no effect. With neither, the recipe finds it among the settings
    refusal: str = ""  # without a field: what to use instead


def no_effect(names: str, notice: str, kind: str = "str") -> dict[str, OldFlag]:
    """Old flags, between spaces, that are accepted with a notice."""
    return {name: OldFlag(kind=kind, notice=notice) for name in names.split()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def _choices(literal: str) -> list[str]:
    return re.findall(r"'([^']*)'", literal.replace('"', "'"))


def _convert(value: Any, kind: str, name: str) -> Any:
    """A flag's or YAML key's value as the field's annotation asks; annotations are read as text, never evaluated."""
    if kind.endswith(" | None"):
        return None if str(value).lower() in ("none", "auto") else _convert(value, kind[:-7], name)
    if kind.startswith("list["):
        return [_convert(v, kind[5:-1], name) for v in (value if isinstance(value, list) else [value])]
    word = "" if value is None else str(value)
    if kind.startswith("Literal["):
        choices = _choices(kind)
        word = word if word in choices else PRECISION_NAMES.get(word, word)
        if word not in choices:
            raise UserError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
        return word
    with suppress(ValueError, KeyError, OverflowError):
        if kind == "bool":
            return SWITCH_WORDS[word.strip().lower()]
        if kind == "float" and math.isfinite(float(word)):
            return float(word)
        if kind == "int" and float(word).is_integer():
            return int(word) if word.isdigit() else int(float(word))
        if kind in ("str", "bool|str") and not isinstance(value, (list, dict)):
            return word
    wanted = {"bool": "true or false", "int": "a whole number", "float": "a number"}.get(kind, "text")
    raise UserError(f"{name} must be {wanted}, not {value!r}")


def _suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"did you mean {prefix}{close[0]}?" if close else "see --help"


def typed_flags(config: type, old: Mapping[str, OldFlag], given: Mapping[str, Any], file: str = "") -> dict[str, Any]:
    """Flags or YAML keys, under new or old names, as typed values of fields."""
    settings, kinds = {}, config.__annotations__
    for key, value in given.items():
        name = str(key).replace("-", "_")
        label = f"{file}: {key}" if file else f"--{key}"
        flag = OldFlag(name) if name in kinds else old.get(name)
        if flag is None:
            raise UserError(f"{label} is not a setting; {_suggest(name, [*kinds, *old])}")
        if flag.refusal:
            raise UserError(f"{label} is not supported; {flag.refusal}")
        if flag.notice:
            say(f"{label} has no effect: {flag.notice}")
        elif not flag.field:
            settings[name] = _convert(value, flag.kind, label)
        elif flag.value is None:
            settings[flag.field] = _convert(value, kinds[flag.field], label)
        elif _convert(value, "bool", label):
            settings[flag.field] = flag.value
    return settings


def field_comments(config: type) -> dict[str, str]:
    return dict(re.findall(r"^ +(\w+): .*?  # (.*)$", inspect.getsource(config), re.MULTILINE))


def _build_parser(config: type, presets: Iterable[str], old: Mapping[str, OldFlag], about: str | None) -> _Parser:
    """A parser that only collects words: `_convert` types them, for flags and YAML alike."""
    parser = _Parser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    parser.usage = "%(prog)s [--flag value ...]"
    parser.epilog = f"presets: {', '.join(presets)}\nA switch turns off as --flag=false."

    def add(name: str, kind: str, usage: str) -> None:
        shape = "{" + ",".join(_choices(kind)) + "}" if kind.startswith("Literal") else kind.split()[0]
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": shape}
        if shape in ("bool", "bool|str"):  # the latter: a switch that may be given a value instead
            options.update(nargs="?", const="true")
        elif shape.startswith("list["):
            options.update(nargs="*", metavar=shape[5:-1])
        parser.add_argument(f"--{name}", help=usage.replace("%", "%%"), **options)
        if "_" in name:
            parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)

    kinds, comments = config.__annotations__, field_comments(config)
    for name, default in vars(config()).items():
        add(name, kinds[name], comments.get(name, "") + ("" if default in ("", None, []) else f" (default: {default})"))
    for name, flag in old.items():
        kind = kinds[flag.field] if flag.field and flag.value is None else flag.kind
        alias = f"the same as --{flag.field} {flag.value or ''}" if flag.field else "as in the original"
        add(name, kind, flag.notice or flag.refusal or alias)
    return parser


def parse_flags(
    config: type,
    presets: Iterable[str],
    old: Mapping[str, OldFlag],
    argv: Sequence[str] | None,
    about: str | None,
    read_config: Callable[[str], Mapping[str, Any]] = text.read_yaml,
) -> dict[str, Any]:
    """The fields that the user set, in a YAML file or, winning over it, by flags. A field's comment is its help."""
    kinds = config.__annotations__
    given, unknown = _build_parser(config, presets, old, about).parse_known_args(argv)
    if unknown:
        word = unknown[0].split("=")[0]
        raise UserError(f"{word} is not a flag; {_suggest(word.lstrip('-'), [*kinds, *old], '--')}")
    flags = typed_flags(config, old, vars(given))
    if flags.get("config"):
        with blame("config"):
            flags = {**typed_flags(config, old, read_config(flags["config"]), flags["config"]), **flags}
    if flags.get("preset") and flags["preset"] not in presets:
        raise UserError(f"--preset cannot be {flags['preset']!r}; choose from {', '.join(presets)}")
    if flags.get("device", "").isdigit():
        say(f"--device {flags.pop('device')} has no effect: each process takes the device of its local rank")
    return flags


def stored_config(path: str | None) -> dict[str, Any]:
    """The flags of the newest checkpoint in a run's folder; empty if there is none."""
    for folder in checkpoints.committed(path) if path else []:
        with suppress(checkpoints.Damaged):
            meta = checkpoints.read_meta(folder)
            then, now = (json.dumps(f"{cache}/")[:-1] for cache in (meta["cache"], files.cache_dir()))
            return json.loads(json.dumps(meta["config"]).replace(then, now))  # a demo's files live in the cache
    return {}


def resolve_config(
    config: type[T],
    presets: Mapping[str, Mapping[str, Any]],
    given: Mapping[str, Any],
    name: str,
    inputs: Sequence[str],
    model: Sequence[str],
    per_start: Sequence[str],
    beneath: Callable[[bool], Mapping[str, Any]] = lambda has_checkpoint: {},
) -> T:
    """Defaults < preset < `given`, with what a checkpoint stored in between.

    Training takes only the `model` flags from a checkpoint, and below the preset. The other modes take all, as does a
    command that names nothing but its folder. One that names no checkpoint and none of `inputs` is the demo.
    `per_start` adds the recipe's own flags to PER_START. `beneath(has_checkpoint)` replaces some of the defaults.
    """
    known = set(vars(config())) - {*PER_START, *per_start}
    sources = ("init", "resume_from_checkpoint")
    preset, out_dir = given.get("preset", ""), given.get("out_dir", "")
    bare = not any(given.get(flag) for flag in ("preset", "config", *sources, *inputs))
    if bare and not stored_config(out_dir):
        say("no preset, config, data or checkpoint was named: running --preset demo")
        preset, bare = "demo", False
    out_dir = out_dir or f"runs/{name}-{preset or 'custom'}"
    with blame("out_dir"):
        files.require_writable(out_dir)
    paths = [out_dir, *(given.get(flag) for flag in reversed(sources))]
    stored: dict[str, Any] = next(filter(None, map(stored_config, paths)), {})
    stored = {flag: value for flag, value in stored.items() if flag in known}
    defaults = {"preset": preset, **presets[preset]} if preset else {}
    if bare or given.get("mode", "train") != "train":
        settings = {**defaults, **stored}
    else:
        settings = {**{flag: stored[flag] for flag in model if flag in stored}, **defaults}
    return config(**{**beneath(bool(stored)), **settings, **given, "out_dir": out_dir})


def require_at_least(cfg: Any, least: float, *names: str) -> None:
    for name in names:
        if getattr(cfg, name) is not None and getattr(cfg, name) < least:
            raise UserError(f"--{name} must be at least {least}, not {getattr(cfg, name)}")


def require_shares(cfg: Any, *names: str) -> None:
    for name in names:
        if not 0 <= (getattr(cfg, name) or 0) <= 1:
            raise UserError(f"--{name} must be between 0 and 1, not {getattr(cfg, name)}")


# ---------------------------------------------------------------------------------------------------------------------
# Processes

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
LAUNCHERS = [  # the variables that hold rank, world size and local rank
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # under srun; a batch script itself is one process
]


def _launch() -> tuple[int, int, int]:
    for rank_name, size_name, local_name in LAUNCHERS:
        if rank_name in os.environ and size_name in os.environ:
            return int(os.environ[rank_name]), int(os.environ[size_name]), int(os.environ.get(local_name, 0))
    return 0, 1, 0


def rank() -> int:
    return _launch()[0]


def world_size() -> int:
    return _launch()[1]


def say(message: str) -> None:
    """Print on rank 0, above the progress bar."""
    if rank() == 0:
        from tqdm import tqdm

        encoding = sys.stdout.encoding or "utf-8"  # a batch job's locale may be ASCII
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A passing progress bar for slow work, on rank 0's terminal."""
    from tqdm import tqdm

    return tqdm(items, label, total, leave=False, delay=2, disable=rank() > 0 or not sys.stderr.isatty())


def _pick_device(name: str, index: int) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind, _, number = (next(filter(present.get, present)) if name == "auto" else name).partition(":")
    if not present.get(kind) or not (number or "0").isdigit():
        raise UserError(f"--device {name} is not available here; choose from {', '.join(filter(present.get, present))}")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number) if number else index if torch.cuda.device_count() > 1 or "LOCAL_RANK" in os.environ else 0
    if index >= torch.cuda.device_count():
        raise UserError(
            f"GPU {index} is asked for, but {torch.cuda.device_count()} are visible; start one process each"
        )
    torch.cuda.set_device(index)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    return torch.device("cuda", index)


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
    device = _pick_device(device_name, _launch()[2] if pin else 0)
    if device.type == "cpu":
        keep_freed_memory()
    if world_size() == 1:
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
    dist.init_process_group(backend, url, timedelta(minutes=30), world_size(), rank())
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

    def __init__(self, out_dir: str, listen: bool = True) -> None:
        self.file, self.signals = files.join(out_dir, "STOP"), STOP_SIGNALS if listen else ()
        self.signalled_at: float | None = None
        self.looked_at, self.file_seen = -math.inf, False

    def __enter__(self) -> StopRequest:
        self.handlers = {number: signal.signal(number, self._note) for number in self.signals}
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Give the signals their usual meaning back, once there is nothing left to save."""
        if self.signalled_at is None:  # otherwise keep them: a launcher may send its signal twice
            for number, handler in self.handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self.signalled_at is None:
            self.signalled_at = time.monotonic()
            if number == signal.SIGINT and rank() == 0:
                os.write(2, b"\nsaving after this update; press Ctrl-C again to quit without saving\n")
        elif number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:
            raise SystemExit(130)

    def pending(self) -> bool:
        """This rank's view. `update` combines the views."""
        if rank() == 0 and (files.is_local(self.file) or time.monotonic() > self.looked_at + 10):
            self.looked_at, self.file_seen = time.monotonic(), files.exists(self.file)
        asked_by_launcher = os.path.exists(os.environ.get("NANORECIPES_STOP_FILE", ""))
        return self.file_seen or asked_by_launcher or self.signalled_at is not None


def stopped(step: int, checkpoint_folder: str) -> None:
    """Tell the user, and a launcher that asks, that the run has more to do."""
    say(f"stopped after update {step}; the same command goes on from {checkpoint_folder}")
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

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_precision(name: str, device: torch.device) -> Any:
    native_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return name if name != "auto" else "bf16" if native_bf16 else "fp32"


def autocast(precision: str, device: torch.device) -> Any:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def parallelize(model: nn.Module, blocks: Sequence[nn.Module], cfg: Any, device: torch.device) -> nn.Module:
    """Move the model to the device and return what the loop calls. Build the optimizer afterwards.

    `blocks` are its repeated layers, the unit of sharding, recomputation and compilation. Parameter names stay as
    they are. Every rank must have built the same weights, and must run every block in every forward pass.
    """
    for block in blocks:
        for p in block.parameters():
            if not p.requires_grad and p.ndim > 1:  # autocast would cast these at every use
                p.data = p.data.to(DTYPES[cfg.precision])
        if cfg.compile:
            block.forward = torch.compile(block.forward, dynamic=True)  # type: ignore[method-assign]
        if cfg.gradient_checkpointing:
            block.forward = functools.partial(_recompute, block.forward)  # type: ignore[method-assign]
    if not (dist.is_available() and dist.is_initialized()):
        return model.to(device)
    if cfg.parallel == "ddp":
        wrapper = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
        if device.type == "cpu" and world_size() > 2:
            wrapper.register_comm_hook(None, _average_in_rank_order)
        return wrapper

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if cfg.parallel == "hybrid":  # shard within each node, replicate across nodes
        nodes = gather([_launch()[2]]).count(0)
        mesh = init_device_mesh(device.type, (nodes, world_size() // nodes), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device.type, (world_size(),))
    policy = MixedPrecisionPolicy(DTYPES[cfg.precision], torch.float32)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not cfg.zero2)
    fully_shard(model, mesh=mesh)  # the root stays in float32, and so do the model's inputs
    return model


def _share_statistics(model: nn.Module) -> None:
    """Give every rank the BatchNorm statistics of rank 0, which are those that get saved."""
    for module in model.modules() if world_size() > 1 else []:
        for statistic in module.buffers() if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)) else []:
            dist.broadcast(statistic, 0)


def _recompute(forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _average_in_rank_order(_: Any, bucket: Any) -> Any:
    """A ring adds in an order that depends on DDP's buckets, which differ in the first update after a resume."""
    theirs = [torch.empty_like(bucket.buffer()) for _ in range(world_size())]
    work: Any = dist.all_gather(theirs, bucket.buffer(), async_op=True)
    return work.get_future().then(lambda _: bucket.buffer().copy_(sum(theirs[1:], theirs[0]) / len(theirs)))


_average_in_rank_order.__annotations__ = {}  # DDP compares annotations with classes, and ours are text


def sync_gradients(parallel: Any, last: bool) -> Any:
    """Around a micro-batch's forward and backward pass: gradients are reduced only after the last."""
    if hasattr(parallel, "set_requires_gradient_sync"):
        parallel.set_requires_gradient_sync(last)
    return parallel.no_sync() if hasattr(parallel, "no_sync") and not last else nullcontext()


@contextmanager
def evaluating(model: Any, cfg: Any, device: torch.device) -> Iterator[None]:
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


# ---------------------------------------------------------------------------------------------------------------------
# Loading


def accumulation(global_batch: int, micro_batch: int) -> int:
    """Micro-batches per update and rank, none of them larger than `micro_batch`."""
    if global_batch % world_size():
        raise UserError(f"--global_batch {global_batch} is not divisible by the {world_size()} ranks")
    return -(-global_batch // world_size() // micro_batch)


def my_share(start: int, count: int, part: int, parts: int) -> range:
    """Of an update's positions [start, start + count), those of this rank's micro-batch `part` of `parts`."""
    i, n = rank() * parts + part, world_size() * parts
    return range(start + count * i // n, start + count * (i + 1) // n)


def my_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """This rank's share of an evaluation. Ranks take the batches in turn, so these are the same at any world size."""
    return [items[i : i + size] for i in range(rank() * size, len(items), world_size() * size)]


class _Builder(torch.utils.data.Dataset):
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self.build = build

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.build(request)
        except UserError as error:  # returned, since the loader would wrap it in a traceback
            return error


def _unchanged(value: T) -> T:
    return value


def ignore_stop_signals(_: int) -> None:
    for number in STOP_SIGNALS:  # they reach the whole process group, and the loop needs its workers to the end
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def prefetch(
    build: Callable[[Any], T], requests: Iterable[Any], workers: int, device: torch.device
) -> Iterator[Iterator[T]]:
    """Yields an iterator over build(request), made ahead of time by worker processes and moved to the device."""
    loader = torch.utils.data.DataLoader(
        _Builder(build),
        batch_size=None,
        sampler=requests,
        num_workers=min(workers, os.cpu_count() or 1),
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),  # leave the global one alone
    )
    source: Any = iter(loader)
    try:
        yield (to_device(batch, device) for batch in source)
    finally:
        if workers:
            source._shutdown_workers()
            for worker in source._workers:
                worker.kill()


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in nested tuples, lists and dicts."""
    if isinstance(value, UserError):
        raise value
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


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

    def loss_scale(self, precision: str) -> float:
        return self.fp16_scale if precision == "fp16" else 1.0

    def should_save(self, every: int | None, steps: int) -> bool:
        """When due, unless updates are failing; always on a stop and at the end."""
        return self.stopping or is_due(self.step, 0 if self.failures else every, steps)


def lr_factor(schedule: str, step: int, warmup: int, steps: int) -> float:
    """The share of the peak rate for update `step`, counted from 0."""
    if step < warmup:
        return step / warmup
    done = min(1.0, (step - warmup) / max(1, steps - warmup))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def seed_step(seed: int, step: int) -> None:
    """Dropout depends on seed, step and rank alone, so no generator state is saved."""
    torch.manual_seed(int(generator(seed, step, rank()).randint(2**31)))


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def agree(progress: Progress, shares: Tensor, tallies: Sequence[Tally], stop: StopRequest | None) -> list[float]:
    """Sum `shares` over the ranks. The same reduction brings the sample counts and any wish to stop into `progress`."""
    on_host = [bool(stop and stop.pending()), *(sum(tally.counts[key] for tally in tallies) for key in Tally.KEYS)]
    sent = torch.tensor(on_host).float().to(shares.device, non_blocking=shares.is_cuda)
    totals = sum_over_ranks(torch.cat([shares, sent])).tolist()
    stops, *counts = totals[len(shares) :]
    progress.stopping = stops > 0
    for key, count in zip([*Tally.KEYS, "skipped_updates"], [*counts, 0]):
        progress.counts[key] = progress.counts.get(key, 0) + int(count)
    return totals[: len(shares)]


def update(
    optimizer: torch.optim.Optimizer,
    progress: Progress,
    terms: Mapping[str, Tensor],
    tallies: Sequence[Tally],
    *,
    lr: float,
    clip: float,
    precision: str,
    stop: StopRequest | None = None,
    ends_step: bool = True,
) -> dict[str, float]:
    """Finish an update whose gradients are those of loss * progress.loss_scale(precision), and count it.

    One reduction, and the update's only wait for the device, tells every rank the same gradient norm, loss `terms`
    (each rank's share; "loss" among them), sample counts and wish to stop. Then all step, or all skip. A parameter
    group's "lr_scale" multiplies `lr`. Without `ends_step`, another update of the same step follows. Returns the row
    to log.
    """
    grads: list[Any] = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    shards = grads[0].device_mesh.size(-1) if hasattr(grads[0], "device_mesh") else 1
    grads = [grad for grad in map(_local, grads) if grad.numel()]
    squares = torch.stack(torch._foreach_norm(grads)).square().sum() * (shards / world_size())
    shares = torch.stack([squares, *(term.detach().float() for term in terms.values())])
    total_squares, *losses = agree(progress, shares, tallies, stop)

    scale = progress.loss_scale(precision)
    row = {**dict(zip(terms, losses)), "lr": lr, "grad_norm": math.sqrt(total_squares) / scale}
    finite = math.isfinite(row["grad_norm"]) and math.isfinite(row["loss"])
    if finite:
        factor = min(1.0, clip / (row["grad_norm"] + 1e-6) if clip else 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(grads, factor)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        optimizer.step()
    optimizer.zero_grad(set_to_none=True)

    overflow = not finite and math.isfinite(row["loss"]) and scale > 1  # how fp16 finds its scale; not a failure
    if precision == "fp16":
        row["loss_scale"] = scale
        progress.since_overflow = (progress.since_overflow + 1) % SCALE_GROWTH_INTERVAL if finite else 0
        progress.fp16_scale *= 0.5 if overflow else 2 if finite and progress.since_overflow == 0 else 1
    progress.step += ends_step
    progress.failures = 0 if finite else progress.failures + (not overflow)
    progress.counts["skipped_updates"] += not finite
    if not finite and not overflow:
        number = progress.step + (not ends_step)
        say(f"update {number} skipped: loss {row['loss']:.4g}, gradient norm {row['grad_norm']:.4g}")
    if progress.failures >= MAX_FAILURES:
        raise UserError(f"{progress.failures} updates in a row were not finite; checkpoints are kept. Try a lower --lr")
    return row


def is_due(step: int, every: int | None, steps: int) -> bool:
    """At every multiple of `every`, if that is not 0, and at the end."""
    return step == steps or bool(every and step % every == 0)


# ---------------------------------------------------------------------------------------------------------------------
# Checkpoints


def fingerprint(weights: Iterable[Tensor]) -> str:
    """A short hash of frozen weights, which checkpoints leave out. Reads a sample of each tensor; ignores names."""
    digests = []
    for p in weights:
        sample = p.detach().flatten()[:: max(1, p.numel() // 256)].float().cpu().numpy()
        digests.append(hashlib.sha256(sample.tobytes()).digest())
    return "weights " + hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:12]


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], required: Iterable[str], source: str, partial: bool = False
) -> set[str]:
    """Copy weights into a model that is not yet sharded. Returns the frozen ones that changed: checkpoints need them.

    Missing (of `required`), unknown and mis-shaped tensors are an error, or with `partial` are listed and left out.
    """
    own = model.state_dict()
    misshaped = {name for name in weights if name in own and weights[name].shape != own[name].shape}
    problems = {
        "missing": sorted(set(required) - set(weights)),
        "unexpected": sorted(set(weights) - set(own)),
        "mis-shaped": [f"{n} is {list(weights[n].shape)}, not {list(own[n].shape)}" for n in sorted(misshaped)],
    }
    report = "; ".join(f"{kind}: {some(names, 999 if partial else 3)}" for kind, names in problems.items() if names)
    if report and not partial:
        raise UserError(
            f"{source} does not fit the model ({report}). Match its flags, or with --init add --init_partial"
        )
    if report:
        say(f"not loaded from {source} ({report})")
    fitting = {name: tensor for name, tensor in weights.items() if name in own and name not in misshaped}
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad and name in fitting]
    changed = {name for name in frozen if not torch.equal(own[name], fitting[name].to(own[name].dtype))}
    model.load_state_dict(fitting, strict=False)
    return changed


def find_checkpoint(path: str) -> tuple[str, dict[str, Any]] | None:
    """(folder, meta.json) of the newest undamaged checkpoint that `path` holds or is."""

    def search() -> tuple[str, dict[str, Any]] | None:
        folders = checkpoints.committed(path)
        for folder in folders:
            try:
                return folder, checkpoints.verify(folder)
            except checkpoints.Damaged as damage:
                say(f"warning: {damage}")
        if folders:
            raise UserError(f"every checkpoint in {path} is damaged; restore one, or delete them to start anew")
        return None

    return on_rank_0(search)


def require_same(folder: str, meta: dict[str, Any], identity: Mapping[str, Any]) -> None:
    """`identity` holds, by flag, what may not change within a run. Flags that the checkpoint predates pass."""
    then, now = meta["identity"], json.loads(json.dumps(identity))
    changes = [
        f"--{name} was {then[name]!r}, now {now[name]!r}" for name in now if then.get(name, now[name]) != now[name]
    ]
    if changes:
        raise UserError(
            f"{folder} was made with other settings: {'; '.join(changes)}.\n"
            "Restore them, or start a new run with another --out_dir (and --init to keep the weights)"
        )


def whole_tensor(tensor: Any) -> Tensor:
    """The tensor itself or, if FSDP has sharded it, the rows of all ranks, each of which must call this.

    Not `full_tensor()`: its coalesced all-gather makes gloo's two threads race over a string, and corrupt the heap.
    """
    if not hasattr(tensor, "device_mesh"):
        return torch.as_tensor(tensor)
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    shards = local.new_empty(mesh.size(-1), -(-len(tensor) // mesh.size(-1)), *tensor.shape[1:])
    mine = torch.zeros_like(shards[0])  # the last ranks may hold fewer rows
    mine[: len(local)] = local
    dist.all_gather(list(shards), mine, mesh.get_group(mesh.ndim - 1))
    return shards.flatten(0, 1)[: len(tensor)]


def save_checkpoint(
    cfg: Any,
    model: nn.Module,
    names: Iterable[str],
    optimizer: torch.optim.Optimizer | dict[str, Tensor] | None,
    progress: Progress,
    identity: Mapping[str, Any],
    milestone: int = 0,
) -> str:
    """Save the model's tensors `names` and the optimizer, then prune, sparing multiples of `milestone`.

    Every rank calls this; rank 0 writes.
    An optimizer that is not torch's is given as its named tensors. Without any, these are the best weights so far,
    and they replace those in <out_dir>/best.
    """
    run, keep = (cfg.out_dir, cfg.keep_checkpoints) if optimizer else (files.join(cfg.out_dir, "best"), 1)
    folder, state = checkpoints.folder_for(run, progress.step), model.state_dict()
    fields = getattr(optimizer, "state", {})
    moments = [(f"{n}/{k}", v) for n, p in model.named_parameters() for k, v in sorted(fields.get(p, {}).items())]
    moments += optimizer.items() if isinstance(optimizer, dict) else []
    groups = {  # generators, so that sharded tensors are gathered one at a time
        "model": ((name, whole_tensor(state[name])) for name in sorted(names)),
        "optimizer": ((name, whole_tensor(moment)) for name, moment in moments),
    }
    meta = {
        "step": progress.step,
        "progress": dataclasses.asdict(progress),
        "identity": identity,
        "config": dataclasses.asdict(cfg),
        "cache": str(files.cache_dir()),
    }
    problem = None
    try:
        if rank() == 0:
            checkpoints.write(folder, groups, meta)
            if not progress.failures:  # while updates fail, the older checkpoints may be the only good ones
                checkpoints.prune(run, progress.step, keep, milestone)
    except UserError as error:
        problem = str(error)
        with suppress(UserError, OSError):
            if not checkpoints.is_committed(folder):
                checkpoints.remove(folder)
    for tensors in groups.values():  # the other ranks' side of the collectives, and rank 0's after a failure
        for _ in tensors:
            pass
    problem = gather([problem])[0]
    if problem:
        raise UserError(f"{problem}; earlier checkpoints are intact")
    return folder


def load_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, state: Iterable[tuple[str, Tensor]]) -> None:
    """Restore moments named `<parameter>/<field>`, whatever the world size that saved them."""
    parameters: dict[str, Any] = dict(model.named_parameters())
    for key, value in state:
        name, _, field = key.rpartition("/")
        p = parameters[name]
        if value.ndim and hasattr(p, "device_mesh"):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, p.device_mesh, p.placements, src_data_rank=None)
        elif value.ndim or optimizer.defaults.get("fused"):  # only fused optimizers count steps on the device
            value = value.to(p.device)
        optimizer.state[p][field] = value.clone()


def restore(path: str, meta: dict[str, Any] | None, model: nn.Module, optimizer: torch.optim.Optimizer) -> Progress:
    """The optimizer's state and the place in the run, if `meta` is that of a checkpoint to resume. Says which."""
    if meta is None:
        if path:
            say(f"weights: {path}")
        return Progress()
    load_optimizer(optimizer, model, checkpoints.read(path, "optimizer"))
    say(f"resuming from {path} after update {meta['step']}")
    return Progress(**meta["progress"])


# ---------------------------------------------------------------------------------------------------------------------
# Logging


def _brief(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{key} {value:.4g}" for key, value in row.items())


def report(out_dir: str, scores: Mapping[str, float]) -> None:
    """Print an evaluation and write it to eval.json."""
    width = max(map(len, scores))
    say("\n".join(f"{key:<{width}}  {round(value, 4)}" for key, value in scores.items()))
    on_rank_0(lambda: metrics.write_evaluation(out_dir, scores))


def finish(out_dir: str, step: int) -> None:
    on_rank_0(lambda: files.write_bytes(files.join(out_dir, "DONE"), f"{step}\n".encode()))
    say(f"done after {step} updates; results are in {out_dir}")


class Log:
    """A training run's meters, progress bar and records. Every rank makes the same calls, and rank 0 writes.

    `old_names` gives the original's keys for a row; wandb and TensorBoard get them too.
    """

    def __init__(
        self, cfg: Any, progress: Progress, old_names: Callable[[dict[str, Any]], dict[str, Any]] = dict
    ) -> None:
        from tqdm import tqdm

        self.cfg, self.progress, self.old_names = cfg, progress, old_names
        self.named: set[str] = set()  # corrupt samples already reported by this rank
        self.warned_of_cuts, self.drawn_at = False, time.monotonic()  # the curves take a while to draw
        on_rank_0(self._open)
        progress.stopping = False
        hidden = rank() > 0 or not sys.stderr.isatty()
        self.bar = tqdm(total=cfg.steps, initial=progress.step, disable=hidden, dynamic_ncols=True, unit="update")
        self._restart_meters()

    def _open(self) -> None:
        metrics.write_config(self.cfg.out_dir, {**dataclasses.asdict(self.cfg), "world_size": world_size()})
        if self.progress.step < self.cfg.steps:
            files.remove(files.join(self.cfg.out_dir, "DONE"))
        if self.progress.stopping:  # that request has been honoured
            files.remove(files.join(self.cfg.out_dir, "STOP"))
        self.records = metrics.Records(dataclasses.asdict(self.cfg), self.progress.step, say)

    def _restart_meters(self) -> None:
        self.since = self.progress.step, self.progress.counts.get("samples", 0)
        self.seconds = {"step_time": 0.0, "data_time": 0.0}

    @contextmanager
    def timing(self, meter: str) -> Iterator[None]:
        """Adds to "step_time", a whole update, or to "data_time", the part of it spent waiting for batches."""
        start = time.perf_counter()
        yield
        self.seconds[meter] += time.perf_counter() - start

    def check_data(self, tallies: Sequence[Tally], max_corrupt_rate: float = 1.0) -> None:
        """Name the first few corrupt samples, warn once about cut rows, and stop if too much is corrupt."""
        for note in (note for tally in tallies for note in tally.notes):
            if len(self.named) < 5 and note not in self.named:
                self.named.add(note)
                self.bar.write(f"warning: replaced a corrupt sample ({note})")
        if self.progress.counts["cut_rows"] and not self.warned_of_cuts:
            self.warned_of_cuts = True
            example = "".join([f", such as {name}" for name in gather([t.cut for t in tallies if t.cut])][:1])
            say(f"warning: rows longer than the token limit are cut{example}; metrics.jsonl counts them as cut_rows")
        check_corruption(self.progress.counts, max_corrupt_rate)

    def step(self, row: Mapping[str, float], validation: Mapping[str, float]) -> None:
        """Call after every update. A row is written when one is due, and whenever there is a validation."""
        step, counts = self.progress.step, self.progress.counts
        speed = (counts["samples"] - self.since[1]) / self.seconds["step_time"]
        self.bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed:.1f} samples/s", refresh=False)
        self.bar.update()
        if not validation and not is_due(step, self.cfg.log_every, self.cfg.steps):
            return
        times = {meter: seconds / (step - self.since[0]) for meter, seconds in self.seconds.items()}
        val = {key if key.startswith("val_") else f"val_{key}": value for key, value in validation.items()}
        full = {"step": step, **row, **times, "samples_per_s": speed, **counts, **val}
        self._restart_meters()
        if self.bar.disable:
            left = timedelta(seconds=round(times["step_time"] * (self.cfg.steps - step)))
            say(f"step {step}/{self.cfg.steps}  {_brief(row)}  {speed:.1f} samples/s  {left} left")
        if validation:
            say(f"step {step}  {_brief(val)}")
            on_rank_0(lambda: metrics.write_evaluation(self.cfg.out_dir, {"step": step, **validation}))
        on_rank_0(lambda: self.records.add(full, self.old_names(full)))

    def flush(self) -> None:
        """Call before each checkpoint, so that the run's folder has every row up to it."""
        is_due = time.monotonic() > self.drawn_at + 30 or self.progress.step == self.cfg.steps
        self.drawn_at = time.monotonic() if is_due else self.drawn_at
        on_rank_0(lambda: self.records.flush(draw=is_due and not self.progress.stopping))  # a stop leaves no time

    def __enter__(self) -> Log:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if rank() == 0:
            self.records.close()
