"""Tells `mxnorm.hf`, which this package does not import, that a model's modules have changed."""

from collections.abc import Callable

import torch

from ..utils.deferred_import import import_hf_if_needed

OBSERVERS: list[Callable[[torch.nn.Module], None]] = []


def notify_observers(model: torch.nn.Module) -> None:
    import_hf_if_needed()
    for observer in OBSERVERS:
        observer(model)
