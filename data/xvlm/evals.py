"""The reward of self-critical training: CIDEr-D on whole words, with a word that marks the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import scores
from ..errors import UserError
from ..formats import pickles


def words(sentence: str) -> list[str]:
    return [*sentence.strip().removesuffix(".").split(), "<eos>"]


class Reward:
    """Without a table of document frequencies, each call takes them from its own references."""

    def __init__(self, frequency: Mapping[tuple[str, ...], float] | None = None, documents: float = 0) -> None:
        self.known = None if frequency is None else (frequency, documents)

    @classmethod
    def read(cls, url: str) -> Reward:
        table = pickles.read(url)
        if not isinstance(table, dict) or not {"document_frequency", "ref_len"} <= set(table):
            raise UserError(f'{url}: expected a pickled dict with "document_frequency" and "ref_len"')
        return cls(table["document_frequency"], table["ref_len"])

    @classmethod
    def of(cls, references: Sequence[Sequence[str]]) -> Reward:
        return cls(scores.document_frequency([list(map(words, group)) for group in references]), len(references))

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        return scores.cider(hypotheses, references, words, self.known)
