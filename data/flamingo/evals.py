"""OpenFlamingo's few-shot benchmarks: their files, demonstrations and prompts, and the scoring of the answers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from .. import scores
from ..batching.order import generator, subset
from ..batching.turns import ChatFormat
from ..batching.wording import warn_if_out_of_reach
from ..errors import Rejected, UserError, blame
from ..formats import files, images, layouts, text
from ..formats.conversations import IMAGE, Turn
from ..formats.layouts import Item
from ..run import pictures
from ..run.fields import AnyConfig
from . import chats
from .samples import Vocabulary

POOL = 2048  # training items from which demonstrations are taken
MAX_PROMPT = 2000  # tokens
MAX_NEW_TOKENS = {"caption": 20, "vqa": 5, "chat": 5, "class": 20}  # by task, without --max_new_tokens
PICTURED = 12  # answers that are shown with their images
RESULT_KEYS = {  # of an item's id and of its answer, in the files that the official scorers read
    "caption": ("image_id", "caption"),
    "vqa": ("question_id", "answer"),
    "class": ("image", "class"),
}
PROMPT_WORDS = {"caption": ["Output"], "vqa": ["Question", "Answer", "Short"]}  # that OpenFlamingo cuts answers at


def agreed_answer(answers: Sequence[str]) -> str | None:
    """In lower case, if an item's references are all the same."""
    distinct = {answer.strip().lower() for answer in answers}
    return distinct.pop() if len(distinct) == 1 else None


def warn_of_long_answers(truths: Sequence[Sequence[str]], vocabulary: Vocabulary, task: str, max_new: int) -> None:
    """`truths` has each item's references."""
    sampled = [truths[number] for number in subset(len(truths), POOL)]
    fits = [any(len(vocabulary.plain(answer)) <= max_new for answer in answers) for answers in sampled]
    warn_if_out_of_reach(fits, task, f"their answers have more than {max_new} tokens; raise --max_new_tokens")


@dataclass
class Task:
    name: str  # "caption", "vqa" or "class"
    template: str  # what follows <image>; {question} is filled in
    items: list[Item]  # to be answered
    pool: list[Item]  # to be shown as demonstrations
    classes: list[str]  # ranked, where there are any; otherwise the answer is generated
    max_new_tokens: int
    chat: ChatFormat | None = None  # in which a model that was trained on conversations is asked its questions

    @classmethod
    def of(cls, name: str, template: str, items: list[Item], training: list[Item], limit: int, seed: int) -> Task:
        """Without training items, demonstrations come from the other images of the evaluated set."""
        classes = []
        if name == "class":
            classes = sorted({item.answers[0] for item in [*items, *training]})
        training = training or items
        pool = [training[number] for number in subset(len(training), POOL, seed + 1)]
        chosen = [items[number] for number in subset(len(items), limit)]
        return cls(name, template, chosen, pool, classes, MAX_NEW_TOKENS[name])

    def unreadable(self, with_pool: bool, part: int, parts: int) -> list[tuple[str, str]]:
        """(file, what is wrong with it) for the corrupt images in one share of those that will be shown."""
        shown = [*self.items, *self.pool] if with_pool else self.items
        urls = sorted({item.image for item in shown})
        found = []
        for url in urls[part::parts]:
            try:
                images.read(url)
            except Rejected as rejected:
                found.append((url, str(rejected)))
        return found

    def without(self, urls: Container[str]) -> Task:
        items = [item for item in self.items if item.image not in urls]
        pool = [item for item in self.pool if item.image not in urls]
        if not items:
            raise UserError(f"none of the {self.name} task's images can be read")
        return replace(self, items=items, pool=pool)

    def demonstrations(self, number: int, count: int, seed: int, similarity: np.ndarray | None = None) -> list[Item]:
        """For item `number`: random ones or, given its similarity to the pool, the nearest, with the best last."""
        rng = generator(seed, number)
        order = rng.permutation(len(self.pool)) if similarity is None else np.argsort(-similarity)
        own_image = self.items[number].image
        others = [self.pool[i] for i in order if self.pool[i].image != own_image]
        if len(others) < count:
            raise UserError(f"{count} demonstrations are asked for, but the {self.name} task has only {len(others)}")
        return list(reversed(others[:count]))

    def prompt(
        self, vocabulary: Vocabulary, query: Item, shown: Sequence[Item], with_images: bool, limit: int
    ) -> tuple[list[int], list[str], bool]:
        """(ids, image files, whether it was cut). A prompt over the limit loses its first demonstrations."""
        for dropped in range(len(shown) + 1):
            ids = self._prompt_ids(vocabulary, query, shown[dropped:], with_images)
            if len(ids) <= min(limit, MAX_PROMPT):
                urls = [item.image for item in shown[dropped:] if with_images]
                return ids, [*urls, query.image], dropped > 0
        raise UserError(f"the {self.name} prompt of {query.id} has {len(ids)} tokens, more than the model can read")

    def _prompt_ids(self, vocabulary: Vocabulary, query: Item, shown: Sequence[Item], with_images: bool) -> list[int]:
        if self.chat:  # the demonstrations are earlier turns
            turns = []
            for item in shown:
                turns.append(Turn("user", (IMAGE, item.question) if with_images else (item.question,)))
                turns.append(Turn.of("assistant", item.answers[0].strip()))
            return self.chat.prompt([*turns, Turn("user", (IMAGE, query.question))], f"question {query.id}")
        separator = "" if self.classes else "\n"
        parts: list[str | int] = []
        for item in shown:
            if with_images:
                parts.append(vocabulary.image)
            parts += [self._ask(item) + item.answers[0].strip(), vocabulary.eoc, separator]
        return vocabulary.encode([*parts, vocabulary.image, self._ask(query)])

    def for_model(self, cfg: AnyConfig, vocabulary: Vocabulary) -> Task:
        """With its questions worded as in the model's training."""
        is_chat = self.name == "vqa" and chats.has_template(cfg)
        return replace(self, chat=chats.template_format(cfg, vocabulary)) if is_chat else self

    def stop(self, vocabulary: Vocabulary) -> int:
        """The token that ends an answer."""
        return self.chat.end if self.chat else vocabulary.eoc

    def _ask(self, item: Item) -> str:
        return self.template.replace("{question}", item.question)

    @cached_property
    def _agreed_answers(self) -> set[str | None]:
        return {agreed_answer(item.answers) for item in self.items}

    @cached_property
    def _next_prompt(self) -> str:
        """A pattern: a word of the prompt before its colon or, since the text may end early, after the answer."""
        own_words = re.findall(r"(?:^|(?<=\}))\s*([^:\uff1a{}]+)[:\uff1a]", self.template)
        usual = "|".join(PROMPT_WORDS.get(self.name, ["Output"]))
        own = [rf"{re.escape(words)}[:\uff1a]" for words in own_words]
        return "|".join([rf"(?:{usual})(?: \w+)?:", rf"(?<=.)(?:{usual})\b", *own])

    def clean(self, generated: str) -> str:
        """The answer, without the start of a next demonstration that the model may have added.

        What the task has as a whole answer, such as "Paris, France", is not cut further.
        """
        answer = generated.strip()
        ends = [self._next_prompt, ", "] if self.name == "vqa" else [self._next_prompt]
        for end in ends:
            if answer.lower() not in self._agreed_answers:
                answer = re.split(end, answer, flags=re.DOTALL)[0].strip()
        return answer if self.name == "vqa" else answer.replace('"', "").strip()

    def before_next_prompt(self, generated: str) -> str:
        """`clean` for an answer that had no demonstrations to imitate: its commas and quotation marks stay."""
        if self.chat:  # it has learnt to stop
            return generated.strip()
        return re.split(self._next_prompt, generated.strip(), flags=re.DOTALL)[0].strip()

    def _wording(self, text: str) -> str:
        """What must be equal in an exact answer. A caption's case and punctuation do not count."""
        return text if self.name == "class" else " ".join(scores.ptb_tokens(text))

    def score(self, answers: Sequence[str]) -> dict[str, float]:
        """All out of 100. `_blind` is the best score of a fixed answer: the most that ignoring the image can get."""
        truths = [item.answers for item in self.items]
        if self.name == "vqa":
            return {"vqa_accuracy": 100 * fmean(map(scores.vqa_accuracy, answers, truths))}
        right = [set(map(self._wording, truth)) for truth in truths]
        exact = 100 * fmean(self._wording(answer) in wordings for answer, wordings in zip(answers, right))
        times_right: Counter[str] = Counter()
        for wordings in right:
            times_right.update(wordings)
        blind = 100 * max(times_right.values()) / len(truths)
        if self.name == "class":
            return {"class_top1": exact, "class_top1_blind": blind}
        next_answers = [*answers[1:], answers[0]]
        return {
            "caption_bleu": 100 * scores.coco_bleu(answers, truths),
            "caption_cider": 100 * fmean(scores.cider(answers, truths)),
            "caption_cider_shuffled_images": 100 * fmean(scores.cider(next_answers, truths)),
            "caption_exact": exact,
            "caption_exact_blind": blind,
        }

    def save(self, answers: Sequence[str], folder: str) -> None:
        """All answers, in the layout that the official scorers read, and a picture of the first few."""
        id_key, answer_key = RESULT_KEYS[self.name]
        results = [{id_key: item.id, answer_key: answer} for item, answer in zip(self.items, answers)]
        text.write_json(files.join(folder, f"{self.name}.json"), results)
        cells = []
        for item, answer in zip(self.items[:PICTURED], answers):
            cells.append((images.read(item.image), f"{item.question} {answer}".strip()))
        files.write_bytes(files.join(folder, f"{self.name}.png"), pictures.sheet(cells))


def image_finder(cfg: AnyConfig) -> layouts.ImageFinder | None:
    with blame("eval_images"):
        return layouts.ImageFinder(cfg.eval_images) if cfg.eval_images else None


def open_tasks(cfg: AnyConfig) -> list[Task]:
    """The benchmarks that the flags name."""
    finder = image_finder(cfg) if cfg.eval_captions or cfg.eval_vqa else None
    with blame("class_names"):
        class_names = layouts.read_class_names(cfg.class_names) if cfg.eval_classes and cfg.class_names else None

    def read_captions(url: str) -> list[Item]:
        return layouts.read_coco_captions(url, finder)

    def read_demonstrations(url: str) -> list[Item]:
        return layouts.read_coco_captions(url, finder, usual_split="train")

    def read_questions(urls: Sequence[str]) -> list[Item]:
        questions, annotations = urls
        return layouts.read_vqa(questions, annotations, finder)

    def read_classes(url: str) -> list[Item]:
        return layouts.read_image_folder(url, class_names)

    tasks = []
    if cfg.eval_captions:
        tasks.append(
            _open_task(cfg, "caption", "eval_captions", cfg.caption_prompt, read_captions, read_demonstrations)
        )
    if cfg.eval_vqa:
        tasks.append(_open_task(cfg, "vqa", "eval_vqa", cfg.vqa_prompt, read_questions))
    if cfg.eval_classes:
        tasks.append(_open_task(cfg, "class", "eval_classes", cfg.caption_prompt, read_classes))
    return tasks


Read = Callable[[Any], list[Item]]


def _open_task(cfg: AnyConfig, name: str, flag: str, template: str, read: Read, read_train: Read | None = None) -> Task:
    """`read_train` is for a file that may hold both splits."""
    with blame(flag):
        items = read(getattr(cfg, flag))
    training_source = getattr(cfg, f"{flag}_train")
    with blame(f"{flag}_train"):
        training = (read_train or read)(training_source) if training_source else []
    task = Task.of(name, template, items, training, cfg.eval_samples, cfg.seed)
    if len(task.classes) == 1:
        raise UserError(f"--{flag} has only the class {task.classes[0]!r}, so any model would score 100; add another")
    with blame("shots" if cfg.shots else "text_shots"):  # too few are to be found out now, not after the training
        task.demonstrations(0, cfg.shots or cfg.text_shots, cfg.seed)
    return task
