"""Edits to train_flamingo.py work, or stop with their fix. test_edits.py has those that all scripts share."""

import math

import pytest
import torch
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, edited, evaluation, rows, tensors

from data.flamingo.demo import DEMO
from data.flamingo.streams import seed_of
from data.run import checkpoints

FLAMINGO = RECIPES["flamingo"]
END_OF_LOSSES = "        return terms\n\n    def forward(self, batch"
PERCEIVER = "        self.perceiver = Perceiver(vision_width, cfg.perceiver_depth, cfg.perceiver_latents)\n"
TABLE = "DATA_STREAMS = {\n"
HARDWARE = "    # Hardware\n"


def exported(recipe, run):
    Job(recipe.module, "--mode", "export", "--out_dir", run).succeeds()
    return torch.load(run / "export" / "checkpoint.pt", weights_only=True)


def assert_evaluates_as_it_ended(recipe, run):
    after_training = evaluation(run)
    Job(recipe.module, "--mode", "eval", "--out_dir", run).succeeds()
    assert evaluation(run) == after_training


# A new loss term


def with_term(folder, term):
    new_end = END_OF_LOSSES.replace("return", f'terms["size"] = {term}\n        return')
    return edited(FLAMINGO, folder, (END_OF_LOSSES, new_end))


@pytest.mark.parametrize(
    "term",
    [
        'common.Term(h[:, 0].square().sum(), over="targets", weight=0.1)',
        pytest.param('common.Term(latents[..., 0].square().sum(), "images", 0.1)', marks=pytest.mark.thorough),
    ],
)
def test_a_new_term_is_weighted_averaged_logged_and_validated(unbroken, tmp_path, term):
    mine = with_term(tmp_path, term)
    one = tmp_path / "one"
    split = tmp_path / "split"
    demo(mine, one).succeeds()
    demo(mine, split, f"--parallel fsdp {FLAMINGO.accumulate} --eval_batch_size 3", ranks=2).succeeds()
    for row in rows(one):
        assert row["loss"] == pytest.approx(row["loss_laion"] + row["loss_mmc4"] + 0.1 * row["loss_size"])
    assert column(one, "loss_laion")[0] == column(unbroken(FLAMINGO), "loss_laion")[0]
    assert column(one, "grad_norm")[0] != column(unbroken(FLAMINGO), "grad_norm")[0]
    assert evaluation(split)["loss_size"] == pytest.approx(evaluation(one)["loss_size"], abs=1e-4)
    assert column(split) == pytest.approx(column(one), abs=1e-4)


def test_a_bare_tensor_as_a_term_stops_with_the_fix(tmp_path):
    demo(with_term(tmp_path, "h.square().mean()"), tmp_path / "run").refuses("'size'", 'Term(mean, over="passes")')


# New and thawed weights


def after_the_perceiver(folder, block):
    return edited(
        FLAMINGO,
        folder,
        (PERCEIVER, f"{PERCEIVER}        self.extra = {block}\n"),
        ("return self.perceiver(patches)", "return self.extra(self.perceiver(patches))"),
    )


def test_a_new_block_trains_resumes_and_is_not_dropped_by_an_export(unbroken, tmp_path):
    block = "nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(cfg.perceiver_latents), nn.Dropout(0.1))"
    mine = after_the_perceiver(tmp_path, block)
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert tensors(run)["extra.1.num_batches_tracked"] == 6  # in training mode after the validation at 3 too
    assert tensors(run, "optimizer")["extra.0.weight/exp_avg"].any()
    assert_resumes_exactly(mine, run)
    assert_evaluates_as_it_ended(mine, run)
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", "extra.0.weight")
    assert not (run / "export").exists()
    demo(mine, tmp_path / "next", f"--init {unbroken(FLAMINGO)}").refuses("missing: extra.", "--init_partial")


def test_a_new_weight_in_a_gated_block_is_not_dropped_by_an_export(tmp_path):
    gate = "        self.ff_gate = nn.Parameter(torch.zeros(1))\n"
    mine = edited(
        FLAMINGO,
        tmp_path,
        (gate, f"{gate}        self.norm_q = nn.LayerNorm(INNER)\n"),
        ("chunks.pad(q)", "chunks.pad(self.norm_q(q))"),
    )
    demo(mine, tmp_path / "run", "--steps 1").succeeds()
    Job(mine.module, "--mode", "export", "--out_dir", tmp_path / "run").refuses("no place for", "gated.0.norm_q.weight")


ADAPTER = """        mlp = lm.gpt_neox.layers[0].mlp
        mlp.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 64), nn.BatchNorm1d(1))
        mlp.register_forward_hook(lambda module, _, y: y + module.adapter(y.view(-1, 1, 64)).view_as(y))
"""


def test_a_weight_added_inside_the_language_model_is_saved_resumed_evaluated_and_named(tmp_path):
    mine = edited(FLAMINGO, tmp_path, (PERCEIVER, PERCEIVER + ADAPTER))
    adapter = "lm.gpt_neox.layers.0.mlp.adapter"
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert tensors(run, "optimizer")[f"{adapter}.1.weight/exp_avg"].any()
    assert tensors(run)[f"{adapter}.2.num_batches_tracked"] == 6
    assert_resumes_exactly(mine, run)
    assert_evaluates_as_it_ended(mine, run)
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", f"{adapter}.1.weight")


def test_thawed_weights_of_the_towers_are_saved_resumed_evaluated_and_exported(unbroken, tmp_path):
    thawed = ["lm.gpt_neox.layers[1].mlp", "lm.get_input_embeddings()", "lm.get_output_embeddings()"]
    thawed.append("vision.network.layernorm")
    lines = "".join(f"        {module}.requires_grad_(True)\n" for module in thawed)
    mine = edited(FLAMINGO, tmp_path, (PERCEIVER, PERCEIVER + lines))
    run = tmp_path / "run"
    flags = f"--init {unbroken(FLAMINGO)}"  # whose checkpoint has none of them
    demo(mine, run, flags).succeeds()
    moments = tensors(run, "optimizer")
    moved = {key.removesuffix("/exp_avg") for key, moment in moments.items() if moment.any()}
    assert {"lm.gpt_neox.embed_in.weight", "vision.network.layernorm.weight"} <= moved
    assert moved & {"lm.embed_out.weight", "lm.lm_head.weight"}
    assert_resumes_exactly(mine, run, flags)
    assert_evaluates_as_it_ended(mine, run)

    ours = tensors(run)["lm.gpt_neox.layers.1.mlp.dense_h_to_4h.bias"]
    for script in (mine, FLAMINGO):  # the unedited script loads them too
        theirs = exported(script, run)["lang_encoder.gpt_neox.layers.1.decoder_layer.mlp.dense_h_to_4h.bias"]
        assert ours.any() and torch.equal(theirs, ours)


# A new stream


def flags_of(name):
    return f"""    {name}_shards: str = source("")
    val_{name}_shards: str = source("")
    {name}_max_tokens: int = fixed(32, least=2)
    batch_size_{name}: Count = 16
    loss_multiplier_{name}: float = 0.5
"""


OWN_READER = '''def read_start(record, settings):
    """Only the first words of a text."""
    words = samples.text_member(record, "txt").split()
    return samples.plain_text(settings.vocabulary, " ".join(words[: settings.cfg.start_words]), settings.max_tokens)


'''


def test_a_stream_of_captions_needs_its_flags_and_one_row(unbroken, tmp_path):
    row = '    "web": StreamKind(samples.read_caption),\n'
    last_row = "has_images=False),\n"
    mine = edited(FLAMINGO, tmp_path, (HARDWARE, flags_of("web") + HARDWARE), (last_row, last_row + row))
    captions = DEMO / "shards" / "captions"
    flags = f"--web_shards {captions}/train --val_web_shards {captions}/val"
    reference = unbroken(FLAMINGO)
    run = tmp_path / "run"
    demo(mine, run, flags).succeeds()

    first = rows(run)[0]
    assert first["loss"] == pytest.approx(first["loss_laion"] + first["loss_mmc4"] + 0.5 * first["loss_web"])
    for key in ("loss_laion", "loss_mmc4"):  # they read the samples that they read without it
        assert first[key] == pytest.approx(rows(reference)[0][key], rel=1e-5)
    meta = checkpoints.read_meta(checkpoints.committed(str(run))[0])
    assert meta["progress"]["positions"] == {"laion": 6 * 12, "mmc4": 6 * 2, "web": 6 * 6}
    scores = evaluation(run)
    assert scores["loss_web"] == pytest.approx(scores["loss_laion"])  # the same held-out files
    assert scores["loss_web_shuffled_images"] == pytest.approx(scores["loss_laion_shuffled_images"])

    assert_resumes_exactly(mine, run, flags)
    demo(mine, run, f"{flags} --web_shards {captions}/val").refuses("--web_shards was")
    demo(mine, run, f"{flags} --web_max_tokens 5").refuses("--web_max_tokens was 32")


def test_a_stream_of_text_with_a_reader_and_a_frequency_of_its_own(tmp_path):
    more_flags = "    start_freq: CountOrZero = fixed(2)\n    start_words: Count = fixed(3)\n"
    row = '    "start": StreamKind(read_start, has_images=False),\n'
    mine = edited(
        FLAMINGO, tmp_path, (HARDWARE, flags_of("start") + more_flags + HARDWARE), (TABLE, OWN_READER + TABLE + row)
    )
    texts = DEMO / "shards" / "text"
    flags = f"--start_shards {texts}/train --val_start_shards {texts}/val --val_pile_shards {texts}/val --workers 1"
    demo(mine, tmp_path / "one", flags).succeeds()
    demo(mine, tmp_path / "two", flags, ranks=2).succeeds()
    assert [loss > 0 for loss in column(tmp_path / "one", "loss_start")] == [False, False, True, False, True, False]
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    scores = evaluation(tmp_path / "one")
    assert math.isfinite(scores["loss_start"]) and scores["loss_start"] != scores["loss_pile"]
    assert "loss_start_shuffled_images" not in scores


def test_each_stream_has_a_seed_of_its_own():
    assert [seed_of(name, 42) for name in ("laion", "mmc4", "pile")] == [126, 127, 128]
    names = ["laion", "mmc4", "pile", *(f"mine{number}" for number in range(100))]
    seeds = [seed_of(name, 42) for name in names] + [seed_of(name, 43) for name in names]
    assert len(set(seeds)) == len(seeds) and max(seeds) < 2**64


@pytest.mark.parametrize(
    ("flags", "row", "words"),
    [
        (flags_of("web"), "", ["--web_shards has no reader", "DATA_STREAMS"]),
        (flags_of("web"), '"web": None,\n', ["'web' has no reader", "StreamKind(function)"]),
        ("", '"web": StreamKind(samples.read_text),\n', ['web_shards: str = source("")', "batch_size_web: Count"]),
    ],
    ids=["no row", "no reader", "no flags"],
)
def test_half_a_stream_stops_with_the_fix(tmp_path, flags, row, words):
    mine = edited(FLAMINGO, tmp_path, (HARDWARE, flags + HARDWARE), (TABLE, TABLE + row))
    demo(mine, tmp_path / "run").refuses(*words)


def test_the_grounded_model_does_not_read_a_new_stream_as_one_of_its_own(tmp_path):
    row = '"web": StreamKind(samples.read_text),\n'
    mine = edited(RECIPES["grounded"], tmp_path, (HARDWARE, flags_of("web") + HARDWARE), (TABLE, TABLE + row))
    flags = f"--web_shards {DEMO}/shards/text/train"
    demo(mine, tmp_path / "run", flags).refuses("--web_shards", "RowBuilder.sample")
