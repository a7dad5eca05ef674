"""--mode sample without a prompt: a chat, read from the standard input a line at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..console import say, world_size
from ..formats.conversations import Turn
from ..run.fields import AnyConfig
from . import batches, encoders, evals
from .encoders import Encoder

Search = Callable[[list[int], Callable[[list[int]], None] | None], list[int]]  # (prompt, watch) -> the answer's ids


def is_wanted(cfg: AnyConfig) -> bool:
    """In a batch job, a GPT-2 answers its first held-out context, if it has any."""
    if cfg.prompt or world_size() > 1:
        return False
    return sys.stdin.isatty() or not encoders.takes_pairs(cfg) or not batches.held_out_rows(cfg)


def chat(search: Search, encoder: Encoder, cfg: AnyConfig) -> str | None:
    """Until the input ends. Returns the last answer, or None if nothing was asked."""
    remembers = cfg.data_kind not in ("records", "plain")
    history: list[Turn] = []
    answer = None
    for line in _lines():
        if not line.strip():
            history = []
            continue
        history.append(Turn.of("user", line))
        prompt = _fitted(history, encoder, cfg)
        screen = _Screen(lambda ids, prompt=prompt: evals.answer_to(prompt, ids, encoder, cfg)["prediction"])
        answer = screen.finish(search(prompt, screen.show if cfg.beam == 1 else None))  # a beam may change its mind
        history = [*history, Turn.of("assistant", answer)] if remembers else []
    return answer


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` arrow keys and a history
        say("Type a message. An empty line starts a new chat, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def _fitted(history: list[Turn], encoder: Encoder, cfg: AnyConfig) -> list[int]:
    """The prompt. The oldest exchanges leave `history` until it fits."""
    while True:
        prompt = batches.typed_prompt(history, encoder, cfg)
        if len(prompt) <= cfg.seq_len - cfg.eval_len or len(history) == 1:
            batches.count_cut_prompts(["the last line"], [prompt], cfg)
            return prompt
        del history[:2]
        say(f"note: the oldest question and answer are forgotten, to fit --seq_len {cfg.seq_len}")


class _Screen:
    """Prints an answer as it grows."""

    def __init__(self, decode: Callable[..., str]) -> None:
        self.decode = decode
        self.shown = ""

    def show(self, ids: list[int]) -> None:
        self._print(self.decode(ids).rstrip("\ufffd"))  # a character may take several tokens

    def finish(self, ids: list[int]) -> str:
        answer = self.decode(ids)
        self._print(f"{answer}\n")
        return answer

    def _print(self, text: str) -> None:
        if text.startswith(self.shown):
            encoding = sys.stdout.encoding or "utf-8"
            print(text[len(self.shown) :].encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
            self.shown = text
