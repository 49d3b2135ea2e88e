"""Checks of plain Python arguments. Each error names the argument."""

from collections.abc import Collection
from numbers import Real

FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """`value` must be one of `choices`, and of their type: 32.0 is not a block size, nor True a power."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices) or value is True:
        options = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be one of {options}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def check_number(name: str, value: object, minimum: float = -FLOAT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not abs(float(value)) <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32; got {value!r}")
    if float(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}; got {value!r}")
