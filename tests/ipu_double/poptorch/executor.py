"""Plays the device on the CPU: its own weights, learning rates, optimizer state and random generator."""

import copy
import itertools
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
# What torch 2.0 cannot compute in float16 on a CPU
NEEDS_FLOAT32 = {"mm", "addmm", "bmm", "native_layer_norm", "_softmax", "gelu", "erf", "exp", "pow"}
trace = None  # while a forward pass is being recorded


class Trace:
    def __init__(self):
        self.operations = []
        self.products = set()  # the types that are multiplied as matrices
        self.stages = [("start", 0)]  # (name, IPU)
        self.losses = []  # the tensors that identity_loss has marked


def _widened(value):
    if torch.is_tensor(value):
        return value.float()
    return torch.float32 if value is torch.half else value


def _narrowed(value):
    return value.half() if torch.is_tensor(value) else value


def _loss_in(output):
    """A model returns its marked loss alone, or in a dict with other values."""
    return output["loss"] if isinstance(output, dict) else output


class _Device(TorchDispatchMode):
    """Records operations while tracing, and computes in float16 what the CPU cannot, by way of float32."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        kwargs = kwargs or {}
        arguments, _ = tree_flatten(args)
        dtypes = {value.dtype for value in arguments if torch.is_tensor(value)}
        if trace is not None:
            trace.operations.append(name)
            if name.endswith("mm"):
                trace.products |= dtypes
        if torch.half not in dtypes or re.sub("_backward.*", "", name) not in NEEDS_FLOAT32:
            return operation(*args, **kwargs)
        assert "backward" in name or torch.float32 not in dtypes, f"{name} silently promotes to float32"
        return tree_map(_narrowed, operation(*tree_map(_widened, args), **kwargs))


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
        self.host = model
        self.options = options.values
        self.optimizer = optimizer
        self.signature = None  # the inputs' shapes and types, once compiled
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
        stored = self.optimizer.stored["ipu_state"]
        if stored:
            for name, master in self.masters.items():
                self.adamw.state[master] = {field: stored[prefix + name].clone() for field, prefix in MOMENTS.items()}
        self.optimizer.executor = self
        self._trace(self._micro_batches(inputs)[0])
        self._report()

    def _micro_batches(self, inputs):
        count = self.accumulation * self.replicas
        assert all(torch.is_tensor(t) and not t.requires_grad for t in inputs), "inputs are a flat list of tensors"
        assert [(t.shape, t.dtype) for t in inputs] == self.signature, "shapes and types are fixed at compilation"
        assert all(len(t) % count == 0 for t in inputs), f"dimension 0 must be divisible by {count}"
        chunked = [tensor.clone().chunk(count) for tensor in inputs]
        return [[chunks[number] for chunks in chunked] for number in range(count)]

    def _trace(self, inputs):
        global trace
        model = copy.deepcopy(self.model)  # tracing computes nothing, and must not move a BatchNorm's statistics
        trace = self.traced = Trace()
        try:
            with _Device():
                loss = _loss_in(model(*inputs))
        finally:
            trace = None
        api.check_operations(self.traced.operations)
        assert "_local_scalar_dense" not in self.traced.operations, "values cannot be read while tracing"
        assert len(self.traced.losses) == 1 and not SELF_MARKING & set(self.traced.operations), "exactly one loss"
        assert loss is self.traced.losses[0] and loss.dtype == torch.float32 and loss.ndim == 0
        self._check_pipeline()

    def _check_pipeline(self):
        annotated = [m.annotation for m in self.model.modules() if hasattr(m, "annotation")]
        assert sorted(annotated) == sorted(self.traced.stages[1:]), "an annotated module is not called exactly once"
        ipus = [ipu for _, ipu in self.traced.stages]
        stages = len(list(itertools.groupby(ipus)))
        used = max(ipus) + 1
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
        micro_batches = self._micro_batches(inputs)
        scale = self.optimizer.own["loss_scaling"] or 1.0
        trained = [self.weights[name] for name in self.masters]
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        outputs = []
        with torch.random.fork_rng([]):
            torch.manual_seed(self.random_state[0])
            for micro_batch in micro_batches:
                with _Device():
                    outputs.append(self.model(*micro_batch))
                    grads = torch.autograd.grad(_loss_in(outputs[-1]) * scale, trained)
                for master, grad in zip(self.masters.values(), grads):
                    master.grad += grad.float() / scale / len(micro_batches)
            self.random_state[0] = int(torch.randint(2**31, ()))
        self._step()
        if isinstance(outputs[0], dict):
            return {key: self._returned([output[key] for output in outputs]) for key in outputs[0]}
        return self._returned(outputs)

    def _returned(self, each_micro_batch):
        """What reaches the host of one of the model's outputs: a value for each replica."""
        by_replica = torch.stack(each_micro_batch).detach().view(self.replicas, self.accumulation)
        by_mode = {OutputMode.Sum: by_replica.sum(1), OutputMode.Final: by_replica[:, -1]}
        return by_mode[self.options["outputMode"]].squeeze()

    @torch.no_grad()
    def _step(self):
        if "ipus_per_replica" in self.options and dist.is_initialized():  # what the links between the hosts' IPUs do
            for master in self.masters.values():
                dist.all_reduce(master.grad)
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
        for name, buffer in self.host.named_buffers():
            buffer.copy_(self.model.get_buffer(name))

    def _optimizer_state(self):
        moments = {}
        for name, master in self.masters.items():
            for field, prefix in MOMENTS.items():
                moments[prefix + name] = self.adamw.state[master][field].clone()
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
