"""`mxnorm census`: its CSV file, with a line for each tensor and scheme."""

import csv
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path

from ..analysis.error_report import ErrorReport
from ..analysis.storage_error import Row
from ..utils.printing import escape_control_characters

_COLUMNS = (
    *("kind", "name", "shape", "dtype", "largest", "peak_over_rms"),
    *(field.name for field in fields(Row)),
    *("output_error", "p", "low", "median", "high", "reason"),
)


def write_report(report: ErrorReport, path: Path) -> None:
    # Without the byte-order mark, Excel garbles names that are not ASCII.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(line | {"name": _escape_formula(str(line["name"]))} for line in _generate_rows(report))


def _generate_rows(report: ErrorReport) -> Iterator[dict[str, object]]:
    for kind, section in (("weight", report.weights), ("activation", report.activations)):
        for tensor in section.sort_worst_first():
            common_fields = {name: getattr(tensor, name) for name in ("name", "dtype", "largest", "peak_over_rms")}
            common_fields |= {"kind": kind, "shape": "x".join(map(str, tensor.shape))}
            for row in tensor.rows:
                yield common_fields | asdict(row) | {"output_error": tensor.output_errors.get(row.scheme)}
    yield from ({"kind": "norm"} | asdict(estimate) for estimate in report.norms)
    yield from ({"kind": "skipped"} | asdict(skipped) for skipped in report.skipped)


def _escape_formula(name: str) -> str:
    """Prefix an apostrophe to a name that a spreadsheet would evaluate as a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + escape_control_characters(name)
