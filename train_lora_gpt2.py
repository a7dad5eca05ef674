"""LoRA: fine-tune GPT-2 to describe records, from the raw data to the scores.

    python train_lora_gpt2.py                                        # the demo: no network, no files
    torchrun --nproc_per_node 1 train_lora_gpt2.py --preset e2e --train_data train.txt --valid_data valid.txt
    python train_lora_gpt2.py --mode sample --out_dir runs/mine --prompt 'name : The Mill | food : French'

Hu et al. 2021, as built in microsoft/LoRA, whose flags and files work here.
Sections: config, model, loss, optimizer, generation, set-up, evaluation, sampling and export, the loop, main.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import shapes
    from data.batching.order import Order
    from data.batching.packing import Runs
    from data.errors import UserError, blame, exit_on_user_error
    from data.formats import files, text, weights
    from data.lora import batches as completions, original as gpt2
    from data.lora.batches import Batch, BatchBuilder, Encoder, Table
    from data.lora.evals import References, first_paragraph
    from data.lora.samples import Pair, Source
    from data.run import checkpoints
else:  # installed as nanorecipes
    from . import common
    from .data import shapes
    from .data.batching.order import Order
    from .data.batching.packing import Runs
    from .data.errors import UserError, blame, exit_on_user_error
    from .data.formats import files, text, weights
    from .data.lora import batches as completions, original as gpt2
    from .data.lora.batches import Batch, BatchBuilder, Encoder, Table
    from .data.lora.evals import References, first_paragraph
    from .data.lora.samples import Pair, Source
    from .data.run import checkpoints

# Shapes: B rows, T tokens in a row, N tokens in a batch, M targets, K beams, S cached tokens, H heads, D width,
# r rank, V vocabulary.

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    # The run
    preset: str = ""  # defaults < preset < --config < flags
    config: str = ""  # a YAML file of flags
    mode: Literal["train", "eval", "sample", "export"] = "train"  # what to do
    out_dir: str = ""  # folder or URL, resumed if it has a checkpoint; default: $PT_OUTPUT_DIR, or one in runs/
    run_name: str = ""  # the run's name in wandb
    init: str = ""  # starting weights: a run or checkpoint of ours, or one of the original's .pt files
    init_partial: bool = False  # let --init leave out, and list, the tensors that do not fit
    best: bool = False  # evaluate, sample and export the weights with the lowest validation loss, not the last
    seed: int = 10  # of the adapter, the sample order and dropout
    offline: bool = False  # use local model files only, and keep wandb offline

    # Model
    model_card: str = "gpt2.md"  # gpt2.sm, gpt2.md, gpt2.lg, or any GPT-2 by hub name or folder
    lora_dim: int | None = None  # the rank; 0 fine-tunes every weight. Default: as in --init, or 0
    lora_alpha: float | None = None  # the adapter is scaled by alpha / rank. Default: 128
    lora_dropout: float = 0.0  # on the adapter's input

    # Data
    train_data: str = ""  # E2E text or CSV, WebNLG, DART, or a CSV or JSON Lines file of text or token ids
    valid_data: str = ""  # held-out rows, in any of those formats
    context_column: str = ""  # in your own CSV or JSON; default: context, mr, input, prompt or source
    completion_column: str = ""  # default: completion, ref, output, response or target
    tokenize_e2e: bool = True  # split the references of E2E's CSV into words, as in the original's text files
    seq_len: int = 512  # longer rows are cut
    workers: int = 0  # loader processes for each rank

    # Optimisation
    steps: int | None = None  # optimizer updates
    num_epochs: int | None = None  # passes over the data; with --steps too, the first to be reached ends the run
    schedule_steps: int | None = None  # length of the schedule; default: --steps, or that of the run
    global_batch: int | None = None  # rows in an update; default: batch * accumulation * ranks
    train_batch_size: int = 8  # for each rank and forward pass
    gradient_accumulation_steps: int = 1  # forward passes in an update; --global_batch raises it as needed
    obj: Literal["clm", "jlm"] = "clm"  # clm scores the completion, jlm the context too
    label_smooth: float = 0.0  # in training only
    lr: float = 1e-5  # peak learning rate
    lr_scheduler: Literal["linear", "cosine", "constant", "cycle", "inv_sqrt", "dev_perf"] = "linear"  # its course
    warmup_steps: int = 0  # updates of linear warm-up from 0
    i_steps: str = "0"  # cycle: the steps, with commas, at which the rate is --i_lrs
    i_lrs: str = "0.00025"  # cycle: those rates
    weight_decay: float = 0.01  # applied after each update
    no_decay_bias: bool = False  # leave biases undecayed
    adam_beta1: float = 0.9  # decay of the first moment
    adam_beta2: float = 0.98  # decay of the second moment
    adam_epsilon: float = 1e-6  # added before the bias correction
    correct_bias: bool = False  # Adam's bias correction
    clip: float = 0.0  # largest gradient norm; 0 for no limit

    # Evaluation and sampling
    valid_batch_size: int = 4  # rows in a forward pass
    eval_samples: int = 0  # at most this many rows for the loss, and contexts for the scores; 0 for all
    loss_samples: int | None = None  # another limit for the loss alone, which is taken more often
    generate: bool = False  # after training, or in --mode eval: generate for each context and score the texts
    prompt: str = ""  # --mode sample: a context; default: the first of --valid_data
    batch_size: int = 10  # contexts searched at once
    beam: int = 1  # hypotheses kept; 1 is greedy
    eval_len: int = 256  # tokens generated at most
    min_length: int = 0  # tokens generated before a stop is allowed
    length_penalty: float = 1.0  # a hypothesis's score is divided by its length to this power
    no_repeat_ngram_size: int = 4  # no n-gram is generated twice; 0 for no such rule
    repetition_penalty: float = 1.0  # above 1, tokens already generated become less likely
    eos_token_id: list[int] = field(default_factory=list)  # stop tokens besides <|endoftext|>
    ref_type: Literal["auto", "e2e", "webnlg", "dart"] = "auto"  # whose scores and files; auto goes by the data
    ref_num: int = 4  # WebNLG and DART: references for each context
    tokenize: bool = False  # split off punctuation before scoring
    lower: bool = False  # lower the case before scoring
    filter: Literal["all", "seen", "unseen"] = "all"  # WebNLG: which categories to score
    ref_unique_file: str = ""  # a group id for each row, used in place of its context
    input_file: str = ""  # contexts and references for the scores; default: --valid_data
    sample_file: str = ""  # score these stored predictions, without running a model
    output_file: str = "beam_prediction.jsonl"  # generated ids, inside --out_dir
    output_pred_file: str = ""  # generated texts; default: <out_dir>/samples/predictions.txt
    output_ref_file: str = ""  # references; default: <out_dir>/samples/references.txt, or the folder references/

    # Logging and checkpoints
    log_every: int = 100  # updates between rows of metrics.jsonl
    eval_every: int = 2000  # updates between validations; there is one after each epoch too
    save_every: int = 500  # updates between checkpoints
    keep_checkpoints: int = 0  # how many of the newest to keep; 0 for all
    wandb: bool = False  # log to Weights & Biases
    wandb_project: str = ""  # its project
    wandb_entity: str = ""  # its team
    tensorboard: bool = False  # log to <out_dir>/tensorboard

    # Hardware
    device: str = "auto"  # cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32
    parallel: Literal["ddp", "fsdp", "hybrid"] = "ddp"  # hybrid shards within a node and replicates across nodes
    zero2: bool = False  # with fsdp or hybrid: keep parameters gathered between the forward and backward pass
    gradient_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    compile: bool = False  # torch.compile each block


OLD_FLAGS = {
    "init_checkpoint": common.OldFlag("init"),
    "work_dir": common.OldFlag("out_dir"),
    "random_seed": common.OldFlag("seed"),
    "max_step": common.OldFlag("steps"),
    "max_epoch": common.OldFlag("num_epochs"),
    "grad_acc": common.OldFlag("gradient_accumulation_steps"),
    "scheduler": common.OldFlag("lr_scheduler"),
    "warmup_step": common.OldFlag("warmup_steps"),
    "adam_epislon": common.OldFlag("adam_epsilon"),
    "log_interval": common.OldFlag("log_every"),
    "eval_interval": common.OldFlag("eval_every"),
    "save_interval": common.OldFlag("save_every"),
    "fp16": common.OldFlag("precision", "fp16"),
    "data": common.OldFlag(kind="str"),  # the beam search script's input
    "platform": common.OldFlag(kind='Literal["local", "philly", "k8s", "azure"]'),
    "vocab": common.OldFlag(kind="str", notice="the tokenizer comes with --model_card"),
    **common.no_effect("add_bos add_eos", "text always gets its separator and its end", "bool"),
    **common.no_effect("local_rank rank world_size", "the launcher sets it", "int"),
    **common.no_effect("roll_interval roll_lr roll_step eval_epoch", "the original never reads it either", "float"),
}

DEMO = files.cache_dir() / "lora-demo-1"
PAPER = dict(  # Table 11, and what the original's commands add
    model_card="gpt2.md",
    lora_dim=4,
    lora_alpha=32.0,
    lora_dropout=0.1,
    label_smooth=0.1,
    global_batch=8,
    num_epochs=5,
    lr=2e-4,
    warmup_steps=500,
    adam_beta2=0.999,
    correct_bias=True,
    seed=110,
    best=True,
    generate=True,
    beam=10,
    eval_len=64,
    length_penalty=0.8,
    eos_token_id=[628],  # two line feeds
)
TRIPLES = dict(PAPER, ref_num=6, tokenize=True, lower=True)
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        model_card=f"{DEMO}/gpt2",
        train_data=f"{DEMO}/train.txt",
        valid_data=f"{DEMO}/valid.txt",
        lora_dim=16,
        lora_alpha=64.0,
        seq_len=64,
        steps=600,
        global_batch=24,
        train_batch_size=24,
        valid_batch_size=64,
        lr=3e-3,
        warmup_steps=30,
        correct_bias=True,
        clip=1.0,
        generate=True,
        beam=3,
        eval_len=16,
        log_every=50,
        eval_every=200,
        save_every=200,
        keep_checkpoints=2,
    ),
    "e2e_small": dict(
        PAPER,
        model_card="gpt2.sm",
        num_epochs=None,
        steps=600,
        lr=2e-3,
        warmup_steps=30,
        clip=1.0,
        beam=5,
        valid_batch_size=16,
        loss_samples=128,
        eval_every=100,
        log_every=10,
        save_every=100,
        keep_checkpoints=2,
    ),
    "e2e": dict(PAPER, length_penalty=0.9),
    "webnlg": dict(TRIPLES, ref_type="webnlg"),
    "dart": dict(TRIPLES, ref_type="dart", weight_decay=0.0, lora_dropout=0.0, label_smooth=0.0),
}

# What a run cannot change. The base model and the data are compared by content, so their files may move.
MODEL_FLAGS = ["lora_dim", "lora_alpha"]
TRAINING_FLAGS = ["seed", "seq_len", "obj", "lora_dropout"]
PER_START = ["sample_file", "output_file", "output_pred_file", "output_ref_file"]  # never taken from a checkpoint


def parse_config(argv: Sequence[str] | None = None) -> Config:
    given = common.parse_flags(Config, PRESETS, OLD_FLAGS, argv, __doc__)
    if given.pop("platform", "") == "azure":
        raise UserError("--platform azure needs Horovod; leave it out, and start with torchrun, srun or mpirun")
    if "data" in given or "sample_file" in given:  # a command line of the original's beam search or decoding script
        given = {"mode": "eval", "generate": True, **given}
    if "data" in given:
        given["valid_data"] = given.pop("data")
    if given.keys() & {"steps", "num_epochs"}:  # either replaces the length of a preset, or of a stored run
        given = {"steps": None, "num_epochs": None, "schedule_steps": None, **given}
    if os.environ.get("PT_OUTPUT_DIR"):
        given.setdefault("out_dir", os.environ["PT_OUTPUT_DIR"])

    inputs = ["train_data", "valid_data", "sample_file", *(["model_card"] if "mode" in given else [])]
    cfg = common.resolve_config(Config, PRESETS, given, "lora-gpt2", inputs, ["model_card", *MODEL_FLAGS], PER_START)
    has_weights = cfg.init or cfg.sample_file or "model_card" in given or checkpoints.committed(cfg.out_dir)
    if cfg.mode != "train" and not has_weights:
        raise UserError(
            f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir, --init or --model_card"
        )
    check_config(cfg)
    return cfg


def check_config(cfg: Config) -> None:
    amounts = """lora_dim lora_dropout workers label_smooth lr warmup_steps weight_decay adam_beta1 adam_beta2 clip
        eval_samples loss_samples min_length no_repeat_ngram_size log_every eval_every save_every
        keep_checkpoints""".split()
    counts = """seq_len steps num_epochs schedule_steps global_batch train_batch_size gradient_accumulation_steps
        valid_batch_size batch_size beam eval_len ref_num""".split()
    common.require_at_least(cfg, 0, *amounts)
    common.require_at_least(cfg, 1e-12, "adam_epsilon", "repetition_penalty")
    common.require_at_least(cfg, 1, *counts)
    for name in ("lora_dropout", "label_smooth", "adam_beta1", "adam_beta2"):
        if getattr(cfg, name) >= 1:
            raise UserError(f"--{name} must be below 1, not {getattr(cfg, name)}")
    if (cfg.generate or cfg.mode == "sample") and cfg.eval_len >= cfg.seq_len:
        raise UserError(f"--eval_len {cfg.eval_len} leaves no room for the context within --seq_len {cfg.seq_len}")
    if cfg.mode == "train" and not cfg.train_data:
        raise UserError("nothing to train on: give --train_data")
    if cfg.mode == "train" and not (cfg.steps or cfg.num_epochs or cfg.lr_scheduler == "cycle"):
        raise UserError("give the length of the run with --steps or --num_epochs")
    if cfg.mode == "eval" and not (cfg.valid_data or cfg.input_file):
        raise UserError("nothing to evaluate: give --valid_data")
    if cfg.mode == "train" and cfg.lr_scheduler in ("inv_sqrt", "dev_perf"):
        common.say(f"--lr_scheduler {cfg.lr_scheduler} keeps the rate constant, as it does in the original")


# ---------------------------------------------------------------------------------------------------------------------
# Model


class Linear(nn.Module):
    """GPT-2 stores its weights as (in, out)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(inputs, outputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class LoRA(Linear):
    """The fused q, k, v projection, with a low-rank update to q and to v: W x + (alpha / r) B A x."""

    def __init__(self, base: Linear, rank: int, alpha: float, dropout: float) -> None:
        nn.Module.__init__(self)
        self.weight, self.bias, self.scale, self.dropout = base.weight, base.bias, alpha / rank, dropout
        width = len(base.weight)
        self.lora_A = nn.Parameter(torch.empty(2 * rank, width).uniform_(-(width**-0.5), width**-0.5))  # A_q, A_v
        self.lora_B = nn.Parameter(torch.zeros(2 * width, rank))  # B_q, B_v. Zero: step 0 is the pretrained model

    def forward(self, x: Tensor) -> Tensor:
        low = F.linear(F.dropout(x, self.dropout, self.training), self.lora_A)  # (N, 2r)
        return torch.addmm(super().forward(x), low, gpt2.spread(self.lora_B).T, alpha=self.scale)


class Cache:
    """Keys and values of each prompt, followed by those of every token that any of its beams has generated.

    Beams share a prompt and most of their history, so nothing is copied when they are reordered: each beam's row of
    `visible` marks the entries that are its own past.
    """

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Tensor] = {}  # (2, B, H, room, D / H)
        self.visible: Tensor | None = None  # (B, K, S); None while the prompts are read

    def attend(self, layer: nn.Module, q: Tensor, kv: Tensor) -> Tensor:
        if self.visible is None:
            self.layers[layer] = kv
            return F.scaled_dot_product_attention(q, kv[0], kv[1], is_causal=True)
        new, end = kv.shape[3], self.visible.shape[2]
        if self.layers[layer].shape[3] < end:
            self.layers[layer] = F.pad(self.layers[layer], (0, 0, 0, 16 * new))  # room for 16 more steps
        self.layers[layer][:, :, :, end - new : end] = kv
        k, v = self.layers[layer][:, :, :, :end]
        return F.scaled_dot_product_attention(q, k, v, self.visible[:, None])


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden, self.heads = config.n_embd, config.n_inner or 4 * config.n_embd, config.n_head
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attn = nn.ModuleDict({"c_attn": Linear(width, 3 * width), "c_proj": Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": Linear(width, hidden), "c_proj": Linear(hidden, width)})

    def forward(self, x: Tensor, rows: Runs, wanted: Tensor | None, cache: Cache | None) -> Tensor:
        # Only attention sees rows side by side. Their padding stands after the real tokens, so causality hides it.
        qkv = rows.pad(self.attn["c_attn"](self.ln_1(x)))  # (B, T, 3D)
        qkv = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (3, B, H, T, D / H)
        if cache is None:
            q, k, v = qkv.unbind()
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            y = cache.attend(self, qkv[0], qkv[1:])
        y = rows.unpad(y.transpose(1, 2).flatten(2))  # (N, D)
        if wanted is not None:  # in the last block, no later token needs the others
            x, y = x.index_select(0, wanted), y.index_select(0, wanted)
        x = x + self.attn["c_proj"](y)
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    """GPT-2 without dropout, as in the original, on rows packed end to end."""

    def __init__(self, cfg: Config, config: Any, pretrained: dict[str, Tensor]) -> None:
        super().__init__()
        self.config = config
        self.changed: set[str] = set()  # frozen tensors that --init replaced, and that checkpoints must therefore hold
        with torch.device("meta"):
            self.wte = nn.Embedding(config.vocab_size, config.n_embd)
            self.wpe = nn.Embedding(config.n_positions, config.n_embd)
            blocks: list[Any] = [Block(config) for _ in range(config.n_layer)]
            self.h = nn.ModuleList(blocks)
            self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.load_state_dict(pretrained, assign=True)
        if cfg.lora_dim:
            self.requires_grad_(False)
            for block in blocks:
                block.attn["c_attn"] = LoRA(block.attn["c_attn"], cfg.lora_dim, cfg.lora_alpha or 0, cfg.lora_dropout)

    def trained(self) -> list[str]:
        return [name for name, p in self.named_parameters() if p.requires_grad]

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Runs, wanted: Tensor | None, cache: Cache | None = None
    ) -> Tensor:
        x = self.wte(ids) + self.wpe(positions)  # (N, D)
        for block in self.h:
            x = block(x, rows, wanted if block is self.h[-1] else None, cache)
        return self.ln_f(x)  # (M, D)

    def logits(self, h: Tensor) -> Tensor:
        return F.linear(h, self.wte.weight).float()

    def forward(self, batch: Batch, smoothing: float = 0.0) -> Tensor:
        """The cross-entropy, summed over the batch's targets."""
        h = self.hidden(batch.ids, batch.positions, batch.rows, batch.predictors)
        return HeadLoss.apply(h, self.wte.weight, batch.targets, smoothing, torch.is_grad_enabled())


# ---------------------------------------------------------------------------------------------------------------------
# Loss

LOGITS_AT_ONCE = 2**24  # on a CPU; a GPU takes eight times as many


class HeadLoss(torch.autograd.Function):
    """The summed, label-smoothed cross-entropy of h @ weight.T.

    The gradient, softmax minus the smoothed target, is taken back through the head at once, a chunk of targets at a
    time and in place. So the (M, V) logits exist only once, in part, and are not kept for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, targets: Tensor, smoothing: float, need_grad: bool) -> Tensor:
        wide = torch.float32 if need_grad or h.is_mps else torch.float64  # a perplexity magnifies a sum's rounding
        loss, d_h = h.new_zeros((), dtype=wide), torch.empty_like(h)
        d_weight = torch.zeros_like(weight) if need_grad and weight.requires_grad else None
        if torch.is_autocast_enabled(h.device.type):
            weight = weight.to(torch.get_autocast_dtype(h.device.type))  # once, not for every chunk
        size = max(1, LOGITS_AT_ONCE * (8 if h.is_cuda else 1) // len(weight))
        for chunk in (slice(start, start + size) for start in range(0, len(h), size)):
            logits, target = F.linear(h[chunk], weight).float(), targets[chunk, None]
            logits -= logits.amax(1, keepdim=True)
            picked = torch.lerp(logits.gather(1, target), logits.mean(1, keepdim=True), smoothing)
            total = logits.exp_().sum(1, keepdim=True)
            loss += (total.log() - picked).sum(dtype=wide)
            if need_grad:
                logits.div_(total).sub_(smoothing / len(weight))
                d_logits = logits.scatter_add_(1, target, torch.full_like(total, smoothing - 1)).to(weight.dtype)
                d_h[chunk] = d_logits @ weight
                if d_weight is not None:
                    d_weight += d_logits.T @ h[chunk]
        ctx.save_for_backward(d_h, d_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if d is None else d * grads[0] for d in ctx.saved_tensors), None, None, None


# ---------------------------------------------------------------------------------------------------------------------
# Optimizer


class AdamW(torch.optim.Optimizer):
    """The original's rule. Unlike torch's: epsilon is added before the (optional) bias correction, decay comes last."""

    def __init__(self, groups: Iterable[dict[str, Any]], cfg: Config) -> None:
        super().__init__(groups, {"lr": cfg.lr})
        self.betas = (cfg.adam_beta1, cfg.adam_beta2)
        self.epsilon = cfg.adam_epsilon
        self.correct_bias = cfg.correct_bias

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = group["params"]
            for p in params:
                if not self.state[p]:
                    self.state[p].update(
                        step=torch.zeros((), dtype=torch.int64),
                        exp_avg=torch.zeros_like(p),
                        exp_avg_sq=torch.zeros_like(p),
                    )
                self.state[p]["step"] += 1
            (beta1, beta2), t = self.betas, int(self.state[params[0]]["step"])
            grads = [p.grad for p in params]
            m, v = ([self.state[p][moment] for p in params] for moment in ("exp_avg", "exp_avg_sq"))
            torch._foreach_lerp_(m, grads, 1 - beta1)
            torch._foreach_mul_(v, beta2)
            torch._foreach_addcmul_(v, grads, grads, 1 - beta2)
            scale = torch._foreach_sqrt(v)
            torch._foreach_add_(scale, self.epsilon)
            correction = math.sqrt(1 - beta2**t) / (1 - beta1**t) if self.correct_bias else 1.0
            torch._foreach_addcdiv_(params, m, scale, -group["lr"] * correction)
            torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])


def make_optimizer(model: GPT2, cfg: Config) -> AdamW:
    groups: dict[float, list[Tensor]] = {}
    for name in model.trained():
        decay = 0.0 if cfg.no_decay_bias and "bias" in name else cfg.weight_decay
        groups.setdefault(decay, []).append(model.get_parameter(name))
    return AdamW([{"params": params, "weight_decay": decay} for decay, params in groups.items()], cfg)


def cycle_points(cfg: Config) -> tuple[list[int], list[float]]:
    with suppress(ValueError):
        steps, rates = [int(s) for s in cfg.i_steps.split(",")], [float(r) for r in cfg.i_lrs.split(",")]
        if len(steps) == len(rates) and steps == sorted(steps):
            return steps, rates
    raise UserError("--i_steps and --i_lrs must be lists of equal length, the steps rising: 0,100,500 and 0,1e-3,0")


def learning_rate(cfg: Config, step: int, steps: int) -> float:
    """For update `step`, counted from 0, of a schedule of `steps`."""
    if cfg.lr_scheduler == "cycle":
        points, rates = cycle_points(cfg)
        return float(np.interp(step, points, rates, left=rates[-1]))
    if cfg.lr_scheduler in ("inv_sqrt", "dev_perf"):
        return cfg.lr
    if cfg.lr_scheduler == "cosine" and step >= cfg.warmup_steps:  # the original's counts its phase from step 0
        return cfg.lr * common.lr_factor("cosine", step, 0, steps) if step else 0.0
    return cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, steps)


# ---------------------------------------------------------------------------------------------------------------------
# Generation


def restrict(logits: Tensor, history: Tensor, stops: Tensor, cfg: Config) -> Tensor:
    """Apply the rules on what a hypothesis may add, given the tokens (rows, t) that it has generated."""
    n, length = cfg.no_repeat_ngram_size, history.shape[1]
    if cfg.repetition_penalty != 1:
        used = logits.gather(1, history)
        logits.scatter_(1, history, torch.where(used < 0, used * cfg.repetition_penalty, used / cfg.repetition_penalty))
    if length < cfg.min_length:
        logits[:, stops] = -math.inf
    if 0 < n <= length:
        grams = history.unfold(1, n, 1)  # (rows, t - n + 1, n)
        repeats = (grams[..., :-1] == history[:, None, length - n + 1 :]).all(2)
        logits.scatter_add_(1, grams[..., -1], torch.where(repeats, -math.inf, 0.0))
    return logits


def beam_search(model: GPT2, prompts: Sequence[Sequence[int]], cfg: Config, device: torch.device) -> list[list[int]]:
    """The original's search: the best K continuations are taken, and those that stop leave the beam for good.

    A prompt leaves the batch once none of its hypotheses can still win, which does not change the result.
    """
    batch = common.to_device(completions.for_prompts([ids[cfg.eval_len - cfg.seq_len :] for ids in prompts]), device)
    stops = torch.tensor([model.config.eos_token_id, *cfg.eos_token_id], device=device)
    cache, lengths = Cache(), batch.positions[batch.predictors] + 1
    h = model.hidden(batch.ids, batch.positions, batch.rows, batch.predictors, cache)
    visible = (torch.arange(batch.rows.rows.shape[1], device=device) < lengths[:, None])[:, None]  # (B, 1, T)
    scores, history = h.new_zeros(len(h), 1, dtype=torch.float32), lengths.new_zeros(len(h), 1, 0)  # one empty beam
    active = list(range(len(prompts)))
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * len(prompts)
    for length in range(1, cfg.eval_len + 1):
        log_probs = restrict(model.logits(h), history.flatten(0, 1), stops, cfg).log_softmax(1)  # (B * K, V)
        totals = log_probs.add_(scores.view(-1, 1)).view(len(active), -1)
        scores, index = totals.topk(min(cfg.beam, totals.shape[1]))  # (B, K)
        parent, token = (index // log_probs.shape[1])[..., None], index % log_probs.shape[1]
        history = torch.cat([history.take_along_dim(parent, 1), token[..., None]], 2)  # (B, K, length)

        ended = torch.isin(token, stops) | (length == cfg.eval_len)
        finals, beams = (scores.masked_fill(~ended, -math.inf) / length**cfg.length_penalty).max(1)
        for row, (prompt, final) in enumerate(zip(active, finals.tolist())):
            if final > best[prompt][0]:
                best[prompt] = final, history[row, beams[row]].tolist()
        scores = scores.masked_fill(ended, -math.inf)
        reachable = scores.amax(1) / (cfg.eval_len if cfg.length_penalty >= 0 else length + 1) ** cfg.length_penalty
        rows = [row for row, bound in enumerate(reachable.tolist()) if bound > best[active[row]][0]]
        if not rows:
            break
        if len(rows) < len(active):
            active, cache.layers = [active[row] for row in rows], {k: v[:, rows] for k, v in cache.layers.items()}
            scores, history, parent, visible, lengths = (x[rows] for x in (scores, history, parent, visible, lengths))

        width = scores.shape[1]
        itself = torch.eye(width, dtype=torch.bool, device=device).expand(len(active), -1, -1)
        cache.visible = visible = torch.cat([visible.take_along_dim(parent, 1), itself], 2)
        positions, runs = (lengths + length - 1).repeat_interleave(width), Runs.of([width] * len(active))
        h = model.hidden(history[..., -1].flatten(), positions, common.to_device(runs, device), None, cache)
    return [ids for _, ids in best]


# ---------------------------------------------------------------------------------------------------------------------
# Set-up


def write_demo() -> None:
    """Records of the shapes world, and a tiny GPT-2 with random weights: the adapter learns everything."""
    from transformers import GPT2Config, GPT2LMHeadModel

    common.say(f"writing the demo's files to {DEMO}")
    torch.manual_seed(0)
    with files.create_folder(DEMO) as folder, weights.loading("the demo's model"):
        shapes.write_records(folder)
        sizes: Any = dict(n_embd=96, n_layer=3, n_head=4, n_positions=128, bos_token_id=0, eos_token_id=0)
        config = GPT2Config(vocab_size=shapes.write_tokenizer(folder / "gpt2"), initializer_range=0.12, **sizes)
        GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")


class Start(NamedTuple):
    """Where the weights come from: a checkpoint of ours (`meta`), one of the original's files, or nowhere."""

    path: str = ""
    resume: bool = False
    meta: dict[str, Any] | None = None


def find_start(cfg: Config, best: bool) -> Start:
    for flag, path in [("out_dir", cfg.out_dir), ("init", cfg.init)]:
        with blame(flag):
            places = [files.join(path, "best"), path] if best else [path]
            ours = next(filter(None, map(common.find_checkpoint, places)), None) if path else None
            if ours:
                return Start(ours[0], flag == "out_dir", ours[1])
    if cfg.init and not files.exists(cfg.init):
        raise UserError(f"--init: {cfg.init} does not exist")
    return Start(cfg.init)


def build_model(cfg: Config, start: Start) -> tuple[GPT2, dict[str, Any]]:
    """The model with its starting weights, on the CPU, and what identifies it. Fills in the flags left open."""
    state: dict[str, Tensor] = {}
    if start.path:
        with blame("init"):
            state = dict(checkpoints.read(start.path, "model")) if start.meta else gpt2.read_original(start.path)
    rank = gpt2.rank_of(state)
    if rank and cfg.lora_alpha is None:
        raise UserError(f"{start.path} does not store its adapter's alpha; give --lora_alpha (32 in the paper's runs)")
    cfg.lora_dim = rank if cfg.lora_dim is None else cfg.lora_dim
    cfg.lora_alpha = 128.0 if cfg.lora_alpha is None else cfg.lora_alpha
    with blame("model_card"):
        config, pretrained = gpt2.read_pretrained(cfg.model_card, cfg.offline)
    if cfg.seq_len > config.n_positions:
        raise UserError(f"--seq_len {cfg.seq_len} is more than the {config.n_positions} positions of {cfg.model_card}")
    if not all(0 <= i < config.vocab_size for i in cfg.eos_token_id):
        raise UserError(f"--eos_token_id must be below the vocabulary's size, {config.vocab_size}")
    identity = {
        "model_card": common.fingerprint(pretrained.values()),
        **{name: getattr(cfg, name) for name in MODEL_FLAGS},
    }

    torch.manual_seed(cfg.seed)
    model = GPT2(cfg, config, pretrained)
    if start.path:
        partial = cfg.init_partial and not start.resume
        if start.meta and (start.resume or (rank and not partial)):  # a fully tuned model may get a new adapter
            common.require_same(start.path, start.meta, identity)
        # A file holds an adapter, a whole model, or both. Beside an adapter, ours hold only what --init changed.
        has_base = not rank or (not start.meta and any("lora_" not in name for name in state))
        required = [name for name in model.state_dict() if (rank if "lora_" in name else has_base)]
        model.changed = common.load_weights(model, state, required, start.path, partial)
    return model, identity


def encoder_for(cfg: Config) -> Encoder:
    return Encoder(gpt2.hub_name(cfg.model_card), cfg.offline)


def source_for(cfg: Config, flag: str) -> Source:
    return Source(getattr(cfg, flag), cfg.context_column, cfg.completion_column, cfg.tokenize_e2e)


def open_table(cfg: Config, flag: str, encoder: Encoder) -> Table | None:
    with blame(flag):
        return Table(source_for(cfg, flag), encoder) if getattr(cfg, flag) else None


def open_references(cfg: Config) -> References | None:
    flag = "input_file" if cfg.input_file else "valid_data"
    if not cfg.generate or not getattr(cfg, flag):
        return None
    with blame(flag):
        pairs = list(source_for(cfg, flag).pairs())
    groups = References.group(pairs, cfg.filter, cfg.ref_unique_file, cfg.eval_samples)
    benchmark = pairs[0].benchmark if cfg.ref_type == "auto" else cfg.ref_type
    return References(pairs, groups, benchmark, cfg.ref_num, cfg.tokenize, cfg.lower)


def batch_builder(cfg: Config, model: GPT2, table: Table, training: bool) -> BatchBuilder:
    if table.largest_id >= model.config.vocab_size:
        raise UserError(f"{table.url} has the token id {table.largest_id}, which {cfg.model_card} does not know")
    return BatchBuilder(
        table, Order([table.count], cfg.seed if training else 0), cfg.seq_len, cfg.obj if training else "clm"
    )


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def held_out_loss(model: GPT2, held_out: BatchBuilder | None, cfg: Config, device: torch.device) -> dict[str, float]:
    """The loss per completion token, without smoothing; each row counts once."""
    if held_out is None:
        return {}
    limit = cfg.eval_samples if cfg.loss_samples is None else cfg.loss_samples
    positions = range(held_out.table.count)[: limit or None]
    requests = common.my_batches(positions, cfg.valid_batch_size)
    sums = np.zeros(3)
    with common.evaluating(model, cfg, device), common.prefetch(held_out, requests, cfg.workers, device) as loader:
        for batch, tally in common.track(loader, "held-out loss", len(requests)):
            sums += float(model(batch)), len(batch.targets), tally.counts["cut_rows"]
    loss, targets, cut = np.sum(common.gather([sums]), 0).tolist()
    if not targets:
        raise UserError(f"--valid_data: no completion starts within --seq_len {cfg.seq_len}")
    return {"loss": loss / targets, "perplexity": perplexity(loss / targets), "cut_rows": int(cut)}


def generate_all(model: GPT2, prompts: list[list[int]], cfg: Config, device: torch.device) -> list[list[int]]:
    """Each distinct prompt is searched once; ranks share them."""
    distinct = sorted(set(map(tuple, prompts)), key=lambda ids: (len(ids), ids))
    if max(map(max, distinct)) >= model.config.vocab_size:
        raise UserError(f"a context has the token id {max(map(max, distinct))}, which {cfg.model_card} does not know")
    mine, found = distinct[common.rank() :: common.world_size()], []
    with common.evaluating(model, cfg, device):
        for i in common.track(range(0, len(mine), cfg.batch_size), "generating"):
            found += beam_search(model, mine[i : i + cfg.batch_size], cfg, device)
    results = dict(common.gather(list(zip(mine, found))))
    return [results[tuple(ids)] for ids in prompts]


def text_scores(
    references: References, predictions: list[list[int]], encoder: Encoder, cfg: Config
) -> dict[str, float]:
    """Scores the predictions, prints a few, and writes the files that the official scorers read."""
    for ids, prediction in list(zip(references.prompts(encoder), predictions))[:3]:
        common.say(f"{encoder.decode(ids)}  ->  {first_paragraph(encoder.decode(prediction))}")
    name = "references.txt" if references.benchmark == "e2e" else "references"
    pred_url = cfg.output_pred_file or files.join(cfg.out_dir, "samples", "predictions.txt")
    ref_url = cfg.output_ref_file or files.join(cfg.out_dir, "samples", name)
    return common.on_rank_0(functools.partial(references.score, predictions, encoder, pred_url, ref_url))


def generation_scores(
    model: GPT2, references: References | None, cfg: Config, device: torch.device
) -> dict[str, float]:
    if references is None:
        return {}
    encoder = encoder_for(cfg)
    predictions = generate_all(model, references.prompts(encoder), cfg, device)
    is_elsewhere = cfg.output_file.startswith("/") or "://" in cfg.output_file
    url = cfg.output_file if is_elsewhere else files.join(cfg.out_dir, cfg.output_file)
    common.on_rank_0(functools.partial(references.write_ids, url, predictions, cfg.eval_len))
    return text_scores(references, predictions, encoder, cfg)


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    encoder, references = encoder_for(cfg), open_references(cfg)
    if cfg.sample_file and references:
        with blame("sample_file"):
            predictions = references.read_ids(cfg.sample_file)
        scores = text_scores(references, predictions, encoder, cfg)
    else:
        table, start = open_table(cfg, "valid_data", encoder), find_start(cfg, cfg.best)
        if not table and not references:
            raise UserError("nothing to evaluate: give --valid_data, or --generate with --input_file")
        model = build_model(cfg, start)[0].to(device)
        common.say(f"weights: {start.path or cfg.model_card}")
        scores = {"step": start.meta["step"]} if start.meta else {}
        scores.update(held_out_loss(model, batch_builder(cfg, model, table, False) if table else None, cfg, device))
        scores.update(generation_scores(model, references, cfg, device))
    common.report(cfg.out_dir, scores)
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Sampling and export


def sample(cfg: Config, device: torch.device) -> str:
    if not (cfg.prompt or cfg.valid_data):
        raise UserError("--mode sample needs --prompt")
    encoder = encoder_for(cfg)
    pair = Pair("--prompt", cfg.prompt, "") if cfg.prompt else next(source_for(cfg, "valid_data").pairs())
    ((context, _),) = encoder.encode([pair])
    model = build_model(cfg, find_start(cfg, cfg.best))[0].to(device)
    (ids,) = generate_all(model, [context], cfg, device)
    record = {"prompt": encoder.decode(context), "text": first_paragraph(encoder.decode(ids))}
    common.say(f"{record['prompt']}\n{record['text']}")
    common.on_rank_0(lambda: text.write_json(files.join(cfg.out_dir, "samples", "sample.json"), record))
    return record["text"]


def export(cfg: Config) -> None:
    """Write export/merged/ for transformers and, if there is an adapter, export/adapter/ for PEFT."""
    model, _ = build_model(cfg, find_start(cfg, cfg.best))
    state, folder, tokenizer = model.state_dict(), files.join(cfg.out_dir, "export"), None
    with suppress(UserError):  # a model that only ever read token ids may have none
        tokenizer = encoder_for(cfg).tokenizer

    def write() -> None:
        alpha, base = cfg.lora_alpha or 0, gpt2.hub_name(cfg.model_card)
        gpt2.write_transformers(f"{folder}/merged", state, alpha / (cfg.lora_dim or 1), model.config, tokenizer)
        if cfg.lora_dim and model.changed:  # the adapter belongs to the weights that --init brought
            base = f"{folder}/base"
            gpt2.write_transformers(base, state, 0.0, model.config, tokenizer)
        if cfg.lora_dim:
            base = os.path.abspath(base) if os.path.isdir(base) else base
            gpt2.write_peft(f"{folder}/adapter", state, base, alpha, cfg.lora_dropout)

    common.on_rank_0(write)
    common.say(f"wrote {', '.join(f'{folder}/{name}' for name in files.names_in(folder))}")


# ---------------------------------------------------------------------------------------------------------------------
# The loop


class Plan:
    """The sizes of an update, an epoch and the run. Fills in the run's length."""

    def __init__(self, cfg: Config, rows: int) -> None:
        self.size = cfg.global_batch or cfg.train_batch_size * cfg.gradient_accumulation_steps * common.world_size()
        self.accumulation = max(common.accumulation(self.size, cfg.train_batch_size), cfg.gradient_accumulation_steps)
        self.epoch = math.ceil(rows / self.size)
        cycle = cycle_points(cfg)[0][-1] if cfg.lr_scheduler == "cycle" else None
        lengths = [n for n in (cfg.steps or cycle, self.epoch * (cfg.num_epochs or 0)) if n]
        if not lengths:
            raise UserError("give the length of the run with --steps, --num_epochs or --i_steps")
        self.schedule = cfg.schedule_steps = cfg.schedule_steps or lengths[0]
        self.steps = cfg.steps = min(lengths)

    def requests(self, first_step: int, position: int) -> Iterable[range]:
        """For each of this rank's micro-batches, the positions to read."""
        for start in range(position, position + (self.steps - first_step) * self.size, self.size):
            yield from (common.my_share(start, self.size, part, self.accumulation) for part in range(self.accumulation))


def accumulate_gradients(
    parallel: nn.Module, micro_batches: Sequence[Batch], cfg: Config, loss_scale: float
) -> dict[str, Tensor]:
    """An update's forward and backward passes. Returns this rank's share of the loss."""
    device, total = micro_batches[0].ids.device, []
    # The loss is a mean over the targets of the whole update, however it is split over ranks and passes.
    targets = torch.full((), sum(len(batch.targets) for batch in micro_batches), device=device)
    targets = common.sum_over_ranks(targets) + 1e-4  # the original's guard against dividing by zero
    for i, batch in enumerate(micro_batches):
        with common.sync_gradients(parallel, last=i == len(micro_batches) - 1):
            with common.autocast(cfg.precision, device):
                loss = parallel(batch, cfg.label_smooth if cfg.label_smooth > 1e-4 else 0.0) / targets
            (loss * loss_scale * common.world_size()).backward()  # the ranks' gradients are averaged, not summed
        total.append(loss.detach())
    return {"loss": torch.stack(total).sum()}


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    encoder = encoder_for(cfg)
    table, val_table = (open_table(cfg, flag, encoder) for flag in ("train_data", "valid_data"))
    assert table is not None
    references, plan, start = open_references(cfg), Plan(cfg, table.count), find_start(cfg, best=False)
    model, identity = build_model(cfg, start)
    identity.update({name: getattr(cfg, name) for name in TRAINING_FLAGS}, train_data=table.fingerprint)
    if start.resume and start.meta:
        common.require_same(start.path, start.meta, identity)
    build = batch_builder(cfg, model, table, training=True)
    held_out = batch_builder(cfg, model, val_table, training=False) if val_table else None

    saved = {*model.trained(), *model.changed}
    parallel = common.parallelize(model, list(model.h), cfg, device)
    optimizer = make_optimizer(model, cfg)
    progress = common.restore(start.path, start.meta if start.resume else None, model, optimizer)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    common.say(f"training {trained:,} parameters on {common.world_size()} x {device.type} in {cfg.precision}")
    common.say(f"{plan.steps} updates ({plan.epoch} an epoch) of {plan.size} rows; accumulation {plan.accumulation}")

    requests, validation = plan.requests(progress.step, progress.positions.setdefault("train", 0)), {}
    with common.Log(cfg, progress) as log, common.prefetch(build, requests, cfg.workers, device) as loader:
        for step in range(progress.step, plan.steps):
            with log.timing("step_time"):
                with log.timing("data_time"):
                    micro_batches, tallies = zip(*[next(loader) for _ in range(plan.accumulation)])
                common.seed_step(cfg.seed, step)
                terms = accumulate_gradients(parallel, micro_batches, cfg, progress.loss_scale(cfg.precision))
                lr = learning_rate(cfg, step, plan.schedule)
                row = common.update(
                    optimizer, progress, terms, tallies, lr=lr, clip=cfg.clip, precision=cfg.precision, stop=stop
                )
                progress.positions["train"] += plan.size
            log.check_data(tallies)

            due = common.is_due(progress.step, cfg.eval_every, plan.steps) or progress.step % plan.epoch == 0
            validation = held_out_loss(model, held_out, cfg, device) if due else {}
            log.step({**row, "perplexity": perplexity(row["loss"])}, validation)
            if validation and validation["loss"] < (math.inf if progress.best is None else progress.best):
                progress.best = validation["loss"]
                common.save_checkpoint(cfg, model, saved, None, progress, identity)
            if progress.should_save(cfg.save_every, plan.steps):
                log.flush()
                folder = common.save_checkpoint(cfg, model, saved, optimizer, progress, identity)
            if progress.stopping:
                common.stopped(progress.step, folder)
                return

    stop.release()
    if validation and (not cfg.best or validation["loss"] == progress.best):
        scores = generation_scores(model, references, cfg, device)
        common.report(cfg.out_dir, {"step": progress.step, **validation, **scores})
    elif held_out or references:  # the best weights are earlier ones, or there was no update left to do
        evaluate(cfg, device)
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Main


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        if cfg.offline:
            os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
        if any(str(value).startswith(str(DEMO)) for value in vars(cfg).values()) and not DEMO.exists():
            write_demo()  # before the ranks meet: afterwards, transformers saves a model only on rank 0
        stop = common.StopRequest(cfg.out_dir, listen=cfg.mode == "train")
        with stop, common.processes(cfg.device) as device, common.exclusive(cfg.out_dir, cfg.mode):
            cfg.precision = common.pick_precision(cfg.precision, device)
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "sample":
                sample(cfg, device)
            else:
                export(cfg)


if __name__ == "__main__":
    main()
