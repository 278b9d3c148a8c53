"""A subclass with a new per-Gaussian tensor and a new loss: each Gaussian learns its own error.

In this folder, sweep the loss's weight with:

    lightsplat train -m model._target_=uncertainty.UncertainSplats +model.weight=0.001,0.01
"""

from typing import Any

import torch
from torch import Tensor

from lightsplat import SplatModule


class UncertainSplats(SplatModule):
    def __init__(self, weight: float = 0.01, **options: Any) -> None:
        super().__init__(**options)
        self.save_hyperparameters("weight")
        self.weight = weight

    def initial_splats(self, points: Tensor, colors: Tensor) -> dict[str, Tensor]:
        """The new tensor is trained, densified, guarded and checkpointed with the rest."""
        log_error = torch.full((len(points), 1), 0.1).log()
        return super().initial_splats(points, colors) | {"log_error": log_error}

    def compute_loss(self, render: Tensor, batch: dict[str, Any]) -> Tensor:  # [B, H, W, 3]
        _, height, width, _ = render.shape
        camera = (batch["viewmat"], batch["K"], width, height)
        log_error, _, _ = self.render(*camera, colors=self.splats["log_error"], sh_degree=None)
        # The negative log-likelihood of a Laplace distribution of that width.
        surprise = (render - batch["image"]).abs() * (-log_error).exp() + log_error
        return super().compute_loss(render, batch) + self.weight * surprise.mean()
