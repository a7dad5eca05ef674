"""Flags, wrong input, modes and the run's folder, for every recipe."""

import dataclasses
import importlib
import json
import re
import shutil
import struct
import subprocess
import sys

import pytest
from harness import ROOT, Job, column, demo, evaluation, rows
from PIL import Image

from data.run import fields


def config(recipe, *argv):
    return importlib.import_module(recipe.module).parse_config(list(map(str, argv)))


def test_help_documents_every_field_and_imports_nothing_heavy(recipe):
    command = [sys.executable, "-X", "importtime", ROOT / f"{recipe.module}.py", "--help_all"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in imported and not imported & {"transformers", "open_clip", "timm", "wandb", "matplotlib"}
    module = importlib.import_module(recipe.module)
    comments = {name: comment.help for name, comment in fields.comments(module.Config).items()}
    for field in dataclasses.fields(module.Config):
        assert f"--{field.name} " in result.stdout and comments.get(field.name), field.name


def test_the_short_help_has_the_common_flags_in_groups_and_three_commands(recipe):
    output = Job(recipe.module, "--help").succeeds().output
    shown = [line.split()[0] for line in output.splitlines() if line.startswith("  --")]
    assert 20 <= len(shown) <= 45 and {"--out_dir", "--steps", "--lr", recipe.data_flag} <= set(shown)
    assert "\nHardware:\n" in output and "--help_all" in output
    assert len(re.findall(rf"^    .*{recipe.module}\.py", output, re.MULTILINE)) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--stepz 3", ["--stepz", "did you mean --steps"]),
        ("--ste 3", ["--ste is not a flag"]),
        ("--steps many", ["--steps", "whole number"]),
        ("--steps 0", ["--steps", "at least 1"]),
        ("--steps", ["--steps", "expected one argument"]),
        ("--lr nan", ["--lr", "number"]),
        ("--preset dmeo", ["--preset", "demo"]),
        ("--precision fp8", ["--precision", "bf16"]),
        ("--compile=maybe", ["--compile", "true or false"]),
        ("--device tpu", ["--device tpu", "cpu"]),
        ("--config /no/such.yaml", ["--config", "/no/such.yaml does not exist"]),
        ("--init /no/such.pt", ["--init", "/no/such.pt does not exist"]),
        ("--mode eval", ["needs weights", "--init"]),
        ("--out_dir nosuch://bucket", ["nosuch://bucket"]),
        ("--out_dir /dev/null/run", ["/dev/null/run"]),
        ("DATA /no/such/file", ["DATA", "/no/such/file does not exist"]),
    ],
)
def test_wrong_input_gets_a_short_error(recipe, tmp_path, flags, words):
    job = demo(recipe, tmp_path / "run", flags.replace("DATA", recipe.data_flag))
    job.refuses(*(word.replace("DATA", recipe.data_flag) for word in words))
    assert not (tmp_path / "run").exists()


def test_global_batch_must_divide_among_the_ranks(recipe, tmp_path):
    demo(recipe, tmp_path, "--global_batch 5", ranks=2).refuses("--global_batch 5", "2 ranks")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("lr: 1\nstpes: 3\n", ["stpes", "did you mean steps"]),
        ("lr: 1\nsteps: [3\n", ["line 3"]),
        ("- a\n", ["flag: value"]),
    ],
)
def test_wrong_yaml_names_the_file(recipe, tmp_path, content, words):
    (tmp_path / "my.yaml").write_text(content)
    demo(recipe, tmp_path, f"--config {tmp_path / 'my.yaml'}").refuses("my.yaml", *words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_precedence_of_preset_yaml_and_flags(recipe, tmp_path, encoding):
    file = tmp_path / "réglages 1.yaml"
    file.write_bytes("preset: demo\r\n\r\nlr: 1e-4\r\nsteps: 1e3\r\nlog-every: 7\r\ncompile: yes\r\n".encode(encoding))
    cfg = config(recipe, "--config", file, "--out_dir", tmp_path, "--log_every", 9, "--compile=false")
    assert (cfg.lr, cfg.steps, cfg.log_every, cfg.compile) == (1e-4, 1000, 9, False)
    assert cfg.global_batch == importlib.import_module(recipe.module).PRESETS["demo"]["global_batch"]


def test_bare_command_is_the_demo_and_says_so(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cfg = config(recipe, "--precision", "amp_bf16", "--device", "0")
    assert (cfg.preset, cfg.precision, cfg.device) == ("demo", "bf16", "auto")
    assert cfg.out_dir.startswith("runs/") and cfg.out_dir.endswith("-demo")
    printed = capsys.readouterr().out
    assert "running --preset demo" in printed and "--device 0 has no effect" in printed


def test_the_runs_folder(recipe, unbroken):
    run = unbroken(recipe)
    assert {"DONE", "checkpoints", "config.json", "curves.png", "eval.json", "metrics.jsonl", "samples"} <= {
        path.name for path in run.iterdir()
    }
    stored = json.loads((run / "config.json").read_text())
    assert stored["steps"] == 6 and stored["precision"] == "fp32" and "--preset" in stored["command"]
    assert "torch" in stored["versions"] and "git_commit" in stored
    for row in rows(run):
        assert {"loss", "lr", "grad_norm", "step_time", "data_time", "samples_per_s", "skipped_updates"} <= set(row)
        assert 0 < row["data_time"] < row["step_time"] and ("val_loss" in row) == (row["step"] % 3 == 0)
    assert evaluation(run)["loss"] == rows(run)[-1]["val_loss"]
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert Image.open(run / "curves.png").width > 500


def test_other_modes_need_only_the_runs_folder(recipe, unbroken, tmp_path):
    run = shutil.copytree(unbroken(recipe), tmp_path / "run")
    (run / "eval.json").unlink()
    shutil.rmtree(run / "samples")
    Job(recipe.module, "--mode", "sample", "--out_dir", run).succeeds()
    assert list((run / "samples").iterdir())
    Job(recipe.module, "--mode", "eval", "--out_dir", run, "--device", "cpu", ranks=2).succeeds()
    assert evaluation(run) == pytest.approx(evaluation(unbroken(recipe)), abs=1e-6)
    Job(recipe.module, "--mode", "export", "--out_dir", run).succeeds()
    assert list((run / "export").iterdir())


def wandb_rows(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):  # blocks of 32 KiB; each chunk has a checksum, a length and a kind
        if -at % 32768 < 7:
            at += -at % 32768
        size, kind = struct.unpack_from("<HB", content, at + 4)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            if record.history.item:
                yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item}


def test_wandb_and_tensorboard_get_the_rows(recipe, tmp_path):
    pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    demo(recipe, tmp_path, "--wandb --tensorboard --steps 3").succeeds()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    logged = list(wandb_rows(file))
    assert all(theirs.items() >= ours.items() for theirs, ours in zip(logged, rows(tmp_path), strict=True))
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(column(tmp_path))


def break_loggers():
    sys.modules["wandb"] = sys.modules["torch.utils.tensorboard"] = sys.modules["matplotlib.figure"] = None


def test_a_failing_logger_does_not_end_the_run(recipe, tmp_path):
    output = demo(recipe, tmp_path, "--wandb --tensorboard --steps 2", patch=break_loggers).succeeds().output
    assert "without wandb" in output and "without tensorboard" in output and (tmp_path / "DONE").exists()
