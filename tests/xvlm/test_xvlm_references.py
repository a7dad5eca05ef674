"""X-VLM's layers and losses against transformers, torchvision and plain formulas. None of these needs the goldens."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torchvision.ops import box_convert, generalized_box_iou

import train_xvlm as recipe
from data.batching.packing import Ragged
from data.xvlm import batches, demo, original, towers
from data.xvlm.samples import Row

TEXT = towers.text_spec("", {**demo.TEXT, "vocab_size": 30}, False, True)
VISION = towers.vision_spec("deit", "", demo.VISION, True)


@torch.no_grad()
def test_the_fusion_layers_and_the_decoders_cache_are_transformers_bert():
    torch.manual_seed(0)
    ours = recipe.Bert(TEXT, TEXT["hidden_size"], head=True, causal=True, text_layers=False).eval()
    sizes = {**demo.TEXT, "vocab_size": 30, "num_hidden_layers": len(ours.layers)}
    theirs = transformers.BertLMHeadModel(transformers.BertConfig(is_decoder=True, add_cross_attention=True, **sizes))
    exported = original.to_original(ours.state_dict(prefix="decoder."), roberta=False)
    theirs.eval().load_state_dict({name.removeprefix("text_decoder."): tensor for name, tensor in exported.items()})

    images = torch.randn(2, 5, TEXT["hidden_size"])
    sight = recipe.Sight.of(images)
    rows = [[2, 7, 9, 11, 3], [2, 8, 3]]
    expected = [
        theirs(torch.tensor([ids]), encoder_hidden_states=image[None]).logits[0].log_softmax(-1)
        for ids, image in zip(rows, images)
    ]
    surprises = [F.nll_loss(found[:-1], torch.tensor(ids[1:]), reduction="sum") for found, ids in zip(expected, rows)]
    torch.testing.assert_close(ours.surprise(Ragged.of(rows), np.array([4, 2]), sight), torch.stack(surprises))

    decoder = recipe.Decoder(ours, sight, prompt=[2], each=1)
    for place in range(2):
        torch.testing.assert_close(decoder.log_probs(), torch.stack([found[place] for found in expected]))
        decoder.append(torch.tensor([ids[place + 1] for ids in rows]))


@torch.no_grad()
def test_the_pre_training_terms_are_those_of_one_text_and_one_view_at_a_time():
    torch.manual_seed(0)
    rng = np.random.RandomState(0)
    model = recipe.Pretraining(recipe.Config(image_res=16), towers.Parts(VISION, TEXT, None)).eval()
    rows = []
    for number, ids in enumerate([[2, 7, 9], [2, 8], [2, 10, 11, 12]]):
        region = np.array([True, *(np.arange(4) != number)])
        rows.append(Row(ids, masked=([*ids[:-1], 4], [len(ids) - 1]), visible=region))
    rows[1].box = [0.5, 0.4, 0.3, 0.2]
    pixels = list(rng.randint(0, 256, (2, 16, 16, 3), np.uint8))
    batch = batches.collate(pixels, rows, [0, 1, 1], [0, 0, 0], rng.rand(3, 3))
    sight = model.see(batch)
    regions = [2, 3, 4]  # their views follow those of the two images

    def encoded(ids):
        return model.text.encode(Ragged.of([ids]))

    def fused(ids, view):
        return model.text.fuse(encoded(ids), sight.pick(np.array([view])))

    of_views = F.normalize(model.vision_proj(sight.summary()[regions]))
    of_texts = F.normalize(model.text_proj(torch.stack([encoded(row.ids).values[0] for row in rows])))
    logits = of_views @ of_texts.T / model.temp
    pairs = list(zip(*model.matching_pairs(batch, torch.stack([of_views, of_texts], 1))))
    is_true = torch.tensor([int(regions[text] == view) for text, view in pairs])
    at_pairs = torch.stack([fused(rows[text].ids, view)[0] for text, view in pairs])
    at_masks = torch.stack([fused(row.masked[0], view)[-1] for row, view in zip(rows, regions)])
    box = model.bbox_head(fused(rows[1].ids, 1)[:1]).sigmoid()
    corners = [box_convert(centred, "cxcywh", "xyxy") for centred in (box, batch.boxes)]
    expected = {
        "itc": -(logits.log_softmax(0).trace() + logits.log_softmax(1).trace()) / 2,
        "itm": F.cross_entropy(model.itm_head(at_pairs), is_true, reduction="sum"),
        "mlm": F.cross_entropy(model.text.logits(at_masks), torch.tensor([9, 8, 12]), reduction="sum"),
        "bbox": (box - batch.boxes).abs().sum(),
        "giou": 1 - generalized_box_iou(*corners).sum(),
    }
    assert is_true.tolist() == [1] * 3 + [0] * 6
    torch.testing.assert_close(model(batch), expected)


def test_giou_is_torchvisions():
    torch.manual_seed(0)
    logits = torch.randn(200, 4)
    targets = torch.rand(200, 4)
    corners = [box_convert(centred, "cxcywh", "xyxy") for centred in (logits.sigmoid(), targets)]
    giou = generalized_box_iou(*corners).diagonal()
    assert giou.min() < 0 < giou.max()  # some boxes lie apart
    torch.testing.assert_close(recipe.box_losses(torch.nn.Identity(), logits, targets)["giou"], (1 - giou).sum())


@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 4), (3, 2), (7, 12)])
def test_a_resized_window_keeps_its_centre_and_its_symmetry(old, new):
    torch.manual_seed(0)
    table = torch.randn((2 * old - 1) ** 2, 3)
    resized = original.resize_window(table, new)
    assert resized.shape == ((2 * new - 1) ** 2, 3)
    torch.testing.assert_close(resized[len(resized) // 2], table[len(table) // 2])
    torch.testing.assert_close(original.resize_window(table.flip(0), new), resized.flip(0))
