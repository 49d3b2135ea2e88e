"""Model benchmark cases: a configuration, a batch shape and options, validated before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..utils.arguments import check_choice
from ..utils.errors import require_transformers
from .cases import MAX_NUMEL
from .model_configs import load_config
from .model_providers import PROVIDERS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MODES = ("eager", "compiled")

# The providers that each value of --peer adds to mxnorm.
_PEERS = {name: (name,) for name in PROVIDERS} | {
    "torch": ("bfloat16",),
    "torchao": ("tensorwise", "rowwise"),
    "none": (),
}


@dataclass(frozen=True)
class ModelOptions:
    """The command-line options that apply only to --op model."""

    models: Sequence[str] = ()
    layer_count: int | None = None
    layers_only: bool = False
    modes: Sequence[str] = ()
    measure_host_time: bool = True
    profile: bool = False
    warmup_provider: str | None = None  # if set, only this provider runs, and nothing is timed


@dataclass(frozen=True)
class ModelCase:
    model_name: str
    config: "PreTrainedConfig"
    batch_size: int
    sequence_length: int
    format_name: str
    device: torch.device
    providers: Sequence[str]
    modes: Sequence[str]
    options: ModelOptions


def build_model_cases(
    options: ModelOptions,
    shapes: Sequence[tuple[int, ...]],
    formats: Sequence[str],
    peers: Sequence[str],
    device: torch.device,
) -> list[ModelCase]:
    require_transformers("--op model")
    is_cuda = device.type == "cuda"
    providers = _select_providers(peers, options.warmup_provider)
    for mode in options.modes:
        check_choice("--mode", mode, MODES)
    modes = [mode for mode in MODES if mode in (options.modes or (MODES if is_cuda else ["eager"]))]
    if options.layer_count is not None and options.layer_count < 1:
        raise ValueError(f"--layers must be at least 1; got {options.layer_count}")
    for shape in shapes:
        if len(shape) != 2 or shape[1] < 2 or shape[0] * shape[1] > MAX_NUMEL:
            raise ValueError(
                "--shape must be BATCHxLENGTH for --op model, such as 4x2048, with a LENGTH of at least 2 and at most "
                f"{MAX_NUMEL:,} tokens; got {'x'.join(map(str, shape))}"
            )
    model_names = options.models or ["llama-3.2-1b" if is_cuda else "tiny"]
    configs = {name: load_config(name, options.layer_count) for name in model_names}
    return [
        ModelCase(name, config, batch_size, sequence_length, format_name, device, providers, modes, options)
        for name, config in configs.items()
        for format_name in formats
        for batch_size, sequence_length in shapes or [(4, 2048) if is_cuda else (2, 64)]
    ]


def _select_providers(peers: Sequence[str], warmup_provider: str | None) -> list[str]:
    for peer in peers:
        check_choice("--peer", peer, _PEERS)
    if warmup_provider is not None:
        check_choice("--warm-cache", warmup_provider, PROVIDERS)
        return [warmup_provider]
    selected = {"mxnorm", *(name for peer in peers or PROVIDERS for name in _PEERS[peer])}
    return [name for name in PROVIDERS if name in selected]
