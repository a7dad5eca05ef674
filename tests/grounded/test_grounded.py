"""The grounded architecture: its flags, ranks, decoding and converters."""

import functools
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import steps
import torch
from harness import RECIPES, Job, assert_identical, column, demo, evaluation, fixture, rows, saved_steps, tensors
from PIL import Image

import common
import train_flamingo as flamingo
from data import console, convert_grounded
from data.batching.order import generator
from data.errors import Rejected, UserError
from data.flamingo.streams import open_training
from data.formats import images
from data.formats.shards import Shards, write_shards
from data.grounded import evals
from data.grounded.batches import Regions, lay_out
from data.grounded.demo import DEMO as WORLD
from data.grounded.demo import write_demo
from data.grounded.samples import Marks, Style, Writer
from data.run import checkpoints

GROUNDED = RECIPES["grounded"]
TEXT = "a red circle above a blue square"
TOP, BOTTOM = [0.25, 0.0, 0.75, 0.45], [0.25, 0.55, 0.75, 1.0]
PHRASES = [{"span": [2, 12], "long_span": [0, 12], "boxes": [TOP]}, {"span": [21, 32], "boxes": [BOTTOM]}]


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not WORLD.exists():
        write_demo()


def build(flags=""):
    cfg = flamingo.parse_config(f"--arch grounded --preset demo --precision fp32 {flags}".split())
    return flamingo.build_model(cfg, flamingo.find_start(cfg))[0], cfg


def first_rows(model, cfg, count=4):
    return model.builder(cfg, open_training(cfg, flamingo.DATA_STREAMS), training=True)([range(count)])


@functools.cache
def marks(locations=0):
    from transformers import AutoTokenizer

    return Marks(AutoTokenizer.from_pretrained(WORLD / "lm"), locations)


def written(phrases=PHRASES, draws=(), locations=0, **style):
    draws = iter([*draws, *[0.0] * 9])
    sample = Writer(marks(locations), Style(**style), 1, 99).caption(
        TEXT, {"phrases": phrases}, "image", lambda: next(draws)
    )
    return spelled(sample.ids[4:], locations), sample


def spelled(ids, locations=0):
    return marks(locations).tokenizer.decode(ids).replace("|#", "").replace("#|", "").replace("endofobject", "/")


# The flags that change the text

PRE, POST = "<object><previsual><prebox><object>", "</><visual><box></>"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, f"a{PRE} red circle</> above a{PRE} blue square</>"),
        ({"draws": [0.75, 0.7]}, f"a<object> red circle{POST} above a{PRE} blue square</>"),
        ({"use_format_v2": False}, f"a<object> red circle{POST} above a<object> blue square{POST}"),
        ({"expand": True}, f"<object>a red circle{POST} above a{PRE} blue square</>"),
        ({"expand": True, "draws": [0.5]}, f"a{PRE} red circle</> above a{PRE} blue square</>"),
        ({"longer_previsual": True, "no_visual": True}, f"{PRE}a red circle</> above a{PRE} blue square</>"),
        ({"no_visual": True, "no_previsual": True}, "a<object> red circle</> above a<object> blue square</>"),
        (
            {"add_box": False, "draws": [0.9]},
            "a<object> red circle</><visual> above a<object><previsual> blue square</>",
        ),
        ({"prob_ground": 0.5, "draws": [0.5]}, TEXT),
        (
            {"region_slots": 3, "phrases": PHRASES[1:], "draws": [0.9]},
            f"{TEXT[:20]}<object> blue square</><visual><PAD><PAD><box></>",
        ),
        (
            {"add_visual_token": False, "locations": 4, "phrases": PHRASES[1:]},
            f"{TEXT[:20]}<object> blue square</><loc1><loc2><loc3><loc3>",
        ),
        ({"phrases": [{"span": [19, 32], "boxes": [TOP]}, PHRASES[1]]}, f"a red circle above a{PRE} blue square</>"),
        (
            {"phrases": [{"span": [19, 32], "boxes": [TOP]}, PHRASES[1]], "delete_contained": True},
            f"{TEXT[:18]}{PRE} a blue square</>",
        ),
    ],
)
def test_forms(options, expected):
    text, sample = written(**options)
    assert text == expected
    unlabelled = {*marks().added[:3], marks().box, marks().previsual, marks().prebox, marks().slot}
    assert not unlabelled & set(sample.labels) and all(
        label in (-100, i) for label, i in zip(sample.labels, sample.ids)
    )
    assert [sample.ids[place] for place, *_ in sample.queries] == [
        i for i in sample.ids if i in (marks().visual, marks().previsual)
    ]


def test_samples_without_boxes_and_with_bad_ones():
    empty = [{"span": [2, 12], "boxes": [[0.5, 0.5, 0.5, 0.9]]}]
    assert written(empty)[0] == TEXT
    with pytest.raises(Rejected, match="no_phrase"):
        written(empty, only_grounded_sample=True)
    for phrase in [{"span": [2, 99], "boxes": [TOP]}, {"span": [2, 12], "boxes": [[10, 10, 20, 20]]}]:
        with pytest.raises(ValueError, match="span|shares"):
            written([phrase])
    assert marks().box not in Writer(marks(), Style(), 1, 99).caption("<|#box#|>", {}, "image", float).ids


def test_only_the_assistant_is_predicted():
    turns = [
        {"from": "human", "value": "What is above"},
        {"from": "gpt", "value": TEXT[2:12], "phrases": [{**PHRASES[0], "span": [0, 10]}]},
    ]
    sample = Writer(marks(), Style(), 1, 99).conversation({"conversations": turns}, "image", float)
    assert spelled(sample.ids[4:]) == f"### Human: What is above\n### Assistant:<object> red circle{POST}\n"
    assert spelled([label for label in sample.labels if label != -100]) == "<object> red circle</>\n"


def test_rows_are_whole_and_every_box_keeps_its_image():
    for seed in range(100):
        rng = generator(seed)
        writer = Writer(marks(), Style(region_slots=rng.randint(1, 4), apply_mask=True), 2, rng.randint(7, 70))
        pixels = [np.full((3, 1, 1), i, np.uint8) for i in range(6)]
        own = [
            [{**phrase, "boxes": [[0, 0, (1 + i) / 10, 1]]} for phrase in PHRASES[rng.randint(3) :]] for i in range(6)
        ]
        samples = [writer.caption(TEXT, {"phrases": own[i]}, pixels[i], rng.rand) for i in range(6)]
        packed = [writer.pack(samples[i : i + 3], False)[0] for i in (0, 3)]
        assert all(7 <= len(row.ids) <= writer.limit + 1 for row in packed)
        batch = lay_out([packed], 1, 2, writer.style.region_slots, seed % 2)
        for image_of, corners in [batch.regions, *((q.image_of, q.targets[:, 0]) for q in batch.queries)]:
            assert (corners[:, 2] * 10 - 1).round().tolist() == batch.images[image_of, 0, 0, 0].tolist()
        assert set(batch.ids.flatten()[batch.slots].tolist()) <= {marks().slot, marks().box, marks().prebox}
        assert torch.equal(batch.ids.flatten()[batch.predictors + 1], batch.targets)


def test_single_and_the_count_of_samples_without_room():
    model, cfg = build("--samples_per_row 4")
    batch, tally = first_rows(model, cfg)
    assert 4 < len(batch.images) == 16 - tally.counts["filtered_no_room"] < 16
    cfg.single = True
    assert len(first_rows(model, cfg)[0].images) == 4


# The flags that change the model


@torch.no_grad()
def test_packed_rows_get_the_cross_entropy_of_transformers_own_model():
    model, cfg = build()
    model.eval()
    rows, _ = first_rows(model, cfg)
    model.lm.get_input_embeddings().weight[model.added] = model.token_rows
    model.lm.get_output_embeddings().weight[model.added] = model.head_rows
    patches = model.see(rows.images)
    x = model.lm.get_input_embeddings()(rows.ids[0])
    x[rows.slots] = torch.cat([patches.flatten(0, 1), model.pool(patches, rows.regions)])
    starts = (rows.positions[0] == 0).nonzero()[1:, 0]
    logits = torch.cat([model.lm(inputs_embeds=row[None]).logits[0] for row in x.tensor_split(starts)])
    expected = torch.nn.functional.cross_entropy(logits[rows.predictors], rows.targets, reduction="none")
    surprise, _ = model(rows)
    torch.testing.assert_close(surprise, expected)


def test_overlap_and_suppression_agree_with_torchvision():
    from torchvision import ops

    torch.manual_seed(0)
    top_left = torch.rand(40, 2) / 2
    corners = torch.cat([top_left, top_left + 0.1 + torch.rand(40, 2) / 3], 1)
    logits = torch.randn(40)
    torch.testing.assert_close(flamingo.overlap(corners[:, None], corners), ops.box_iou(corners, corners))
    kept = ops.nms(corners + torch.tensor([0, 0, 1, 1]) / 32, logits, 0.45)
    assert flamingo.best_boxes(corners, logits, 32).boxes.tolist() == corners[kept].tolist()


def test_the_detector_is_a_convolution_over_patches_and_state_side_by_side():
    torch.manual_seed(0)
    detector = flamingo.Detector(6, 8).eval()
    patches = torch.randn(2, 9, 6)
    h = torch.randn(2, 6)
    maps = torch.cat([patches, h[:, None].expand(-1, 9, -1)], 2).mT.unflatten(2, (3, 3))
    features = detector.blocks(torch.nn.functional.silu(detector.stem_norm(detector.stem(maps))))
    corners, logits = detector(detector.look(patches), h)
    torch.testing.assert_close(logits, detector.objectness(features).flatten(1))
    x, y, log_width, log_height = detector.box(features)[0, :, 1, 2]  # the cell in row 1 and column 2
    centre = torch.stack([2 + x, 1 + y])
    size = torch.stack([log_width, log_height]).exp()
    torch.testing.assert_close(corners[0, 5], torch.cat([centre - size / 2, centre + size / 2]) / 3)


def test_a_perfect_cell_takes_its_target_and_has_no_box_loss():
    target = torch.tensor([0.25, 0.25, 0.5, 0.5])
    predicted = torch.tensor([0.9, 0.9, 1.0, 1.0]).repeat(1, 16, 1)
    predicted[0, 5] = target
    targets = torch.stack([target, torch.zeros(4)])[None]  # the second is padding
    assert flamingo.assign_cells(predicted, targets).tolist() == [[-1] * 5 + [0] + [-1] * 10]
    losses = flamingo.detection_losses(predicted, torch.zeros(1, 16), targets)
    assert list(map(float, losses)) == pytest.approx([0, 16 * np.log(2)])


def test_region_vectors():
    patches = torch.arange(32.0).view(2, 16, 1).expand(-1, -1, 64)
    regions = Regions(torch.tensor([1]), torch.tensor([[0.25, 0.25, 0.7, 0.7]]))
    assert build()[0].describe(patches, regions)[..., 0].tolist() == [[16 + 7.5]]
    model, _ = build("--roi_align --roi_output_size 2 --add_pe")
    whole = Regions(torch.tensor([0]), torch.tensor([[0.0, 0, 1, 1]]))
    assert model.describe(patches, whole)[..., 0].tolist() == [[2.5, 4.5, 10.5, 12.5]]
    torch.nn.init.ones_(model.pos_enc.weight)
    assert model.describe(patches, whole)[..., 0].tolist() == [[4.5, 6.5, 12.5, 14.5]]


@pytest.mark.parametrize("flags", ["", "--apply_mask", "--roi_align --roi_output_size 2 --add_pe", "--add_box=false"])
@torch.no_grad()
def test_decoding_reads_what_training_reads(flags):
    model, cfg = build(flags)
    image, draws = (
        images.read(f"{WORLD}/images/00000.png"),
        iter([0.9, 0.9, 0.0]),
    )  # not the long span; visual; previsual
    writer = model.eval().builder(cfg, [], training=True).writer
    sample = writer.caption(TEXT, {"phrases": PHRASES}, flamingo.squash(image, 32), lambda: next(draws))
    batch = lay_out([[sample]], 32, 16, model.style.region_slots, True)
    reading = flamingo.Reading(model, image)
    reading.read(marks().plain("a"))
    reading.locate(" red circle")
    reading.show_named(np.float32([TOP]))
    reading.open_phrase(" above a")
    reading = reading.show_next(np.float32([TOP, BOTTOM]))
    reading.read(marks().plain(" blue square"))
    torch.testing.assert_close(reading.h[1], model.hidden(batch, model.see(batch.images))[-2], atol=1e-5, rtol=0)


@torch.no_grad()
def test_a_masked_phrase_sees_only_its_query_and_box():
    model, _ = build("--apply_mask")
    seen = []
    model.lm.base_model.layers[0].register_forward_hook(lambda _, __, h: seen.append(h.flatten(0, 1)[-2:]))
    for colour in ("red", "green"):  # in the first layer, the query does not know the earlier words either
        text = TEXT.replace("red", colour)
        phrase = {"span": [len(text) - 11, len(text)], "boxes": [BOTTOM]}
        sample = Writer(marks(), model.style, 16, 99).caption(
            text, {"phrases": [phrase]}, np.zeros((3, 32, 32), np.uint8), float
        )
        batch = lay_out([[sample]], 32, 16, 1, True)
        model.hidden(batch, model.see(batch.images))
    assert torch.equal(seen[0][0], seen[1][0]) and not torch.equal(seen[0][1], seen[1][1])


@pytest.mark.parametrize(
    ("flags", "term", "multiplier"),
    [("", "det", "det"), ("--relation --relation_classes 2", "rel", "rel"), ("--attn_reg l2", "attn", "attn")],
)
def test_each_loss_enters_with_its_multiplier(flags, term, multiplier):
    model, cfg = build(flags)
    batch, found = first_rows(model, cfg, 12)[0], []
    for weight in (0.0, 3.0):
        setattr(cfg, f"loss_multiplier_{multiplier}", weight)
        terms = steps.backward(model, [batch])
        found.append({key: float(value) for key, value in terms.items()})
    assert found[0][f"loss_{term}"] > 0 and found[1]["loss"] - found[0]["loss"] == pytest.approx(
        3 * found[0][f"loss_{term}"], rel=1e-4
    )
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert ("loss_attn" in found[0], "loss_rel" in found[0]) == (term == "attn", term == "rel")


def test_joint_batch_norm_makes_one_pass_for_both_kinds():
    for flag, passes in [("true", 1), ("false", 2)]:
        model, cfg = build(f"--joint_batch_norm={flag}")
        model(first_rows(model, cfg, 12)[0])
        assert model.detector.stem_norm.num_batches_tracked == passes


def test_weight_decay_goes_by_shape():
    model, cfg = build()
    decayed = set(flamingo.make_optimizer(model, cfg).param_groups[0]["params"])
    names = {name for name, p in model.named_parameters() if p in decayed}
    assert {"projector.weight", "detector.stem.weight", "lm.gpt_neox.layers.0.mlp.dense_h_to_4h.weight"} <= names
    assert not any(
        word in name for name in names for word in ("norm", "bias", "embed", "_rows", "lm_head", "cls_token")
    )


def test_sgd_moves_the_weights_by_rate_times_gradient(tmp_path):
    demo(GROUNDED, tmp_path, "--optimizer sgd --steps 2 --save_every 1 --lr_scheduler constant").succeeds()
    after, before = (dict(checkpoints.read(folder, "model")) for folder in checkpoints.committed(str(tmp_path)))
    moved = torch.cat(
        [(after[name] - before[name]).flatten() for name in after if "running" not in name and "tracked" not in name]
    )
    assert moved.norm() == pytest.approx(2e-3 * min(1, column(tmp_path, "grad_norm")[1]), rel=1e-2)
    assert not tensors(tmp_path, "optimizer")


def test_sam_as_the_tower(monkeypatch):
    import timm

    small = functools.partial(timm.models.VisionTransformerSAM, img_size=64, embed_dim=16, depth=1, num_heads=1)
    asked = []
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained: asked.append(timm.is_model(name[:-5])) or small()
    )
    model, cfg = build("--use_sam vit_l --image_size 48")
    assert asked == [True] and (model.grid, model.projector.in_features) == (3, 256)
    assert steps.backward(model, [first_rows(model, cfg)[0]])["loss"].isfinite()


@pytest.mark.parametrize(
    ("flags", "frozen", "trained"),
    [
        ("--lora --lora_r 2", ("vision.", "lm.gpt_neox.embed_in", "lm.gpt_neox.layers.0.attention.dense"), "lora_b"),
        ("--fix-ffn --freeze_vision_encoder", ("vision.", "lm.gpt_neox.layers.1.mlp"), "attention.dense.weight"),
    ],
)
def test_frozen_tensors_stay_untouched_under_fsdp_and_the_run_resumes(unbroken, tmp_path, flags, frozen, trained):
    whole = unbroken(GROUNDED, f"{flags} --parallel fsdp", 2)
    (fresh, _), (model, cfg) = build(flags), build(f"--mode eval --init {whole}")
    before, after = fresh.state_dict(), model.state_dict()
    assert all(torch.equal(before[n], after[n]) and n not in tensors(whole) for n in after if n.startswith(frozen))
    assert [torch.equal(before[name], after[name]) for name in after if name.endswith(trained)] == [False, False]
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(checkpoints.folder_for(str(run), 6))
    demo(GROUNDED, run, f"{flags} --parallel fsdp", ranks=2).succeeds()
    assert_identical(run, whole)

    flamingo.export(cfg)  # adapters are merged
    merged, _ = build(f"--mode eval --init {cfg.out_dir}/export/checkpoint.pt")
    batch = first_rows(model, cfg)[0]
    torch.testing.assert_close(merged.eval()(batch), model.eval()(batch), atol=1e-4, rtol=1e-4)


def no_boxes_on_rank_1_and_keep_the_heads(folder):
    caption, save = Writer.caption, common.save_checkpoint
    Writer.caption = lambda self, text, stated, *rest: caption(self, text, {} if console.rank() else stated, *rest)

    def keep(cfg, model, *rest):
        head = {name: common.whole_tensor(t) for name, t in model.detector.state_dict().items()}
        torch.save(head, folder / f"head{console.rank()}.pt")
        return save(cfg, model, *rest)

    common.save_checkpoint = keep


@pytest.mark.parametrize("parallel", ["fsdp", "ddp"])
def test_a_rank_without_any_box_keeps_an_equal_head(tmp_path, parallel):
    patch = functools.partial(no_boxes_on_rank_1_and_keep_the_heads, tmp_path)
    flags = (
        f"--parallel {parallel} --steps 3 --relation --add_pe --roi_align --roi_output_size 2 --joint_batch_norm=false"
    )
    demo(GROUNDED, tmp_path / "run", flags, ranks=2, patch=patch).succeeds()
    heads = [torch.load(tmp_path / f"head{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(*heads, rtol=0, atol=0)
    assert not torch.equal(heads[0]["box.weight"], build()[0].detector.box.weight) and all(
        column(tmp_path / "run", "loss_det")
    )


def test_conversations_and_plain_text(tmp_path):
    flags = f"--instruct --laion_shards {WORLD}/conversations/train --val_laion_shards {WORLD}/conversations/val"
    demo(GROUNDED, tmp_path, f"{flags} --pile_shards {WORLD}/text/train --pile_freq 2 --steps 4").succeeds()
    assert [loss > 0 for loss in column(tmp_path, "loss_pile")] == [False, False, True, False]
    tokens = column(tmp_path, "total_pile_token")
    assert 0 == tokens[1] < tokens[2] == tokens[3] and all(column(tmp_path, "loss_det"))
    output = (
        Job(GROUNDED.module, "--mode", "sample", "--out_dir", tmp_path, "--prompt", "What is above?").succeeds().output
    )
    assert "### Human: What is above?\n### Assistant:" in output


# Starting and keeping checkpoints


def test_the_originals_file_resumes_restarts_and_resets(unbroken, tmp_path):
    trained = tensors(unbroken(GROUNDED))
    flamingo.export(build(f"--mode export --init {unbroken(GROUNDED)} --out_dir theirs")[1])
    resume = f"--resume_from_checkpoint {tmp_path}/theirs/export/checkpoint.pt"
    assert (
        "after update 6, with a fresh optimizer"
        in demo(GROUNDED, tmp_path / "on", f"{resume} --steps 7").succeeds().output
    )
    assert column(tmp_path / "on", "step") == [7]

    name = "lm.gpt_neox.layers.0.attention.dense.weight"
    flags = f"{resume} --restart --reset_llm --lr_scheduler constant"
    demo(GROUNDED, tmp_path / "anew", f"{flags} --steps 1").succeeds()  # its only update has a rate of 0
    assert torch.equal(tensors(tmp_path / "anew")[name], build()[0].get_parameter(name))
    assert torch.equal(tensors(tmp_path / "anew")["projector.weight"], trained["projector.weight"])
    for length in (2, 3):  # the reset does not come again
        demo(GROUNDED, tmp_path / "anew", f"{flags} --steps {length}").succeeds()
    demo(GROUNDED, tmp_path / "once", f"{flags} --steps 3").succeeds()
    torch.testing.assert_close(tensors(tmp_path / "anew"), tensors(tmp_path / "once"), rtol=0, atol=0)


def test_the_retention_rule(tmp_path):
    demo(
        GROUNDED, tmp_path, "--num_steps 8 --save_interval 2 --skip_delete_pattern 3 --delete_previous_checkpoint"
    ).succeeds()
    assert saved_steps(tmp_path) == [6, 8]


def test_checkpoints_go_to_wandb(tmp_path):
    pytest.importorskip("wandb")
    demo(GROUNDED, tmp_path, "--steps 1 --report_to_wandb --save_checkpoints_to_wandb").succeeds()
    assert b"model-000.safetensors" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


ORIGINAL = """--vision_encoder_path ViT-L-14 --lm_path x --tokenizer_path x --run_name out --num_steps 10 --ddp
    --batch_size_laion 8 --batch_size_mmc4 8 --mmc4_shards y --laion_shards z --max-length 1152 --precision amp_fp16
    --checkpoint_activations --add_visual_token --add_box --use_format_v2 --expand --loss_multiplier_det 0.025
    --dataset_resampled --save_interval 100 --skip_delete_pattern 1000 --delete_previous_checkpoint --dist-url env://
    --vis_embed_size 256 --mmc4_textsim_threshold 30 --logging_steps 5 --image-size 224 --no-set-device-rank"""


def test_an_original_command_line_needs_one_more_flag(capsys):
    with pytest.raises(UserError, match="add --arch grounded"):
        flamingo.parse_config(ORIGINAL.split())
    cfg = flamingo.parse_config([*ORIGINAL.split(), "--arch", "grounded"])
    assert (cfg.steps, cfg.parallel, cfg.max_length, cfg.precision, cfg.mmc4_shards) == (10, "ddp", 1152, "fp16", "")
    assert (cfg.weight_decay, cfg.vision_encoder_pretrained, cfg.out_dir) == (0.05, "laion2b_s34b_b88k", "out")
    assert "--mmc4_shards has no effect" in capsys.readouterr().out
    assert flamingo.parse_config("--arch grounded --laion_shards z".split()).parallel == "fsdp"
    assert flamingo.parse_config("--preset demo --num_steps 3 --save_interval 2 --ddp".split()).steps == 3
    with pytest.raises(UserError, match="not one of --arch openflamingo"):
        flamingo.parse_config(["--preset", "1.4b"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--no_previsual", ["--no_visual"]),
        ("--max_length 20", ["--max_length", "above 20"]),
        ("--relation --relation_classes 1 --max_corrupt_rate 0", ["corrupt", "bad_json"]),
        (f"--eval_refcoco {WORLD}/lm/config.json", ["--eval_refcoco", '"image"']),
        (f"--eval_cola {WORLD}/aro.json", ["--eval_cola", "entry 1"]),
    ],
)
def test_wrong_input(tmp_path, flags, words):
    demo(GROUNDED, tmp_path / "run", flags).refuses(*words)


# Decoding and benchmarks


@pytest.mark.parametrize(
    "flags", ["", "--no_visual --apply_mask", "--add_visual_token=false", "--no_visual --no_previsual"]
)
@torch.no_grad()
def test_the_free_loop_makes_the_moves(flags):
    model, _ = build(flags)
    vocabulary = model.vocabulary
    logits = model.eval().logits
    read = []
    image = images.read(f"{WORLD}/images/00000.png")
    wishes = [vocabulary.object, *vocabulary.plain("a"), vocabulary.end, *vocabulary.plain(" above"), vocabulary.object]
    wishes = iter([*wishes, *vocabulary.plain(" red"), vocabulary.end, vocabulary.eos])

    def scripted(h):  # it always wants a query token most, which is banned; location tokens are its own choice
        found = logits(h)
        if (
            read[-1:] != [vocabulary.end] * bool(vocabulary.locations)
            and not set(read[-1:]) & set(vocabulary.locations)
            or len(set(read[-4:]) - set(vocabulary.locations)) == 0
        ):
            found[:, next(wishes)], found[:, vocabulary.visual] = 50, 99
        return found

    embed, model.logits = model.embed, scripted
    model.embed = lambda ids: read.extend(ids[0].tolist()) or embed(ids)
    said = flamingo.converse(model, image, [], 20)
    assert said["text"] == "a above red" and [phrase["span"] for phrase in said["phrases"]] == [[0, 1], [8, 11]]
    assert all(bool(phrase["boxes"]) != model.style.no_previsual for phrase in said["phrases"])
    moves = [token for token in read if token in (vocabulary.visual, vocabulary.previsual)]
    assert moves == {
        "": [vocabulary.visual, vocabulary.previsual],
        "--no_visual --apply_mask": [vocabulary.previsual] * 2,
    }.get(flags, [])


def test_sampling_locates_a_phrase_of_the_prompt(unbroken, tmp_path):
    Image.new("RGB", (200, 100)).save("wide.png")
    flags = ["--images", tmp_path / "wide.png", "--prompt", "There is [a red circle]", "--max_new_tokens", 2]
    output = (
        Job(GROUNDED.module, "--mode", "sample", "--init", unbroken(GROUNDED), "--out_dir", tmp_path, *flags)
        .succeeds()
        .output
    )
    said = json.loads((tmp_path / "samples" / "sample.json").read_text())
    assert said["phrases"][0]["span"] == [9, 21] and "  a red circle: [[" in output
    assert (
        np.all(np.array(said["phrases"][0]["boxes"]) <= [200, 100, 200, 100])
        and (tmp_path / "samples" / "sample.png").exists()
    )


@torch.no_grad()
def test_without_any_box_above_the_threshold_the_whole_image_stands_in():
    model, cfg = build()
    model.eval().detector.objectness.bias.fill_(-99)
    item = evals.read_refcoco(cfg.eval_refcoco, None)[0]
    assert flamingo.answer_refcoco(model, item)["corners"] == [0, 0, 1, 1]
    said = flamingo.converse(model, item.open()[0], model.vocabulary.parse_phrases("[a]", True), 1)
    assert said["phrases"][0]["boxes"] == []
    assert np.isfinite(flamingo.answer_cola(model, evals.read_cola(f"{WORLD}/cola.json", None)[0])["fit"]).all()


BENCHMARKS = (
    f"--eval_aro {WORLD}/aro.json --eval_cola {WORLD}/cola.json --eval_vqa {WORLD}/questions.json {WORLD}/answers.json"
)


def test_all_benchmarks_give_the_same_on_two_ranks(unbroken, tmp_path):
    for ranks in (1, 2):
        flags = f"--mode eval --init {unbroken(GROUNDED)} --out_dir {tmp_path}/{ranks} --eval_samples 3 {BENCHMARKS}"
        Job(GROUNDED.module, *flags.split(), ranks=ranks).succeeds()
    assert {"refcoco_accuracy", "vqa_accuracy", "aro_top5", "cola_accuracy", "loss_det"} <= set(
        evaluation(tmp_path / "1")
    )
    assert evaluation(tmp_path / "1") == pytest.approx(evaluation(tmp_path / "2"))
    assert len({(tmp_path / f"{ranks}/samples/cola.json").read_text() for ranks in (1, 2)}) == 1


# Converters


def contents(folder):
    shards = Shards(str(folder), False)
    return [shards.read(shard, i)[1] for shard, count in enumerate(shards.counts) for i in range(count)]


def phrases_of(sample):
    return [sample["txt"].decode()[slice(*phrase["span"])] for phrase in json.loads(sample["json"])["phrases"]]


def test_categories_are_found_as_whole_words():
    caption, objects = "A woman and two black cats by a cattle grid", {"person": [TOP], "cat": [BOTTOM], "car": [TOP]}
    found = convert_grounded.named_objects(caption, objects)
    assert [[caption[slice(*p[key])] for key in ("span", "long_span")] for p in found] == [
        ["woman", "A woman"],
        ["cats", "two black cats"],
    ]


@pytest.mark.golden
def test_real_files_convert_and_train(tmp_path):
    data = fixture("data", "task_samples")
    os.mkdir("photos")
    names = [
        "000373938.jpg",
        *(row["image"] for row in json.loads((data / "llava/conversations.json").read_text())[:3]),
    ]
    for name in names:
        Image.new("RGB", (40, 30)).save(f"photos/{name}")
    for kind, source, *more in [
        ("coco", fixture("data", "coco/annotations/captions_val2017.json"), "--objects"),
        ("refcoco", data / "refcoco/refcoco+.json"),
        ("grit", data / "grit/example.jsonl", "--images", "photos"),
        ("llava", data / "llava/conversations.json", "--images", "photos"),
    ]:
        convert_grounded.main([kind, str(source), kind, *more])
    assert phrases_of(contents("grit")[0]) == ["a paper cover", "a wire hanger"] and len(contents("refcoco")) == 2 * 47
    assert sum(map(bool, map(phrases_of, contents("coco")))) > 0.8 * len(contents("coco"))
    shards = "::".join(f"{tmp_path}/{kind}" for kind in ("coco", "refcoco", "grit"))
    demo(
        GROUNDED, tmp_path / "run", f"--laion_shards {shards} --max_length 200 --steps 2 --max_corrupt_rate 0"
    ).succeeds()
    demo(
        GROUNDED,
        tmp_path / "chat",
        f"--instruct --laion_shards {tmp_path}/llava --val_laion_shards= --max_length 300 --steps 1",
    ).succeeds()
    assert rows(tmp_path / "chat")[0]["cut_rows"] > 0 and b"<image>" not in contents("llava")[0]["json"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_the_originals_shards_convert_without_running_their_pickles(tmp_path):
    logits = torch.zeros(2, 256)
    logits[0, 1:3], logits[1, [0, 4]] = 0.6, 0.5  # the second one's pieces are not adjacent
    good = {"png": (WORLD / "images/00000.png").read_bytes(), "txt": TEXT.encode(), "logits.pyd": pickle.dumps(logits)}
    good["boxes.pyd"] = pickle.dumps(np.float32([[0.5, 0.25, 0.5, 0.5]] * 2))
    write_shards([good, {**good, "boxes.pyd": pickle.dumps(Payload())}], "theirs", 10)
    convert_grounded.main(["pyd", "theirs", "ours", "--tokenizer", f"{WORLD}/lm"])
    (sample,) = contents("ours")
    assert phrases_of(sample) == [" red circle"] and json.loads(sample["json"])["phrases"][0]["boxes"] == [
        [0.25, 0, 0.75, 0.5]
    ]
    demo(GROUNDED, tmp_path / "run", f"--laion_shards {tmp_path}/theirs").refuses("data.convert_grounded")
    assert not os.path.exists("ran")


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    Job(
        GROUNDED.module, "--arch", "grounded", "--preset", "demo", "--out_dir", tmp_path, *BENCHMARKS.split()
    ).succeeds()
    scores = evaluation(tmp_path)
    assert min(scores[key] for key in ("refcoco_accuracy", "vqa_accuracy", "aro_top1", "cola_accuracy")) > 80
