"""Flamingo beyond the goldens: other towers and language models, its streams, flags, evaluation and sampling."""

import itertools
import json
import shutil
import types

import harness
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Job, column, evaluation, fixture, rows, saved_steps, tensors

import common
import train_flamingo as flamingo
from data import convert
from data.errors import UserError
from data.flamingo import batches, evals, samples
from data.flamingo.demo import DEMO, write_demo
from data.flamingo.streams import open_held_out
from data.formats.shards import write_shards
from data.run import checkpoints

RECIPE = harness.RECIPES["flamingo"]
TINY_CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 16, "head_width": 8, "layers": 1},
    "text_cfg": {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1},
}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}
FAMILIES = {
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "dropout": 0.5},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mpt": {},
    "gptj": {"rotary_dim": 4},  # from here on without packing; this one has a head with a bias
    "qwen2": {"intermediate_size": 48, "num_key_value_heads": 2},
}


@pytest.fixture(scope="module", autouse=True)
def world():
    if not DEMO.exists():
        write_demo()


def demo(out_dir, flags="", **options):
    return harness.demo(RECIPE, out_dir, flags, **options)


def build(tmp_path, *flags, awake=True):
    cfg = flamingo.parse_config(list(map(str, ["--preset", "demo", "--out_dir", tmp_path / "none", *flags])))
    model, _ = flamingo.build_model(cfg, flamingo.find_start(cfg))
    for name, p in model.named_parameters():
        if awake and name.endswith(("_gate", "_rows")):
            p.data.normal_()
    return model


def tiny_lm(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}), **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    return ["--lm_path", folder / family, "--tokenizer_path", DEMO / "lm"]


@pytest.fixture
def open_clip_tower(tmp_path):
    pytest.importorskip("open_clip")
    (tmp_path / "tiny-clip.json").write_text(json.dumps(TINY_CLIP))
    return ["--vision_encoder_path", tmp_path / "tiny-clip.json", "--vision_encoder_pretrained="]


def pixels(seed):
    return np.random.RandomState(seed).randint(0, 256, (3, 32, 32), np.uint8)


def document(vocabulary, prompt, first_seed=0):
    ids = np.array(vocabulary.encode(vocabulary.parse(prompt)))
    labels = samples.interleaved_labels(ids, vocabulary.image, vocabulary.eoc)
    return samples.Sample(ids, labels, [pixels(first_seed + i) for i in range(prompt.count("<image>"))])


def whole_logits(model, ids, images):
    """One sample alone, unpacked and without a cache."""
    batch = batches.for_prompts([(ids, images)], model.vocabulary.image)
    media = flamingo.Media(model.see(batch.images), batch.viewers, batch.chunks) if images else None
    with model.seeing(media):
        return model.logits(model.run(model.embed(batch.ids), use_cache=False).last_hidden_state[0])


# The model


@pytest.mark.parametrize("family", FAMILIES)
def test_language_model_families(tmp_path, family):
    flags = tiny_lm(tmp_path, family)
    bare = transformers.AutoModelForCausalLM.from_pretrained(flags[1]).eval()
    asleep, model = build(tmp_path, *flags, awake=False), build(tmp_path, *flags).train()
    vocabulary = model.vocabulary
    assert model.packed == (family in flamingo.PACKABLE)

    text = samples.plain_text(vocabulary, "a red circle is below a cross", 32)
    known = slice(vocabulary.pretrained_size)
    expected = bare(torch.tensor(text.ids)[None]).logits[0, :, known]
    torch.testing.assert_close(whole_logits(asleep, text.ids, [])[:, known], expected)  # zero gates: the bare model

    streams = [
        [
            samples.caption(vocabulary, words, pixels(i), 32)
            for i, words in enumerate(["a cross", "a red circle above"])
        ],
        [document(vocabulary, "top<image>a cross<|endofchunk|> is<image>a<|endofchunk|>", 5)],
        [text],
    ]
    fast = model(batches.for_loss(streams, vocabulary.image, 32, model.packed))
    plain = torch.stack(
        [
            sum(
                F.cross_entropy(whole_logits(model, s.ids, s.images)[:-1], torch.tensor(s.labels[1:]), reduction="sum")
                for s in stream
            )
            for stream in streams
        ]
    )
    torch.testing.assert_close(fast, plain)
    trained = [p for p in model.parameters() if p.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), trained) for x in (fast, plain)), atol=1e-4, rtol=1e-4)

    prompts = [document(vocabulary, p) for p in ("<image>a red<|endofchunk|><image>a", "no image", "<image>")]
    with torch.no_grad():
        generated = flamingo.generate(
            model, batches.for_prompts([(p.ids, p.images) for p in prompts], vocabulary.image), 1, 4
        )
        for prompt, new in zip(prompts, generated):
            logits = whole_logits(model, [*prompt.ids, *new], prompt.images)[len(prompt.ids) - 1 : -1]
            assert logits.index_fill(1, model.added[1:], -torch.inf).argmax(1).tolist() == new


def test_a_model_that_rescales_its_logits_is_refused(tmp_path):
    with pytest.raises(UserError, match="--lm_path.*rescales"):
        build(tmp_path, *tiny_lm(tmp_path, "granite", logits_scaling=4.0, intermediate_size=48))


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("gpt_neox", [], {"token_rows", "head_rows"}),
        ("gpt_neox", ["--train_head_rows=false"], {"token_rows"}),
        ("gpt2", [], {"token_rows"}),
        ("gpt_neox", ["--freeze_lm_embeddings"], set()),
    ],
)
def test_only_the_connector_and_the_added_rows_train(tmp_path, family, flags, expected):
    model = build(tmp_path, *tiny_lm(tmp_path, family), *flags)
    trained = {name.partition(".")[0] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"perceiver", "gated", *expected}


@torch.no_grad()
def test_the_connector_computes_what_the_open_flamingo_package_does(tmp_path, open_clip_tower):
    """The peer builds its model from our export, and gets our logits. This needs no stored goldens."""
    peer = pytest.importorskip("open_flamingo")
    model = build(tmp_path, *open_clip_tower, "--perceiver_depth", 6, "--perceiver_latents", 64).eval()
    state, about = flamingo.export_flamingo(model, model.cfg, common.Start())
    theirs, _, _ = peer.create_model_and_transforms(**about["create_model_and_transforms"])
    theirs.lang_encoder.resize_token_embeddings(about["vocab_size"])
    theirs.load_state_dict(state, strict=False)
    theirs.vision_encoder.final_ln_after_pool = True

    sample = document(model.vocabulary, "top<image>a cross<|endofchunk|> is<image>a red circle")
    normalised = (torch.tensor(np.stack(sample.images)) - model.vision.mean) / model.vision.std
    ids = torch.tensor(sample.ids)[None]
    expected = theirs.eval()(normalised[None, :, None], ids, torch.ones_like(ids)).logits[0]
    torch.testing.assert_close(whole_logits(model, sample.ids, sample.images), expected, atol=1e-4, rtol=0)


def test_head_loss_in_several_chunks():
    torch.manual_seed(0)
    head, added = torch.nn.Linear(4, 2**21).requires_grad_(False), torch.tensor([5, 9])
    h, extra = torch.randn(7, 4, requires_grad=True), (10 + torch.randn(7, 2)).requires_grad_()
    targets, weights = torch.tensor([5, 0, 9, 77, 5, 1, 2**21 - 1]), torch.rand(7)
    ours = flamingo.HeadLoss.apply(h, extra, head, added, targets, True)
    plain = F.cross_entropy(head(h).index_copy(1, added, extra).double(), targets, reduction="none").float()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(x @ weights, [h, extra]) for x in (ours, plain)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("penalty", [0.0, 1.0, -1.0])
@torch.no_grad()
def test_a_beam_as_wide_as_the_vocabulary_finds_the_best_sequence(tmp_path, penalty):
    model = build(tmp_path)
    vocabulary, logits = model.vocabulary, model.logits
    allowed = [3, 4, vocabulary.eoc]
    outside = torch.full([vocabulary.size], -1e4).index_fill(0, torch.tensor(allowed), 0)
    model.logits = lambda h: logits(h) + outside
    for seed in range(3):
        prompt = document(vocabulary, "<image>a", seed)

        def score(new, prompt=prompt):
            log_probs = whole_logits(model, [*prompt.ids, *new], prompt.images).log_softmax(-1)[1:-1]
            return log_probs[range(len(new)), new].sum() / len(new) ** penalty

        endings = [
            [*start, last] for n in range(3) for start in itertools.product(allowed[:2], repeat=n) for last in allowed
        ]
        best = max((new for new in endings if len(new) == 3 or new[-1] == vocabulary.eoc), key=score)
        batch = batches.for_prompts([(prompt.ids, prompt.images)], vocabulary.image)
        assert flamingo.generate(model, batch, 12, 3, penalty) == [best]


@pytest.mark.parametrize("kind", ["vit_mae", "dinov2", "clip_vision_model"])
def test_transformers_towers_give_all_patches_in_image_order(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 0, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(
        tmp_path / kind
    )
    (tmp_path / kind / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "size": 32}')
    tower = build(tmp_path, "--vision_encoder_path", tmp_path / kind).vision
    images = torch.zeros(2, 3, 32, 32, dtype=torch.uint8)
    images[1, :, 8:16, 16:24] = 255
    tokens, _ = tower(images)
    assert tokens.shape == (2, 16, 16) and (tokens[0] != tokens[1]).any(1).nonzero().tolist() == [[6]]
    assert tower.mean.flatten().tolist() == [127.5] * 3
    assert build(tmp_path, "--image_size", 48).vision(torch.zeros(1, 3, 48, 48))[0].shape[1] == 36


def test_openai_weights_get_quick_gelu(monkeypatch):
    open_clip, asked = pytest.importorskip("open_clip"), []
    visual = types.SimpleNamespace(visual=torch.nn.Identity())
    visual.visual.preprocess_cfg = {"size": (224, 224), "mean": [0.5] * 3, "std": [0.5] * 3}
    monkeypatch.setattr(open_clip, "create_model", lambda *_, **options: asked.append(options) or visual)
    for tag in ("openai", "datacomp_xl_s13b_b90k"):
        flamingo.OpenClipTower(flamingo.Config(vision_encoder_pretrained=tag))
    assert [options["force_quick_gelu"] for options in asked] == [True, False]


def test_timm_tower_inside_open_clip(tmp_path, open_clip_tower):
    config = {**TINY_CLIP, "vision_cfg": {"timm_model_name": "resnet10t", "image_size": 64, "timm_proj": "linear"}}
    (tmp_path / "tiny-clip.json").write_text(json.dumps(config))
    assert build(tmp_path, *open_clip_tower).vision(torch.zeros(2, 3, 64, 64))[0].shape == (2, 4, 512)


# Streams and flags


def test_plain_text_joins_every_nth_update_on_any_number_of_ranks(tmp_path):
    flags = (
        f"--pile_shards {DEMO}/shards/text/train --pile_freq 2 --loss_multiplier_pile 0.5 --loss_multiplier_laion 0.2"
    )
    flags += f" --val_pile_shards {DEMO}/shards/text/val --dataset_resampled"
    demo(tmp_path / "one", flags).succeeds()
    demo(tmp_path / "two", f"{flags} --parallel fsdp --gradient_accumulation_steps 7", ranks=2).succeeds()  # some empty
    assert [row["loss_pile"] > 0 for row in rows(tmp_path / "one")] == [False, False, True, False, True, False]
    for row in rows(tmp_path / "one"):
        assert row["loss"] == pytest.approx(0.2 * row["loss_laion"] + row["loss_mmc4"] + 0.5 * row["loss_pile"])
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    assert evaluation(tmp_path / "one")["loss_pile"] > 0


@pytest.mark.parametrize("stream", flamingo.DATA_STREAMS)
def test_each_stream_trains_alone(tmp_path, tmp_path_factory, stream):
    kinds = {"laion": "captions", "mmc4": "documents", "pile": "text"}
    shards = f"{DEMO}/shards/{kinds[stream]}/train" if stream in kinds else str(tmp_path_factory.mktemp("chats"))
    if stream == "chat":
        chats = [{"json": json.dumps({"question": "What?", "answer": "red " * n}).encode()} for n in range(1, 9)]
        write_shards(chats, shards, 4)
    flags = f"--laion_shards= --mmc4_shards= --{stream}_shards {shards} --steps 2"
    demo(tmp_path, flags, ranks=2).succeeds()
    assert column(tmp_path) == column(tmp_path, f"loss_{stream}") and column(tmp_path, "samples") == [12, 24]


def test_per_rank_batches_go_on_from_the_same_sample_on_more_ranks(tmp_path):
    flags = "--global_batch none --batch_size_laion 4 --batch_size_mmc4 2"
    demo(tmp_path, f"{flags} --steps 2").succeeds()
    demo(tmp_path, f"{flags} --steps 3", ranks=2).succeeds()
    meta = checkpoints.read_meta(checkpoints.committed(str(tmp_path))[0])
    assert meta["progress"]["positions"] == {"laion": 4 + 4 + 8, "mmc4": 2 + 2 + 4}


def test_an_original_command_line_runs(tmp_path, open_clip_tower):
    flags = f"""--lm_path {DEMO}/lm --tokenizer_path {DEMO}/lm --cross_attn_every_n_layers 2 --dataset_resampled
        --batch_size_mmc4 1 --batch_size_laion 2 --train_num_samples_mmc4 8 --train_num_samples_laion 16 --num_epochs 2
        --loss_multiplier_laion 0.2 --loss_multiplier_mmc4 1 --workers=1 --run_name {tmp_path}/run --warmup_steps 2
        --mmc4_textsim_threshold 0.24 --mmc4_max_num_images 6 --mmc4_min_num_images 1 --mmc4_min_image_bytes 0
        --laion_shards {DEMO}/shards/captions/train/{{00000..00001}}.tar
        --mmc4_shards {DEMO}/shards/documents/train/00000.tar
        --learning_rate 1e-3 --lr_scheduler linear --weight_decay 0.1 --logging_steps 1 --seed 1 --offline
        --gradient_accumulation_steps 2 --gradient_checkpointing --precision amp_bfloat16 --freeze_lm_embeddings
        --fsdp --fsdp_use_orig_params --fsdp_sharding_strategy hybrid --dist-url env:// --dist-backend nccl
        --no-set-device-rank --delete_previous_checkpoint --local-rank=0 --device cpu
        --report_to_wandb --wandb_project p --wandb_entity e --save_checkpoints_to_wandb"""
    job = Job("train_flamingo", *flags.split(), *open_clip_tower, ranks=2).succeeds()
    assert "--fsdp_use_orig_params has no effect" in job.output and "going on without" not in job.output
    assert column(tmp_path / "run", "lr") == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    assert saved_steps(tmp_path / "run") == [4]
    assert json.loads((tmp_path / "run" / "config.json").read_text())["parallel"] == "hybrid"
    logged = next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"c4_samples_per_second_per_gpu" in logged and b"model-000.safetensors" in logged


@pytest.mark.parametrize("preset", ["3b", "3b_instruct", "4b", "4b_instruct", "9b"])
def test_published_presets_see_the_published_numbers_of_samples(tmp_path, monkeypatch, preset):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    cfg = flamingo.parse_config(["--preset", preset, "--laion_shards=a", "--mmc4_shards=b", f"--out_dir={tmp_path}"])
    plan = flamingo.Plan(cfg, ["laion", "mmc4"])
    assert [plan.steps * size for size in plan.sizes.values()] == pytest.approx([120e6, 60e6], rel=2e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--horovod", ["--horovod", "torchrun"]),
        ("--lr_scheduler cosin", ["--lr_scheduler", "cosine"]),
        ("--laion_shards= --mmc4_shards=", ["nothing to train on"]),
        ("--mmc4_textsim_threshold 30", ["--mmc4_shards", "no usable sample", "--mmc4_textsim_threshold 30"]),
        (f"--laion_shards {DEMO}/shards/text/val --workers 1", ["--laion_shards", "missing_member", "no image"]),
        ("--lm_path /no/lm", ["--lm_path", "/no/lm does not exist"]),
        ("--vision_encoder_path ViT-X-99", ["--vision_encoder_path", "ViT-X-99"]),
        (f"--vision_encoder_path {DEMO}/lm", ["--vision_encoder_path", "not a vision transformer"]),
        ("--cross_attn_every_n_layers 3", ["--cross_attn_every_n_layers", "2 layers"]),
        ("--mmc4_max_tokens 9999", ["--mmc4_max_tokens", "positions"]),
        ("--steps none --train_num_samples_laion 999 --train_num_samples_mmc4 9", ["ratio"]),
        (f"--init {DEMO}/lm/model.safetensors", ["--init", "not an OpenFlamingo checkpoint"]),
        (f"--eval_captions {DEMO}/annotations/questions_val.json", ["--eval_captions", '"annotations"']),
        ("--shots 999", ["--shots", "999 demonstrations"]),
    ],
)
def test_wrong_flags(tmp_path, flags, words):
    demo(tmp_path, flags).refuses(*words)


def scraped_shards(folder, good, bad):
    png = next((DEMO / "val").iterdir()).read_bytes()
    faults = [
        {"png": png[:60], "txt": b"a"},
        {"png": png},
        {"png": png, "txt": b"\xff\xc0 a"},
        {"png": png, "txt": b" "},
    ]
    captions = [b"a <image> of <|endofchunk|><|endoftext|>", b"very long " * 99, "a cross\r\n".encode("utf-16")]
    records = [{"png": png, "txt": captions[i % 3]} for i in range(good)] + [faults[i % 4] for i in range(bad)]
    write_shards(records, str(folder), 16)
    return [
        "--laion_shards",
        folder,
        "--val_laion_shards",
        folder,
        "--mmc4_shards=",
        "--eval_samples",
        0,
        "--eval_batch_size",
        50,
        "--eval_captions=",
    ]


def test_bad_samples_are_replaced_counted_and_named(tmp_path):
    flags = scraped_shards(tmp_path / "données 1", 32, 4)
    (tmp_path / "données 1" / "cut.tar").write_bytes((tmp_path / "données 1" / "00000.tar").read_bytes()[:5000])
    output = demo(tmp_path / "one", flags).succeeds().output
    demo(tmp_path / "two", [*flags, "--workers", 1], ranks=2).succeeds()
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    counts = [
        "skipped_bad_image",
        "skipped_missing_member",
        "skipped_bad_text",
        "skipped_truncated_shard",
        "filtered_empty",
        "cut_rows",
    ]
    one, two = (rows(tmp_path / run)[-1] for run in ("one", "two"))
    assert all(one[key] == two[key] > 0 for key in counts) and one["samples"] == 6 * 12
    assert evaluation(tmp_path / "one")["skipped_bad_image"] == evaluation(tmp_path / "two")["skipped_bad_image"] == 1
    assert "00002.tar, key 000000032" in output and output.count("token limit are cut") == 1


def test_too_many_corrupt_samples_stop_the_run(tmp_path):
    flags = scraped_shards(tmp_path / "shards", 8, 40)
    demo(tmp_path / "run", flags, ranks=2).refuses("corrupt", "bad_image", "--max_corrupt_rate")
    demo(tmp_path / "run", [*flags, "--max_corrupt_rate", 1]).succeeds()


def test_data_may_move_but_frozen_weights_may_not_change(unbroken, tmp_path):
    run = shutil.copytree(unbroken(RECIPE), tmp_path / "run")
    moved = shutil.copytree(DEMO / "shards" / "captions" / "train", tmp_path / "moved")
    demo(run, f"--steps 7 --laion_shards {moved}").succeeds()
    (moved / "00001.tar").unlink()
    demo(run, f"--steps 8 --laion_shards {moved}").refuses("--laion_shards was", "5 shards")
    demo(run, ["--steps", 8, *tiny_lm(tmp_path, "gpt2")]).refuses("--lm_path was")


@pytest.mark.golden
def test_trains_on_img2dataset_shards_as_they_are(tmp_path):
    shards = fixture("data", "task_samples", "img2dataset")
    demo(tmp_path, ["--laion_shards", shards, "--mmc4_shards=", "--steps", 40, "--laion_max_tokens", 64]).succeeds()
    losses, last = column(tmp_path), rows(tmp_path)[-1]
    assert losses[-1] < losses[0] - 1 and not any(last[key] for key in last if key.startswith(("skipped", "filtered")))


# OpenFlamingo's files


def test_frozen_tensors_from_init_survive_without_that_file(unbroken, tmp_path):
    run = shutil.copytree(unbroken(RECIPE), tmp_path / "source")
    Job("train_flamingo", "--mode", "export", "--out_dir", run).succeeds()
    state = torch.load(run / "export" / "checkpoint.pt", weights_only=True)
    state["lang_encoder.gpt_neox.embed_in.weight"][:100] *= 2
    torch.save(state, tmp_path / "init.pt")
    flags = f"--init {tmp_path / 'init.pt'} --lr_scheduler constant --steps 3"
    demo(tmp_path / "whole", flags).succeeds()
    demo(tmp_path / "resumed", f"{flags} --steps 2").succeeds()
    (tmp_path / "init.pt").unlink()
    demo(tmp_path / "resumed", flags).succeeds()
    assert column(tmp_path / "resumed") == column(tmp_path / "whole")
    assert torch.equal(tensors(tmp_path / "resumed")["head_rows"], tensors(run)["head_rows"])


def test_a_run_of_open_flamingo_goes_on_with_its_optimizer(tmp_path, open_clip_tower):
    peer = pytest.importorskip("open_flamingo")
    from open_flamingo.train.train_utils import save_checkpoint

    pytest.importorskip("open_clip").add_model_config(open_clip_tower[1])
    theirs, _, _ = peer.create_model_and_transforms("tiny-clip", None, str(DEMO / "lm"), str(DEMO / "lm"))
    trained = [(name, p) for name, p in theirs.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in trained if ("gated_cross_attn" in name) == decay]} for decay in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups)
    for _, p in trained:
        p.grad = torch.randn_like(p)
    optimizer.step()
    for _, p in trained:  # so that each moment shows whose it is
        optimizer.state[p]["exp_avg"] = p.detach().clone()
    options = {"fsdp": False, "rank": 0, "report_to_wandb": False, "delete_previous_checkpoint": False}
    scheduler = transformers.get_constant_schedule(optimizer)
    save_checkpoint(theirs, optimizer, scheduler, 1, types.SimpleNamespace(run_name=str(tmp_path / "run"), **options))

    epochs = (
        "--perceiver_depth 6 --perceiver_latents 64 --steps none --train_num_samples_laion 12 --num_epochs 3 --lr 0"
    )
    output = (
        demo(tmp_path / "run", [*open_clip_tower, *epochs.split(), "--clip", 1e-9, "--train_head_rows=false"])
        .succeeds()
        .output
    )
    assert "checkpoint_1.pt after update 2" in output and column(tmp_path / "run", "step") == [3]
    weights, state = tensors(tmp_path / "run"), tensors(tmp_path / "run", "optimizer")
    moments = {key.removesuffix("/exp_avg"): value for key, value in state.items() if key.endswith("/exp_avg")}
    assert len(moments) == len(trained)
    torch.testing.assert_close(moments, {name: 0.9 * weights[name] for name in moments})


# Evaluation and sampling


def few_shot_flags(extra=""):
    files = f"{DEMO}/annotations"
    return f"""--mode eval --eval_samples 5 --eval_captions_train {files}/captions_train.json {extra}
        --eval_vqa {files}/questions_val.json {files}/answers_val.json
        --eval_vqa_train {files}/questions_train.json {files}/answers_train.json
        --eval_classes {DEMO}/classes/val --eval_classes_train {DEMO}/classes/train""".split()


def test_few_shot_answers_do_not_depend_on_ranks_or_batches(unbroken, tmp_path):
    flags = [*few_shot_flags("--shots 2 --class_orders 2"), "--init", unbroken(RECIPE)]
    Job("train_flamingo", *flags, "--out_dir", tmp_path / "one", "--eval_batch_size", 5).succeeds()
    Job("train_flamingo", *flags, "--out_dir", tmp_path / "two", ranks=2).succeeds()
    assert {"caption_cider", "vqa_accuracy", "class_top1", "loss_shuffled_images"} < set(evaluation(tmp_path / "one"))
    for task in ("caption", "vqa", "class"):
        one, two = (json.loads((tmp_path / run / "samples" / f"{task}.json").read_text()) for run in ("one", "two"))
        assert one == two and len(one) == 5


def test_corrupt_benchmark_images_are_left_out_and_counted(unbroken, tmp_path):
    for name in ("circle", "cross"):
        (tmp_path / "val" / name).mkdir(parents=True)
        shutil.copy(min((DEMO / "classes" / "val" / name).iterdir()), tmp_path / "val" / name)
    (tmp_path / "val" / "cross" / "page.jpg").write_text("<html>")
    flags = ["--mode", "eval", "--init", unbroken(RECIPE), "--out_dir", tmp_path, "--eval_classes", tmp_path / "val"]
    assert "page.jpg" in Job("train_flamingo", *flags, "--shots", 1, ranks=2).succeeds().output
    assert evaluation(tmp_path)["class_skipped_images"] == 1 and evaluation(tmp_path)["class_top1_blind"] == 50


def test_eval_without_held_out_data_takes_the_named_shards(unbroken, tmp_path):
    flags = f"--mode eval --init {unbroken(RECIPE)} --out_dir {tmp_path} --laion_shards {DEMO}/shards/captions/val"
    flags += " --mmc4_shards= --val_laion_shards= --val_mmc4_shards= --eval_captions="
    assert "evaluating on --laion_shards" in Job("train_flamingo", *flags.split()).succeeds().output
    assert evaluation(tmp_path)["loss"] == pytest.approx(evaluation(unbroken(RECIPE))["loss_laion"])


def test_a_checkpoint_cannot_switch_on_remote_code(tmp_path):
    demo(tmp_path, "--trust_remote_code --steps 1").succeeds()
    assert not flamingo.parse_config(["--mode", "sample", "--init", str(tmp_path)]).trust_remote_code


def prompts_of(tmp_path, monkeypatch, extra):
    """The few-shot prompts of each task's first item, as (text, images)."""
    cfg = flamingo.parse_config(
        ["--preset", "demo", "--out_dir", str(tmp_path), "--caption_prompt", "Output:", *few_shot_flags(extra)]
    )
    model, seen, lay_out = build(tmp_path), [], batches.for_prompts
    monkeypatch.setattr(batches, "for_prompts", lambda rows, image: seen.append(rows[0]) or lay_out(rows, image))
    for task in evals.open_tasks(cfg):
        seen.clear()
        with torch.no_grad():
            flamingo.FewShot(model, task, cfg, torch.device("cpu")).answer([0])
        yield task, model.vocabulary.tokenizer.decode(seen[0][0]), seen[0][1], model


def test_zero_shot_shows_two_texts_and_only_the_query_image(tmp_path, monkeypatch):
    for task, prompt, images, model in prompts_of(tmp_path, monkeypatch, "--text_shots 2"):
        first, second = task.demonstrations(0, 2, 42)
        ask = {
            item.id: f"Question:{item.question} Short answer:" if task.name == "vqa" else "Output:"
            for item in (first, second, task.items[0])
        }
        after = "<|endofchunk|>" if task.name == "class" else "<|endofchunk|>\n"
        shown = "".join(ask[item.id] + item.answers[0] + after for item in (first, second))
        assert prompt == f"{shown}<image>{ask[task.items[0].id]}"
        assert np.array_equal(images, flamingo.read_pixels(model, [task.items[0].image]))


def test_rices_puts_the_most_similar_image_last(tmp_path, monkeypatch):
    task, prompt, images, model = next(prompts_of(tmp_path, monkeypatch, "--shots 3 --rices"))
    pool = flamingo.read_pixels(model, [item.image for item in task.pool])
    shown, pool = (F.normalize(model.vision(torch.tensor(np.stack(x)))[1]) for x in (images, pool))
    assert prompt.count("<image>") == 4
    torch.testing.assert_close(shown[:3] @ shown[3], (pool @ shown[3]).topk(3).values.flip(0))


def test_rices_in_half_precision(unbroken, tmp_path):
    flags = few_shot_flags("--shots 2 --rices --precision bf16")
    Job(RECIPE.module, "--init", unbroken(RECIPE), "--out_dir", tmp_path, *flags).succeeds()
    assert "caption_cider" in evaluation(tmp_path)


def test_transformers_may_not_fetch_kernels(tmp_path):
    model = build(tmp_path)
    assert not model.lm.use_kernels and not model.vision.network.use_kernels


def test_sample_takes_a_prompt_and_image_files(unbroken, tmp_path):
    flags = ["--mode", "sample", "--init", unbroken(RECIPE), "--out_dir", tmp_path]
    pictures, prompt = sorted((DEMO / "val").iterdir())[:2], "<image>a cross<|endofchunk|><image>a"
    output = (
        Job("train_flamingo", *flags, "--images", *pictures, "--prompt", prompt, "--num_beams", 1).succeeds().output
    )
    text = json.loads((tmp_path / "samples" / "sample.json").read_text())["text"]
    assert text and prompt + text in output
    Job("train_flamingo", *flags, "--images", pictures[0], "--prompt", prompt).refuses("2 <image> for 1 --images")
    Job("train_flamingo", *flags, "--images", DEMO / "lm" / "config.json").refuses("--images", "not an image")


def test_shuffled_images_change_the_loss_only_once_the_gates_open(tmp_path):
    cfg = flamingo.parse_config(["--preset=demo", f"--out_dir={tmp_path}", "--eval_samples=9", "--precision=fp32"])
    streams = open_held_out(cfg, flamingo.DATA_STREAMS)
    blind, seeing = (
        flamingo.held_out_loss(build(tmp_path, awake=awake), streams, cfg, torch.device("cpu"))
        for awake in (False, True)
    )
    assert blind["loss"] == blind["loss_shuffled_images"]
    assert all(seeing[key] != seeing[f"{key}_shuffled_images"] for key in ("loss", "loss_laion", "loss_mmc4"))


@pytest.mark.hub("facebook/dinov2-small", "EleutherAI/pythia-70m")
@pytest.mark.golden
def test_small_preset_on_real_photographs(tmp_path):
    coco, vqa = fixture("data", "coco"), fixture("data", "task_samples", "vqa_coco")
    convert.main(["coco", str(coco / "annotations" / "captions_val2017.json"), str(tmp_path / "shards")])
    flags = f"""--preset small --steps 2 --batch_size_laion 2 --eval_samples 2 --max_new_tokens 3
        --out_dir {tmp_path}/run --laion_shards {tmp_path}/shards --val_laion_shards {tmp_path}/shards
        --eval_images {coco} --eval_captions {coco}/annotations/captions_val2017.json
        --eval_classes {fixture("data", "imagefolder", "val")}
        --eval_vqa {vqa}/questions_val.json {vqa}/annotations_val.json"""
    Job("train_flamingo", *flags.split()).succeeds()
    scores = evaluation(tmp_path / "run")
    assert 2 < scores["loss"] < 8 and {"caption_cider", "vqa_accuracy", "class_top1"} < set(scores)


@pytest.mark.slow
def test_the_demo_learns_to_caption(tmp_path):
    Job("train_flamingo", "--out_dir", tmp_path).succeeds()
    scores = evaluation(tmp_path)
    assert scores["caption_exact"] >= 90 and scores["caption_exact_blind"] < 5
    assert scores["loss"] < scores["loss_shuffled_images"] - 1
