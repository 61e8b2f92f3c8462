"""What each layer of a model caches, worked out from its config."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from .config import Config

LAYER_LIMIT = 1024

ELEMENT_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1, "float8_e5m2": 1}
SPELLINGS = {
    "bf16": "bfloat16",
    **dict.fromkeys(("fp16", "half"), "float16"),
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp8", "fp8_e4m3"), "float8_e4m3fn"),
    "fp8_e5m2": "float8_e5m2",
}


class Part(NamedTuple):
    name: str
    pool: str  # "kv", "window" or "state"
    heads: int
    elements: int
    dtype: str | None = None  # None for the one that the cache is given
    buffer: str | None = None  # parts that lie one after the other in a page of their own


class Model(NamedTuple):
    name: str
    layers: list[list[Part]]
    dtype: str
    page_size: int  # the usual one
    window: int | None
    notes: list[str]


def dtype_named(name: str) -> str | None:
    name = name.strip().lower().removeprefix("torch.")
    name = SPELLINGS.get(name, name)
    return name if name in ELEMENT_SIZES else None


def _dtype(config: Config) -> str:
    name = config.text("dtype", "torch_dtype") or "auto"
    dtype = "bfloat16" if name == "auto" else dtype_named(name)
    if dtype is None:
        raise config.wrong(str(config.key("dtype", "torch_dtype")), " or ".join(ELEMENT_SIZES))
    return dtype


# ---- Kinds of layer ----


def _query_heads(config: Config) -> int:
    return config.number("num_attention_heads", "n_head", "n_heads", "num_heads")


def _kv_heads(config: Config) -> int:
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        return 1
    if config.flag("multi_query_attention"):
        return config.number("multi_query_group_num")
    keys = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads")
    return config.optional(*keys) or _query_heads(config)


def _head_size(config: Config) -> int:
    if size := config.optional("head_dim", "attention_head_dim", "kv_channels", least=0):
        return size
    hidden = config.number("hidden_size", "n_embd", "n_embed", "d_model", "dim")
    size, rest = divmod(hidden, _query_heads(config))
    if rest:
        raise config.error(
            f"head_dim is missing, and hidden_size {hidden} is no multiple of "
            f"num_attention_heads {_query_heads(config)}"
        )
    return size


def _attention(config: Config, pool: str = "kv") -> list[Part]:
    if latent := config.optional("kv_lora_rank", least=0):
        parts = [Part("latent", pool, 1, latent + config.number("qk_rope_head_dim"))]
        if index := config.optional("index_head_dim"):
            parts.append(Part("index", pool, 1, index, "float8_e4m3fn", "index"))
            parts.append(Part("index.scale", pool, 1, -(-index // 128), "float32", "index"))
        return parts
    heads, size = _kv_heads(config), _head_size(config)
    return [
        Part("k", pool, heads, size),
        Part("v", pool, heads, config.optional("v_head_dim") or size),
    ]


def _state(config: Config, kernel: int, recurrent: Part, **conv: tuple[int, int]) -> list[Part]:
    """A convolution's latest inputs, as (heads, size) for each part, and a recurrent state."""
    return [
        Part(f"conv.{name}", "state", heads, size * max(1, kernel - 1), _dtype(config), "conv")
        for name, (heads, size) in conv.items()
    ] + [recurrent._replace(dtype="float32", buffer="recurrent")]


def _recurrent(config: Config) -> list[Part]:
    if config.key("linear_num_value_heads"):
        key = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
        value = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
        state = Part("recurrent", "state", value[0], value[1] * key[1])
        return _state(config, config.number("linear_conv_kernel_dim"), state, q=key, k=key, v=value)
    if heads := config.optional("mamba_n_heads", "mamba_num_heads"):
        inner = heads, config.number("mamba_d_head", "mamba_head_dim")
        size = config.number("mamba_d_state", "ssm_state_size")
        groups = config.number("mamba_n_groups", "n_groups"), size
        state = Part("recurrent", "state", heads, inner[1] * size)
        kernel = config.number("mamba_d_conv", "conv_kernel")
        return _state(config, kernel, state, x=inner, b=groups, c=groups)
    raise config.error(
        "it has recurrent layers, and neither linear_num_value_heads (gated delta net) nor "
        "mamba_n_heads (Mamba-2) to give their size"
    )


KINDS: dict[str, Callable[[Config], list[Part]]] = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "*"), _attention),
    **dict.fromkeys(
        ("sliding_attention", "chunked_attention"), lambda config: _attention(config, "window")
    ),
    **dict.fromkeys(("linear_attention", "mamba", "M"), _recurrent),
    **dict.fromkeys(("mlp", "moe", "-", "E"), lambda config: []),
}

# Signs of a cache that is not described here. Without this they would be misread as attention.
UNKNOWN = re.compile(
    r"compress_rat(io|e)s|cross_attention_layers|block_types|linear_attn_config|attn_type_list"
    r"|block_configs|num_key_value_heads_per_layer|global_head_dim|swa_num_key_value_heads"
    r"|hybrid_layer_pattern|zero_expert_num|full_attn_idxs"
)
RECURRENT = re.compile(r"mamba_.*|ssm_.*|state_size|rescale_every|chunkwise_kernel|linear_.*_dim")
# The period of full attention among window layers, where older files leave it out.
WINDOW_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


# ---- Which layer is of which kind ----


def _layer_count(config: Config) -> int:
    keys = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    count = config.number(*keys)
    if count > LAYER_LIMIT:
        raise config.wrong(str(config.key(*keys)), f"at most {LAYER_LIMIT} layers")
    return count


def _listed_kinds(config: Config, key: str) -> list[str]:
    kinds = config.fields[key]
    if not isinstance(kinds, (list, str)) or not 0 < len(kinds) <= LAYER_LIMIT:
        raise config.wrong(key, f"a kind for each of 1 to {LAYER_LIMIT} layers")
    for kind in map(str, kinds):
        if kind not in KINDS:
            raise config.error(f'{key} has "{kind[:40]}", a kind of layer whose cache is unknown')
    if config.key("num_hidden_layers") and len(kinds) != _layer_count(config):
        raise config.error(
            f"{key} has {len(kinds)} entries, but num_hidden_layers is {_layer_count(config)}"
        )
    return list(kinds)


def _window(config: Config) -> int | None:
    if not config.flag("use_sliding_window", default=True):
        return None
    return config.optional("sliding_window", "attention_chunk_size", least=0) or None


def _kinds(config: Config) -> list[str]:
    if key := config.key("layer_types", "layers_block_type", "hybrid_override_pattern"):
        return _listed_kinds(config, key)
    other, period = "linear_attention", config.optional("full_attention_interval")
    if not period:
        if sign := next(filter(RECURRENT.fullmatch, config.fields), None):
            raise config.error(f"{sign} marks recurrent layers, but no layer_types says which")
        other, period = "sliding_attention", 1
        if _window(config):
            usual = WINDOW_PATTERNS.get(config.text("model_type") or "", 1)
            period = config.optional("sliding_window_pattern") or usual
    count = _layer_count(config)
    return [other if (layer + 1) % period else "full_attention" for layer in range(count)]


def _layer_configs(config: Config, count: int) -> list[Config]:
    own = config.fields.get("per_layer_config", {})
    if not isinstance(own, dict) or not all(isinstance(value, dict) for value in own.values()):
        raise config.wrong("per_layer_config", "an object for each layer's number")
    own = {key.lstrip("0") or "0": fields for key, fields in own.items()}
    return [
        Config(config.name, {**config.fields, **own[name]}) if name in own else config
        for name in map(str, range(count))
    ]


def read_model(config: Config) -> Model:
    if config.flag("is_encoder_decoder"):
        raise config.error("is_encoder_decoder is true; expected a decoder-only model")
    for key in filter(UNKNOWN.fullmatch, config.fields):
        if config.fields[key]:
            raise config.error(
                f"{key} marks a kind of cache that this command does not know; "
                "describe it with kvferry.Layout and call kvferry.explain()"
            )
    kinds = _kinds(config)
    layers = [KINDS[kind](own) for kind, own in zip(kinds, _layer_configs(config, len(kinds)))]
    notes = []
    if shared := config.optional("num_kv_shared_layers", least=0):
        layers[-shared:] = [[] for _ in layers[-shared:]]
        notes.append(f"The last {shared} layers use the cache of earlier ones.")
    if not any(layers):
        raise config.error("none of its layers has a cache")
    if config.text("dtype", "torch_dtype") in (None, "auto"):
        notes.append("The file names no dtype; bfloat16 is assumed unless --dtype is given.")
    page_size = 64 if config.optional("kv_lora_rank", least=0) else 16
    return Model(config.name, layers, _dtype(config), page_size, _window(config), notes)
