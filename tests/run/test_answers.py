"""What --mode predict and embed, from_pretrained and exports do in every recipe, shown with a model that adds one."""

import csv
import dataclasses
import gzip
import json
import logging
import os
import shutil
import warnings

import fsspec
import pyarrow.parquet
import pytest
import torch
from answering import read
from PIL import Image
from safetensors.torch import load_file

from data.batching import sources
from data.console import say, world_size
from data.errors import Rejected, UserError
from data.formats.records import Wanted
from data.run import answers, exports, flags, outputs, predictor, writers
from data.run.fields import per_start, pretrained, shape, source

CPU = torch.device("cpu")
WANTED = Wanted({"number": ("number",)})


@dataclasses.dataclass
class Config:
    preset: "str" = ""
    config: "str" = per_start("")
    mode: "str" = per_start("predict")
    out_dir: "str" = per_start(flags.NO_FOLDER)
    init: "str" = per_start("")
    inputs: "str" = per_start("")
    output: "str" = per_start("")
    precision: "str" = per_start("fp32")
    tower: "str" = pretrained("")
    tokenizer: "str" = pretrained("someone/tokenizer")
    width: "int" = shape(1)
    train_data: "str" = source("")
    image_root: "str" = ""
    batch_size: "BatchSize" = 2  # noqa: F821
    beam: "int" = 1
    text: "list[str]" = per_start([])
    workers: "int" = 0


def number_in(record):
    if not str(record.values["number"]).isdigit():
        raise Rejected("bad_text", "not a number")
    return float(record.values["number"])


def answerer(cfg, bias=1.0, embeds=False, calls=None, dies_at=None):
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([bias])})

    def answer(batch):
        if dies_at in batch:
            raise KeyboardInterrupt
        if calls is not None:
            calls.extend(batch.tolist())
        sums = model(batch[:, None])
        return sums.expand(-1, 3) if embeds else [{"prediction": int(value)} for value in sums]

    return answers.Answerer(number_in, answer, cfg.batch_size, model, WANTED, torch.tensor)


def here(work):
    return work()


def command(output="out.jsonl", settings=None, **model):
    mode = "embed" if model.get("embeds") else "predict"
    cfg = Config(**{"mode": mode, "inputs": "in.csv", "output": output, **(settings or {})})
    inputs = answers.open_inputs(cfg, WANTED, here)
    getattr(answers, mode)(cfg, inputs, answerer(cfg, dies_at=model.pop("dies_at", -1), **model), CPU, list, here)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(outputs, "LEAST_WAIT", 0)
    monkeypatch.setattr(outputs, "LOST_SHARE", 0)
    (tmp_path / "in.csv").write_text("number,error\n1,a\nx,b\n3,c\n,d\n5,e\n6,f\n7,g\n")
    return tmp_path


ROWS = [
    {"number": "1", "input_error": "a", "prediction": 2},
    {"number": "x", "input_error": "b", "error": "in.csv, line 3: not a number"},
    {"number": "3", "input_error": "c", "prediction": 4},
    {"number": "", "input_error": "d", "error": "in.csv, line 5: no number"},
    *({"number": str(n), "input_error": letter, "prediction": n + 1} for n, letter in zip((5, 6, 7), "efg")),
]


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"batch_size": 3, "workers": 1}, {"batch_size": 99}])
def test_one_row_for_each_input_in_order(settings, capsys):
    command(settings=settings)
    assert read("out.jsonl") == ROWS
    assert "2 of 7 inputs have an `error`" in capsys.readouterr().out
    assert sorted(os.listdir()) == [".out.jsonl.json", "cache", "in.csv", "out.jsonl"]


def test_every_format_has_the_same_rows(folder):
    for name in ("out.csv", "out.tsv", "out.parquet", "out.jsonl.gz"):
        command(name)
    filled = [{"prediction": None, "error": None, **row} for row in ROWS]
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == filled
    assert list(map(json.loads, gzip.decompress((folder / "out.jsonl.gz").read_bytes()).splitlines())) == ROWS
    as_text = [{name: "" if value is None else str(value) for name, value in row.items()} for row in filled]
    for name, delimiter in [("out.csv", ","), ("out.tsv", "\t")]:
        assert list(csv.DictReader((folder / name).read_text().splitlines(), delimiter=delimiter)) == as_text


def test_text_stays_text_in_a_spreadsheet(folder):
    texts = ["=1+1", " @SUM(A1)", "-x", "+49 30", "-3.5", 'é, "a"\nb']
    writers.write_rows("out.csv", lambda: iter({"=name": text, "scores": {"a": 1}} for text in texts))
    assert (folder / "out.csv").read_bytes().startswith("\ufeff'=name,scores".encode())
    with open("out.csv", newline="", encoding="utf-8-sig") as file:
        _, *written = csv.reader(file)
    assert written == [[text, '{"a": 1}'] for text in [*(f"'{text}" for text in texts[:4]), *texts[4:]]]


def test_columns_that_change_their_type_or_come_late(monkeypatch):
    monkeypatch.setattr(writers, "GROUP_ROWS", 1)
    rows = [{"a": 1, "b": 1, "c": [], "d": {}}, {"a": 0.5, "b": "x\u2028\udc80", "c": [{"box": [1]}], "e": True}]
    writers.write_rows("out.parquet", lambda: map(dict, rows))
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == [
        {"a": 1.0, "b": "1", "c": [], "d": "{}", "e": None},
        {"a": 0.5, "b": "x\u2028\\udc80", "c": [{"box": [1]}], "d": None, "e": True},
    ]
    writers.write_rows("out.jsonl", lambda: iter(rows))
    assert read("out.jsonl") == rows


@pytest.mark.parametrize("output", ["out.csv", "memory://answers/out.csv"])
def test_a_stopped_command_goes_on_with_any_batch_size_and_then_is_done(folder, output, capsys):
    command("whole.csv")
    with pytest.raises(KeyboardInterrupt):
        command(output, dies_at=6)
    with pytest.raises(UserError, match="unfinished work of a command with other weights"):
        command(output, bias=2.0)
    calls = []
    command(output, {"batch_size": 5}, calls=calls)
    assert calls == [5, 6, 7]
    with fsspec.open(output) as file:
        assert file.read() == (folder / "whole.csv").read_bytes()
    command(output, calls=calls)
    assert calls == [5, 6, 7] and "is already done" in capsys.readouterr().out


def test_another_commands_output_is_not_overwritten(folder):
    command()
    with pytest.raises(UserError, match="--output: out.jsonl was written by a command with other weights"):
        command(bias=2.0)
    with pytest.raises(UserError, match="other --beam"):
        command(settings={"beam": 2})
    (folder / "in.csv").write_text("number\n8\n")
    with pytest.raises(UserError, match="other inputs"):
        command()
    assert read("out.jsonl") == ROWS
    for name in ("out.jsonl", "mine.jsonl", "in.csv"):
        (folder / name).write_text("number\n9\n")
        with pytest.raises(UserError, match=f"{name} exists, and is not this command's"):
            command(name)
    (folder / "out.jsonl").unlink()
    command()
    assert read("out.jsonl") == [{"number": "9", "prediction": 10}]


def test_what_comes_in_the_way_meanwhile_is_neither_overwritten_nor_mixed_in(folder):
    with pytest.raises(KeyboardInterrupt):
        command(dies_at=6)
    (folder / "out.jsonl").write_text("mine")
    with pytest.raises(UserError, match="is not this command's"):
        command()

    (folder / "out.csv.partial").mkdir()
    (folder / "out.csv.partial" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="out.csv.partial is needed"):
        command("out.csv")

    first, second = (outputs.Output("shared.jsonl", {"weights": number}) for number in (1, 2))
    assert first.begin() == second.begin() == 0
    with pytest.raises(UserError, match="taken over by another command"):
        first.add([{"prediction": 1}])
    second.add([{"prediction": 2}])
    second.add([{"prediction": 3}])
    next(folder.glob("shared.jsonl.partial/*1-*2.jsonl")).unlink()
    with pytest.raises(UserError, match="are gone"):
        second.finish()


@pytest.mark.parametrize("function", ["outputs.record_of", "outputs.Output.discard"])
def test_a_kill_while_the_file_is_put_together_loses_nothing(folder, function):
    with pytest.raises(KeyboardInterrupt):
        command(dies_at=6)

    def die(*_):
        if (folder / "out.jsonl").exists():
            raise KeyboardInterrupt
        return "no record"

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"data.run.{function}", die)
        command()
    calls = []
    command(calls=calls)
    assert read("out.jsonl") == ROWS and not calls and not (folder / "out.jsonl.partial").exists()


def test_the_default_output_is_the_first_that_is_free_or_its_own():
    for bias in (1.0, 2.0, 1.0):
        command("", bias=bias)
    command("", {"out_dir": "run"})
    assert [read(name)[0]["prediction"] for name in ("predictions.jsonl", "predictions-2.jsonl")] == [2, 3]
    assert not os.path.exists("predictions-3.jsonl") and read("run/predictions.jsonl") == ROWS


@pytest.mark.parametrize(
    ("output", "embeds", "words"),
    [("cache", False, "not a file"), ("a.xlsx", False, r"\.csv"), ("a.npy", True, r"\.safetensors")],
)
def test_an_impossible_output_is_refused(folder, output, embeds, words):
    (folder / "cache").mkdir()
    with pytest.raises(UserError, match=f"--output: .*{words}"):
        command(output, embeds=embeds)


def test_if_no_input_can_be_used_nothing_is_left_in_the_way(folder):
    (folder / "in.csv").write_text("number\nx\ny\n")
    with pytest.raises(UserError, match="none of the 2 inputs can be used; the first is in.csv, line 2"):
        command()
    assert sorted(os.listdir()) == ["cache", "in.csv"]


VECTORS = torch.tensor([2.0, 0, 4, 0, 6, 7, 8])[:, None].expand(-1, 3)


def test_embeddings_have_a_row_for_each_input():
    with pytest.raises(KeyboardInterrupt):
        command("out.safetensors", embeds=True, dies_at=6)
    command("out.safetensors", embeds=True)
    assert torch.equal(load_file("out.safetensors")["embeddings"], VECTORS)
    assert read("out.inputs.jsonl") == list(map(writers.without_vector, ROWS))


def test_embeddings_are_reused_until_the_inputs_or_the_weights_change(folder):
    cfg, calls = Config(inputs="in.csv"), []

    def search(**model):
        inputs = sources.open_inputs(cfg, WANTED, here)
        return answers.embeddings(cfg, inputs, answerer(cfg, embeds=True, calls=calls, dies_at=-1, **model), CPU)

    assert torch.equal(search().vectors, VECTORS)
    cfg.text = ["another query"]
    assert torch.equal(search().vectors, VECTORS) and len(calls) == 5
    next(folder.glob("cache/embeddings-1/*.safetensors")).unlink()
    assert search().rows == list(map(writers.without_vector, ROWS)) and len(calls) == 10
    assert search(bias=2.0).vectors[0, 0] == 3
    (folder / "in.csv").write_text("number\n8\n")
    assert search().vectors.tolist() == [[9, 9, 9]]


# From Python


def parse_config(argv):
    return flags.resolve_config(Config, {}, flags.parse_flags(Config, {}, {}, argv, ""), "toy")


def from_pretrained(path, device="auto", **settings):
    with predictor.loading(path, device, settings, parse_config) as (cfg, place):
        say("loading")
        warnings.warn("a library's warning", stacklevel=1)
        logging.getLogger("library").error("a library's message")
        torch.manual_seed(0)
        assert world_size() == 1
        return predictor.Predictor(cfg, place, answerer(cfg, dies_at=-1), answerer(cfg, embeds=True, dies_at=-1))


def test_python_gets_the_same_rows_and_notices_nothing_else(folder, monkeypatch, capfd, caplog, recwarn):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    torch.manual_seed(5)
    random_state = torch.get_rng_state()
    model = from_pretrained("run", beam=3, text=["a", "b"])
    assert (model.config.beam, model.config.text) == (3, ["a", "b"])
    assert model.predict("in.csv") == model.predict(folder.joinpath("in.csv").relative_to(folder)) == ROWS
    assert model.predict(["4", {"number": 5, "id": 1}, {"id": 2}]) == [
        {"number": "4", "prediction": 5},
        {"number": 5, "id": 1, "prediction": 6},
        {"id": 2, "error": "item 3: no number"},
    ]
    assert model.predict("4") == model.predict({"number": "4"}) == model.predict(iter(["4"]))
    assert model.predict([]) == []
    assert model.embed(["1", "3"]).tolist() == [[2] * 3, [4] * 3]
    assert capfd.readouterr() == ("", "") and not caplog.records and not recwarn.list
    assert torch.equal(torch.get_rng_state(), random_state) and not logging.root.manager.disable
    assert sorted(os.listdir()) == ["cache", "in.csv"]


def test_python_gets_exceptions_and_no_exit():
    model = from_pretrained("run")
    for call, words in [
        (lambda: model.embed(["1", "x"]), "item 2: not a number"),
        (lambda: model.predict("typo.csv"), "typo.csv does not exist"),
        (lambda: from_pretrained("run", "tpu"), "tpu is not available"),
        (lambda: from_pretrained("run", baem=2), "did you mean --beam"),
        (lambda: from_pretrained("run", help=True), "help"),
    ]:
        with pytest.raises(UserError, match=words):
            call()


def test_images_come_as_paths_or_objects(folder):
    Image.new("RGB", (3, 2)).save("a.png")
    (folder / "broken.png").write_text("no picture")
    sizes = answers.Answerer(
        lambda record: record.image().width,
        lambda widths: [{"prediction": width} for width in widths],
        2,
        torch.nn.Identity(),
        sources.IMAGES,
    )
    model = predictor.Predictor(Config(), CPU, sizes)
    rows = model.predict(["a.png", "broken.png", Image.new("L", (5, 1)), "gone.png", (folder / "a.png").read_bytes()])
    assert [row.get("prediction") for row in rows] == [3, None, 5, None, 3]
    assert "broken.png" in rows[1]["error"] and "gone.png" in rows[3]["error"] and json.dumps(rows)
    assert [row["image"] for row in model.predict(folder)] == [f"{folder}/a.png", f"{folder}/broken.png"]


# Exports


@pytest.fixture
def export(folder):
    (folder / "cache" / "tower").mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "tf_model.h5"):
        (folder / "cache" / "tower" / name).write_text(name)
    cfg = Config(tower=f"{folder}/cache/tower", width=7, beam=4, train_data="secret.csv", image_root="photos")
    exports.write("export", cfg, "model.pt", "A toy.", step=3, labels=["cat", "dog"], prompt_format="Q: {question}")
    shutil.rmtree(folder / "cache")
    return shutil.move("export", folder / "moved")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_moved_export_brings_its_flags_and_its_local_parts(export, is_remote):
    path = str(export)
    if is_remote:
        path = "memory://exports/toy"
        fsspec.filesystem("memory").put(str(export), path, recursive=True)
    cfg = parse_config(["--mode", "predict", "--init", path])
    assert (cfg.width, cfg.beam, cfg.tokenizer, cfg.train_data, cfg.image_root) == (7, 4, "someone/tokenizer", "", "")
    assert {"config.json", "model.safetensors"} == set(os.listdir(cfg.tower))
    assert exports.weights_in(path) == f"{path}/model.pt" and exports.weights_in("other.pt") == "other.pt"
    trained_on = parse_config(["--mode", "train", "--init", path])
    assert (trained_on.width, trained_on.tower, trained_on.beam) == (7, cfg.tower, 1)


def test_an_export_has_a_model_card_and_is_no_run(export):
    card = (export / "README.md").read_text()
    assert all(words in card for words in ["# A toy", "cat, dog", "Q: {question}", "`someone/tokenizer`"])
    with pytest.raises(UserError, match="is an export; give it to --init"):
        parse_config(["--out_dir", str(export)])
    about = json.loads((export / exports.ABOUT).read_text())
    (export / exports.ABOUT).write_text(json.dumps({**about, "script": "train_other", "flags": {"depth": 1}}))
    with pytest.raises(UserError, match="another recipe; use train_other.py"):
        from_pretrained(export)


def test_a_repeated_text_adds_to_the_list():
    assert parse_config(["--mode", "predict", "--init", "run", "--text", "a", "b", "--text", "c"]).text == list("abc")
