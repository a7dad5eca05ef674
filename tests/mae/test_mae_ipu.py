"""MAE's IPU path against the stand-in in ipu_double/. test_sdk.py runs this file again on the Poplar SDK's Python."""

import functools
import json
import os
import shutil
import signal
import sys
import time

import pytest
import torch
from harness import RECIPES, Job, assert_identical, column, demo, evaluation, fixture, rows, saved_steps, tensors
from on_ipu import DOUBLE, install_double, on_ipu

import common
import train_mae_ipu as recipe
from data.mae.demo import DEMO
from data.run import checkpoints

MAE = RECIPES["mae"]
ONE_IPU = "--ipus 1 --batch_size 2 --replica 2"  # three micro-batches for each replica
PIPELINE = "--ipus 2 --pipeline 2 1 1 1 --batch_size 1"


def report(out_dir):
    with open(f"{out_dir}.json") as file:
        return json.load(file)


def poprun(rank):
    mpi = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 0}
    return {**mpi, "POPDIST_NUM_TOTAL_REPLICAS": 4, "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def poptorch(monkeypatch):
    monkeypatch.syspath_prepend(DOUBLE)
    yield __import__("poptorch")
    for name in [name for name in sys.modules if name.startswith(("poptorch", "popart", "popdist"))]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        (ONE_IPU, "Sync"),
        (f"{PIPELINE} --async_type async --rts", "Async"),
        (f"{PIPELINE} --async_type rebatch --rebatched_worker_size 5 --workers 2 --ipu_model", "AsyncRebatched"),
    ],
)
def test_gives_the_torch_paths_losses_and_weights(unbroken, tmp_path, flags, mode):
    run = tmp_path / "run"
    on_ipu(run, flags).succeeds()
    assert column(run) == pytest.approx(column(unbroken(MAE)), abs=1e-5)
    assert column(run, "lr") == column(unbroken(MAE), "lr") and column(run, "lr")[0] == 0
    assert column(run, "samples") == column(unbroken(MAE), "samples") and "grad_norm" not in rows(run)[0]
    assert evaluation(run) == pytest.approx(evaluation(unbroken(MAE)), abs=1e-5)
    told = report(run)
    assert told["loader_mode"] == f"DataLoaderMode.{mode}" and told["loaders_running"] == 0
    assert told["inputs"] == [[[12, 32, 32, 3], "torch.uint8"], [[12, 64], "torch.int32"]]
    assert ("setOptimizerLocation" in told) == ("--rts" in flags)
    assert ("enableExecutableCaching" in told) != ("--ipu_model" in flags) != ("useIpuModel" not in told)
    assert "erf" in told["operations"] and not {"gelu", "gather"} & set(told["operations"])


def test_fine_tuning_gives_the_torch_paths_losses(unbroken, tmp_path):
    flags = "--task finetune --gelu_type tanh --clip 0.5"
    on_ipu(
        tmp_path / "run", f"{flags} --ipus 3 --batch_size 2 --async_type rebatch --rebatched_worker_size 3"
    ).succeeds()
    assert column(tmp_path / "run") == pytest.approx(column(unbroken(MAE, flags)), abs=1e-5)
    assert evaluation(tmp_path / "run")["loss"] == pytest.approx(evaluation(unbroken(MAE, flags))["loss"], abs=1e-5)
    assert report(tmp_path / "run")["stages"] == [["patch_embed", 0], ["blocks.1", 1], ["blocks.2", 2]]


@pytest.mark.parametrize("flags", ["--norm_pix_loss --loss_scale 512", "--task finetune --drop_path 0.5 --use_als"])
def test_half_precision_stays_half_and_resumes_exactly(tmp_path, flags):
    flags = f"--half --async_type async --ipus 1 --batch_size 6 {flags}"
    on_ipu(tmp_path / "whole", flags).succeeds()
    told = report(tmp_path / "whole")
    assert told["products"] == ["torch.float16"] and told["setPartialsType"] == "torch.float16"
    assert told["accum_type"] == ("torch.float32" if "finetune" in flags else "torch.float16")
    assert told["enableStochasticRounding"] and told["setAutomaticLossScaling"] == ("--use_als" in flags)
    assert told["loss_scaling"] == (512 if "512" in flags else 128)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(checkpoints.folder_for(str(tmp_path / "resumed"), 6))
    assert "after update 4" in on_ipu(tmp_path / "resumed", flags).succeeds().output
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def touch_stop_file_at_update_3(path):
    agree = common.agree

    def patched(progress, *args):
        if progress.step == 2:
            path.touch()
        return agree(progress, *args)

    common.agree = patched


def signal_the_group_at_update_3():
    agree = common.agree

    def patched(progress, *args):
        if progress.step == 2:
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                os.killpg(os.getpid(), number)
            time.sleep(0.3)  # for whatever they kill to end
        return agree(progress, *args)

    common.agree = patched


def test_the_asynchronous_loader_outlives_signals_to_the_process_group(tmp_path):
    on_ipu(tmp_path / "run", f"{ONE_IPU} --async_type async", signal_the_group_at_update_3).succeeds()
    assert saved_steps(tmp_path / "run") == [2, 3]


def test_graphcores_fine_tuning_has_the_settings_of_their_code_by_either_route(poptorch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.yml").write_text("tune:\n  model: vit_base_patch16\n")
    for route in ("--preset vit_base_finetune", "--config vit_base_finetune", "--config theirs.yml:tune"):
        cfg = recipe.parse_config(f"{route} --generated_data".split())
        assert (cfg.rts, cfg.memory_proportion, cfg.gelu_type) == (True, 0.12, "tanh")
        assert not recipe.parse_config(f"{route} --generated_data --rts=false".split()).rts


def test_two_hosts_under_poprun_stop_together_and_resume(unbroken, tmp_path):
    run, options = tmp_path / "run", {"ranks": 2, "environment": poprun}
    stop = functools.partial(touch_stop_file_at_update_3, run / "STOP")
    assert "4 x 1 IPUs" in on_ipu(run, "--ipus 1 --batch_size 1", stop, **options).succeeds().output
    assert saved_steps(run) == [2, 3] and report(run)["replicationFactor"] == 2
    on_ipu(run, "--ipus 1 --batch_size 1", **options).succeeds()
    assert column(run) == pytest.approx(column(unbroken(MAE)), abs=1e-5)
    assert column(run, "lr") == column(unbroken(MAE), "lr")  # from the batch of all hosts


def test_optimizer_state_does_not_cross_back_ends_or_layouts(unbroken, tmp_path):
    run = tmp_path / "run"
    on_ipu(run, f"{ONE_IPU} --steps 2").succeeds()
    demo(MAE, run).refuses("--device was 'ipu'")
    on_ipu(run, f"{ONE_IPU} --replica 1 --rts --half").refuses("--replica was 2", "--rts was", "--precision was")
    on_ipu(shutil.copytree(unbroken(MAE), tmp_path / "torch"), ONE_IPU).refuses("--device was 'torch'")
    demo(MAE, tmp_path / "new", f"--init {run} --steps 1").succeeds()
    torch.testing.assert_close(tensors(tmp_path / "new"), tensors(run))  # the first update has a rate of 0


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    on_ipu(tmp_path / "run", f"{ONE_IPU} --lr 1e30").refuses("update 3", "checkpoints are kept")
    assert saved_steps(tmp_path / "run") == [2] and column(tmp_path / "run", "step") == [1, 2]


def test_corrupt_images_are_replaced_and_named_as_in_torch(unbroken, tmp_path):
    unbroken(MAE)
    data = shutil.copytree(DEMO / "val", tmp_path / "data")
    for path in sorted(data.glob("*/*"))[::8]:
        path.write_bytes(b"not an image")
    demo(MAE, tmp_path / "torch", f"--data_path {data}").succeeds()
    output = on_ipu(tmp_path / "run", f"{ONE_IPU} --data_path {data} --async_type async").succeeds().output
    assert f"bad_image: {data}" in output and column(tmp_path / "run", "skipped_bad_image")[-1] > 0
    for key in ("loss", "skipped_bad_image", "samples"):
        assert column(tmp_path / "run", key) == pytest.approx(column(tmp_path / "torch", key), abs=1e-5)


def test_pod16_compiles_offline_without_data(tmp_path):
    small = "--width 32 --heads 2 --decoder_width 32 --decoder_heads 2 --input_size 32".split()
    argv = ["--config", "vit_base_pod16", "--compile_only", "--out_dir", tmp_path / "run", *small]
    Job(MAE.module, *argv, patch=functools.partial(install_double, tmp_path / "run.json")).succeeds()
    told = report(tmp_path / "run")
    assert [ipu for _, ipu in told["stages"]] == [0, 1, 2, 3, 0, 1, 2, 3]
    assert [name for name, _ in told["stages"]][3:6] == ["blocks.9", "decoder_embed", "decoder_blocks.2"]
    assert (told["gradientAccumulation"], told["replicationFactor"], told["inputs"][0][0][0]) == (172, 4, 4128)
    assert told["useOfflineIpuTarget"] == 2 and told["loss_scaling"] == 2**23 and "gelu" in told["operations"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ipus 2 --pipeline 2 2 1 1 --batch_size 1", ["--pipeline", "2 1 1 1"]),
        ("--ipus 2 --batch_size 2", ["needs 7 micro-batches", "not 6"]),
        ("--ipus 1 --batch_size 5", ["--global_batch 12", "--batch_size"]),
        ("--task probe", ["LARS", "--device"]),
        ("--precision bf16", ["bf16", "--half"]),
    ],
)
def test_what_an_ipu_cannot_do_is_refused_before_compiling(tmp_path, flags, words):
    on_ipu(tmp_path / "run", flags).refuses(*words)


def test_without_the_sdk_one_line_says_how_to_get_it(tmp_path):
    assert len(demo(MAE, tmp_path, "--device ipu").refuses("Poplar SDK").output.splitlines()) == 1


class Unsupported(torch.nn.Linear):
    def forward(self, x):
        return __import__("poptorch").identity_loss(super().forward(x).nan_to_num(), "mean")


@pytest.mark.golden
def test_the_double_knows_poptorchs_signatures(poptorch):
    """Where this is skipped, the tests above have checked calls against the stand-in's own signatures only."""
    fixture("specs", "poptorch_api.json")
    with pytest.raises(TypeError):
        poptorch.Options().replicationFactor(replicas=2)
    api = poptorch.api
    assert set(api.API["aten_handlers"]) >= api.SOME_OPERATIONS
    assert set(api.API["session_option_keys"]) >= api.SOME_SESSION_OPTIONS


def assert_refuses_what_poptorch_would(poptorch):
    options = poptorch.Options()
    model = Unsupported(2, 2)
    with pytest.raises(TypeError):
        poptorch.identity_loss(torch.zeros(1))
    with pytest.raises(ValueError, match="no option"):
        options._Popart.set("noSuchOption", 1)
    executor = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
    with pytest.raises(AttributeError, match="in use"):
        options.replicationFactor(2)
    with pytest.raises(RuntimeError, match="cannot compile nan_to_num"):
        executor.compile(torch.zeros(1, 2))


def test_the_double_refuses_what_poptorch_would(poptorch):
    assert_refuses_what_poptorch_would(poptorch)


def test_without_the_fixtures_the_double_says_so_and_still_checks(request, tmp_path, monkeypatch):
    monkeypatch.setenv("NANORECIPES_FIXTURES", str(tmp_path))
    with pytest.warns(UserWarning, match="signatures are not checked"):
        poptorch = request.getfixturevalue("poptorch")
    assert_refuses_what_poptorch_would(poptorch)


def hide_fixtures(empty_folder):
    os.environ["NANORECIPES_FIXTURES"] = str(empty_folder)


@pytest.mark.parametrize("flags", ["--norm_pix_loss", "--task finetune --drop_path 0.5 --gelu_type tanh --half"])
def test_the_doubles_short_lists_hold_all_that_the_recipe_uses(tmp_path, flags):
    hide = functools.partial(hide_fixtures, tmp_path)
    assert "is missing" in on_ipu(tmp_path / "run", f"{ONE_IPU} {flags} --compile_only", hide).succeeds().output


def test_the_names_of_the_first_release_still_train(poptorch, unbroken, tmp_path):
    expected = column(unbroken(MAE))
    flags = f"--preset demo --device ipu --steps 6 --precision fp32 --out_dir {tmp_path} {MAE.flags} {ONE_IPU}"
    cfg = recipe.parse_config(flags.split())
    data = recipe.open_data(cfg, training=True)
    plan = recipe.Plan(cfg, data.training.order.total)
    model = recipe.build_model(cfg, recipe.Start())
    steps = recipe.IpuSteps(cfg, model, plan, recipe.ipu_options(cfg, plan.accumulation, False))
    progress = recipe.restore(recipe.Start(), steps, plan, cfg)
    losses = []
    with steps.open(data.training, progress):
        for step in range(plan.steps):
            batch, tallies = steps.next_batch()
            losses.append(steps.update(batch, tallies, plan.lr(step), progress, None)["loss"])
    assert losses == pytest.approx(expected, abs=1e-5) and progress.step == 6
