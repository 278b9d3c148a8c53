"""Splat modules that know nothing of `SplatModule`."""

import lightning as L
import torch

from lightsplat import rasterization
from support.training import small_data


class Theirs(L.LightningModule):
    """One optimiser, plain colours, and two extra per-Gaussian tensors."""

    def __init__(self, render=rasterization, unit=1.0, **options):
        super().__init__()
        data = small_data(150)
        points = data.frame.points_to_training(data.scene.points).float()
        self.splats = torch.nn.ParameterDict(
            {
                "means": points * unit,
                "quats": torch.ones(150, 4),
                "scales": torch.full((150, 3), 0.02 * unit).log(),
                "opacities": torch.zeros(150),
                "rgb": data.scene.colors / 255,
                "label": torch.nn.Parameter(torch.arange(150), requires_grad=False),
            }
        )
        self.render, self.unit, self.options = render, unit, options
        self.render_info = None

    def loss(self, batch):
        s, viewmats = self.splats, batch["viewmat"].clone()
        viewmats[:, :3, 3] *= self.unit
        image, _, self.render_info = self.render(
            *(s["means"], s["quats"], s["scales"].exp(), s["opacities"].sigmoid(), s["rgb"]),
            *(viewmats, batch["K"], 48, 36),
            near_plane=0.01 * self.unit,
            **self.options,
        )
        return (image - batch["image"]).abs().mean()

    def groups(self):
        trained = {name: p for name, p in self.splats.items() if p.requires_grad}
        return [
            {"params": [p], "lr": 1e-3 * self.unit if name == "means" else 1e-2, "eps": 1e-15}
            for name, p in trained.items()
        ]

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.groups())


class GsplatStyle(Theirs):
    """One optimiser for each tensor, stepped by hand."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam([group]) for group in self.groups()]
