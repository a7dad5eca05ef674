"""Pairs of context and completion, from any of the LoRA recipe's formats, told apart by content."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import UserError
from ..formats import text

CONTEXT_COLUMNS = ("context", "mr", "input", "prompt", "source")
COMPLETION_COLUMNS = ("completion", "ref", "output", "response", "target")
E2E_SLOT = r"(\w[\w ]*)\[([^\]]*)\]"
E2E_NAMES = {"eatType": "Type", "priceRange": "price", "familyFriendly": "family friendly"}
E2E_WORD = re.compile(r"'\w+|\d+(?:\.\d+)+|\w+|\.+|\S")
WEBNLG_SEEN = "Airport Astronaut Building City ComicsCharacter Food Monument SportsTeam University WrittenWork".split()


class Pair(NamedTuple):
    where: str  # file and line, for messages
    context: Any  # text or, with the completion, token ids that already have their separator and end
    completion: Any
    benchmark: str = "e2e"  # whose scores suit it: e2e, webnlg or dart
    seen: bool | None = None  # WebNLG: does its category occur in the training set?


class Source(NamedTuple):
    """A file, and how to read it."""

    url: str
    context_column: str = ""
    completion_column: str = ""
    tokenize_e2e: bool = True  # split the references of E2E's CSV into words, as in the original's text files

    def pairs(self) -> Iterator[Pair]:
        empty = True
        for pair in self._read():
            is_text = isinstance(pair.context, str) and isinstance(pair.completion, str)
            if not is_text and not (_is_ids(pair.context) and _is_ids(pair.completion) and pair.context):
                raise UserError(f"{pair.where}: context and completion must both be text, or both lists of token ids")
            empty = False
            yield pair
        if empty:
            raise UserError(f"{self.url} has no rows")

    def _read(self) -> Iterator[Pair]:
        named = bool(self.context_column or self.completion_column)
        context = [self.context_column] if self.context_column else CONTEXT_COLUMNS
        completion = [self.completion_column] if self.completion_column else COMPLETION_COLUMNS
        if text.is_json(self.url):
            for where, record in text.read_records(self.url):
                if not named and ("entries" in record or "tripleset" in record):
                    yield from _from_triples(record, where)
                else:
                    extra = ("webnlg", bool(record["cate"])) if "cate" in record else ("e2e", None)
                    yield Pair(where, text.pick(record, context, where), text.pick(record, completion, where), *extra)
        elif not named and "||" in text.start_of(self.url).partition("\n")[0]:
            for number, line in text.read_lines(self.url):
                where, fields = f"{self.url}, line {number}", line.strip().split("||")
                if len(fields) == 2:
                    yield Pair(where, fields[0].strip(), fields[1].strip())
                elif line.strip():
                    raise UserError(f"{where}: expected one || between context and reference, found {len(fields) - 1}")
        else:
            for where, (left, right) in text.read_columns(self.url, context, completion):
                if not named and re.fullmatch(rf"{E2E_SLOT}(, *{E2E_SLOT})*", left):
                    words = E2E_WORD.findall(unicodedata.normalize("NFC", right))  # a loose accent would split its word
                    left, right = _e2e_context(left), " ".join(words) if self.tokenize_e2e else right
                yield Pair(where, left, right)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(i) is int and 0 <= i < 2**31 for i in value)


def _e2e_context(record: str) -> str:
    """`name[Alimentum], priceRange[£20-25]` -> `name : Alimentum | price : £ 20 - 25`."""
    context = " | ".join(f"{E2E_NAMES.get(slot, slot)} : {value}" for slot, value in re.findall(E2E_SLOT, record))
    return re.sub(r"(?<=\d)-(?=\d)", " - ", re.sub(r"£(?=\d)", "£ ", context))


def _from_triples(record: dict[str, Any], where: str) -> Iterator[Pair]:
    """One entry of DART, or the whole of WebNLG 2017."""
    place = where
    try:
        if "tripleset" in record:
            context = " | ".join(f"{s} : {p.lower()} : {o}" for s, p, o in record["tripleset"])
            yield from (Pair(where, context, note["text"], "dart") for note in record["annotations"])
            return
        for number, wrapper in enumerate(record["entries"], 1):
            place = f"{where.rpartition(',')[0]}, entry {number}"
            (entry,) = wrapper.values()
            context = " | ".join(
                f"{t['subject']} : {t['property']} : {t['object']}" for t in entry["modifiedtripleset"]
            )
            for sentence in entry["lexicalisations"]:
                if sentence["comment"].strip().lower() == "good":
                    yield Pair(place, context, sentence["lex"], "webnlg", entry["category"] in WEBNLG_SEEN)
    except KeyError as error:
        raise UserError(f"{place}: no field {error}, which WebNLG's or DART's layout has there") from None
    except (TypeError, ValueError, AttributeError):
        raise UserError(f"{place}: not in WebNLG's or DART's layout; see docs/lora.md") from None
