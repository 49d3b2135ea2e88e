"""Module names, and the checks of arguments that hold them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch

type Groups = Mapping[str, Iterable[str]]


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def check_names(argument: str, value: object) -> list[str]:
    """Return `value` as a list of names. One string is one name."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must hold module names; got {value!r}")
    return list(map(str, names))


def check_groups(groups: object) -> dict[str, list[str]]:
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must map norms' names to their linear layers' names; got {type(groups).__name__}")
    checked = {pattern: check_names("groups", groups[pattern]) for pattern in check_names("groups", groups)}
    if empty := [pattern for pattern, layers in checked.items() if not layers]:
        raise ValueError(f"groups: {empty[0]} must feed at least one linear layer")
    return checked


def match_names(argument: str, pattern: str, names: Iterable[str]) -> list[str]:
    matches = [name for name in names if fnmatchcase(name, pattern)]
    if not matches:
        raise ValueError(
            f"{argument}: {pattern!r} matches no module. It must match a whole name, as '*.down_proj' does"
        )
    return matches


def get_pattern(name: str) -> str:
    """Return a module's name with * for each layer index."""
    return re.sub(r"\b\d+\b", "*", name)


def list_ancestors(name: str) -> list[str]:
    """Return the names from the root's, which is empty, down to `name` itself."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def get_parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def join_names(*parts: str) -> str:
    return ".".join(filter(None, parts))
