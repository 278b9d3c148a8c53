"""The standard Mip-NeRF 360 protocol on your copy of that data, beside gsplat's published scores.

    python benchmarks/mipnerf360.py PATH/TO/360_v2 [OVERRIDE...]

Seven scenes, 30,000 steps, and every 8th photo held out. Outdoor scenes are trained at a quarter of
their size, and indoor ones at half. A run that was cut short goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

# The downscale, and the PSNR of gsplat's default strategy in its docs/source/tests/eval.rst.
SCENES = {
    "bicycle": (4, 25.22),
    "bonsai": (2, 32.06),
    "counter": (2, 29.02),
    "garden": (4, 27.32),
    "kitchen": (2, 31.16),
    "room": (2, 31.36),
    "stump": (4, 26.53),
}
# Our overrides, and the mean over all seven that gsplat 1.5.3's EXPLORATION.md gives for its like.
RECIPES = {
    "default": ([], 29.00),
    "mcmc": (["densify=mcmc", "densify.max_gaussians=1000000", "model.floater_weight=0.01"], 29.18),
}


def train(capture: Path, out_dir: Path, overrides: list[str]) -> dict[str, float]:
    command = [
        *(sys.executable, "-m", "lightsplat", "train", "preset=best", "resume=auto", "seed=0"),
        *(f"data.path={json.dumps(str(capture))}", f"out_dir={json.dumps(str(out_dir))}"),
        *(f"data.downscale={SCENES[capture.name][0]}", "data.holdout_every=8", *overrides),
    ]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SystemExit(f"The run in {out_dir} failed, as it says above.")
    return json.loads((out_dir / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", type=Path, help="the folder that holds bicycle, bonsai...")
    parser.add_argument("overrides", nargs="*", help="for `lightsplat train`")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--out", type=Path, default=Path("runs/bench/mipnerf360"))
    options = parser.parse_args()
    scenes = [name for name in SCENES if (options.root / name).is_dir()]
    if not scenes:
        parser.error(f"{options.root} holds none of {', '.join(SCENES)}. Unpack 360_v2.zip there.")
    if options.overrides:
        print(f"With {' '.join(options.overrides)}, which may depart from the protocol.")

    for recipe in options.recipes:
        overrides, published = RECIPES[recipe]
        print(f"\n| `{recipe}` | PSNR | gsplat's | SSIM | Gaussians | Time |\n{'|---' * 6}|")
        scores = []
        for name in scenes:
            m = train(
                options.root / name, options.out / recipe / name, overrides + options.overrides
            )
            scores.append(m["psnr"])
            theirs = f"{SCENES[name][1]:.2f} dB" if recipe == "default" else ""
            rest = f"{m['ssim']:.3f} | {m['num_gaussians']:,} | {m['train_seconds']:,.0f} s"
            print(f"| {name} | {m['psnr']:.2f} dB | {theirs} | {rest} |", flush=True)
        theirs = f"{published:.2f} dB" if len(scenes) == len(SCENES) else "only for all seven"
        print(f"| Mean of {len(scenes)} | {fmean(scores):.2f} dB | {theirs} | | | |")


if __name__ == "__main__":
    main()
