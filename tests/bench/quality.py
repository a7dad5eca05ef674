"""Time to quality: how long a recipe's released settings and its new ones take to reach one held-out score.

    .venv/bin/python tests/bench/quality.py mae shards/fashion [--device cuda]

A schedule depends on the run's length, so a long run's early scores would understate a short one. Each setting is
therefore trained from the start for ever more updates, until it reaches the target. The time is that of the one
training command that did, start-up included and from an empty cache. Scoring is a command of its own, and not timed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tables

ROOT = Path(__file__).parents[2]


class Case(NamedTuple):
    """Flags are written as on a command line, with {data} for the data's path and {run} for the trained run."""

    script: str
    data: str  # what the data's path must hold
    training: str  # the flags that all settings share
    settings: dict[str, str]  # by name, the flags of each; the released ones come first
    steps: list[int]  # the lengths to try
    scoring: str  # the flags of a command that writes the score into the eval.json of its own --out_dir
    score: str  # its key there
    target: float
    higher_is_better: bool = True

    def is_met_by(self, score):
        return score >= self.target if self.higher_is_better else score <= self.target


WHOLE_VIEWS = "--crop_scale 1 --rand_augment=false --flip=false --cache_features"
CASES = {
    "flamingo": Case(
        "train_flamingo.py",
        data="the folder of Flickr8k",
        training="--train_data {data} --eval_samples 2 --eval_every 0 --warmup_steps 20 --workers 0",
        settings={
            "released": "--preset small",
            "speedrun": "--preset speedrun",
            "speedrun+muon": "--preset speedrun --optimizer muon --lr 2e-3",
        },
        steps=[120, 360, 940, 2500],
        scoring="--mode eval --init {run} --train_data {data} --eval_samples 300 --length_penalty 0.5",
        score="caption_bleu",
        target=15.0,
    ),
    "mae": Case(
        "train_mae_ipu.py",
        data="Fashion-MNIST as the shards train/ and val/ of docs/mae.md",
        training="--data_path {data} --eval_samples 250 --knn_samples 0",
        settings={
            "released": "--preset small",
            "cross": "--preset small_cross",
            "muon": "--preset small --optimizer muon --lr 1e-2",
            "cross+muon": "--preset small_cross --optimizer muon --lr 1e-2",
        },
        steps=[936, 2808, 5616],  # an epoch is 468
        scoring="--preset small_cross --task probe --nb_classes 10 --data_path {data} --init {run}",
        score="top1",
        target=0.8,
    ),
    "xvlm": Case(
        "train_xvlm.py",
        data="a folder of COCO's captions, with annotations/, train2017/ and val2017/",
        training="--preset small --task retrieval --train_data {data} --eval_samples 4",
        settings={
            "released": "",
            "cache": WHOLE_VIEWS,
            "cache+muon": f"{WHOLE_VIEWS} --optimizer muon --lr 2e-4",
        },
        steps=[40, 120, 360],
        scoring="--mode eval --task retrieval --init {run} --train_data {data} --eval_samples 100 --k_test 1",
        score="r_mean_itc",
        target=30.0,
    ),
    "lora": Case(
        "train_lora_gpt2.py",
        data="a folder with E2E's train.txt and valid.txt",
        training="--preset e2e_small --train_data {data}/train.txt --warmup_steps 5",
        settings={"released": "", "rslora": "--rslora", "lora+": "--lora_b_lr_ratio 4"},
        steps=[30, 60, 90, 120],
        scoring="--mode eval --init {run} --val_data {data}/valid.txt --loss_samples 128 --eval_samples 1 --beam 1",
        score="loss",
        target=1.75,
        higher_is_better=False,
    ),
}


class Trial(NamedTuple):
    setting: str
    steps: int
    seconds: float
    score: float


def run_script(case, flags, out_dir, cache, args, **paths):
    """Returns the seconds that it took."""
    words = [word.format(data=args.data, **paths) for word in shlex.split(flags)]
    command = [sys.executable, ROOT / case.script, *words, "--out_dir", out_dir, "--device", args.device]
    environment = {**os.environ, "NANORECIPES_CACHE": str(cache)}
    start = time.perf_counter()
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, command))}\n{result.stdout}")
    return time.perf_counter() - start


def trial(case, setting, steps, args):
    with tempfile.TemporaryDirectory() as scratch:
        run, scored, cache = (Path(scratch, name) for name in ("run", "scored", "cache"))
        flags = f"{case.training} {case.settings[setting]} --steps {steps} --seed {args.seed}"
        seconds = run_script(case, flags, run, cache, args)
        run_script(case, case.scoring, scored, cache, args, run=run)
        return Trial(setting, steps, seconds, json.loads((scored / "eval.json").read_text())[case.score])


def race(case, setting, args):
    """The first trial that reaches the target, or else the longest."""
    for steps in sorted(args.steps or case.steps):
        last = trial(case, setting, steps, args)
        print(f"{setting}: {case.score} {last.score:.4f} after {steps} updates in {last.seconds:.0f} s", flush=True)
        if case.is_met_by(last.score):
            break
    return last


def row(case, result, first):
    """If the first setting has not reached the target, the speed-up over it is only a lower bound."""
    figures = [result.steps, f"{result.score:.4f}"]
    if not case.is_met_by(result.score):
        return [result.setting, f"not in {result.seconds:.0f} s", "", *figures]
    bound = "" if case.is_met_by(first.score) else "over "
    return [result.setting, f"{result.seconds:.0f} s", f"{bound}{first.seconds / result.seconds:.2f}×", *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", help="; ".join(f"{name}: {case.data}" for name, case in CASES.items()))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of training")
    parser.add_argument("--only", nargs="+", help="these settings; the first is the one to compare with")
    parser.add_argument("--steps", type=int, nargs="+", help="other lengths to try")
    args = parser.parse_args()
    case = CASES[args.case]
    if not set(args.only or ()) <= set(case.settings):
        parser.error(f"--only takes {', '.join(case.settings)}")

    results = [race(case, setting, args) for setting in args.only or case.settings]
    header = ["Settings", f"Time to a `{case.score}` of {case.target}", "Speed-up", "Updates", "Score"]
    tables.show(header, [row(case, result, results[0]) for result in results])


if __name__ == "__main__":
    main()
