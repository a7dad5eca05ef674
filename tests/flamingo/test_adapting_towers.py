"""--lora and --unfreeze: what trains and how fast, and that all of it is saved, resumed and exported."""

import harness
import pytest
import torch
from harness import Job, column, evaluation, tensors
from test_flamingo import RECIPE, build, demo, pixels, tiny_lm, whole_logits, world  # noqa: F401

import common
import train_flamingo as flamingo
from data.errors import UserError

EVERYTHING = "--lora --lora_r 2 --unfreeze both --lr 1e-2 --lr_lm 3e-3"


def peak_rates(model):
    """By the name of each weight that trains."""
    optimizer = flamingo.make_optimizer(model, model.cfg)
    common.set_lr(optimizer, model.cfg.lr, peak=model.cfg.lr)
    rate_of = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    return {name: rate_of[p] for name, p in common.trained(model).items()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lora", {"adapter": 0.5}),
        ("--unfreeze vision", {"vision": 0.05}),
        ("--unfreeze lm --lr_lm 0.25", {"lm": 0.25}),
        ("--unfreeze lm vision --lr_vision 0.125 --lora", {"vision": 0.125, "lm": 0.05, "adapter": 0.5}),
    ],
)
def test_each_part_trains_at_its_own_rate(tmp_path, flags, expected):
    found = {}
    for name, rate in peak_rates(build(tmp_path, "--lr", 0.5, *flags.split())).items():
        found.setdefault("adapter" if flamingo.is_adapter(name) else name.partition(".")[0], set()).add(rate)
    always = dict.fromkeys(["perceiver", "gated", "token_rows", "head_rows"], 0.5)
    assert found == {part: {rate} for part, rate in {**always, **expected}.items()}


def test_frozen_embeddings_stay_frozen_in_a_language_model_that_trains(tmp_path):
    model = build(tmp_path, "--unfreeze", "lm", "--freeze_lm_embeddings")
    frozen = {name for name, p in model.lm.named_parameters() if not p.requires_grad}
    assert frozen == {model.layout.embedding, model.layout.head}


def test_a_rate_of_zero_is_refused(tmp_path):
    with pytest.raises(UserError, match="leave lm out of --unfreeze"):
        build(tmp_path, "--unfreeze", "both", "--lr_lm", 0)


def test_adapted_towers_continue_a_run_and_resume_exactly_at_any_world_size(unbroken, tmp_path):
    flags = f"{EVERYTHING} --init {unbroken(RECIPE)}"
    one, sharded = tmp_path / "one", tmp_path / "sharded"
    assert "had no effect" not in demo(one, flags).succeeds().output
    moved = {key.removesuffix("/exp_avg") for key, moment in tensors(one, "optimizer").items() if moment.any()}
    layer = "lm.gpt_neox.layers.0.attention.query_key_value"
    assert {f"{layer}.lora_a", f"{layer}.weight", "vision.network.layernorm.weight"} <= moved

    flags += " --parallel fsdp --gradient_checkpointing"
    demo(sharded, flags, ranks=2).succeeds()
    assert column(sharded) == pytest.approx(column(one), abs=1e-4)
    assert evaluation(sharded)["loss"] == pytest.approx(evaluation(one)["loss"], abs=1e-4)
    harness.assert_resumes_exactly(RECIPE, sharded, flags, ranks=2)
    demo(one, "--lora --lora_r 2 --unfreeze lm").refuses("--unfreeze was")


@pytest.mark.parametrize(("family", "flags"), [("gpt2", "--lora"), ("llama", EVERYTHING)])
def test_an_export_has_the_adapters_merged_and_the_towers_as_trained(tmp_path, family, flags):
    run = tmp_path / "run"
    demo(run, [*tiny_lm(tmp_path, family), *flags.split(), "--steps", 3, "--lr", 3e-2], ranks=2).succeeds()
    Job(RECIPE.module, "--mode", "export", "--out_dir", run).succeeds()
    assert not [key for key in torch.load(run / "export" / "checkpoint.pt") if "lora" in key]

    def logits(model):
        ids = model.vocabulary.encode([model.vocabulary.image, "a red circle"])
        return whole_logits(model, ids, [pixels(0)])

    trained = flamingo.from_pretrained(run, "cpu").model
    exported = flamingo.from_pretrained(run / "export", "cpu", lora=False, unfreeze=[]).model
    torch.testing.assert_close(logits(exported), logits(trained))
    for name, p in trained.named_parameters():
        if flamingo.is_adapter(name):
            p.data.zero_()
    assert (logits(exported) - logits(trained)).abs().max() > 1e-3
