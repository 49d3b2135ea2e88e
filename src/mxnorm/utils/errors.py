"""Errors that the commands report in one line, with no traceback."""

from importlib.util import find_spec


class UserError(Exception):
    """An error in the arguments, files or environment. The message names the cause."""


class MissingExtraError(UserError, ImportError):
    pass


def format_error(error: BaseException) -> str:
    """Return another library's error message as one line."""
    return " ".join(str(error).split()) or type(error).__name__


def require_module(purpose: str, module: str, package: str | None = None) -> None:
    """Raise MissingExtraError if `module`, which an optional dependency provides, is not installed."""
    if find_spec(module) is None:
        raise MissingExtraError(f"{purpose} needs {module}: pip install '{package or module}'")


def require_transformers(purpose: str) -> None:
    require_module(purpose, "transformers", "transformers>=5.17")
