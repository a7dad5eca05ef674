"""Plays the device on the CPU: its own weights, learning rates, optimizer state and random generator."""

import copy
import json
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from . import api, loader
from .options import AutoStage, OutputMode, ReductionType, use

MOMENTS = {"exp_avg": "Accl1___", "exp_avg_sq": "Accl2___", "step": "Step___"}
SELF_MARKING = {"mse_loss", "l1_loss", "nll_loss_forward", "smooth_l1_loss"}
NEEDS_FLOAT32 = (
    "mm",
    "addmm",
    "bmm",
    "native_layer_norm",
    "_softmax",
    "gelu",
    "erf",
    "exp",
    "pow",
)  # on torch 2.0's CPU
trace = None  # while a forward pass is being recorded


class Trace:
    def __init__(self):
        self.operations, self.products, self.stages, self.losses = [], set(), [("start", 0)], []


class _Device(TorchDispatchMode):
    """Records operations while tracing, and computes in float16 what the CPU cannot, by way of float32."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        dtypes = {value.dtype for value in tree_flatten(args)[0] if isinstance(value, torch.Tensor)}
        if trace is not None:
            trace.operations.append(name)
            trace.products |= dtypes if name.endswith("mm") else set()
        if torch.half not in dtypes or re.sub("_backward.*", "", name) not in NEEDS_FLOAT32:
            return operation(*args, **kwargs)
        assert "backward" in name or torch.float32 not in dtypes, f"{name} silently promotes to float32"
        wide = tree_map(lambda v: v.float() if torch.is_tensor(v) else torch.float32 if v is torch.half else v, args)
        return tree_map(lambda value: value.half() if torch.is_tensor(value) else value, operation(*wide, **kwargs))


@api.function
def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "annotation"):
        raise RuntimeError("the module is annotated already")
    layer_to_call.annotation = user_id, ipu_id
    layer_to_call.register_forward_pre_hook(_enter_block)
    return layer_to_call


def _enter_block(module, _):
    if trace is not None:
        trace.stages.append(module.annotation)


@api.function
def identity_loss(x, reduction):
    loss = {"none": lambda: x.clone(), "sum": x.sum, "mean": x.mean}[reduction]()
    if trace is not None:
        trace.losses.append(loss)
    return loss


@api.function
def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, True, "3.4.0", optimizer)


@api.stands_for("poptorch.PoplarExecutor")
class PoplarExecutor:
    def __init__(self, model, options, training, poptorch_version, optimizer=None):
        assert model.training
        self.host, self.options, self.optimizer, self.signature = model, options.values, optimizer, None
        self.accumulation, self.replicas = use(options)
        self.random_state = [self.options.get("randomSeed", 0), 2**64 - 1]

    def compile(self, *inputs):
        self.signature = [(tensor.shape, tensor.dtype) for tensor in inputs]
        self.model = copy.deepcopy(self.host)
        self.names = {p: name for name, p in self.host.named_parameters()}
        self.weights = dict(self.model.named_parameters())
        self.masters = {name: p.detach().float().clone() for name, p in self.weights.items() if p.requires_grad}
        groups = [
            {**g, "params": [self.masters[self.names[p]] for p in g["params"]]} for g in self.optimizer.param_groups
        ]
        self.adamw = torch.optim.AdamW(groups, foreach=False)
        for name, master in self.masters.items() if self.optimizer.stored["ipu_state"] else []:
            stored = self.optimizer.stored["ipu_state"]
            self.adamw.state[master] = {field: stored[prefix + name].clone() for field, prefix in MOMENTS.items()}
        self.optimizer.executor = self
        self._trace(self._micro_batches(inputs)[0])
        self._report()

    def _micro_batches(self, inputs):
        count = self.accumulation * self.replicas
        assert all(torch.is_tensor(t) and not t.requires_grad for t in inputs), "inputs are a flat list of tensors"
        assert [(t.shape, t.dtype) for t in inputs] == self.signature, "shapes and types are fixed at compilation"
        assert all(len(t) % count == 0 for t in inputs), f"dimension 0 must be divisible by {count}"
        return list(zip(*(tensor.clone().chunk(count) for tensor in inputs)))

    def _trace(self, inputs):
        global trace
        trace = self.traced = Trace()
        try:
            with _Device():
                output = self.model(*inputs)
        finally:
            trace = None
        api.check_operations(self.traced.operations)
        assert "_local_scalar_dense" not in self.traced.operations, "values cannot be read while tracing"
        assert len(self.traced.losses) == 1 and not SELF_MARKING & set(self.traced.operations), "exactly one loss"
        assert output is self.traced.losses[0] and output.dtype == torch.float32 and output.ndim == 0
        annotated = [m.annotation for m in self.model.modules() if hasattr(m, "annotation")]
        assert sorted(annotated) == sorted(self.traced.stages[1:]), "an annotated module is not called exactly once"
        ipus = [ipu for _, ipu in self.traced.stages]
        stages, used = 1 + sum(a != b for a, b in zip(ipus, ipus[1:])), max(ipus) + 1
        assert self.accumulation >= 2 * stages - 1, f"{stages} stages need more gradient accumulation"
        increments = self.options["setExecutionStrategy"].auto_stage == AutoStage.AutoIncrement
        assert increments or ipus == sorted(ipus), "a layout that revisits an IPU needs AutoIncrement"
        assert self.options.get("autoRoundNumIPUs") or bin(used * self.replicas).count("1") == 1
        assert used <= self.options.get("ipus_per_replica", used)
        assert not (self.options.get("useIpuModel") and "useOfflineIpuTarget" in self.options)

    def _report(self):
        """What a test may want to know, in the file that POPTORCH_DOUBLE_REPORT names."""
        report = {
            **self.options,
            **self.optimizer.own,
            "stages": self.traced.stages[1:],
            "operations": sorted(set(self.traced.operations)),
            "products": sorted(map(str, self.traced.products)),
            "inputs": [[list(shape), dtype] for shape, dtype in self.signature],
            "loaders_running": len(loader.running),
        }
        if "POPTORCH_DOUBLE_REPORT" in os.environ and os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0":
            text = json.dumps(report, default=lambda value: getattr(value, "values", None) or str(value))
            Path(os.environ["POPTORCH_DOUBLE_REPORT"]).write_text(text)

    def setOptimizer(self, optimizer):
        for on_device, on_host in zip(self.adamw.param_groups, optimizer.param_groups):
            on_device.update({name: on_host[name] for name in optimizer.variable})

    def __call__(self, *inputs):
        assert "useOfflineIpuTarget" not in self.options, "an offline target can only compile"
        assert self.options["accumulationAndReplicationReductionType"] == ReductionType.Mean
        micro_batches, scale, losses = self._micro_batches(inputs), self.optimizer.own["loss_scaling"] or 1.0, []
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        with torch.random.fork_rng([]):
            torch.manual_seed(self.random_state[0])
            for micro_batch in micro_batches:
                with _Device():
                    losses.append(self.model(*micro_batch))
                    grads = torch.autograd.grad(losses[-1] * scale, [self.weights[name] for name in self.masters])
                for master, grad in zip(self.masters.values(), grads):
                    master.grad += grad.float() / scale / len(micro_batches)
            self.random_state[0] = int(torch.randint(2**31, ()))
        self._step()
        by_replica = torch.stack(losses).detach().view(self.replicas, self.accumulation)
        return {OutputMode.Sum: by_replica.sum(1), OutputMode.Final: by_replica[:, -1]}[
            self.options["outputMode"]
        ].squeeze()

    @torch.no_grad()
    def _step(self):
        for master in self.masters.values() if "ipus_per_replica" in self.options and dist.is_initialized() else []:
            dist.all_reduce(master.grad)  # what the links between the IPUs do
            master.grad /= dist.get_world_size()
        if self.optimizer.own["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(self.masters.values(), self.optimizer.own["max_grad_norm"])
        self.adamw.step()
        for name, master in self.masters.items():  # float16 weights have no wider copy between updates
            master.copy_(self.weights[name].copy_(master))

    @torch.no_grad()
    def copyWeightsToHost(self):
        for p, name in self.names.items():
            p.copy_(self.weights[name])

    def _optimizer_state(self):
        states = [(name, self.adamw.state[master]) for name, master in self.masters.items()]
        moments = {prefix + name: state[field].clone() for name, state in states for field, prefix in MOMENTS.items()}
        rates = {f"learningRate___{i}": torch.tensor(g["lr"]) for i, g in enumerate(self.adamw.param_groups)}
        return {"ipu_state": moments, "ipu_param": rates}

    @property
    def rng_state(self):
        assert self.signature, "not compiled yet"
        return list(self.random_state)

    @rng_state.setter
    def rng_state(self, state):
        assert self.signature and state[1:] == self.random_state[1:] and all(type(word) is int for word in state)
        self.random_state = list(state)

    def destroy(self):
        self._report()
        self.signature = None
