"""Penalties on the Gaussians themselves. Each is a mean, as a shard's must be."""

import math

from torch import Tensor

from lightsplat.gaussians.rows import Table

_LONGEST_RATIO = 10.0


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(1, len(values))


def floater_penalty(splats: Table) -> Tensor:
    """Opacity, so that a Gaussian fades unless the photos keep asking for it."""
    return _mean(splats["opacities"].nan_to_num(0, 0, 0).sigmoid())


def needle_penalty(splats: Table) -> Tensor:
    """How far the longest axis is over ten times the next, as a logarithm. Discs are free."""
    scales = splats["scales"].nan_to_num(0, 0, 0)
    longest, shortest = scales.amax(-1), scales.amin(-1)
    middle = scales.sum(-1) - longest - shortest
    return _mean((longest - middle - math.log(_LONGEST_RATIO)).relu())
