"""From an input of --mode predict to Flamingo's prompt: an image to caption, a question, or a text to continue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import Rejected, UserError
from ..formats import conversations, images, records
from ..formats.annotations import as_text
from ..formats.conversations import Turn
from ..formats.records import Record, Wanted
from ..run.fields import AnyConfig
from . import batches, chats
from .evals import MAX_NEW_TOKENS, Task
from .samples import EOC, IMAGE, MAX_CHARACTERS, Vocabulary
from .streams import ModelInput

WANTED = Wanted(
    {"image": records.IMAGE},
    {"question": records.QUESTION, "prompt": records.PROMPT, "chat": records.CHAT},
    imageless=("chat", "question"),
)


class Prompt(NamedTuple):
    task: str  # "vqa" for a question, else "caption"
    ids: list[int]
    pixels: list[np.ndarray]


class Group(NamedTuple):
    """The prompts of one task, which have one limit for their answers."""

    task: str
    numbers: list[int]  # their places in the batch
    prompts: batches.Batch


@dataclass
class Prompter:
    """It shows no demonstrations. `read` and `collate` run in the loader's workers."""

    model: ModelInput
    tasks: dict[str, Task]

    @classmethod
    def of(cls, cfg: AnyConfig, model: ModelInput) -> Prompter:
        tasks = {}
        for name, template in {"caption": cfg.caption_prompt, "vqa": cfg.vqa_prompt}.items():
            task = Task(name, template, [], [], [], cfg.max_new_tokens or MAX_NEW_TOKENS[name])
            tasks[name] = task.for_model(cfg, model.vocabulary)
        return cls(model, tasks)

    def _question(self, record: Record, asked: list[Turn]) -> list[int]:
        is_bare_question = "question" in record.values and "chat" not in record.values and not record.images
        if is_bare_question and "image" not in records.columns_in(record.row, WANTED):  # its column may be misnamed
            raise Rejected(
                "missing_member", f"{record.where}: no image; for a question without one, leave `image` empty"
            )
        task = self.tasks["vqa"]
        form = task.chat or chats.QuestionFormat(self.model.vocabulary, task.template)
        try:
            return form.prompt(asked, record.where)
        except UserError as error:
            raise Rejected("bad_text", str(error)) from None

    def _text(self, record: Record) -> list[int]:
        vocabulary: Vocabulary = self.model.vocabulary
        if not record.images:
            raise Rejected("missing_member", f"{record.where}: no image, and no question")
        prompt = as_text(record.values.get("prompt", self.tasks["caption"].template), record.where)
        prompt = prompt if IMAGE in prompt else IMAGE * len(record.images) + prompt
        ids = vocabulary.encode(vocabulary.parse(prompt[: MAX_CHARACTERS * self.model.context]))
        markers = ids.count(vocabulary.image)
        if markers != len(record.images):
            problem = f"its text has {markers} {IMAGE} for {len(record.images)} images"
            raise Rejected("bad_text", f"{record.where}: {problem}")
        return ids

    def read(self, record: Record) -> Prompt:
        asked = conversations.asked_in(chats.turns_of(record))
        task = self.tasks["vqa" if asked else "caption"]
        ids = self._question(record, asked) if asked else self._text(record)
        if len(ids) + task.max_new_tokens > self.model.context:
            problem = f"its text and --max_new_tokens exceed the model's {self.model.context} positions"
            raise Rejected("too_large", f"{record.where}: {problem}")
        shown = [record.image(number=number) for number in range(ids.count(self.model.vocabulary.image))]
        return Prompt(task.name, ids, [images.centre_square(image, self.model.image_size) for image in shown])

    def collate(self, prompts: Sequence[Prompt]) -> list[Group]:
        groups = []
        for task in self.tasks:
            numbers = [number for number, prompt in enumerate(prompts) if prompt.task == task]
            rows = [(prompts[number].ids, prompts[number].pixels) for number in numbers]
            if rows:
                groups.append(Group(task, numbers, batches.for_prompts(rows, self.model.vocabulary.image)))
        return groups


def for_sample(cfg: AnyConfig, vocabulary: Vocabulary, prompt: str) -> tuple[list[int], int]:
    """(ids, the token to stop at). To a model of conversations, a --prompt without <|endofchunk|> is a question."""
    if not (cfg.chat_template and cfg.prompt) or EOC in prompt:
        return vocabulary.encode(vocabulary.parse(prompt)), vocabulary.eoc
    form = chats.format_of(cfg, vocabulary)
    asked = conversations.with_images([Turn.showing("user", prompt)], prompt.count(IMAGE), "--prompt")
    return form.prompt(asked, "--prompt"), form.end
