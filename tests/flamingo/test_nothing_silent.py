"""Right answers score, other models are computed rightly or refused, and a run that cannot learn says so."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import common
import train_flamingo as flamingo
from data.errors import UserError
from data.flamingo import batches, evals, samples
from data.flamingo.demo import DEMO, write_demo
from data.flamingo.watch import Watch
from data.formats import files
from data.formats.layouts import Item

SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = dict(SIZES, vocab_size=320, num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=0, eos_token_id=0)


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not files.is_whole(DEMO):
        write_demo()


def config(*flags):
    return flamingo.parse_config(list(map(str, ["--preset", "demo", "--out_dir", "run", *flags])))


def build(*flags):
    cfg = config(*flags)
    return flamingo.build_model(cfg, flamingo.find_start(cfg))[0]


def saved(model):
    model.save_pretrained("lm")
    return "--lm_path", "./lm", "--tokenizer_path", DEMO / "lm"


def language_model(family, **settings):
    torch.manual_seed(0)
    stated = transformers.AutoConfig.for_model(family, **{**TEXT, **settings})
    return transformers.AutoModelForCausalLM.from_config(stated).eval()


# Scores


@pytest.mark.parametrize(
    ("template", "generated", "answer"),
    [
        ("Question:{question} Short answer:", " Shorts", "shorts"),
        ("Question:{question} Short answer:", " Short hair Question:Why", "short hair"),
        ("Question:{question} Short answer:", " Question mark", "question mark"),
        ("Question:{question} Short answer:", " Too Short", "too short"),
        ("Question:{question} Short answer:", " red Short answer", "red"),
        ("Question:{question} Short answer:", " Paris, France Question:", "Paris, France"),
        ("Frage: {question} Antwort:", " Grün Frage: Wo", "grün"),
        ("问题：{question} 答案：", "红色。问题：", "红色"),
    ],
)
def test_a_right_vqa_answer_survives_its_cleaning(template, generated, answer):
    task = evals.Task.of("vqa", template, [Item(0, "0.png", [answer])], [], 0, 0)
    assert task.score([task.clean(generated)]) == {"vqa_accuracy": 100}


def test_a_right_caption_is_exact_in_any_case():
    captions = ['Output tray of a printer, marked "A".', "Two birds on a wire."]
    task = evals.Task.of("caption", "Output:", [Item(i, f"{i}.png", [c]) for i, c in enumerate(captions)], [], 0, 0)
    said = ['Output tray of a printer marked "A" Output:A', "two birds on a wire"]
    found = task.score([task.clean(said[item.id]) for item in task.items])
    assert (found["caption_exact"], found["caption_cider"]) == pytest.approx((100, 1000))


def test_a_single_class_is_refused(tmp_path):
    (tmp_path / "classes/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("classes/cat/0.png")
    with pytest.raises(UserError, match="class"):
        evals.open_tasks(config("--eval_classes", "classes"))


def test_answers_beyond_the_generated_length_are_named(capsys):
    vocabulary = build().vocabulary
    evals.warn_of_long_answers([["red"]], vocabulary, "vqa", 5)
    assert "--max_new_tokens" not in capsys.readouterr().out
    evals.warn_of_long_answers([["红色的正方形"]], vocabulary, "vqa", 5)
    assert "--max_new_tokens" in capsys.readouterr().out


# Other models


@pytest.mark.parametrize("name", ["resnet10t", "mambaout_femto", None])
def test_a_feature_map_gives_a_patch_for_each_cell(tmp_path, name):
    vision = dict(timm_model_name=name, timm_pool="") if name else dict(layers=[1, 1, 1, 1], width=8)
    text = dict(context_length=4, vocab_size=8, width=8, heads=1, layers=1)
    file = tmp_path / f"map-{name}.json"
    file.write_text(json.dumps({"embed_dim": 8, "vision_cfg": dict(vision, image_size=64), "text_cfg": text}))
    tower = flamingo.load_vision_tower(config("--vision_encoder_path", file, "--vision_encoder_pretrained="))
    assert tower.patches_of_blank().shape == (1, 4, {"resnet10t": 512, "mambaout_femto": 288, None: 256}[name])


def test_a_convnext_of_transformers_gives_its_cells_in_reading_order():
    network = transformers.ConvNextModel(transformers.ConvNextConfig(hidden_sizes=[8, 12], depths=[1, 1], num_stages=2))
    network.save_pretrained("convnext")
    tower = flamingo.load_vision_tower(config("--vision_encoder_path", "./convnext", "--image_size", 32))
    pixels = torch.randn(1, 3, 32, 32)
    patches, _ = tower.encode(pixels)
    torch.testing.assert_close(patches[0, 1 * 4 + 2], network(pixels).last_hidden_state[0, :, 1, 2])


def gemma3_with_a_tower():
    vision = dict(SIZES, image_size=32, patch_size=8)
    stated = transformers.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(stated).eval()


@pytest.mark.parametrize("make", [gemma3_with_a_tower, lambda: language_model("mistral", sliding_window=3)])
def test_decoding_gives_the_logits_of_transformers(make):
    bare = make()
    model = build(*saved(bare))
    ids = torch.arange(5, 13)[None]
    known = slice(model.vocabulary.pretrained_size)
    with torch.no_grad():
        decoder = flamingo.Decoder(model, batches.for_prompts([(ids[0, :6].tolist(), [])], model.vocabulary.image))
        found = decoder.feed(ids[:, 6:])[..., known]
        torch.testing.assert_close(found.log_softmax(-1), bare(ids).logits[:, 6:, known].log_softmax(-1))


@pytest.mark.parametrize(("family", "cause"), [("gemma2", "caps"), ("cohere", "rescales"), ("bert", "causal")])
def test_a_language_model_that_would_be_computed_wrongly_is_refused(family, cause):
    with pytest.raises(UserError, match=f"is a {family}.*{cause}"):
        build(*saved(language_model(family)))


def test_adapters_reach_a_fused_projection():
    lm = language_model("phi3")
    flamingo.add_lora(lm, 2)
    assert lm.model.layers[0].self_attn.qkv_proj.lora_b.shape == (64, 2)


def test_a_file_without_a_head_gets_the_language_models_spare_rows():
    bare = language_model("llama", vocab_size=400)
    flags = saved(bare)
    model = build(*flags)
    state, _ = flamingo.export_flamingo(model, model.cfg, common.Start())
    del state["lang_encoder.lm_head.weight"]
    torch.save(state, "theirs.pt")
    loaded = build(*flags, "--init", "theirs.pt")
    h = torch.randn(1, 32)
    torch.testing.assert_close(loaded.logits(h), bare.lm_head(h)[:, : loaded.cfg.vocab_size])


# Runs that cannot learn


@pytest.mark.parametrize(
    ("caption", "flip", "warns"), [("on the Left", True, True), ("on the left", False, False), ("bright", True, False)]
)
def test_sides_under_mirroring_are_warned_of_once(capsys, caption, flip, warns):
    vocabulary = build().vocabulary
    sample = samples.caption(vocabulary, caption, np.zeros((3, 32, 32), np.uint8), 32)
    batch = batches.for_loss([[sample] * 4], vocabulary.image, 32, packed=True)
    watch = Watch(SimpleNamespace(flip=flip), vocabulary, 0)
    watch.read([batch])
    watch.read([batch])
    assert capsys.readouterr().out.count("--flip=false") == warns


def test_a_stream_without_targets_stops_the_run_though_another_has_some():
    watch = Watch(SimpleNamespace(arch="grounded", max_length=80, steps=2), None, 0)
    update = {"loss_laion": 0.0, "loss_pile": 5.0}, {"laion": 4, "pile": 4}
    watch.require_targets(*update, step=1, cut_rows=4)
    with pytest.raises(UserError, match=r"--laion_shards.*--max_length 80"):
        watch.require_targets(*update, step=2, cut_rows=8)


# Flags without effect


def test_a_flag_of_the_other_architecture_says_so_even_at_its_default(capsys):
    config("--freeze_vision_encoder=false")
    assert "--freeze_vision_encoder has no effect" in capsys.readouterr().out


def test_only_the_flags_of_absent_streams_are_reported(capsys):
    idle = "--pile_max_tokens 9 --mmc4_max_num_images 2 --class_names names.txt"
    used = "--run_name named --laion_max_tokens 30 --flip=false --warmup_steps 0 --eval_samples 2 --steps 1"
    flamingo.main(f"--preset demo --device cpu --mmc4_shards= --val_mmc4_shards= {idle} {used}".split())
    (note,) = [line for line in capsys.readouterr().out.splitlines() if "had no effect" in line]
    assert note.startswith("note: --pile_max_tokens, --mmc4_max_num_images, --class_names had")
