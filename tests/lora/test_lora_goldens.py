"""Our LoRA against the outputs of microsoft/LoRA's own code, and of the official scorers."""

import json
from statistics import fmean

import numpy as np
import pytest
import steps
import torch
import transformers
from harness import evaluation, fixture
from safetensors.torch import load_file

import common
import train_lora_gpt2 as lora
from data import scores
from data.lora import batches
from data.lora.samples import Source

pytestmark = pytest.mark.golden
CPU, GPT2 = torch.device("cpu"), "openai-community/gpt2"


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def read(name):
    return json.loads(fixture("goldens", "lora_gpt2", name).read_text())


def as_flags(settings):
    return [str(word) for key, value in settings.items() for word in [f"--{key}", *np.atleast_1d(value).tolist()]]


class Golden:
    def __init__(self, scratch):
        self.folder, self.scratch, self.about = fixture("goldens", "lora_gpt2"), scratch, read("tiny.json")
        self.tensors, self.weights = (load_file(self.folder / f"{n}.safetensors") for n in ("tensors", "weights"))
        sizes = {key: value for key, value in self.about["config"].items() if not key.startswith("lora_")}
        config = transformers.GPT2Config(**sizes, eos_token_id=self.about["rows"][0]["completion"][-1], bos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(scratch / "card")  # its weights come from --init
        torch.save({"model_state_dict": {f"module.{k}": v for k, v in self.weights.items()}}, scratch / "model.10.pt")

    def flags(self, **settings):
        adapter = {key: value for key, value in self.about["config"].items() if key in ("lora_alpha", "lora_dropout")}
        paths = {"model_card": self.scratch / "card", "init_checkpoint": self.scratch / "model.10.pt"}
        run = {
            "work_dir": self.scratch / "run",
            "mode": "export",
            "seq_len": self.about["seq_len"],
            "precision": "fp32",
        }
        return as_flags({**adapter, **paths, **run, **settings})

    def load(self, **settings):
        cfg = lora.parse_config(self.flags(**settings))
        return lora.build_model(cfg, lora.find_start(cfg, best=False))[0], cfg

    def batch(self, rows, objective):
        joined = [(np.array(row["context"] + row["completion"]), len(row["context"])) for row in rows]
        return batches.for_loss(joined, self.about["seq_len"], objective)

    def named(self, prefix):
        prefix += ".transformer."
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def base_file(self):
        torch.save(
            {k.removeprefix("transformer."): v for k, v in self.weights.items() if "lora_" not in k},
            self.scratch / "base.bin",
        )
        return self.scratch / "base.bin"


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return Golden(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("objective", ["clm", "jlm"])
def test_inputs_targets_and_masks(golden, objective):
    batch, mask = golden.batch(golden.about["rows"], objective), golden.tensors[f"mask.{objective}"].bool()
    assert batch.ids[batch.predictors].tolist() == golden.tensors["input"][mask].tolist()
    assert batch.positions[batch.predictors].tolist() == mask.nonzero()[:, 1].tolist()
    assert batch.targets.tolist() == golden.tensors["target"][mask].tolist()


@torch.no_grad()
def test_activations_and_logits(golden):
    model, seen = golden.load()[0], {}
    whole = batches.for_loss([(np.append(ids, 0), 1) for ids in golden.tensors["input"].numpy()], 999, "clm")
    model.h[0].attn["c_attn"].register_forward_hook(lambda _, x, y: seen.update({"c_attn0.in": x[0], "c_attn0.out": y}))
    model.h[0].register_forward_hook(lambda _, x, y: seen.update({"block0.out": y}))
    seen["ln_f.out"] = model.hidden(*whole[:4])
    seen["logits"] = model.logits(seen["ln_f.out"])
    base = golden.load(init_checkpoint=golden.base_file())[0]
    seen["logits_base"] = base.logits(base.hidden(*whole[:4]))
    close(seen, {key: golden.tensors[key].flatten(0, 1) for key in seen})


@pytest.mark.parametrize("name", ["clm", "clm_smooth", "jlm", "jlm_smooth", "base"])
def test_losses_and_gradients(golden, name):
    settings = {"label_smooth": golden.about["label_smooth"] * name.endswith("smooth")}
    model, cfg = golden.load(**settings, **({"init_checkpoint": golden.base_file()} if name == "base" else {}))
    batch = golden.batch(golden.about["rows"], "jlm" if "jlm" in name else "clm")
    close(steps.backward(model, [batch], cfg.label_smooth)["loss"], golden.tensors[f"loss.{name}"][0])
    expected = golden.named(f"grad.{name}")
    close({key: model.get_parameter(key).grad for key in expected}, expected)
    assert name == "base" or set(expected) == set(model.trained())


def test_training_runs(golden):
    for name, flags in golden.about["train_flags"].items():
        model, cfg = golden.load(**flags)
        optimizer = lora.make_optimizer(model, cfg)
        progress = common.Progress()
        rows = golden.about["train_rows"]
        logged = []
        for step in range(cfg.steps):
            chosen = [rows[(step * cfg.train_batch_size + i) % len(rows)] for i in range(cfg.train_batch_size)]
            terms = steps.backward(model, [golden.batch(chosen, cfg.obj)], cfg.label_smooth)
            lr = lora.learning_rate(cfg, step, cfg.steps)
            logged.append(steps.step(optimizer, progress, terms, lr, cfg.lr, cfg.clip))
        expected = golden.about["expected"]["train"][name]
        assert [row["loss"] for row in logged] == pytest.approx(expected["losses"], abs=1e-4)
        assert [row["lr"] for row in logged] == pytest.approx(expected["lrs"])
        close(
            {key: model.get_parameter(key).detach() for key in model.trained()}, golden.named(f"trained.{name}"), 1e-4
        )


def test_schedules(golden):
    for name, flags in golden.about["schedule_flags"].items():
        cfg, expected = lora.parse_config(golden.flags(**flags)), golden.about["expected"]["schedules"][name]
        assert [lora.learning_rate(cfg, k, cfg.steps) for k in range(len(expected))] == pytest.approx(
            expected, abs=1e-8
        )


@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_beam_search(golden, batch_size):
    for name, flags in golden.about["beam_flags"].items():
        model, cfg = golden.load(**flags, batch_size=batch_size)
        found = lora.generate_all(model, [row["context"] for row in golden.about["beam_rows"]], cfg, CPU)
        assert [ids + [0] * (cfg.eval_len - len(ids)) for ids in found] == golden.about["expected"]["beam"][name], name


def test_exports_give_our_logits_in_transformers_and_peft(golden, tmp_path):
    lora.main(golden.flags(work_dir=tmp_path))
    adapter, theirs = tmp_path / "export" / "adapter", golden.folder / "peft_adapter"
    close(*(load_file(folder / "adapter_model.safetensors") for folder in (adapter, theirs)), 0)
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert {**config, "base_model_name_or_path": None} == json.loads((theirs / "adapter_config.json").read_text())
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export" / "merged")
    close(merged(golden.tensors["input"]).logits, golden.tensors["logits"])
    base = transformers.AutoModelForCausalLM.from_pretrained(config["base_model_name_or_path"])
    wrapped = pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter)
    close(wrapped(golden.tensors["input"]).logits, golden.tensors["logits"])


def all_scores(hypotheses, references):
    return {
        "BLEU": scores.bleu(hypotheses, references),
        "NIST": scores.nist(hypotheses, references),
        "ROUGE_L": scores.rouge_l(hypotheses, references),
        "CIDEr": fmean(scores.cider(hypotheses, references)),
    }


@pytest.mark.parametrize("name", ["tokenised", "raw_text"])
def test_scores_equal_the_official_ones(name):
    case = read("scores.json")[name]
    ours = all_scores(case["hypotheses"], case["references"])
    assert ours == pytest.approx({key: case["scores"][key] for key in ours}, abs=1e-9)


def test_scores_of_one_reference_against_the_others():
    groups, official = {}, read("scores.json")["valid_first_reference"]
    for pair in Source(str(fixture("data", "e2e", "valid.txt"))).pairs():
        groups.setdefault(pair.context, []).append(pair.completion)
    groups = [group for group in groups.values() if len(group) > 1]
    ours = all_scores([group[0] for group in groups], [group[1:] for group in groups])
    assert len(groups) == official["n"]
    assert ours == pytest.approx({key: official["scores"][key] for key in ours}, abs=1e-9)


def test_e2es_csv_gives_the_rows_of_its_text_file():
    from_csv = list(Source(str(fixture("data", "e2e", "devset_head.csv"))).pairs())
    same = [a[1:] == b[1:] for a, b in zip(from_csv, Source(str(fixture("data", "e2e", "valid.txt"))).pairs())]
    assert fmean(same) > 0.98  # the original's word tokenizer is matched on 4638 of 4672 references


@pytest.mark.hub(GPT2)
def test_token_ids_of_every_format():
    encoder, expected = batches.Encoder(GPT2), read("encoding.json")
    for name, totals in expected["totals"].items():
        source = Source(str(fixture("data", name)))
        table, pairs = batches.Table(source, encoder), list(source.pairs())
        rows = [table.row(i) for i in range(table.count)]
        assert totals == {
            "rows": len(rows),
            "context_tokens": sum(context for _, context, _ in rows),
            "completion_tokens": sum(len(ids) - context for ids, context, _ in rows),
            "sum_of_ids": sum(int(ids.sum()) for ids, _, _ in rows),
        }
        for case in expected.get({"e2e/valid.txt": "e2e_valid"}.get(name, name.partition("/")[0]), []):
            (ids, context, _), pair = rows[case["row"]], pairs[case["row"]]
            assert {"context": ids[:context].tolist(), "completion": ids[context:].tolist()} == case["ids"]
            assert {"context": pair.context, "completion": pair.completion, "cate": pair.seen}.items() >= case[
                "text"
            ].items()


@pytest.mark.hub(GPT2)
def test_real_gpt2s_loss(tmp_path):
    expected = read("pretrained.json")
    lines = fixture("data", "e2e", "valid.txt").read_text().splitlines()
    (tmp_path / "rows.txt").write_text("\n".join(lines[: expected["batch_size"] * len(expected["batch_losses"])]))
    lora.main(
        as_flags(
            {
                "mode": "eval",
                "model_card": "gpt2.sm",
                "valid_data": tmp_path / "rows.txt",
                "out_dir": tmp_path,
                "precision": "fp32",
            }
        )
    )
    assert evaluation(tmp_path)["loss"] == pytest.approx(expected["token_weighted_loss"], abs=2e-5)
