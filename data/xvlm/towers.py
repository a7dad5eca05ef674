"""The sizes and pretrained weights of X-VLM's two towers, from the original's config files, a folder or the hub."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..console import say
from ..errors import UserError, blame
from ..formats import files, text, vit, weights
from ..run import effects, fields
from ..run.fields import AnyConfig
from . import original
from .original import State
from .wordpieces import Vocabulary

Spec = dict[str, Any]  # a tower's sizes, with the keys of VISION or of BERT; checkpoints store it

# ---------------------------------------------------------------------------------------------------------------------
# Sizes

MEAN = (0.48145466, 0.4578275, 0.40821073)  # CLIP's normalisation of the pixels, which every tower gets
STD = (0.26862954, 0.26130258, 0.27577711)
VIT_B = dict(width=768, depth=12, heads=12, hidden=3072, patch=16, local_depth=4)  # the last 4 blocks see regions
VISION: dict[str, Spec] = {
    "swin": dict(kind="swin", embed_dim=128, depths=[2, 2, 18, 2], heads=[4, 8, 16, 32]),
    "clip": dict(VIT_B, kind="clip", eps=1e-5, act="quick_gelu"),
    "deit": dict(VIT_B, kind="deit", eps=1e-6, act="gelu"),
}
STANDARD_WEIGHTS = {  # for each kind: the original's file, and its copy on the hub
    "swin": ("data/swin_base_patch4_window7_224_22k.pth", "timm/swin_base_patch4_window7_224.ms_in22k"),
    "clip": ("data/clip-vit-base-patch16.bin", "openai/clip-vit-base-patch16"),
    "deit": ("data/deit_base_patch16_224-b5f2ef4d.pth", "facebook/deit-base-patch16-224"),
}
SHIPPED = r"config_(swinB_\d+|clipvitB|bert|roberta)\.json"  # the original's files, which hold our defaults
KINDS = {"swin": "swin", "clip": "clip", "clip_vision_model": "clip", "vit": "deit", "vit_mae": "deit"}
TIMM_KINDS = {"swin": "swin", "vit": "deit", "deit": "deit"}  # by the first word of an architecture's name
SWIN_ALWAYS = dict(hidden_act="gelu", layer_norm_eps=1e-5, mlp_ratio=4, qkv_bias=True, use_absolute_embeddings=False)
BERT_ALWAYS = dict(hidden_act="gelu", position_embedding_type="absolute")
VISION_KEYS = {  # for each of our keys, its names in the original's and transformers' files
    "width": ("vision_width", "hidden_size"),
    "depth": ("num_hidden_layers", "depth"),
    "heads": ("num_attention_heads", "num_heads"),
    "hidden": ("intermediate_size",),
    "patch": ("patch_size",),
    "local_depth": ("local_attn_depth",),
    "eps": ("layer_norm_eps",),
    "act": ("hidden_act",),
    "embed_dim": ("embed_dim",),
    "depths": ("depths",),
}
BERT = dict(
    hidden_size=768,
    num_hidden_layers=12,
    num_attention_heads=12,
    intermediate_size=3072,
    vocab_size=30522,
    max_position_embeddings=512,
    type_vocab_size=2,
    layer_norm_eps=1e-12,
    hidden_dropout_prob=0.1,
    attention_probs_dropout_prob=0.1,
    initializer_range=0.02,
)
ROBERTA = dict(BERT, vocab_size=50265, max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5)
HUB_NAMES = {"bert-base-uncased": "google-bert/bert-base-uncased", "roberta-base": "FacebookAI/roberta-base"}


def read_config(url: str) -> dict[str, Any]:
    """The content of --vision_config or --text_config. A file of the original's that is absent states nothing."""
    is_shipped = re.fullmatch(SHIPPED, files.basename(url))
    if not url or (is_shipped and not files.exists(url)):
        return {}
    content = text.read_json(url)
    if not isinstance(content, dict):
        raise UserError(f"{url}: expected a JSON object")
    return content


def _is_file(name: str) -> bool:
    return files.exists(name) and not files.is_dir(name)


def _hub_config(name: str, offline: bool) -> dict[str, Any]:
    """The config.json of a model on the hub or in a folder. A bare file of weights has none."""
    if not name or _is_file(name):
        return {}
    return read_config(weights.model_file(name, ["config.json"], offline))


def _kind_stated(config: dict[str, Any], name: str) -> str:
    """The kind of vision tower that a config of transformers or timm states, if it does."""
    if "model_type" in config and config["model_type"] not in KINDS:
        raise UserError(f"{name} is a {config['model_type']}; the tower must be a Swin, CLIP, ViT or ViTMAE")
    if "architecture" not in config:
        return KINDS.get(config.get("model_type", ""), "")
    family = config["architecture"].split("_")[0]
    if family not in TIMM_KINDS:
        raise UserError(f"{name} is a {config['architecture']}; the tower must be a Swin, CLIP, ViT or ViTMAE")
    return TIMM_KINDS[family]


def _require_computed(config: dict[str, Any], computed: dict[str, Any], tower: str) -> None:
    """Refuse a config that states another value for something that the script always computes in one way."""
    for key, value in computed.items():
        if config.get(key, value) != value:
            raise UserError(f"the {tower} has {key} {config[key]!r}, and only {value!r} is supported")


def vision_spec(kind: str, name: str, stated: dict[str, Any], offline: bool) -> Spec:
    """`name` is the pretrained tower, if the user chose one, and `stated` the content of --vision_config."""
    config = _hub_config(name, offline)
    config.update(config.get("vision_config", {}))  # CLIP's has both of its towers
    kind = _kind_stated(config, name) or _kind_stated(stated, "the tower") or kind
    config.update(stated)

    given = {}
    if kind == "deit" and "embed_dim" in config:  # timm's name for a ViT's width
        given["width"] = config["embed_dim"]
    for ours, their_keys in VISION_KEYS.items():
        for key in their_keys:
            if key in config and ours in VISION[kind]:
                given[ours] = config[key]
    spec = {**VISION[kind], **given}
    if kind == "swin":
        _require_computed(config, SWIN_ALWAYS, "Swin")
        return spec
    spec["hidden"] = given.get("hidden", 4 * spec["width"])
    spec["local_depth"] = given.get("local_depth", max(1, spec["depth"] // 3))
    if spec["act"] not in ("gelu", "quick_gelu", "gelu_pytorch_tanh"):
        raise UserError(f"the activation {spec['act']} is not supported")
    return spec


def patch_of(vision: Spec) -> int:
    """Pixels on the side of one output token. Swin starts at 4, and doubles that at each further stage."""
    return vision.get("patch") or 2 ** (len(vision["depths"]) + 1)


def text_encoder(name: str, use_roberta: bool) -> str:
    """The original's folders under data/ stand for the hub's models when they are not there."""
    name = name or ("roberta-base" if use_roberta else "bert-base-uncased")
    if files.exists(name):
        return name
    return HUB_NAMES.get(name.removeprefix("data/").rstrip("/"), name)


def text_spec(name: str, stated: dict[str, Any], use_roberta: bool, offline: bool) -> Spec:
    """`name` is the pretrained text encoder, and `stated` the content of --text_config."""
    config = _hub_config(name, offline)
    if config.get("model_type", "bert") not in ("bert", "roberta"):
        raise UserError(f"{name} is a {config['model_type']}; the text encoder must be a BERT or a RoBERTa")
    is_roberta = use_roberta or config.get("model_type") == "roberta"
    config.update(stated)
    _require_computed(config, BERT_ALWAYS, "text encoder")
    defaults = ROBERTA if is_roberta else BERT
    spec: Spec = {key: config.get(key, default) for key, default in defaults.items()}
    spec["fusion_layer"] = config.get("fusion_layer", spec["num_hidden_layers"] // 2)  # the first of them
    spec["roberta"] = is_roberta
    if not 0 < spec["fusion_layer"] < spec["num_hidden_layers"]:
        raise UserError(f"fusion_layer {spec['fusion_layer']} leaves no text layer or no fusion layer")
    return spec


def first_position(spec: Spec) -> int:
    """The position embedding of a text's first token. RoBERTa leaves two unused."""
    return 2 if spec["roberta"] else 0


class Parts(NamedTuple):
    """What a model is built from, besides the flags."""

    vision: Spec
    text: Spec
    vocabulary: Vocabulary


def _read_specs(cfg: AnyConfig, text_name: str) -> tuple[Spec, Spec]:
    kind = "swin" if cfg.use_swin else "deit"
    if cfg.use_clip_vit:
        kind = "clip"
    with blame("vision_config"):
        stated = read_config(cfg.vision_config)
    with blame("vision_encoder" if cfg.vision_encoder else "vision_config"):
        vision = vision_spec(kind, cfg.vision_encoder, stated, cfg.offline)
    with blame("text_config"):
        stated = read_config(cfg.text_config)
    with blame("text_encoder"):
        return vision, text_spec(text_name, stated, cfg.use_roberta, cfg.offline)


def read_sizes(cfg: AnyConfig) -> tuple[Spec, Spec]:
    """Of both towers, without a tokenizer or weights. The original's towers need no config either."""
    name = text_encoder(cfg.text_encoder, cfg.use_roberta)
    is_standard = name == text_encoder("", cfg.use_roberta) and not files.exists(name)
    return _completed(cfg, *_read_specs(cfg, "" if is_standard else name))


def _completed(cfg: AnyConfig, of_vision: Spec, of_text: Spec) -> tuple[Spec, Spec]:
    patch = patch_of(of_vision)
    if cfg.image_res % patch:
        raise UserError(f"--image_res {cfg.image_res} is not a multiple of the tower's patch size, {patch}")
    if cfg.dropout is not None:
        of_text.update(hidden_dropout_prob=cfg.dropout, attention_probs_dropout_prob=cfg.dropout)
    return of_vision, of_text


PROBES = [  # texts that have nothing to do with each other
    "a brown dog runs along the beach",
    "two children play chess in a kitchen",
    "the red bus stops at night",
    "an old woman is selling fish at a market",
    "snow on a mountain",
    "a plate of noodles with vegetables and a fork",
]
LEAST_SPREAD = 0.05  # bert-base-uncased has about 0.3, roberta-base 0.02, and MiniLM and E5 0.001


def spread_at_cls(name: str, spec: Spec, vocabulary: Vocabulary, offline: bool) -> float:
    """How much [CLS] differs between texts after a pretrained encoder's text layers, as a share of its length."""
    from transformers import AutoModel

    layers = weights.pretrained(AutoModel, name, num_hidden_layers=spec["fusion_layer"], local_files_only=offline)
    rows = [torch.tensor([[vocabulary.cls, *vocabulary.encode(probe)]]) for probe in PROBES]
    with torch.no_grad():
        at_cls = torch.stack([layers(ids).last_hidden_state[0, 0] for ids in rows])
    return float((at_cls - at_cls.mean(0)).norm() / at_cls.norm())


def _pooling(cfg: AnyConfig, meta: dict[str, Any] | None, name: str, spec: Spec, vocabulary: Vocabulary) -> str:
    """Where contrast reads a text: at "cls", as in the original, or as the "mean" of its tokens.

    Many encoders park idle attention on [CLS], and fill it only in their last layers. Halfway up, where the text
    layers end, it is then the same vector for every text, and what little differs is drowned by dropout.
    """
    chosen = cfg.text_pooling
    if meta and chosen == "auto":
        return meta["identity"]["text_config"].get("pooling", "cls")
    if meta or chosen == "mean" or cfg.init or not cfg.pretrained_towers:
        return chosen
    spread = spread_at_cls(name, spec, vocabulary, cfg.offline)
    if spread >= LEAST_SPREAD:
        return "cls"
    finding = f"after {spec['fusion_layer']} layers of {name}, [CLS] differs by only {spread:.1%} between texts"
    if chosen == "cls" or cfg.use_roberta:  # the original's flag asks for the original's model
        say(f"warning: {finding}, so contrast learns slowly or not at all; give --text_pooling mean")
        return "cls"
    say(f"note: {finding}, so a text's vector is the mean of its tokens (--text_pooling)")
    return "mean"


def pools_by_mean(spec: Spec) -> bool:
    return spec.get("pooling") == "mean"


def read_parts(cfg: AnyConfig, meta: dict[str, Any] | None) -> Parts:
    """The towers' sizes and the tokenizer. A checkpoint's `meta` brings the sizes, unless other towers are named."""
    from transformers import AutoTokenizer

    name = text_encoder(cfg.text_encoder, cfg.use_roberta)
    named = fields.values(cfg, "pretrained")
    if meta and all(meta["config"].get(flag) == value for flag, value in named.items()):
        effects.note_used(type(cfg), *named)
        of_vision = dict(meta["identity"]["vision_config"])
        of_text = dict(meta["identity"]["text_config"])
    else:
        of_vision, of_text = _read_specs(cfg, name)
    of_vision, of_text = _completed(cfg, of_vision, of_text)

    with blame("text_encoder"), weights.loading(name):
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(name, local_files_only=cfg.offline))
    with blame("text_encoder"):
        if _pooling(cfg, meta, name, of_text, vocabulary) == "mean":
            of_text["pooling"] = "mean"
        else:
            of_text.pop("pooling", None)
    if len(vocabulary.pieces) > of_text["vocab_size"]:
        raise UserError(f"--text_encoder: {name} has more tokens than the vocab_size of {of_text['vocab_size']}")
    return Parts(of_vision, of_text, vocabulary)


# ---------------------------------------------------------------------------------------------------------------------
# Pretrained weights

SWIN_NAMES = [  # transformers', on disk and in memory, to timm's
    (r"^swin\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^encoder\.", ""),
    (r"^layernorm", "norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(self|relative_position_bias)\.relative", "attn.relative"),
    (r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_proj)", r"attn.qkv/\1"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
]
CLIP_NAMES = [  # transformers' to the original's
    (r"^vision_model\.(embeddings\.)?", ""),
    ("^patch_embedding", "patch_embed"),
    ("^position_embedding", "pos_embed"),
]
CLASSIFIERS = ("head", "classifier", "pooler", "vit.pooler", "decoder", "mask_token", "fc_norm")  # no part of a tower


def standard_weights(kind: str, stated: dict[str, Any]) -> str:
    """Without --vision_encoder: the file that --vision_config names, or the original's, or else its copy on the hub."""
    local, hub = STANDARD_WEIGHTS[kind]
    file = stated.get("ckpt") or local
    return hub if file == local and not files.exists(local) else file


def _read_weights(name: str, offline: bool) -> State:
    file = name if _is_file(name) else weights.model_file(name, weights.MODEL_FILES, offline)
    return weights.state_in(weights.read(file))


def _renormalise(state: State, stated: dict[str, Any]) -> None:
    """Change a ViT's patch projection to take pixels normalised by MEAN and STD, not by the `stated` values."""

    def by_channel(values: Sequence[float]) -> Tensor:
        return torch.tensor(values).view(3, 1, 1)

    for_raw_pixels = state["patch_embed.proj.weight"] / by_channel(stated.get("std", STD))
    shift = by_channel(MEAN) - by_channel(stated.get("mean", MEAN))
    state["patch_embed.proj.bias"] += (for_raw_pixels * shift).sum((1, 2, 3))
    state["patch_embed.proj.weight"] = for_raw_pixels * by_channel(STD)


def vision_weights(name: str, kind: str, offline: bool) -> State:
    """Under our names, and for pixels normalised by MEAN and STD."""
    state = {key: tensor for key, tensor in _read_weights(name, offline).items() if not key.startswith(CLASSIFIERS)}
    if kind == "swin":
        state = original.rename(state, SWIN_NAMES)
    elif kind == "clip":
        state = {key: tensor for key, tensor in state.items() if not key.startswith(("text_", "visual_", "logit_"))}
        state = original.rename(state, CLIP_NAMES)
    elif any("embeddings.cls_token" in key for key in state):  # transformers' ViT; timm's has our names
        state = vit.from_transformers(state)
        _renormalise(state, weights.preprocessing(name, offline))
    return original.from_original({f"vision_encoder.{key}": tensor for key, tensor in state.items()})


def _our_layer(theirs: int, spec: Spec, every_other: bool) -> int | None:
    """The layer that one of a pretrained BERT's fills, if any."""
    ours = theirs
    if every_other and theirs >= spec["fusion_layer"]:
        pair, is_second = divmod(theirs - spec["fusion_layer"], 2)
        if not is_second:
            return None
        ours = spec["fusion_layer"] + pair
    return ours if ours < spec["num_hidden_layers"] else None


def text_weights(name: str, spec: Spec, every_other: bool, offline: bool) -> State:
    """Under our names. With `every_other`, the fusion layers take every second one of the later layers."""
    state = {}
    for key, tensor in _read_weights(name, offline).items():
        if "pooler" in key or "seq_relationship" in key or key.startswith(("classifier.", "qa_outputs.")):
            continue
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        if layer := re.search(r"\.layer\.(\d+)\.", key):
            number = _our_layer(int(layer[1]), spec, every_other)
            if number is None:
                continue
            key = key.replace(layer[0], f".layer.{number}.")
        state[f"text_encoder.{key}"] = tensor
    return original.from_original(state)


def tower_weights(cfg: AnyConfig, parts: Parts) -> State:
    """The pretrained weights of both towers."""
    kind = parts.vision["kind"]
    with blame("vision_encoder"):
        vision_name = cfg.vision_encoder or standard_weights(kind, read_config(cfg.vision_config))
        state = vision_weights(vision_name, kind, cfg.offline)
    with blame("text_encoder"):
        text_name = text_encoder(cfg.text_encoder, cfg.use_roberta)
        state.update(text_weights(text_name, parts.text, cfg.load_bertL_by_sep, cfg.offline))
    say(f"towers: {vision_name} and {text_name}")
    return state
