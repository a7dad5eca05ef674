"""All of a user's text reaches the model and the scorer, or the run says which does not."""

import json
import shutil
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from data import shapes
from data.batching import turns
from data.errors import UserError
from data.formats import notes
from data.lora import batches, encoders, evals, samples
from data.lora.samples import Pair, Source


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shapes.write_tokenizer(folder)
    return str(folder)


@pytest.fixture
def encoder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / "cache"))
    return batches.Encoder(model)


@pytest.fixture
def source(tmp_path):
    def write(rows, *columns):
        (tmp_path / "rows").write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return Source(str(tmp_path / "rows"), *columns)

    return write


def texts(source):
    return [(pair.context, pair.completion) for pair in source.pairs()]


def test_instruction_and_input_both_reach_the_prompt(source, capsys):
    rows = [
        {"instruction": "Add.", "input": "1 and 2", "output": 3},
        {"instruction": "Greet.", "input": None, "output": "Hi"},
        {"instruction": "Greet.", "output": "Hi"},
        {"instruction": "Who?", "context": "Ann came.", "response": "Ann", "category": "qa"},
    ]
    assert texts(source(rows)) == [("Add.\n\n1 and 2", "3"), *[("Greet.", "Hi")] * 2, ("Who?\n\nAnn came.", "Ann")]
    (said,) = capsys.readouterr().out.splitlines()
    assert "not used: category" in said
    assert texts(source(rows[:1], "input")) == [("1 and 2", "3")]
    assert "not used: instruction" in capsys.readouterr().out
    assert texts(source("Output;Instruction\nHi;Greet.\n")) == [("Greet.", "Hi")]


def test_code_is_not_taken_for_an_e2e_record(source):
    assert texts(source('input,output\nitems[0],"It\'s first.\n\nYes."\n')) == [("items[0]", "It's first.\n\nYes.")]


def chat(*said):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(said)]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": chat("a", "b", "c", "d")}],
        [{"conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate("abcd")]}],
        [{"prompt": chat("a", "b", "c"), "completion": "d"}],
        [{"prompt": "a", "completion": chat("a", "b", "c", "d")[1:]}],
        'messages\n"' + json.dumps(chat("a", "b", "c", "d")).replace('"', '""') + '"',
    ],
)
def test_of_a_chat_each_of_the_assistants_turns_is_learnt(source, rows):
    assert texts(source(rows)) == [("a", "b"), ("User: a\n\nAssistant: b\n\nUser: c", "d")]


def test_a_chat_without_an_answer_is_refused(source):
    with pytest.raises(UserError, match="line 1: the chat has no turn of the assistant"):
        texts(source([{"messages": chat("a")}]))


def test_plain_text_is_all_target(source, encoder, tmp_path):
    (tmp_path / "book.txt").write_text("One, two.\n\nThree.\n")
    for file in (Source(str(tmp_path / "book.txt")), source([{"text": "One, two."}, {"text": "Three."}])):
        table = batches.Table(file, encoder)
        ids, context, _ = table.row(0)
        assert (table.count, table.kind, context, encoder.decode(ids[1:].tolist())) == (2, "plain", 1, " One, two.")
    assert encoder.prompt("One, two.", "plain") == ids[:-1].tolist()


def test_remarks_are_repeated_when_the_cache_is_found(source, encoder, capsys):
    file = source("input,output,note\na,b,\n,b,\na,,late\na,,\n")
    for _ in range(2):
        notes.on(file.url).clear()
        batches.Table(file, encoder)
        said = capsys.readouterr().out
        assert "1 of 4 rows have an empty context, such as line 3" in said
        assert "2 of 4 rows have an empty completion, such as line 4" in said and said.count("not used: note") == 1


def test_rows_of_parquet_parts_know_their_part(tmp_path, encoder):
    for number in range(2):
        part = pyarrow.table({"input": ["a", "b"], "output": ["c", "d"]})
        pyarrow.parquet.write_table(part, tmp_path / f"{number}.parquet")
    table = batches.Table(Source(str(tmp_path)), encoder)
    places = [f"{tmp_path}/{part}.parquet, row {row}" for part in (0, 1) for row in (1, 2)]
    assert [table.row(number)[2] for number in range(table.count)] == places


def test_the_cache_follows_tokenizer_and_code(source, encoder, model, tmp_path, monkeypatch):
    from tokenizers.normalizers import Lowercase

    file = source("a||b\n" * 20 + "Zebra||b\n")  # the first rows do not show the changes
    first = batches.Table(file, encoder)
    assert batches.Table(file, batches.Encoder(model)).folder == first.folder
    added, lowered = batches.Encoder(model), batches.Encoder(model)
    added.tokenizer.add_tokens(["Zebra"])
    lowered.tokenizer.backend_tokenizer.normalizer = Lowercase()
    assert len({first.fingerprint, *(batches.Table(file, other).fingerprint for other in (added, lowered))}) == 3

    for module in (samples, batches, encoders, turns):
        before = batches.Table(file, encoder).folder
        copy = shutil.copy(module.__file__, tmp_path)
        with open(copy, "a") as code:
            code.write("# an edit\n")
        monkeypatch.setattr(sys.modules[module.__name__], "__file__", copy)
        after = batches.Table(file, encoder)
        assert after.folder != before and after.fingerprint == first.fingerprint


def test_a_tokenizer_without_an_end_token_is_refused(source, encoder):
    encoder.tokenizer.eos_token = None
    with pytest.raises(UserError, match="--model_card.*no end token"):
        batches.Table(source("a||b"), encoder)
    assert batches.Table(source([{"context": [1], "completion": [2]}]), encoder).count == 1


def test_a_huge_text_keeps_its_start_and_its_end(encoder, monkeypatch):
    pair = Pair("", "start " + "red " * 500 + "end", "")
    ((whole, _),) = encoder.encode([pair])
    monkeypatch.setattr(turns, "MAX_TEXT", 400)
    ((cut, _),) = encoder.encode([pair])
    assert len(cut) < len(whole) / 4 and cut[:20] == whole[:20] and cut[-20:] == whole[-20:]


def references_of(*rows, stops=()):
    pairs = [Pair(f"rows, line {number}", *row) for number, row in enumerate(rows, 1)]
    return evals.References(pairs, [[number] for number in range(len(pairs))], "e2e", 4, False, False, stops)


@pytest.mark.parametrize(
    ("context", "reference", "prediction", "scored"),
    [
        ("Why?", "a b\n\nc <|endoftext|> d", "a b\n\nc", ("a b c", "a b c <|endoftext|> d")),
        ("Why?", "a b", "a b\n\nwrong", ("a b wrong", "a b")),
        ("name : Mill", "a b\n\nc", "a b\n\nc", ("a b c", "a b c")),
        ("name : Mill | area : river", "a b", "a b\n\nignored", ("a b", "a b")),
    ],
)
def test_only_benchmarks_end_at_a_blank_line(tmp_path, encoder, context, reference, prediction, scored):
    ((_, ids),) = encoder.encode([Pair("", "", prediction)])
    references_of((context, reference)).score([ids], encoder, str(tmp_path / "guess"), str(tmp_path / "truth"))
    assert tuple((tmp_path / name).read_text().strip() for name in ("guess", "truth")) == scored


def test_padding_after_a_stop_is_not_text():
    encoder = SimpleNamespace(decode=lambda ids: "".join("!a.\n"[i] for i in ids))
    guesses, _ = references_of(("Why?", "a"), stops=[2]).texts([[1, 3, 0, 0], [1, 2, 0, 0], [1, 1, 1, 0]], encoder)
    assert guesses == ["a", "a.", "aaa!"]


def test_what_generation_cannot_reach_is_counted_and_named(encoder, capsys):
    stops = encoder.tokenizer("\n")["input_ids"]
    references = references_of(("a", "b"), ("red " * 40, "b"), ("c", "red " * 40), ("d", "b\nc d"), stops=stops)
    assert evals.check_reach(references, encoder, SimpleNamespace(seq_len=32, eval_len=16)) == {"cut_prompts": 1}
    said = capsys.readouterr().out
    assert "1 of 4 prompts are cut to their last 16 tokens, such as rows, line 2" in said
    assert "--eval_len 16, such as rows, line 3" in said and "--eos_token_id, such as rows, line 4" in said
