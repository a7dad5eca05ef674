"""X-VLM's tasks end to end, its stages, towers and files."""

import collections
import functools
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from harness import (
    RECIPES,
    Job,
    assert_identical,
    before_update,
    column,
    demo,
    evaluation,
    fixture,
    rows,
    tensors,
    touch,
)
from PIL import Image

import common
import train_xvlm as recipe
from data import boxes, convert_tasks
from data.batching.order import generator
from data.batching.packing import Ragged
from data.console import rank
from data.errors import Rejected, UserError
from data.formats import files, taskfiles, vit
from data.formats.lines import Lines
from data.run import checkpoints
from data.xvlm import original, towers
from data.xvlm.batches import Request, Source, Training
from data.xvlm.demo import DEMO, write_demo
from data.xvlm.evals import Reward
from data.xvlm.samples import Reader
from data.xvlm.wordpieces import Masking, Vocabulary

XVLM = RECIPES["xvlm"]
SHORT = "--steps 4 --eval_every 2 --max_length 8 --sc_train_sample_n 2"
TRAINED = [name for name, task in recipe.TASKS.items() if not task.after and name != recipe.Config.task]
TRAINED = [name for name in TRAINED if name not in {task.domain for task in recipe.TASKS.values()}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def world():
    if not DEMO.exists():
        write_demo()
    return DEMO


def last_stage(run):
    return run / "finetune" if (run / "finetune").exists() else run


def build(*argv):
    cfg = recipe.parse_config(list(map(str, argv)))
    start = recipe.find_start(cfg)
    return recipe.build_model(cfg, start, recipe.find_parts(cfg, start)).eval()


@pytest.mark.thorough
@pytest.mark.parametrize("task", TRAINED)
def test_every_task_trains_resumes_and_evaluates_on_two_ranks(unbroken, tmp_path, task):
    sharded = "--parallel fsdp" if TRAINED.index(task) % 2 or "weakly" in task else ""
    flags = f"--task {task} --init {unbroken(XVLM)} {SHORT} {sharded}"
    whole = unbroken(XVLM, flags, 2)
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(checkpoints.folder_for(str(last_stage(run)), 4))
    assert "after update 2" in demo(XVLM, run, flags, ranks=2).succeeds().output
    assert_identical(last_stage(run), last_stage(whole))
    assert evaluation(run) == evaluation(whole) and (run / "DONE").exists()

    (run / "eval.json").unlink()
    assert "training" not in Job(XVLM.module, "--evaluate", "--output_dir", run).succeeds().output
    assert evaluation(run) == pytest.approx(evaluation(whole), abs=1e-6)  # on one rank
    assert any(key.startswith("test_") for key in evaluation(run)) and "loss" in evaluation(run)
    assert Image.open(last_stage(run) / "samples" / f"{task}.png").width > 500


@pytest.mark.parametrize("task", ["vqa", "coco_captioning_scst", "re_bbox", "nlvr"])
def test_fine_tuning_gives_the_same_losses_with_accumulation(unbroken, task):
    sharded = "--parallel fsdp" if TRAINED.index(task) % 2 else ""
    flags = f"--task {task} --init {unbroken(XVLM)} {SHORT}"
    two, passes = unbroken(XVLM, f"{flags} {sharded}", 2), unbroken(XVLM, f"{flags} --batch_size 6")
    assert column(last_stage(two)) == pytest.approx(column(last_stage(passes)), abs=1e-4)


def keep_gradients(path, step, optimizer):
    if step == 1 and rank() == 0 and not path.exists():
        torch.save([p.grad.clone() for group in optimizer.param_groups for p in group["params"]], path)


def only_contrast(then):
    recipe.Retrieval.matching_loss = lambda self, x, _: 0 * self.itm_head(x).sum()
    then()


def test_the_contrastive_gradient_is_that_of_the_whole_batch(unbroken, tmp_path):
    def gradients(name, flags="", ranks=1):
        patch = functools.partial(only_contrast, before_update(keep_gradients, tmp_path / f"{name}.pt"))
        flags = f"--task itr_coco --init {unbroken(XVLM)} --steps 1 {flags}"
        demo(XVLM, tmp_path / name, flags, ranks=ranks, patch=patch).succeeds()
        return torch.load(tmp_path / f"{name}.pt")

    one = gradients("one")
    assert sum(grad.abs().sum() for grad in one) > 1
    torch.testing.assert_close(gradients("two", ranks=2), one, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(gradients("passes", "--batch_size 3", ranks=2), one, atol=1e-5, rtol=1e-4)
    published = [grad if grad.shape == (1,) else grad / 8 for grad in one]  # all but the temperature
    torch.testing.assert_close(gradients("eighth", "--itc_grad_weight 0.125"), published, atol=1e-5, rtol=1e-4)


def test_box_losses_are_logged_only_where_they_were_measured(unbroken):
    logged = rows(unbroken(XVLM))
    assert {"loss_bbox" in row for row in logged} == {True, False}
    assert all(("loss_bbox" in row) == ("loss_itc_regions" in row) for row in logged)
    assert all(row["loss"] == pytest.approx(row["loss_itc"] + row["loss_itm"] + row["loss_mlm"]) for row in logged)


def test_the_optimizer_follows_the_originals_rule():
    p = torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
    optimizer = recipe.AdamW([{"params": [p], "decay": 0.5}], betas=(0.9, 0.98), fused=True)
    weight, m, v = p.detach().clone(), 0, 0
    for t in range(1, 4):
        p.grad = grad = torch.tensor([1e-8 * t, -1.0], dtype=torch.float64)
        optimizer.param_groups[0]["lr"], optimizer.taken = 0.1, 0  # as after a resume
        optimizer.step()
        m, v = 0.9 * m + 0.1 * grad, 0.98 * v + 0.02 * grad**2
        weight = (weight - 0.1 * (1 - 0.98**t) ** 0.5 / (1 - 0.9**t) * m / (v.sqrt() + 1e-8)) * (1 - 0.1 * 0.5)
        torch.testing.assert_close(p.detach(), weight)


# Stages


def test_a_chain_resumes_in_its_first_stage_and_can_skip_it(unbroken, tmp_path):
    flags = f"--task refcoco_bbox --init {unbroken(XVLM)} {SHORT}"
    whole, run = unbroken(XVLM, flags), tmp_path / "run"
    demo(XVLM, run, flags, patch=before_update(touch, run / "STOP", 3)).succeeds()
    assert (
        column(run / "domain", "step") == [1, 2, 3] and not (run / "finetune").exists() and not (run / "DONE").exists()
    )
    demo(XVLM, run, flags).succeeds()
    for stage in ("domain", "finetune"):
        assert_identical(run / stage, whole / stage)
    Job(XVLM.module, "--mode", "eval", "--init", run, "--out_dir", tmp_path / "eval").succeeds()
    assert evaluation(tmp_path / "eval") == evaluation(whole)
    demo(XVLM, tmp_path / "early", f"{flags} --test_file /no/such.json").refuses("--test_file")
    assert not (tmp_path / "early").exists()
    demo(XVLM, tmp_path / "skipped", f"--task refcoco_bbox {SHORT} --load_ckpt_from {whole}/domain").succeeds()
    assert not (tmp_path / "skipped" / "domain").exists()
    assert_identical(tmp_path / "skipped" / "finetune", whole / "finetune")


def test_evaluation_never_trains_and_never_leaves_weights_random(unbroken, tmp_path):
    demo(XVLM, tmp_path / "run", f"--task nlvr --evaluate --checkpoint {unbroken(XVLM)}").refuses("missing: cls_head")
    demo(XVLM, tmp_path / "run", "--task nlvr --evaluate").refuses("needs weights")
    assert not (tmp_path / "run").exists()
    output = demo(XVLM, tmp_path / "run", f"--task itr_coco --evaluate --checkpoint {unbroken(XVLM)}").succeeds().output
    assert "in the pre-training layout; not used: bbox_head, text.head" in output
    assert evaluation(tmp_path / "run")["r_mean"] == evaluation(unbroken(XVLM))["r_mean"]


@pytest.mark.parametrize("task", [name for name, task in recipe.TASKS.items() if task.after])
def test_a_vlue_demo_trains_what_it_needs_first(tmp_path, task):
    demo(XVLM, tmp_path, f"--task {task} --steps 1 --max_length 8").succeeds()
    assert (tmp_path / "pretrain" / "DONE").exists() and (tmp_path / recipe.TASKS[task].after / "DONE").exists()
    assert {"r_mean", "acc", "test_d"} & set(evaluation(tmp_path)) and not (tmp_path / "checkpoints").exists()


def scores_that_peak_first():
    accuracies = iter([0.1, 0.9, 0.1, 0.1])  # at each evaluation, of the shuffled predictions and of the real ones
    recipe.VQA.score = lambda *_: {"acc": next(accuracies, 0.5)}


def test_the_best_weights_on_the_validation_data_are_tested(unbroken, tmp_path):
    demo(XVLM, tmp_path, f"--task vqa --init {unbroken(XVLM)} {SHORT}", patch=scores_that_peak_first).succeeds()
    best = max((row["val_acc"], row["step"]) for row in rows(tmp_path) if "val_acc" in row)[1]
    assert evaluation(tmp_path)["step"] == best == 2
    answers = json.loads((tmp_path / "result" / "vqa_result_epoch0.json").read_text())
    assert len(answers) == 6 and all(set(row) == {"question_id", "answer"} for row in answers)


@pytest.mark.parametrize(
    ("task", "count", "sentences", "expected"),
    [
        ("pretrain_4m_base", 2, ["a red circle", "a cross"], "2. a"),
        ("vqa", 1, ["What colour is the top shape?"], "shape? "),
        ("nlvr", 2, ["There is red."], "There is red. "),
        ("refcoco_bbox", 1, ["the red circle"], "circle: ["),
        ("refcoco_weakly", 1, ["the red circle"], "the red circle"),
        ("coco_captioning", 1, [], ".png: "),
    ],
)
def test_sampling_and_export(unbroken, world, tmp_path, task, count, sentences, expected):
    start = f"--preset demo --task {task} --out_dir {tmp_path}/run --max_length 8".split()
    model = build(*start, "--load_ckpt_from", unbroken(XVLM))
    torch.save(original.to_original(model.state_dict(), False), "theirs.th")
    start += ["--init", tmp_path / "theirs.th"]
    question = ["--images", *sorted(world.glob("val/*"))[:count], "--text", *sentences]
    assert expected in Job(XVLM.module, *start, "--mode", "sample", *question).succeeds().output
    assert (last_stage(tmp_path / "run") / "samples" / f"{task}.png").exists()
    recipe.export(recipe.parse_config([*map(str, start), "--mode", "export"]))
    exported = torch.load(last_stage(tmp_path / "run") / "export" / "model_state.th", weights_only=True)
    torch.testing.assert_close(exported["model"], torch.load("theirs.th"), rtol=0, atol=0)


# Flags and files

ORIGINAL_YAML = """
train_file: ["hdfs://host/a", "hdfs://host/b"]
train_dataset_size: 5114489
images: {image_key: "picture", is_image_rpath: False, caption_key: "desc", tokenized: False, batch_size: 64}
regions: {tokenized: True, iter_perc: 0.25, batch_size: 32, max_images: 12, max_regions: 4, num_workers: 2}
use_swin: True
vision_config: 'configs/config_swinB_224.json'
patch_size: 32
text_encoder: 'data/bert-base-uncased'
ckpt_frequent_step: 50000
optimizer: {opt: adamW, lr: 2e-4, weight_decay: 0.02, lr_mult: 2}
schedular: {sched: linear, lr: 1e-4, epochs: 3, num_warmup_steps: 0.1}
accelerator: {SYNCBN: false, FP16_OPT_LEVEL: O1, RNG_SEED: 42, GRAD_ACCUMULATE_STEPS: 1, CLIP_GRAD_NORM: 2.0}
"""


def assert_has(cfg, **expected):
    assert {flag: getattr(cfg, flag) for flag in expected} == expected


def test_the_originals_yaml_and_which_stage_it_configures(tmp_path, capsys):
    (tmp_path / "one.yaml").write_text(ORIGINAL_YAML)
    (tmp_path / "two.yaml").write_text("batch_size: 7\ntrain_file: mine.json\n")
    line = "--task coco_capt_domain_x --config one.yaml --config_finetune two.yaml --bs 14 --seed 3 --output_dir out"
    first, second = recipe.parse_stages([*line.split(), "--checkpoint", "x.th", "--output_hdfs", "hdfs://host/o"])
    assert_has(first, task="coco_captioning_domain", out_dir="out/domain", init="x.th", global_batch=None)
    assert_has(first, lr=2e-4, epochs=3, clip=2.0, caption_key="desc", region_tokenized=True)
    assert_has(first, batch_size=64, region_batch_size=32, image_res=224, prompt="", seed=3)
    assert_has(second, init="out/domain", out_dir="out/finetune", global_batch=14, batch_size=7)
    assert_has(second, lr=1e-5, image_res=384, train_file=["mine.json"], val_file=[], seed=3)
    assert "--output_hdfs has no effect" in capsys.readouterr().out
    assert towers.text_encoder(first.text_encoder, False) == "google-bert/bert-base-uncased"
    (tmp_path / "one.yaml").write_text("optimizer: {rate: 1}")
    with pytest.raises(UserError, match="optimizer.rate is not a setting"):
        recipe.parse_stages(line.split())


def test_without_flags_a_task_has_the_originals_files_and_settings(tmp_path):
    cfg = recipe.parse_config(["--task", "itr_flickr"])
    assert (cfg.val_file, cfg.image_root, cfg.k_test) == (["data/finetune/flickr30k_val.json"], "images/", 128)
    assert len(recipe.parse_config(["--task", "vqa"]).train_file) == 3
    assert recipe.parse_config(["--task", "eval_vlue_vqa"]).mode == "eval"
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "Retrieval_flickr.yaml").write_text("k_test: 5")
    assert recipe.parse_config(["--task", "itr_flickr"]).k_test == 5


def test_the_published_schedule():
    cfg = recipe.parse_config("--preset 4m --train_file a --train_file_regions b".split())
    plan = recipe.Plan(cfg, [Source(flag, [{}], None) for flag in ("train_file", "train_file_regions")])
    assert (plan.epoch, plan.steps, plan.warmup, plan.accumulation) == (4995, 41 * 4995, 2500, 8)
    assert (plan.group_rows, plan.group_records) == (128, 48)
    assert np.mean([len(plan.streams(step)) for step in range(1000)]) == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--task itr", ["--task", "itr_coco"]),
        ("--dist 1", ["launch/xvlm.sh"]),
        ("--caption_key desc", ["--train_file", '"desc"', "--caption_key"]),
        ("--image_key jpg", ['no "jpg"']),
        ("--image_root /no/such", ["--image_root", "/no/such/val"]),
        ("--image_res 36", ["--image_res 36", "8"]),
        ("--group_size 5", ["--group_size"]),
        ("--val_file WORLD/nlvr_val.json", ["--val_file", "entry 1", '"image"']),
        ("--text_encoder /no/bert", ["--text_encoder", "/no/bert"]),
        ("--pretrained_towers --vision_encoder /no/vit", ["--vision_encoder", "/no/vit"]),
        ("--task refcoco_weakly --init START --block_num 1", ["--block_num", "2 to 3"]),
        ("--task nlvr --init START --group_size 2", ["3 rows"]),
    ],
)
def test_wrong_flags(unbroken, world, tmp_path, flags, words):
    demo(XVLM, tmp_path / "run", flags.replace("WORLD", str(world)).replace("START", str(unbroken(XVLM)))).refuses(
        *words
    )


def test_a_batch_without_any_negative_trains(tmp_path):
    demo(XVLM, tmp_path, "--global_batch 1 --group_size 1 --steps 3").succeeds()
    assert column(tmp_path, "skipped_updates")[-1] == 0 and column(tmp_path, "loss_itc") == [0, 0, 0]


@pytest.mark.parametrize("form", ["plain", "windows", "utf-16", "list"])
def test_line_files_as_people_save_them(tmp_path, form):
    records = [{"caption": f"é {i}"} for i in range(3)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    content = {
        "plain": "\n".join(lines).encode(),
        "windows": ("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"),
        "utf-16": "\n".join(lines).encode("utf-16"),
        "list": json.dumps(records, indent=1).encode(),
    }
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data" / "part-0").write_bytes(content[form])
    (tmp_path / "my data" / "_SUCCESS").write_text("x")
    found = Lines([str(tmp_path / "my data")], False)
    assert found.counts == [3] and [found.record(0, i)[1] for i in range(3)] == records


def test_corrupt_records_and_held_out_images_are_counted(world, tmp_path):
    good = (world / "images.jsonl").read_text().splitlines()[:20]
    bad = [
        '{"binary": "cut',
        '{"binary": "AAAA", "caption": "x"}',
        json.dumps({**json.loads(good[0]), "caption": "?!"}),
    ]
    (tmp_path / "lines.jsonl").write_text("\n".join(good + bad))
    entries = json.loads((world / "captions_val.json").read_text())[:5]
    (tmp_path / "val.json").write_text(
        json.dumps([{**entries[0], "image": str(tmp_path / "lines.jsonl")}, *entries[1:]])
    )
    output = (
        demo(XVLM, tmp_path / "run", f"--train_file {tmp_path}/lines.jsonl --val_file {tmp_path}/val.json")
        .succeeds()
        .output
    )
    assert all(rows(tmp_path / "run")[-1][key] for key in ("skipped_bad_json", "skipped_bad_image", "filtered_empty"))
    assert "lines.jsonl, record 21" in output and evaluation(tmp_path / "run")["skipped_bad_image"] == 1


@pytest.fixture
def vocabulary(world):
    from transformers import AutoTokenizer

    return Vocabulary(AutoTokenizer.from_pretrained(world / "bert"))


def test_special_tokens_in_text_stay_text(vocabulary):
    unknown = vocabulary.tokenizer.unk_token_id
    for tokenized in (False, True):
        assert set(vocabulary.encode("[SEP] [MASK] red", tokenized)) & vocabulary.special == {unknown}


def test_masks_keep_to_their_budget_and_cover_whole_words(vocabulary):
    vocabulary.continues[[6, 7]] = True  # the word 5, 6, 7
    ids, fates = [2, 8, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15], collections.Counter()
    for seed in range(600):
        masked, places = Masking(0.25, 8, True, 0.0)(ids, vocabulary, generator(seed))
        assert (
            len(places) == 3
            and 0 not in places
            and len({2, 3, 4} & set(places)) != 1
            or len(set(places) - {2, 3, 4}) == 2
        )
        assert all(a == b for i, (a, b) in enumerate(zip(ids, masked)) if i not in places)
        fates.update(
            "mask" if masked[i] == vocabulary.mask else "kept" if masked[i] == ids[i] else "other" for i in places
        )
    assert [fates[fate] / 1800 for fate in ("mask", "kept", "other")] == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert [len(Masking(most=2)([2] + [8] * n, vocabulary, generator(0))[1]) for n in (1, 5, 30)] == [1, 2, 2]


def test_boxes_follow_their_image_through_crops_and_flips(vocabulary, tmp_path):
    image = Image.new("RGB", (200, 120))
    image.paste("white", (30, 40, 90, 100))
    image.save(tmp_path / "x.png")
    reader = Reader(vocabulary, 64, 16, True, 30, 40, rand_augment=False, careful_hflip=True)
    reader.layout.is_image_rpath, sides = True, set()
    for seed in range(40):
        text = "red" if seed % 2 else "red on the left"
        record = {
            "binary": str(tmp_path / "x.png"),
            "caption": "a",
            "elems": [{"bb": [30, 40, 60, 60], "caption": text}],
        }
        entry = {"urls": [record["binary"]], "text": text, "bbox": [30, 40, 60, 60]}
        for (pixels,), found in (
            reader.regions(record, generator(seed)),
            reader.expression_with_box(entry, generator(seed)),
        ):
            y, x = (pixels[..., 0] > 127).nonzero()
            assert boxes.from_centre(found[-1].box, 64, 64) == pytest.approx(
                [x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1], abs=1.1
            )
            assert (
                found[-1].visible is None
                or found[-1].visible[1 + 4 * (y // 16) + x // 16].all()
                and found[0].box is None
            )
            sides.add((text, found[-1].box[0] > 0.76))
    assert ("red", True) in sides and ("red on the left", True) not in sides
    with pytest.raises(Rejected, match="no box lies"):
        reader.regions({**record, "elems": [{"bb": [300, 0, 5, 5], "caption": "x"}]}, generator(0))


def test_repeated_region_rows_are_not_each_others_negatives(vocabulary, world):
    source = Source(
        "flag", Lines([str(world / "regions.jsonl")], False), Reader(vocabulary, 32, 8, True, 30, 40).regions
    )
    batch, _ = Training([source])(Request(0, [range(1), range(1, 2)], 5, 20, 30))
    assert len(batch.idx) == 10 and len(batch.idx.unique()) <= 4 and batch.idx.min() >= 20
    assert not (
        batch.rivals & ((batch.idx[:, None] == batch.idx).numpy() | (batch.image_of[:, None] != batch.image_of))
    ).any()


def test_refcocos_official_files(tmp_path):
    folder = tmp_path / "refcoco+"
    folder.mkdir()
    Image.new("RGB", (40, 30)).save(folder / "COCO_train2014_000000000007.jpg")
    refs = [{"ref_id": 1, "ann_id": 5, "image_id": 7, "split": "testA", "sentences": [{"sent": "a"}, {"sent": "b"}]}]
    (folder / "refs(unc).p").write_bytes(pickle.dumps(refs, 2))
    image = {"id": 7, "height": 30, "width": 40, "file_name": "COCO_train2014_000000000007.jpg"}
    (folder / "instances.json").write_text(
        json.dumps({"images": [image], "annotations": [{"id": 5, "bbox": [1, 2, 3, 4]}]})
    )
    (tmp_path / "dets.json").write_text('{"7": [[0, 0, 9, 9, 0.5]]}')
    entries = [{"image": image["file_name"], "text": "a", "ref_id": 1}]
    taskfiles.add_boxes(entries, str(tmp_path))
    taskfiles.add_detections(entries, "dets.json")
    assert (entries[0]["bbox"], entries[0]["split"], entries[0]["dets"]) == ([1, 2, 3, 4], "testA", [[0, 0, 9, 9, 0.5]])
    convert_tasks.main(["refcoco", str(folder / "refs(unc).p"), "out.json", "--image_root", str(folder)])
    assert [(e["text"], e["image"]) for e in json.loads(files.read_bytes("out.json"))] == [
        (t, image["file_name"]) for t in "ab"
    ]
    assert boxes.hottest(np.zeros((2, 2), np.float32), [[0, 0, 9, 9]], 40, 30) == [0, 0, 40, 30]


def test_ciders_pickle_is_read_but_no_code(tmp_path):
    table = {"document_frequency": collections.defaultdict(float, {("a",): 2.0}), "ref_len": 4}
    (tmp_path / "words.p").write_bytes(pickle.dumps(table, 2))
    assert Reward.read("words.p")(["a b"], [["a b."]]) == pytest.approx([7.5])
    (tmp_path / "words.p").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(UserError, match="only plain data"):
        Reward.read("words.p")


CONVERSIONS = {
    "itr_coco": "gallery coco/annotations/captions_val2017.json",
    "coco_captioning": "pairs coco/annotations/captions_val2017.json",
    "vqa": "vqa task_samples/vqav2/questions.json --annotations DATA/task_samples/vqav2/annotations.json",
    "vqa_480": "vqa task_samples/vqa_coco/questions_val.json --images DATA/coco "
    "--annotations DATA/task_samples/vqa_coco/annotations_val.json",
    "refcoco_bbox": "refcoco task_samples/refcoco/refcoco+.json",
    "refcoco_weakly": "refcoco task_samples/refcoco/refcocog.json",
    "refcoco_block_num_search": "refcoco task_samples/refcoco/refcoco.json",
    "nlvr": "nlvr2 task_samples/nlvr/dev/dev.json",
}


@pytest.mark.golden
@pytest.mark.parametrize("task", CONVERSIONS)
def test_real_files_convert_and_train(unbroken, tmp_path, task):
    kind, source, *more = CONVERSIONS[task].replace("DATA", str(fixture("data"))).split()
    convert_tasks.main([kind, str(fixture("data", source)), "data.json", *more])
    convert_tasks.main(
        ["answers", str(fixture("data", "task_samples/vqa_coco/annotations_train.json")), "answers.json"]
    )
    flags = f"--task {task} --load_ckpt_from {unbroken(XVLM)} --steps 1 --max_length 8"
    flags += f" --answer_list {tmp_path}/answers.json"
    data = " ".join(f"--{split}_file {tmp_path}/data.json" for split in ("train", "val", "test"))
    demo(XVLM, tmp_path / "run", f"{flags} {data} --crop_scale 0.5 --rand_augment").succeeds()
    assert np.isfinite(evaluation(tmp_path / "run")["loss"])


@pytest.mark.golden
def test_coco_and_shards_pre_train_and_nlvr2_converts(tmp_path, capsys):
    for kind, name in [("images", "captions"), ("regions", "instances")]:
        convert_tasks.main([kind, str(fixture("data", f"coco/annotations/{name}_val2017.json")), f"{kind}.jsonl"])
    data = f"--train_file {tmp_path}/images.jsonl {fixture('data', 'task_samples/img2dataset')}"
    demo(XVLM, tmp_path / "run", f"{data} --train_file_regions {tmp_path}/regions.jsonl --rand_augment").succeeds()
    assert not any(value for key, value in rows(tmp_path / "run")[-1].items() if key.startswith("skipped"))
    convert_tasks.main(
        [
            "nlvr2",
            str(fixture("data", "task_samples/nlvr2/dev.json")),
            "nlvr.json",
            "--images",
            "i",
            "--image_root",
            "i",
        ]
    )
    first = json.loads(files.read_bytes("nlvr.json"))[0]
    assert first["images"] == ["dev/dev-850-0-img0.png", "dev/dev-850-0-img1.png"] and first["label"] == "False"
    assert "the images of 40 entries are not in" in capsys.readouterr().out


# Towers

SIZES = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, num_hidden_layers=2)


def save_towers(world, kind):
    import transformers as hub

    made = {
        "vit": lambda: hub.ViTForImageClassification(hub.ViTConfig(image_size=32, patch_size=8, **SIZES)),
        "clip": lambda: hub.CLIPModel(
            hub.CLIPConfig(text_config=SIZES, vision_config=dict(SIZES, image_size=32, patch_size=8))
        ),
        "swin": lambda: hub.SwinModel(
            hub.SwinConfig(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
        ),
    }
    vision, text = made[kind]().eval(), hub.BertForPreTraining(hub.BertConfig(vocab_size=40, **SIZES)).eval()
    for p in [*vision.parameters(), *text.parameters()]:
        p.data += 0.1 * torch.randn_like(p)
    vision.save_pretrained("vision")
    shutil.copytree(world / "bert", "text")
    text.save_pretrained("text")
    return vision, text


@pytest.mark.parametrize("kind", ["vit", "clip", "swin"])
def test_towers_from_transformers_folders(world, tmp_path, kind):
    vision, text = save_towers(world, kind)
    if kind == "vit":
        (tmp_path / "vision" / "preprocessor_config.json").write_text(
            '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
        )
    model = build(*"--train_file x --vision_encoder vision --text_encoder text --image_res 32".split())
    pixels, ids = torch.rand(2, 3, 32, 32), torch.tensor([[2, 7, 9, 30]])
    normalised = (pixels - torch.tensor(towers.MEAN).view(3, 1, 1)) / torch.tensor(towers.STD).view(3, 1, 1)
    theirs = {
        "vit": lambda: vision.vit(2 * pixels - 1).last_hidden_state,
        "clip": lambda: vision.vision_model.post_layernorm(vision.vision_model(normalised).last_hidden_state),
        "swin": lambda: vision(normalised).last_hidden_state,
    }[kind]()
    sight = model.vision(normalised, None, None)
    torch.testing.assert_close(sight.spread(sight.table)[:, -theirs.shape[1] :], theirs, atol=1e-5, rtol=1e-4)
    states = model.text.encode(Ragged.of(ids.tolist()))
    x, _ = model.text.layers[1](states.values, model.text.where(states), None, None)  # without looking at an image
    torch.testing.assert_close(model.text.logits(x), text(ids).prediction_logits[0], atol=1e-5, rtol=1e-4)


def test_the_mae_recipes_export_as_a_frozen_tower(unbroken, world, tmp_path):
    run = shutil.copytree(unbroken(RECIPES["mae"]), tmp_path / "mae")
    Job("train_mae_ipu", "--mode", "export", "--out_dir", run).succeeds()
    save_towers(world, "vit")
    flags = f"--vision_encoder {run}/export --vision_config= --text_encoder {tmp_path}/text --pretrained_towers"
    demo(
        XVLM, tmp_path / "run", f"{flags} --freeze_vision --freeze_text --image_res 48 --parallel fsdp", ranks=2
    ).succeeds()
    before, after, moments = tensors(run), tensors(tmp_path / "run"), tensors(tmp_path / "run", "optimizer")
    assert torch.equal(before["blocks.2.mlp.fc1.weight"], after["vision.blocks.2.mlp.fc1.weight"])
    torch.testing.assert_close(after["vision.pos_embed"], vit.resize_positions(before["pos_embed"], 12))
    assert not any(key.startswith(("vision.", "text.words", "text.layers.0.")) for key in moments)
    assert "text.layers.1.up.weight/exp_avg" in moments


def test_swin_trains_and_changes_its_window_between_tasks(tmp_path):
    (tmp_path / "swin.json").write_text('{"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}')
    flags = f"--use_swin --vision_config {tmp_path}/swin.json --steps 3 --dropout 0.1 --gradient_checkpointing"
    demo(XVLM, tmp_path / "one", f"{flags} --parallel fsdp", ranks=2).succeeds()
    demo(XVLM, tmp_path / "two", f"{flags} --task re_bbox --init {tmp_path}/one --image_res 48").succeeds()
    table = "vision.swin.layers.0.blocks.1.attn.relative_position_bias_table"
    assert (len(tensors(tmp_path / "one")[table]), len(tensors(tmp_path / "two")[table])) == (49, 121)


def test_the_base_models_size():
    cfg = recipe.Config(image_res=224)
    text = towers.text_spec("", {}, False, True)
    with torch.device("meta"):
        model = recipe.Pretraining(cfg, towers.Parts(towers.vision_spec("swin", "", {}, True), text, None))
    assert [sum(p.numel() for p in part.parameters()) for part in (model, model.vision)] == [215_637_241, 86_743_224]
    assert original.without_place(model.state_dict()) == []


@pytest.mark.hub("FacebookAI/roberta-base")
def test_the_real_roberta(world):
    from transformers import AutoModel

    cfg = recipe.parse_config(f"--preset demo --text_encoder {towers.text_encoder('', True)}".split())
    parts = recipe.find_parts(cfg, common.Start())
    bert = recipe.Bert(parts.text, 8, head=True).eval()
    state = towers.text_weights(cfg.text_encoder, parts.text, False, False)
    assert not bert.load_state_dict(
        {k.removeprefix("text."): v for k, v in state.items()}, strict=False
    ).unexpected_keys
    ids = [parts.vocabulary.cls, *parts.vocabulary.encode("a snowboarder <mask>")]
    assert parts.vocabulary.mask not in ids and parts.vocabulary.continues[ids[2:5]].tolist() == [False, True, True]
    theirs = AutoModel.from_pretrained(cfg.text_encoder)(torch.tensor([ids]), output_hidden_states=True).hidden_states[
        6
    ]
    torch.testing.assert_close(bert.encode(Ragged.of([ids])).values, theirs[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TRAINED)
def test_every_demo_beats_chance(unbroken, tmp_path_factory, tmp_path, task):
    start = tmp_path_factory.getbasetemp() / "pretrained"
    Job(XVLM.module, "--preset", "demo", "--out_dir", start).succeeds()
    Job(XVLM.module, "--preset", "demo", "--task", task, "--init", start, "--out_dir", tmp_path / "run").succeeds()
    found = evaluation(tmp_path / "run")
    (name,) = (key.removesuffix("_chance") for key in found if key.endswith("_chance") and not key.startswith("test"))
    assert found[name] > 1.4 * found[f"{name}_chance"]
