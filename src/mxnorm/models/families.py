"""Which norm of a Transformers decoder layer feeds which linear layers."""

import torch

from .names import Groups, check_groups, join_names


def _list_names(parents: tuple[str, ...], children: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(join_names(parent, child) for parent in parents for child in children)


_MIXER_INPUTS = _list_names(
    ("self_attn", "attention", "attn", "cross_attn", "linear_attn", "mamba", "mixer", "conv", "temporal_block"),
    (
        *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa", "gate_proj"),
        *("in_proj", "in_proj_qkv", "in_proj_qkvz", "in_proj_z", "in_proj_ba", "in_proj_b", "in_proj_a"),
        *("linear_x", "linear_y"),
    ),
)
_MLP_INPUTS = _list_names(
    (
        *_list_names(("mlp", "feed_forward", "block_sparse_moe"), ("", "shared_expert", "shared_experts")),
        *("shared_mlp", "mlp_block"),
    ),
    ("gate_proj", "up_proj", "gate_up_proj", "input_linear", "w1", "w3", "fc1"),
)
# The usual names of the two norms, in order of precedence. With `pre_feedforward_layernorm`, as in Gemma 2,
# `post_attention_layernorm` normalises the attention's output and feeds no layer.
_MIXER_NORMS = (
    "input_layernorm",
    "attention_layernorm",
    "pre_self_attn_layernorm",
    "operator_norm",
    "temporal_pre_norm",
)
_MLP_NORMS = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm", "feedforward_layernorm", "ffn_norm"),
    *("channel_pre_norm", "post_attention_layernorm"),
)
_SINGLE_NORM = {"norm": ("mixer.in_proj", *_list_names(("mixer",), ("q_proj", "k_proj", "v_proj", "up_proj")))}
_T5 = {
    "layer.*.layer_norm": (
        *_list_names(("SelfAttention",), ("q", "k", "v")),
        "EncDecAttention.q",
        *_list_names(("DenseReluDense",), ("wi", "wi_0", "wi_1")),
    )
}

# By `config.model_type`. The usual names serve every family that has no row.
_FAMILIES: dict[str, dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "nemotron_h"), _SINGLE_NORM),
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
}
_REGISTERED: dict[str, dict[str, tuple[str, ...]]] = {}


def register_family(model_type: str, groups: Groups) -> None:
    """Declare which norm feeds which linear layers in the decoder layers of a Transformers model type.

    Args:
        model_type: the `model_type` of the model's config. Registering it again replaces the last entry.
        groups: each norm's name in a decoder layer, or a glob, and the names of the linear layers that it feeds,
            relative to the norm's parent. A layer may lack some of the names, but `convert` refuses a name that every
            layer lacks.
    """
    if not isinstance(model_type, str) or not model_type:
        raise TypeError(f"model_type must be a config's model_type, such as 'llama'; got {model_type!r}")
    _REGISTERED[model_type] = {norm: tuple(layers) for norm, layers in check_groups(groups).items()}


def get_registered_groups(model_type: str | None) -> dict[str, tuple[str, ...]] | None:
    return _REGISTERED.get(model_type or "")


def get_candidate_groups(model_type: str | None, block: torch.nn.Module) -> dict[str, tuple[str, ...]]:
    """Return each norm's name or glob in `block`, and the names that its consumers may have."""
    if (groups := get_registered_groups(model_type)) is not None or (groups := _FAMILIES.get(model_type or "")):
        return groups
    mixer_norm, mlp_norm = (
        next((name for name in names if getattr(block, name, None) is not None), None)
        for names in (_MIXER_NORMS, _MLP_NORMS)
    )
    if mixer_norm is None:  # as in OLMo 2, whose norms follow the sublayers
        return {mlp_norm: _MLP_INPUTS} if mlp_norm and mlp_norm != "post_attention_layernorm" else {}
    # With one norm, attention and the MLP run in parallel on its output.
    return {mixer_norm: _MIXER_INPUTS, mlp_norm: _MLP_INPUTS} if mlp_norm else {mixer_norm: _MIXER_INPUTS + _MLP_INPUTS}
