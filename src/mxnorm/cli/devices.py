"""The --device option."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..utils.arguments import check_choice

if TYPE_CHECKING:
    import torch

Device = Annotated[str | None, typer.Option(metavar="NAME", help="Default: cuda if present, or cpu.")]


def select_device(name: str | None) -> "torch.device":
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if name is None:
        return torch.device("cuda" if gpus else "cpu")
    check_choice("--device", name, ["cpu", "cuda", *gpus] if gpus else ["cpu"])
    return torch.device(name)
