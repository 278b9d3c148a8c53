"""A prior on the rendered depth: surfaces are flat where the photo is plain, and the air is clear.

Few photos can be matched as well by floaters as by the real surface, and this tips the balance.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from lightsplat.kernels.conventions import NEAR_PLANE

INTERVAL = 5  # in steps. Depth makes a step a third dearer, and a prior need not act in each.
# As multiples of the photometric loss, so that a scene which its photos decide is left to them.
_SMOOTHNESS, _DISTANCE = 5.0, 0.1
_CELLS = 128  # along the longer side, so that the prior is the same at any size
_EDGE = 0.1  # a step in colour that weakens the smoothness e-fold


def penalty(
    depth: Tensor,  # [B, H, W, 1]
    alpha: Tensor,  # [B, H, W, 1], and 0 where the photo is masked
    image: Tensor,  # [B, H, W, 3]
    photometric: Tensor,
) -> Tensor:
    """Zero, with the prior's gradient. A value would make every fifth loss look like a spike."""
    depth, alpha = depth.movedim(-1, 1), alpha.detach().movedim(-1, 1)
    cell = min(max(1, round(max(depth.shape[2:]) / _CELLS)), *depth.shape[2:])
    coverage = avg_pool2d(alpha, cell)
    disparity = avg_pool2d(alpha / depth.clamp(min=NEAR_PLANE), cell) / coverage.clamp(min=0.01)
    colors = avg_pool2d(image.detach().movedim(-1, 1), cell)
    typical = (coverage * disparity.detach()).sum() / coverage.sum().clamp(min=1e-6)
    disparity = disparity / typical.clamp(min=1e-6)

    bending = sum(_bending(disparity, coverage, colors, dim) for dim in (2, 3))
    # Fading a floater lowers this. Fading part of a surface only shows more of that surface.
    nearness = (coverage * disparity.clamp(min=1e-6).log()).sum()
    total = (_SMOOTHNESS * bending + _DISTANCE * nearness) / coverage.numel()
    weight = INTERVAL * photometric.detach().abs().nan_to_num(0, 0, 0)
    return weight * (total - total.detach())


def _bending(disparity: Tensor, coverage: Tensor, colors: Tensor, dim: int) -> Tensor:
    """[B, C, h, w], all. A plane's disparity is linear in the image, so it has none."""

    def neighbours(cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells = cells.movedim(dim, -1)
        return cells[..., :-2], cells[..., 1:-1], cells[..., 2:]

    before, here, after = neighbours(colors)
    steps = ((side - here).abs().mean(1, keepdim=True) for side in (before, after))
    weights = (torch.maximum(*steps) / -_EDGE).exp() * torch.stack(neighbours(coverage)).prod(0)
    before, here, after = neighbours(disparity)
    return (weights * (before + after - 2 * here).abs()).sum()
