"""A sweep's folder, its jobs' records, and the table that ends it.

Jobs may run in other processes or on other machines, so each leaves its row in a file.
"""

import csv
import io
import json
import math
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lightsplat._files import atomic_write
from lightsplat.cli._config import HIGHER_IS_BETTER
from lightsplat.errors import LightsplatError

_ROWS, _TABLE = ".rows", "results.csv"
_SCORES = {
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".3f"),
    "lpips": ("LPIPS", ".3f"),
    "num_gaussians": ("Gaussians", ","),
    "train_seconds": ("Seconds", ".1f"),
    "incidents": ("Incidents", ","),
}


def fresh_folder(name: str) -> Path:
    name = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{name}-{n}" if n else name) for n in count())
    return next(path for path in candidates if not path.exists())


def folder_for(overrides: Mapping[str, str]) -> Path:
    """`out_dir`, unless that differs from job to job."""
    given = overrides.get("hydra.sweep.dir") or overrides.get("out_dir", "null")
    if given == "null" or "${" in given or ("," in given and not Path(given).exists()):
        return fresh_folder("sweep")
    return Path(given[1:-1] if given[:1] in "'\"" else given).expanduser()


def is_running() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def folder() -> Path:
    return Path(HydraConfig.get().sweep.dir)


def job_folder(out_dir: object) -> Path:
    settings = HydraConfig.get()
    if out_dir is None:
        return folder() / str(settings.job.num)
    path = Path(str(out_dir)).expanduser()
    given = any(override.startswith("out_dir=") for override in settings.overrides.task)
    return path if given and path != folder() else path / str(settings.job.num)


def run_job(run: Callable[[DictConfig], dict[str, Any]], config: DictConfig) -> float:
    """The job's objective; or if it fails the worst there is, so that a sweeper goes on."""
    settings = HydraConfig.get()
    if (folder() / _TABLE).exists() and not (config.overwrite or config.resume):
        raise SystemExit(
            f"Error: {folder()} holds the results of an earlier run. Choose another `out_dir`, go "
            "on with `resume=auto`, or replace them with `overwrite=true`."
        )
    overrides = dict(each.lstrip("+").partition("=")[::2] for each in settings.overrides.task)
    row = {"job": settings.job.num, "overrides": overrides, "objective": config.objective}
    row |= {"out_dir": str(job_folder(config.out_dir))}
    print(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}", file=sys.stderr)
    try:
        metrics = run(config)
        if not metrics:  # a rank but the first
            return 0.0
        row |= {key: metrics[key] for key in _SCORES if key in metrics}
    except Exception as error:
        if not isinstance(error, LightsplatError):
            traceback.print_exc()
        row["error"] = str(error) if isinstance(error, LightsplatError) else repr(error)
        print(f"Job {settings.job.num} failed: {row['error']}", file=sys.stderr)
    with atomic_write(folder() / _ROWS / f"{settings.job.num}.json") as file:
        file.write(json.dumps(row).encode())
    return _objective(row)


def _objective(row: Mapping[str, Any]) -> float:
    worst = -math.inf if HIGHER_IS_BETTER.get(row["objective"], True) else math.inf
    value = float(row.get(row["objective"], worst))
    return worst if math.isnan(value) else value


def conclude(sweep: Path) -> int:
    """Print and save the table of the jobs that ran, if any did. Returns how many failed."""
    rows = [json.loads(path.read_text()) for path in sorted((sweep / _ROWS).glob("*.json"))]
    if not rows:
        return 0
    objective = rows[0]["objective"]
    sign = -1 if HIGHER_IS_BETTER.get(objective, True) else 1
    rows.sort(key=lambda row: ("error" in row, sign * _objective(row), row["job"]))
    keys = dict.fromkeys(key for row in rows for key in row["overrides"] if key != "out_dir")
    swept = [key for key in keys if len({row["overrides"].get(key) for row in rows}) > 1]
    scores = [key for key in _SCORES if key != "lpips" or any(key in row for row in rows)]

    text, lines = io.StringIO(), [["Job", *swept, *(_SCORES[key][0] for key in scores), ""]]
    writer = csv.writer(text)
    writer.writerow(map(_as_text, ["rank", "job", *swept, *scores, "out_dir", "error"]))
    for rank, row in enumerate(rows, 1):
        values = [_unquoted(row["overrides"].get(key, "")) for key in swept]
        results = [row.get(key, "") for key in (*scores, "out_dir", "error")]
        writer.writerow(map(_as_text, [rank, row["job"], *values, *results]))
        shown = [format(row[key], _SCORES[key][1]) if key in row else "" for key in scores]
        lines.append([str(row["job"]), *values, *shown, "failed" * ("error" in row)])
    with atomic_write(sweep / _TABLE) as file:
        file.write(text.getvalue().encode(errors="replace"))
    shutil.rmtree(sweep / _ROWS, ignore_errors=True)

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\nRanked by {objective}, and saved as {sweep / _TABLE}:")
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)).rstrip())
    return sum("error" in row for row in rows)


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
