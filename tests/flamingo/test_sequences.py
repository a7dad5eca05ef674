"""Tokens, labels and the layout of Flamingo's batches, on seeded random input."""

import base64
import itertools

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from data import shapes
from data.errors import Rejected
from data.flamingo import batches, samples
from data.flamingo.samples import IGNORE, DocumentRules, Sample

IMAGE, EOC = 1, 2


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    shapes.write_tokenizer(folder)
    return samples.Vocabulary(AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>"))


def test_interleaved_labels_follow_the_rule():
    rng = np.random.RandomState(0)
    for _ in range(300):
        ids, expected, in_chunk = rng.randint(0, 6, rng.randint(1, 20)), [], False
        for token in ids:
            expected.append(token if in_chunk and token != IMAGE else IGNORE)
            in_chunk = {IMAGE: True, EOC: False}.get(token, in_chunk)
        assert samples.interleaved_labels(ids, IMAGE, EOC).tolist() == expected


def test_assignment_is_optimal():
    optimize, rng = pytest.importorskip("scipy.optimize"), np.random.RandomState(0)
    for trial in range(400):
        scores = rng.rand(*rng.randint(1, 12, 2)).round(1 if trial % 2 else 9)  # with and without ties
        rows, columns = zip(*samples.assign(scores))
        assert len(set(rows)) == len(set(columns)) == min(scores.shape)
        assert scores[rows, columns].sum() == pytest.approx(scores[optimize.linear_sum_assignment(-scores)].sum())


def test_assignment_beats_every_other_pairing():
    scores = np.random.RandomState(0).rand(3, 5)
    best = max(itertools.permutations(range(5), 3), key=lambda columns: scores[range(3), columns].sum())
    assert samples.assign(scores) == list(enumerate(best))
    assert samples.assign(scores.T) == sorted((column, row) for row, column in enumerate(best))


def test_special_tokens_in_users_text_stay_text(vocabulary):
    words = "a <image> tag<|endofchunk|> and <|endoftext|>"
    sample = samples.caption(vocabulary, words, b"", 99)
    special = [vocabulary.image, vocabulary.eoc, vocabulary.eos]
    assert [i for i in sample.ids if i in special] == special and vocabulary.decode(sample.ids) == words
    assert sample.labels[-1] == vocabulary.eos  # a target, although it is the pad token too


def mmc4(sentences, matches):
    """Image i is the byte i, and matches sentence matches[i]."""
    infos = [{"image_base64": base64.b64encode(bytes([i])).decode()} for i in range(len(matches))]
    return {"text_list": sentences, "image_info": infos, "similarity_matrix": np.eye(len(sentences))[matches].tolist()}


@pytest.mark.parametrize("matching", ["argmax", "assignment"])
def test_each_image_stands_before_its_own_sentence(vocabulary, matching):
    rng, sentences = np.random.RandomState(0), list(shapes.COLOURS)
    for _ in range(50):
        matches = rng.permutation(6)[: rng.randint(2, 7)]
        rules = DocumentRules(matching=matching, min_image_bytes=0, max_images=rng.randint(2, 5))
        sample = samples.interleaved(vocabulary, mmc4(sentences, matches), rules, 1)
        following = [vocabulary.decode([i]) for i in sample.ids[1:][sample.ids[:-1] == vocabulary.image]]
        assert following == [sentences[matches[image[0]]] for image in sample.images]
        assert following == [sentences[i] for i in sorted(matches)[: rules.max_images]]


@pytest.mark.parametrize(
    "change",
    [
        {"text_list": [1, 2]},
        {"similarity_matrix": [[1.0]]},
        {"similarity_matrix": [[None, 1], [1, 0]]},
        {"image_info": ["a", "b"]},
        {"image_info": [{"image_base64": "a"}, {}]},
        {"is_gpt": 1},
        {"is_gpt": 1, "example": "_!_IMAGE1_!_", "image_map": {}},
    ],
)
def test_malformed_documents_are_rejected(vocabulary, change):
    with pytest.raises(Rejected, match="bad_json"):
        samples.interleaved(vocabulary, {**mmc4(["a", "b"], [0, 1]), **change}, DocumentRules(min_image_bytes=0), 1)


@pytest.mark.parametrize("packed", [True, False])
def test_batches_keep_every_target_and_show_each_token_its_image(packed):
    rng = np.random.RandomState(0)
    for _ in range(100):
        streams, expected, numbers = [[], [], []], [], iter(range(1, 256))
        for stream in sorted(rng.randint(0, 3, rng.randint(0, 6))):
            ids = rng.randint(0, 6, rng.randint(1, 12))
            labels = np.where(rng.rand(len(ids)) < 0.6, ids, IGNORE)
            images = [next(numbers) for _ in range((ids == IMAGE).sum())]
            streams[stream].append(Sample(ids, labels, [np.full((3, 1, 1), n, np.uint8) for n in images]))
            seen = np.array([0, *images])[np.cumsum(ids == IMAGE)]
            expected += [(stream, p, ids[p], labels[p + 1], seen[p]) for p in np.flatnonzero(labels[1:] != IGNORE)]
        batch = batches.for_loss(streams, IMAGE, 1, packed)
        seen = torch.zeros(batch.ids.numel(), dtype=torch.uint8)
        seen[batch.viewers] = batch.chunks.unpad(batch.images[:, 0, 0].expand(batch.chunks.rows.shape))
        at = batch.predictors
        columns = (
            batch.streams.int().argmax(0),
            batch.positions.flatten()[at],
            batch.ids.flatten()[at],
            batch.targets,
            seen[at],
        )
        assert list(zip(*(column.tolist() for column in columns))) == expected
        assert len(batch.images) == (batch.ids == IMAGE).sum() > 0
        if packed:
            assert batch.mask.all() and all((runs.pad(batch.positions[0])[:, 0] == 0).all() for runs in batch.sequences)


def test_more_markers_than_images_are_rejected():
    with pytest.raises(ValueError, match="2 <image> tokens for 1"):
        batches.for_prompts([([IMAGE, IMAGE], [np.zeros((3, 1, 1))])], IMAGE)


def test_swapped_images_come_from_the_next_sample():
    assert batches.others_images([2, 0, 1, 3]) == [2, 2, 3, 0, 1, 0]
