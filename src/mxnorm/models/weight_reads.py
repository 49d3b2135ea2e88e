"""Finds the linear layers whose parent uses their weight directly, and so may never call them."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import lru_cache

import torch

_METADATA = frozenset(("dtype", "device", "shape", "size", "ndim", "is_cuda", "is_meta", "requires_grad"))


def find_bypassed_children(module: torch.nn.Module) -> frozenset[str]:
    """Return each `name` for which the module's forward method, or one that it calls, reads `self.<name>.weight`.

    A read through a local variable, as in `block.attention.output.weight`, gives the glob `*.attention.output`.
    """
    forward = vars(module).get("_old_forward", module.forward)
    module_class: type = type(module)
    return _find_weight_reads(module_class, forward.__func__ if inspect.ismethod(forward) else type(module).forward)


@lru_cache(maxsize=1024)
def _find_weight_reads(module_class: type, forward: Callable[..., object]) -> frozenset[str]:
    names: set[str] = set()
    pending, visited = [forward], {forward}
    while pending:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(pending.pop())))
        except (OSError, TypeError, SyntaxError):  # its source is not available
            continue
        inspected = {
            id(child) for node in ast.walk(tree) if _reads_metadata(node) for child in ast.iter_child_nodes(node)
        }
        for node in ast.walk(tree):
            if not isinstance(node, ast.Attribute):
                continue
            owner = ast.unparse(node.value)
            variable, _, path = owner.partition(".")
            if node.attr == "weight" and path and id(node) not in inspected:
                names.add(path if variable == "self" else f"*.{path}")
            elif owner in ("self", "super()"):
                methods = [vars(base).get(node.attr) for base in module_class.__mro__ if base is not torch.nn.Module]
                new_methods = {method for method in methods if inspect.isfunction(method)} - visited
                visited |= new_methods
                pending += new_methods
    return frozenset(names)


def _reads_metadata(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in ("isinstance", "type", "hasattr")
    return isinstance(node, ast.Attribute) and node.attr in _METADATA
