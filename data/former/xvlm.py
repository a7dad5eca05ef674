"""What has left train_xvlm.py."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..formats import text as texts
from ..formats.lines import Lines
from ..formats.taskfiles import Entry, as_list
from ..run import fields as _fields
from ..xvlm import batches as groups
from ..xvlm import demo as shape_tasks
from ..xvlm import evals as _evals
from ..xvlm import flags as xvlm_yaml
from ..xvlm import original as xvlm
from ..xvlm.batches import COUNTS, Batch
from ..xvlm.demo import DEMO, write_demo
from ..xvlm.evals import Reward, Split
from ..xvlm.flags import OLD_FLAGS, check_config, last_stage_in
from ..xvlm.samples import Layout, Reader
from ..xvlm.towers import Parts, patch_of, tower_weights
from ..xvlm.wordpieces import Masking, Vocabulary, clean_caption

REGION = 1
PER_START = ["config_finetune", "load_ckpt_from", "best", "images", "text", "dist_url"]


def finetune(pattern: str, splits: str = "train val test", **more: Any) -> dict[str, Any]:
    """The original's paths. `splits` has a word for each flag: names joined by "+" to fill the pattern, or "-"."""
    paths = {}
    for flag, names in zip(("train_file", "val_file", "test_file"), splits.split()):
        if names != "-":
            paths[flag] = [f"data/finetune/{pattern.format(name)}.json" for name in names.split("+")]
    return {"image_root": "images/coco/", **paths, **more}


def bound_to(script: ModuleType) -> dict[str, Any]:
    common = script.common
    config = script.Config

    def task_named(flags: dict[str, Any], in_file: dict[str, Any]) -> str:
        return xvlm_yaml.task_named(flags, in_file, list(script.TASKS), config.task)

    def read_flags(flags: dict[str, Any], flag: str) -> dict[str, Any]:
        return xvlm_yaml.in_file(config, flags, flag)

    def stage_config(name: str, flags: dict[str, Any], in_file: dict[str, Any]) -> Any:
        return script.config_of_task(name, flags, in_file)

    def make_reader(cfg: Any, parts: Parts, training: bool, regions: bool = False) -> Reader:
        return groups.make_reader(cfg, script.TASKS[cfg.task].model, parts, training, regions)

    def read_entries(cfg: Any, flag: str) -> list[Entry]:
        return groups.read_entries(cfg, script.TASKS[cfg.task].model, flag)

    def held_out(cfg: Any, parts: Parts, name: str, entries: list[Entry]) -> Split:
        return _evals.split_of(cfg, script.TASKS[cfg.task].model, parts, name, entries)

    def merge_rows(main: dict[str, float], regions: dict[str, float], model: Any) -> dict[str, float]:
        rows = {stream.flag: row for stream, row in zip(model.STREAMS, [main, regions])}
        return script.iteration_row(rows, model.STREAMS)

    def accumulate_gradients(
        parallel: nn.Module, model: Any, micro_batches: Sequence[Batch], cfg: Any, loss_scale: float
    ) -> dict[str, Tensor]:
        device = micro_batches[0].images.device
        counts = common.count_over_ranks([batch.named_counts() for batch in micro_batches], device)
        bank = script.fill_bank(parallel, model, micro_batches, cfg, device)
        options = {} if bank is None else {"bank": bank}
        totals: dict[str, Any] = {}
        for number, batch in enumerate(micro_batches, 1):
            with common.sync_gradients(parallel, last=number == len(micro_batches)):
                with common.autocast(cfg.precision, device):
                    sums = parallel(batch, **options)
                means = {name: total / counts[model.TERMS[name]] for name, total in sums.items()}
                loss: Any = sum(mean for name, mean in means.items() if name != "reward")
                (loss * loss_scale * common.world_size()).backward()
            for key, value in common.detached(loss, means).items():
                key = script.LOG_NAMES.get(key, key)
                totals[key] = totals.get(key, 0) + value
        return totals

    tower_flags = _fields.named(config, "pretrained")
    file_flags = [flag for flag in xvlm_yaml.file_flags(config) if flag not in xvlm_yaml.REPLACING]
    return {
        "task_named": task_named,
        "read_flags": read_flags,
        "stage_config": stage_config,
        "make_reader": make_reader,
        "read_entries": read_entries,
        "held_out": held_out,
        "merge_rows": merge_rows,
        "accumulate_gradients": accumulate_gradients,
        "Start": common.Start,
        "TOWER_FLAGS": tower_flags,
        "MODEL_FLAGS": [*tower_flags, "embed_dim"],
        "TRAINING_FLAGS": _fields.named(config, *_fields.UNCHANGEABLE),
        "FILE_FLAGS": file_flags,
        "PATH_FLAGS": [*file_flags, *xvlm_yaml.GO_WITH_THE_FILES],
    }
