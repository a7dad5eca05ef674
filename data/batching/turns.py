"""From a conversation's turns to tokens and targets, through a chat template.

The ids are those of transformers' `apply_chat_template`, except that special-token text inside a turn stays text. The
targets are what the model must write when it is asked: each of the assistant's turns, and the token that ends it.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ..errors import UserError, first_line
from ..formats.conversations import IMAGE, PLACEHOLDER, Turn

MAX_TEXT = 1 << 20  # characters of one text that are tokenized; each takes about 100 bytes
TODAY = datetime(2024, 7, 26)  # for templates that print the date: a row must have the same tokens on every day
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")

# Unicode reserves these characters for a program's own use.
ALIAS = "\ufdd0{}\ufdd1"  # with its id: a special token that is meant as one
BREAK = "\ufdd2"  # inside special-token text that is meant as text
MARK = "\ufdd3"  # stands in for an answer
ANY_ALIAS = re.compile(ALIAS.format(r"(\d+)"))
UNUSABLE = re.compile("[\ufdd0-\ufdd3\ud800-\udfff]")  # those, and the halves of surrogates that JSON can hold

PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ END if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def plain_template(tokenizer: Any, end: str = "") -> str:
    """Lines of `System: ...`, `User: ...` and `Assistant: ...`. An answer has `end`, or else the tokenizer's EOS."""
    begins_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    start = "{{ bos_token }}" if begins_with_bos else ""
    return start + PLAIN.replace("END", json.dumps(end) if end else "eos_token")


def template_of(tokenizer: Any) -> str:
    """The tokenizer's own chat template with its clock stopped, or else the plain one."""
    if not tokenizer.chat_template:
        return plain_template(tokenizer)
    return CLOCK.sub(lambda call: json.dumps(TODAY.strftime(call["format"])), tokenizer.get_chat_template())


def shortened(text: str) -> str:
    """Without the middle of a huge text, which no model sees: training keeps a row's start, and generation its end."""
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT // 2] + text[-MAX_TEXT // 2 :]


class Tokens(NamedTuple):
    ids: list[int]
    is_target: list[bool]  # for each of the ids, unshifted
    altered: bool  # the template has left out or rewritten some of the text


class ChatFormat:
    """A tokenizer with a template. `image` is what stands for each image: text, and ids of special tokens."""

    def __init__(self, tokenizer: Any, template: str, image: Sequence[str | int] = (PLACEHOLDER,)) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError("conversations need a tokenizer that has a tokenizer.json")
        self.tokenizer = tokenizer
        self.template = template
        self.image = image
        self.special = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.alias_of = {token.content: ALIAS.format(number) for number, token in self.special.items()}
        longest_first = sorted(self.alias_of, key=len, reverse=True)
        self.special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        # A trial shows what the template writes around an answer.
        question = _message("user", "Why?")
        asked = self._render([question], "a trial", asks=True)
        before, _, after = self._render([question, _message("assistant", MARK)], "a trial").partition(MARK)
        closer = ANY_ALIAS.match(after.lstrip())
        if not closer:
            raise UserError("the chat template ends an answer with no special token, so a model cannot learn to stop")
        self.end = int(closer[1])
        self.lead = before[len(os.path.commonprefix([asked, before])) :]  # left to the model; a space, if anything
        self.takes_system = self._shows([_message("system", MARK), question, _message("assistant", "So.")])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}  # a worker makes its own

    def encode(self, turns: Sequence[Turn], where: str) -> Tokens:
        """For training. `where` begins any error's message."""
        messages = self._messages(turns)
        rendered = self._render(messages, where)
        spans = self._answer_spans(messages, rendered, where)
        ids, offsets = self._tokenize(rendered)

        is_target = []
        remaining = iter(spans)
        span = next(remaining, None)
        for start, end in offsets:
            while span and start >= span.stop:
                span = next(remaining, None)
            is_target.append(span is not None and end > span.start)
        texts = [message["content"].replace(BREAK, "").strip() for message in messages]
        return Tokens(ids, is_target, altered=not all(text in rendered for text in texts))

    def prompt(self, turns: Sequence[Turn], where: str) -> list[int]:
        """The ids from which the assistant's next turn is generated."""
        ids, _ = self._tokenize(self._render(self._messages(turns), where, asks=True))
        return ids

    # Turns to text

    def _messages(self, turns: Sequence[Turn]) -> list[dict[str, str]]:
        """For a template that has no system turns, their text opens the user's next one."""
        messages = []
        waiting: list[str] = []
        for turn in turns:
            content = self._spelled(turn.parts)
            if turn.role == "system" and not self.takes_system:
                waiting.append(content)
                continue
            if turn.role == "user":
                content = "\n\n".join([*waiting, content])
                waiting = []
            messages.append(_message(turn.role, content))
        return messages + [_message("user", content) for content in waiting]

    def _spelled(self, parts: Sequence[str | int]) -> str:
        pieces = []
        for part in parts:
            if isinstance(part, str):
                text = UNUSABLE.sub("?", shortened(part))
                pieces.append(self.special_text.sub(lambda found: BREAK.join(found[0]), text))
            elif part == IMAGE:
                pieces.append(self._spelled(self.image))
            else:
                pieces.append(self.alias_of[self.special[part].content])
        return "".join(pieces)

    def _render(self, messages: list[dict[str, str]], where: str, asks: bool = False) -> str:
        """The template's text, with aliases for its special tokens."""
        from jinja2 import TemplateError

        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, add_generation_prompt=asks, tokenize=False
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise UserError(f"{where}: the chat template refuses the turns ({roles}): {first_line(error)}") from None
        return self.special_text.sub(lambda found: self.alias_of[found[0]], text).replace(BREAK, "")

    def _shows(self, messages: list[dict[str, str]]) -> bool:
        """Whether the template takes these messages, and keeps the one that is marked."""
        try:
            return MARK in self._render(messages, "a trial")
        except UserError:
            return False

    def _answer_spans(self, messages: list[dict[str, str]], rendered: str, where: str) -> list[range]:
        """The characters of each answer and its end token.

        A template may trim or rewrite an answer, so it is found by what surrounds it, in a copy that has marks instead.
        """
        marked = [_message("assistant", MARK) if message["role"] == "assistant" else message for message in messages]
        frame, *later_frames = self._render(marked, where).split(MARK)
        spans = []
        position = 0
        for next_frame in later_frames:
            opening = frame.removesuffix(self.lead)
            closer = ANY_ALIAS.search(next_frame)
            start = position + len(opening)
            end = rendered.find(closer[0], start) if closer else -1
            if not closer or end < 0 or not rendered.startswith(opening, position):
                break
            position = end + len(closer[0])
            spans.append(range(start, position))
            frame = next_frame[closer.end() :]
        if len(spans) != sum(message["role"] == "assistant" for message in messages):
            raise UserError(f"{where}: the chat template leaves out or moves one of the assistant's turns")
        return spans

    # Text to tokens

    @functools.cached_property
    def _backend(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that knows special tokens by their aliases alone, and the true id of each alias."""
        from tokenizers import AddedToken, Tokenizer

        backend: Any = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it may trim the offsets
        backend.encode_special_tokens = True  # as text
        aliases = [
            AddedToken(ALIAS.format(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for number, token in self.special.items()
        ]
        backend.add_tokens(aliases)
        return backend, {backend.token_to_id(ALIAS.format(number)): number for number in self.special}

    def _tokenize(self, rendered: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters of each. It takes one call, since tokenizers treat a text's start specially."""
        backend, true_id = self._backend
        encoding = backend.encode(rendered, add_special_tokens=False)
        return [true_id.get(number, number) for number in encoding.ids], encoding.offsets


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
