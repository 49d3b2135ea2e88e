"""Text for tables."""

from collections.abc import Sequence


def format_table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with escape sequences."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
