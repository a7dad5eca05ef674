"""Numbers in 16 bits: which weights are rounded, and how a part of a model stays in fp32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UserError

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def modules_named(choice: str, parts: Mapping[str, Sequence[nn.Module]]) -> list[nn.Module]:
    """Those that a value of --keep_fp32 stands for."""
    if choice in ("none", "all"):
        return []
    names = choice.split(",")
    if not set(names) <= set(parts):
        raise UserError(f"--keep_fp32 cannot be {choice!r}; choose from {', '.join(['auto', 'none', *parts, 'all'])}")
    return [module for name in names for module in parts[name]]


def keep_in_fp32(modules: Iterable[nn.Module], keep: bool = True) -> None:
    """Have these modules compute in fp32 whatever autocast says; without `keep`, follow autocast again."""
    for module in modules:
        if not hasattr(module, "stays_in_fp32"):
            module.forward = functools.partial(_forward, module, module.forward)  # type: ignore[method-assign]
        vars(module)["stays_in_fp32"] = keep


def stays_in_fp32(module: nn.Module) -> bool:
    return getattr(module, "stays_in_fp32", False)


def of(module: nn.Module, device: torch.device) -> Any:
    """Around code that uses a module's weights without calling it, so that it has the module's precision."""
    return torch.autocast(device.type, enabled=False) if stays_in_fp32(module) else nullcontext()


def _forward(module: nn.Module, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    if not stays_in_fp32(module):
        return forward(*args, **kwargs)
    device = next(value.device for value in [*args, *kwargs.values()] if isinstance(value, Tensor))
    with of(module, device):
        return forward(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def round_frozen(blocks: Sequence[nn.Module], precision: str) -> None:
    """Store the blocks' frozen matrices in the run's precision, to which autocast would cast them at every use."""

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(DTYPES[precision]) if tensor in frozen else tensor

    if precision == "fp32":
        return
    kept = {p for block in blocks for part in block.modules() if stays_in_fp32(part) for p in part.parameters()}
    for block in blocks:
        frozen = {p for p in block.parameters() if not p.requires_grad and p.ndim > 1} - kept
        if frozen:
            block._apply(rounded)  # as `to` does, which FSDP follows


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """TF32 is how a GPU multiplies in "fp32" unless told otherwise. It keeps no more digits than fp16."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed and before
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
