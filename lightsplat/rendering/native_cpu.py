"""The native backend's calls into its CPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightsplat import _native
from lightsplat._native import call, core
from lightsplat.rendering.conventions import check_intersections, check_list_memory
from lightsplat.rendering.stages import Projected, Splats

_CPU = torch.device("cpu")

# Rows whose gradients stay in the cache until they are added to those of the other cameras.
_BLOCK = 1 << 14


def empty(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return _native.empty(*shape, dtype=dtype)


def project_forward(gaussians: Any, view: Projected, splats: Any, bad: Tensor) -> None:
    call("project_forward", gaussians, view.camera, view.settings, splats, view.radii, bad)


def project_backward(
    gaussians: Any,
    views: Sequence[Projected],
    v_splats: Sequence[Any],
    v_gaussians: Any,
    cameras_trained: bool,
) -> list[tuple[Tensor, Tensor]]:
    """Fills `v_gaussians`, and returns each camera's gradients of viewmat [4, 4] and eye [3]."""

    def backward_rows(index: int, rows: slice | None, out: Any) -> tuple[Tensor, Tensor]:
        view, v_camera = views[index], (_native.empty(4, 4), _native.empty(3))
        fields = (gaussians, (view.radii, view.colors), v_splats[index])
        own, drawn, v_own = fields if rows is None else (_rows(field, rows) for field in fields)
        call("project_backward", own, view.camera, view.settings, *drawn, v_own, out, *v_camera)
        return v_camera

    if len(views) == 1:
        return [backward_rows(0, None, v_gaussians)]
    v_cameras = [(_native.empty(4, 4).zero_(), _native.empty(3).zero_()) for _ in views]
    block = _rows(gaussians, slice(_BLOCK))
    scratch = [None if field is None else _native.empty(*field.shape) for field in block]
    for start in range(0, len(gaussians[0]), _BLOCK):
        rows = slice(start, start + _BLOCK)
        totals = _rows(v_gaussians, rows)
        parts = _rows(scratch, slice(len(totals[0])))
        for index, v_camera in enumerate(v_cameras):
            _add(v_camera, backward_rows(index, rows, parts if index else totals))
            if index:
                _add(totals, parts)
    return v_cameras


def _add(totals: Sequence[Any], parts: Sequence[Any]) -> None:
    for total, part in zip(totals, parts, strict=True):
        if total is not None:
            total += part


def _rows(fields: Sequence[Any], rows: slice) -> tuple[Any, ...]:
    return tuple(None if field is None else field[rows] for field in fields)


def bin_splats(views: list[Splats], size: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    """Room for each image's tile lists, allocated only once all the totals have been checked."""
    kernels, (count, channels) = core(), views[0].colors.shape
    stamps = [_native.empty(count, kernels.STAMP_BYTES, dtype=torch.uint8) for _ in views]
    totals = [
        call("make_stamps", *size, view[1:], view.radii, out)
        for view, out in zip(views, stamps, strict=True)
    ]
    entries, intersections = zip(*totals, strict=True)
    check_intersections(sum(intersections), *size)
    needed = sum(entries) * kernels.ENTRY_BYTES + max(entries) * 4 * kernels.slot_size(channels)
    check_list_memory(needed, sum(intersections), *size, _CPU)

    tiles = -(-size[0] // kernels.TILE_SIZE) * -(-size[1] // kernels.TILE_SIZE)
    return [
        (
            image_stamps,
            _native.empty(tiles + 1, dtype=torch.int64),
            _native.empty(image_entries, kernels.ENTRY_BYTES, dtype=torch.uint8),
            _native.empty(tiles, kernels.TILE_END_BYTES, dtype=torch.uint8),
        )
        for image_stamps, image_entries in zip(stamps, entries, strict=True)
    ]


def blend_forward(setup: tuple[Any, ...], image: Tensor, alpha: Tensor) -> None:
    call("blend_forward", *setup, image, alpha)


def blend_backward(
    setup: tuple[Any, ...], view: Splats, v_pixels: Any, v_splats: Any, absgrad: Tensor | None
) -> None:
    _, _, (_, _, entries, _), colors, _ = setup
    slots = _native.empty(len(entries), core().slot_size(colors.shape[-1]))
    call("blend_backward", *setup, view[1:], *v_pixels, slots, v_splats, absgrad)
