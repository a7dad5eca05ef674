"""What has left train_flamingo.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import shapes
from ..batching.order import Tally, generator, subset
from ..console import rank, world_size
from ..flamingo import evals as fewshot
from ..flamingo import flags as _flags
from ..flamingo import original as openflamingo
from ..flamingo import streams as _streams
from ..flamingo.batches import ORIGINAL_STREAMS as STREAMS
from ..flamingo.demo import DEMO, write_demo
from ..flamingo.evals import open_tasks
from ..flamingo.flags import OLD_FLAGS
from ..flamingo.samples import DocumentRules, Vocabulary
from ..flamingo.streams import Reader, Stream
from ..formats import layouts
from ..grounded import demo as shape_phrases
from ..grounded import evals as pointing
from ..grounded import original as covlm
from ..grounded.demo import DEMO as GROUNDED_DEMO
from ..grounded.demo import write_demo as write_grounded_demo
from ..grounded.evals import open_benchmarks
from ..grounded.samples import Writer
from ..run import fields as _fields
from .common import PER_START as _PER_START_IN_EVERY_SCRIPT

UNGROUNDED = (
    "mmc4|perceiver|cross_attn|_max_tokens|lm_embed|head_rows|flip|shots|rices|class|eval_captions|_train$|decode"
)


class Architecture(NamedTuple):
    """All that differs between the two models. The script does not consult this table."""

    model: Callable[..., nn.Module]
    vocabulary: Callable[[Any, Any], Vocabulary]
    files: ModuleType
    load: Callable[..., tuple[dict[str, Tensor], list[str]]]
    batch_builder: Callable[..., Any]
    make_optimizer: Callable[..., torch.optim.Optimizer]
    accumulate_gradients: Callable[..., dict[str, Tensor]]
    open_tasks: Callable[[Any], list[Any]]
    task_scores: Callable[..., dict[str, float]]
    sample: Callable[[Any, torch.device], str]
    export: Callable[..., tuple[dict[str, Any], dict[str, Any]]]


def batch_builder(cfg: Any, model: Any, streams: list[Stream], training: bool) -> Any:
    return model.builder(cfg, streams, training)


grounded_builder = batch_builder


def _flag_lists(script: ModuleType) -> dict[str, list[str]]:
    config = script.Config
    described = _fields.describe(config)
    grounded_model = _fields.named(config, "inherited", variant="grounded")
    training = [name for name in _fields.named(config, "fixed", "inherited") if name not in grounded_model]
    return {
        "FLAGS": list(described),
        "HELD_OUT": _flags.held_out_flags(config, script.DATA_STREAMS),
        "FROZEN_PARTS": _fields.named(config, "pretrained"),
        "MODEL_FLAGS": _fields.named(config, "shape"),
        "GROUNDED_FLAGS": [name for name, flag in described.items() if not flag.applies_to("openflamingo")],
        "GROUNDED_MODEL_FLAGS": grounded_model,
        "TRAINING_FLAGS": training + grounded_model,
        "PER_START": [name for name in _fields.named(config, "per_start") if name not in _PER_START_IN_EVERY_SCRIPT],
    }


def _gradient_functions(common: ModuleType) -> dict[str, Any]:
    def add_up(totals: dict[str, Any], loss: Tensor, means: dict[str, Tensor]) -> None:
        named = {"loss": loss, **{f"loss_{name}": mean for name, mean in means.items()}}
        for key, value in named.items():
            totals[key] = totals.get(key, 0) + value.detach()

    def accumulate_gradients(
        parallel: nn.Module, micro_batches: Sequence[Any], names: Sequence[str], cfg: Any, loss_scale: float
    ) -> dict[str, Tensor]:
        """An update's forward and backward passes. Returns this rank's share of the loss and of each stream's."""
        device = micro_batches[0].ids.device
        my_targets = sum(batch.streams.sum(1) for batch in micro_batches)
        targets = common.sum_over_ranks(my_targets).clamp(min=1)
        totals: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, 1):
            with common.sync_gradients(parallel, last=number == len(micro_batches)):
                with common.autocast(cfg.precision, device):
                    means = dict(zip(names, parallel(batch) / targets))
                loss: Any = sum(getattr(cfg, f"loss_multiplier_{name}") * mean for name, mean in means.items())
                (loss * loss_scale * world_size()).backward()
            add_up(totals, loss, means)
        return totals

    def grounded_gradients(
        parallel: nn.Module, micro_batches: Sequence[Any], names: Sequence[str], cfg: Any, loss_scale: float
    ) -> dict[str, Tensor]:
        """Like `accumulate_gradients`, for the grounded model. It also returns each stream's tokens."""
        device = micro_batches[0].ids.device
        passes = len(micro_batches) * world_size()
        my_rows = sum((rows.streams * rows.shares).sum(1) for rows in micro_batches)
        row_counts = common.sum_over_ranks(my_rows).round().clamp(min=1)
        totals: dict[str, Any] = {}
        for number, rows in enumerate(micro_batches, 1):
            with common.sync_gradients(parallel, last=number == len(micro_batches)):
                with common.autocast(cfg.precision, device):
                    surprise, others = parallel(rows)
                means = dict(zip(names, (rows.streams * rows.shares * surprise).sum(1) / row_counts))
                means.update({name: value / passes for name, value in others.items()})
                loss: Any = sum(getattr(cfg, f"loss_multiplier_{name}", 0) * mean for name, mean in means.items())
                (loss * loss_scale * world_size()).backward()
            add_up(totals, loss, means)
            for name, count in zip(names, rows.tokens):
                totals[f"total_{name}_token"] = totals.get(f"total_{name}_token", 0) + count
        return totals

    return {"accumulate_gradients": accumulate_gradients, "grounded_gradients": grounded_gradients}


def _architectures(script: ModuleType, gradients: dict[str, Any]) -> dict[str, Architecture]:
    return {
        "openflamingo": Architecture(
            model=script.Flamingo,
            vocabulary=lambda _, tokenizer: Vocabulary(tokenizer),
            files=openflamingo,
            load=script.load_flamingo,
            batch_builder=batch_builder,
            make_optimizer=script.make_optimizer,
            accumulate_gradients=gradients["accumulate_gradients"],
            open_tasks=open_tasks,
            task_scores=script.few_shot_scores,
            sample=script.sample,
            export=script.export_flamingo,
        ),
        "grounded": Architecture(
            model=script.Grounded,
            vocabulary=script.marks_for,
            files=covlm,
            load=script.load_grounded,
            batch_builder=grounded_builder,
            make_optimizer=script.make_optimizer,
            accumulate_gradients=gradients["grounded_gradients"],
            open_tasks=open_benchmarks,
            task_scores=script.benchmark_scores,
            sample=script.sample_grounded,
            export=script.export_grounded,
        ),
    }


def bound_to(script: ModuleType) -> dict[str, Any]:
    common = script.common

    def check_config(cfg: Any) -> None:
        _flags.check_config(cfg, script.DATA_STREAMS)

    def open_streams(cfg: Any, prefix: str, held_out: bool) -> list[Stream]:
        if held_out:
            return _streams.open_held_out(cfg, script.DATA_STREAMS, prefix)
        return _streams.open_training(cfg, script.DATA_STREAMS, prefix)

    def answer_task(model: Any, task: fewshot.Task, cfg: Any, device: torch.device) -> list[tuple[int, str, bool]]:
        """This rank's share of a few-shot task, as (item, answer, whether its prompt was cut)."""
        few_shot = script.FewShot(model, task, cfg, device)
        answers = []
        for numbers in few_shot.requests()[rank() :: world_size()]:
            answers += few_shot.answer(numbers)
        return answers

    def restore(start: Any, model: nn.Module, optimizer: torch.optim.Optimizer, plan: Any) -> Any:
        if start.resume and start.theirs:
            return script.resume_theirs(start, model, [optimizer], plan)
        return common.restore(start.path, start.meta if start.resume else None, model, optimizer)

    gradients = _gradient_functions(common)
    return {
        **_flag_lists(script),
        **gradients,
        "ARCHITECTURES": _architectures(script, gradients),
        "Start": common.Start,
        "answer_task": answer_task,
        "check_config": check_config,
        "grounded_optimizer": script.make_optimizer,
        "open_streams": open_streams,
        "restore": restore,
    }
