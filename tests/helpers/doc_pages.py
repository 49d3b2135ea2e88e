"""The README and the pages under docs/, and the code blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_code_blocks(blocks, filename):
    """Execute `blocks` in order in one namespace, and return that namespace."""
    namespace = {}
    for block in blocks:
        exec(compile(block, str(filename), "exec"), namespace)
    return namespace
