"""Text encoders whose [CLS] tells nothing, other tokenizers, and the towers under --compile, --dry_run and in bf16."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
import xvlm_tables as tables
from harness import RECIPES, Job

import common
import train_xvlm as recipe
from data.batching.packing import Ragged
from data.run import checkpoints
from data.xvlm import evals, madeup, towers
from data.xvlm.demo import DEMO, TEXT
from data.xvlm.wordpieces import Vocabulary

XVLM = RECIPES["xvlm"]


def saved_towers(folder, cls_is_idle):
    """With `cls_is_idle`, the first layers have attention that adds next to nothing, so [CLS] stays as it came."""
    tables.entries("vqa", "val", 1)
    torch.manual_seed(0)
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=40, **TEXT))
    for layer in bert.encoder.layer[:2]:
        layer.attention.output.dense.weight.data *= 1e-3 if cls_is_idle else 3
    shutil.copytree(DEMO / "bert", folder / "bert")
    bert.save_pretrained(folder / "bert")
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **TEXT)).save_pretrained(folder / "vit")
    return f"--text_encoder {folder}/bert --vision_encoder {folder}/vit --image_res 32 --out_dir {folder}/run"


def built(flags):
    cfg = recipe.parse_config(flags.split())
    start = recipe.find_start(cfg)
    return recipe.build_model(cfg, start, recipe.find_parts(cfg, start)).eval()


def likeness_of_two_texts(model):
    ids = Ragged.of([[model.vocabulary.cls, *model.vocabulary.encode(text)] for text in ("red circle", "a blue cross")])
    one, other = model.text_features(model.text.encode(ids))
    return (one @ other).item()


@pytest.mark.parametrize(
    ("cls_is_idle", "flag", "by_mean", "said"),
    [(False, "", False, ""), (True, "", True, "note"), (True, "--text_pooling cls", False, "warning")],
)
def test_texts_are_told_apart_where_cls_is_the_same_for_all(tmp_path, capsys, cls_is_idle, flag, by_mean, said):
    model = built(f"{saved_towers(tmp_path, cls_is_idle)} --train_file x {flag}")
    assert towers.pools_by_mean(model.spec) == by_mean
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "[CLS]" in line] == said.split()
    assert (likeness_of_two_texts(model) > 0.9999) == (said == "warning")


def test_the_mean_is_of_each_rows_own_tokens():
    states = Ragged(torch.tensor([[1.0], [2.0], [6.0], [5.0]]), torch.tensor([3, 1]).numpy())
    assert recipe.row_means(states).heads().flatten().tolist() == pytest.approx([3, 5])


def test_the_choice_and_the_rate_of_random_weights_last_through_resuming_and_export(tmp_path):
    flags = f"{saved_towers(tmp_path, True)} {tables.flags('retrieval', tmp_path)} --batch_size 4 --workers 0"
    recipe.main(f"{flags} --device cpu".split())
    resumed = built(flags)
    assert towers.pools_by_mean(resumed.spec) and "text_proj" in resumed.FAST
    assert checkpoints.read_meta(checkpoints.committed(f"{tmp_path}/run")[0])["identity"]["from_towers"]
    tuned = built(f"--task retrieval --train_file x --init {tmp_path}/run --out_dir {tmp_path}/next")
    assert towers.pools_by_mean(tuned.spec) and not tuned.FAST

    recipe.main(f"--mode export --out_dir {tmp_path}/run".split())
    shutil.rmtree(tmp_path / "bert")
    shutil.rmtree(tmp_path / "vit")
    exported = recipe.from_pretrained(tmp_path / "run" / "export", "cpu").model
    assert likeness_of_two_texts(exported) == likeness_of_two_texts(resumed)
    assert "mean of its tokens" in (tmp_path / "run" / "export" / "README.md").read_text()


@pytest.mark.hub("sentence-transformers/all-MiniLM-L6-v2")
def test_the_real_minilm_has_an_idle_cls():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    vocabulary = Vocabulary(transformers.AutoTokenizer.from_pretrained(name))
    spec = towers.text_spec(name, {}, False, False)
    assert towers.spread_at_cls(name, spec, vocabulary, False) < towers.LEAST_SPREAD / 10
    assert towers.spread_at_cls(name, {"fusion_layer": 6}, vocabulary, False) > 5 * towers.LEAST_SPREAD


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ({"r_mean": 5.3, "r_mean_itc": 5.3, "r_mean_chance": 4.8}, "learnt next to nothing"),
        ({"r_mean": 30.0, "r_mean_itc": 35.0, "r_mean_chance": 5.0}, "--k_test 1"),
        ({"acc": 0.9, "acc_chance": 0.5}, None),
    ],
)
def test_scores_near_chance_are_pointed_out(capsys, results, words):
    evals.comment_on(results, 100)
    said = capsys.readouterr().out
    assert words in said if words else not said


class Pieces(SimpleNamespace):
    """As much of a tokenizer as Vocabulary asks for."""

    cls_token_id, sep_token_id, mask_token_id, all_special_ids = 0, 0, 0, (0,)

    def __len__(self):
        return len(self.pieces)

    def convert_ids_to_tokens(self, ids):
        return [self.pieces[i] for i in ids]


@pytest.mark.parametrize(
    "pieces",
    [["<s>", "\u2581a", "\u2581dog", "gy"], ["[CLS]", "a", "dog", "##gy", "\u0120", *map(str, range(20))]],
    ids=["sentencepiece", "wordpiece with RoBERTa's mark as a letter"],
)
def test_where_words_begin_in_a_multilingual_vocabulary(pieces):
    vocabulary = Vocabulary(Pieces(pieces=pieces))
    assert vocabulary.continues[1:4].tolist() == [False, False, True]
    assert vocabulary.decode([0, 1, 2, 3]) == "a doggy"


def tiny(task, vision, **flags):
    text = towers.text_spec("", {**TEXT, "vocab_size": 40}, False, True)
    cfg = recipe.Config(task=task, keep_fp32="none", **flags)
    parts = towers.Parts(vision, text, madeup.NoVocabulary())
    model = recipe.TASKS[task].model(cfg, parts)
    return cfg, model, madeup.trial_rows(madeup.source(cfg, model, parts, model.STREAMS[0]))


@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def test_with_a_swin_of_real_depth_nothing_is_compiled_past_torchs_limit(monkeypatch):
    swin = towers.vision_spec("swin", "", {"embed_dim": 8, "num_heads": [1, 1, 1, 1]}, True)
    cfg, model, batch = tiny("refcoco_bbox", swin, image_res=64, precision="fp32", compile=True)
    graphs = []
    compile_with = torch.compile

    def count(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda forward, **options: compile_with(forward, backend=count, **options))
    common.parallelize(model, model.blocks(), cfg, torch.device("cpu"), eager=model.vision.uncompiled)
    assert sum(model(batch).values()).isfinite()
    assert len(model.vision.blocks) == 24 and 0 < len(graphs) <= 8


def test_logits_in_bf16_survive_what_all_words_share():
    head = recipe.LanguageHead({"hidden_size": 64, "layer_norm_eps": 1e-5, "vocab_size": 40})
    x, words = torch.randn(5, 64), 0.1 * torch.randn(40, 64)
    with torch.autocast("cpu"):
        low = head(x, words + 100 * torch.randn(64)).log_softmax(-1)
    torch.testing.assert_close(low, head(x, words).log_softmax(-1), atol=0.05, rtol=0)


TRAINED = [name for name, task in recipe.TASKS.items() if not task.after]


@pytest.mark.parametrize("task", list({recipe.TASKS[name].model: name for name in TRAINED}.values()))
def test_every_task_has_a_dry_run(tmp_path, task):
    tables.entries("vqa", "val", 1)
    command = f"--preset demo --task {task} --max_length 7 --dry_run --out_dir {tmp_path}/run"
    recipe.main(f"{command} --output {tmp_path}/costs.json".split())
    costs = json.loads((tmp_path / "costs.json").read_text())
    assert costs["flops_per_update"] > 32 * costs["trained_parameters"] and not (tmp_path / "run").exists()


@pytest.mark.thorough
def test_the_published_preset_has_a_dry_run_without_any_file(tmp_path):
    command = f"--preset 4m --dry_run --world_size 8 --offline --output {tmp_path}/costs.json --out_dir {tmp_path}/run"
    Job(XVLM.module, *command.split()).succeeds()
    costs = json.loads((tmp_path / "costs.json").read_text())
    assert costs["parameters"] == 215_637_241 and costs["memory_per_device"] < 72e9
