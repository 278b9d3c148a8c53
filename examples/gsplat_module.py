"""A training module as gsplat's examples write it, with our densification and guards, under DDP.

It has an optimiser for each tensor, steps them by hand, and reads an ordinary DataLoader.

    python examples/gsplat_module.py --devices 2
"""

import argparse
from typing import Any

import gsplat
import lightning as L
import torch
from torch import Tensor, nn

import lightsplat
from lightsplat.callbacks import (
    AnomalyDetector,
    DensificationScheduler,
    GradientClamp,
    NaNRepair,
    SplatExporter,
)

RATES = {"means": 2e-3, "quats": 1e-3, "scales": 1e-2, "opacities": 5e-2, "sh0": 1e-2}


class Splats(L.LightningModule):
    def __init__(self, points: Tensor, colors: Tensor) -> None:  # both [N, 3]
        super().__init__()
        self.automatic_optimization = False
        # The callbacks look for `splats` and `render_info`, and need nothing else.
        self.splats = nn.ParameterDict(
            {
                "means": points,
                "quats": torch.rand(len(points), 4),
                "scales": torch.full_like(points, 0.05).log(),
                "opacities": torch.full((len(points),), 0.1).logit(),
                "sh0": (colors[:, None] - 0.5) / 0.2821,
            }
        )
        self.render_info: dict[str, Any] = {}

    def training_step(self, batch: dict[str, Tensor]) -> None:
        s, (_, height, width, _) = self.splats, batch["image"].shape
        rasterization = gsplat.rasterization if s["means"].is_cuda else lightsplat.rasterization
        render, _, self.render_info = rasterization(
            *(s["means"], s["quats"], s["scales"].exp(), s["opacities"].sigmoid(), s["sh0"]),
            *(batch["viewmat"], batch["K"], width, height),
            sh_degree=0,
            packed=True,
        )
        self.manual_backward((render - batch["image"]).abs().mean())
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.log("psnr", -10 * (render.detach() - batch["image"]).square().mean().log10())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in self.splats:  # their number has changed since `__init__`
            self.splats[name] = checkpoint["state_dict"][f"splats.{name}"].clone()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam([self.splats[name]], lr, eps=1e-15) for name, lr in RATES.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description="A gsplat module with lightsplat's callbacks.")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    L.seed_everything(0)

    scene = lightsplat.SceneDataModule().scene  # stands for your own data
    views = [
        {"image": view.image / 255, "viewmat": view.viewmat.float(), "K": view.K.float()}
        for view in scene.views
    ]
    module = Splats(scene.points.float(), scene.colors / 255)
    trainer = L.Trainer(
        max_epochs=options.epochs,
        devices=options.devices,
        strategy="ddp" if options.devices > 1 else "auto",
        callbacks=[
            *(AnomalyDetector(), GradientClamp(), NaNRepair()),
            DensificationScheduler(max_gaussians=20_000),
            SplatExporter("runs/gsplat_module/splat.ply"),
        ],
        default_root_dir="runs/gsplat_module",
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(views, shuffle=True))
    trainer.print(
        f"PSNR {trainer.callback_metrics['psnr']:.1f} dB, from {len(scene.points):,} Gaussians "
        f"to {len(module.splats['means']):,}"
    )


if __name__ == "__main__":
    main()
