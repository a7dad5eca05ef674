"""What has left train_lora_gpt2.py."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import shapes
from ..batching.order import Order
from ..lora import batches as completions
from ..lora import evals as _evals
from ..lora import original as gpt2
from ..lora.batches import Batch, BatchBuilder, Table, open_table, source_for
from ..lora.demo import DEMO, write_demo
from ..lora.encoders import Encoder, encoder_for
from ..lora.evals import References, first_paragraph, open_references
from ..lora.flags import OLD_FLAGS, check_config, cycle_points
from ..lora.samples import Pair, Source

MODEL_FLAGS = ["lora_dim", "lora_alpha"]
TRAINING_FLAGS = ["seed", "seq_len", "obj", "lora_dropout"]
PER_START = ["sample_file", "output_file", "output_pred_file", "output_ref_file"]


def batch_builder(cfg: Any, model: Any, table: Table, training: bool) -> BatchBuilder:
    return completions.builder(cfg, model.config.vocab_size, table, training)


def bound_to(script: ModuleType) -> dict[str, Any]:
    common = script.common

    def text_scores(references: References, predictions: list[list[int]], encoder: Encoder, cfg: Any) -> Any:
        return common.on_rank_0(lambda: _evals.text_scores(references, predictions, encoder, cfg))

    def accumulate_gradients(
        parallel: nn.Module, micro_batches: Sequence[Batch], cfg: Any, loss_scale: float
    ) -> dict[str, Tensor]:
        device = micro_batches[0].ids.device
        counts = common.count_over_ranks([{"targets": len(batch.targets)} for batch in micro_batches], device)
        smoothing = cfg.label_smooth if cfg.label_smooth > 1e-4 else 0.0
        losses = []
        for number, batch in enumerate(micro_batches, 1):
            with common.sync_gradients(parallel, last=number == len(micro_batches)):
                with common.autocast(cfg.precision, device):
                    loss = parallel(batch, smoothing) / (counts["targets"] + 1e-4)
                (loss * loss_scale * common.world_size()).backward()
            losses.append(loss.detach())
        return {"loss": torch.stack(losses).sum()}

    return {"Start": common.Start, "text_scores": text_scores, "accumulate_gradients": accumulate_gradients}
