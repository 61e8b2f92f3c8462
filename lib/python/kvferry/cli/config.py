"""Finds a model's Hugging Face config.json, or a preset, and gives its fields checked."""

from __future__ import annotations

import json
import os
from typing import Any

from .output import CommandError

SIZE_LIMIT = 16 << 20
NUMBER_LIMIT = 1 << 24


def _preset(layers: int, kv_heads: int, head_dim: int, **more: Any) -> dict[str, Any]:
    fields = {"num_hidden_layers": layers, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {**fields, "dtype": "bfloat16", **more}


_MLA = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": "bfloat16"}
PRESETS = {
    "llama-3-8b": _preset(32, 8, 128),
    "llama-3-70b": _preset(80, 8, 128),
    "qwen2.5-7b": _preset(28, 4, 128),
    "qwen3-8b": _preset(36, 8, 128),
    "qwen3-32b": _preset(64, 8, 128),
    "qwen3-235b": _preset(94, 4, 128),
    "qwen3-next": _preset(
        48,
        2,
        256,
        full_attention_interval=4,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
    ),
    "gpt-oss-120b": _preset(36, 8, 64, sliding_window=128, sliding_window_pattern=2),
    "deepseek-v3": _MLA,
    "deepseek-v3.2": {**_MLA, "index_head_dim": 128},
}

# Where a multimodal model keeps its language model.
NESTS = ("text_config", "llm_config", "language_config", "thinker_config")

# A nested config is saved without the fields that have the default of its model_type.
_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_GEMMA = {
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}
NESTED_DEFAULTS = {
    "llama": _7B,
    "mistral": {**_7B, "num_key_value_heads": 8},
    "qwen2": _7B,
    "qwen3": {**_7B, "head_dim": 128},
    "gemma": {"num_hidden_layers": 28, "num_key_value_heads": 16, "head_dim": 256},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
}


class Config:
    """The fields of a language model. One that is null counts as missing."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name = name
        self.fields = {key: value for key, value in fields.items() if value is not None}

    def error(self, cause: str) -> CommandError:
        return CommandError(f"{self.name}: {cause}")

    def wrong(self, key: str, expected: str) -> CommandError:
        return self.error(f"{key} is {json.dumps(self.fields[key])[:80]}; expected {expected}")

    def key(self, *keys: str) -> str | None:
        """The first of a field's spellings that is there."""
        return next((key for key in keys if key in self.fields), None)

    def optional(self, *keys: str, least: int = 1) -> int | None:
        key = self.key(*keys)
        if key is None:
            return None
        value = self.fields[key]
        if isinstance(value, str) and value.isascii() and value.strip().isdigit():
            value = float(value)
        if type(value) not in (int, float) or not least <= value <= NUMBER_LIMIT or value % 1:
            raise self.wrong(key, f"a whole number from {least} to {NUMBER_LIMIT}")
        return int(value)

    def number(self, *keys: str) -> int:
        value = self.optional(*keys)
        if value is None:
            raise self.error(f"{keys[0]} is missing; expected the config.json of a language model")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.fields.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, *keys: str) -> str | None:
        key = self.key(*keys)
        if key is not None and not isinstance(self.fields[key], str):
            raise self.wrong(key, "text")
        return None if key is None else str(self.fields[key])


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(SIZE_LIMIT + 1)
    except FileNotFoundError:
        raise CommandError(
            f"{path} is neither a file nor a preset ({', '.join(PRESETS)}); "
            "for a model on a hub, download its config.json"
        ) from None
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > SIZE_LIMIT:
        raise CommandError(f"{path} is over {SIZE_LIMIT >> 20} MiB; expected a config.json")
    return data


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after.startswith(("//", "/*", "#")):
        return "remove the comment"
    if (before.endswith(",") and after.startswith(("}", "]"))) or "trailing comma" in error.msg:
        return "remove the trailing comma"
    if not after.strip():
        return "the file is cut short"
    return f"{error.msg}, at {json.dumps(after[:20])}"


def _parse(path: str, data: bytes) -> dict[str, Any]:
    # Only names and numbers matter, so a stray byte in some comment is let through.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    if text.lstrip().startswith("<"):
        raise CommandError(f"{path} is a web page, not JSON: download the raw file")
    if text.startswith("version https://git-lfs"):
        raise CommandError(f"{path} is a Git LFS pointer, not JSON: run `git lfs pull`")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise CommandError(f"{path} is not JSON: {place}: {_cause(error)}") from None
    except (RecursionError, ValueError):
        raise CommandError(f"{path} nests too deeply, or has too long a number") from None
    if not isinstance(fields, dict):
        raise CommandError(f"{path} holds a {type(fields).__name__}; expected a JSON object")
    return fields


def _language_model(fields: dict[str, Any]) -> dict[str, Any]:
    while nest := next((key for key in NESTS if isinstance(fields.get(key), dict)), None):
        inherited = {key: fields[key] for key in ("dtype", "torch_dtype") if fields.get(key)}
        inner = {key: value for key, value in fields[nest].items() if value is not None}
        if "dtype" in inner or "torch_dtype" in inner:
            inherited = {}
        fields = {**NESTED_DEFAULTS.get(str(inner.get("model_type")), {}), **inherited, **inner}
    attention = fields.get("attn_config")
    return {**attention, **fields} if isinstance(attention, dict) else fields


def load(source: str) -> Config:
    """`source` is a preset, a file, the folder that holds config.json, or "-"."""
    if source.lower() in PRESETS and not os.path.exists(source):
        return Config(source.lower(), PRESETS[source.lower()])
    path = os.path.join(source, "config.json") if os.path.isdir(source) else source
    name = "standard input" if path == "-" else path
    return Config(name, _language_model(_parse(name, _read(path))))
