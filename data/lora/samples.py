"""Pairs of context and completion, from any of the LoRA recipe's formats, told apart by content."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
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
            is_ids = _is_ids(pair.context) and _is_ids(pair.completion) and pair.context
            if not is_text and not is_ids:
                raise UserError(f"{pair.where}: context and completion must both be text, or both lists of token ids")
            empty = False
            yield pair
        if empty:
            raise UserError(f"{self.url} has no rows")

    def _read(self) -> Iterator[Pair]:
        if text.is_json(self.url):
            return self._from_json()
        first_line = text.start_of(self.url).partition("\n")[0]
        if "||" in first_line and not self._names_columns():
            return self._from_e2e_text()
        return self._from_csv()

    def _names_columns(self) -> bool:
        """If the user names a column, the file is their own and no benchmark's."""
        return bool(self.context_column or self.completion_column)

    def _columns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The accepted names of the two columns."""
        context = [self.context_column] if self.context_column else CONTEXT_COLUMNS
        completion = [self.completion_column] if self.completion_column else COMPLETION_COLUMNS
        return context, completion

    def _from_json(self) -> Iterator[Pair]:
        for where, record in text.read_records(self.url):
            if ("entries" in record or "tripleset" in record) and not self._names_columns():
                yield from _from_triples(record, where)
                continue
            context, completion = (text.pick(record, column, where) for column in self._columns())
            if "cate" in record:  # WebNLG, as the original's scripts convert it
                yield Pair(where, context, completion, "webnlg", seen=bool(record["cate"]))
            else:
                yield Pair(where, context, completion)

    def _from_e2e_text(self) -> Iterator[Pair]:
        for number, line in text.read_lines(self.url):
            where = f"{self.url}, line {number}"
            parts = line.strip().split("||")
            if len(parts) == 2:
                yield Pair(where, parts[0].strip(), parts[1].strip())
            elif line.strip():
                raise UserError(f"{where}: expected one || between context and reference, found {len(parts) - 1}")

    def _from_csv(self) -> Iterator[Pair]:
        for where, (context, completion) in text.read_columns(self.url, *self._columns()):
            is_e2e = not self._names_columns() and re.fullmatch(rf"{E2E_SLOT}(, *{E2E_SLOT})*", context)
            if is_e2e:
                context = _e2e_context(context)
            if is_e2e and self.tokenize_e2e:
                composed = unicodedata.normalize("NFC", completion)  # a loose accent would split its word
                completion = " ".join(E2E_WORD.findall(composed))
            yield Pair(where, context, completion)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(i) is int and 0 <= i < 2**31 for i in value)


def _e2e_context(record: str) -> str:
    """`name[Alimentum], priceRange[£20-25]` -> `name : Alimentum | price : £ 20 - 25`."""
    context = " | ".join(f"{E2E_NAMES.get(slot, slot)} : {value}" for slot, value in re.findall(E2E_SLOT, record))
    context = re.sub(r"£(?=\d)", "£ ", context)
    return re.sub(r"(?<=\d)-(?=\d)", " - ", context)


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
