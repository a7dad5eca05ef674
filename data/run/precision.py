"""Numbers in 16 bits: which weights are rounded, how a part stays in fp32, and when two gradients count as alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UserError

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_COSINE = 0.9
MOST_NORM_RATIO = 1.25
MOST_LOSS_GAP = 0.02  # as a share of the loss


class Likeness(NamedTuple):
    """Of a pass in low precision to the same pass in fp32."""

    cosine: float  # between the gradients
    norm_ratio: float
    loss_gap: float

    @classmethod
    def of(cls, product: float, low_squared: float, true_squared: float, low_loss: float, true_loss: float) -> Likeness:
        """From the gradients' dot product, their squared norms, and the losses."""
        loss_gap = abs(low_loss - true_loss) / max(abs(true_loss), 1.0)
        if true_squared == 0:  # nothing trains, or these rows have no target
            return cls(1.0, 1.0, loss_gap)
        cosine = product / math.sqrt(low_squared * true_squared) if low_squared else 0.0
        return cls(cosine, math.sqrt(low_squared / true_squared), loss_gap)

    def is_close(self) -> bool:
        has_same_size = 1 / MOST_NORM_RATIO <= self.norm_ratio <= MOST_NORM_RATIO
        return self.cosine >= LEAST_COSINE and has_same_size and self.loss_gap <= MOST_LOSS_GAP

    def __str__(self) -> str:
        if not all(map(math.isfinite, self)):
            return "they overflow"
        return f"cosine {self.cosine:.3f}, {self.norm_ratio:.2f} times the norm, loss off by {self.loss_gap:.1%}"


def choices(parts: Mapping[str, Sequence[nn.Module]]) -> list[str]:
    """Values of --keep_fp32, from the cheapest on: none, each of the parts, and all of them together."""
    return list(dict.fromkeys(["none", *parts, ",".join(parts) or "none"]))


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
