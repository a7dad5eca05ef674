"""From an input of --mode predict to Flamingo's prompt: an image to caption, a question, or a text to continue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import Rejected
from ..formats import images, records
from ..formats.annotations import as_text
from ..formats.records import Record, Wanted
from ..run.fields import AnyConfig
from . import batches, own
from .evals import MAX_NEW_TOKENS, Task
from .samples import IMAGE, MAX_CHARACTERS, Vocabulary, dialogue_ids
from .streams import ModelInput

WANTED = Wanted(
    {"image": records.IMAGE}, {"question": records.QUESTION, "prompt": records.PROMPT, "chat": records.CHAT}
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
            tasks[name] = Task(name, template, [], [], [], cfg.max_new_tokens or MAX_NEW_TOKENS[name])
        return cls(model, tasks)

    def read(self, record: Record) -> Prompt:
        vocabulary: Vocabulary = self.model.vocabulary
        asked = own.asked_in(own.turns_of(record))
        task = self.tasks["vqa" if asked else "caption"]
        if asked:
            ids, _ = dialogue_ids(vocabulary, task.template, asked, self.model.context)
        else:
            prompt = as_text(record.values.get("prompt", task.template), record.where)
            prompt = prompt if IMAGE in prompt else IMAGE * len(record.images) + prompt
            ids = vocabulary.encode(vocabulary.parse(prompt[: MAX_CHARACTERS * self.model.context]))

        markers = ids.count(vocabulary.image)
        if markers != len(record.images):
            problem = f"its text has {markers} {IMAGE} for {len(record.images)} images"
            raise Rejected("bad_text", f"{record.where}: {problem}")
        if len(ids) + task.max_new_tokens > self.model.context:
            problem = f"its text and --max_new_tokens exceed the model's {self.model.context} positions"
            raise Rejected("too_large", f"{record.where}: {problem}")
        shown = [record.image(number=number) for number in range(markers)]
        return Prompt(task.name, ids, [images.centre_square(image, self.model.image_size) for image in shown])

    def collate(self, prompts: Sequence[Prompt]) -> list[Group]:
        groups = []
        for task in self.tasks:
            numbers = [number for number, prompt in enumerate(prompts) if prompt.task == task]
            rows = [(prompts[number].ids, prompts[number].pixels) for number in numbers]
            if rows:
                groups.append(Group(task, numbers, batches.for_prompts(rows, self.model.vocabulary.image)))
        return groups
