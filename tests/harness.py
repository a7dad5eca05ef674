"""Runs recipes as users do, through main() in real processes, but forked from one parent that has done the imports."""

import functools
import importlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from data.run import checkpoints

ROOT = Path(__file__).parents[1]
FIXTURES = Path(os.environ.get("NANORECIPES_FIXTURES") or ROOT.parent / "shared").absolute()
PEERS = Path(sys.prefix, "peers")  # where tests/run.sh puts the packages that we compare with


@dataclass(frozen=True)
class Recipe:
    """What the shared tests need to know about a recipe. Flags are written as on a command line."""

    module: str  # or the path of an edited copy
    flags: str  # make its demo small, with a global batch that 1 to 4 ranks divide
    accumulate: str  # the same global batch in several passes
    other_model: str  # a change that a resume must refuse
    other_data: str  # the same, for the data
    data_flag: str  # takes the path of the training data
    one_update: str = ""  # where a step may have several updates: flags that leave it one
    splittable: str = ""  # where a loss depends on how the batch is split: flags that leave that loss out


RECIPES = {
    "lora": Recipe(
        "train_lora_gpt2",
        "--global_batch 12 --eval_samples 6 --eval_len 4 --beam 2 --warmup_steps 1",
        "--train_batch_size 4",
        "--lora_alpha 3",
        "--seq_len 20",
        "--train_data",
    ),
    "flamingo": Recipe(
        "train_flamingo",
        "--global_batch 12 --eval_samples 6 --eval_batch_size 2 --max_new_tokens 3 --warmup_steps 1",
        "--batch_size_laion 8 --batch_size_mmc4 1",
        "--perceiver_depth 1",
        "--laion_max_tokens 6",
        "--laion_shards",
    ),
    "mae": Recipe(
        "train_mae_ipu",
        "--global_batch 12 --eval_samples 6 --eval_batch_size 2 --knn_samples 8 --warmup_steps 1",
        "--batch_size 4",
        "--decoder_depth 1",
        "--crop_scale 0.5",
        "--data_path",
    ),
    "xvlm": Recipe(
        "train_xvlm",
        "--global_batch 12 --group_size 3 --batch_size 12 --max_images 8 "
        "--eval_samples 6 --batch_size_test 3 --k_test 2 --warmup_steps 1",
        "--batch_size 3 --max_images 2",
        "--embed_dim 8",
        "--max_tokens 6",
        "--train_file",
        "--iter_perc 0",
    ),
    "grounded": Recipe(
        "train_flamingo",
        "--arch grounded --global_batch 12 --eval_samples 6 --eval_batch_size 2 --max_new_tokens 3 --warmup_steps 1",
        "--batch_size_laion 4",
        "--add_pe",
        "--max_length 70",
        "--laion_shards",
        splittable="--add_visual_token=false --location_token_num 8",
    ),
}
if sys.version_info < (3, 11):  # under the Poplar SDK's Python
    RECIPES = {"mae": RECIPES["mae"]}

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(recipe.module for recipe in RECIPES.values()),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt_neox", "gpt2", "vit")),
        "transformers.models.bert.tokenization_bert",
        "timm.data",
        "timm.models.swin_transformer",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.auto.modeling_auto",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "matplotlib.figure",
        "pytest",
    ]
)


def fixture(*parts):
    path = FIXTURES.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"{'/'.join(parts)} is not in $NANORECIPES_FIXTURES")
    return path


RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS: up
os.execvp(sys.argv[1], sys.argv[1:])
"""


def loopback_only():
    """What goes before a command to give it a network of its own, since torchrun listens on every interface."""
    isolate = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], check=False).returncode:
        pytest.skip("cannot make a network namespace")
    return [*isolate, sys.executable, "-c", RAISE_LOOPBACK]


def _rank_main(module, argv, environment, log, store, patch):
    os.setsid()  # as under torchrun; lets a test signal a rank together with its loader's workers
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    join = torch.distributed.init_process_group  # meet in a file, so that nothing listens on the network
    torch.distributed.init_process_group = lambda backend, _, *args: join(backend, f"file://{store}", *args)
    sys.argv = [module, *argv]
    try:
        if patch:
            patch()
        if module.endswith(".py"):
            sys.path.insert(0, str(Path(module).parent))
            module = Path(module).stem
        importlib.import_module(module).main(argv)
    except Exception:
        traceback.print_exc()
        raise SystemExit(70) from None


class Job:
    """A running command. `patch` is called in every rank first; `environment(rank)` stands in for the launcher."""

    def __init__(self, module, *argv, ranks=1, patch=None, environment=None):
        self.scratch = tempfile.TemporaryDirectory()
        self.log, store = Path(self.scratch.name, "log"), Path(self.scratch.name, "store")
        self.log.touch()
        self.ranks = []
        for rank in range(ranks):
            torchrun = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1"}
            variables = environment(rank) if environment else torchrun if ranks > 1 else {}
            variables = {key: str(value) for key, value in variables.items()}
            self.ranks.append(
                FORKS.Process(target=_rank_main, args=(module, list(map(str, argv)), variables, self.log, store, patch))
            )
            self.ranks[-1].start()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def codes(self):
        return [rank.exitcode for rank in self.ranks]

    def wait_for(self, text, timeout=300):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            assert None in self.codes and time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def kill(self, number=9):
        for rank in self.ranks:
            try:
                if rank.is_alive():
                    os.killpg(rank.pid, number)
            except ProcessLookupError:  # it has just ended, or does not lead a group yet
                rank.kill()

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        hung = None in self.codes
        self.kill()
        assert not hung, f"still running after {timeout} s:\n{self.output}"
        return self

    def succeeds(self):
        assert set(self.wait().codes) == {0}, self.output
        return self

    def refuses(self, *words):
        """Every rank ends with an error of at most two lines that has these words, and no traceback."""
        assert set(self.wait().codes) == {1} and "Traceback" not in self.output, self.output
        message = self.output[self.output.rindex("error: ") :]
        assert len(message.strip().splitlines()) <= 2, message
        assert all(word in message for word in words), message
        return self


def demo(recipe, out_dir, flags="", **options):
    """A few updates of a recipe's demo."""
    base = "--preset demo --device cpu --steps 6 --log_every 1 --save_every 2 --eval_every 3 --keep_checkpoints 2"
    extra = flags.split() if isinstance(flags, str) else flags
    return Job(recipe.module, *f"{base} {recipe.flags}".split(), "--out_dir", out_dir, *extra, **options)


def edited(recipe, folder, *changes):
    """The recipe of a copy of a script, folder/train_mine.py, in which each (old, new) text has been replaced."""
    source = (ROOT / f"{recipe.module}.py").read_text()
    for old, new in changes:
        assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {recipe.module}.py"
        source = source.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train_mine.py").write_text(source)
    return replace(recipe, module=str(folder / "train_mine.py"))


def assert_resumes_exactly(recipe, run, flags="", **options):
    """A copy of a finished run of `demo` makes its last two updates again, to the same bits."""
    resumed = shutil.copytree(run, f"{run}-resumed")
    shutil.rmtree(checkpoints.folder_for(resumed, 6))
    assert "after update 4" in demo(recipe, resumed, flags, **options).succeeds().output
    assert_identical(resumed, run)


def rows(out_dir):
    return [json.loads(line) for line in Path(out_dir, "metrics.jsonl").read_text().splitlines()]


def column(out_dir, key="loss"):
    return [row[key] for row in rows(out_dir)]


def evaluation(out_dir):
    return json.loads(Path(out_dir, "eval.json").read_text())


def saved_steps(out_dir):
    return sorted(int(folder[-8:]) for folder in checkpoints.committed(str(out_dir)))


def tensors(out_dir, group="model"):
    return dict(checkpoints.read(checkpoints.committed(str(out_dir))[0], group))


def assert_identical(run, reference):
    """The same rows, timings aside, and the same weights and optimizer state, bit for bit."""
    timings = ("step_time", "data_time", "samples_per_s", "tflops", "mfu", "peak_memory")
    ours, theirs = ([{k: v for k, v in row.items() if k not in timings} for row in rows(r)] for r in (run, reference))
    assert ours == theirs
    for group in ("model", "optimizer"):
        torch.testing.assert_close(tensors(run, group), tensors(reference, group), rtol=0, atol=0)


def _before_update(action):
    import common

    reduce_update = common.reduce_update

    def patched(optimizers, progress, *args, **kwargs):
        action(progress.step + 1, optimizers[0])
        return reduce_update(optimizers, progress, *args, **kwargs)

    common.reduce_update = patched


def touch(path, at, step, optimizer):
    if step == at:
        path.touch()


def stop_at_update(at, step, optimizer):
    if step == at:
        os.kill(os.getpid(), signal.SIGTERM)


def before_update(action, *args):
    """A `patch` that calls action(*args, number of the update, optimizer) once the gradients are there."""
    return functools.partial(_before_update, functools.partial(action, *args))
