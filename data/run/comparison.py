"""A few rows' gradients in low precision, beside those in fp32: what has to stay in fp32 for the two to agree?"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..console import say
from . import precision

LEAST_COSINE = 0.9
MOST_NORM_RATIO = 1.25
MOST_LOSS_GAP = 0.02  # as a share of the loss
COMPARED_OF_EACH_WEIGHT = 1 << 16  # numbers of its gradient
FP16_SCALES = (256.0, 1.0, 1 / 256)  # of the loss, tried until nothing overflows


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


class Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor  # a sample of those that this rank holds


@dataclass
class Comparison:
    """Every rank makes the same calls, and gets the same answers."""

    model: nn.Module
    parts: Mapping[str, Sequence[nn.Module]]  # by name, what could stay in fp32 while the rest does not
    loss_in: Callable[[str], Tensor]  # a forward pass on the rows, in a precision
    sum_over_ranks: Callable[[Tensor], Tensor]
    device: torch.device

    def least_in_fp32(self, low: str) -> str:
        """The value for --keep_fp32. Says what it has found. A `low` of "fp32" stands for TF32."""
        with precision.tf32(False):
            true = self._outcome("fp32")
        if not self._is_finite(true.gradient.sum() + true.loss):  # fp32 is no better, as the first update will say
            return "none"
        found = self._likeness(true, low, "none")
        name = "TF32" if low == "fp32" else low
        if found.is_close():
            say(f"{name} follows fp32 on a few rows ({found})")
            return "none"

        candidates = [] if low == "fp32" else list(self.parts)
        if len(candidates) > 1:
            candidates.append(",".join(self.parts))
        kept = next((choice for choice in candidates if self._likeness(true, low, choice).is_close()), "all")
        what = "all of it" if kept == "all" else f"its part {kept!r}"
        say(
            f"warning: in {name} this model's gradients do not follow those in fp32 ({found}), "
            f"so {what} runs in fp32. --keep_fp32 none turns this off"
        )
        return kept

    def _likeness(self, true: Outcome, low: str, kept: str) -> Likeness:
        modules = precision.modules_named(kept, self.parts)
        precision.keep_in_fp32(modules)
        with precision.tf32(kept == "none"):
            loss, gradient = self._outcome(low)
        precision.keep_in_fp32(modules, False)
        products = [gradient * true.gradient, gradient.square(), true.gradient.square()]
        sums = torch.stack([*(product.sum() for product in products), loss, true.loss])
        return Likeness.of(*self.sum_over_ranks(sums).tolist())

    def _outcome(self, low: str) -> Outcome:
        """It leaves no trace in the model, nor in the random numbers."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()  # no dropout, whose masks on a GPU depend on the precision; no change to BatchNorm
        for scale in FP16_SCALES if low == "fp16" else [1.0]:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.enable_grad():
                torch.manual_seed(0)
                loss = self.loss_in(low).reshape(())
                if loss.requires_grad:
                    (loss * scale).backward()
            samples = [_sample_of_gradient(p) for p in self.model.parameters() if p.requires_grad]
            gradient = torch.cat([loss.detach().new_zeros(0), *samples]) / scale
            self.model.zero_grad()
            if self._is_finite(gradient.sum()):
                break
        for module, was_training in modes.items():
            module.training = was_training
        return Outcome(loss.detach(), gradient)

    def _is_finite(self, value: Tensor) -> bool:
        return bool(self.sum_over_ranks(value).isfinite())


def _sample_of_gradient(weight: Tensor) -> Tensor:
    gradient: Any = torch.zeros_like(weight) if weight.grad is None else weight.grad
    mine = gradient.to_local() if hasattr(gradient, "to_local") else gradient  # under FSDP some rows, or none
    return mine.flatten()[:: 1 + mine.numel() // COMPARED_OF_EACH_WEIGHT]
