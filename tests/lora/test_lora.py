"""LoRA beyond the goldens: its formats, full fine-tuning, the best adapter, the original's command lines and files."""

import json
import shutil

import harness
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import Job, assert_identical, column, evaluation, fixture, rows, saved_steps, tensors

import train_lora_gpt2 as lora
from data import scores
from data.errors import UserError
from data.lora import batches
from data.lora.demo import DEMO, write_demo
from data.lora.samples import Pair, Source

RECIPE = harness.RECIPES["lora"]


@pytest.fixture(scope="module", autouse=True)
def world():
    if not DEMO.exists():
        write_demo()


def demo(out_dir, flags="", **options):
    return harness.demo(RECIPE, out_dir, flags, **options)


def build(out_dir, *flags):
    cfg = lora.parse_config(list(map(str, ["--preset", "demo", "--out_dir", out_dir, "--precision", "fp32", *flags])))
    return lora.build_model(cfg, lora.find_start(cfg, cfg.best))[0], cfg


def encoder():
    return batches.Encoder(f"{DEMO}/gpt2")


# Formats

ROW = ("name : Café | price : £ 20 - 25", "It isn 't cheap , at £ 20.50 .")
FORMS = {
    "e2e text": f"{ROW[0]}||{ROW[1]} \n\n",
    "e2e csv": 'mr,ref\n"name[Café], priceRange[£20-25]","It isn\'t cheap, at £20.50."\n',
    "own csv": f"My data\nInput;Output\n{ROW[0]};{ROW[1]}\n",
    "text jsonl": "\n" + json.dumps(dict(zip(["context", "completion"], ROW))),
    "json list": json.dumps([dict(zip(["Prompt", "Response"], ROW))], indent=1),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_gives_the_same_ids(tmp_path, encoding):
    ((context, completion),) = encoder().encode([Pair("", *ROW)])
    fingerprints = set()
    for name, content in {**FORMS, "ids": json.dumps({"context": context, "completion": completion})}.items():
        (tmp_path / f"{name} é").write_bytes(content.replace("\n", "\r\n").encode(encoding))
        table = batches.Table(Source(str(tmp_path / f"{name} é")), encoder())
        assert table.count == 1 and (table.row(0)[0].tolist(), table.row(0)[1]) == (
            context + completion,
            len(context),
        ), name
        fingerprints.add(table.fingerprint)
    assert len(fingerprints) == 1


def test_triples(tmp_path):
    sentences = [{"lex": "A leads.", "comment": "good"}, {"lex": "x", "comment": "toFix"}]
    triples = [{"subject": "A_B", "property": "leaderName", "object": '"C"'}] * 2
    entries = [
        {str(i): {"category": c, "modifiedtripleset": triples, "lexicalisations": sentences}}
        for i, c in enumerate(["City", "Artist"])
    ]
    (tmp_path / "webnlg").write_text(json.dumps({"entries": entries}))
    context = 'A_B : leaderName : "C" | A_B : leaderName : "C"'
    assert [p[1:] for p in Source(str(tmp_path / "webnlg")).pairs()] == [
        (context, "A leads.", "webnlg", s) for s in (True, False)
    ]
    (tmp_path / "dart").write_text(json.dumps([{"tripleset": [["A", "JOINED", "B"]], "annotations": [{"text": "x"}]}]))
    assert [p[1:4] for p in Source(str(tmp_path / "dart")).pairs()] == [("A : joined : B", "x", "dart")]


def test_named_columns_and_special_tokens_as_text(tmp_path):
    (tmp_path / "mine").write_text("Q,A\na[b],the <|endoftext|> end\n")
    (pair,) = Source(str(tmp_path / "mine"), "q", "a").pairs()
    ((context, completion),) = encoder().encode([pair])
    assert (encoder().decode(context), encoder().decode(completion)) == ("a[b]", " the <|endoftext|> end")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a||b\n\nc||d||e\n", ["line 3", "found 2"]),
        ("a||b\nc\n", ["line 2", "found 0"]),
        ("q,a\n1,2\n", ["no header row", "context"]),
        ("context,completion\n", ["no rows"]),
        ('{"context": "a", "completion": null}', ["line 1", "both be text"]),
        ('{"context": [1], "completion": [99999]}', ["token id 99999"]),
        ('[{"tripleset": [["a", "b", "c"]]}]', ["entry 1", "annotations"]),
    ],
)
def test_wrong_rows_name_file_and_line(tmp_path, content, words):
    (tmp_path / "rows").write_text(content)
    demo(tmp_path / "run", f"--train_data {tmp_path / 'rows'}").refuses(str(tmp_path / "rows"), *words)


def test_long_rows_are_cut_counted_and_named_once(tmp_path):
    (tmp_path / "rows").write_text("a||b\n" + "a||" + "red " * 99 + "\n" + "red " * 99 + "||a\n")
    output = (
        demo(tmp_path / "run", f"--train_data {tmp_path / 'rows'} --gradient_accumulation_steps 9", ranks=2)
        .succeeds()
        .output
    )
    assert output.count("are cut, such as") == 1 and f"{tmp_path / 'rows'}, line" in output
    assert column(tmp_path / "run", "cut_rows") == [8, 16, 24, 32, 40, 48] and None not in column(tmp_path / "run")


# The model


@pytest.mark.parametrize("objective", ["clm", "jlm"])
def test_packed_loss_and_gradients_equal_transformers(tmp_path, objective):
    ours, theirs = build(tmp_path, "--lora_dim", 0)[0], transformers.AutoModelForCausalLM.from_pretrained(DEMO / "gpt2")
    rng, expected, limit = np.random.RandomState(0), 0, 12
    examples = [(rng.randint(0, 200, length), rng.randint(1, length + 1)) for length in rng.randint(2, 18, 12)]
    for ids, context in examples:
        ids, first = torch.tensor(ids[:limit]), 1 if objective == "jlm" else context
        logits = theirs(ids[None]).logits[0, first - 1 : -1]
        expected += (
            F.cross_entropy(logits, ids[first:], reduction="sum", label_smoothing=0.1) if first < len(ids) else 0
        )
    loss = ours(batches.for_loss(examples, limit, objective), 0.1)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    grads = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs.transformer))
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)


def test_head_loss_in_several_chunks(monkeypatch):
    monkeypatch.setattr(lora, "LOGITS_AT_ONCE", 8 * 50)
    torch.manual_seed(0)
    h = torch.randn(19, 2, requires_grad=True)
    weight = torch.randn(50, 2, requires_grad=True)
    targets = torch.arange(19)
    ours = lora.HeadLoss.apply(h, weight, targets, 0.2, True)
    plain = F.cross_entropy(h.double() @ weight.double().T, targets, reduction="sum", label_smoothing=0.2).float()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, [h, weight]) for x in (ours, plain)))


def plain_search(model, prompt, cfg):
    """The same search without a cache, a batch or an early end."""
    stops, live, done = torch.tensor([0, *cfg.eos_token_id]), [(0.0, [])], []
    for length in range(1, cfg.eval_len + 1):
        grown = []
        for score, ids in live:
            logits = model.logits(model.hidden(*batches.for_prompts([prompt + ids])[:4]))
            top = (
                lora.restrict(logits, torch.tensor([ids], dtype=torch.int64), stops, cfg)
                .log_softmax(1)[0]
                .topk(cfg.beam)
            )
            grown += [(score + value, [*ids, i]) for value, i in zip(top.values.tolist(), top.indices.tolist())]
        grown = sorted(grown, reverse=True)[: cfg.beam]
        done += [
            (score / length**cfg.length_penalty, ids)
            for score, ids in grown
            if ids[-1] in stops or length == cfg.eval_len
        ]
        live = [(score, ids) for score, ids in grown if ids[-1] not in stops]
    return max(done)[1]


@pytest.mark.parametrize("penalty", [-0.5, 0.0, 0.9, 2.0])
@torch.no_grad()
def test_batched_cached_search_equals_a_plain_one(tmp_path, penalty):
    model, cfg = build(
        tmp_path, "--eval_len", 20, "--min_length", 2, f"--length_penalty={penalty}", "--eos_token_id", *range(1, 20)
    )
    prompts = [np.random.RandomState(seed).randint(0, 200, 1 + 2 * seed).tolist() for seed in range(5)]
    assert lora.beam_search(model, prompts, cfg, torch.device("cpu")) == [
        plain_search(model, ids, cfg) for ids in prompts
    ]


# Training


def test_full_fine_tuning_under_fsdp_and_a_new_adapter_on_top(tmp_path):
    flags = "--lora_dim 0 --no_decay_bias --lr 1e-4 --correct_bias=false --obj jlm --label_smooth 0.1"
    demo(tmp_path / "one", flags).succeeds()
    demo(tmp_path / "two", f"{flags} --parallel fsdp", ranks=2).succeeds()
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    resumed = shutil.copytree(tmp_path / "two", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "step_00000006")
    demo(resumed, f"{flags} --parallel fsdp", ranks=2).succeeds()
    assert_identical(resumed, tmp_path / "two")

    demo(tmp_path / "adapted", f"--init {tmp_path / 'one'} --lr 0 --steps 1").succeeds()
    shutil.rmtree(tmp_path / "one" / "checkpoints")
    Job("train_lora_gpt2", "--mode", "eval", "--out_dir", tmp_path / "adapted").succeeds()
    assert evaluation(tmp_path / "adapted")["loss"] == pytest.approx(evaluation(tmp_path / "one")["loss"])


def test_dropout_resumes_exactly(unbroken, tmp_path):
    whole = unbroken(RECIPE, "--lora_dropout 0.5 --gradient_checkpointing", 2)
    resumed = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(resumed / "checkpoints" / "step_00000006")
    demo(resumed, "--lora_dropout 0.5", ranks=2).succeeds()
    assert_identical(resumed, whole)
    assert column(whole)[-1] != column(unbroken(RECIPE, "", 2))[-1]


def test_the_best_adapter_is_kept(tmp_path):
    flags = "--eval_every 1 --lr_scheduler cycle --i_steps 0,2,3 --i_lrs 1e-3,1e-3,-0.01 --best"  # uphill from update 4
    demo(tmp_path, flags).succeeds()
    losses = column(tmp_path, "val_loss")
    best = 1 + losses.index(min(losses))
    assert (
        best < 6
        and saved_steps(tmp_path / "best") == [best]
        and all("lora_" in key for key in tensors(tmp_path / "best"))
    )
    assert evaluation(tmp_path)["step"] == best and evaluation(tmp_path)["loss"] == pytest.approx(min(losses))
    Job("train_lora_gpt2", "--mode", "eval", "--out_dir", tmp_path, "--best=false").succeeds()
    assert evaluation(tmp_path)["loss"] == pytest.approx(losses[-1])


def test_the_originals_three_command_lines(tmp_path):
    (tmp_path / "rows").write_text("".join((DEMO / "valid.txt").read_text().splitlines(True)[:10]))
    model = f"--seq_len 64 --model_card {DEMO}/gpt2 --platform local --lora_dim 4 --lora_alpha 32"
    model += f" --work_dir {tmp_path}/run"
    train = f"""--train_data {tmp_path}/rows --valid_data {tmp_path}/rows --train_batch_size 2 --grad_acc 2 --clip 0.0
        --valid_batch_size 4 --init_checkpoint {DEMO}/gpt2/model.safetensors --lr 0.0002 --weight_decay 0.01
        --correct_bias --adam_beta1 0.9 --adam_beta2 0.999 --adam_epislon 1e-6 --scheduler linear --warmup_step 0
        --max_epoch 2 --max_step 10 --save_interval 1000 --log_interval 1 --eval_interval 2000 --lora_dropout 0.1
        --label_smooth 0.1 --random_seed 110 --obj clm --fp16 --roll_interval -1 --roll_lr 1e-5 --roll_step 100
        --eval_epoch 1 --local_rank 0 --rank 0 --world_size 0 --device 0"""
    assert "--roll_lr has no effect" in Job("train_lora_gpt2", *f"{model} {train}".split()).succeeds().output
    assert column(tmp_path / "run", "lr") == pytest.approx([2e-4 * (1 - k / 10) for k in range(6)])  # the epochs end it
    assert [row["step"] for row in rows(tmp_path / "run") if "val_perplexity" in row] == [3, 6]

    beam = f"""--data {tmp_path}/rows --batch_size 1 --eval_len 8 --beam 3 --length_penalty 0.8 --eos_token_id 28
        --no_repeat_ngram_size 4 --repetition_penalty 1.0 --min_length 2 --output_file predict.jsonl"""
    Job("train_lora_gpt2", *f"{model} {beam}".split(), ranks=2).succeeds()
    predicted = [json.loads(line) for line in (tmp_path / "run" / "predict.jsonl").read_text().splitlines()]
    assert [(row["id"], len(row["predict"])) for row in predicted] == [(i, 8) for i in range(10)]

    decode = f"""--vocab ./vocab --sample_file {tmp_path}/run/predict.jsonl --input_file {tmp_path}/rows
        --output_ref_file {tmp_path}/ref --output_pred_file {tmp_path}/pred
        --model_card {DEMO}/gpt2 --out_dir {tmp_path}"""
    Job("train_lora_gpt2", *decode.split()).succeeds()
    assert (tmp_path / "pred").read_text() == (tmp_path / "run" / "samples" / "predictions.txt").read_text()
    assert [len(group.splitlines()) for group in (tmp_path / "ref").read_text().split("\n\n")] == [2] * 5 + [0]


def test_webnlgs_files_and_scores(tmp_path):
    texts = [
        ("x", "The airport's 2.5 km long", True),
        ("y", "no", False),
        ("z", "A b c d\ne", True),
        ("x", "Other", True),
    ]
    (tmp_path / "rows").write_text(
        "\n".join(json.dumps(dict(zip(["context", "completion", "cate"], t))) for t in texts)
    )
    ids = [pair[1] for pair in encoder().encode([Pair("", "", words + "\n\nignored") for _, words, _ in texts[:3]])]
    (tmp_path / "ids").write_text("\n".join(json.dumps({"id": i, "predict": [*row, 5]}) for i, row in enumerate(ids)))
    flags = f"--sample_file {tmp_path}/ids --input_file {tmp_path}/rows --model_card {DEMO}/gpt2 --out_dir {tmp_path}"
    Job("train_lora_gpt2", *f"{flags} --tokenize --lower --filter seen --ref_num 3".split()).succeeds()
    first = "the airport ' s 2 . 5 km long\na b c d e"
    assert (tmp_path / "samples" / "predictions.txt").read_text() == first
    written = [(tmp_path / "samples" / "references" / f"reference{i}").read_text() for i in range(3)]
    assert written == [first, "other\na b c d e", first]
    assert evaluation(tmp_path) == pytest.approx({"bleu": 1, "bleu_shuffled": 0, "ter": 0})
    (tmp_path / "groups").write_text("1\n2\n3\n4\n")
    Job("train_lora_gpt2", *flags.split(), "--ref_unique_file", tmp_path / "groups").refuses("no prediction", "line 4")


@pytest.mark.golden
@pytest.mark.parametrize("name", ["webnlg", "dart"])
def test_real_triples_train_and_are_scored(tmp_path, name):
    file = fixture("data", name, "dev_head.json")
    demo(tmp_path, f"--train_data {file} --valid_data {file} --seq_len 128 --steps 2").succeeds()
    assert {"bleu", "ter", "perplexity"} < set(evaluation(tmp_path))


def test_bleu_and_ter_equal_their_peers():
    sacrebleu, pyter, rng = pytest.importorskip("sacrebleu"), pytest.importorskip("pyter"), np.random.RandomState(0)
    words = ["a", "A", "b,", "3.5", "x-y", "2-", "(c)", "it's", ".", "&amp;"]
    for _ in range(10):
        guesses, *truths = ([" ".join(rng.choice(words, rng.randint(1, 14))) for _ in range(30)] for _ in range(4))
        groups = list(zip(*truths))
        expected = sacrebleu.corpus_bleu(guesses, truths, smooth_method="none").score / 100
        assert scores.bleu(guesses, groups, "moses") == pytest.approx(expected) and expected > 0
        rates = [
            min(pyter.ter(guess.split(), truth.split()) for truth in group) for guess, group in zip(guesses, groups)
        ]
        assert scores.ter(guesses, groups) == pytest.approx(np.mean(rates))


# Exchange


def test_the_originals_adapter_file(unbroken, tmp_path):
    adapter = {f"module.transformer.{key}": value for key, value in tensors(unbroken(RECIPE)).items()}
    torch.save({"model_state_dict": adapter}, tmp_path / "model.6.pt")
    flags = ["--init", tmp_path / "model.6.pt", "--lora_dim", "none"]
    model, cfg = build(tmp_path, *flags)
    assert cfg.lora_dim == 16 and not model.changed
    torch.testing.assert_close(model.state_dict(), build(unbroken(RECIPE))[0].state_dict(), rtol=0, atol=0)
    for wrong, message in [(["--lora_alpha", "none"], "give --lora_alpha"), (["--lora_dim", 0], "unexpected: h.0")]:
        with pytest.raises(UserError, match=message):
            build(tmp_path, *flags, *wrong)


def test_peft_and_transformers_load_a_trained_export(unbroken, tmp_path):
    Job("train_lora_gpt2", "--mode", "export", "--init", unbroken(RECIPE), "--out_dir", tmp_path).succeeds()
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "export" / "merged")("top : red cross")["input_ids"]
    model = build(unbroken(RECIPE))[0]
    ours = model.logits(model.hidden(*batches.for_prompts([ids])[:3], None))
    for loader, name in [
        (transformers.AutoModelForCausalLM, "merged"),
        (pytest.importorskip("peft").AutoPeftModelForCausalLM, "adapter"),
    ]:
        theirs = loader.from_pretrained(tmp_path / "export" / name)
        torch.testing.assert_close(theirs(torch.tensor([ids])).logits[0], ours, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--platform azure", ["--platform azure", "torchrun"]),
        ("--steps none", ["--steps", "--num_epochs"]),
        ("--model_card /no/gpt2", ["--model_card", "does not exist"]),
        ("--seq_len 999", ["--seq_len", "128 positions"]),
        ("--eval_len 64", ["--eval_len", "--seq_len"]),
        ("--lr_scheduler cycle --i_steps 0,5", ["--i_steps", "equal length"]),
        ("--filter seen", ["--filter", "WebNLG"]),
        ("--context_column nope", ["--train_data", "nope"]),
    ],
)
def test_wrong_flags(tmp_path, flags, words):
    demo(tmp_path, flags).refuses(*words)


@pytest.mark.slow
def test_the_demo_learns_to_describe_records(tmp_path):
    Job("train_lora_gpt2", "--out_dir", tmp_path).succeeds()
    assert evaluation(tmp_path)["bleu"] > 0.9 and evaluation(tmp_path)["bleu_shuffled"] < 0.3
