"""Our Flamingo against the outputs of OpenFlamingo's own code on tiny models."""

import base64
import copy
import json

import numpy as np
import pytest
import steps
import torch
from harness import FIXTURES, fixture
from safetensors.torch import load_file, save_file

import common
import train_flamingo as flamingo
from data.errors import Rejected
from data.flamingo import batches, original, samples

pytestmark = pytest.mark.golden
SETS = sorted(path.parent.name for path in FIXTURES.glob("goldens/flamingo/*/config.json")) or ["absent"]
STREAMS = ["laion", "mmc4"]


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


class Golden:
    def __init__(self, name, scratch):
        self.folder, self.scratch = fixture("goldens", "flamingo", name), scratch
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tensors = load_file(self.folder / "tensors.safetensors")
        self.weights = {
            **load_file(self.folder / "checkpoint.safetensors"),
            **load_file(self.folder / "vision.safetensors"),
        }
        self.tower = scratch / f"golden-{name}.json"
        self.tower.write_text(json.dumps(self.config["open_clip"]))
        save_file(self.weights, scratch / "init.safetensors")

    def flags(self, *extra):
        train = [f"--{key}={value}" for key, value in self.config["train"].items()]
        paths = ["--lm_path", self.folder / "lm", "--vision_encoder_path", self.tower, "--vision_encoder_pretrained="]
        init = ["--init", self.scratch / "init.safetensors", "--out_dir", self.scratch / "run", "--mode", "eval"]
        return list(map(str, [*train, *paths, *init, "--precision", "fp32", *extra]))

    def load(self, *extra):
        cfg = flamingo.parse_config(self.flags(*extra))
        return flamingo.build_model(cfg, flamingo.find_start(cfg))[0], cfg

    def rows(self, model, prefix):
        """(ids, pixels) without padding. The stored images are normalised, which our tower does itself."""
        for ids, mask, pixels in zip(
            *(self.tensors[f"{prefix}.{k}"] for k in ("input_ids", "attention_mask", "images"))
        ):
            ids = ids[mask.bool()].numpy()
            yield (
                ids,
                list((pixels * model.vision.std + model.vision.mean).numpy()[: (ids == model.vocabulary.image).sum()]),
            )

    def samples(self, model, stream):
        vocabulary, limit = model.vocabulary, self.tensors[f"{stream}.input_ids"].shape[1]
        for i, (ids, pixels) in enumerate(self.rows(model, stream)):
            if stream == "laion":
                yield samples.caption(vocabulary, self.config["laion_captions"][i], pixels[0], limit)
            else:
                yield samples.Sample(ids, samples.interleaved_labels(ids, vocabulary.image, vocabulary.eoc), pixels)

    def batch(self, model, packed=True):
        streams = [list(self.samples(model, stream)) for stream in STREAMS]
        return batches.for_loss(streams, model.vocabulary.image, model.vision.size, packed)


@pytest.fixture(scope="module", params=SETS)
def golden(request, tmp_path_factory):
    return Golden(request.param, tmp_path_factory.mktemp("golden"))


@pytest.fixture
def model(golden):
    return golden.load()[0]


def in_their_layout(model, values):
    """Tensors that belong to our trained parameters, under OpenFlamingo's names, with zeros for frozen rows."""
    state = {name: values.get(name, torch.zeros_like(p)) for name, p in model.named_parameters()}
    return original.export_weights(state, model.layout)


def test_settings_are_read_off_the_checkpoint(golden):
    model, cfg = golden.load()
    assert cfg.cross_attn_every_n_layers == golden.config["cross_attn_every_n_layers"]
    assert cfg.vocab_size == golden.config["vocab_size"]
    ids = golden.config["token_ids"]
    assert (model.vocabulary.eoc, model.vocabulary.image, model.vocabulary.eos) == (
        ids["endofchunk"],
        ids["image"],
        ids["eos"],
    )


@pytest.mark.parametrize("stream", STREAMS)
def test_ids_and_labels(golden, model, stream):
    for i, sample in enumerate(golden.samples(model, stream)):
        mask = golden.tensors[f"{stream}.attention_mask"][i].bool()
        assert sample.ids.tolist() == golden.tensors[f"{stream}.input_ids"][i][mask].tolist()
        assert sample.labels.tolist() == golden.tensors[f"{stream}.labels"][i][mask].tolist()


@pytest.mark.parametrize(("setting", "key"), [("pre_ln", "vision_tokens"), ("post_ln", "vision_tokens_post_ln")])
def test_vision_tokens(golden, setting, key):
    tower = golden.load("--vision_tokens", setting)[0].vision
    close(tower.encode(golden.tensors["mmc4.images"].flatten(0, 1))[0], golden.tensors[f"mmc4.{key}"])


@pytest.mark.parametrize("stream", STREAMS)
@torch.no_grad()
def test_latents_gated_block_and_logits(golden, model, stream):
    rows = list(golden.rows(model, stream))
    # Make the last token of each row predict something, so that the whole row is computed.
    whole = [samples.Sample(np.append(ids, 0), np.zeros(len(ids) + 1, int), pixels) for ids, pixels in rows]
    batch = batches.for_loss([whole], model.vocabulary.image, model.vision.size, packed=True)
    expected = {key.partition(".")[2]: value for key, value in golden.tensors.items() if key.startswith(stream)}
    mask, seen = expected["attention_mask"].bool(), []
    next(iter(model.gated.values())).register_forward_hook(lambda _, args, out: seen.extend([args[0][0], out[0]]))
    latents = model.see(batch.images)
    close(latents, torch.cat([expected["latents"][i, : len(pixels)] for i, (_, pixels) in enumerate(rows)]))
    close(model.logits(model.hidden(batch, latents)), expected["logits"][mask])
    close(seen, [expected["xattn_in"][mask], expected["xattn_out"][mask]])


@pytest.mark.parametrize("packed", [True, False])
def test_losses_and_gradients(golden, packed):
    model, _ = golden.load()
    terms = steps.backward(model, [golden.batch(model, packed)])
    for stream in STREAMS:
        close(terms[f"loss_{stream}"], golden.tensors[f"{stream}.loss"])
    grads = in_their_layout(model, {name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    expected = {key.removeprefix("grad."): value for key, value in golden.tensors.items() if key.startswith("grad.")}
    close({key: grads[key] for key in expected}, expected, 1e-5)
    norms = golden.config["grad_norms"]
    assert {key: float(grads[key].norm()) for key in norms} == pytest.approx(norms, abs=1e-5, rel=1e-5)
    assert sum(p.requires_grad for p in model.parameters()) == len(norms)


def test_updates(golden):
    model, cfg = golden.load()
    optimizer, progress, batch = flamingo.make_optimizer(model, cfg), common.Progress(), golden.batch(model)
    for step in range(cfg.steps):
        terms = steps.backward(model, [batch])
        lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, cfg.steps)
        row = steps.step(optimizer, progress, terms, lr, peak=cfg.lr, clip=cfg.clip)
        close(torch.tensor([row["loss_laion"], row["loss_mmc4"]]), golden.tensors["train.loss"][step])
        close(torch.tensor(row["grad_norm"]), golden.tensors["train.grad_norm"][step])
    ours = {**in_their_layout(model, dict(model.named_parameters())), "embedding_rows": model.token_rows.detach()}
    expected = {key.removeprefix("after."): value for key, value in golden.tensors.items() if key.startswith("after.")}
    close({key: ours[key] for key in expected}, expected)


@pytest.mark.parametrize(("key", "beams"), [("greedy_ids", 1), ("beam3_ids", 3)])
@torch.no_grad()
def test_generated_ids(golden, model, key, beams):
    rows, vocabulary = list(golden.rows(model, "gen")), model.vocabulary
    assert [vocabulary.encode(vocabulary.parse(p)) for p in golden.config["prompts"]] == [
        ids.tolist() for ids, _ in rows
    ]
    expected = golden.tensors[f"gen.{key}"][:, golden.tensors["gen.input_ids"].shape[1] :].tolist()
    generated = flamingo.generate(model, batches.for_prompts(rows, vocabulary.image), beams, len(expected[0]))
    assert generated == [ids[: ids.index(vocabulary.eoc) + 1] if vocabulary.eoc in ids else ids for ids in expected]


@torch.no_grad()
def test_cached_decoding_logits(golden, model):
    decoder = flamingo.Decoder(model, batches.for_prompts(list(golden.rows(model, "gen")), model.vocabulary.image))
    tokens = golden.tensors["gen.greedy_ids"][:, golden.tensors["gen.input_ids"].shape[1] :]
    for step, expected in enumerate(golden.tensors["gen.step_logits"].unbind(1)):
        alive = ~(tokens[:, :step] == model.vocabulary.eoc).any(1)
        close(decoder.log_probs[alive], expected.log_softmax(-1)[alive])
        decoder.feed(tokens[:, step, None])


@torch.no_grad()
def test_class_scores(golden, model):
    classes = [model.vocabulary.plain(name) for name in golden.config["classes"]]
    for row, expected in zip(golden.rows(model, "gen"), golden.tensors["rank.mean_logprob"], strict=True):
        close(flamingo.rank_classes(model, batches.for_prompts([row], model.vocabulary.image), classes, 2), expected)


def aliased(golden, layers):
    """The names of version 1: the list of gated blocks, with stale buffers and the wrapped decoder layers."""
    state = {f"lang_encoder.{layers}.0.decoder_layer.attention.rotary_emb.inv_freq": torch.ones(2)}
    for key, value in golden.weights.items():
        if "gated_cross_attn_layer" in key:
            key = key.replace(layers, "gated_cross_attn_layers").replace(".gated_cross_attn_layer.", ".")
        state[key] = value
    return state


@pytest.mark.parametrize("form", ["released", "training", "aliases", "fsdp"])
def test_every_form_of_checkpoint(golden, model, tmp_path, form):
    layers, expected = model.layout.layers, copy.deepcopy(model.state_dict())
    inner = next(name for name in expected if name.startswith(f"lm.{layers}.0."))
    wrapped = f"lang_encoder.{layers}.0._checkpoint_wrapped_module.decoder_layer.{inner.partition('.0.')[2]}"
    if form == "fsdp":
        expected[inner] += 1
    content = {
        "released": golden.weights,
        "training": {"epoch": 3, "model_state_dict": {f"module.{k}": v for k, v in golden.weights.items()}},
        "aliases": aliased(golden, layers),
        "fsdp": {**golden.weights, wrapped: expected[inner]},
    }
    torch.save(content[form], tmp_path / "checkpoint.pt")
    loaded = golden.load("--init", tmp_path / "checkpoint.pt")[0]
    close(loaded.state_dict(), expected, 0)
    assert (inner in loaded.changed) == (form == "fsdp")


def test_export_gives_back_the_checkpoint(golden, tmp_path):
    flamingo.main(golden.flags("--mode", "export", "--out_dir", tmp_path))
    exported = torch.load(tmp_path / "export" / "checkpoint.pt", weights_only=True)
    frozen_positions = {key for key in golden.weights if "embed_positions" in key}  # the language model brings these
    close(
        {key: exported[key] for key in golden.weights.keys() - frozen_positions},
        {k: v for k, v in golden.weights.items() if k not in frozen_positions},
        0,
    )


def test_the_open_flamingo_package_loads_the_export(golden, tmp_path):
    peer = pytest.importorskip("open_flamingo")
    flamingo.main(golden.flags("--mode", "export", "--out_dir", tmp_path))
    arguments = json.loads((tmp_path / "export" / "config.json").read_text())["create_model_and_transforms"]
    theirs, _, _ = peer.create_model_and_transforms(**arguments)
    report = theirs.load_state_dict(torch.load(tmp_path / "export" / "checkpoint.pt", weights_only=True), strict=False)
    assert set(report.unexpected_keys) <= {"lang_encoder.embed_out.weight"}  # the head's name before transformers 5
    theirs.vision_encoder.final_ln_after_pool = True
    images, ids, mask = (golden.tensors[f"mmc4.{key}"] for key in ("images", "input_ids", "attention_mask"))
    logits = theirs.eval()(images[:, :, None], ids, mask).logits
    close(logits[mask.bool()], golden.tensors["mmc4.logits"][mask.bool()])


# Where the stored results show a fault of OpenFlamingo's, the right one.
CORRECTED = {
    ("out_of_order", "assignment"): {"image_slots": [1, 0]},
    ("out_of_order", "argmax"): {"image_slots": [1, 0]},
    ("more_images_than_sentences", "assignment"): {"image_slots": [4, 5, 2, 3]},
    ("more_images_than_sentences", "argmax"): {"image_slots": [0, 4, 1, 5, 2, 3]},
    ("same_best_sentence", "assignment"): {"image_slots": [1, 0]},
    **{("gpt_out_of_order", matching): {"image_slots": [1, 0]} for matching in ("assignment", "argmax")},
    **{
        ("gpt_too_many", matching): {
            "text": "<image>a<|endofchunk|><image>b<|endofchunk|><image>c<|endofchunk|><|endoftext|>"
        }
        for matching in ("assignment", "argmax")
    },
}


def document_of(case):
    def image(number, size):  # its first byte says which image it is
        return base64.b64encode(bytes([number]) * size).decode()

    if "example" in case:
        images = {f"_!_IMAGE{i + 1}_!_": {"base64_image": image(i, 9)} for i in range(case["num_images"])}
        return {"is_gpt": True, "example": case["example"], "image_map": images}
    infos = [{} if size is None else {"image_base64": image(i, size)} for i, size in enumerate(case["image_bytes"])]
    return {"text_list": case["text_list"], "similarity_matrix": case["similarity_matrix"], "image_info": infos}


@pytest.mark.parametrize("matching", ["assignment", "argmax"])
def test_data_cases(matching):
    from transformers import AutoTokenizer

    vocabulary = samples.Vocabulary(AutoTokenizer.from_pretrained(fixture("goldens", "flamingo", "neox", "lm")))
    for case in json.loads(fixture("goldens", "flamingo", "data_cases.json").read_text()):
        limits = {key: case[key] for key in ("threshold", "min_images", "max_images", "max_tokens")}
        arguments = (
            vocabulary,
            document_of(case),
            samples.DocumentRules(matching=matching, **limits),
            case.get("coin", 0),
        )
        correction = CORRECTED.get((case["name"], matching), {})
        expected = {**case[matching], **correction}
        if expected["rejected"]:
            with pytest.raises(Rejected):
                samples.interleaved(*arguments)
            continue
        sample = samples.interleaved(*arguments)
        ids = vocabulary.tokenizer(expected["text"])["input_ids"] if "text" in correction else expected["input_ids"]
        assert sample.ids.tolist() == ids, case["name"]
        assert [image[0] for image in sample.images] == expected["image_slots"][: ids.count(vocabulary.image)], case[
            "name"
        ]
