"""Registers the ops of the torch.library namespace `mxnorm`.

Formats, norms and recipes cross an op boundary as their `code` strings. An output that a call lacks is None.
"""

from collections.abc import Callable

import torch

from ..utils.torch_internals import count_dispatch_modes

_LIBRARY = torch.library.Library("mxnorm", "FRAGMENT")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def register_op(schema: str, implementation: Callable[..., object], fake: Callable[..., object] | None = None) -> None:
    """Define an op.

    With `fake`, the op is opaque to the compiler. That is intended: Inductor would launch a kernel that it can see with
    multiply-add fusion on, and without programmatic dependent launch.

    Without `fake`, Dynamo records the op as one node, and the next stage of torch.compile runs `implementation` on
    traced tensors. Compiled graphs are cached by what Dynamo recorded, so such an op must take the package's version.
    """
    name, _, _ = schema.partition("(")
    if fake is None:
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, implementation, "CompositeImplicitAutograd")
    else:
        _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mxnorm::{name}", fake, lib=_LIBRARY)


def needs_dispatcher(*arguments: object) -> bool:
    """Return whether a direct launch would be missed by a tracer, or read memory that is not a tensor's values."""
    if torch.compiler.is_compiling() or count_dispatch_modes():
        return True
    for argument in arguments:
        # In this order, as isinstance is slow when its result is False.
        if argument is not None and (
            argument.is_neg() if type(argument) in _PLAIN_TYPES else isinstance(argument, torch.Tensor)  # type: ignore[attr-defined]
        ):
            return True
    return False


def is_recording_graph() -> bool:
    """Return whether Dynamo or torch.export is recording the caller."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
