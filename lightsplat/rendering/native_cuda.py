"""The native backend's calls into its CUDA kernels. A render waits for the device once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightsplat._native import cuda
from lightsplat._native.cuda import call
from lightsplat.rendering.conventions import check_intersections, check_list_memory
from lightsplat.rendering.stages import Projected, Splats

# While they are sorted: two copies of a key and a value.
_ENTRY_BYTES = 16


def empty(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return cuda.empty(device, *shape, dtype=dtype)


def project_forward(gaussians: Any, view: Projected, splats: Any, bad: Tensor) -> None:
    setup = (gaussians, view.camera, view.settings, view.raw)
    call("project_forward", bad.device, *setup, splats, view.radii, bad)


def project_backward(
    gaussians: Any,
    views: Sequence[Projected],
    v_splats: Sequence[Any],
    v_gaussians: Any,
    cameras_trained: bool,
) -> list[tuple[Tensor | None, Tensor | None]]:
    """Fills `v_gaussians`, and returns each camera's gradients of viewmat [4, 4] and eye [3]."""
    device, v_cameras = gaussians[0].device, [None] * len(views)
    if cameras_trained:
        v_cameras = gaussians[0].new_zeros(
            len(views), cuda.core().CAMERA_VALUES, dtype=torch.double
        )
    for index, view in enumerate(views):
        call(
            *("project_backward", device, gaussians, view.camera, view.settings, view.raw),
            *(view.radii, view.colors, v_splats[index], v_gaussians, index > 0, v_cameras[index]),
        )
    return [
        (None, None) if v is None else (v[:16].float().view(4, 4), v[16:].float())
        for v in v_cameras
    ]


def _sort_space(device: torch.device, size: tuple[int, int], count: int) -> tuple[Tensor, ...]:
    """Two halves of keys, two of values, and scratch."""
    scratch = empty(device, call("scratch_bytes", device, *size, count), dtype=torch.uint8)
    return (*(empty(device, count, dtype=torch.int32) for _ in range(4)), scratch)


def _count_entries(view: Splats, size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """The stamps [N]; the splats from near to far [N]; and where each one's entries end [N]."""
    device, count = view.radii.device, len(view.radii)
    stamps = empty(device, count, cuda.core().STAMP_BYTES, dtype=torch.uint8)
    space, ends = _sort_space(device, size, count), empty(device, count, dtype=torch.int64)
    half = call("count_entries", device, *size, view[1:], view.radii, stamps, space, ends)
    return stamps, space[2 + half], ends


def bin_splats(views: list[Splats], size: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    """Each image's tile lists, allocated only once all the totals have been checked."""
    core, device = cuda.core(), views[0].radii.device
    counted = [_count_entries(view, size) for view in views]
    totals = torch.cat([ends[-1:] for _, _, ends in counted]).tolist() or [0] * len(views)
    check_intersections(sum(totals), *size)
    check_list_memory(4 * sum(totals) + _ENTRY_BYTES * max(totals), sum(totals), *size, device)

    tiles = -(-size[0] // core.TILE_SIZE) * -(-size[1] // core.TILE_SIZE)
    bins: list[tuple[Tensor, ...]] = []
    for (stamps, order, ends), total in zip(counted, totals, strict=True):
        space, starts = (
            _sort_space(device, size, total),
            empty(device, tiles + 1, dtype=torch.int32),
        )
        half = call("list_entries", device, *size, stamps, order, ends, space, starts)
        pixel_ends = empty(device, *size[::-1], core.PIXEL_END_BYTES, dtype=torch.uint8)
        bins.append((stamps, starts, space[2 + half], pixel_ends))
    return bins


def blend_forward(setup: tuple[Any, ...], image: Tensor, alpha: Tensor) -> None:
    call("blend_forward", image.device, *setup, image, alpha)


def blend_backward(
    setup: tuple[Any, ...], view: Splats, v_pixels: Any, v_splats: Any, absgrad: Tensor | None
) -> None:
    device, (count, channels) = view.colors.device, view.colors.shape
    sums = empty(device, count, cuda.core().sums_per_splat(channels))
    call("blend_backward", device, *setup, *v_pixels, sums, v_splats, absgrad)
