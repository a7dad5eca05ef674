"""From pairs to token ids and back: in the original's format, or as a conversation through a chat template."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..batching import turns
from ..batching.turns import MAX_TEXT
from ..errors import UserError, blame
from ..formats import weights
from ..formats.conversations import Turn
from ..run.fields import AnyConfig
from . import families, original
from .samples import Chat, Pair


class Row(NamedTuple):
    ids: list[int]
    is_target: list[bool]
    altered: bool = False  # a chat template has left out some of its text


class Encoder:
    """The original's format. The tokenizer is loaded on first use: files of token ids need none."""

    def __init__(self, model: str, offline: bool = False) -> None:
        self.model = model
        self.offline = offline

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with blame("model_card"), weights.loading(self.model):
            tokenizer = AutoTokenizer.from_pretrained(
                self.model, local_files_only=self.offline, trust_remote_code=False
            )
        if len(tokenizer) < 256:
            raise UserError(f"--model_card: {self.model} has no tokenizer files; add them, or give token ids")
        return tokenizer

    @property
    def end(self) -> int:
        """The token after a context, and after a completion."""
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"--model_card: the tokenizer of {self.model} has no end token; set its eos_token")
        return self.tokenizer.eos_token_id

    def ends(self, stated: Sequence[int]) -> list[int]:
        """What ends a text in training, and so must in generation. Those `stated` in the model's files may differ."""
        with suppress(UserError):  # a model that only reads token ids
            return [self.end]
        return list(stated)

    def describe(self) -> str:
        """All that decides the tokens of a text: the normaliser, the vocabulary, added tokens and the end token."""
        with suppress(UserError):  # a model that only reads token ids
            backend = getattr(self.tokenizer, "backend_tokenizer", None)
            return f"{self.end} {backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())}"
        return ""

    def _ended(self, texts: list[str]) -> list[list[int]]:
        end = self.end
        clean = [_clean(text) for text in texts]
        rows = self.tokenizer(clean, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [[*ids, end] for ids in rows]

    def encode(self, pairs: Sequence[Pair]) -> list[tuple[list[int], list[int]]]:
        """context + <|endoftext|> and " " + completion + <|endoftext|>. Special tokens in the text stay text."""
        encoded = [(pair.context, pair.completion) for pair in pairs]  # some may be token ids already
        as_text = [number for number, pair in enumerate(pairs) if isinstance(pair.context, str)]
        if as_text:
            contexts = self._ended([pairs[number].context for number in as_text])
            completions = self._ended([" " + pairs[number].completion for number in as_text])
            for number, context, completion in zip(as_text, contexts, completions):
                encoded[number] = context, completion
        return encoded

    def rows(self, pairs: Sequence[Pair]) -> list[Row]:
        """For training."""
        return [_completing(context, completion) for context, completion in self.encode(pairs)]

    def prompt(self, context: Any, data_kind: str, where: str = "") -> list[int]:
        """The ids that generation starts from. A model of plain text continues the context; any other answers it."""
        if not isinstance(context, str):
            return context
        if data_kind == "plain":
            ((start, text),) = self.encode([Pair(where, "", context)])
            return start + text[:-1] if context else start
        ((ids, _),) = self.encode([Pair(where, context, "")])
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Up to the first <|endoftext|>."""
        kept = list(itertools.takewhile(lambda i: i != self.tokenizer.eos_token_id, ids))
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


class ChatEncoder(Encoder):
    """A pair is a question and its answer. `template` is auto, plain, or the Jinja text of a chat template."""

    def __init__(self, model: str, offline: bool = False, template: str = "auto") -> None:
        super().__init__(model, offline)
        self.template = template

    @functools.cached_property
    def form(self) -> turns.ChatFormat:
        makers = {"auto": turns.template_of, "plain": turns.plain_template}
        tokenizer = self.tokenizer
        template = makers[self.template](tokenizer) if self.template in makers else self.template
        try:
            return turns.ChatFormat(tokenizer, template)
        except UserError as error:
            raise UserError(f"--chat_template: {error}. Give plain, or a template's file") from None

    def ends(self, stated: Sequence[int]) -> list[int]:
        with suppress(UserError):  # a model that only reads token ids
            return list(dict.fromkeys([self.form.end, self.end, *stated]))
        return list(stated)

    def describe(self) -> str:
        described = super().describe()
        return described and f"{described} {self.form.template}"

    def prompt(self, context: Any, data_kind: str, where: str = "") -> list[int]:
        if isinstance(context, list):
            return context
        if data_kind == "plain":
            return self._document(str(context)) or [self.end]
        return self.form.prompt(_as_turns(context), where)

    def encode(self, pairs: Sequence[Pair]) -> list[tuple[list[int], list[int]]]:
        """The prompt, and the answer with its end token."""
        return [(self._prompt_of(pair), _last_targets(row)) for pair, row in zip(pairs, self.rows(pairs))]

    def rows(self, pairs: Sequence[Pair]) -> list[Row]:
        return [self._row(pair) for pair in pairs]

    def decode(self, ids: Sequence[int]) -> str:
        """Up to the first end token, and without special tokens."""
        kept = list(itertools.takewhile(lambda i: i not in (self.form.end, self.tokenizer.eos_token_id), ids))
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _prompt_of(self, pair: Pair) -> list[int]:
        return self.prompt(pair.context, "plain" if pair.benchmark == "plain" else "pairs", pair.where)

    def _row(self, pair: Pair) -> Row:
        if isinstance(pair.context, list):
            return _completing(pair.context, pair.completion)
        if pair.benchmark == "plain":
            first, *rest = [*self._document(pair.completion), self.end]
            return _completing([first], rest)
        tokens = self.form.encode([*_as_turns(pair.context), Turn.of("assistant", pair.completion)], pair.where)
        length = len(tokens.ids) - tokens.is_target[::-1].index(True)  # what follows the last target teaches nothing
        return Row(tokens.ids[:length], tokens.is_target[:length], tokens.altered)

    def _document(self, text: str) -> list[int]:
        """As the model has seen text in pretraining: with a BOS, if its tokenizer adds one."""
        ids = self.tokenizer(_clean(text), split_special_tokens=True, verbose=False)["input_ids"]
        return ids[:-1] if ids[-1:] == [self.end] else ids


def _clean(text: str) -> str:
    return turns.shortened(text).encode(errors="replace").decode()  # JSON can hold half a surrogate


def _as_turns(context: str | Chat) -> list[Turn]:
    return list(context) if isinstance(context, Chat) else [Turn.of("user", context)]


def _completing(context: list[int], completion: list[int]) -> Row:
    return Row(context + completion, [False] * len(context) + [True] * len(completion))


def _last_targets(row: Row) -> list[int]:
    return row.ids[len(row.ids) - row.is_target[::-1].index(False) :]


def chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    chunk: list[Pair] = []
    size = 0
    for pair in pairs:
        chunk.append(pair)
        size += len(pair.context) + len(pair.completion)
        if size >= MAX_TEXT or len(chunk) == 2048:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encoded(pairs: Iterable[Pair], encoder: Encoder) -> Iterator[tuple[Pair, list[int], list[int]]]:
    """Each pair with the ids of its context and its completion, in bounded memory."""
    for chunk in chunks(pairs):
        for pair, (context, completion) in zip(chunk, encoder.encode(chunk)):
            yield pair, context, completion


def takes_pairs(cfg: AnyConfig) -> bool:
    """Whether text gets the original's format, and no chat template."""
    return cfg.chat_template == "pairs" or (cfg.chat_template == "auto" and families.is_gpt2(cfg))


def encoder_for(cfg: AnyConfig) -> Encoder:
    model = original.hub_name(cfg.model_card)
    return Encoder(model, cfg.offline) if takes_pairs(cfg) else ChatEncoder(model, cfg.offline, cfg.chat_template)
