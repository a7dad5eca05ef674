"""MPT-1B's and MPT-7B's folders, a pass for each stream where rows are padded, and logits in low precision."""

import json
import shutil

import harness
import numpy as np
import pytest
import steps
import torch
import torch.nn.functional as F
import transformers
from harness import Job, column, fixture
from PIL import Image
from safetensors.torch import load_file
from test_flamingo import build, document, pixels, tiny_lm, whole_logits, world  # noqa: F401

import train_flamingo as flamingo
from data.errors import UserError
from data.flamingo import batches, samples, streams
from data.flamingo.demo import DEMO
from data.formats import images
from data.grounded import demo as grounded_demo

WIDTH, HEADS, ROWS = 24, 6, 320  # with six heads, the two kinds have different slopes


def write_mosaic_gpt(folder, **settings):
    """A model of one layer in MPT-1B's layout. Returns its tensors."""
    torch.manual_seed(0)
    shapes = {
        "attn.Wqkv": (3 * WIDTH, WIDTH),
        "attn.out_proj": (WIDTH, WIDTH),
        "mlp.mlp_up": (4 * WIDTH, WIDTH),
        "mlp.mlp_down": (WIDTH, 4 * WIDTH),
        **dict.fromkeys(["ln_1", "ln_2", "attn.q_ln", "attn.k_ln"], (WIDTH,)),
    }
    shapes = {"wte": (ROWS, WIDTH), "ln_f": (WIDTH,), **{f"blocks.0.{name}": shape for name, shape in shapes.items()}}
    state = {f"transformer.{name}.weight": torch.randn(shape) / len(shape) ** 2 for name, shape in shapes.items()}
    sizes = {"d_model": WIDTH, "n_heads": HEADS, "n_layers": 1, "max_seq_len": 300, "vocab_size": ROWS}
    config = {"model_type": "mosaic_gpt", **sizes, "alibi": True, "no_bias": True, "attn_qk_ln": True, **settings}
    config["auto_map"] = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    folder.mkdir()
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "theirs.py").write_text("raise SystemExit('remote code was run')\n")
    for file in (DEMO / "lm").glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    return {name.split(".")[-2]: tensor for name, tensor in state.items()}


def test_mpt_1b_has_norms_slopes_and_clipping_of_its_own(tmp_path):
    w = write_mosaic_gpt(tmp_path / "lm", alibi_bias_max=5, attn_clip_qkv=1, softmax_scale=0.3)
    model = build(tmp_path, "--lm_path", tmp_path / "lm", "--trust_remote_code", "--vocab_size", ROWS, awake=False)
    ids = torch.arange(3, 40)

    def normed(x, name):
        return F.layer_norm(x, [WIDTH], w[name])

    x = w["wte"][ids]
    q, k, v = (normed(x, "ln_1") @ w["Wqkv"].T).clamp(-1, 1).chunk(3, 1)
    q, k, v = (y.view(-1, HEADS, WIDTH // HEADS).transpose(0, 1) for y in (normed(q, "q_ln"), normed(k, "k_ln"), v))
    distance = ids[:, None] - ids
    slopes = torch.tensor([2 ** (-5 * head / HEADS) for head in range(1, HEADS + 1)])
    scores = (0.3 * q @ k.mT - slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
    x = x + (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ w["out_proj"].T
    x = x + F.gelu(normed(x, "ln_2") @ w["mlp_up"].T) @ w["mlp_down"].T
    known = model.vocabulary.pretrained_size
    torch.testing.assert_close(whole_logits(model, ids.tolist(), [])[:, :known], normed(x, "ln_f") @ w["wte"][:known].T)
    assert model.context == 300


def test_mpt_7b_has_the_slopes_of_transformers(tmp_path):
    config = transformers.MptConfig(d_model=WIDTH, n_heads=HEADS, n_layers=1, vocab_size=ROWS, initializer_range=0.3)
    theirs = transformers.MptForCausalLM(config).eval()
    theirs.save_pretrained(tmp_path / "lm", max_shard_size="20KB")
    transformers.AutoTokenizer.from_pretrained(DEMO / "lm").save_pretrained(tmp_path / "lm")
    file = tmp_path / "lm" / "config.json"
    file.write_text(file.read_text().replace('"attn_pdrop": 0', '"attn_pdrop": 0.0'))  # which transformers refuses
    ours, _ = flamingo.load_language_model(flamingo.Config(lm_path=f"{tmp_path}/lm"))
    ids = torch.arange(40)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.golden
def test_mpt_1b_gives_the_logits_of_its_own_code():
    golden = fixture("goldens", "mosaic_gpt")
    lm, _ = flamingo.load_language_model(flamingo.Config(lm_path=str(golden / "lm")))
    stored = load_file(golden / "tensors.safetensors")
    torch.testing.assert_close(lm(stored["input_ids"]).logits, stored["logits"], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ({"no_bias": False}, "no_bias"),
        ({"alibi": False}, "alibi"),
        ({"logit_scale": "inv_sqrt_d_model"}, "logit_scale"),
        ({"prefix_lm": True}, "prefix_lm"),
        ({"mlp_ratio": 2}, "mlp_ratio"),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, "attn_type"),
        ({"attn_qk_ln": False}, "does not ask for.*k_ln"),
        ({"n_layers": 2}, "lacks.*blocks.1"),
    ],
)
def test_an_mpt_that_would_be_computed_wrongly_is_refused(tmp_path, setting, word):
    write_mosaic_gpt(tmp_path / "lm", **setting)
    with pytest.raises(UserError, match=f"--lm_path.*{word}"):
        build(tmp_path, "--lm_path", tmp_path / "lm")


def test_mpt_1b_trains_decodes_and_exports(tmp_path):
    write_mosaic_gpt(tmp_path / "lm")
    flags = f"--lm_path {tmp_path}/lm --tokenizer_path {tmp_path}/lm --steps 3"
    flags += f" --pile_shards {DEMO}/shards/text/train --pile_freq 2"
    recipe = harness.RECIPES["flamingo"]
    harness.demo(recipe, tmp_path / "one", flags).succeeds()
    harness.demo(recipe, tmp_path / "two", f"{flags} --parallel fsdp --gradient_checkpointing", ranks=2).succeeds()
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    Job(recipe.module, "--mode", "export", "--out_dir", tmp_path / "one").succeeds()
    state = torch.load(tmp_path / "one/export/checkpoint.pt")
    assert "lang_encoder.transformer.blocks.0.gated_cross_attn_layer.ff_gate" in state
    run, exported = (
        build(tmp_path, "--lm_path", tmp_path / "lm", "--init", tmp_path / path, awake=False).state_dict()
        for path in ("one", "one/export/checkpoint.pt")
    )
    assert all(torch.equal(run[name], exported[name]) for name in run if not name.startswith("lm."))

    inputs = sorted((DEMO / "val").iterdir())[:2]
    expected = flamingo.from_pretrained(tmp_path / "one", "cpu").predict(inputs)
    shutil.rmtree(tmp_path / "lm")
    assert flamingo.from_pretrained(tmp_path / "one/export", "cpu", trust_remote_code=True).predict(inputs) == expected


# A pass for each stream


@pytest.mark.parametrize(("arch", "family"), [("openflamingo", "mpt"), ("openflamingo", "gptj"), ("grounded", "mpt")])
def test_a_pass_for_each_stream_gives_the_joint_loss_and_gradients(tmp_path, arch, family):
    if arch == "grounded" and not grounded_demo.DEMO.exists():
        grounded_demo.write_demo()
    flags = ["--arch", arch, "--pile_shards", DEMO / "shards/text/train", "--global_batch", 8]
    model = build(tmp_path, *tiny_lm(tmp_path, family), *flags)
    assert not model.one_pass
    opened = streams.open_training(model.cfg, flamingo.DATA_STREAMS)
    plan = flamingo.Plan(model.cfg, [stream.name for stream in opened])
    builder = model.builder(model.cfg, opened, training=True)
    results = []
    for together in (True, False):
        requests = plan.requests(0, {}, together)
        micro_batches = [builder(next(requests))[0] for _ in range(plan.passes(together))]
        model.zero_grad()
        losses = steps.backward(model, micro_batches)
        results.append((losses, [p.grad for p in model.parameters() if p.requires_grad]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert [int(batch.streams.any(1).sum()) for batch in micro_batches] == [1] * len(opened)


def test_captions_are_not_padded_to_a_documents_chunk_and_packed_rows_need_no_mask(tmp_path, monkeypatch):
    model = build(tmp_path)
    vocabulary = model.vocabulary
    captions = [samples.caption(vocabulary, "a red cross", pixels(i), 32) for i in range(8)]
    long = document(vocabulary, f"<image>{'a red circle ' * 30}<|endofchunk|>")
    batch = batches.for_loss([captions, [long]], vocabulary.image, 32, packed=True)
    latents = model.see(batch.images)
    calls, attention = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append((a, k)) or attention(*a, **k))
    model(batch, latents)
    queries = sum(q.shape[0] * q.shape[2] for (q, _, _), _ in calls)
    assert queries == 2 * len(model.gated) * batch.ids.numel()  # a gated block's, and a layer's
    assert all(options.get("attn_mask") is None for _, options in calls)


def test_fast_decode_gives_nearly_the_same_pixels_from_a_smaller_image(tmp_path, monkeypatch):
    Image.radial_gradient("L").resize((800, 600)).save(tmp_path / "large.jpg")
    record = {"jpg": (tmp_path / "large.jpg").read_bytes(), "txt": b"a circle"}
    model = build(tmp_path, "--fast_decode")
    opened = streams.open_training(model.cfg, ["laion"])
    sizes, crop = [], images.centre_square
    monkeypatch.setattr(images, "centre_square", lambda image, size: sizes.append(image.size) or crop(image, size))
    fast, exact = (
        model.builder(model.cfg, opened, mode).reader.sample("laion", record, None) for mode in (True, False)
    )
    assert sizes == [(100, 75), (800, 600)]
    assert np.abs(fast.images[0].astype(int) - exact.images[0]).max() <= 4


# Low precision


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_large_row_that_the_whole_head_shares_does_no_harm_in_bf16(tmp_path, trains_head):
    model = build(tmp_path)
    head = model.lm.get_output_embeddings().requires_grad_(trains_head)
    shared = 300 * torch.randn(head.in_features)
    head.weight.data += shared
    model.head_rows.data += shared
    h = torch.randn(50, head.in_features, requires_grad=True)
    targets = torch.arange(-50, 0) % model.vocabulary.size
    results = []
    for is_low in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_low):
            losses = model.surprise(h, targets)
            log_probs = model.logits(h).log_softmax(-1)
        results.append((losses, log_probs, torch.autograd.grad(losses.sum(), [h, model.head_rows])))
    torch.testing.assert_close(*results, atol=0.1, rtol=0.02)


# CoVLM's released script


def test_a_flag_of_covlms_release_turns_on_its_detector(tmp_path, capsys):
    def switches(*flags):
        cfg = flamingo.parse_config(["--arch=grounded", f"--out_dir={tmp_path}", *flags])
        assert cfg.laion_shards == "a.tar"
        return [cfg.add_visual_token, cfg.add_box, cfg.use_format_v2, cfg.expand]

    assert switches("--laion_shards=a.tar") == [False] * 4
    assert switches("--caption_shards=a.tar", "--load_detection_head_weight", "head.pt") == [True] * 4
    said = capsys.readouterr().out
    assert "--add_visual_token --add_box" in said and "--init_partial" in said
    assert switches("--laion_shards=a.tar", "--batch_size_caption=2", "--expand=false") == [True, True, True, False]
    assert switches("--caption_shards=a.tar", "--add_visual_token=false") == [False] * 4
