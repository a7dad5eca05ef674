"""The grounded model against CoVLM's outputs. Weights go through --init, and every size comes from the files."""

import json
import shutil

import numpy as np
import pytest
import steps
import torch
from harness import fixture
from PIL import Image
from safetensors.torch import load_file

import train_flamingo as flamingo
from data.convert_grounded import detected_phrases
from data.flamingo import original as openflamingo
from data.grounded import original as covlm
from data.grounded.batches import lay_out
from data.grounded.samples import Marks, Style, Writer

pytestmark = pytest.mark.golden


def stated(name):
    return json.loads(fixture("goldens", "grounded", f"{name}.json").read_text())


def golden(name, prefix=""):
    tensors = load_file(fixture("goldens", "grounded", f"{name}.safetensors"))
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def close(ours, theirs):
    theirs = torch.as_tensor(theirs)
    ours = torch.as_tensor(ours).to(theirs.dtype).reshape(theirs.shape)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))


def centred(corners, size):
    return size * torch.cat([(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]], -1)


def test_the_head():
    case, about, layout = golden("head"), stated("head"), openflamingo.Layout("", "", "", [0])
    width, size, features = about["in_channels"] // 2, about["image_size"], case["in.features"].requires_grad_()
    model = torch.nn.ModuleDict({"detector": flamingo.Detector(width, about["head_width"])})
    theirs = {f"detection_head.{key}": value for key, value in golden("head", "weights.").items()}
    model.load_state_dict(covlm.import_weights(theirs, layout))
    head = model.detector

    def predict():  # here the second half of the channels varies over the grid too, so it joins the first
        halves = head.stem.weight.flatten(1).chunk(2, 1)
        first, second = features.flatten(2).mT.chunk(2, -1)
        return head(head.look(first) + (second - second[:, :1]) @ halves[1].T, second[:, 0])

    head.eval()
    predicted, logits = (values.detach() for values in predict())
    close(centred(predicted, size), case["eval.cxcywh"])
    close(logits.sigmoid(), case["eval.score"])
    for query in range(len(logits)):
        found, scores = flamingo.best_boxes(predicted[query], logits[query], size)
        close(found * size, case[f"eval.nms_boxes.{query}"])
        close(scores, case[f"eval.nms_scores.{query}"])

    head.train()
    predicted, logits = predict()
    close(centred(predicted, size), case["train.cxcywh"])
    close(logits, case["train.obj_logit"])
    assert flamingo.assign_cells(predicted, case["in.boxes"]).tolist() == case["train.assigned_gt"].tolist()
    losses = flamingo.detection_losses(predicted, logits, case["in.boxes"])
    close(torch.stack(losses), [about["loss_iou"], about["loss_obj"]])
    close(head.stem_norm.running_var, case["after.stems.0.bn.running_var"])
    close(head.stem_norm.running_mean, case["after.stems.0.bn.running_mean"])
    sum(losses).backward()
    close(features.grad, case["grad.features"])
    grads = {f"detection_head.{key}": value for key, value in golden("head", "grad.").items() if key != "features"}
    for name, expected in covlm.import_weights(grads, layout).items():
        close(model.get_parameter(name).grad, expected)


def marked(writer, case, image):
    """Through the converter of the original's shards, with each detection's span standing in for its word pieces."""
    found = case["detections"]
    logits = np.diag([detection["score"] for detection in found])
    phrases = detected_phrases(logits, np.array([d["cxcywh"] for d in found]), [tuple(d["span"]) for d in found])
    draws = iter(case["draws"])
    sample = writer.caption(case["caption"], json.loads(json.dumps({"phrases": phrases})), image, lambda: next(draws))
    assert not list(draws)
    return sample


@pytest.mark.hub("EleutherAI/pythia-70m")
def test_sequences_and_packing():
    from transformers import AutoTokenizer

    about = stated("sequences")
    tokenizer = AutoTokenizer.from_pretrained(about["tokenizer"])
    marks = Marks(tokenizer)
    assert {token: tokenizer.convert_tokens_to_ids(token) for token in about["token_ids"]} == about["token_ids"]
    assert marks.size == about["vocab_size"]
    samples = [marked(Writer(marks, Style(), about["num_patches"], 999), case, "image") for case in about["cases"]]
    for sample, case in zip(samples, about["cases"]):
        assert (sample.ids, sample.labels) == (case["input_ids"], case["labels"]), case["name"]
        assert [pytest.approx(np.array(boxes), abs=1e-6) for boxes in case["boxes"]] == [q[3] for q in sample.queries]
    for case in about["packing"]:
        writer = Writer(marks, Style(), about["num_patches"], case["max_length"] - 1)
        length = sum(case["attention_mask"])
        row, kept = writer.pack([samples[i] for i in case["cases"]], is_text=False)
        assert (row.ids, row.labels, kept) == (case["input_ids"][:length], case["labels"][:length], case["images_kept"])
        assert [place for place, _ in row.images] == case["image_starts"]
        assert [len(targets) for *_, targets in row.queries] == case["boxes_per_query"]


@pytest.mark.hub("google-bert/bert-base-uncased")
def test_word_pieces_become_spans():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for case in stated("sequences")["cases"]:
        offsets = tokenizer(case["caption"], return_offsets_mapping=True)["offset_mapping"]
        for detection in case["detections"]:
            logits = np.zeros((1, 256))
            logits[0, detection["wordpieces"]] = detection["score"]
            spans = [list(phrase["span"]) for phrase in detected_phrases(logits, np.ones((1, 4)), offsets)]
            assert spans == [detection["span"]] * (detection["score"] > 0.35)


@pytest.fixture
def loaded(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    about = stated("model")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**about["lm"])).save_pretrained(tmp_path / "lm")
    shutil.copyfile(fixture("goldens", "grounded", "tokenizer.json"), tmp_path / "lm" / "tokenizer.json")
    ends = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    (tmp_path / "lm" / "tokenizer_config.json").write_text(json.dumps(ends))
    vision = {key: value for key, value in about["vision_cfg"].items() if key != "activation"}
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    (tmp_path / "grounded-tower.json").write_text(json.dumps({"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}))
    weights = {f"module.{key}": value for key, value in golden("model").items()}
    torch.save(
        {"model_state_dict": {**weights, "module.vision_encoder.logit_scale": torch.ones(())}}, tmp_path / "theirs.pt"
    )
    flags = [f"--{key}={about[key]}" for key in about if key.startswith(("loss_multiplier", "max_length"))]
    flags += f"--lm_path {tmp_path}/lm --vision_encoder_path {tmp_path}/grounded-tower.json".split()
    flags += "--arch grounded --add_visual_token --add_box --use_format_v2 --vision_encoder_pretrained=".split()
    cfg = flamingo.parse_config(
        [*flags, f"--init={tmp_path}/theirs.pt", "--mode=eval", "--precision=fp32", f"--out_dir={tmp_path}/run"]
    )
    model, _ = flamingo.build_model(cfg, flamingo.find_start(cfg))
    pixels = golden("step")["in.images"] * model.vision.std + model.vision.mean  # the tower normalises them again
    return model, cfg, pixels


@pytest.mark.parametrize("packed", [True, False])
def test_the_whole_step(loaded, packed):
    (model, cfg, pixels), about, case = loaded, stated("model"), golden("step")
    writer, images = model.builder(cfg, [], training=True).writer, iter(pixels.numpy())
    samples = [marked(writer, sample, next(images) if sample["kept"] else "dropped") for sample in about["samples"]]
    captions = [
        writer.pack([sample for sample, told in zip(samples, about["samples"]) if told["row"] == row], False)[0]
        for row in range(about["caption_rows"])
    ]
    texts = [writer.pack(map(writer.document, about["pile_documents"]), True)[0]]
    mask = case["in.attention_mask"].bool()
    for row, ids, labels, real in zip(captions + texts, case["in.input_ids"], case["out.labels"], mask):
        assert (row.ids, row.labels) == (ids[real].tolist(), labels[real].tolist())

    rows = lay_out([captions, texts], model.vision.size, about["num_patches"], 1, packed)
    statistics, real = {name: b.clone() for name, b in model.detector.named_buffers()}, slice(None)
    if not packed:
        real = mask[:, : rows.ids.shape[1]].flatten()
    patches = model.see(rows.images)
    close(model.vision(rows.images)[0], case["out.patch_tokens"])
    close(patches, case["out.image_embedding"])
    h = model.hidden(rows, patches)
    close(h[real], case["out.last_hidden"][mask])
    close(model.logits(h[real]), case["out.logits"][mask])
    close(model.surprise(h[rows.predictors], rows.targets), case["out.token_loss"][case["out.labels"][:, 1:] != -100])
    for kind, queries, (predicted, logits) in zip(
        ("visual", "previsual"), rows.queries, model.detect(rows, patches, h)
    ):
        close(centred(predicted, model.vision.size), case[f"out.{kind}.cxcywh"])
        close(logits, case[f"out.{kind}.obj_logit"])
        assert flamingo.assign_cells(predicted, queries.targets).tolist() == case[f"out.{kind}.assigned_gt"].tolist()

    model.detector.load_state_dict(statistics, strict=False)
    terms = steps.backward(model, [rows]) | flamingo.token_totals(rows)
    assert {key: float(value) for key, value in terms.items()} == pytest.approx(
        {k: about["logged"][k] for k in terms}, rel=1e-4
    )
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    close(torch.cat([grad.flatten() for grad in grads.values()]).norm(), case["out.grad_norm"])
    theirs = covlm.export_weights(grads, model.layout)
    for name, expected in golden("step", "grad.").items():
        close(theirs[name], expected)


@torch.no_grad()
def test_both_moves_and_the_score_of_a_phrase(loaded):
    (model, _, pixels) = loaded
    case = golden("step", "infer.")
    (subject, verb, thing) = stated("model")["infer_phrases"]
    size, marks, patches = model.vision.size, model.vocabulary, model.see(pixels[:1])
    model.eval().see = lambda _: patches  # the golden's pixels are not bytes
    reading = flamingo.Reading(model, Image.new("RGB", (1, 1)))
    reading.read([marks.object, *marks.plain(subject), marks.end])
    for move in ("visual", "previsual"):
        found, scores = reading.ask(marks.visual) if move == "visual" else reading.open_phrase(f" {verb}")
        assert reading.length == case[f"{move}.input_ids"].shape[1]
        close(found * size, case[f"{move}.boxes"])
        close(scores, case[f"{move}.scores"])
        close(found[0], case["score.fed_boxes"][int(move == "previsual")])
        reading = reading.show_next(found[:1]) if move == "previsual" else reading.show_named(found[:1]) or reading
    close(reading.surprise(f" {thing}"), case["score.nll"])
    close(model.logits(reading.h), case["score.last_logits"])


def test_export_has_the_released_layout(loaded):
    model, cfg, _ = loaded
    flamingo.export(cfg)
    exported = torch.load(f"{cfg.out_dir}/export/checkpoint.pt", weights_only=True)["model_state_dict"]
    for name, expected in golden("model").items():
        if ".cls_" in name:
            assert exported.pop(name).shape == expected.shape
        elif not name.endswith("inv_freq"):
            assert torch.equal(exported.pop(name), expected), name
    assert all(covlm.UNUSED.match(name) for name in exported)
