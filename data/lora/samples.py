"""Pairs of context and completion, from any of the LoRA recipe's formats, told apart by content."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import UserError, some
from ..formats import conversations, notes, tables, text
from ..formats.annotations import as_text
from ..formats.columns import BadRow
from ..formats.conversations import IMAGE, Turn
from ..formats.reader import PLAIN_NAME
from ..formats.records import Wanted

CONTEXT_COLUMNS = ("context", "mr", "input", "prompt", "source", "question")
COMPLETION_COLUMNS = ("completion", "ref", "output", "response", "target", "answer")
INSTRUCTION = ("instruction",)  # Alpaca's and Dolly's, which goes before the context
CHAT = ("messages", "conversations", "conversation")
TEXT = ("text",)  # plain text, all of which is learnt
SYSTEM = ("system", "system_prompt")
RECORD = re.compile(r"[^:|\n]+ : [^\n]*")  # how the benchmarks' contexts look: `name : Aromi | area : riverside`
E2E_SLOTS = {"name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near"}
E2E_SLOT = r"(\w[\w ]*)\[([^\]]*)\]"
E2E_NAMES = {"eatType": "Type", "priceRange": "price", "familyFriendly": "family friendly"}
E2E_WORD = re.compile(r"'\w+|\d+(?:\.\d+)+|\w+|\.+|\S")
WEBNLG_SEEN = "Airport Astronaut Building City ComicsCharacter Food Monument SportsTeam University WrittenWork".split()

# The original's format with `_transcript`, for transformers. A system's text opens the first turn.
PAIRS_TEMPLATE = (
    "{% set system = messages[0].content | trim ~ '\n' if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}"
    "{% for turn in turns %}"
    "{{ '' if turns | length == 1 else 'User: ' if turn.role == 'user' else 'Assistant: ' }}"
    "{{ system if loop.first else '' }}{{ turn.content | trim }}{{ eos_token if loop.last else '\n\n' }}"
    "{% endfor %}"
)


class Chat(tuple[Turn, ...]):
    """A context that has several turns, for a chat template. The assistant's among them are learnt too."""

    def __str__(self) -> str:
        return _transcript(self)


class Pair(NamedTuple):
    where: str  # file and line, for messages
    context: Any  # text; a Chat; or, with the completion, token ids that already have their separator and end
    completion: Any
    benchmark: str = "e2e"  # whose scores suit it: e2e, webnlg or dart; or plain, for text without a context
    seen: bool | None = None  # WebNLG: does its category occur in the training set?


class Source(NamedTuple):
    """A file, and how to read it: first as rows, and then each row as pairs."""

    url: str
    context_column: str = ""
    completion_column: str = ""
    tokenize_e2e: bool = True  # split the references of E2E's CSV into words, as in the original's text files
    use: str = "training"  # or "held out" or "inputs", where the usual columns do if the named ones are absent
    whole_chats: bool = False  # a chat is one pair, whose context is a Chat, and a system's text is a turn

    def pairs(self) -> Iterator[Pair]:
        return checked(self._read(), self.url)

    def _read(self) -> Iterator[Pair]:
        used = self.wanted().roles.values()
        for where, row in self.rows():
            yield from self.pairs_in(row, where)
            tables.unused(row, where, *used)

    def _names_columns(self) -> bool:
        """If the user names a column, the file is their own and no benchmark's."""
        return bool(self.context_column or self.completion_column)

    def _names_for(self, named: str, usual: Sequence[str]) -> Sequence[str]:
        if not named:
            return usual
        return [named] if self.use == "training" else [named, *usual]

    def _columns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The accepted names of the two columns."""
        context = self._names_for(self.context_column, CONTEXT_COLUMNS + INSTRUCTION)
        return context, self._names_for(self.completion_column, COMPLETION_COLUMNS)

    def _takes_usual_columns(self) -> bool:
        return self.use != "training" or not self._names_columns()

    def wanted(self) -> Wanted:
        """For the shared reader, which indexes, splits and describes the rows."""
        reader = RowReader(self._replace(url=""))
        _, completion = self._columns()
        context = self._names_for(self.context_column, CONTEXT_COLUMNS)
        roles = {"context": [name for name in context if name != self.completion_column]}
        if self.use == "inputs" or not self.context_column:
            roles["instruction"] = list(INSTRUCTION)
        if self.use == "inputs" or not self._names_columns():
            roles.update(chat=list(CHAT), text=list(TEXT))
        prompts = list(roles)
        if self.whole_chats:
            roles["system"] = list(SYSTEM)
        if self.use == "inputs":
            return Wanted({}, roles, any_of=prompts, reader=reader)
        roles.update(completion=list(completion), seen=["cate"], benchmark=["benchmark"])
        return Wanted({}, roles, key=["instruction", "context"], reader=reader)

    # Rows

    def rows(self) -> Iterator[tables.Row]:
        if self._takes_usual_columns() and not tables.has_records(self.url):
            first_line = next((line for _, line in text.read_lines(self.url) if line.strip()), "")
            if "||" in first_line:
                return self._rows_of_e2e_text()
            names = [name for column in self.wanted().roles.values() for name in column]
            if PLAIN_NAME.search(self.url) and not tables.find(re.split(r"[,;\t|]", first_line), names):
                return self._rows_of_lines()
        return self._rows_of_table()

    def _rows_of_table(self) -> Iterator[tables.Row]:
        context, completion = self._columns()
        either = CHAT + TEXT if self._takes_usual_columns() else ()
        needed = [[*context, *either]] if self.use == "inputs" else [[*context, *either], [*completion, *either]]
        for where, row in tables.read(self.url, *needed, lenient=self.use == "inputs"):
            may_be_triples = self._takes_usual_columns() and not tables.find(row, completion)
            if may_be_triples and ("entries" in row or "tripleset" in row):
                yield from map(_as_row, _from_triples(row, where))
            else:
                yield where, row

    def _rows_of_e2e_text(self) -> Iterator[tables.Row]:
        for number, line in text.read_lines(self.url):
            where = f"{self.url}, line {number}"
            if not line.replace("|", "").strip():
                continue
            parts = line.strip().split("||")
            problem = f"expected one || between context and reference, found {len(parts) - 1}"
            if len(parts) == 2:
                yield where, {"context": parts[0].strip(), "completion": parts[1].strip()}
            elif self.use == "inputs":
                yield where, BadRow(problem)
            else:
                raise UserError(f"{where}: {problem}")

    def _rows_of_lines(self) -> Iterator[tables.Row]:
        for number, line in text.read_lines(self.url):
            if line.strip():
                yield f"{self.url}, line {number}", {"context" if self.use == "inputs" else "text": line.strip()}

    # Pairs

    def pairs_in(self, row: dict[str, Any], where: str) -> list[Pair]:
        """One for most rows. Unless chats stay whole, each of the assistant's turns gives one."""
        turns = self._turns(row, where)
        if turns is not None:
            replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
            if not replies:
                raise UserError(f"{where}: the chat has no turn of the assistant; add one, or remove this row")
            if self.whole_chats and not conversations.asked_in(turns[: replies[-1]]):
                raise UserError(f"{where}: no turn of the user comes before the answer; add one, or remove this row")
            if self.whole_chats:
                return [Pair(where, Chat(turns[: replies[-1]]), turns[replies[-1]].text)]
            return [Pair(where, _transcript(turns[:number]), turns[number].text.strip()) for number in replies]
        if self._is_plain(row):
            return [Pair(where, "", _cell(row, TEXT, where) or "", "plain")]

        context = self._context(row, where)
        completion = _cell(row, self._columns()[1], where)
        if completion is None:
            raise UserError(f"{where}: context and completion must both be text; fill in or remove this row")
        if str(row.get("cate")).lower() in ("0", "1", "false", "true"):  # WebNLG, as the original's scripts convert it
            return [Pair(where, context, completion, "webnlg", seen=str(row["cate"]).lower() in ("1", "true"))]
        pair = self._converted(row, Pair(where, context, completion, "dart" if _is_dart(row) else "e2e"))
        return [pair._replace(context=self._with_system(row, pair.context, where))]

    def prompt_in(self, row: dict[str, Any], where: str) -> Any:
        """The context of a row that needs no completion. A chat's turns after its last question are left out."""
        turns = self._turns(row, where)
        if turns is not None:
            return self.context_of(conversations.asked_in(turns))
        if tables.find(row, TEXT) and not tables.find(row, self._columns()[0]):
            return _cell(row, TEXT, where)
        pair = self._converted(row, Pair(where, self._context(row, where), ""))
        return self._with_system(row, pair.context, where)

    def context_of(self, turns: Sequence[Turn]) -> Chat | str:
        return Chat(turns) if self.whole_chats else _transcript(turns)

    def _with_system(self, row: dict[str, Any], context: Any, where: str) -> Any:
        system = as_text(row.get(tables.find(row, SYSTEM) or ""), where) if self.whole_chats else ""
        has_both = system.strip() and isinstance(context, str)
        return Chat([Turn.of("system", system), Turn.of("user", context)]) if has_both else context

    def _is_plain(self, row: dict[str, Any]) -> bool:
        has_pair = any(tables.find(row, column) for column in self._columns())
        return self._takes_usual_columns() and not has_pair and bool(tables.find(row, TEXT))

    def _turns(self, row: dict[str, Any], where: str) -> list[Turn] | None:
        """Those of a column of messages, or of a context and a completion of which one is such. None for no chat."""
        context, completion = (row.get(tables.find(row, column) or "") for column in self._columns())
        chat = row.get(tables.find(row, CHAT) or "") if self._takes_usual_columns() else None
        if not (chat and tables.is_empty(completion)):
            if not (_is_chat(context) or _is_chat(completion)):
                return None
            chat = [*_as_chat(context, "user"), *_as_chat(completion, "assistant")]
        turns = conversations.turns_in(chat, where, row.get(tables.find(row, SYSTEM) or ""))
        if any(IMAGE in turn.parts for turn in turns):
            notes.add(where, "this recipe sees no images, so <image> is read as text")
        return turns

    def _context(self, row: dict[str, Any], where: str) -> Any:
        return _joined([_cell(row, column, where) for column in self._context_columns(row)])

    def _context_columns(self, row: dict[str, Any]) -> list[Sequence[str]]:
        """The columns that make up the context, in their order in it."""
        if self.context_column and (self.use == "training" or tables.find(row, [self.context_column])):
            return [[self.context_column]]
        columns: list[Sequence[str]] = [INSTRUCTION, CONTEXT_COLUMNS]
        completion = tables.find(row, self._columns()[1])  # --completion_column may name one of them
        present = [column for column in columns if tables.find(row, column) not in (None, completion)]
        if not present and tables.find(row, CONTEXT_COLUMNS + INSTRUCTION):
            raise UserError(f"{self.url}: {completion} cannot be the context too; give --context_column")
        return present or [CONTEXT_COLUMNS + INSTRUCTION]

    def _converted(self, row: dict[str, Any], pair: Pair) -> Pair:
        return self._from_e2e(pair) if not self._names_columns() and _is_e2e(row, pair) else pair

    def _from_e2e(self, pair: Pair) -> Pair:
        completion = pair.completion
        if self.tokenize_e2e:
            composed = unicodedata.normalize("NFC", completion)  # a loose accent would split its word
            completion = " ".join(E2E_WORD.findall(composed))
        return Pair(pair.where, _e2e_context(pair.context), completion)


@dataclass
class RowReader:
    """`Source.rows` for any file. The shared reader's cache goes by this object's repr."""

    source: Source

    def __call__(self, url: str) -> Iterator[tables.Row]:
        return self.source._replace(url=url).rows()


def checked(pairs: Iterable[Pair], url: str) -> Iterator[Pair]:
    """Refuses what is neither text nor token ids, and in the end says how many texts were empty."""
    count = 0
    blanks: Counter[str] = Counter()
    first_blank: dict[str, str] = {}
    for pair in pairs:
        is_text = isinstance(pair.context, (str, Chat)) and isinstance(pair.completion, str)
        are_ids = is_ids(pair.context) and is_ids(pair.completion) and pair.context
        if not is_text and not are_ids:
            raise UserError(f"{pair.where}: context and completion must both be text, or both lists of token ids")
        count += 1
        for role in ["completion"] if pair.benchmark == "plain" else ["context", "completion"]:
            if is_text and not str(getattr(pair, role)).strip():
                blanks[role] += 1
                first_blank.setdefault(role, pair.where)
        yield pair
    if not count:
        raise UserError(f"{url} has no rows")
    for role, where in first_blank.items():
        notes.add(where, f"{blanks[role]} of {count} rows have an empty {role}, such as {where.split(', ')[-1]}")


def kind_of(pair: Pair) -> str:
    """What --data_kind is if all pairs are like this one. A benchmark's is a record, described in one paragraph."""
    if pair.benchmark == "plain":
        return "plain"
    if not isinstance(pair.context, str):
        return "pairs" if isinstance(pair.context, Chat) else "auto"
    is_record = RECORD.fullmatch(pair.context) and "\n\n" not in pair.completion.strip()
    return "records" if is_record or pair.benchmark != "e2e" else "pairs"


def _cell(row: dict[str, Any], column: Sequence[str], where: str) -> Any:
    """A whole number is the text that a CSV would have for it."""
    name = tables.find(row, column)
    if not name:
        flags = "--context_column and --completion_column"
        raise UserError(f"{where}: no field {' or '.join(column)}; it has {some(list(row))}. Name yours with {flags}")
    value = row[name]
    return str(value) if type(value) is int else value


def _joined(cells: list[Any]) -> Any:
    """The template: an instruction, a blank line, and its input. Token ids pass as they are."""
    filled = [cell for cell in cells if cell not in (None, "")]
    if all(isinstance(cell, str) for cell in filled):
        return "\n\n".join(filled)
    return filled[0] if len(filled) == 1 else filled


def _transcript(turns: Sequence[Turn]) -> str:
    """A chat so far, as one context. A system's text opens the next turn, and a lone question stands as it is."""
    said = []
    preamble: list[str] = []
    for turn in turns:
        preamble.append(turn.text.strip())
        if turn.role != "system":
            said.append((turn.role.capitalize(), "\n".join(filter(None, preamble))))
            preamble = []
    if len(said) == 1:
        return said[0][1]
    return "\n\n".join(f"{speaker}: {text}" for speaker, text in said)


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell)


def _as_chat(cell: Any, role: str) -> list[Any]:
    if tables.is_empty(cell):
        return []
    return cell if _is_chat(cell) else [{"role": role, "content": cell}]


def _as_row(pair: Pair) -> tables.Row:
    """One of WebNLG's or DART's sentences."""
    mark = {"cate": pair.seen} if pair.benchmark == "webnlg" else {"benchmark": pair.benchmark}
    return pair.where, {"context": pair.context, "completion": pair.completion, **mark}


def _is_dart(row: dict[str, Any]) -> bool:
    return row.get("benchmark") == "dart"


def _is_e2e(row: dict[str, Any], pair: Pair) -> bool:
    """Whether the context is one of E2E's records. A user's `items[0]` has their form, but not their names."""
    is_text = isinstance(pair.context, str) and isinstance(pair.completion, str)
    if not is_text or not re.fullmatch(rf"{E2E_SLOT}(, *{E2E_SLOT})*", pair.context):
        return False
    return bool(tables.find(row, ["mr"])) or all(slot in E2E_SLOTS for slot, _ in re.findall(E2E_SLOT, pair.context))


def is_ids(value: Any) -> bool:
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
