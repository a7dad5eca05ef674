"""The folders of MosaicML's MPT-1B (`mosaic_gpt`) and MPT-7B (`mpt`), read without the code that comes with them.

That code was written for transformers 4, and fails under 5. Both load into transformers' own MPT, whose attention the
script replaces.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import UserError, some

KINDS = ("mosaic_gpt", "mpt")
SIZES = ("d_model", "n_heads", "n_layers", "max_seq_len", "vocab_size")
MOSAIC_NAMES = {  # of MPT-1B's modules, and transformers' for them
    "ln_1": "norm_1",
    "ln_2": "norm_2",
    "ln_f": "norm_f",
    "mlp.mlp_up": "ffn.up_proj",
    "mlp.mlp_down": "ffn.down_proj",
}
COMPUTED: dict[str, list[Any]] = {  # the values that are computed here. A config may also leave a setting out
    "alibi": [True],
    "no_bias": [True],
    "logit_scale": [None, 1],
    "prefix_lm": [False],
    "mlp_ratio": [4],
    "expansion_ratio": [4],
    "attn_type": ["multihead_attention"],
    "norm_type": ["low_precision_layernorm", "layernorm"],
    "ffn_type": ["mptmlp"],
    "rope": [False],
    "qk_gn": [False],
    "sliding_window_size": [-1],
    "tie_word_embeddings": [True],
}


def _stated(name: str, offline: bool) -> dict[str, Any]:
    """A folder's or hub name's config.json as it stands; empty if it has none."""
    from transformers import PreTrainedConfig

    stated, _ = PreTrainedConfig.get_config_dict(name, local_files_only=offline)
    return stated


def is_mpt(name: str, offline: bool) -> bool:
    return _stated(name, offline).get("model_type") in KINDS


def config_of(name: str, offline: bool) -> Any:
    """transformers' MptConfig for a folder or hub name; None for another kind of model.

    It has two more attributes: `alibi_steps`, over which the slopes fall, and `their_names`, for modules of its files.
    """
    from transformers import MptConfig

    stated = _stated(name, offline)
    if stated.get("model_type") not in KINDS:
        return None
    settings = {**stated, **(stated.get("ffn_config") or {}), **(stated.get("attn_config") or {})}
    _require_computed(settings, name)

    is_mosaic = stated["model_type"] == "mosaic_gpt"
    prefix = "attn_" if is_mosaic else ""
    attention = {
        "qk_ln": bool(settings.get(f"{prefix}qk_ln")),
        "clip_qkv": _float_or_none(settings.get(f"{prefix}clip_qkv")),
        "softmax_scale": _float_or_none(settings.get("softmax_scale")),
        "alibi_bias_max": settings.get("alibi_bias_max", 8),
    }
    sizes = {key: stated[key] for key in (*SIZES, "layer_norm_epsilon") if key in stated}
    config: Any = MptConfig(attn_config=attention, **sizes)
    config.alibi_steps = config.n_heads if is_mosaic else 2 ** math.ceil(math.log2(config.n_heads))
    config.their_names = MOSAIC_NAMES if is_mosaic else {}
    return config


def _float_or_none(value: float | None) -> float | None:
    return None if value is None else float(value)


def _require_computed(settings: Mapping[str, Any], name: str) -> None:
    for key, values in COMPUTED.items():
        if settings.get(key, values[0]) not in values:
            raise UserError(f"{name} has {key} = {settings[key]!r}; an MPT is computed here only with {values[0]!r}")


def load(model_class: Any, name: str, config: Any, offline: bool) -> Any:
    """The model in float32. The files must hold exactly its tensors, but for the head, which is the embedding."""
    renamed = {re.escape(f".{theirs}."): f".{ours}." for theirs, ours in config.their_names.items()}
    model, info = model_class.from_pretrained(
        name,
        config=config,
        key_mapping=renamed,
        dtype=torch.float32,
        local_files_only=offline,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(info["missing_keys"]):
        raise UserError(f"{name} lacks weights that its config asks for: {some(missing, 3)}")
    if unexpected := sorted(info["unexpected_keys"]):
        raise UserError(f"{name} has weights that its config does not ask for: {some(unexpected, 3)}")
    return model
