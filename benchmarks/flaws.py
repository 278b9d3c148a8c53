"""What wrong poses and uneven exposure cost, and how much of it the corrections win back.

python benchmarks/flaws.py CAPTURE

Only the training photos are spoilt. The held-out ones are scored as they are, with nothing fitted.
"""

import argparse
import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path

import torch
from quiet import quiet_trainer
from scipy.spatial.transform import Rotation

from lightsplat import SceneDataModule, SplatModule
from lightsplat.data.pixels import Pixels
from lightsplat.data.scene import View

GAMMA = 2.2


def turned(view: View, generator: torch.Generator) -> View:
    """By half a degree, about a random axis through the camera."""
    axis = torch.randn(3, generator=generator).double()
    turn = Rotation.from_rotvec((axis / axis.norm() * math.radians(0.5)).numpy()).as_matrix()
    viewmat = view.viewmat.clone()
    viewmat[:3] = torch.from_numpy(turn) @ viewmat[:3]
    return dataclasses.replace(view, viewmat=viewmat)


def exposed(view: View, generator: torch.Generator) -> View:
    """By up to half a stop either way."""
    gain = 2 ** ((torch.rand((), generator=generator) - 0.5) / GAMMA)
    return dataclasses.replace(view, photo=Pixels((view.image * gain).round().clamp(0, 255).byte()))


def spoilt(data: SceneDataModule, flaw: Callable[[View, torch.Generator], View]) -> SceneDataModule:
    generator, training = torch.Generator().manual_seed(0), set(map(id, data.train_views))
    views = [flaw(view, generator) if id(view) in training else view for view in data.scene.views]
    result = SceneDataModule()
    result.scene = dataclasses.replace(data.scene, views=views)
    return result


def score(data: SceneDataModule, steps: int, **options: object) -> float:
    trainer = quiet_trainer(steps, limit_val_batches=1.0, num_sanity_val_steps=0)
    trainer.fit(SplatModule(**options), data)
    return float(trainer.callback_metrics["val/psnr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capture", type=Path)
    parser.add_argument("--downscale", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    logging.getLogger("lightsplat").setLevel(logging.WARNING)
    data = SceneDataModule(options.capture, options.downscale)
    clean = score(data, options.steps)
    print("| Flaw | Without it | With it | Corrected | Won back |\n|---|---|---|---|---|")
    flaws = {
        "Poses off by 0.5°": (turned, "refine_poses"),
        "Exposure within ±0.5 stops": (exposed, "compensate_exposure"),
    }
    for name, (flaw, option) in flaws.items():
        plain, mended = (
            score(spoilt(data, flaw), options.steps, **{option: on}) for on in (False, True)
        )
        share = (mended - plain) / (clean - plain)
        print(
            f"| {name} | {clean:.2f} dB | {plain:.2f} dB | {mended:.2f} dB | {share:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
