"""The numbers and rules that every backend follows. csrc/math/common.h mirrors the numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightsplat.errors import InputError, UnsupportedError
from lightsplat.utils.constants import MAX_MAGNITUDE
from lightsplat.utils.memory import total_memory

# gsplat 1.5.3's conventions.
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4
FRUSTUM_MARGIN = 0.15  # of the image's size; the Jacobian stops changing that far beyond an edge
GSPLAT_TILE = 16

# The first three are gsplat's `camera_model`s. The last is a fisheye whose depth is the distance.
LENSES = ("pinhole", "ortho", "fisheye", "fisheye by distance")
MIN_COSINE = -0.866  # that one sees to 150° from its axis, as a splat at 180° would be a ring
CENTRAL_COSINE = 0.99995  # nearer to a fisheye's axis, closed forms cancel and series are exact

# A row is bad, and so culled and counted, beyond this or the limits in `_constants`.
MAX_PIXEL_OFFSET = 1e9  # of the centre of a splat that reaches into the image

MIN_SIGMA = 1e-6  # pixels; a thinner splat, possible only with eps2d = 0, covers nothing
NEAR_PLANE = 0.01  # by default, as in gsplat
MIN_DEPTH = 1e-8  # the near plane is never nearer
MAX_RADIUS = 2**30  # radii are int32, and this covers any image from any allowed centre
MAX_SIDE = 2**16
MAX_SH_DEGREE = 3
MAX_INTERSECTIONS = 2**31 - 1  # gsplat indexes them with int32


def in_range(values: Tensor, leading_dims: int = 1) -> Tensor:
    """For each index of the leading dimensions, whether all its values are finite and usable."""
    inside = values.detach().abs() <= MAX_MAGNITUDE
    return inside.unsqueeze(-1).flatten(leading_dims).all(-1)


def check_intersections(count: int, width: int, height: int) -> None:
    if count > MAX_INTERSECTIONS:
        raise UnsupportedError(
            f"The splats make {count:,} tile intersections at {width}x{height}, and the limit is "
            f"{MAX_INTERSECTIONS:,}. Too many Gaussians cover much of the image: their scales may "
            "have diverged, or may be log-scales or in other units. Prune or shrink the largest, "
            "or render a smaller image."
        )


def check_list_memory(
    needed: int, intersections: int, width: int, height: int, device: torch.device
) -> None:
    if needed > (memory := total_memory(device)) // 2:
        raise UnsupportedError(
            f"The splats make {intersections:,} tile intersections at {width}x{height}, which need "
            f"{needed / 2**30:.1f} GiB; the limit is half of this device's {memory / 2**30:.1f} "
            "GiB. Prune or shrink the largest Gaussians, or render a smaller image or fewer "
            "channels."
        )


def count_intersections(
    means2d: Tensor,  # [..., 2]
    radii: Tensor,  # [..., 2]
    width: int,
    height: int,
    tile: int = GSPLAT_TILE,
) -> int:
    """How many (splat, tile) pairs the bounding boxes make, without listing them."""
    centers = means2d.detach()
    tiles = centers.new_tensor([-(-width // tile), -(-height // tile)])
    first = ((centers - radii) / tile).floor().clamp(min=0).minimum(tiles)
    end = ((centers + radii) / tile).ceil().clamp(min=0).minimum(tiles)
    return int(torch.where(radii > 0, end - first, 0).long().prod(-1).sum())


def as_info(value: object, attribute: str) -> Mapping[str, Any]:
    """What a user's module keeps of its last render. Empty before the first."""
    if not isinstance(value, Mapping | None):
        raise InputError(
            f"`{attribute}` is a {type(value).__name__}. Set it to the third result of "
            "`rasterization`, its `info`."
        )
    return value or {}
