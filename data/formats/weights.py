"""Other projects' weight files and transformers models, loaded without running their code."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import pathlib
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from ..console import say
from ..errors import UserError, first_line, some
from . import deferred, files, pickles
from .fingerprints import Fingerprint, short_hash

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
PIECE = 1 << 21  # values that are hashed or compared at a time, so that a deferred weight is never made whole
HARMLESS = [argparse.Namespace, pathlib.PosixPath]  # what training scripts save beside their weights

# ---------------------------------------------------------------------------------------------------------------------
# Files of weights


def read(url: str) -> dict[str, Any]:
    """A safetensors file, or a torch.save of tensors and plain values, told apart by content."""
    with files.open_binary(url) as file:
        head = file.read(9)
        is_safetensors = head[8:] == b"{"  # a JSON header follows the 8 bytes of its length
        may_defer = deferred.is_on() and files.is_local(url)
        file.seek(0)
        try:
            if is_safetensors and may_defer:
                content = deferred.unmapped(safetensors.torch.load_file(files.locate(url).path))
            elif is_safetensors:
                content = safetensors.torch.load(file.read())
            elif head.startswith(b"PK") and may_defer:  # only torch.save's zip format can be mapped
                content = deferred.unmapped(_torch_load(files.locate(url).path, mmap=True))
            else:
                content = _torch_load(io.BufferedReader(cast(io.RawIOBase, file)))
        except Exception as error:  # a damaged pickle raises nearly anything
            if "unsupported global" in str(error).lower():
                reason = "it holds Python objects, which are never unpickled"
            else:
                reason = "it is damaged, or not weights"
            raise UserError(f"cannot load {url}: {reason}. Give a .safetensors file or a saved state dict") from None
    if not isinstance(content, dict):
        raise UserError(f"{url} holds a {type(content).__name__}, not a state dict")
    return content


def _torch_load(file: Any, **options: Any) -> Any:
    if not hasattr(torch.serialization, "safe_globals"):
        return _old_torch_load(file)
    with torch.serialization.safe_globals(list(HARMLESS)):
        return torch.load(file, map_location="cpu", weights_only=True, **options)


class _Unpickler(pickles.Restricted):
    ALLOWED = (
        r"collections\.OrderedDict"
        r"|argparse\.Namespace"
        r"|pathlib\.PosixPath"
        r"|torch\._utils\._rebuild_(tensor_v2|parameter)"
        r"|torch\.(Size|b?float\d+|u?int\d+)"
    )


def _old_torch_load(file: IO[bytes]) -> Any:
    """In torch 2.0, `weights_only` cannot be told about HARMLESS, so our own unpickler takes its place."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:  # an unpickler is enough to make only this format safe
        raise pickle.UnpicklingError("not in torch.save's zip format")

    def load(stream: IO[bytes], **options: Any) -> Any:
        return _Unpickler(stream, **options).load()

    restricted_pickle = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=load)
    return torch.load(file, map_location="cpu", pickle_module=restricted_pickle)


def state_in(content: dict[str, Any]) -> dict[str, Tensor]:
    """The weights in a training script's file, in float32 and without DDP's prefix."""
    state = content["model"] if isinstance(content.get("model"), dict) else content
    tensors = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            name = re.sub(r"^module\.", "", str(key))
            tensors[name] = value.float() if value.is_floating_point() else value
    return tensors


def write(url: str, state: Any) -> None:
    """With torch.save, which is what the original projects read."""
    with files.create(url) as file:
        torch.save(state, file)


# ---------------------------------------------------------------------------------------------------------------------
# Models in a folder or on the hub


def model_file(name: str, choices: Sequence[str], offline: bool) -> str:
    """The first of the files `choices` that a model has. `name` is the model's folder or its name on the hub."""
    url = files.first_existing(files.join(name, file) for file in choices)
    if url:
        return url
    if files.exists(name):
        raise UserError(f"{name} holds no {choices[0]}")
    if not _may_be_on_the_hub(name):
        raise UserError(f"{name} does not exist")
    for file in choices:
        try:
            from huggingface_hub import hf_hub_download

            return hf_hub_download(name, file, local_files_only=offline)
        except Exception as error:  # hub and network errors share no base class
            problem = first_line(error)
    raise UserError(f"{name} does not exist here, and cannot be downloaded: {problem}")


def _may_be_on_the_hub(name: str) -> bool:
    """True for `model` and `owner/model`, unless it ends like a file of weights."""
    if name.endswith((".pth", ".pt", ".th", ".bin", ".safetensors")):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Around a call that loads `name` from a folder or the hub: any failure becomes a short error."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if name.startswith(("/", "./", "../")) and not os.path.exists(name):
        raise UserError(f"{name} does not exist")
    try:
        with deferred.loading_lazily():
            yield
    except UserError:
        raise
    except Exception as error:  # hub, network, config and remote-code errors share no base class
        message = f"cannot load {name}: {first_line(error)}"
        if "trust_remote_code" in str(error):
            message += ". If you trust its code, add --trust_remote_code"
        raise UserError(message) from None


def pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """A transformers model in float32, none of whose weights were left random (a pooler aside)."""
    options["use_kernels"] = False  # or on a GPU transformers fetches code from the hub, and runs it
    with loading(name):
        model, info = auto_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
    missing = sorted(key for key in info["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(f"{name} lacks weights that {type(model).__name__} needs: {some(missing, 3)}")
    return model


def preprocessing(name: str, local_files_only: bool) -> dict[str, Any]:
    """A transformers vision model's image "size", "mean" and "std", as far as it states them."""
    from transformers.utils import cached_file

    with loading(name):
        path = cached_file(
            name,
            "preprocessor_config.json",
            local_files_only=local_files_only,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    config = json.loads(files.read_bytes(path)) if path else {}
    crop_size = config.get("crop_size") if config.get("do_center_crop", True) else None
    size = crop_size or config.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    stated = {"size": size, "mean": config.get("image_mean"), "std": config.get("image_std")}
    return {key: value for key, value in stated.items() if value}


# ---------------------------------------------------------------------------------------------------------------------
# Weights and our own models


def fingerprint(weights: Iterable[Tensor]) -> str:
    """A short hash of every value of frozen weights, which checkpoints leave out. It ignores names and order."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # hashlib works outside the interpreter's lock
        digests = list(threads.map(_digests, [tensor.detach().flatten() for tensor in weights]))
    of_all = short_hash(b"".join(sorted(digest for digest, _ in digests)))
    of_samples = short_hash(b"".join(sorted(digest for _, digest in digests)))
    return Fingerprint(f"all weights {of_all}", former=f"weights {of_samples}")


def _digests(flat: Tensor) -> tuple[bytes, bytes]:
    """Of all its values, and of some 256 that are evenly spread."""
    of_all, of_sample = hashlib.sha256(), hashlib.sha256()
    stride = max(1, len(flat) // 256)
    for first in range(0, len(flat), PIECE):
        values = flat[first : first + PIECE].float().cpu().contiguous().numpy()
        of_all.update(values.data)
        of_sample.update(values[-first % stride :: stride].tobytes())
    return of_all.digest(), of_sample.digest()


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], required: Iterable[str], source: str, partial: bool = False
) -> set[str]:
    """Copy weights into a model that is not yet sharded. Returns the frozen ones that changed: checkpoints need them.

    Missing (of `required`), unknown and mis-shaped tensors are an error, or with `partial` are listed and left out.
    """
    own = model.state_dict()
    report = _misfits(own, weights, required, names_shown=999 if partial else 3)
    if report and not partial:
        raise UserError(
            f"{source} does not fit the model ({report}). Match its flags, or with --init add --init_partial"
        )
    if report:
        say(f"not loaded from {source} ({report})")

    fitting = {name: tensor for name, tensor in weights.items() if name in own and tensor.shape == own[name].shape}
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad and name in fitting]
    changed = {name for name in frozen if not _are_equal(own[name], fitting[name].to(own[name].dtype))}
    model.load_state_dict(fitting, strict=False)
    return changed


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return all(map(torch.equal, one.flatten().split(PIECE), other.flatten().split(PIECE)))


def _misfits(own: Mapping[str, Tensor], given: Mapping[str, Tensor], required: Iterable[str], names_shown: int) -> str:
    """As in `missing: a, b; unexpected: c`. It is empty if the given weights fit the model's own."""
    misshaped = []
    for name in sorted(set(given) & set(own)):
        if given[name].shape != own[name].shape:
            misshaped.append(f"{name} is {list(given[name].shape)}, not {list(own[name].shape)}")
    problems = {
        "missing": sorted(set(required) - set(given)),
        "unexpected": sorted(set(given) - set(own)),
        "mis-shaped": misshaped,
    }
    return "; ".join(f"{kind}: {some(names, names_shown)}" for kind, names in problems.items() if names)


def require_place(names: Iterable[str], layout: str) -> None:
    """For an export: `names` are the trained tensors for which the other project's layout has no place."""
    if names := sorted(names):
        raise UserError(
            f"{layout} has no place for {some(names)}, so an export would be another model than the one trained. "
            "Keep using the run itself, through --out_dir or --init; or map these names in data/<recipe>/original.py"
        )
