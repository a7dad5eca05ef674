"""What has left train_mae_ipu.py."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import mae
from ..batching import crops
from ..batching import loader as _loader
from ..batching.order import Order, Tally
from ..console import say as _say
from ..console import world_size as _world_size
from ..errors import blame
from ..formats import images, text
from ..mae import flags as _flags
from ..mae import samples as imagesets
from ..mae import sets as _sets
from ..mae.batches import Batch, Items, Views, centre_share
from ..mae.demo import DEMO, write_demo
from ..mae.evals import NEIGHBOURS, VOTE_TEMPERATURE, knn_accuracy, some_images
from ..mae.flags import OLD_FLAGS
from ..mae.original import read_foreign
from ..run import checkpoints

MODEL_FLAGS = [
    *["patch_size", "width", "depth", "heads", "decoder_width", "decoder_depth", "decoder_heads"],
    *["input_size", "norm_eps", "gelu_type"],
]
TRAINING_FLAGS = {
    "pretrain": ["mask_ratio", "norm_pix_loss"],
    "finetune": [
        *["nb_classes", "global_pool", "drop_path", "aa", "reprob"],
        *["mixup", "cutmix", "mixup_prob", "mixup_switch_prob", "smoothing"],
    ],
    "probe": ["nb_classes", "global_pool"],
}
PER_START = ["resume_from_checkpoint", "dist_url", "executable_cache", "compile_only", "ipu_model", "replica", "images"]


def _torch_steps(script: ModuleType) -> type:
    common = script.common

    class TorchSteps:
        """An update under DDP or FSDP, for a loop that calls `open`, `next_batch`, `update` and `fetch`."""

        def __init__(self, cfg: Any, model: Any, plan: Any, device: torch.device) -> None:
            _flags.replace_ineffective(cfg)
            self.cfg = cfg
            self.model = model
            self.plan = plan
            self.device = device
            self.parallel = common.parallelize(model, model.all_blocks(), cfg, device)
            self.optimizer = script.make_optimizer(model, cfg)

        def load_optimizer(self, state: Iterable[tuple[str, Tensor]]) -> None:
            common.load_optimizer(self.optimizer, self.model, state)

        @contextmanager
        def open(self, views: Views, progress: Any) -> Iterator[None]:
            requests = self.plan.requests(progress.step, progress.positions["train"])
            with _loader.prefetch(views, requests, self.cfg.workers, self.device) as self.loader:
                yield

        def next_batch(self) -> tuple[list[Batch], list[Tally]]:
            micro_batches = [next(self.loader) for _ in range(self.plan.accumulation)]
            return micro_batches, [batch.tally for batch in micro_batches]

        def update(self, batch: list[Batch], tallies: list[Tally], lr: float, progress: Any, stop: Any) -> Any:
            precision = self.cfg.precision
            total = torch.zeros((), device=self.device)
            common.seed_step(self.cfg.seed, progress.step)
            for micro in batch:
                with common.sync_gradients(self.parallel, last=micro is batch[-1]):
                    with common.autocast(precision, self.device):
                        loss = self.parallel(micro.images, micro.given) * (len(micro.images) / self.plan.size)
                    (loss * progress.loss_scale(precision) * _world_size()).backward()
                total += loss.detach()
            settings = {"lr": lr, "clip": self.cfg.clip, "precision": precision, "stop": stop}
            return common.update(self.optimizer, progress, {"loss": total}, tallies, **settings)

        def fetch(self) -> torch.optim.Optimizer:
            return self.optimizer

    return TorchSteps


def _ipu_steps(script: ModuleType) -> type:
    base: Any = script.Ipus

    class IpuSteps(base):
        """The counterpart of TorchSteps on IPUs."""

        @contextmanager
        def open(self, views: Views, progress: Any) -> Iterator[None]:
            with self.running(views, progress) as self.updates:
                yield

        def next_batch(self) -> tuple[tuple[Tensor, Tensor], list[Tally]]:
            pixels, given, tally = next(self.updates)
            return (pixels, given), [tally]

        def update(self, batch: Any, tallies: list[Tally], lr: float, progress: Any, stop: Any) -> dict[str, float]:
            self.set_lr(lr)
            losses = self.reduce_update(self.executor(*batch), progress, tallies, stop)
            progress.step += 1
            return {**losses, "lr": lr}

    return IpuSteps


def bound_to(script: ModuleType) -> dict[str, Any]:
    common = script.common

    def read_config(name: str) -> dict[str, Any]:
        return _flags.read_config(name, script.PRESETS)

    def translate(given: dict[str, Any]) -> None:
        _flags.translate(given, script.MODELS)

    def implied_by_start(given: dict[str, Any], task: str, has_checkpoint: bool) -> dict[str, Any]:
        return _flags.implied_by_start(given, task, has_checkpoint, script.TASK_DEFAULTS)

    def open_images(cfg: Any, flag: str, path: str) -> imagesets.Source:
        return _sets.open_images(cfg, flag, path, common.on_rank_0)

    def restore(start: Any, steps: Any, plan: Any, cfg: Any) -> Any:
        if not (start.resume and start.meta):
            return script.first_progress(start, plan, cfg, None if cfg.device == "ipu" else steps.load_optimizer)
        steps.load_optimizer(checkpoints.read(start.path, "optimizer"))
        _say(f"resuming from {start.path} after update {start.meta['step']}")
        return common.Progress(**start.meta["progress"])

    return {
        "Start": common.Start,
        "TorchSteps": _torch_steps(script),
        "IpuSteps": _ipu_steps(script),
        "read_config": read_config,
        "translate": translate,
        "implied_by_start": implied_by_start,
        "open_images": open_images,
        "restore": restore,
    }
