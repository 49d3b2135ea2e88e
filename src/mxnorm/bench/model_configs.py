"""The Transformers configuration that `--model` names: a preset, or a config.json. Nothing is downloaded."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..utils.errors import format_error

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class _Preset(NamedTuple):
    """The fields are keys of config.json."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool
    sliding_window: int | None = None


PRESETS = {
    "llama-3-8b": _Preset("llama", 4096, 14_336, 32, 32, 8, 128, 128_256, tie_word_embeddings=False),
    "llama-3.2-1b": _Preset("llama", 2048, 8192, 16, 32, 8, 64, 128_256, tie_word_embeddings=True),
    "smollm2-360m": _Preset("llama", 960, 2560, 32, 15, 5, 64, 49_152, tie_word_embeddings=True),
    "qwen3-1.7b": _Preset("qwen3", 2048, 6144, 28, 16, 8, 128, 151_936, tie_word_embeddings=True),
    "gemma-3-1b": _Preset(
        "gemma3_text", 1152, 6912, 26, 4, 1, 256, 262_144, tie_word_embeddings=True, sliding_window=512
    ),
    "phi-3-mini": _Preset("phi3", 3072, 8192, 32, 32, 32, 96, 32_064, tie_word_embeddings=False),
    "tiny": _Preset("llama", 128, 384, 2, 4, 2, 32, 512, tie_word_embeddings=True),
}


def load_config(source: str, layer_count: int | None) -> "PreTrainedConfig":
    """Return the configuration of `source`'s language model without dropout, and with `layer_count` layers if given.

    Only Transformers' own classes are used, so an `auto_map` entry runs no code.
    """
    import transformers

    values = PRESETS[source]._asdict() if source in PRESETS else _read_config_file(source)
    model_type = values.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"--model {source}: model_type must be one that Transformers implements; got {model_type!r}")
    for key in ("auto_map", "quantization_config", "fusion_config"):
        values.pop(key, None)
    try:
        config = transformers.AutoConfig.for_model(model_type, **values).get_text_config()
    except Exception as error:  # The configuration classes raise errors of many types.
        raise ValueError(f"--model {source} is not a valid configuration: {format_error(error)[:400]}") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"--model {source}: model_type {model_type!r} has no causal language model")
    for key, value in list(vars(config).items()):
        if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)
    if layer_count is not None:
        _set_layer_count(config, layer_count)
    return config


def _read_config_file(source: str) -> dict[str, object]:
    path = Path(source)
    try:
        values = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    except OSError as error:
        raise ValueError(
            f"--model must be a preset ({', '.join(PRESETS)}), a config.json or its directory: {format_error(error)}"
        ) from None
    except ValueError as error:
        raise ValueError(f"--model {source} is not valid JSON: {format_error(error)}") from None
    if not isinstance(values, dict):
        raise ValueError(f"--model {source} must hold a JSON object; got {type(values).__name__}")
    return values


def _set_layer_count(config: "PreTrainedConfig", layer_count: int) -> None:
    """Also truncate or repeat each list that has one entry per layer, such as `layer_types`."""
    for key, value in list(vars(config).items()):
        if "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(config, key, list(islice(cycle(value), layer_count)))
    config.num_hidden_layers = layer_count
