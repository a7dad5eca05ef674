"""Deferred weights have the values of plain ones, and under FSDP no recipe makes a whole model of them."""

import copy
import functools
import json
import os

import pytest
import safetensors.torch
import torch
from harness import demo
from torch import nn

import common
from data.formats import deferred, files, weights
from data.formats.deferred import Deferred


class Assorted(nn.Module):
    """The ways in which scripts and libraries give weights their first values."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6, padding_idx=3)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)
        self.large = nn.Linear(300, 300)
        self.conv = nn.Conv2d(3, 4, 2)
        nn.init.xavier_uniform_(self.conv.weight.view(4, -1))
        self.cut = nn.Linear(9, 7)
        nn.init.trunc_normal_(self.cut.weight)
        nn.init.normal_(self.cut.bias, generator=torch.Generator().manual_seed(5))
        self.square = nn.Linear(5, 5)
        nn.init.orthogonal_(self.square.weight)
        self.eye = nn.Linear(4, 4)
        nn.init.eye_(self.eye.weight)
        self.eye.bias.data = torch.randn(4)
        self.twin = copy.deepcopy(self.cut)
        self.turned = nn.Parameter(self.cut.weight.detach().T.contiguous())
        self.half_precision = nn.Linear(3, 3).half()
        self.first = self.second = held = nn.Parameter(torch.empty(5, 2))
        nn.init.uniform_(held)
        self.latents = nn.Parameter(torch.randn(3, 6))
        with torch.no_grad():
            self.twin.weight[:, ::2] *= 3
            self.twin.weight[2:4] = self.cut.weight[5:]
            self.cut.weight.mul_(self.table.weight.std()).clamp_(max=0.5)
            self.table.weight[8:] = self.table.weight[:8].mean(0)
            self.table.weight[self.table.weight > 1] = 0
            self.latents.data += self.layers.eval()(self.latents[None])[0]


def test_values_and_draws_are_those_of_a_plain_model():
    torch.manual_seed(0)
    plain = Assorted()
    next_draw = torch.rand(3)
    torch.manual_seed(0)
    with deferred.deferring():
        model = Assorted()
    assert torch.rand(3).equal(next_draw)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    state = torch.get_rng_state()
    for (name, p), expected in zip(model.named_parameters(), plain.parameters()):
        assert isinstance(p, Deferred) and p.requires_grad and p.dtype == expected.dtype, name
        for first in range(0, len(p), 1 + len(p) // 20):
            assert p.detach()[first : first + 2].made().equal(expected[first : first + 2]), name
    assert torch.get_rng_state().equal(state)
    assert model.cut.bias.tolist() == plain.cut.bias.tolist()
    assert type(nn.Linear(2, 2).weight) is nn.Parameter


@pytest.fixture
def bytes_read(monkeypatch):
    sizes = []
    read = files.read_bytes

    def counted(*where):
        content = read(*where)
        sizes.append(len(content))
        return content

    monkeypatch.setattr(files, "read_bytes", counted)
    return sizes


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_a_files_rows_are_read_only_when_they_are_wanted(tmp_path, bytes_read, save):
    state = {"weight": torch.randn(40, 8).half(), "bias": torch.randn(40)}
    save(state, tmp_path / "a file")
    with deferred.deferring():
        layer = nn.Linear(8, 40)
        weights.load_weights(layer, weights.state_in(weights.read(str(tmp_path / "a file"))), state, "it")
    assert not bytes_read
    assert layer.weight.detach()[30:].made().equal(state["weight"][30:].float()) and sum(bytes_read) == 10 * 8 * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_model_stays_in_its_file_and_keeps_its_fingerprint(tmp_path, bytes_read, monkeypatch, dtype):
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(tmp_path)

    def grown():
        torch.manual_seed(0)
        model = weights.pretrained(AutoModelForCausalLM, str(tmp_path))
        model.resize_token_embeddings(53, mean_resizing=False)
        return model

    plain = grown()
    expected = weights.fingerprint(plain.parameters())
    with deferred.deferring():
        model = grown()
    assert not bytes_read and model.lm_head.weight is model.transformer.wte.weight
    monkeypatch.setattr(weights, "PIECE", 100)
    fingerprint = weights.fingerprint(model.parameters())
    assert (fingerprint, fingerprint.former) == (expected, expected.former)
    assert sum(bytes_read) == (plain.num_parameters() - 3 * 16) * dtype.itemsize


def end_once_sharded(report):
    """Notes the share of the values that were deferred, and the share that this rank made while sharding."""
    shard, made = common._shard, Deferred.made

    def shard_and_end(model, *rest):
        sizes = {p: p.numel() for p in model.parameters()}
        share = sum(size for p, size in sizes.items() if isinstance(p, Deferred)) / sum(sizes.values())
        pieces = []
        Deferred.made = lambda tensor: pieces.append(tensor.numel()) or made(tensor)
        shard(model, *rest)
        report.with_suffix(f".{common.rank()}").write_text(json.dumps([share, sum(pieces) / sum(sizes.values())]))
        torch.distributed.barrier()
        os._exit(0)

    common._shard = shard_and_end


def test_a_rank_makes_only_its_rows(recipe, tmp_path):
    patch = functools.partial(end_once_sharded, tmp_path / "report")
    demo(recipe, tmp_path / "run", "--parallel fsdp", ranks=2, patch=patch).succeeds()
    for rank in range(2):
        deferred_share, made_share = json.loads((tmp_path / f"report.{rank}").read_text())
        assert deferred_share == 1 and made_share == pytest.approx(0.5, abs=0.02)
