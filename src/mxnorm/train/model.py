"""The model to train: converted, compiled, sharded and initialized."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

from ..analysis.conversion import convert_model
from ..core.layouts import round_up
from .initial_model import load_initial_model
from .settings import PRESETS, Settings
from .world import World


def build_meta_model(settings: Settings, vocabulary_size: int) -> PreTrainedModel:
    """Build Transformers' Llama with `settings.sizes` on the meta device, and convert it."""
    sizes = settings.sizes
    options: dict = {
        "vocab_size": round_up(vocabulary_size, 64),  # Aligned for cuBLAS.
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_value_heads,
        "max_position_embeddings": settings.length,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**options))
    convert_model(model, settings.norm_config, settings.recipe)
    return model


def build_model(run: Path, settings: Settings, vocabulary_size: int, world: World, compile: bool) -> PreTrainedModel:
    is_preset = settings.model_source is None
    model: Any = build_meta_model(settings, vocabulary_size) if is_preset else load_initial_model(run)
    layers, recompute = _find_decoder_layers(model), PRESETS[settings.preset].recompute_activations
    if recompute:
        # Transformers renamed this method.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    if world.device.type == "cuda":
        # Autocast alone would leave the residual stream in float32, whereas FSDP keeps it in bfloat16.
        model.get_input_embeddings().register_forward_hook(lambda _, tokens, embedded: embedded.bfloat16())
    if compile:
        # Without CUDA graphs the smaller presets are bound by launch overhead. A graph cannot capture FSDP, which
        # moves parameters, or the data-dependent control flow that other architectures may have.
        use_cuda_graphs = world.device.type == "cuda" and world.size == 1 and is_preset and not recompute
        warnings.filterwarnings("ignore", "Unable to hit fast path")  # Raised for a function called twice per step.
        for layer in layers:
            layer.compile(mode="reduce-overhead" if use_cuda_graphs else None)
    if world.size > 1:
        mesh = init_device_mesh(world.device.type, (world.size,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if world.device.type == "cuda" else None, torch.float32)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if is_preset:
        model.to_empty(device=world.device)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(world.device)
        _initialize_parameters(model, settings, world.device)
    elif world.size == 1:  # Otherwise fully_shard has moved it.
        model.to(world.device)
    return model.train()


def _find_decoder_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the members of the ModuleList that has the most parameters."""
    candidates = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(candidates, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


@torch.no_grad()
def _initialize_parameters(model: torch.nn.Module, settings: Settings, device: torch.device) -> None:
    """Generate each tensor whole and then shard it, so that its values do not depend on the number of processes."""
    generator = torch.Generator(device).manual_seed(settings.seed)
    for name, parameter in model.named_parameters():
        values = torch.ones(parameter.shape, device=device)
        if parameter.ndim == 2:
            writes_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
            values.normal_(std=0.02 / (2 * settings.layers if writes_residual else 1) ** 0.5, generator=generator)
        if isinstance(parameter, DTensor):
            values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.copy_(values)


def create_optimizer(model: torch.nn.Module, device: torch.device) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=device.type == "cuda")
