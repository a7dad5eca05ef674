"""What has left common.py."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ..batching.loader import STOP_SIGNALS, accumulation, chunks, ignore_stop_signals, my_share, prefetch, to_device
from ..batching.order import Tally
from ..console import LAUNCHERS, rank, say, world_size
from ..errors import UserError
from ..formats import text
from ..formats.weights import fingerprint, load_weights
from ..run import checkpoints, fields
from ..run import flags as _flags
from ..run.checkpoints import require_same
from ..run.flags import OldFlag, no_effect, parse_flags, stored_config, typed_flags
from ..run.kinds import PRECISION_NAMES, SWITCH_WORDS

T = TypeVar("T")

PER_START = """mode out_dir config init init_partial offline device precision parallel zero2 compile wandb
    tensorboard""".split()


def field_comments(config: type) -> dict[str, str]:
    return {name: comment.help for name, comment in fields.comments(config).items()}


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
    """For a Config without markers."""
    return _flags.resolve_config(config, presets, given, name, inputs, model, [*PER_START, *per_start], beneath)


def require_at_least(cfg: Any, least: float, *names: str) -> None:
    for name in names:
        if getattr(cfg, name) is not None and getattr(cfg, name) < least:
            raise UserError(f"--{name} must be at least {least}, not {getattr(cfg, name)}")


def require_shares(cfg: Any, *names: str) -> None:
    for name in names:
        if not 0 <= (getattr(cfg, name) or 0) <= 1:
            raise UserError(f"--{name} must be between 0 and 1, not {getattr(cfg, name)}")


def my_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return chunks(items, size)[rank() :: world_size()]


def bound_to(common: ModuleType) -> dict[str, Any]:
    def update(
        optimizer: Optimizer,
        progress: Any,
        terms: Mapping[str, Tensor],
        tallies: Sequence[Tally],
        *,
        lr: float,
        clip: float,
        precision: str,
        stop: Any = None,
        ends_step: bool = True,
    ) -> dict[str, float]:
        """All that a loop does from the last backward pass to `progress.advance`. Returns the row to log."""
        scale = progress.loss_scale(precision)
        shares = [{name: term.detach() for name, term in terms.items()}]
        losses, grad_norm = common.reduce_update([optimizer], progress, shares, tallies, scale, stop)
        row = {**losses, "lr": lr, "grad_norm": grad_norm}
        if common.is_finite(row):
            common.clip_gradients([optimizer], grad_norm, clip, scale)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1.0)
            optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        progress.advance(row, {}, precision, ends_step)
        return row

    def restore(path: str, meta: dict[str, Any] | None, model: nn.Module, optimizer: Optimizer) -> Any:
        if meta is None:
            if path:
                say(f"weights: {path}")
            return common.Progress()
        common.load_optimizer(optimizer, model, checkpoints.read(path, "optimizer"))
        say(f"resuming from {path} after update {meta['step']}")
        return common.Progress(**meta["progress"])

    return {"update": update, "restore": restore}
