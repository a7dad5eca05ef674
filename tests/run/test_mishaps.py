"""Flags without an effect, runs that cannot learn, and the ways in which a run ends early: none is silent."""

import functools
import multiprocessing
import os
import shutil
import signal

import pytest
import torch
from harness import FORKS, RECIPES, Job, before_update, demo, evaluation

import common
from data.batching import loader
from data.errors import UserError
from data.formats import text
from data.run import flags, mishaps

LORA = RECIPES["lora"]


def test_a_flag_that_is_never_read_is_named_and_no_other(recipe, tmp_path):
    output = demo(recipe, tmp_path, "--steps 2 --wandb_project mine").succeeds().output
    unused = "--max_new_tokens, --wandb_project" if "grounded" in recipe.flags else "--wandb_project"  # it only points
    assert f"note: {unused} had no effect" in output
    evaluating = "--mode eval --lr 0.1 --eval_samples 4 --clip 2 --device cpu --out_dir".split()
    assert "note: --lr, --clip had no effect" in Job(recipe.module, *evaluating, tmp_path).succeeds().output


def test_loras_flags_that_resemble_others(tmp_path):
    output = demo(LORA, tmp_path, "--generate=false --steps 1 --batch_size 2 --input_file test.txt").succeeds().output
    assert "--batch_size, --beam, --eval_len, --input_file had no effect" in output
    demo(LORA, tmp_path, "--mode train --data rows.txt").refuses("--data", "--train_data")


def test_a_warm_up_longer_than_the_run_is_noticed(recipe, tmp_path):
    assert "ends within its" in demo(recipe, tmp_path, "--steps 2 --warmup_steps 5").succeeds().output


def test_yaml_words_are_typed_by_their_flags(tmp_path):
    import train_lora_gpt2

    words = "run_name: no\nwandb_project: 007\nwandb_entity: 1.10\nprompt: 2024-01-02\ncompile: no\nseed: 010\nsteps:\n"
    (tmp_path / "flags.yaml").write_text(words)
    typed = flags.typed_flags(train_lora_gpt2.Config, {}, flags.read_flag_file(str(tmp_path / "flags.yaml")))
    assert list(typed.values()) == ["no", "007", "1.10", "2024-01-02", False, 10, None]


@pytest.mark.parametrize(
    "content", ["a: &a [*a]", "n0: &n0 xxxx\n" + "".join(f"n{i + 1}: &n{i + 1} [*n{i}, *n{i}]\n" for i in range(60))]
)
def test_yaml_aliases_that_multiply_are_refused(tmp_path, content):
    (tmp_path / "flags.yaml").write_text(content)
    with pytest.raises(UserError, match=r"flags\.yaml.*alias"):
        text.read_yaml(str(tmp_path / "flags.yaml"))


def test_an_update_too_large_to_hold_is_refused(recipe, tmp_path):
    demo(recipe, tmp_path, "--global_batch 1200000000").refuses("--global_batch", "1,048,576")


def erase_gradients(step, optimizer):
    optimizer.zero_grad(set_to_none=False)


def test_a_run_without_any_gradient_is_not_done(recipe, tmp_path):
    demo(recipe, tmp_path, "--steps 3", patch=before_update(erase_gradients)).refuses("nothing can be learnt")
    assert not (tmp_path / "DONE").exists()


def test_rows_that_are_all_cut_before_their_targets_name_the_limit(tmp_path):
    flags = "--seq_len 4 --generate=false --valid_data= --steps 500"
    job = demo(LORA, tmp_path, flags).refuses("nothing can be learnt", "Raise --seq_len 4")
    assert "step 19/" in job.output and "step 21/" not in job.output


def allocate_too_much(step, optimizer):
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_batch_size(recipe, tmp_path):
    flag = recipe.accumulate.split()[0]
    demo(recipe, tmp_path, patch=before_update(allocate_too_much)).refuses("out of memory", f"Lower {flag} ")


def kill_workers(step, optimizer):
    for worker in multiprocessing.active_children():
        worker.kill()


def test_a_killed_worker_is_named(tmp_path):
    demo(LORA, tmp_path, "--workers 1 --steps 50", patch=before_update(kill_workers)).refuses("worker", "--workers")


def stop_in_final_scoring(out_dir, cause):
    begin = common.StopRequest.begin_final_scoring

    def begin_and_stop(stop):
        begin(stop)
        if cause == "STOP" and common.rank() == 0:
            (out_dir / "STOP").touch()
        elif cause != "STOP" and common.rank() == 0:
            os.kill(os.getpid(), getattr(signal, cause))

    common.StopRequest.begin_final_scoring = begin_and_stop


@pytest.mark.parametrize(
    ("name", "cause"), [("lora", "SIGTERM"), ("lora", "SIGINT"), ("flamingo", "STOP"), ("grounded", "SIGUSR1")]
)
def test_a_stop_during_the_final_scoring_is_clean_and_the_same_command_finishes(unbroken, tmp_path, name, cause):
    recipe = RECIPES[name]
    output = (
        demo(recipe, tmp_path, ranks=2, patch=functools.partial(stop_in_final_scoring, tmp_path, cause))
        .succeeds()
        .output
    )
    assert "stopped during the final scoring" in output and "Traceback" not in output
    assert not (tmp_path / "DONE").exists()
    demo(recipe, tmp_path, ranks=2).succeeds()
    assert (tmp_path / "DONE").exists() and evaluation(tmp_path) == evaluation(unbroken(recipe, "", 2))


def test_a_run_that_is_done_stays_done_when_it_is_stopped_in_another_scoring(unbroken, tmp_path):
    run = shutil.copytree(unbroken(LORA), tmp_path / "run")
    variables = {"NANORECIPES_UNFINISHED_FILE": tmp_path / "unfinished"}  # makes the launcher requeue
    patch = functools.partial(stop_in_final_scoring, run, "SIGUSR1")
    assert "already done" in demo(LORA, run, patch=patch, environment=lambda _: variables).succeeds().output
    assert (run / "DONE").exists() and not (tmp_path / "unfinished").exists()


def test_a_worker_that_dies_while_handing_over_a_batch_is_named_too():
    class HandingOver:
        def __init__(self, *workers):
            self._workers = workers

        def __iter__(self):
            raise ConnectionResetError

    ended = FORKS.Process(target=int)
    ended.start()
    ended.join()
    with pytest.raises(UserError, match="loader worker was killed"), mishaps.explained(None):
        list(loader._naming_the_dead(HandingOver(ended)))
    with pytest.raises(ConnectionResetError):
        list(loader._naming_the_dead(HandingOver()))
