"""The compiled backend: autograd around csrc/, on buffers that torch allocates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightsplat import _native
from lightsplat._memory import total_memory
from lightsplat._native import dense, empty
from lightsplat.errors import UnsupportedError
from lightsplat.rendering.conventions import check_intersections
from lightsplat.rendering.stages import AbsgradSink, Camera, Gaussians, Settings, Splats

# Rows whose gradients stay in the cache until they are added to those of the other cameras.
_BLOCK = 1 << 14


def project(gaussians: Gaussians, camera: Camera, settings: Settings) -> tuple[Splats, Tensor]:
    return project_all(gaussians, [camera], [settings])[0]


def project_all(
    gaussians: Gaussians, cameras: Sequence[Camera], settings: Sequence[Settings]
) -> list[tuple[Splats, Tensor]]:
    """For several cameras, whose gradients then need only one buffer."""
    outputs = _Project.apply(settings, *gaussians, *(part for camera in cameras for part in camera))
    return [(Splats(*each[:6]), each[6]) for each in _in_groups(outputs, 7)]


def _in_groups(values: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(values[at : at + size]) for at in range(0, len(values), size)]


def blend(
    splats: Splats, backgrounds: Tensor | None, settings: Settings, absgrad: AbsgradSink | None
) -> tuple[Tensor, Tensor]:
    return _Blend.apply(settings, absgrad, backgrounds, *splats)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, each: Sequence[Settings], *inputs: Any) -> tuple[Tensor, ...]:
        arrays = tuple(map(dense, inputs))
        gaussians, count = arrays[:6], len(arrays[0])
        ctx.settings = [
            (
                *(s.width, s.height, s.near_plane, s.far_plane, s.radius_clip, s.eps2d),
                *(s.antialiased, -1 if s.sh_degree is None else s.sh_degree),
            )
            for s in each
        ]
        outputs: list[Tensor] = []
        for camera, settings in zip(_in_groups(arrays[6:], 3), ctx.settings, strict=True):
            colors = empty(count, 0 if each[0].sh_degree is None else 3)
            splats = (empty(count, 2), empty(count), empty(count, 3), empty(count), colors)
            radii, bad = empty(count, 2, dtype=torch.int32), empty(count, dtype=torch.bool)
            _native.core().project_forward(
                gaussians, camera, settings, splats, radii, bad, _native.threads()
            )
            outputs += [radii, *splats, bad]
        ctx.save_for_backward(*inputs, *outputs[0::7], *outputs[5::7])
        ctx.mark_non_differentiable(*outputs[0::7], *outputs[6::7])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *v_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, views = tuple(map(dense, ctx.saved_tensors)), len(ctx.settings)
        gaussians, cameras = saved[:6], _in_groups(saved[6 : -2 * views], 3)
        radii, colors = _in_groups(saved[-2 * views :], views)
        v_splats = [tuple(map(dense, group[1:-1])) for group in _in_groups(v_outputs, 7)]
        v_cameras = [(empty(4, 4).zero_(), None, empty(3).zero_()) for _ in cameras]

        def backward_rows(view: int, rows: slice, out: tuple[Any, ...]) -> None:
            v_viewmat, v_eye = empty(4, 4), empty(3)
            _native.core().project_backward(
                *(_rows(gaussians, rows), cameras[view], ctx.settings[view]),
                *(radii[view][rows], colors[view][rows], _rows(v_splats[view], rows)),
                *(out, v_viewmat, v_eye, _native.threads()),
            )
            v_cameras[view][0].add_(v_viewmat)
            v_cameras[view][2].add_(v_eye)

        count, v_gaussians = len(gaussians[0]), _like(gaussians)
        size = _BLOCK if views > 1 else max(count, 1)
        scratch = _like(_rows(gaussians, slice(size))) if views > 1 else ()
        for start in range(0, count, size):
            rows = slice(start, start + size)
            totals = _rows(v_gaussians, rows)
            backward_rows(0, rows, totals)
            for view in range(1, views):
                backward_rows(view, rows, parts := _rows(scratch, slice(len(totals[0]))))
                for total, part in zip(totals, parts, strict=True):
                    if total is not None:
                        total += part
        return (None, *v_gaussians, *(part for v_camera in v_cameras for part in v_camera))


def _rows(fields: Sequence[Any], rows: slice) -> tuple[Any, ...]:
    return tuple(None if field is None else field[rows] for field in fields)


def _like(fields: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if field is None else empty(*field.shape) for field in fields)


def _bin_buffers(core: Any, views: list[Splats], size: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    """Room for each image's tile lists, allocated only once all the totals have been checked."""
    count, channels = views[0].colors.shape
    stamps = [empty(count, core.STAMP_BYTES, dtype=torch.uint8) for _ in views]
    totals = [
        core.make_stamps(*size, tuple(view[1:]), view.radii, out, _native.threads())
        for view, out in zip(views, stamps, strict=True)
    ]
    entries, intersections = zip(*totals, strict=True)
    check_intersections(sum(intersections), *size)

    needed = sum(entries) * core.ENTRY_BYTES + max(entries) * 4 * core.slot_size(channels)
    memory = total_memory(torch.device("cpu"))
    if needed > memory // 2:
        raise UnsupportedError(
            f"The splats make {sum(intersections):,} tile intersections at {size[0]}x{size[1]}, "
            f"which need {needed / 2**30:.1f} GiB; the limit is half of this machine's "
            f"{memory / 2**30:.1f} GiB. Prune or shrink the largest Gaussians, or render a smaller "
            "image or fewer channels."
        )
    tiles = -(-size[0] // core.TILE_SIZE) * -(-size[1] // core.TILE_SIZE)
    return [
        (
            image_stamps,
            empty(tiles + 1, dtype=torch.int64),
            empty(image_entries, core.ENTRY_BYTES, dtype=torch.uint8),
            empty(tiles, core.TILE_END_BYTES, dtype=torch.uint8),
        )
        for image_stamps, image_entries in zip(stamps, entries, strict=True)
    ]


def _each_image(fields: Any) -> list[Splats]:
    return [Splats(*view) for view in zip(*map(dense, fields), strict=True)]


def _row(tensor: Tensor | None, index: int) -> Tensor | None:
    return None if tensor is None else dense(tensor[index])


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        absgrad: AbsgradSink | None,
        backgrounds: Tensor | None,
        *splats: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.core, ctx.size, ctx.absgrad = _native.core(), (settings.width, settings.height), absgrad
        views = _each_image(splats)
        bins = _bin_buffers(ctx.core, views, ctx.size)
        shape = (len(views), settings.height, settings.width)
        images, alphas = empty(*shape, views[0].colors.shape[-1]), empty(*shape, 1)
        for i, view in enumerate(views):
            ctx.core.blend_forward(
                *(*ctx.size, bins[i], view.colors, _row(backgrounds, i)),
                *(images[i], alphas[i], _native.threads()),
            )
        ctx.set_materialize_grads(False)
        ctx.image_shape = images.shape
        # Saved this way, the lists are freed by the backward pass and not with the graph.
        kept_alphas = alphas if ctx.needs_input_grad[2] else None
        ctx.save_for_backward(backgrounds, kept_alphas, *splats, *(b for bin in bins for b in bin))
        return images, alphas

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, v_images: Tensor | None, v_alphas: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        backgrounds, alphas, *saved = ctx.saved_tensors
        splats, buffers = Splats(*saved[:6]), saved[6:]
        if v_images is None:
            v_images = empty(*ctx.image_shape).zero_()
        v_means, v_footprints = empty(*splats.means2d.shape), empty(*splats.footprints.shape)
        v_opacities, v_colors = empty(*splats.opacities.shape), empty(*splats.colors.shape)
        magnitudes = empty(*v_means.shape) if ctx.absgrad else None
        for i, view in enumerate(_each_image(splats)):
            bins = tuple(buffers[4 * i : 4 * i + 4])
            slots = empty(len(bins[2]), ctx.core.slot_size(v_colors.shape[-1]))
            ctx.core.blend_backward(
                *(*ctx.size, bins, view.colors, _row(backgrounds, i), tuple(view[1:])),
                *(_row(v_images, i), _row(v_alphas, i), slots),
                (v_means[i], None, v_footprints[i], v_opacities[i], v_colors[i]),
                *(_row(magnitudes, i), _native.threads()),
            )
        if ctx.absgrad:
            ctx.absgrad(magnitudes)
        v_backgrounds = None if alphas is None else (v_images * (1 - alphas)).sum((1, 2))
        return None, None, v_backgrounds, None, v_means, None, v_footprints, v_opacities, v_colors
