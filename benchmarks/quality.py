"""Held-out scores with the defaults on each capture and hardship, beside those of any commit.

    python benchmarks/quality.py SCENES [--cases castle castle/passers-by] [--steps 700 2000 7000]

SCENES is the folder of the captures. What is scored is the exported PLY. Each finished run is kept
in `--out` with a picture, so a table that was cut short goes on where it stopped. Empty that folder
to measure anew. To choose a default, pass `--tuning`, which scores on some of the training views.
"""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from commits import install, python_with

JOB = Path(__file__).with_name("quality_job.py")
CASES = (
    *("plush", "dunes", "fox", "castle", "street", "kitchen", "kitchen/no-depth", "lego"),
    *("plush/off-path", "castle/off-path", "castle/passers-by"),
)


def result_of(package: Path | None, out: Path, threads: int, **run: Any) -> dict[str, Any]:
    code = "tree" if package is None else package.name[:7]
    name = "-".join(str(value) for key, value in run.items() if key != "scenes")
    path = out / f"{name.replace('/', '-')}-{code}.json"
    if not path.exists():
        arguments = json.dumps(run | {"picture": path.with_suffix(".png")}, default=str)
        command = python_with(package, JOB, arguments, OMP_NUM_THREADS=str(threads))
        path.write_bytes(subprocess.check_output(**command).splitlines()[-1])
    return json.loads(path.read_bytes())


def cell(results: list[dict[str, Any]]) -> str:
    scores = [result["psnr"] for result in results]
    spread = f" ± {(max(scores) - min(scores)) / 2:.2f}" if len(scores) > 1 else ""
    # These runs are healthy, so an incident is a guard's mistake, which may have cost score.
    incidents = sum(result.get("incidents", 0) for result in results)
    note = f", with {incidents} incidents" if incidents else ""
    return f"{fmean(scores):.2f}{spread}{note} | {fmean(r['gaussians'] for r in results):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("scenes", type=lambda name: Path(name).resolve())
    add("--cases", nargs="+", default=CASES, help="a capture's name, and after a / a hardship")
    add("--steps", type=int, nargs="+", default=[2000])
    add("--seeds", type=int, default=3)
    add("--downscale", type=int, default=2)
    add("--detail", type=float, help="of the scheduler: `preset=best` has 1.6. Needs --commit none")
    add("--device", choices=("cuda",), help="default: the CPU. Needs --commit none")
    add("--tuning", action="store_true")
    add("--commit", default="3bed498", help="default: the first release. `none` leaves it out")
    add("--workers", type=int, default=1, help="runs at a time")
    add("--threads", type=int, default=2, help="for each run. They change no score")
    add("--out", type=Path, default=Path("runs/bench/quality"))
    options = parser.parse_args()
    optional = {"detail": options.detail, "device": options.device}
    given = {key: value for key, value in optional.items() if value is not None}
    if given and options.commit != "none":
        parser.error("Give --commit none with --detail or --device, which only the tree has.")
    options.out.mkdir(parents=True, exist_ok=True)
    packages = [None] if options.commit == "none" else [install(options.commit), None]
    shared = {key: getattr(options, key) for key in ("scenes", "downscale", "tuning")} | given

    with ThreadPoolExecutor(options.workers) as pool:

        def started(package: Path | None, case: str, steps: int) -> list[Any]:
            runs = ({"case": case, "steps": steps, "seed": seed} for seed in range(options.seeds))
            where = (package, options.out.resolve(), options.threads)
            return [pool.submit(result_of, *where, **run, **shared) for run in runs]

        rows = {
            row: [started(package, *row) for package in packages]
            for row in product(options.cases, options.steps)
        }
        titles = [f"{p.name[:7] if p else 'The working tree'}, dB | Gaussians" for p in packages]
        print(f"| Case | Steps | {' | '.join(titles)} |\n|---|---|{'---|---|' * len(packages)}")
        for (case, steps), columns in rows.items():
            cells = [cell([future.result() for future in column]) for column in columns]
            print(f"| `{case}` | {steps:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
