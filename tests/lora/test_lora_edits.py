"""Edits to train_lora_gpt2.py work, or stop with their fix. test_edits.py has those that all scripts share."""

import pytest
import torch
import transformers
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, edited, evaluation, tensors

LORA = RECIPES["lora"]
MAIN_TERM = '            "main": common.Term(cross_entropy, over="targets"),\n'
LAST_NORM = "        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)\n"


def with_term(folder, term):
    return edited(LORA, folder, (MAIN_TERM, f'{MAIN_TERM}            "size": {term},\n'))


def test_a_new_term_is_weighted_averaged_logged_and_validated(unbroken, tmp_path):
    mine = with_term(tmp_path, 'common.Term(h[:, 0].square().sum(), over="targets", weight=0.1)')
    one, split = tmp_path / "one", tmp_path / "split"
    demo(mine, one).succeeds()
    demo(mine, split, f"--parallel fsdp {LORA.accumulate}", ranks=2).succeeds()
    main, size = column(one, "loss_main"), column(one, "loss_size")
    assert column(one) == pytest.approx([a + 0.1 * b for a, b in zip(main, size)])
    assert main[0] == column(unbroken(LORA))[0]
    assert column(one, "grad_norm")[0] != column(unbroken(LORA), "grad_norm")[0]
    assert evaluation(split)["loss_size"] == pytest.approx(evaluation(one)["loss_size"], abs=1e-4)
    assert column(split) == pytest.approx(column(one), abs=1e-4)


def test_a_mean_is_averaged_over_the_passes(tmp_path):
    mine = with_term(tmp_path, 'common.Term(h.square().mean(), over="passes")')  # 1, after an untrained LayerNorm
    demo(mine, tmp_path / "run", LORA.accumulate, ranks=2).succeeds()
    assert column(tmp_path / "run", "loss_size") == pytest.approx([1] * 6, abs=1e-3)
    assert evaluation(tmp_path / "run")["loss_size"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("h.square().mean()", ["'size'", 'Term(mean, over="passes")']),
        ('common.Term(h.sum(), over="words")', ["'words'", "targets, tokens, passes"]),
        ('common.Term(h.sum(1), over="targets")', ["'size'", ".sum()"]),
    ],
)
def test_a_term_that_cannot_be_averaged_stops_with_the_fix(tmp_path, term, words):
    demo(with_term(tmp_path, term), tmp_path / "run").refuses(*words)


def test_a_new_block_trains_resumes_and_is_not_dropped_by_an_export(unbroken, tmp_path):
    block = "nn.Sequential(nn.Linear(config.n_embd, config.n_embd), nn.BatchNorm1d(config.n_embd))"
    mine = edited(
        LORA,
        tmp_path,
        (LAST_NORM, f"{LAST_NORM}        self.extra = {block}\n"),
        ("return self.ln_f(x)", "return self.ln_f(x + self.extra(x))"),
    )
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert {"extra.0.weight", "extra.1.running_mean"} <= set(tensors(run))
    assert tensors(run, "optimizer")["extra.0.weight/exp_avg"].any()
    assert_resumes_exactly(mine, run)
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", "extra.0.weight")
    assert not (run / "export").exists()
    Job(LORA.module, "--mode", "eval", "--out_dir", run).refuses("unexpected: extra.")
    demo(mine, tmp_path / "next", f"--init {unbroken(LORA)}").refuses("missing: extra.", "--init_partial")


def test_a_thawed_weight_of_gpt2_is_saved_and_exported(tmp_path):
    mine = edited(LORA, tmp_path, (".requires_grad_(False)", '.requires_grad_(name.startswith("ln_f"))'))
    demo(mine, tmp_path / "run").succeeds()
    Job(mine.module, "--mode", "export", "--out_dir", tmp_path / "run").succeeds()
    trained = tensors(tmp_path / "run")["ln_f.bias"]
    assert trained.any()
    for folder in ("merged", "base"):
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "export" / folder)
        assert torch.equal(exported.transformer.ln_f.bias, trained)
