"""Low precision follows fp32, or the part that does not stays in fp32; and FSDP and DDP hold no more than they must."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from harness import RECIPES, assert_resumes_exactly, column, demo, evaluation
from torch import nn

import common
from data.lora import demo as lora_demo
from data.run import checkpoints, precision

CPU = torch.device("cpu")


class Fragile(nn.Module):
    """Adds a large number and takes it away again, between two products. 16 bits lose all that was there."""

    def __init__(self, offset):
        super().__init__()
        self.up = nn.Linear(16, 16).requires_grad_(False)
        self.offset = offset
        self.up.bias += offset

    def forward(self, x):
        return (self.up(x).float() - self.offset).tanh()


class Toy(nn.Module):
    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16)
        self.sound = Fragile(0.0)
        self.fragile = Fragile(offset)

    def forward(self, x, named=True):
        h = self.fragile(self.sound(self.norm(self.first(x))))
        return {"main": common.Term((h - x).square().sum(), over="passes")}


def placed(offset, parts=("sound", "fragile"), start=None, **flags):
    model = Toy(offset)
    cfg = SimpleNamespace(**{"precision": "bf16", "keep_fp32": "auto", "mode": "train", **flags})
    rows = functools.partial(torch.randn, 8, 16, generator=torch.Generator().manual_seed(0))
    trial = common.Trial(rows, start or common.Start(), {name: [getattr(model, name)] for name in parts})
    common.place(model, [model.sound, model.fragile], cfg, CPU, trial)
    return model, cfg


@pytest.mark.parametrize("low", ["bf16", "fp16"])
def test_only_the_failing_part_stays_in_fp32(low, capsys):
    model, cfg = placed(30000.0, precision=low)
    assert (cfg.keep_fp32, cfg.precision) == ("fragile", low)
    assert "its part 'fragile' runs in fp32" in capsys.readouterr().out
    assert (model.sound.up.weight.dtype, model.fragile.up.weight.dtype) == (precision.DTYPES[low], torch.float32)
    x = torch.randn(4, 16)
    with common.autocast(low, CPU):
        inside = model.fragile(x)
    assert torch.equal(inside, model.fragile(x))


def test_a_sound_model_stays_in_low_precision_and_the_check_leaves_no_trace(capsys):
    untouched = Toy(0.0)
    random_state = torch.get_rng_state()
    model, cfg = placed(0.0)
    assert (cfg.keep_fp32, cfg.precision) == ("none", "bf16")
    assert capsys.readouterr().out.startswith("bf16 follows fp32 on a few rows (cosine 1.000, 1.00 times")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters()) and all(module.training for module in model.modules())
    torch.testing.assert_close(model.norm.state_dict(), untouched.norm.state_dict(), rtol=0, atol=0)


def test_without_a_part_to_blame_everything_runs_in_fp32():
    model, cfg = placed(30000.0, parts=["sound"])
    assert (cfg.keep_fp32, cfg.precision, model.sound.up.weight.dtype) == ("all", "fp32", torch.float32)


def test_the_flag_turns_the_check_off_or_names_the_part():
    assert placed(30000.0, keep_fp32="none")[0].fragile.up.weight.dtype == torch.bfloat16
    assert placed(0.0, keep_fp32="sound")[0].sound.up.weight.dtype == torch.float32
    with pytest.raises(common.UserError, match="choose from auto, none, sound, fragile, all"):
        placed(0.0, keep_fp32="vision")


@pytest.mark.parametrize(
    ("then", "resume", "mode", "expected"),
    [
        ({"precision": "bf16", "keep_fp32": "sound"}, True, "train", "sound"),
        ({"precision": "bf16", "keep_fp32": "sound"}, False, "eval", "sound"),
        ({"precision": "fp32", "keep_fp32": "all"}, True, "train", "all"),
        ({"precision": "bf16", "keep_fp32": "sound"}, False, "train", "none"),  # a new run decides for itself
        ({"precision": "fp16", "keep_fp32": "sound"}, True, "train", "none"),
        ({"precision": "bf16"}, True, "train", "none"),
    ],
)
def test_a_run_keeps_its_choice(then, resume, mode, expected):
    _, cfg = placed(0.0, start=common.Start("run", resume, {"config": then}), mode=mode)
    assert cfg.keep_fp32 == expected


def changed_gpt2(folder, change):
    lora_demo.write_demo()
    shutil.copytree(lora_demo.DEMO / "gpt2", folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in state.items():
        change(name, tensor)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


def sharpen_attention(name, tensor):
    if name.endswith("c_attn.bias"):
        tensor[len(tensor) // 3 : 2 * len(tensor) // 3] += 3000  # to every key, which changes nothing in fp32
    if name.endswith("c_attn.weight"):
        tensor *= 8


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_fragile_gpt2_trains_in_fp32_on_all_ranks(tmp_path, parallel):
    recipe = RECIPES["lora"]
    flags = f"--model_card {changed_gpt2(tmp_path / 'gpt2', sharpen_attention)} --parallel {parallel} --generate=false"
    demo(recipe, tmp_path / "fp32", f"{flags} --precision fp32", ranks=2).succeeds()
    job = demo(recipe, tmp_path / "bf16", f"{flags} --precision bf16", ranks=2).succeeds()
    assert job.output.count("do not follow those in fp32") == 1
    assert column(tmp_path / "bf16") == column(tmp_path / "fp32")
    assert checkpoints.read_meta(checkpoints.committed(str(tmp_path / "bf16"))[0])["config"]["keep_fp32"] == "all"


def test_in_bf16_fsdp_gives_ddps_numbers_and_evaluation_those_of_training(recipe, tmp_path):
    flags = f"--precision bf16 {recipe.splittable}"
    for parallel in ("ddp", "fsdp"):
        demo(recipe, tmp_path / parallel, f"{flags} --parallel {parallel}", ranks=2).succeeds()
        assert json.loads((tmp_path / parallel / "config.json").read_text())["keep_fp32"] == "none"
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "fsdp", key)[:2] == pytest.approx(column(tmp_path / "ddp", key)[:2], rel=1e-5)
    trained = evaluation(tmp_path / "ddp")
    demo(recipe, tmp_path / "ddp", f"{flags} --mode eval").succeeds()
    assert evaluation(tmp_path / "ddp") == pytest.approx(trained, rel=1e-6)


def test_a_run_in_bf16_resumes_exactly(tmp_path):
    demo(RECIPES["lora"], tmp_path / "run", "--precision bf16").succeeds()
    assert_resumes_exactly(RECIPES["lora"], tmp_path / "run", "--precision bf16")


def watch_passes(check):
    """Call check(parallel, last) after each backward pass."""
    sync_gradients = common.sync_gradients

    class Watching:
        def __init__(self, parallel, last):
            self.arguments = parallel, last

        def __enter__(self):
            self.inner = sync_gradients(*self.arguments)
            self.inner.__enter__()

        def __exit__(self, *error):
            self.inner.__exit__(*error)
            check(*self.arguments)

    common.sync_gradients = Watching


def holds_no_whole_gradient(model, last):
    groups = [unit._get_fsdp_state()._fsdp_param_group for unit in model.modules() if hasattr(unit, "unshard")]
    weights = [weight for group in groups if group for weight in group.fsdp_params]
    assert all(weight.unsharded_accumulated_grad is None and weight._unsharded_param.grad is None for weight in weights)
    print("checked a pass")


storages = []


def keeps_its_gradients_in_place(wrapper, last):
    storages.append({p.grad.untyped_storage().data_ptr() for p in wrapper.parameters() if p.requires_grad})
    if last and len(storages) > 4:  # DDP lays its buckets out anew after the first update
        assert storages[-1] == storages[-2]
        print("checked a pass")


@pytest.mark.parametrize(
    ("parallel", "check"), [("fsdp", holds_no_whole_gradient), ("ddp", keeps_its_gradients_in_place)]
)
def test_accumulation_takes_no_further_memory(tmp_path, parallel, check):
    flags = f"--train_batch_size 3 --parallel {parallel} --generate=false"
    job = demo(RECIPES["lora"], tmp_path, flags, ranks=2, patch=functools.partial(watch_passes, check)).succeeds()
    assert "checked a pass" in job.output
