"""One run of quality.py under some commit, so it uses only what the first release has.

python quality_job.py ARGUMENTS_AS_JSON
"""

import inspect
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import hardships
import torch
from PIL import Image
from quiet import quiet_trainer

from lightsplat import SceneDataModule, SplatModule, load_splats
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, SplatExporter
from lightsplat.errors import LightsplatWarning


def data_for(scenes: Path, case: str, downscale: int, tuning: bool) -> SceneDataModule:
    name, _, hardship = case.partition("/")
    reads_depth = "depths" in inspect.signature(SceneDataModule).parameters
    options = {"depths": False} if hardship == "no-depth" and reads_depth else {}
    data = SceneDataModule(scenes / name, downscale, **options)
    if hardship == "off-path":
        return hardships.off_the_path(data, tuning=tuning)
    data = hardships.for_tuning(data) if tuning else data
    if hardship == "passers-by":
        strangers = SceneDataModule(scenes / ("fox" if name == "plush" else "plush"), downscale)
        return hardships.with_passers_by(data, strangers.held_out_views)
    return data


@torch.no_grad()
def run(
    scenes: str,
    case: str,
    steps: int,
    seed: int,
    downscale: int,
    tuning: bool,
    picture: str,
    device: str = "cpu",
    **densify: float,
) -> None:
    data = data_for(Path(scenes), case, downscale, tuning)
    is_cut_out = data.train_views[0].photo.load().alpha is not None
    module = SplatModule(seed=seed, background="white" if is_cut_out else "black")
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        own = [DensificationScheduler(**densify)] if densify else []
        exporter = SplatExporter(ply := Path(folder, "scene.ply"))
        trainer = quiet_trainer(steps, *own, exporter, accelerator=device, devices=1)
        trainer.fit(module, data)
        exported = module.frame.splats_to_training(load_splats(ply))
    for name, tensor in exported.items():
        module.splats[name] = torch.nn.Parameter(tensor.contiguous())

    pairs = [(module.target(batch)[0], module(batch)[0]) for batch in data.val_dataloader()]
    psnrs = [-10 * (photo - render).square().mean().log10() for photo, render in pairs]
    shown = torch.cat([torch.cat(pair) for pair in pairs[:: 1 + len(pairs) // 5]], 1)
    Image.fromarray((255 * shown).round().byte().numpy()).save(picture)
    guard = next(each for each in trainer.callbacks if isinstance(each, AnomalyDetector))
    counts = {"gaussians": module.num_gaussians, "incidents": len(guard.incidents)}
    print(json.dumps({"psnr": float(torch.stack(psnrs).mean())} | counts))


if __name__ == "__main__":
    logging.getLogger("lightsplat").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", LightsplatWarning)
    run(**json.loads(sys.argv[1]))
