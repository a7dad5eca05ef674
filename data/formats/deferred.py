"""Weights whose values are made only when they are asked for, so that a model can be built without being held.

Within `deferring`, a module's parameters are `Deferred`. Such a tensor knows where its values come from: a range of a
file, a draw from a noted state of the generator, a change in place. To other code it is a tensor on the CPU: an
operation that needs its values gets them for as long as it runs. Random draws are made when they are called for, and
dropped, so the generator goes through the same states as ever, and the weights do not depend on who makes which rows.

Values that a script has computed, as in `nn.Parameter(torch.randn(...))`, are simply kept.
"""

from __future__ import annotations

import dataclasses
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from .tensorfiles import Extent, Stored, size_of

Fill = Callable[[Tensor, int], object]  # (out, first): writes values from number `first` on into the flat tensor `out`

aten = torch.ops.aten
OVERWRITING = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)  # these read no earlier value

_is_on = ContextVar("is_on", default=False)

# ---------------------------------------------------------------------------------------------------------------------
# The tensor


@dataclasses.dataclass
class _Values:
    """In place of a storage: what a tensor shares with its views. A change replaces `fill`, so copies keep the old."""

    count: int
    fill: Fill


class Deferred(Tensor):
    """Views, copies and changes in place are only noted. Any other operation gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    source: _Values

    def __new__(cls, source: _Values, like: Tensor) -> Deferred:
        """`like` has the type, and the layout within the source."""
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
        )
        tensor.source = source
        return tensor

    def __init__(self, source: _Values, like: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            return _change(op, args, kwargs)
        if op.is_view and op is not aten.view.dtype:
            views = op(args[0]._on_meta(), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Deferred(args[0].source, view), views)
        is_copy = op in (aten.clone.default, aten._to_copy.default)
        if is_copy and kwargs.get("device") in (None, torch.device("cpu")):
            return _new(args[0].shape, kwargs.get("dtype") or args[0].dtype, _present_values(args[0]))
        return op(*_made(args), **_made(kwargs))

    def made(self) -> Tensor:
        """A plain tensor with these values."""
        flat = _scratch(self._span(), self.dtype)
        self.source.fill(flat, int(self.storage_offset()))
        return flat.as_strided(self.shape, self.stride())

    def _span(self) -> int:
        """How many of the source's values lie from this tensor's first to its last."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride())) if self.numel() else 0

    def _on_meta(self) -> Tensor:
        whole = torch.empty(self.source.count, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    # What follows does not pass through `__torch_dispatch__`.

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        other = other if isinstance(other, Deferred) else _kept(other)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.source = other.source

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self), source=vars(copy)["source"])
        return copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.made())

    def tolist(self) -> Any:
        return self.made().tolist()

    def numpy(self, **_: Any) -> Any:
        array = self.made().numpy()
        array.setflags(write=False)  # a change would be lost
        return array


def _scratch(count: int, dtype: torch.dtype) -> Tensor:
    """Large ones are pages of their own. On the heap, small allocations would split them and keep them from reuse."""
    if count < 1 << 16:
        return torch.empty(count, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)


def _made(tree: Any) -> Any:
    return tree_map_only(Deferred, Deferred.made, tree)


def _new(shape: Any, dtype: torch.dtype, fill: Fill) -> Deferred:
    return Deferred(_Values(math.prod(shape), fill), torch.empty(shape, dtype=dtype, device="meta"))


def _part_of(make: Callable[[], Tensor]) -> Fill:
    """For values that can only be made all together."""
    return lambda out, first: out.copy_(make().flatten()[first : first + len(out)])


def _kept(tensor: Tensor) -> Deferred:
    values = tensor.detach()
    return _new(values.shape, values.dtype, _part_of(lambda: values))


def _present_values(tensor: Deferred) -> Fill:
    """Those of `tensor.flatten()` as they are, whatever is done to it later, and in the type of `out`."""
    frozen = Deferred(dataclasses.replace(tensor.source), tensor)
    if not frozen.is_contiguous():
        return _part_of(frozen.made)

    def fill(out: Tensor, first: int) -> None:
        own = out if out.dtype == frozen.dtype else _scratch(len(out), frozen.dtype)
        frozen.source.fill(own, int(frozen.storage_offset()) + first)
        out.copy_(own)

    return fill


# ---------------------------------------------------------------------------------------------------------------------
# Changes in place


def _change(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation that writes to some of its arguments."""
    given = {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}
    written = [argument.name for argument in op._schema.arguments if getattr(argument.alias_info, "is_write", False)]
    if written == ["self"] and isinstance(args[0], Deferred):
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"under FSDP, {op} cannot reshape a weight in place; assign a new parameter")
        _note_change(args[0], op, args[1:], kwargs)
        return args[0]

    plain = _made(given)  # such as a call with `out=`
    result = op(**plain)
    for name in written:
        for target, values in zip(tree_flatten(given[name])[0], tree_flatten(plain[name])[0]):
            if isinstance(target, Deferred):
                _note_change(target, aten.copy_.default, [values], {})
    return result


def _note_change(target: Deferred, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    start = int(target.storage_offset())
    span = target._span()
    is_overwritten = op.overloadpacket in OVERWRITING and target.is_contiguous()
    is_copied = op is aten.copy_.default and isinstance(args[0], Deferred) and args[0].shape == target.shape
    if is_overwritten and is_copied:  # some rows of a copy need only those rows of the original
        changed = _present_values(args[0])
    else:
        changed = _repeating(op, target, None if is_overwritten else target.source.fill, args, kwargs)
    source = target.source
    source.fill = changed if span == source.count else _spliced(source.fill, changed, start, start + span)


def _repeating(op: Any, target: Deferred, before: Fill | None, args: Any, kwargs: dict[str, Any]) -> Fill:
    """The values of the target's span after `op`, which runs anew whenever some are wanted."""
    args, kwargs = tree_map_only(Tensor, _snapshot, (args, kwargs))
    shape, strides, start, span = target.shape, target.stride(), int(target.storage_offset()), target._span()
    dtype = target.dtype
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    state = (kwargs.get("generator") or torch.default_generator).get_state() if is_random else None

    def run(flat: Tensor, **options: Any) -> None:
        if before:
            before(flat, start)
        op(flat.as_strided(shape, strides), *_made(args), **{**_made(kwargs), **options})

    def fill(out: Tensor, first: int) -> None:
        flat = out if len(out) == span else _scratch(span, dtype)
        run(flat, **({} if state is None else {"generator": torch.Generator().set_state(state)}))
        if flat is not out:
            out.copy_(flat[first : first + len(out)])

    if is_random:
        run(_scratch(span, dtype))  # moves the generator on
    return fill


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy, since an argument may change later. One that is broadcast stays as small as it is."""
    distinct = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    return distinct.clone().expand(tensor.shape)


def _spliced(outer: Fill, inner: Fill, start: int, stop: int) -> Fill:
    """The values of `outer`, with those of `inner` from `start` to `stop`."""

    def fill(out: Tensor, first: int) -> None:
        ahead, within, behind = out.tensor_split([max(0, start - first), max(0, stop - first)])
        if len(ahead):
            outer(ahead, first)
        if len(within):
            inner(within, max(0, first - start))
        if len(behind):
            outer(behind, max(first, stop))

    return fill


# ---------------------------------------------------------------------------------------------------------------------
# Where deferred weights come from


@contextmanager
def deferring() -> Iterator[None]:
    """Around the building of a model. What comes of it goes to `hollow_out`."""
    with ExitStack() as stack:
        stack.callback(_is_on.reset, _is_on.set(True))
        stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(_defer_parameter))
        if "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ:  # `loading_lazily` does not reach transformers' threads
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            stack.callback(os.environ.pop, "HF_DEACTIVATE_ASYNC_LOAD")
        yield


def is_on() -> bool:
    return _is_on.get()


def _defer_parameter(_module: nn.Module, _name: str, p: nn.Parameter) -> None:
    """A layer's new weight is memory that nothing has touched, and it is let go when its first values are drawn."""
    if type(p) is nn.Parameter and p.device.type == "cpu" and p.is_contiguous():
        stand_in = nn.Parameter(_kept(p), p.requires_grad)
        vars(stand_in).update(vars(p))
        with suppress(RuntimeError):  # one that is in use already stays as it is
            torch.utils.swap_tensors(p, stand_in)  # so that whoever holds `p` holds the model's weight


def of(stored: Stored) -> Tensor:
    """A tensor of a file: deferred within `deferring`, and otherwise read."""
    return _new(stored.shape, stored.dtype, stored.fill) if is_on() else stored.whole()


def unmapped(tree: Any) -> Any:
    """What a loader has just returned, with the tensors that it has mapped from a file deferred.

    Through the mapping, every page that is read would count as the process's memory for as long as the file is open.
    """
    return tree_map(_unmapped, tree)


def _unmapped(tensor: Any) -> Any:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.device.type == "cpu" and tensor.is_contiguous()
    if not is_plain or not os.path.exists("/proc/self/maps"):
        return tensor
    with open("/proc/self/maps", errors="surrogateescape") as mappings:
        for line in mappings:
            addresses, _, offset, *rest = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            if start <= tensor.data_ptr() <= end - size_of(tensor) and len(rest) == 3 and os.path.isfile(rest[-1]):
                extent = Extent(rest[-1], int(offset, 16) + tensor.data_ptr() - start, size_of(tensor))
                return of(Stored(tensor.dtype, tuple(tensor.shape), [extent]))
    return tensor


class _Unmapping(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.to:  # as transformers takes a weight from its file
            args = (_unmapped(args[0]), *args[1:])
        elif function is Tensor.copy_:  # as load_state_dict does
            args = (args[0], *map(_unmapped, args[1:]))
        return function(*args, **(kwargs or {}))


def loading_lazily() -> Any:
    """Around a library's loading of a model: within `deferring`, its weights stay in their files."""
    return _Unmapping() if is_on() else nullcontext()


def hollow_out(model: nn.Module) -> dict[str, Tensor]:
    """Put parameters on the meta device in place of the deferred ones, which are returned by name. Buffers are made."""
    weights: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if isinstance(p, Deferred)}
    hollow = {
        p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), p.requires_grad) for p in weights.values()
    }
    for module in model.modules():
        module._parameters.update({name: hollow[p] for name, p in module._parameters.items() if p in hollow})
        module._buffers.update(_made(dict(module._buffers)))
    return weights
