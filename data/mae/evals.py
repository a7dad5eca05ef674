"""Which images the MAE recipe evaluates and draws, and the scores and answers that follow from their values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Dict, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..batching import crops, loader, sources
from ..batching.order import Tally
from ..console import say
from ..errors import UserError, blame
from ..formats import files, images
from ..formats.records import Record
from ..run import answers, metrics
from ..run.fields import AnyConfig
from .batches import Data, Views, centre_share
from .classes import name_of
from .confusion import Confusion
from .samples import NO_LABEL

# The k-NN classifier of Wu et al. 2018
NEIGHBOURS = 20
VOTE_TEMPERATURE = 0.07

VALUES_A_THREAD = 700_000  # tokens * width in a pass on a CPU: four images of ViT-B


def with_held_out(data: Data, cfg: AnyConfig) -> Data:
    """For --mode eval: if there are no held-out images, the training images take their place."""
    if data.held_out:
        return data
    is_endless = cfg.generated_data and not cfg.eval_samples
    if not data.plain or is_endless:
        raise UserError("nothing to evaluate: give --val_data")
    say("no held-out data was given: evaluating on the training images")
    return data._replace(held_out=data.plain)


def knn_voters(data: Data, cfg: AnyConfig) -> Views | None:
    """The training images, if pre-training is to be scored by letting them vote on the held-out images' classes."""
    if cfg.task != "pretrain" or not cfg.knn_samples:
        return None
    if not data.plain or not data.held_out or data.held_out is data.plain:
        return None
    have_labels = data.plain.source.has_labels and data.held_out.source.has_labels
    return data.plain if have_labels else None


def requests(views: Views, limit: int, batch_size: int) -> list[Sequence[int]]:
    """The positions of each batch, for `limit` images, or for all if that is 0."""
    positions = range(views.order.total)[: limit or None]
    return loader.chunks(positions, batch_size)


class Measured(NamedTuple):
    """The result for one batch."""

    values: dict[str, Tensor]  # each with a row for every image; empty if no image could be read
    tally: Tally


def join(results: Sequence[Measured], flag: str) -> tuple[dict[str, Tensor], Tally]:
    """The results for all batches as one. `flag` named the images."""
    tally = Tally()
    for result in results:
        tally.add(result.tally)
    readable = [result.values for result in results if result.values]
    if not readable:
        raise UserError(f"--{flag}: no held-out image can be read")
    joined = {}
    for name in readable[0]:
        joined[name] = torch.cat([values[name] for values in readable])
    return joined, tally


def averages(measured: Mapping[str, Tensor]) -> dict[str, float]:
    """Each score's mean over the images."""
    scores = {name: values for name, values in measured.items() if name not in ("features", "labels", "guesses")}
    return {name: float(values.double().mean()) for name, values in scores.items()}


class Scores(Dict[str, float]):
    """Those for the log. A classifier's also bring its answers, which are too many for that."""

    confusion: Confusion | None = None


def with_classes(scores: Mapping[str, float], measured: Mapping[str, Tensor], cfg: AnyConfig) -> Scores:
    found = Scores(scores)
    if "guesses" in measured:
        labels, guesses = (measured[name].long().tolist() for name in ("labels", "guesses"))
        found.confusion = Confusion(labels, guesses, cfg.class_names)
        found["top1_balanced"] = found.confusion.balanced_accuracy()
    return found


def report_classes(out_dir: str, reported: Mapping[str, float], confusion: Confusion) -> None:
    """On one rank: add each class's accuracy to the scores in eval.json, and draw the mistakes."""
    metrics.write_evaluation(out_dir, {**reported, **confusion.scores()})
    url = files.join(out_dir, "samples", "confusion.png")
    files.write_bytes(url, confusion.picture())
    say(f"{confusion.worst()}\neval.json has every class's accuracy, and {url} shows the mistakes")


def commonest_share(labels: Tensor) -> float:
    """The accuracy of always guessing the commonest class."""
    _, counts = labels[labels != NO_LABEL].unique(return_counts=True)
    if len(counts) == 1:
        say("warning: the held-out images have only one class, so their accuracy says little")
    return float(counts.max()) / float(counts.sum()) if len(counts) else 0.0


def _labelled(measured: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the stray images, which pre-training keeps though they have no class."""
    has_label = measured["labels"] != NO_LABEL
    return {name: values[has_label] for name, values in measured.items()}


def knn_accuracy(known: Mapping[str, Tensor], asked: Mapping[str, Tensor]) -> float:
    """Each asked image takes the class of the known ones with the most similar features, standardised."""
    known = _labelled(known)
    asked = _labelled(asked)
    if not len(known["labels"]) or not len(asked["labels"]):
        raise UserError("the k-NN accuracy met only images without a class; raise --knn_samples and --eval_samples")
    deviation, mean = torch.std_mean(known["features"], 0, unbiased=False)

    def directions(features: Tensor) -> Tensor:
        return F.normalize((features - mean) / (deviation + 1e-6))

    bank = directions(known["features"])
    classes, labels = known["labels"].unique(return_inverse=True)
    guesses = []
    for queries in directions(asked["features"]).split(1024):
        similarity, nearest = (queries @ bank.T).topk(min(NEIGHBOURS, len(bank)))  # (queries, neighbours)
        votes = torch.zeros(len(queries), len(classes))  # (queries, classes)
        votes.scatter_add_(1, labels[nearest], (similarity / VOTE_TEMPERATURE).exp())
        guesses.append(classes[votes.argmax(1)])
    is_right = torch.cat(guesses) == asked["labels"]
    return float(is_right.double().mean())


def some_images(data: Data) -> Tensor:
    """Up to six readable images for a picture: held-out ones, or else training images."""
    views = data.held_out or data.plain
    if views:
        pixels = views(range(min(100, views.order.total))).images
        if len(pixels):
            return pixels[:6]
    raise UserError("nothing to draw: give --images")


def named_images(cfg: AnyConfig) -> Tensor:
    """The files of --images, cropped as for an evaluation."""
    with blame("images"):
        pixels = [crops.centre_crop(images.read(url), cfg.input_size, centre_share(cfg)) for url in cfg.images]
    return torch.from_numpy(np.stack(pixels))


def _cropped(record: Record, size: int, share: float) -> np.ndarray:
    return crops.centre_crop(record.image(), size, share)


def _stacked(pixels: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(pixels))


def answerer(answer: Callable[[Tensor], Any], model: nn.Module, cfg: AnyConfig) -> answers.Answerer:
    """For --inputs. `answer` gets uint8 (B, S, S, 3), cropped as for an evaluation."""
    read = functools.partial(_cropped, size=cfg.input_size, share=centre_share(cfg))
    return answers.Answerer(read, answer, cfg.eval_batch_size, model, sources.IMAGES, _stacked)


def in_pieces(pixels: Tensor, cfg: AnyConfig) -> Sequence[Tensor]:
    """A CPU answers faster when a pass's tensors are small enough to be reused. A GPU takes the whole batch."""
    if pixels.device.type != "cpu":
        return [pixels]
    values_an_image = (cfg.input_size // cfg.patch_size) ** 2 * cfg.width
    return pixels.split(max(1, torch.get_num_threads() * VALUES_A_THREAD // values_an_image))


def answer_rows(guesses: Tensor, chances: Tensor, names: Sequence[str]) -> list[dict[str, Any]]:
    """From each image's likeliest classes (B, 5), and their probabilities."""
    rows = []
    for numbers, their_chances in zip(guesses.tolist(), chances.tolist()):
        scores = {name_of(number, names): round(chance, 4) for number, chance in zip(numbers, their_chances)}
        rows.append({"prediction": name_of(numbers[0], names), "scores": scores})
    return rows
