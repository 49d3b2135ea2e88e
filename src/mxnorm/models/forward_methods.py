"""Handles a module whose instance overrides `forward`, when the module changes class.

Accelerate's hooks and Transformers' tensor parallelism wrap the class's method, and must call the new class's.
Transformers' hub kernels and Liger replace it with an equivalent one, which the new class's method supersedes.
"""

import inspect
from collections.abc import Callable
from types import CellType, MethodType
from typing import NamedTuple

import torch

from .norm_probe import find_formula


class ForwardSlot(NamedTuple):
    """Where the innermost forward method is stored: in a wrapper's closure or else in an attribute of the module."""

    module: torch.nn.Module
    attribute: str
    cell: CellType | None

    def get_method(self) -> MethodType | None:
        return self.cell.cell_contents if self.cell else vars(self.module).get(self.attribute)

    def set_function(self, function: Callable[..., object] | None) -> None:
        """Bind `function`, or the class's own forward method if it is None."""
        method = MethodType(function or type(self.module).forward, self.module)
        if self.cell:
            self.cell.cell_contents = method
        elif function is None and self.attribute == "forward":
            vars(self.module).pop("forward", None)
        else:
            vars(self.module)[self.attribute] = method


def find_forward_slot(module: torch.nn.Module) -> ForwardSlot | None:
    """Return None if `forward` was replaced by something that does not call a method of the module."""
    attribute = "_old_forward" if "_old_forward" in vars(module) else "forward"
    forward = vars(module).get(attribute)
    if forward is None or _is_method_of(module, forward):
        return ForwardSlot(module, attribute, None)
    pending, visited = [forward], set()
    while pending:
        wrapper = pending.pop()
        if inspect.isfunction(wrapper) and wrapper not in visited:
            visited.add(wrapper)
            for cell in wrapper.__closure__ or ():
                if _is_method_of(module, cell.cell_contents):
                    return ForwardSlot(module, attribute, cell)
                pending.append(cell.cell_contents)
    return None


def get_replacement(slot: ForwardSlot) -> Callable[..., object] | None:
    """Return the function that runs in place of the class's forward method, if there is one."""
    method = slot.get_method()
    return None if method is None or method.__func__ is type(slot.module).forward else method.__func__


def has_replaceable_forward(module: torch.nn.Module) -> bool:
    if (slot := find_forward_slot(module)) is None:
        return False
    if (function := get_replacement(slot)) is None:
        return True
    # These kernels need a GPU and real weights, so they cannot always be probed.
    if "_kernel_repo" in vars(module) or function.__module__.startswith("liger_kernel."):
        return True
    formula = find_formula(module)
    return formula is not None and formula == find_formula(module, function)


def _is_method_of(module: torch.nn.Module, value: object) -> bool:
    return inspect.ismethod(value) and value.__self__ is module
