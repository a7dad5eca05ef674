"""LoRA: fine-tune GPT-2 or a chat model, from the raw data to the scores.

    python train_lora_gpt2.py                                        # the demo: no network, no files
    python train_lora_gpt2.py --preset chat --train_data chats.jsonl --val_fraction 0.1 --out_dir runs/mine
    python train_lora_gpt2.py --mode predict --init runs/mine --inputs prompts.csv --output answers.csv

The model stays frozen, and two thin matrices beside a projection learn a change to its weights. This is Hu et al. 2021,
as built in microsoft/LoRA, whose flags and files work here. So do PEFT's adapters.

Map of this file (data/lora/ reads and writes the files; docs/developing.md shows how to edit):

    Config       every flag
    Model        the LoRA layers; LanguageModel with its loss terms; GPT2; Decoder, for Llama and its like
    Optimizer    the original's AdamW, and its schedules
    train        the loop
    Decoding     beam search and sampling
    Evaluation
    Answers      predict, from_pretrained, the chat in the terminal, export
    Details      the chunked loss, attention on packed rows, Plan, building the model
    Presets, main

Shapes: B rows, T tokens in a row, N tokens in a batch, M targets, K beams, S cached tokens, H heads, D width, r rank,
V vocabulary.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import former
    from data.batching import loader
    from data.batching.order import Tally, generator
    from data.batching.packing import Runs
    from data.console import say, world_size
    from data.errors import UserError, blame, exit_on_user_error
    from data.formats import files, text, weights
    from data.lora import adapters, batches, demo, encoders, evals, families, original, terminal
    from data.lora import export as lora_export
    from data.lora import flags as lora_flags
    from data.lora.batches import Batch
    from data.run import answers, checkpoints, costs, exports, fields, flags, predictor
    from data.run.fields import fixed, inherited, option, per_start, pretrained, shape, source
    from data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share
else:  # installed as nanorecipes
    from . import common
    from .data import former
    from .data.batching import loader
    from .data.batching.order import Tally, generator
    from .data.batching.packing import Runs
    from .data.console import say, world_size
    from .data.errors import UserError, blame, exit_on_user_error
    from .data.formats import files, text, weights
    from .data.lora import adapters, batches, demo, encoders, evals, families, original, terminal
    from .data.lora import export as lora_export
    from .data.lora import flags as lora_flags
    from .data.lora.batches import Batch
    from .data.run import answers, checkpoints, costs, exports, fields, flags, predictor
    from .data.run.fields import fixed, inherited, option, per_start, pretrained, shape, source
    from .data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share

if TYPE_CHECKING:
    from transformers import GPT2Config, PreTrainedModel

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    """Each field is a flag, and its comment is the help; a star puts it into the short --help.

    A plain default may change between the starts of a run. The markers are defined in data/run/fields.py.
    """

    # The run. per_start: never taken over from a checkpoint
    preset: str = ""  # * named settings; --config and flags win over them
    config: str = per_start("")  # * a YAML file of flags
    mode: Literal["train", "eval", "sample", "predict", "export"] = per_start("train")  # * what to do
    out_dir: str = per_start("")  # * folder or URL, resumed if it has a checkpoint; default: $PT_OUTPUT_DIR or in runs/
    run_name: str = ""  # the run's name in wandb
    init: str = per_start("")  # * starting weights: our run, checkpoint or export; PEFT's adapter; the original's .pt
    init_partial: bool = per_start(False)  # let --init leave out, and list, the tensors that do not fit
    best: bool = False  # * evaluate, sample and export the weights with the lowest validation loss, not the last
    seed: int = fixed(10)  # * seed of the adapter, the sample order, dropout and sampling
    offline: bool = per_start(False)  # use local model files only, and keep wandb offline
    dry_run: bool = per_start(False)  # * say what training would cost, and stop; needs no weights, data or GPU
    world_size: CountOrZero = per_start(0)  # for --dry_run: the number of devices; default: the launcher's
    inputs: str = per_start("")  # * for --mode predict: prompts or chats, in any format that --train_data takes
    output: str = per_start("")  # * its answers: .jsonl, .csv or .parquet; for --dry_run, a JSON file of its figures

    # Model. pretrained, shape: --init brings it along, and a run cannot change it
    model_card: str = pretrained("gpt2.md")  # * gpt2.sm, gpt2.md, gpt2.lg; a Llama, Qwen, ... by hub name or folder
    lora_dim: CountOrZero | None = shape(None)  # * the rank; 0 fine-tunes every weight. Default: as in --init, or 0
    lora_alpha: float | None = shape(None)  # * the adapter is scaled by alpha / rank. Default: 128
    lora_targets: list[str] = shape([])  # * projections to adapt: q_proj up_proj ..., or all. Default: queries, values
    lora_ranks: dict[str, int] = shape({})  # other ranks for some projections, such as down_proj=32
    lora_alphas: dict[str, float] = shape({})  # other alphas, likewise
    rslora: bool = shape(False)  # scale by alpha / sqrt(rank), which suits high ranks (Kalajdzievski 2023)
    lora_dropout: Amount = fixed(0.0, below=1)  # dropout on the adapter's input

    # Data. source: names data. fixed: a run cannot change it
    train_data: str = source("")  # * a table (CSV, JSON, parquet) of pairs or chats; plain text; E2E, WebNLG or DART
    val_data: str = source("")  # * held-out rows; default: the validation split of --train_data, if it has one
    valid_data: str = source("")  # the original's name for --val_data
    val_split: str = ""  # the split to hold out, such as test; default: val, valid, validation or dev
    val_fraction: Amount = fixed(0.0, below=1)  # * the share of --train_data to hold out, if it has no validation split
    context_column: str = ""  # * the input's column; default: instruction, then context, input, prompt or source
    completion_column: str = ""  # * the column to be learnt; default: completion, ref, output, response or target
    data_kind: Literal["auto", "pairs", "records", "plain"] = "auto"  # plain: prompts are continued. auto: as trained
    chat_template: str = inherited("auto")  # auto: the model's own, else plain; for GPT-2, pairs. Or a Jinja file
    tokenize_e2e: bool = True  # split the references of E2E's CSV into words, as in the original's text files
    seq_len: Length = fixed(512)  # * tokens in a row; longer rows are cut
    workers: CountOrZero = 0  # loader processes for each rank

    # Optimisation
    steps: Count | None = None  # * length of the run in optimizer updates
    num_epochs: Count | None = None  # * passes over the data; with --steps too, the first to be reached ends the run
    schedule_steps: Count | None = None  # length of the schedule; default: --steps, or that of the run
    global_batch: Count | None = None  # * rows in an update; default: batch * accumulation * ranks
    train_batch_size: BatchSize = 8  # * rows in one rank's forward pass
    gradient_accumulation_steps: Count = 1  # forward passes in an update; --global_batch raises it as needed
    obj: Literal["clm", "jlm"] = fixed("clm")  # clm learns the completion, jlm the context too
    label_smooth: Amount = option(0.0, below=1)  # label smoothing, in training only
    lr: Amount = 1e-5  # * peak learning rate
    lora_b_lr_ratio: Amount = 1.0  # the B matrices learn at this many times --lr (LoRA+, Hayou et al. 2024)
    lr_scheduler: Literal["linear", "cosine", "constant", "cycle", "inv_sqrt", "dev_perf"] = "linear"  # the schedule
    warmup_steps: CountOrZero = 0  # * updates of linear warm-up from 0
    i_steps: str = "0"  # for the schedule cycle: the steps, with commas, at which the rate is --i_lrs
    i_lrs: str = "0.00025"  # for the schedule cycle: the rates at --i_steps
    weight_decay: Amount = 0.01  # applied after each update
    no_decay_bias: bool = False  # leave biases undecayed
    adam_beta1: Amount = option(0.9, below=1)  # decay of Adam's first moment
    adam_beta2: Amount = option(0.98, below=1)  # decay of Adam's second moment
    adam_epsilon: float = option(1e-6, least=1e-12)  # Adam's epsilon, added before the bias correction
    correct_bias: bool = False  # use Adam's bias correction
    clip: Amount = 0.0  # largest gradient norm; 0 for no limit

    # Evaluation and sampling
    valid_batch_size: BatchSize = 4  # held-out rows in a forward pass
    eval_samples: CountOrZero = 0  # * at most this many rows for the loss, and contexts for the scores; 0 for all
    loss_samples: CountOrZero | None = None  # another limit for the loss alone, which is taken more often
    generate: bool = False  # * after training, or in --mode eval: generate for each context and score the texts
    prompt: str = ""  # * the context for --mode sample; without one, that mode is a chat in the terminal
    system: str = per_start("")  # the system's text in --mode sample
    batch_size: BatchSize = 10  # contexts that the beam search takes at once; in training see --train_batch_size
    beam: Count = 1  # * hypotheses that the search keeps; 1 is greedy
    temperature: Amount | None = None  # * above 0, tokens are drawn. Default: 1 with --top_p or --top_k, else 0
    top_p: Share = 1.0  # draw among the likeliest tokens that together have this probability
    top_k: CountOrZero = 0  # draw among this many of the likeliest tokens; 0 for all
    eval_len: Count = 256  # * tokens generated at most
    min_length: CountOrZero = 0  # tokens generated before a stop is allowed
    length_penalty: float = 1.0  # a hypothesis's score is divided by its length to this power
    no_repeat_ngram_size: CountOrZero = 4  # no n-gram is generated twice; 0, the default but for GPT-2, allows it
    repetition_penalty: float = option(1.0, least=1e-12)  # above 1, tokens already generated become less likely
    eos_token_id: list[int] = option([])  # stop tokens besides the model's own
    ref_type: Literal["auto", "e2e", "webnlg", "dart"] = "auto"  # which benchmark's scores; auto goes by the data
    ref_num: Count = 4  # WebNLG and DART: references for each context
    tokenize: bool = False  # split off punctuation before scoring
    lower: bool = False  # lower the case before scoring
    filter: Literal["all", "seen", "unseen"] = "all"  # WebNLG: which categories to score
    ref_unique_file: str = ""  # a file with a group id for each row; a group, not a context, then shares references
    input_file: str = ""  # contexts and references for the scores; default: the held-out rows
    sample_file: str = per_start("")  # score these stored predictions, without running a model
    output_file: str = per_start("beam_prediction.jsonl")  # generated ids, inside --out_dir
    output_pred_file: str = per_start("")  # generated texts; default: <out_dir>/samples/predictions.txt
    output_ref_file: str = per_start("")  # references; default: references.txt or references/ in <out_dir>/samples

    # Logging and checkpoints
    log_every: CountOrZero = 100  # * updates between rows of metrics.jsonl
    eval_every: CountOrZero = 2000  # * updates between validations; there is one after each epoch too
    save_every: CountOrZero = 500  # * updates between checkpoints
    keep_checkpoints: CountOrZero = 0  # how many of the newest checkpoints to keep; 0 for all
    wandb: bool = per_start(False)  # * log to Weights & Biases
    wandb_project: str = ""  # the project in wandb
    wandb_entity: str = ""  # the team in wandb
    tensorboard: bool = per_start(False)  # log to <out_dir>/tensorboard

    # Hardware
    device: str = per_start("auto")  # * cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = per_start("auto")  # * auto: bf16 if the GPU has it, else fp32
    keep_fp32: str = per_start("auto")  # all or none; auto: all if a few rows show that --precision fails
    parallel: Literal["ddp", "fsdp", "hybrid"] = per_start("ddp")  # * fsdp shards the model; hybrid, within each node
    zero2: bool = per_start(False)  # with fsdp or hybrid: keep parameters gathered until the backward pass
    gradient_checkpointing: bool = False  # * recompute each block in the backward pass, to save memory
    compile: bool = per_start(False)  # torch.compile each block
    profile: bool = per_start(False)  # trace a few updates, and print the costliest operations


# ---------------------------------------------------------------------------------------------------------------------
# Model


class Linear(nn.Module):
    """A place for one of GPT-2's layers, which store their weights as (in, out). For a new layer use nn.Linear."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs, device="meta"))
        self.bias = nn.Parameter(torch.empty(outputs, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class LoRALinear(nn.Module):
    """Any projection, with a low-rank change: W x + scale * B A x (equation 3)."""

    def __init__(self, base: nn.Linear | Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        self.is_transposed = isinstance(base, Linear)
        self.scale = scale
        self.dropout = dropout
        inputs, outputs = base.weight.shape if self.is_transposed else base.weight.T.shape
        bound = inputs**-0.5
        self.lora_A = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank))  # zero: step 0 is the pretrained model

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # (N, in)
        frozen = F.linear(tokens, self.weight.T if self.is_transposed else self.weight, self.bias)  # (N, out)
        low = F.linear(F.dropout(tokens, self.dropout, self.training), self.lora_A)  # (N, r)
        changed = torch.addmm(frozen, low, self.lora_B.T, alpha=self.scale)
        return changed.unflatten(0, x.shape[:-1])


class LoRA(Linear):
    """The original's layer: GPT-2's fused q, k, v projection, with one low-rank change to q and another to v."""

    def __init__(self, base: Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(*base.weight.shape)
        self.weight = base.weight
        self.bias = base.bias
        self.scale = alpha / rank
        self.dropout = dropout
        width = len(base.weight)
        bound = width**-0.5
        self.lora_A = nn.Parameter(torch.empty(2 * rank, width).uniform_(-bound, bound))  # A_q above A_v
        self.lora_B = nn.Parameter(torch.zeros(2 * width, rank))  # B_q above B_v

    def forward(self, x: Tensor) -> Tensor:
        low = F.linear(F.dropout(x, self.dropout, self.training), self.lora_A)  # (N, 2r)
        up = original.spread(self.lora_B)  # (3D, 2r): B_q and B_v in their places, with zeros for k
        return torch.addmm(super().forward(x), low, up.T, alpha=self.scale)  # (N, 3D)


class LanguageModel(nn.Module):
    """A pretrained model with adapters, on rows packed end to end. Any weight that is added to it trains."""

    config: Any  # transformers'
    prefix: str  # of the names that its weights have in transformers' base model
    ends: list[int]  # the tokens that end a text

    def blocks(self) -> list[Any]:
        """The repeated layers, each of which FSDP shards and --compile compiles by itself."""
        raise NotImplementedError

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Any, wanted: Tensor | None, cache: Cache | None = None
    ) -> Tensor:
        """(N,) -> (M, D): the last layer's states of the tokens `wanted`, or of all."""
        raise NotImplementedError

    def output_weight(self) -> Tensor:
        """(V, D)"""
        raise NotImplementedError

    def add_adapters(self, cfg: Config, pretrained: Iterable[str]) -> None:
        """Freeze the pretrained weights, and put a LoRA layer in the place of each chosen projection."""
        self.pretrained = set(pretrained)  # their names
        self.changed: set[str] = set()  # frozen ones that --init replaced, and that checkpoints must therefore hold
        layers = [name for name, layer in self.named_modules() if isinstance(layer, (nn.Linear, Linear))]
        self.projections = [name for name in layers if f"{name}.weight" in self.pretrained and name != "head"]
        if not cfg.lora_dim:
            return
        for name, weight in self.named_parameters():
            if name in self.pretrained:
                weight.requires_grad_(False)
        for name, (rank, alpha) in adapters.chosen(cfg, self.projections).items():
            base: Any = self.get_submodule(name)
            scale = alpha / (math.sqrt(rank) if cfg.rslora else rank)
            if isinstance(base, Linear) and not cfg.lora_targets:
                self.set_submodule(name, LoRA(base, rank, scale * rank, cfg.lora_dropout))
            else:
                self.set_submodule(name, LoRALinear(base, rank, scale, cfg.lora_dropout))

    def trained(self) -> list[str]:
        return list(common.trained(self))

    def own_weights(self) -> list[str]:
        """The tensors that the pretrained model does not bring."""
        return [name for name in self.state_dict() if name not in self.pretrained]

    def logits(self, h: Tensor) -> Tensor:
        with torch.autocast(h.device.type, enabled=False):  # GPT-2's logits are near -100, where bf16 has steps of 0.5
            return F.linear(h.float(), self.output_weight())  # (M, V)

    def counts(self, batch: Batch) -> dict[str, int]:
        """What a loss term can be a mean over."""
        return {"targets": len(batch.targets), "tokens": len(batch.ids)}

    def losses(self, batch: Batch, smoothing: float = 0.0) -> dict[str, common.Term]:
        """The loss terms. One more entry is all that a new term needs: it is averaged, logged and validated."""
        h = self.hidden(batch.ids, batch.positions, batch.rows, batch.predictors)  # (M, D)
        cross_entropy = HeadLoss.apply(h, self.output_weight(), batch.targets, smoothing, torch.is_grad_enabled())
        return {
            "main": common.Term(cross_entropy, over="targets"),
        }

    def forward(self, batch: Batch, smoothing: float = 0.0, named: bool = False) -> Any:
        """The loss terms if `named`, else the summed cross-entropy."""
        terms = self.losses(batch, smoothing)
        return terms if named else terms["main"].total


class Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        width = config.n_embd
        hidden = config.n_inner or 4 * width
        self.heads = config.n_head
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = nn.ModuleDict({"c_attn": Linear(width, 3 * width), "c_proj": Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": Linear(width, hidden), "c_proj": Linear(hidden, width)})

    def forward(self, x: Tensor, rows: Runs, wanted: Tensor | None, cache: Cache | None) -> Tensor:
        """(N, D) -> (N, D), or the rows `wanted` of that."""
        qkv = self.attn["c_attn"](self.ln_1(x))  # (N, 3D)
        # Only attention sees rows side by side. Their padding stands after the real tokens, so causality hides it.
        qkv = rows.pad(qkv)  # (B, T, 3D)
        qkv = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (3, B, H, T, D / H)
        if cache is None:
            q, k, v = qkv.unbind()
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            attended = cache.attend(self, qkv[0], qkv[1:])
        attended = rows.unpad(attended.transpose(1, 2).flatten(2))  # (N, D)
        if wanted is not None:  # in the last block, no later token needs the others
            x = x.index_select(0, wanted)
            attended = attended.index_select(0, wanted)
        x = x + self.attn["c_proj"](attended)
        hidden = F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.mlp["c_proj"](hidden)


class GPT2(LanguageModel):
    """GPT-2 without dropout, as in the original."""

    prefix = ""

    def __init__(self, cfg: Config, config: GPT2Config, pretrained: dict[str, Tensor]) -> None:
        super().__init__()
        self.config = config
        self.ends = families.listed(config.eos_token_id)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd, device="meta")  # tokens, and the output layer too
        self.wpe = nn.Embedding(config.n_positions, config.n_embd, device="meta")  # positions
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.load_state_dict(pretrained, strict=False, assign=True)
        self.add_adapters(cfg, pretrained)
        # Add layers of your own here, or in Block.

    def blocks(self) -> list[Any]:
        return list(self.h)

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Runs, wanted: Tensor | None, cache: Cache | None = None
    ) -> Tensor:
        x = self.wte(ids) + self.wpe(positions)  # (N, D)
        for block in self.h:
            is_last = block is self.h[-1]
            x = block(x, rows, wanted if is_last else None, cache)
        return self.ln_f(x)  # (M, D)

    def output_weight(self) -> Tensor:
        return self.wte.weight


class Decoder(LanguageModel):
    """Llama and its like, as transformers has them. To them a batch is one long row, and attention is ours."""

    prefix = "body."

    def __init__(self, cfg: Config, lm: PreTrainedModel) -> None:
        super().__init__()
        self.config = lm.config
        self.ends = families.listed(lm.generation_config.eos_token_id)
        self.body: Any = lm.base_model.train()
        is_tied = lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
        self.head = None if is_tied else lm.get_output_embeddings()
        self.add_adapters(cfg, self.state_dict())
        # Add layers of your own here.

    def blocks(self) -> list[Any]:
        return list(self.body.layers)

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Any, wanted: Tensor | None, cache: Cache | None = None
    ) -> Tensor:
        packing = (rows, cache)  # transformers hands it on to `attend_within_rows`
        output = self.body(input_ids=ids[None], position_ids=positions[None], use_cache=False, packing=packing)
        h = output.last_hidden_state[0]  # (N, D)
        if wanted is not None:
            h = h.index_select(0, wanted)  # (M, D)
        return h * families.logit_scale(self.config)

    def output_weight(self) -> Tensor:
        return (self.head or self.body.get_input_embeddings()).weight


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
            params = [p for p in group["params"] if p.grad is not None]
            if params:
                self._update(params, group["lr"], group["weight_decay"])

    def _update(self, params: list[Any], lr: float, weight_decay: float) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p]["step"] = torch.zeros((), dtype=torch.int64)
                self.state[p]["exp_avg"] = torch.zeros_like(p)
                self.state[p]["exp_avg_sq"] = torch.zeros_like(p)
            self.state[p]["step"] += 1
        beta1, beta2 = self.betas
        t = int(self.state[params[0]]["step"])
        grads = [p.grad for p in params]
        m = [self.state[p]["exp_avg"] for p in params]
        v = [self.state[p]["exp_avg_sq"] for p in params]

        torch._foreach_lerp_(m, grads, 1 - beta1)  # m = beta1 m + (1 - beta1) g
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, grads, grads, 1 - beta2)  # v = beta2 v + (1 - beta2) g^2
        denominators = torch._foreach_sqrt(v)
        torch._foreach_add_(denominators, self.epsilon)
        correction = math.sqrt(1 - beta2**t) / (1 - beta1**t) if self.correct_bias else 1.0
        torch._foreach_addcdiv_(params, m, denominators, -lr * correction)  # p -= lr m / (sqrt(v) + epsilon)
        torch._foreach_mul_(params, 1 - lr * weight_decay)


def make_optimizer(model: LanguageModel, cfg: Config, leave_out: Iterable[Tensor] = ()) -> torch.optim.Optimizer:
    """For every weight that trains. `leave_out` is for those that a second optimizer takes."""
    decayed = []
    undecayed = []
    faster = []
    for name, p in common.trained(model, leave_out).items():
        if cfg.lora_b_lr_ratio != 1 and name.endswith("lora_B"):
            faster.append(p)
        elif cfg.no_decay_bias and cfg.weight_decay and "bias" in name:
            undecayed.append(p)
        else:
            decayed.append(p)
    groups = [
        {"params": decayed, "weight_decay": cfg.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
        {"params": faster, "weight_decay": cfg.weight_decay, "lr_scale": cfg.lora_b_lr_ratio},
    ]
    return AdamW(groups, cfg)


def learning_rate(cfg: Config, step: int, steps: int) -> float:
    """For update `step`, counted from 0, of a schedule of `steps`."""
    if cfg.lr_scheduler == "cycle":
        points, rates = lora_flags.cycle_points(cfg)
        return float(np.interp(step, points, rates, left=rates[-1]))
    if cfg.lr_scheduler in ("inv_sqrt", "dev_perf"):  # the original never applies these two
        return cfg.lr
    if cfg.lr_scheduler == "cosine" and step >= cfg.warmup_steps:  # the original's counts its phase from step 0
        return cfg.lr * common.lr_factor("cosine", step, 0, steps) if step else 0.0
    return cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, steps)


# ---------------------------------------------------------------------------------------------------------------------
# The loop


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    data = batches.open_data(cfg, common.on_rank_0)
    references = evals.open_references(cfg)
    plan = Plan(cfg, data.training.count)  # which rows each update takes: a pure function of the step
    start = find_start(cfg, best=False)  # a checkpoint to resume, --init, or nothing
    with common.deferred_weights(cfg):  # under FSDP, a rank will make only its rows of them
        model, identity = build_model(cfg, start)
    identity.update(fields.values(cfg, "fixed", "inherited"), train_data=data.training.fingerprint)
    start.require_same(identity)
    training, held_out = data.builders(cfg, model.config.vocab_size)

    trial = common.Trial(training.first_rows, start)  # checks that the model works in --precision
    parallel = common.parallelize(model, model.blocks(), cfg, device, trial)  # DDP or FSDP
    optimizers = [make_optimizer(model, cfg)]
    saver = common.Checkpointer(cfg, model, optimizers, identity, also=[*model.own_weights(), *model.changed])
    progress = saver.restore(start, data.judge(cfg))  # step, position, loss scale, and every optimizer's state
    say(common.summary(model, cfg, device))
    say(f"{plan.steps} updates ({plan.epoch} an epoch) of {plan.size} rows; accumulation {plan.accumulation}")

    smoothing = cfg.label_smooth if cfg.label_smooth > 1e-4 else 0.0  # as in the original
    validation: dict[str, float] = {}
    requests = plan.requests(progress.step, progress.positions.get("train", 0))
    loading = loader.updates(training, requests, plan.accumulation, cfg.workers, device)
    with common.Log(cfg, progress) as log, loading as updates:
        for step in range(progress.step, plan.steps):
            micro_batches, tallies = log.wait_for(updates)  # tallies count the samples that were read, cut or skipped
            common.seed_step(cfg.seed, step)
            counts = common.count_over_ranks([model.counts(batch) for batch in micro_batches], device)
            counts["targets"] += 1e-4  # the original's guard against dividing by zero
            scale = progress.loss_scale(cfg.precision)  # 1, except in fp16

            # Each term is a mean over the whole update, however that is split over ranks and passes.
            shares = []
            for batch in micro_batches:
                with common.sync_gradients(parallel, last=batch is micro_batches[-1]):
                    with common.autocast(cfg.precision, device):
                        terms = parallel(batch, smoothing, named=True)  # forward: model.losses(batch, smoothing)
                    means = common.means(terms, counts)
                    loss = common.weighted_sum(terms, means)
                    (loss * scale * world_size()).backward()  # the ranks' gradients are averaged, not summed
                shares.append(common.detached(loss, means))

            # One reduction gives every rank the same losses, norm and wish to stop: all step, or all skip.
            losses, grad_norm = common.reduce_update(optimizers, progress, shares, tallies, scale, stop)
            lr = learning_rate(cfg, step, plan.schedule)
            row = {**losses, "lr": lr, "grad_norm": grad_norm}
            if common.is_finite(row):
                common.clip_gradients(optimizers, grad_norm, cfg.clip, scale)
                for optimizer in optimizers:
                    common.set_lr(optimizer, lr, peak=cfg.lr)
                    optimizer.step()
            common.zero_gradients(parallel)
            progress.advance(row, {"train": plan.size}, cfg.precision)
            log.end_update(tallies)

            validation = held_out_loss(model, held_out, cfg, device) if plan.evaluates(progress.step) else {}
            row["perplexity"] = perplexity(row.get("loss_main", row["loss"]))
            log.step(row, validation)
            if validation and validation["loss"] < (math.inf if progress.best is None else progress.best):
                saver.save_best(progress, validation["loss"])
            if progress.should_save(cfg.save_every, plan.steps):
                saver.save(progress, log)
            if progress.stopping:
                return common.stopped(progress.step, saver.folder)

    stop.begin_final_scoring()
    conclude(model, references, validation, progress, cfg, device)  # final scores, DONE


# ---------------------------------------------------------------------------------------------------------------------
# Decoding


class Cache:
    """Keys and values of each prompt, followed by those of every token that any of its beams has generated.

    Beams share a prompt and most of their history, so nothing is copied when they are reordered: each beam's row of
    `visible` marks the entries that are its own past.
    """

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Tensor] = {}  # (2, B, H, room, D / H)
        self.visible: Tensor | None = None  # (B, K, S); None while the prompts are read

    def attend(self, layer: nn.Module, q: Tensor, kv: Tensor, scale: float | None = None, window: int = 0) -> Tensor:
        if self.visible is None:
            self.layers[layer] = kv
            return causal_attention(q, kv[0], kv[1], scale, window)
        new = kv.shape[3]
        end = self.visible.shape[2]
        if self.layers[layer].shape[3] < end:
            self.layers[layer] = F.pad(self.layers[layer], (0, 0, 0, 16 * new))  # room for 16 more steps
        self.layers[layer][:, :, :, end - new : end] = kv
        k, v = self.layers[layer][:, :, :, :end]
        visible = self.visible
        if 0 < window < end:
            visible = visible & (visible.flip(2).cumsum(2).flip(2) <= window)  # the newest of each beam's own past
        is_grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, visible[:, None], scale=scale, enable_gqa=is_grouped)

    def keep(self, prompts: list[int]) -> None:
        self.layers = {layer: kv[:, prompts] for layer, kv in self.layers.items()}


def restrict(logits: Tensor, history: Tensor, stops: Tensor, cfg: Config) -> Tensor:
    """Apply the rules on what a hypothesis may add, given the tokens (rows, t) that it has generated."""
    length = history.shape[1]
    if cfg.repetition_penalty != 1:
        used = logits.gather(1, history)
        lowered = torch.where(used < 0, used * cfg.repetition_penalty, used / cfg.repetition_penalty)
        logits.scatter_(1, history, lowered)
    if length < cfg.min_length:
        logits[:, stops] = -math.inf
    n = cfg.no_repeat_ngram_size
    if 0 < n <= length:  # ban the last token of each earlier n-gram that begins as the next one would
        ngrams = history.unfold(1, n, 1)  # (rows, t - n + 1, n)
        beginning = history[:, None, length - n + 1 :]  # (rows, 1, n - 1)
        would_repeat = (ngrams[..., :-1] == beginning).all(2)
        logits.scatter_add_(1, ngrams[..., -1], torch.where(would_repeat, -math.inf, 0.0))
    return logits


def draw(log_probs: Tensor, rngs: Sequence[torch.Generator], cfg: Config) -> Tensor:
    """Sampling, as a search that is left one token to choose from: (B, V) -> (B, V), with -inf for the others."""
    logits = log_probs / lora_flags.temperature(cfg)
    if 0 < cfg.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(cfg.top_k).values[:, -1:], -math.inf)
    if cfg.top_p < 1:
        ranked = logits.sort(descending=True).values
        needed = (ranked.softmax(1).cumsum(1)[:, :-1] < cfg.top_p).sum(1, keepdim=True)  # after the likeliest
        logits = logits.masked_fill(logits < ranked.gather(1, needed), -math.inf)
    # The largest of logit + Gumbel noise is a draw from the softmax. The host makes it, alike for any device.
    uniform = torch.stack([torch.rand(logits.shape[1], generator=rng) for rng in rngs])
    noise = -(-loader.to_device(uniform, logits.device).log()).log()
    tokens = (logits + noise).argmax(1, keepdim=True)
    return torch.full_like(logits, -math.inf).scatter_(1, tokens, 0.0)


def beam_search(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    cfg: Config,
    device: torch.device,
    watch: Callable[[list[int]], None] | None = None,
) -> list[list[int]]:
    """The original's search: the best K continuations are taken, and those that stop leave the beam for good.

    A prompt leaves the batch once none of its hypotheses can still win, which does not change the result.
    `watch` is shown the first hypothesis as it grows.
    """
    room = cfg.seq_len - cfg.eval_len
    batch = loader.to_device(batches.for_prompts([ids[-room:] for ids in prompts]), device)
    stops = torch.tensor([*model.ends, *cfg.eos_token_id], dtype=torch.int64, device=device)
    rngs = [rng_for(ids, cfg.seed) for ids in prompts] if lora_flags.temperature(cfg) else []
    cache = Cache()
    h = model.hidden(batch.ids, batch.positions, batch.rows, batch.predictors, cache)  # (B, D)
    prompt_lengths = batch.positions[batch.predictors] + 1  # (B,)
    columns = torch.arange(batch.rows.rows.shape[1], device=device)

    # Each prompt starts with one empty hypothesis.
    visible = (columns < prompt_lengths[:, None])[:, None]  # (B, K, S)
    scores = h.new_zeros(len(prompts), 1, dtype=torch.float32)  # (B, K): summed log-probabilities
    history = prompt_lengths.new_zeros(len(prompts), 1, 0)  # (B, K, length)
    active = list(range(len(prompts)))  # the prompt in each row of the batch
    best_score = [-math.inf] * len(prompts)
    best_ids: list[list[int]] = [[] for _ in prompts]
    for length in range(1, cfg.eval_len + 1):
        log_probs = restrict(model.logits(h), history.flatten(0, 1), stops, cfg).log_softmax(1)  # (B * K, V)
        if rngs:
            log_probs = draw(log_probs, [rngs[prompt] for prompt in active], cfg)
        vocab_size = log_probs.shape[1]
        totals = log_probs.add_(scores.view(-1, 1)).view(len(active), -1)  # (B, K * V)
        scores, chosen = totals.topk(min(cfg.beam, totals.shape[1]))  # (B, K)
        parents = (chosen // vocab_size)[..., None]  # (B, K, 1)
        tokens = chosen % vocab_size
        history = torch.cat([history.take_along_dim(parents, 1), tokens[..., None]], 2)
        if watch:
            watch(history[0, 0].tolist())

        ended = torch.isin(tokens, stops) | (length == cfg.eval_len)
        final_scores = scores.masked_fill(~ended, -math.inf) / length**cfg.length_penalty
        winning_scores, winners = final_scores.max(1)
        for row, score in enumerate(winning_scores.tolist()):
            if score > best_score[active[row]]:
                best_score[active[row]] = score
                best_ids[active[row]] = history[row, winners[row]].tolist()

        scores = scores.masked_fill(ended, -math.inf)
        kindest_length = cfg.eval_len if cfg.length_penalty >= 0 else length + 1
        reachable = (scores.amax(1) / kindest_length**cfg.length_penalty).tolist()
        open_rows = [row for row, prompt in enumerate(active) if reachable[row] > best_score[prompt]]
        if not open_rows:
            break
        if len(open_rows) < len(active):
            active = [active[row] for row in open_rows]
            cache.keep(open_rows)
            scores = scores[open_rows]
            history = history[open_rows]
            parents = parents[open_rows]
            visible = visible[open_rows]
            prompt_lengths = prompt_lengths[open_rows]

        # A new token sees what its parent saw, and itself.
        beams = scores.shape[1]
        itself = torch.eye(beams, dtype=torch.bool, device=device).expand(len(active), -1, -1)
        visible = torch.cat([visible.take_along_dim(parents, 1), itself], 2)
        cache.visible = visible
        positions = (prompt_lengths + length - 1).repeat_interleave(beams)
        rows = loader.to_device(Runs.of([beams] * len(active)), device)
        h = model.hidden(history[..., -1].flatten(), positions, rows, None, cache)  # (B * K, D)
    return best_ids


def rng_for(prompt: Sequence[int], seed: int) -> torch.Generator:
    """A drawn text depends on the seed and its own prompt, and not on the batch or the rank."""
    return torch.Generator().manual_seed(int(generator(seed, *prompt).randint(2**31)))


def generate_all(model: LanguageModel, prompts: list[list[int]], cfg: Config, device: torch.device) -> list[list[int]]:
    """Each distinct prompt is searched once, beside others of about its length."""
    distinct = sorted(set(map(tuple, prompts)), key=lambda ids: (len(ids), ids))
    largest_id = max(max(ids) for ids in distinct)
    if largest_id >= model.config.vocab_size:
        raise UserError(f"a context has the token id {largest_id}, which {cfg.model_card} does not know")
    requests = loader.chunks(distinct, cfg.batch_size)
    with common.evaluating(model, cfg, device):
        found = common.measure(lambda some: beam_search(model, some, cfg, device), requests, "generating", device)
    continuation_of = dict(zip(distinct, [ids for some in found for ids in some]))
    return [continuation_of[tuple(ids)] for ids in prompts]


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)  # beyond that, exp overflows


def held_out_loss(
    model: LanguageModel, held_out: batches.BatchBuilder | None, cfg: Config, device: torch.device
) -> dict[str, float]:
    """`loss` is the cross-entropy per completion token, without smoothing or any other term. Each row counts once."""
    if held_out is None:
        return {}

    def work(built: tuple[Batch, Tally]) -> tuple[dict[str, tuple[float, float]], int]:
        batch, tally = built
        return common.term_sums(model(batch, named=True), model.counts(batch)), tally.counts["cut_rows"]

    positions = range(held_out.table.count)[: batches.loss_rows(cfg) or None]
    requests = loader.chunks(positions, cfg.valid_batch_size)
    with common.evaluating(model, cfg, device):
        results = common.measure(work, requests, "held-out loss", device, held_out, cfg.workers)
    means = common.term_averages(sums for sums, _ in results)
    if "main" not in means:
        raise UserError(f"no held-out completion starts within --seq_len {cfg.seq_len}")
    return {
        "loss": means["main"],
        **common.by_log_name(means),
        "perplexity": perplexity(means["main"]),
        "cut_rows": sum(cut_rows for _, cut_rows in results),
    }


def generation_scores(
    model: LanguageModel, references: evals.References | None, cfg: Config, device: torch.device
) -> dict[str, float]:
    """BLEU and its like, for a text generated from each held-out context."""
    if references is None:
        return {}
    encoder = encoders.encoder_for(cfg)
    cuts = evals.check_reach(references, encoder, cfg)
    predictions = generate_all(model, references.prompts(encoder), cfg, device)
    common.on_rank_0(lambda: references.write_ids(evals.ids_file(cfg), predictions, cfg.eval_len))
    return {**common.on_rank_0(lambda: evals.text_scores(references, predictions, encoder, cfg)), **cuts}


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    encoder = encoders.encoder_for(cfg)
    table = None if cfg.sample_file and cfg.generate else batches.open_held_out(cfg, common.on_rank_0)
    references = evals.open_references(cfg)
    if cfg.sample_file and references:
        with blame("sample_file"):
            predictions = references.read_ids(cfg.sample_file)
        scores = common.on_rank_0(lambda: evals.text_scores(references, predictions, encoder, cfg))
    else:
        start = find_start(cfg, cfg.best)
        if not table and not references:
            raise UserError("nothing to evaluate: give --val_data, or --generate with --input_file")
        model = load_model(cfg, start, device)
        held_out = batches.builder(cfg, model.config.vocab_size, table, training=False) if table else None
        scores = {
            **start.step_score(),
            **held_out_loss(model, held_out, cfg, device),
            **generation_scores(model, references, cfg, device),
        }
    common.report(cfg.out_dir, scores)
    return scores


def conclude(
    model: LanguageModel,
    references: evals.References | None,
    validation: dict[str, float],
    progress: common.Progress,
    cfg: Config,
    device: torch.device,
) -> None:
    """Score a finished run. `validation` is that of its last update, if this start has made it."""
    if validation and (not cfg.best or validation["loss"] == progress.best):
        scores = generation_scores(model, references, cfg, device)
        common.report(cfg.out_dir, {"step": progress.step, **validation, **scores})
    elif references or batches.held_out_rows(cfg):  # the best weights are earlier ones, or no update was left to do
        evaluate(cfg, device)
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Answers


def answerer(cfg: Config, device: torch.device) -> answers.Answerer:
    """How a prompt is read, and how a batch of them is answered: by the search that the scores are of."""
    model = load_model(cfg, find_start(cfg, cfg.best), device)
    encoder = encoders.encoder_for(cfg)
    source = batches.source_for(cfg, "inputs")

    def answer(prompts: list[list[int]]) -> list[dict[str, Any]]:
        continuations = generate_all(model, prompts, cfg, device)
        return [evals.answer_to(prompt, ids, encoder, cfg) for prompt, ids in zip(prompts, continuations)]

    read = batches.PromptReader(source, encoder, cfg.data_kind, model.config.vocab_size)
    at_once = 4 * cfg.batch_size  # so that generate_all finds prompts of like length, and repeated ones
    return answers.Answerer(read, answer, at_once, model, source.wanted())


def predict(cfg: Config, device: torch.device) -> None:
    """Write a row to --output for each of --inputs."""
    inputs = answers.open_inputs(cfg, batches.source_for(cfg, "inputs").wanted(), common.on_rank_0)
    answers.predict(cfg, inputs, answerer(cfg, device), device, common.gather, common.on_rank_0)


def from_pretrained(path: str | os.PathLike[str], device: str = "auto", **settings: Any) -> predictor.Predictor:
    """A run, checkpoint or export, with `.predict(prompts)`. `settings` are flags, such as beam=5."""
    with predictor.loading(path, device, settings, parse_config) as (cfg, place):
        cfg.precision = common.pick_precision(cfg.precision, place)
        return predictor.Predictor(cfg, place, answerer(cfg, place))


def sample(cfg: Config, device: torch.device) -> str:
    """Print the text for --prompt; without one, chat in the terminal."""
    encoder = encoders.encoder_for(cfg)
    context = [] if terminal.is_wanted(cfg) else batches.prompt_ids(cfg, encoder)
    model = load_model(cfg, find_start(cfg, cfg.best), device)
    if not context:
        with common.evaluating(model, cfg, device):
            answer = terminal.chat(lambda ids, watch: beam_search(model, [ids], cfg, device, watch)[0], encoder, cfg)
        if answer is not None:
            return answer
        context = batches.prompt_ids(cfg, encoder)  # a batch job has no input
    (ids,) = generate_all(model, [context], cfg, device)
    record = {"prompt": encoder.decode(context), "text": encoder.decode(ids).strip()}
    say(f"{record['prompt']}\n{record['text']}")
    common.on_rank_0(lambda: text.write_json(files.join(cfg.out_dir, "samples", "sample.json"), record))
    return record["text"]


def export(cfg: Config) -> None:
    """Write export/, which stands alone, with the weights for transformers, PEFT and the original."""
    start = find_start(cfg, cfg.best)
    model, _ = build_model(cfg, start)
    folder = files.join(cfg.out_dir, "export")
    common.on_rank_0(lambda: lora_export.write(folder, model, cfg, start.step_score().get("step")))
    say(f"wrote {', '.join(f'{folder}/{name}' for name in files.names_in(folder))}")


# ---------------------------------------------------------------------------------------------------------------------
# Details

LOGITS_AT_ONCE = 2**24  # on a CPU; a GPU takes eight times as many


class HeadLoss(torch.autograd.Function):
    """F.cross_entropy(h @ weight.T, targets, reduction="sum", label_smoothing=smoothing), in less memory.

    The gradient, softmax minus the smoothed target, is taken back through the head at once, a chunk of targets at a
    time and in place. So the (M, V) logits exist only once, in part, and are not kept for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, targets: Tensor, smoothing: float, need_grad: bool) -> Tensor:
        sum_dtype = torch.float32 if need_grad or h.is_mps else torch.float64  # a perplexity magnifies rounding
        loss = h.new_zeros((), dtype=sum_dtype)
        d_h = torch.empty_like(h)
        d_weight = torch.zeros_like(weight) if need_grad and weight.requires_grad else None
        if torch.is_autocast_enabled(h.device.type):
            centred = weight - weight.mean(0)  # the softmax ignores what all rows share, which would swamp 16 bits
            weight = centred.to(torch.get_autocast_dtype(h.device.type))  # once, not for every chunk
        vocab_size = len(weight)
        chunk_size = max(1, LOGITS_AT_ONCE * (8 if h.is_cuda else 1) // vocab_size)
        for first in range(0, len(h), chunk_size):
            chunk = slice(first, first + chunk_size)
            target = targets[chunk, None]
            logits = F.linear(h[chunk], weight).float()  # (chunk, V)
            logits -= logits.amax(1, keepdim=True)
            target_logit = torch.lerp(logits.gather(1, target), logits.mean(1, keepdim=True), smoothing)
            exponentials = logits.exp_()
            normaliser = exponentials.sum(1, keepdim=True)
            loss += (normaliser.log() - target_logit).sum(dtype=sum_dtype)
            if need_grad:
                d_logits = exponentials.div_(normaliser).sub_(smoothing / vocab_size)
                d_logits.scatter_add_(1, target, torch.full_like(normaliser, smoothing - 1))
                d_logits = d_logits.to(weight.dtype)
                d_h[chunk] = d_logits @ weight
                if d_weight is not None:
                    d_weight += d_logits.T @ h[chunk]
        ctx.save_for_backward(d_h, d_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (d_loss,) = grads
        d_h, d_weight = ctx.saved_tensors
        if d_weight is not None:
            d_weight = d_weight * d_loss
        return d_h * d_loss, d_weight, None, None, None


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, window: int = 0, dropout: float = 0.0
) -> Tensor:
    """On (B, H, T, D / H), where k and v may have fewer heads. With a `window`, a token sees only the last so many."""
    heads_per_key = q.shape[1] // k.shape[1]
    if not 0 < window < q.shape[2]:
        options: dict[str, Any] = {"is_causal": True, "enable_gqa": heads_per_key > 1}
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale, **options)
    columns = torch.arange(q.shape[2], device=q.device)
    distance = columns[:, None] - columns  # (T, T)
    mask = (distance >= 0) & (distance < window)
    k, v = (x.repeat_interleave(heads_per_key, 1) for x in (k, v))  # no fused kernel takes fewer heads and a mask
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout, scale=scale)


def attend_within_rows(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, packing: Any, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """A Decoder's attention: (1, H, N, D / H) -> (1, N, H, D / H). As in Block, rows are padded only here."""
    rows, cache = packing
    window = options.get("sliding_window") or 0
    tokens = [x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v)]  # (N, H, D / H); the rotation may have widened q, k
    outputs = []
    for group in rows if isinstance(rows, list) else [rows]:
        queries, keys, values = (group.pad(x).transpose(1, 2) for x in tokens)  # (B, H, T, D / H)
        if cache is None:
            attended = causal_attention(queries, keys, values, scaling, window, options.get("dropout", 0.0))
        else:
            attended = cache.attend(layer, queries, torch.stack([keys, values]), scaling, window)
        outputs.append(group.unpad(attended.transpose(1, 2)))
    return torch.cat(outputs)[None], None


class Plan:
    """The sizes of an update, an epoch and the run. Fills in the run's length."""

    def __init__(self, cfg: Config, rows: int) -> None:
        self.size = cfg.global_batch or cfg.train_batch_size * cfg.gradient_accumulation_steps * world_size()
        self.accumulation = max(loader.accumulation(self.size, cfg.train_batch_size), cfg.gradient_accumulation_steps)
        self.epoch = math.ceil(rows / self.size)  # updates
        self.eval_every = cfg.eval_every

        stated = cfg.steps
        if cfg.lr_scheduler == "cycle":
            points, _ = lora_flags.cycle_points(cfg)
            stated = stated or points[-1]
        lengths = [stated] if stated else []
        if cfg.num_epochs:
            lengths.append(cfg.num_epochs * self.epoch)
        if not lengths:
            raise UserError("give the length of the run with --steps, --num_epochs or --i_steps")
        self.schedule = cfg.schedule_steps = cfg.schedule_steps or lengths[0]
        self.steps = cfg.steps = min(lengths)

    def requests(self, first_step: int, position: int) -> Iterator[range]:
        """For each of this rank's micro-batches, the positions to read."""
        for _ in range(first_step, self.steps):
            for part in range(self.accumulation):
                yield loader.my_share(position, self.size, part, self.accumulation)
            position += self.size

    def evaluates(self, step: int) -> bool:
        return common.is_due(step, self.eval_every, self.steps) or step % self.epoch == 0


def find_start(cfg: Config, best: bool) -> common.Start:
    def open_theirs(path: str) -> tuple[str, None]:
        if not files.exists(path):
            raise UserError(f"{path} does not exist")
        if lora_export.is_pretrained_model(path, cfg):
            return cfg.model_card, None
        return exports.weights_in(path), None  # read by build_model

    places = [common.Place("out_dir", cfg.out_dir, resume=True, best=best), common.Place("init", cfg.init, best=best)]
    return common.find_start(cfg, places, open_theirs, needs_weights=False)  # the base itself can be evaluated


def new_model(cfg: Config, shapes_only: bool = False) -> LanguageModel:
    """--model_card with fresh adapters. With `shapes_only`, its weights are not read."""
    from transformers import AttentionInterface

    with blame("model_card"):
        if families.is_gpt2(cfg):
            read = original.read_shapes if shapes_only else original.read_pretrained
            config, base = read(cfg.model_card, cfg.offline)
            make: Callable[[], LanguageModel] = functools.partial(GPT2, cfg, config, base)
        else:
            # --compile leaves it out, since each batch has its own number of groups.
            AttentionInterface.register("within_rows", torch.compiler.disable(attend_within_rows))
            lm = families.read(cfg.model_card, cfg.offline, "within_rows", shapes_only)
            config, make = lm.config, functools.partial(Decoder, cfg, lm)
    lora_flags.check_against_model(cfg, families.positions(config), config.vocab_size)
    torch.manual_seed(cfg.seed)
    with torch.device("meta") if shapes_only else nullcontext():
        return make()


def read_start(cfg: Config, start: common.Start) -> dict[str, Tensor]:
    """The starting weights, under our names."""
    if start.meta:
        return dict(checkpoints.read(start.path, "model"))
    if start.path in ("", cfg.model_card):
        return {}
    if peft := adapters.peft_folder(start.path):
        return adapters.read_peft(peft, GPT2.prefix if families.is_gpt2(cfg) else Decoder.prefix)
    return original.read_original(start.path)


def build_model(cfg: Config, start: common.Start) -> tuple[LanguageModel, dict[str, Any]]:
    """The model with its starting weights, on the CPU, and what identifies it."""
    with blame("init"):
        state = read_start(cfg, start)
    lora_flags.fill_in(cfg, original.rank_of(state), start.path)
    model = new_model(cfg)
    model.ends = encoders.encoder_for(cfg).ends(model.ends)
    base = [tensor for name, tensor in model.state_dict().items() if name in model.pretrained]
    identity = {"model_card": weights.fingerprint(base), **fields.values(cfg, "shape")}
    if not start.path:
        say(f"weights: {cfg.model_card}")
    if start.path in ("", cfg.model_card):
        return model, identity

    partial = cfg.init_partial and not start.resume
    has_adapter = any(map(adapters.is_matrix, state))
    continues_adapter = has_adapter and not partial  # whereas a fully tuned model may get a new adapter
    if start.meta and (start.resume or continues_adapter):
        lora_flags.require_same_model(start.path, start.meta, identity)
    # A file holds an adapter, a whole model, or both. Beside an adapter, ours hold only what differs from the base.
    required = [name for name in model.own_weights() if has_adapter or not adapters.is_matrix(name)]
    theirs_has_base = not start.meta and not model.pretrained.isdisjoint(state)
    if theirs_has_base or not has_adapter:
        required += model.pretrained
    model.changed = weights.load_weights(model, state, required, start.path, partial)
    return model, identity


def load_model(cfg: Config, start: common.Start, device: torch.device) -> LanguageModel:
    """For the modes that do not train: the model on the device, in the precision that training gives it."""
    model, _ = build_model(cfg, start)
    rows = functools.partial(batches.made_up, 4, min(cfg.seq_len, 32), model.config.vocab_size)
    common.place(model, model.blocks(), cfg, device, common.Trial(rows, start))
    return model


def rehearsal(cfg: Config) -> costs.Rehearsal:
    """For --dry_run: the model without weights, and a pass of rows that are --seq_len long and half targets."""
    lora_flags.fill_in(cfg, 0, "")
    model = new_model(cfg, shapes_only=True)
    steps = cfg.steps  # or else the length depends on the data
    plan = Plan(replace(cfg, steps=steps or 1), rows=1)
    rows = len(loader.my_share(0, plan.size, plan.accumulation - 1, plan.accumulation))
    return costs.Rehearsal(
        model,
        model.blocks(),
        passes=[batches.made_up(rows, cfg.seq_len, model.config.vocab_size, cfg.obj)],
        accumulation=plan.accumulation,
        losses=lambda batch: model(batch, named=True),
        optimizers=lambda: [make_optimizer(model, cfg)],
        steps=steps,
    )


# ---------------------------------------------------------------------------------------------------------------------
# Presets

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
    eos_token_id=[lora_flags.BLANK_LINE],
)
TRIPLES = dict(PAPER, ref_num=6, tokenize=True, lower=True)
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        model_card=f"{demo.DEMO}/gpt2",
        train_data=f"{demo.DEMO}/train.txt",
        valid_data=f"{demo.DEMO}/valid.txt",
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
    "chat": dict(
        model_card="HuggingFaceTB/SmolLM2-135M-Instruct",
        lora_dim=16,
        lora_alpha=32.0,
        lora_targets=["all"],
        seq_len=2048,
        num_epochs=1,
        global_batch=16,
        train_batch_size=4,
        lr=2e-4,
        warmup_steps=5,
        weight_decay=0.0,
        adam_beta2=0.999,
        adam_epsilon=1e-8,
        correct_bias=True,
        clip=1.0,
        best=True,
        beam=1,
        eval_len=512,
        no_repeat_ngram_size=0,
        loss_samples=512,
        log_every=10,
        eval_every=100,
        save_every=100,
        keep_checkpoints=2,
    ),
}

# ---------------------------------------------------------------------------------------------------------------------
# Main


def parse_config(argv: Sequence[str] | None = None) -> Config:
    given = lora_flags.translate(flags.parse_flags(Config, PRESETS, lora_flags.OLD_FLAGS, argv, __doc__))
    given = lora_flags.complete(given)
    inputs = ["sample_file", "model_card"] if "mode" in given else ["sample_file"]  # these too make it not the demo
    weights_flags = [] if given.keys() & {"train_data", "preset"} else ["model_card"]  # the base itself, not a run's
    name = flags.recipe_name(__file__)
    cfg = flags.resolve_config(Config, PRESETS, given, name, inputs, beneath=lora_flags.defaults, weights=weights_flags)
    lora_flags.require_weights(cfg, given)
    lora_flags.check_config(cfg)
    return cfg


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        demos = {demo.DEMO: demo.write_demo}
        if cfg.dry_run:
            return common.dry_run(cfg, demos, rehearsal)
        with common.started(cfg, demos) as (device, stop):
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "sample":
                sample(cfg, device)
            elif cfg.mode == "predict":
                predict(cfg, device)
            else:
                export(cfg)


former.keep_names(__name__, "lora")

if __name__ == "__main__":
    main()
