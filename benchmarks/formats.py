"""The size of each splat format, and what it costs in score.

python benchmarks/formats.py RUN CAPTURE --downscale 2
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

from lightsplat import SceneDataModule, load_splats, save_splats
from lightsplat.cli.eval import score
from lightsplat.formats import FORMATS
from lightsplat.viewing.model import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path, help="the out_dir of a run on the capture")
    parser.add_argument("capture", type=Path)
    parser.add_argument("--downscale", type=float)
    options = parser.parse_args()
    logging.getLogger("lightsplat").setLevel(logging.WARNING)
    splats = load_splats(options.run / "splat.ply")
    data, count = SceneDataModule(options.capture, options.downscale), len(splats["means"])
    print(f"{count:,} Gaussians\n\n| | Bytes for each | Writing | PSNR |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for extension in sorted(FORMATS, key=lambda name: name != ".ply"):
            path, began = Path(folder, f"scene{extension}"), time.perf_counter()
            save_splats(splats, path)
            seconds = time.perf_counter() - began
            rows = score(open_model(path, data.frame), data.held_out_views)
            psnr, size = statistics.mean(row["psnr"] for row in rows), path.stat().st_size / count
            print(f"| `{extension}` | {size:.0f} | {seconds:.1f} s | {psnr:.2f} dB |")


if __name__ == "__main__":
    main()
