"""An export: the weights as the original saves them, and all else that the model needs to stand alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..console import say
from ..formats import files, text, weights
from ..run import exports, fields
from ..run.fields import AnyConfig
from . import evals, original, towers

WEIGHTS = "model_state.th"
MODEL_TYPES = {"swin": "swin", "clip": "clip_vision_model", "deit": "vit"}
OF_THE_DATA = ("vqa_root", "vg_root", "refcoco_data", "det_file", "val_gt_file", "test_gt_file", "cider_cached_tokens")
USAGE = f"""## In the original X-VLM

`{WEIGHTS}` is a checkpoint of this task's model, for `--checkpoint`. `vision.json` and `text/config.json` have the
towers' sizes."""
OTHER_POOLING = """

**Contrast reads a text as the mean of its tokens here.** The original reads `text_embeds[:, 0, :]` in `get_features`;
make that the mean over the tokens that are no padding, or it will compute other features."""


class About(NamedTuple):
    purpose: str  # for the model card
    step: float | None
    choices: Sequence[str]  # VQA's answers
    prompt: str  # a captioner's


def answers_of(cfg: AnyConfig) -> list[str]:
    """VQA's. Training without held-out data needs none, and the weights are still worth exporting."""
    if cfg.answers or (cfg.answer_list and files.exists(cfg.answer_list)):
        return evals.listed_answers(cfg)
    say("warning: there is no --answer_list to put into the export, so it will need one to predict")
    return []


def write(cfg: AnyConfig, parts: towers.Parts, state: Mapping[str, Tensor], about: About) -> str:
    """Returns the folder."""
    purpose, step, choices, prompt = about
    weights.require_place(original.without_place(state), "the original X-VLM's layout")
    folder = files.join(cfg.out_dir, "export")
    content = {"model": original.to_original(state, parts.text["roberta"]), "config": fields.as_json(cfg)}
    weights.write(files.join(folder, WEIGHTS), content)

    inside = {"vision_config": "vision.json", "text_encoder": "text"}
    sizes = {towers.VISION_KEYS[key][0]: value for key, value in parts.vision.items() if key != "kind"}
    text.write_json(files.join(folder, "vision.json"), {"model_type": MODEL_TYPES[parts.vision["kind"]], **sizes})
    exports.save_pretrained(files.join(folder, "text"), parts.vocabulary.tokenizer)
    sizes = {key: parts.text[key] for key in (*towers.BERT, "fusion_layer")}
    family = "roberta" if parts.text["roberta"] else "bert"
    text.write_json(files.join(folder, "text", "config.json"), {"model_type": family, **sizes})
    if choices:
        inside["answer_list"] = "answer_list.json"
        text.write_json(files.join(folder, "answer_list.json"), list(choices))

    by_mean = towers.pools_by_mean(parts.text)
    cleared = dict.fromkeys(["vision_encoder", "text_config", "answer_list", *OF_THE_DATA], "")
    alone = dataclasses.replace(cfg, **cleared, answers=[], text_pooling="mean" if by_mean else "cls")
    exports.write(
        folder,
        alone,
        WEIGHTS,
        summary=f"An X-VLM that {purpose}.",
        step=step,
        labels=choices,
        preprocessing={"resize": [cfg.image_res] * 2, "resample": "bicubic", "mean": towers.MEAN, "std": towers.STD},
        prompt_format=prompt,
        inside=inside,
        usage=USAGE + OTHER_POOLING if by_mean and "text_proj.weight" in state else USAGE,
    )
    return folder
