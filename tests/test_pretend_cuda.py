"""Every recipe with `--device cuda` on the pretend device: no tensor in the wrong place, and no needless wait."""

import copy
import importlib
import json
import shutil
from collections import Counter
from typing import NamedTuple

import answering
import pretend_cuda
import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, Job, column, demo, edited, evaluation
from PIL import Image
from safetensors.torch import load_file
from torch import nn

# ---------------------------------------------------------------------------------------------------------------------
# The device itself; x is on it

MISTAKES = {
    "a factory without device=": lambda x: x + torch.arange(4),
    "a layer that was not moved": lambda x: nn.Linear(4, 4)(x),
    "the same under autocast": lambda x: torch.autocast("cuda", torch.bfloat16)(nn.Linear(4, 4))(x),
    "a mask on the host": lambda x: x.masked_fill(torch.ones(4, dtype=torch.bool), 0),
    "host indices in index_select": lambda x: x.index_select(0, torch.tensor([1])),
    "device indices into the host": lambda x: torch.ones(4)[x.long()],
    "a host scalar in a stack": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "adding up on the host": lambda x: torch.zeros(()).add_(x.sum()),
    "a host tensor assigned by index": lambda x: x.__setitem__(x.long(), torch.ones(4)),
    "numpy": lambda x: x[1:].numpy(),
    "numpy of a copy": lambda x: copy.deepcopy(x).numpy(),
    "the host's generator": lambda x: torch.rand(4, device=x.device, generator=torch.Generator()),
}
WAITS = {
    "item": (1, lambda x: x.sum().item()),
    "if": (1, lambda x: bool(x.any())),
    "format": (1, lambda x: f"{x.sum():.1f}"),
    "tolist": (1, lambda x: x.tolist()),
    "download": (1, lambda x: x.cpu().numpy()),
    "copy to the host": (1, lambda x: torch.empty(4).copy_(x).numpy()),
    "nonzero": (1, lambda x: x.nonzero()),
    "mask": (1, lambda x: x[x > 0]),
    "mask, forward and backward": (2, lambda x: x.requires_grad_()[x > 0].sum().backward()),
    "repeats of unknown sum": (1, lambda x: x.repeat_interleave(x.long())),
    "upload": (1, lambda x: x + torch.ones(4).to(x)),
    "values": (1, lambda x: x + torch.tensor([1.0], device=x.device)),
    "host indices": (2, lambda x: x[torch.tensor([1])] + x[[1]]),
    "upload that does not block": (0, lambda x: x + torch.ones(4).to("cuda", non_blocking=True)),
    "repeats of known sum": (0, lambda x: x.repeat_interleave(x.long(), output_size=4)),
    "filling by a mask": (0, lambda x: x.__setitem__(x > 0, 2.0)),
    "a host scalar": (0, lambda x: x * torch.tensor(2.0)),
    "one_hot": (0, lambda x: F.one_hot(x.long(), 3) + x[:, None]),
    "the host's own work": (0, lambda x: torch.ones_like(x, device="cpu").nonzero().tolist()),
}


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_cuda_refuses_is_refused(mistake):
    MISTAKES[mistake](torch.ones(4))  # on a CPU it goes unnoticed
    with pretend_cuda.pretending(), pytest.raises((RuntimeError, TypeError), match="cuda"):
        MISTAKES[mistake](torch.ones(4, device="cuda"))


@pytest.mark.parametrize("action", WAITS)
def test_waits_are_counted_by_line(action):
    expected, act = WAITS[action]
    with pretend_cuda.pretending() as device:
        act(torch.ones(4, device="cuda"))
    assert device.waits.total() == expected
    assert all(line.startswith(f'test_pretend_cuda.py:<lambda>: "{action}"') for line in device.waits)


def test_weights_gradients_and_moments_follow_a_move():
    with pretend_cuda.pretending():
        model = nn.Linear(4, 4).to("cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4).cuda()).sum().backward()
        optimizer.step()
        assert model.weight.is_cuda and model.bias.grad.is_cuda and optimizer.state[model.bias]["exp_avg"].is_cuda
        assert model.weight.data[0].device == pretend_cuda.CUDA and model.cpu().weight.is_cpu


# ---------------------------------------------------------------------------------------------------------------------
# The recipes

ONE_WAIT = {"common.py:agree": 1}  # by file and function
NEGATIVES = {**ONE_WAIT, "train_xvlm.py:negative_chances": 1}  # the host draws the hard negatives
AT_THE_START = ("watch.py", "loader.py:to_device")  # the host reads the first words, and draws the first batch


class Case(NamedTuple):
    recipe: str
    flags: str = ""
    waits: dict = ONE_WAIT  # of each update
    answers: tuple = ("predict",)  # modes, each with its flags
    columns: tuple = ("image",)  # of their inputs


def thorough(*args, **options):
    return pytest.param(Case(*args, **options), marks=pytest.mark.thorough)


ASKED = ("image", "question")
CASES = [
    Case("lora", columns=("context",)),
    Case("flamingo"),
    Case("grounded"),
    thorough("grounded", "--query_words --absent_phrases 0.5"),
    Case("mae", answers=("embed",)),
    Case("xvlm", waits=NEGATIVES, answers=("embed", "predict --text red")),
    thorough("flamingo", "--chat_data {chats} --val_chat_data {chats} --lora --unfreeze both", columns=ASKED),
    thorough("mae", "--task finetune", answers=("predict", "embed")),
    thorough("mae", "--task probe"),
    thorough("xvlm", "--task itr_coco --init {pretrained}", NEGATIVES, answers=("predict --text red",)),
    thorough("xvlm", "--task vqa --init {pretrained}", columns=("image", "question")),
    thorough("xvlm", "--task nlvr --load_ckpt_from {pretrained}", columns=("images", "sentence")),
    thorough("xvlm", "--task refcoco_weakly --init {pretrained}", NEGATIVES, columns=("image", "text")),
    thorough("xvlm", "--task refcoco_bbox --load_ckpt_from {pretrained}", columns=("image", "text")),
    thorough("xvlm", "--task coco_captioning --init {pretrained} --max_length 8"),
]
TRAINING = "--device cuda --steps 3 --save_every 0 --eval_every 0 --eval_samples 3"


def train(recipe, run, flags=""):
    """The job, and each update's waits as {calling line: count}."""
    report = run.with_suffix(".waits")
    report.write_text("")
    job = demo(recipe, run, f"{TRAINING} {flags}", patch=pretend_cuda.patch(report)).succeeds()
    return job, pretend_cuda.waits_of_updates(report)


def by_function(waits):
    counts = Counter()
    for line, count in waits.items():
        counts[line.partition(": ")[0]] += count
    return counts


def write_inputs(folder, columns, name="inputs.jsonl"):
    """A table of two rows."""
    Image.new("RGB", (40, 30), "red").save(folder / "red.png")
    cells = {"image": "red.png", "images": ["red.png", "red.png"]}
    row = {column: cells.get(column, "a red circle") for column in columns}
    (folder / name).write_text(f"{json.dumps(row)}\n" * 2)
    return folder / name


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case.recipe, *case.flags.split()[1:2]]))
def test_a_recipe_runs_on_the_device_and_waits_only_where_it_must(case, unbroken, tmp_path):
    recipe, run = RECIPES[case.recipe], tmp_path / "run"
    pretrained = unbroken(recipe) if "{pretrained}" in case.flags else None
    chats = write_inputs(tmp_path, (*ASKED, "answer"), "chats.jsonl")
    job, updates = train(recipe, run, case.flags.format(pretrained=pretrained, chats=chats))
    stage = run / "finetune" if (run / "finetune").exists() else run
    assert "1 x cuda in bf16" in job.output and None not in column(stage) and (run / "DONE").exists()
    assert set(column(stage, "peak_memory")) == {pretend_cuda.PEAK_MEMORY} and column(stage, "mfu")[-1] > 0
    *first, last = updates
    first = [{line: count for line, count in waits.items() if not line.startswith(AT_THE_START)} for waits in first]
    assert first and all(by_function(waits) == case.waits for waits in [*first, last]), json.dumps(updates, indent=1)

    scores = evaluation(run)
    (run / "eval.json").unlink()
    shutil.rmtree(stage / "samples")
    for mode in ("eval", "sample"):
        flags = f"--device cuda --out_dir {run} --mode {mode}"
        Job(recipe.module, *flags.split(), patch=pretend_cuda.patch()).succeeds()
    assert evaluation(run) == pytest.approx(scores, abs=1e-6) and list((stage / "samples").iterdir())

    inputs = write_inputs(tmp_path, case.columns)
    for mode, *flags in map(str.split, case.answers):
        output = tmp_path / ("vectors.safetensors" if mode == "embed" else "answers.jsonl")
        flags = ["--device", "cuda", *flags]
        answering.predict(recipe, run, inputs, output, flags, mode, patch=pretend_cuda.patch()).succeeds()
        if mode == "embed":
            assert load_file(output)["embeddings"].norm(dim=1).gt(0).tolist() == [True, True]
        else:
            assert {"prediction" in row for row in answering.read(output)} == {True}, output.read_text()


@pytest.mark.thorough
def test_resuming_with_accumulation_recomputation_and_fp16(recipe, tmp_path):
    flags = f"--precision fp16 --gradient_checkpointing {recipe.accumulate}"
    train(recipe, tmp_path / "run", f"{flags} --steps 1")
    job, _ = train(recipe, tmp_path / "run", flags)
    assert "after update 1" in job.output and len(column(tmp_path / "run")) == 3


@pytest.mark.thorough
def test_from_pretrained_takes_the_device(recipe, unbroken):
    module = importlib.import_module(recipe.module)
    image = Image.new("RGB", (40, 30), "red")
    run = unbroken(recipe)
    with pretend_cuda.pretending():
        loaded = module.from_pretrained(run)
        assert all(weight.is_cuda for weight in loaded.model.parameters())
        if loaded.embedder:
            assert loaded.embed([image]).is_cpu
        else:
            assert "prediction" in loaded.predict(["a prompt" if "lora" in recipe.module else image])[0]


def test_faults_planted_in_a_script_are_found(tmp_path):
    line = "loss = common.weighted_sum(terms, means)"
    waiting = edited(RECIPES["mae"], tmp_path / "a", (line, f"{line}; loss.item()"))
    _, updates = train(waiting, tmp_path / "a" / "run")
    assert updates[-1][f"train_mine.py:train: {line}; loss.item()"] == 1

    misplaced = edited(RECIPES["mae"], tmp_path / "b", (line, f"{line} * torch.ones(1)"))
    job = demo(misplaced, tmp_path / "b" / "run", TRAINING, patch=pretend_cuda.patch()).wait()
    assert job.codes == [70] and "found cuda:0 and cpu in aten.mul" in job.output
