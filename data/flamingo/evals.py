"""OpenFlamingo's few-shot benchmarks: demonstrations, prompts, and the scoring of the answers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from .. import scores
from ..batching.order import generator, subset
from ..errors import Rejected, UserError
from ..formats import files, images, text
from ..formats.layouts import Item
from ..run import pictures
from .samples import Vocabulary

POOL = 2048  # training items from which demonstrations are taken
MAX_PROMPT = 2000  # tokens


@dataclass
class Task:
    name: str  # "caption", "vqa" or "class"
    template: str  # what follows <image>; {question} is filled in
    items: list[Item]
    pool: list[Item]
    classes: list[str]  # ranked, where there are any; otherwise the answer is generated
    max_new_tokens: int

    @classmethod
    def of(cls, name: str, template: str, items: list[Item], training: list[Item], limit: int, seed: int) -> Task:
        """Without training items, demonstrations come from the other images of the evaluated set."""
        classes = sorted({item.answers[0] for item in [*items, *training]}) if name == "class" else []
        training = training or items
        pool = [training[i] for i in subset(len(training), POOL, seed + 1)]
        chosen = [items[i] for i in subset(len(items), limit)]
        return cls(name, template, chosen, pool, classes, 5 if name == "vqa" else 20)

    def unreadable(self, with_pool: bool, part: int, parts: int) -> list[tuple[str, str]]:
        """(file, what is wrong with it) for the corrupt images in one share of those that will be shown."""
        found = []
        for url in sorted({item.image for item in self.items + (self.pool if with_pool else [])})[part::parts]:
            try:
                images.read(url)
            except Rejected as rejected:
                found.append((url, str(rejected)))
        return found

    def without(self, urls: Container[str]) -> Task:
        items, pool = ([item for item in group if item.image not in urls] for group in (self.items, self.pool))
        if not items:
            raise UserError(f"none of the {self.name} task's images can be read")
        return replace(self, items=items, pool=pool)

    def demonstrations(self, number: int, count: int, seed: int, similarity: np.ndarray | None = None) -> list[Item]:
        """For item `number`: random ones or, given its similarity to the pool, the nearest, in rising order."""
        order = generator(seed, number).permutation(len(self.pool)) if similarity is None else np.argsort(-similarity)
        chosen = [self.pool[i] for i in order if self.pool[i].image != self.items[number].image][:count]
        if len(chosen) < count:
            raise UserError(f"{count} demonstrations are asked for, but the {self.name} task has only {len(chosen)}")
        return chosen[::-1]

    def prompt(
        self, vocabulary: Vocabulary, query: Item, shown: Sequence[Item], with_images: bool, limit: int
    ) -> tuple[list[int], list[str], bool]:
        """(ids, image files, whether it was cut). A prompt over the limit loses its first demonstrations."""
        for first in range(len(shown) + 1):
            parts: list[str | int] = []
            for item in shown[first:]:
                parts += [vocabulary.image] if with_images else []
                parts += [self._ask(item) + item.answers[0].strip(), vocabulary.eoc, "" if self.classes else "\n"]
            ids = vocabulary.encode([*parts, vocabulary.image, self._ask(query)])
            if len(ids) <= min(limit, MAX_PROMPT):
                return ids, [item.image for item in [*(shown[first:] if with_images else []), query]], first > 0
        raise UserError(f"the {self.name} prompt of {query.id} has {len(ids)} tokens, more than the model can read")

    def _ask(self, item: Item) -> str:
        return self.template.replace("{question}", item.question)

    def clean(self, generated: str) -> str:
        if self.name == "vqa":
            return re.split("Question|Answer|Short", generated)[0].split(", ")[0].strip()
        return generated.split("Output")[0].replace('"', "").strip()

    def score(self, answers: Sequence[str]) -> dict[str, float]:
        """All out of 100. `_blind` is the best score of a fixed answer: the most that ignoring the image can get."""
        truths = [item.answers for item in self.items]
        if self.name == "vqa":
            return {"vqa_accuracy": 100 * fmean(map(scores.vqa_accuracy, answers, truths))}
        exact = 100 * fmean(answer in truth for answer, truth in zip(answers, truths))
        blind = 100 * max(Counter(answer for truth in truths for answer in set(truth)).values()) / len(truths)
        if self.name == "class":
            return {"class_top1": exact, "class_top1_blind": blind}
        return {
            "caption_cider": 100 * fmean(scores.cider(answers, truths)),
            "caption_cider_shuffled_images": 100 * fmean(scores.cider([*answers[1:], answers[0]], truths)),
            "caption_exact": exact,
            "caption_exact_blind": blind,
        }

    def save(self, answers: Sequence[str], folder: str) -> None:
        """All answers, in the layout that the official scorers read, and a picture of the first few."""
        keys = {"caption": ("image_id", "caption"), "vqa": ("question_id", "answer"), "class": ("image", "class")}
        results = [dict(zip(keys[self.name], (item.id, answer))) for item, answer in zip(self.items, answers)]
        text.write_json(files.join(folder, f"{self.name}.json"), results)
        cells = [(images.read(item.image), f"{item.question} {a}".strip()) for item, a in zip(self.items[:12], answers)]
        files.write_bytes(files.join(folder, f"{self.name}.png"), pictures.sheet(cells))
