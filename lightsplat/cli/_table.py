"""The table that ends a sweep, for a spreadsheet and for the console."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]  # one for each job, the best first

# With each one's title and format.
SCORES = {
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".3f"),
    "lpips": ("LPIPS", ".3f"),
    "num_gaussians": ("Gaussians", ","),
    "train_seconds": ("Seconds", ".1f"),
    "incidents": ("Incidents", ","),
}


def as_csv(rows: Rows) -> str:
    swept, results = _swept(rows), [*_scores(rows), "scored_on", "out_dir", "error"]
    titles = [f"given {key}" if key == "out_dir" else key for key in swept]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, ["rank", "job", *titles, *results]))
    for rank, row in enumerate(rows, 1):
        cells = [rank, row["job"], *_given(row, swept), *(row.get(key, "") for key in results)]
        writer.writerow(map(_as_text, cells))
    return text.getvalue()


def aligned(rows: Rows) -> str:
    swept, scores = _swept(rows), _scores(rows)
    lines = [["Job", *swept, *(SCORES[key][0] for key in scores), ""]]
    for row in rows:
        shown = [format(row[key], SCORES[key][1]) if key in row else "" for key in scores]
        note = "on training views" if row.get("scored_on") == "training" else ""
        note = "failed" if "error" in row else note
        lines.append([str(row["job"]), *_given(row, swept), *shown, note])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in lines)


def _swept(rows: Rows) -> list[str]:
    """The overrides that differ between the jobs."""
    keys = dict.fromkeys(key for row in rows for key in row["overrides"])
    return [key for key in keys if len({row["overrides"].get(key) for row in rows}) > 1]


def _scores(rows: Rows) -> list[str]:
    return [key for key in SCORES if key != "lpips" or any(key in row for row in rows)]


def _given(row: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    return [_unquoted(row["overrides"].get(key, "")) for key in keys]


def _unquoted(value: str) -> str:
    quoted = len(value) > 1 and value[0] == value[-1] == "'"
    return value[1:-1].replace("\\'", "'") if quoted else value


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value
