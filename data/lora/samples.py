"""Pairs of context and completion, from any of the LoRA recipe's formats, told apart by content."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from ..formats import notes, tables, text

CONTEXT_COLUMNS = ("context", "mr", "input", "prompt", "source")
COMPLETION_COLUMNS = ("completion", "ref", "output", "response", "target")
INSTRUCTION = ("instruction",)  # Alpaca's and Dolly's, which goes before the context
CHAT = ("messages", "conversations", "conversation")
E2E_SLOTS = {"name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near"}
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
        count = 0
        blanks: Counter[str] = Counter()
        first_blank: dict[str, str] = {}
        for pair in self._read():
            is_text = isinstance(pair.context, str) and isinstance(pair.completion, str)
            is_ids = _is_ids(pair.context) and _is_ids(pair.completion) and pair.context
            if not is_text and not is_ids:
                raise UserError(f"{pair.where}: context and completion must both be text, or both lists of token ids")
            count += 1
            for role in ("context", "completion"):
                if is_text and not getattr(pair, role).strip():
                    blanks[role] += 1
                    first_blank.setdefault(role, pair.where)
            yield pair
        if not count:
            raise UserError(f"{self.url} has no rows")
        for role, where in first_blank.items():
            notes.add(where, f"{blanks[role]} of {count} rows have an empty {role}, such as {where.split(', ')[-1]}")

    def _read(self) -> Iterator[Pair]:
        if not self._names_columns() and _is_e2e_text(self.url):
            return self._from_e2e_text()
        return self._from_table()

    def _names_columns(self) -> bool:
        """If the user names a column, the file is their own and no benchmark's."""
        return bool(self.context_column or self.completion_column)

    def _columns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The accepted names of the two columns."""
        context = [self.context_column] if self.context_column else CONTEXT_COLUMNS + INSTRUCTION
        completion = [self.completion_column] if self.completion_column else COMPLETION_COLUMNS
        return context, completion

    def _from_table(self) -> Iterator[Pair]:
        is_json = tables.has_records(self.url) and not tables.is_parquet(self.url)
        context_column, completion_column = self._columns()
        for where, row in tables.read(self.url, context_column, completion_column):
            is_pair = self._names_columns() or tables.find(row, completion_column)
            if not is_pair and ("entries" in row or "tripleset" in row):
                yield from _from_triples(row, where)
                continue
            _refuse_chat(row, where, completion_column)
            pair = self._pair(row, where)
            if not is_json and not self._names_columns() and _is_e2e(row, pair):  # JSON holds what is converted
                pair = self._from_e2e(pair)
            yield pair

    def _pair(self, row: dict[str, Any], where: str) -> Pair:
        context_columns = self._context_columns(row)
        _, completion_column = self._columns()
        context = _joined([_cell(row, column, where) for column in context_columns])
        completion = _cell(row, completion_column, where)
        if completion is None:
            raise UserError(f"{where}: context and completion must both be text; fill in or remove this row")
        if isinstance(row.get("cate"), int):  # WebNLG, as the original's scripts convert it
            tables.unused(row, where, *context_columns, completion_column, ["cate"])
            return Pair(where, context, completion, "webnlg", seen=bool(row["cate"]))
        tables.unused(row, where, *context_columns, completion_column)
        return Pair(where, context, completion)

    def _context_columns(self, row: dict[str, Any]) -> list[Sequence[str]]:
        """The columns that make up the context, in their order in it."""
        if self.context_column:
            return [[self.context_column]]
        columns: list[Sequence[str]] = [INSTRUCTION, CONTEXT_COLUMNS]
        completion = tables.find(row, self._columns()[1])  # --completion_column may name one of them
        present = [column for column in columns if tables.find(row, column) not in (None, completion)]
        if not present and tables.find(row, CONTEXT_COLUMNS + INSTRUCTION):
            raise UserError(f"{self.url}: {completion} cannot be the context too; give --context_column")
        return present or [CONTEXT_COLUMNS + INSTRUCTION]

    def _from_e2e_text(self) -> Iterator[Pair]:
        for number, line in text.read_lines(self.url):
            where = f"{self.url}, line {number}"
            if not line.replace("|", "").strip():
                continue
            parts = line.strip().split("||")
            if len(parts) != 2:
                raise UserError(f"{where}: expected one || between context and reference, found {len(parts) - 1}")
            yield Pair(where, parts[0].strip(), parts[1].strip())

    def _from_e2e(self, pair: Pair) -> Pair:
        completion = pair.completion
        if self.tokenize_e2e:
            composed = unicodedata.normalize("NFC", completion)  # a loose accent would split its word
            completion = " ".join(E2E_WORD.findall(composed))
        return Pair(pair.where, _e2e_context(pair.context), completion)


def _is_e2e_text(url: str) -> bool:
    if tables.has_records(url):
        return False
    first_line = next((line for _, line in text.read_lines(url) if line.strip()), "")
    return "||" in first_line


def _cell(row: dict[str, Any], column: Sequence[str], where: str) -> Any:
    """A whole number is the text that a CSV would have for it."""
    value = tables.pick(row, column, where)
    return str(value) if type(value) is int else value


def _joined(cells: list[Any]) -> Any:
    """The template: an instruction, a blank line, and its input. Token ids pass as they are."""
    filled = [cell for cell in cells if cell not in (None, "")]
    if all(isinstance(cell, str) for cell in filled):
        return "\n\n".join(filled)
    return filled[0] if len(filled) == 1 else filled


def _refuse_chat(row: dict[str, Any], where: str, completion_column: Sequence[str]) -> None:
    name = tables.find(row, completion_column) or tables.find(row, CHAT)
    if name and isinstance(row[name], list) and any(isinstance(turn, dict) for turn in row[name]):
        raise UserError(f"{where}: {name} holds a chat, which this recipe does not read; give context and completion")


def _is_e2e(row: dict[str, Any], pair: Pair) -> bool:
    """Whether the context is one of E2E's records. A user's `items[0]` has their form, but not their names."""
    is_text = isinstance(pair.context, str) and isinstance(pair.completion, str)
    if not is_text or not re.fullmatch(rf"{E2E_SLOT}(, *{E2E_SLOT})*", pair.context):
        return False
    return bool(tables.find(row, ["mr"])) or all(slot in E2E_SLOTS for slot, _ in re.findall(E2E_SLOT, pair.context))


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
                else:
                    notes.add(where, 'sentences whose comment is not "good" are left out, as in the original')
    except KeyError as error:
        raise UserError(f"{place}: no field {error}, which WebNLG's or DART's layout has there") from None
    except (TypeError, ValueError, AttributeError):
        raise UserError(f"{place}: not in WebNLG's or DART's layout; see docs/lora.md") from None
