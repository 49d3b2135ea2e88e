"""Builds a small random model of almost any Transformers type."""

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY_SIZE = 96
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "embed_dim", "word_embed_proj_dim", "out_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "ffn_hidden_size", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "lru_width", "mamba_d_ssm"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers", "depth"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "mamba_n_heads"), 4),
    **dict.fromkeys(("head_dim", "global_head_dim", "d_kv", "v_head_dim", "rotary_dim"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "mamba_chunk_size"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 16),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "bos_token_id"), 1),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY_SIZE),
    **{
        "num_experts_per_tok": 2,
        "num_decoder_layers": 2,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "num_kv_shared_layers": 0,
    },
}
# One layer of each kind, where the default pattern needs more than two
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OVERRIDES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _HYBRID),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16, "state_size": 16},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "t5": {"decoder_start_token_id": 0},
}


def build_small_config(config_class):
    """Return the default config with the fields in SIZES replaced, in its nested configs too."""
    default = config_class()
    fields = {name: SIZES[name] for name, value in vars(default).items() if name in SIZES and value is not None}
    for name in config_class.sub_configs:
        if isinstance(inner := getattr(default, name, None), transformers.PreTrainedConfig):
            fields[name] = build_small_config(type(inner))
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    if (rope := getattr(default, "rope_parameters", None)) and "_vl" in config_class.model_type:
        fields["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}
    return config_class(**fields | OVERRIDES.get(config_class.model_type, {}))


def get_auto_class(model_type):
    if model_type in ("t5", "bart"):
        return transformers.AutoModelForSeq2SeqLM
    is_multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def build_small_model(model_type):
    """Return a random model whose norm weights are far from one."""
    config = build_small_config(transformers.CONFIG_MAPPING[model_type])
    model = get_auto_class(model_type).from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.ndim == 1:
            parameter.data += torch.randn(parameter.shape) / 5
    return model.eval()


def compute_logits(model, tokens):
    """An encoder-decoder model gets the tokens in its decoder."""
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.arange(3, 11).expand(len(tokens), -1), "decoder_input_ids": tokens}
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits
