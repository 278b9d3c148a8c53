"""What a scene is held to where its photos say little: against floaters, haze and spikes.

These change the Gaussians between steps. As terms of the loss they would need dense gradients, and
Adam would give them full strength wherever the photos give none.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightsplat.data.scene import Frame, View, by_photo
from lightsplat.gaussians.camera_path import camera_path
from lightsplat.gaussians.initial import MAX_SCALE, SKY_OPACITY
from lightsplat.gaussians.surfaces import BACKDROP_DISTANCE, is_sky
from lightsplat.gaussians.table import Table
from lightsplat.kernels.conventions import NEAR_PLANE

_INTERVAL = 20  # in images, over which a Gaussian hardly changes
# A scale over the distance to the cameras' path. A fisheye draws a large Gaussian beside it
# properly, so training through one would never learn of the fog that a viewer shows.
_WIDEST = {"pinhole": 0.3, "fisheye": 0.12}
# At a time, which bounds the memory. On a GPU, each block costs some forty launches.
_ROWS = {"cpu": 1 << 14, "cuda": 1 << 18}
# Fading is as strong as so many photos, and at most as this share of them.
_FADING_PHOTOS, _FADING_SHARE = 0.7, 0.1
_INVISIBLE, _MOST_FADING = -6.0, 0.15  # logits. The latter is for an absurd learning rate.
# As the start makes the backdrop, which then has no gap.
_BACKDROP_LOGIT = math.log(SKY_OPACITY / (1 - SKY_OPACITY))
_BACKDROP_SCALE = math.log(MAX_SCALE * BACKDROP_DISTANCE)


class Priors:
    """For one fit, on these training views."""

    def __init__(
        self, views: Sequence[View], frame: Frame, images_per_step: int, like: Tensor
    ) -> None:
        self._path = camera_path(views, frame).to(like)  # [C, 3]
        self._widest = min(_WIDEST[view.camera_model] for view in views)
        self.interval = max(1, _INTERVAL // images_per_step)  # in steps
        # Adam moves a logit by about its rate in each step whose photo asks for the Gaussian.
        photos = len(by_photo(views))
        self._fading = min(_FADING_PHOTOS, _FADING_SHARE * photos) * self.interval / photos

    @torch.no_grad()
    def apply(self, splats: Table, rates: dict[str, float]) -> None:
        """Once in each `interval`. A tensor with no learning rate in `rates` stays as it is."""
        rows = _ROWS[self._path.device.type]
        # Through `data`, or the guards would stop to check what other code had written.
        blocks = (splats[name].data.split(rows) for name in ("means", "scales", "opacities"))
        for means, scales, logits in zip(*blocks, strict=True):
            if rates.get("scales"):
                self._bound(means, scales)
            if rate := rates.get("opacities"):
                self._fade(means, logits, rate)
            if rates.get("scales") and rates.get("opacities"):
                _keep_backdrop_closed(means, scales, logits)

    def _bound(self, means: Tensor, scales: Tensor) -> None:  # [N, 3], both
        """A renderer smears a large Gaussian that lies beside its camera over the whole image."""
        distances = torch.cdist(means, self._path).amin(1, keepdim=True)
        limits = (self._widest * distances.clamp(min=NEAR_PLANE)).log()
        # What is far beyond the limit is a fault, which is left for the guards to find and report.
        scales.copy_(limits.where((scales > limits) & (scales < limits + 3), scales))

    def _fade(self, means: Tensor, logits: Tensor, rate: float) -> None:  # [N, 3] and [N]
        """By less than one photo can make up, so that only what no photo needs goes."""
        fades = (logits > _INVISIBLE) & ~is_sky(means)
        logits.sub_(fades * min(self._fading * rate, _MOST_FADING))


def _keep_backdrop_closed(means: Tensor, scales: Tensor, logits: Tensor) -> None:
    """[N, 3], [N, 3] and [N]. Training would open a hole behind a dark roof, to darken it.

    From any other place, that hole is a black cloud.
    """
    is_backdrop = (means.norm(dim=-1) / BACKDROP_DISTANCE - 1).abs() < 0.02
    # A small or invisible Gaussian at that distance is part of the scene, or a fault.
    is_backdrop &= (scales.amin(-1) > _BACKDROP_SCALE - 1.5) & (logits > _INVISIBLE)
    scales.copy_(scales.clamp(min=_BACKDROP_SCALE).where(is_backdrop[:, None], scales))
    logits.copy_(logits.clamp(min=_BACKDROP_LOGIT).where(is_backdrop, logits))
