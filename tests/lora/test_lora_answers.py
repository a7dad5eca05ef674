"""LoRA from a user's own table to answers in a file or in Python, and its exports."""

import csv
import json
import shutil
import signal
from statistics import fmean

import answering
import pyarrow.parquet
import pytest
import torch
import transformers
from harness import RECIPES, Job, column, demo, evaluation, fixture

import train_lora_gpt2 as lora
from data import scores
from data.errors import UserError
from data.lora import batches, encoders
from data.lora.demo import DEMO, write_demo

RECIPE = RECIPES["lora"]


@pytest.fixture(scope="module", autouse=True)
def world():
    if not DEMO.exists():
        write_demo()


def main(*words):
    lora.main([*map(str, words), "--device", "cpu"])


def train(out_dir, *words):
    main("--preset", "demo", *RECIPE.flags.split(), "--steps", 2, "--log_every", 1, "--out_dir", out_dir, *words)


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records(count=40, names=("mr", "ref")):
    return [dict(zip(names, (f"name[N{n // 2}], area[river]", f"N{n // 2}, it's {n}."))) for n in range(count)]


# Reading


def test_csv_json_lines_and_parquet_give_the_same_run(tmp_path, capsys):
    runs = [tmp_path / suffix for suffix in ("csv", "jsonl", "parquet")]
    for run in runs:
        train(run, "--train_data", write(tmp_path / f"rows.{run.name}", records()), "--val_fraction", 0.3)
    assert column(runs[0]) == column(runs[1]) == column(runs[2])
    assert evaluation(runs[0]) == evaluation(runs[1]) == evaluation(runs[2])
    said = capsys.readouterr().out
    assert "context = mr, completion = ref" in said and "by --val_fraction 0.3" in said
    assert "| area : river<|endoftext|>[[ N" in said and " .<|endoftext|>]]" in said

    cfg = lora.parse_config(["--mode", "eval", "--out_dir", str(runs[0])])
    training, held_out, _ = batches.open_sides(cfg, training=True)
    prompts = [{pair.context for pair in side.pairs()} for side in (training, held_out)]
    assert all(prompts) and not prompts[0] & prompts[1] and len(prompts[0] | prompts[1]) == 20


@pytest.mark.golden
def test_e2es_own_csv_trains_with_a_held_out_share(tmp_path):
    train(tmp_path, "--train_data", fixture("data", "e2e", "devset_head.csv"), "--val_fraction", 0.2, "--seq_len", 128)
    assert {"loss", "bleu"} <= set(evaluation(tmp_path))


def test_splits_named_columns_and_other_held_out_data(tmp_path):
    rows = [{**row, "split": ("train", "dev", "test")[n % 3]} for n, row in enumerate(records(names="QA"))]
    table = write(tmp_path / "rows.csv", rows)
    run = tmp_path / "run"
    train(run, "--train_data", table, "--val_split", "dev", "--context_column", "q", "--completion_column", "a")
    on_dev = evaluation(run)
    main("--mode", "eval", "--out_dir", run, "--val_split", "test")
    on_test = evaluation(run)
    assert on_test["loss"] != on_dev["loss"]
    other = write(tmp_path / "other.jsonl", [{"prompt": row["Q"], "response": row["A"]} for row in rows[2::3]])
    main("--mode", "eval", "--out_dir", run, "--val_data", other)
    assert evaluation(run) == on_test

    model = lora.from_pretrained(run)
    by_name, usual, bare = model.predict([{"Q": rows[0]["Q"]}, {"prompt": rows[0]["Q"]}, rows[0]["Q"]])
    assert by_name["prediction"] == usual["prediction"] == bare["prediction"]


def test_a_model_of_plain_text_continues_its_prompts(tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"red circle {n}\n" for n in range(30)))
    train(tmp_path / "run", "--train_data", tmp_path / "book.txt", "--val_fraction", 0.3)
    assert "bleu" not in evaluation(tmp_path / "run")
    model = lora.from_pretrained(tmp_path / "run")
    encoder = encoders.encoder_for(model.config)
    prompt = [encoder.end, *encoder.tokenizer(" red circle")["input_ids"]]
    (ids,) = lora.generate_all(model.model, [prompt], model.config, model.device)
    assert model.predict("red circle") == [{"context": "red circle", "prediction": encoder.decode(ids).strip()}]


def test_each_stop_token_counts_when_the_flag_is_repeated(tmp_path):
    cfg = lora.parse_config(f"--preset demo --out_dir {tmp_path} --eos_token_id 5 --eos_token_id 7 8".split())
    assert cfg.eos_token_id == [5, 7, 8]


# Answers


@pytest.fixture
def prompts(tmp_path):
    rows = [
        *({"id": n, "context": f"top : red circle | number : {n * 'x '}"} for n in range(9)),
        {"id": 9, "context": " "},
        {
            "messages": [
                {"role": "user", "content": "top : red circle | number :"},
                {"role": "assistant", "content": "x"},
            ]
        },
        {"context": [1, 99999]},
        {"context": "red " * 99},
    ]
    path = write(tmp_path / "prompts.jsonl", rows)
    path.write_text(path.read_text() + "{broken\n")
    return path


def test_an_export_stands_alone(unbroken, prompts, tmp_path):
    rows = answering.assert_stands_alone(RECIPE, unbroken(RECIPE), prompts, tmp_path, "--batch_size 1")
    assert [number for number, row in enumerate(rows) if "error" in row] == [9, 11, 13]
    assert "line 12" in rows[11]["error"] and "99999" in rows[11]["error"]
    assert rows[12]["cut_tokens"] > 0 and [row["id"] for row in rows[:10]] == list(range(10))


def test_a_fully_tuned_model_stands_alone_too(unbroken, prompts, tmp_path):
    answering.assert_stands_alone(RECIPE, unbroken(RECIPE, "--lora_dim 0"), prompts, tmp_path)


def test_a_killed_predict_ends_with_the_same_file(unbroken, prompts, tmp_path):
    answering.assert_survives_a_kill(RECIPE, unbroken(RECIPE), prompts, tmp_path, "--batch_size 1")


def test_scores_of_predictions_equal_those_of_eval(tmp_path):
    table = tmp_path / "valid.txt"
    table.write_text("".join((DEMO / "valid.txt").read_text().splitlines(True)[:24]))
    train(tmp_path, "--steps", 40, "--val_data", table, "--eval_samples", 0, "--eval_len", 12)
    main("--mode", "predict", "--out_dir", tmp_path, "--inputs", table)
    rows = answering.read(tmp_path / "predictions.jsonl")
    guesses = {row["context"]: row["prediction"] for row in rows}
    truths = [[row["completion"] for row in rows if row["context"] == context] for context in guesses]
    texts = list(guesses.values())
    ours = {"rouge_l": scores.rouge_l(texts, truths), "cider": fmean(scores.cider(texts, truths))}
    ours.update(bleu=scores.bleu(texts, truths, "e2e"), nist=scores.nist(texts, truths))
    assert ours == {name: evaluation(tmp_path)[name] for name in ours} and ours["rouge_l"] > 0


def test_predict_leaves_no_run_folder_and_python_leaves_no_trace(unbroken, prompts, tmp_path, monkeypatch, capfd):
    run = unbroken(RECIPE)
    monkeypatch.chdir(tmp_path)
    main("--mode", "predict", "--init", run, "--inputs", prompts)
    assert "no effect" not in capfd.readouterr().out

    def global_state():
        verbosity = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
        return verbosity, signal.getsignal(signal.SIGTERM), torch.get_rng_state().tolist()

    transformers.logging.set_verbosity_warning()
    transformers.logging.enable_progress_bar()
    torch.manual_seed(1)
    before = global_state()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert lora.from_pretrained(run, "cpu").predict(prompts) == answering.read("predictions.jsonl")
    assert capfd.readouterr() == ("", "") and global_state() == before
    with pytest.raises(UserError, match="nowhere does not exist"):
        lora.from_pretrained("nowhere")
    assert not (tmp_path / "runs").exists()


# Exports


@pytest.fixture(scope="module")
def export(unbroken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    main("--mode", "export", "--init", unbroken(RECIPE), "--out_dir", folder)
    return shutil.move(folder / "export", folder / "moved")


def test_transformers_pipeline_gives_our_greedy_text(export):
    model = lora.from_pretrained(export, "cpu", beam=1, no_repeat_ngram_size=0)
    generate = transformers.pipeline("text-generation", str(export / "merged"), device="cpu")
    roles = ["system", "user", "assistant", "user"]
    turns = [{"role": role, "content": f"top : red circle {number}"} for number, role in enumerate(roles)]
    for messages in (turns, turns[1:], turns[:2], turns[1:2]):
        (row,) = model.predict({"messages": messages})
        ids = model.answerer.read(model.open({"messages": messages}, model.answerer.wanted)[0])
        assert generate.tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"] == ids
        if "cut_tokens" not in row:
            assert generate(messages, return_full_text=False)[0]["generated_text"].strip() == row["prediction"]


def test_the_originals_file_has_the_base_and_the_unmerged_adapter(export, unbroken):
    state = torch.load(export / "model.pt")["model_state_dict"]
    ours = lora.from_pretrained(unbroken(RECIPE), "cpu").model.state_dict()
    torch.testing.assert_close(state, {f"module.transformer.{name}": ours[name] for name in ours}, rtol=0, atol=0)


def test_an_export_is_evaluated_and_trained_on_without_further_flags(export, unbroken, tmp_path):
    main("--mode", "eval", "--init", export, "--val_data", DEMO / "valid.txt", "--out_dir", tmp_path / "eval")
    assert evaluation(tmp_path / "eval")["loss"] == evaluation(unbroken(RECIPE))["loss"]
    flags = ["--train_data", DEMO / "train.txt", "--steps", 1, "--seq_len", 64]
    for name, init in [("a", export), ("b", unbroken(RECIPE))]:
        Job(RECIPE.module, "--init", init, *flags, "--out_dir", tmp_path / name).succeeds()
    assert column(tmp_path / "a") == column(tmp_path / "b")
    demo(RECIPE, export).refuses("is an export", "--init")
