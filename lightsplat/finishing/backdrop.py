"""The far Gaussians that training puts around a scene."""

from torch import Tensor

from lightsplat.gaussians.surfaces import is_sky
from lightsplat.viewing.model import Model

_LARGEST = 0.2  # a scale, as a share of its distance. A larger one could reach the scene.


def is_backdrop(model: Model) -> Tensor:  # [N]
    """It hides nothing, and without it a view is black wherever no photo has looked."""
    means, sizes = model.splats["means"], model.splats["scales"].amax(-1).exp()
    return is_sky(means) & (sizes < _LARGEST * means.norm(dim=-1))
