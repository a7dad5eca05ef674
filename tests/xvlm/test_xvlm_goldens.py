"""X-VLM against the original's outputs. Weights go through --init, and every size comes from the files."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import fixture

import common
import train_xvlm as recipe
from data import boxes, scores
from data.batching.packing import Ragged
from data.xvlm import batches, original
from data.xvlm.evals import Reward
from data.xvlm.samples import Row
from data.xvlm.wordpieces import clean_caption, clean_question

pytestmark = pytest.mark.golden


def golden(name, prefix=""):
    tensors = safetensors.torch.load_file(fixture("goldens", "xvlm", f"{name}.safetensors"))
    return below(tensors, prefix)


def below(tensors, prefix):
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def stated(name):
    return json.loads(fixture("goldens", "xvlm", f"{name}.json").read_text())


def close(ours, theirs):
    torch.testing.assert_close(
        torch.as_tensor(ours).to(theirs.dtype).reshape(theirs.shape), theirs, atol=1e-5, rtol=1e-4
    )


@pytest.fixture
def build(tmp_path):
    """build(task, weights in the original's layout, flags): our model in evaluation mode."""
    config = stated("config")

    def make(task, weights, *flags, vision="swin", text="bert"):
        (tmp_path / "text").mkdir(exist_ok=True)
        (tmp_path / "text" / "vocab.txt").write_text("\n".join(config["vocab"]))
        (tmp_path / "text" / "config.json").write_text('{"model_type": "bert"}')
        for name in (vision, text):
            (tmp_path / f"{name}.json").write_text(json.dumps(config[name]))
        towers = {"use_swin": vision == "swin", "use_clip_vit": vision == "clip", "use_roberta": text == "roberta"}
        paths = {"vision_config": f"{vision}.json", "text_config": f"{text}.json", "text_encoder": "text"}
        settings = {**config["config"], **towers, **{key: str(tmp_path / path) for key, path in paths.items()}}
        del settings["pad_token_id"]
        (tmp_path / "task.yaml").write_text(json.dumps(settings))
        torch.save({"model": weights}, tmp_path / "weights.th")
        argv = ["--task", task, "--config", f"{tmp_path}/task.yaml", "--config_finetune", f"{tmp_path}/task.yaml"]
        argv += ["--load_ckpt_from", f"{tmp_path}/weights.th", "--out_dir", f"{tmp_path}/run", "--train_file", "x"]
        cfg = recipe.parse_config([*argv, *flags])
        start = recipe.find_start(cfg)
        return recipe.build_model(cfg, start, recipe.find_parts(cfg, start)).eval()

    return make


def pretrained():
    return golden("pretrain_swin_bert", "weights.")


def on_the_tower(weights):
    return {**{k: v for k, v in pretrained().items() if k.startswith("vision_encoder.")}, **weights}


def unpadded(case, name="text", suffix=""):
    return [ids[mask.bool()].tolist() for ids, mask in zip(case[f"{name}_ids{suffix}"], case[f"{name}_atts"])]


def batch_of(rows, images=None, image_of=None):
    pixels = golden("images")["pixels"].permute(0, 2, 3, 1).numpy()
    images = range(len(rows)) if images is None else images
    image_of = range(len(rows)) if image_of is None else image_of
    return batches.collate([pixels[i] for i in images], rows, image_of, [0] * len(rows), np.zeros((len(rows), 3)))


def force_negatives(model, batch, case):
    """Checks the chances, and gives the batch the uniform numbers that lead to the golden's draws."""
    features = model(batch, features_only=True)["features"]
    for i, (chances, side) in enumerate(zip(model.negative_chances(batch, features), ("image", "text"))):
        close(chances, case[f"neg_{side}_weights"])
        middles = (chances.astype(float).cumsum(1) - chances / 2) / chances.sum(1, keepdims=True)
        batch.noise[:, i] = middles[np.arange(len(chances)), case[f"neg_{side}"].numpy()]
    return features


def outputs_of(module):
    found = []
    module.register_forward_hook(lambda _, __, output: found.append(output))
    return found


def means(model, batch):
    counts = common.count_over_ranks([model.counts(batch)], batch.images.device)
    return common.means(model(batch, named=True), counts)


def check_gradients(model, loss, case):
    model.zero_grad()
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters()}
    close(torch.cat([grad.flatten() for grad in grads.values()]).norm(), case["grad_norm"])
    theirs = original.to_original(grads, model.spec["roberta"])
    for name, expected in below(case, "grad.").items():
        close(theirs[name], expected)


@pytest.mark.parametrize("kind", ["image", "region"])
@pytest.mark.parametrize(("vision", "text"), [("swin", "bert"), ("clip", "roberta")])
def test_pre_training(build, vision, text, kind):
    file = f"pretrain_{vision}_{text}"
    model = build("pretrain_4m_base", golden(file, "weights."), vision=vision, text=text)
    case = golden(file, f"{kind}.")
    places = [row[ids != -100].tolist() for row, ids in zip(case["masked_pos"], case["masked_ids"])]
    rows = [Row(ids, masked=pair) for ids, pair in zip(unpadded(case), zip(unpadded(case, suffix="_masked"), places))]
    size, patch = model.cfg.image_res, model.vision.patch
    for i, row in enumerate(rows if kind == "region" else []):
        box = case["boxes_xywh"][i].tolist()
        row.visible = boxes.touched_tokens(box, patch, size // patch)
        row.box = None if case["is_image"][i] else boxes.to_centre(box, size, size)
        assert row.visible.tolist() == case["image_atts"][i].bool().tolist()
        close(boxes.to_centre(box, size, size), case["target_bbox"][i])
    image_of = case["idx_to_group_img"].tolist() if kind == "region" else range(len(rows))
    batch = batch_of(rows, range(max(image_of) + 1), image_of)

    sight = model.see(batch).pick(model.views(batch))
    close(sight.spread(sight.table), case["image_embeds"])
    close(model.text.encode(batch.text).values, case["text_embeds"][case["text_atts"].bool()])
    close(force_negatives(model, batch, case), torch.stack([case["image_feat"], case["text_feat"]], 1))
    itm, mlm, predicted = map(outputs_of, (model.itm_head, model.text.head, model.bbox_head))
    losses = means(model, batch)
    close(itm[0], case["itm_logits"])
    close(mlm[0], case["mlm_logits"][case["masked_ids"] != -100])
    if kind == "region":
        close(predicted[0].sigmoid(), case["pred_bbox"][batch.boxed])
    for name, value in losses.items():
        close(value, case.get(f"loss_{name}", torch.zeros(())))
    check_gradients(model, sum(losses.values()), case)


@pytest.mark.parametrize(("vision", "text"), [("swin", "bert"), ("clip", "roberta")])
def test_export_is_the_originals_file(build, vision, text):
    weights = golden(f"pretrain_{vision}_{text}", "weights.")
    model = build("pretrain_4m_base", weights, vision=vision, text=text)
    expected = {name: tensor for name, tensor in weights.items() if not name.endswith(original.DERIVED)}
    torch.testing.assert_close(original.to_original(model.state_dict(), text == "roberta"), expected, rtol=0, atol=0)


def test_deit_and_its_regions(build):
    case, regions = golden("vision", "deit."), golden("pretrain_clip_roberta", "region.")
    model = build("pretrain_4m_base", below(case, "weights."), "--init_partial", vision="deit")
    sight = model.see(batch_of([Row([2])] * len(case["image_embeds"])))
    close(sight.spread(sight.table), case["image_embeds"])
    rows, image_of = [Row([2], visible=v.bool().numpy()) for v in regions["image_atts"]], regions["idx_to_group_img"]
    batch = batch_of(rows, range(image_of.max() + 1), image_of.tolist())
    sight = model.see(batch).pick(model.views(batch))
    close(sight.spread(sight.table), case["region_embeds"])


def test_other_resolutions():
    cases = golden("vision")
    for name in (name for name in cases if name.endswith(".in")):
        key = "vision.pos_embed" if name.startswith("abs") else "vision.swin.relative_position_bias_table"
        expected = cases[name[:-2] + "out"]
        close(original.adapt({key: cases[name]}, {key: expected}, 1)[0][key], expected)


def test_the_optimizers_groups(build):
    model = build("pretrain_4m_base", pretrained())
    rules = {
        p: (g["lr_scale"] * 1e-4, g["decay"])
        for g in recipe.make_optimizer(model, model.cfg).param_groups
        for p in g["params"]
    }
    ours = [
        original.to_original(
            {n: torch.full_like(p, rules[p][i], dtype=float) for n, p in model.named_parameters()}, False
        )
        for i in range(2)
    ]
    for group in stated("keys")["param_groups"]:
        for name in group["names"]:
            assert [rule[name].flatten()[0].item() for rule in ours] == [group["lr"], group["weight_decay"]], name


TASKS = {"retrieval": "itr_coco", "bbox": "refcoco_bbox", "caption": "coco_captioning"}


@pytest.mark.parametrize("kind", ["retrieval", "bbox", "vqa", "nlvr", "nlvr_domain", "caption"])
def test_what_each_task_takes_from_pre_training(build, kind):
    weights, model = pretrained(), build(TASKS.get(kind, kind), pretrained())
    ours = original.to_original(model.state_dict(), False)
    sources = {
        name: source for name, source in stated("keys")["init_map"][kind].items() if not name.endswith(original.DERIVED)
    }
    assert {name for name in ours if not name.startswith("vision_encoder.")} == set(sources)
    assert all(torch.equal(ours[name], weights[source]) for name, source in sources.items() if source)
    again = build(TASKS.get(kind, kind), ours, "--seed", "1", "--mode", "eval")  # and its own file opens
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_retrieval_training(build):
    model, case = build("itr_coco", pretrained()), golden("retrieval", "train.")
    batch = batch_of([Row(ids, idx=i) for ids, i in zip(unpadded(case), case["idx"].tolist())], case["idx"].tolist())
    force_negatives(model, batch, case)
    losses = means(model, batch)
    for name, value in losses.items():
        close(value, case[f"loss_{name}"])
    check_gradients(model, sum(losses.values()), case)


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_re_ranking(build, at_once):
    model, case = build("itr_coco", pretrained(), f"--batch_size_test_text={at_once}"), golden("retrieval", "eval.")
    batch = batch_of([Row([2])] * len(case["score_i2t"]))
    with torch.no_grad():
        features, tokens = zip(*model.predict(batch, model.see(batch)))
        mine = [(0, torch.stack(tokens[:3])), (3, torch.stack(tokens[3:]))]
        lists = model.rerank(torch.from_numpy(np.stack(features)), mine, Ragged.of(unpadded(case)))
    for (candidates, logits), expected in zip(lists, (case["score_i2t"], case["score_t2i"])):
        kept = torch.from_numpy(candidates[:, : logits.shape[1]])
        close(torch.full_like(expected, -100).scatter(1, kept, torch.from_numpy(logits)), expected)


def test_recall():
    case = golden("retrieval", "recall.")
    orders = [case[name].argsort(descending=True).numpy() for name in ("score_i2t", "score_t2i")]
    assert scores.recalls(*orders, np.arange(len(orders[0])), case["txt2img"].numpy()) == pytest.approx(
        stated("metrics")["recall"]
    )


def test_grad_cam(build):
    model, case = build("refcoco_weakly", pretrained()), golden("retrieval", "gradcam.")
    batch, picks = batch_of([Row(ids) for ids in unpadded(case)]), stated("metrics")["gradcam_pick"]
    with torch.no_grad():
        maps = np.stack(model.predict(batch, model.see(batch)))
    padded = (
        maps * batch.text.lengths[:, None, None] / case["text_ids"].shape[1]
    )  # the original's mean includes padding
    close(padded / case["map"].max().item(), case["map"] / case["map"].max())
    chosen = [boxes.hottest(heat, picks["dets"], picks["width"], picks["height"]) for heat in maps]
    assert [picks["dets"].index(box) for box in chosen] == picks["picked"]


def test_boxes(build):
    model, case = build("refcoco_bbox", pretrained()), golden("bbox")
    batch = batch_of([Row(ids, box=box) for ids, box in zip(unpadded(case), case["target_bbox"].tolist())])
    with torch.no_grad():
        close(np.stack(model.predict(batch, model.see(batch))), case["pred_bbox"])
    losses = means(model, batch)
    close(torch.stack([losses["bbox"], losses["giou"]]), torch.stack([case["loss_bbox"], case["loss_giou"]]))
    check_gradients(model, sum(losses.values()), case)


def test_vqa(build):
    case = golden("vqa")
    model = build("vqa", on_the_tower(below(case, "weights.")), f"--k_test={stated('config')['vqa_k']}")
    answers = iter(zip(unpadded(case, "answer"), case["answer_weights"].tolist()))
    rows = [
        Row(ids, answers=[next(answers) for _ in range(n)])
        for ids, n in zip(unpadded(case, "question"), case["n_answers"])
    ]
    batch = batch_of(rows)
    close(means(model, batch)["vqa"], case["loss"])
    check_gradients(model, means(model, batch)["vqa"], case)
    with torch.no_grad():
        kept, log_probs = model.rank(batch, model.see(batch), Ragged.of(unpadded(case, "candidate")))
    assert kept.tolist() == case["topk_ids"].tolist()
    close(log_probs, case["topk_probs"].log())


def test_nlvr(build):
    case = golden("nlvr")
    model = build("nlvr", on_the_tower(below(case, "weights.")))
    rows = [Row(ids, label=label) for ids, label in zip(unpadded(case), case["targets"].tolist())]
    batch = batch_of(rows, torch.stack([case["image0"], case["image1"]], 1).flatten(), range(0, 2 * len(rows), 2))
    close(model.logits(batch, model.see(batch)), case["logits"])
    close(means(model, batch)["nlvr"], case["loss"])
    check_gradients(model, means(model, batch)["nlvr"], case)


def test_nlvrs_first_stage(build):
    case, encoder = golden("nlvr", "domain."), golden("nlvr", "weights.")
    weights = {**{k: v for k, v in encoder.items() if not k.startswith("cls_head")}, **below(case, "weights.")}
    model, batch = build("nlvr_domain", on_the_tower(weights)), batch_of([Row(ids) for ids in unpadded(case)])
    close(model.negative_chances(batch, model.see(batch)), case["neg_weights"])
    model.choose = lambda *_: (case["image0"].numpy(), case["image1"].numpy(), case["labels"].numpy())
    logits = outputs_of(model.ta_head)
    close(means(model, batch)["ta"], case["loss"])
    close(logits[0], case["logits"])


def without_padding(rows):
    return [[token for token in row if token] for row in rows.tolist()]


def test_captioning(build):
    case = golden("caption")
    model = build("coco_captioning", on_the_tower(below(case, "weights.")))
    sequences, prompt = unpadded(case), len(model.prompt)
    batch = batch_of([Row(ids, targets=len(ids) - prompt) for ids in sequences])
    close(means(model, batch_of([Row(ids, targets=len(ids) - 1) for ids in sequences]))["caption"], case["domain_loss"])
    model.training = True  # for the label smoothing; the layers stay as they are
    logits = outputs_of(model.decoder.head)
    loss = means(model, batch)["caption"]
    close(logits[0], torch.cat([row[prompt - 1 : len(ids) - 1] for row, ids in zip(case["logits"], sequences)]))
    close(loss, case["loss"])
    check_gradients(model, loss, case)
    with torch.no_grad():
        found = model.beam_search(model.see(batch))
    assert found == [[t for t in row if t != model.vocabulary.sep] for row in without_padding(case["beam_ids"])]
    assert list(map(model.caption, found)) == stated("metrics")["captions"]["beam"]


@pytest.mark.parametrize("baseline", ["greedy", "sample"])
def test_self_critical_training(build, baseline):
    case, told = golden("caption", "scst."), stated("metrics")["captions"]
    each = len(case["draws"]) // len(told["references"])
    flags = f"--sc_train_sample_n={each}", f"--sc_baseline_type={baseline}"
    model = build("coco_captioning_scst", on_the_tower(golden("caption", "weights.")), *flags)
    batch, sep = batch_of([Row([2], references=group) for group in told["references"]]), model.vocabulary.sep
    greedy = model.roll_out(model.see(batch), None)
    assert [[*ids[:-1], sep] for ids in greedy] == without_padding(golden("caption")["greedy_ids"])
    drawn = [model.prompt + (row[: row.index(sep) + 1] if sep in row else row) for row in case["draws"].tolist()]
    assert [model.caption(ids[:-1]) for ids in drawn + greedy] == told["sampled"] + told["greedy"]
    ids = Ragged.of(drawn)
    lengths = ids.lengths - len(model.prompt)
    surprise = model.decoder.surprise(ids, lengths, model.see(batch), np.full(len(greedy), each))
    close(-surprise / torch.from_numpy(lengths), case["logprobs"])

    references = [group for group in told["references"] for _ in range(each)] + told["references"]
    close(Reward()(told["sampled"] + told["greedy"], references), case["scores"])
    model.training, model.reward = True, Reward()
    model.roll_out = lambda _, uniform: greedy if uniform is None else drawn
    loss = means(model, batch._replace(noise=np.zeros((len(greedy), each))))["scst"]
    close(loss, case["loss" if baseline == "greedy" else "loss_sample_baseline"])
    if baseline == "greedy":
        check_gradients(model, loss, case)


def test_geotext(build):
    case = golden("re_bbox")
    model = build("re_bbox", {**pretrained(), **below(case, "weights.")})
    parts = [Row(ids, box=b) for ids, b in zip(unpadded(case, "sentence"), case["boxes"].tolist())]
    owners = case["box_image"].tolist()
    batch = batch_of(
        [Row(ids, parts=[p for p, o in zip(parts, owners) if o == i]) for i, ids in enumerate(unpadded(case))]
    )
    order = [batch.relations[:, :2].tolist().index(pair) for pair in case["pairs"].tolist()]
    assert sorted(order) == list(range(len(batch.relations))) and torch.equal(
        batch.relations[order, 2:], case["pair_labels"]
    )
    force_negatives(model, batch, case)
    close(model.relation_logits(batch, model.see(batch))[order], case["pair_logits"])
    close(
        means(model, batch)["spatial"] * model.counts(batch)["related"],
        (case["pair_loss"] * batch.weights[order]).sum(),
    )

    # The original keeps only each image's last pair; we keep all. With its choice, the loss and gradients are its own.
    is_last = torch.tensor(
        [b == a - 1 and owners[a] not in owners[a + 1 :] for a, b in batch.relations[:, :2].tolist()]
    )
    losses = means(model, batch._replace(weights=batch.weights * is_last))
    for name, value in losses.items():
        close(value, case[f"loss_{name}"])
    check_gradients(model, sum(losses.values()), case)


def test_scorers_and_cleaning():
    told = stated("metrics")
    cider, table = told["cider_d"], told["cider_d"]["cached"]
    assert scores.cider(cider["hypotheses"], cider["references"], str.split) == pytest.approx(cider["corpus_scores"])
    reward = Reward({tuple(gram.split()): n for gram, n in table["document_frequency"].items()}, table["ref_len"])
    assert reward(cider["hypotheses"], cider["references"]) == pytest.approx(table["reward_scores"])
    for case in told["vqa_accuracy"]["cases"]:
        assert 100 * scores.vqa_accuracy(case["prediction"], case["answers"], True) == pytest.approx(case["accuracy"])
    for case in told["text"]:
        cleaned = [clean(case["input"], case["max_words"]) for clean in (clean_caption, clean_question)]
        assert cleaned == [case["caption"], case["question"]]
    assert all(math.isclose(boxes.iou(case["a"], case["b"], 1), case["iou"]) for case in told["iou"])
