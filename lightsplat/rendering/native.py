"""The compiled backend: autograd around either half of csrc/, on buffers that torch allocates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightsplat._native import cuda, dense
from lightsplat.rendering import native_cpu, native_cuda
from lightsplat.rendering.stages import AbsgradSink, Camera, Gaussians, Projected, Settings, Splats


def project(gaussians: Gaussians, camera: Camera, settings: Settings) -> tuple[Splats, Tensor]:
    return project_all(gaussians, [camera], [settings])[0]


def project_all(
    gaussians: Gaussians, cameras: Sequence[Camera], settings: Sequence[Settings]
) -> list[tuple[Splats, Tensor]]:
    """For several cameras, whose gradients then need only one buffer."""
    outputs = _Project.apply(settings, *gaussians, *(part for camera in cameras for part in camera))
    return [(Splats(*each[:6]), each[6]) for each in _in_groups(outputs, 7)]


def blend(
    splats: Splats, backgrounds: Tensor | None, settings: Settings, absgrad: AbsgradSink | None
) -> tuple[Tensor, Tensor]:
    return _Blend.apply(settings, absgrad, backgrounds, *splats)


def _half_for(tensor: Tensor) -> tuple[Any, Any]:
    """The kernels for the tensor's device, and what allocates their buffers."""
    half: Any = native_cuda if cuda.takes(tensor) else native_cpu
    return half, partial(half.empty, tensor.device)


def _in_groups(values: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(values[at : at + size]) for at in range(0, len(values), size)]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, each: Sequence[Settings], *inputs: Any) -> tuple[Tensor, ...]:
        arrays = tuple(map(dense, inputs))
        gaussians, count, (half, empty) = arrays[:6], len(arrays[0]), _half_for(arrays[0])
        ctx.raw, ctx.settings = each[0].raw, list(map(_for_kernels, each))
        outputs: list[Tensor] = []
        for camera, settings in zip(_in_groups(arrays[6:], 3), ctx.settings, strict=True):
            colors = empty(count, 0 if each[0].sh_degree is None else 3)
            splats = (empty(count, 2), empty(count), empty(count, 3), empty(count), colors)
            radii, bad = empty(count, 2, dtype=torch.int32), empty(count, dtype=torch.bool)
            view = Projected(camera, settings, ctx.raw, radii, colors)
            half.project_forward(gaussians, view, splats, bad)
            outputs += [radii, *splats, bad]
        ctx.save_for_backward(*inputs, *outputs[0::7], *outputs[5::7])
        ctx.mark_non_differentiable(*outputs[0::7], *outputs[6::7])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *v_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = tuple(map(dense, ctx.saved_tensors)), len(ctx.settings)
        gaussians, cameras = saved[:6], _in_groups(saved[6 : -2 * count], 3)
        radii, colors = _in_groups(saved[-2 * count :], count)
        views = list(map(Projected, cameras, ctx.settings, [ctx.raw] * count, radii, colors))
        v_splats = [tuple(map(dense, group[1:-1])) for group in _in_groups(v_outputs, 7)]
        half, empty = _half_for(gaussians[0])
        v_gaussians = tuple(None if field is None else empty(*field.shape) for field in gaussians)
        trained = any(ctx.needs_input_grad[7:])
        v_cameras = half.project_backward(gaussians, views, v_splats, v_gaussians, trained)
        return (None, *v_gaussians, *(v for pose, eye in v_cameras for v in (pose, None, eye)))


def _for_kernels(s: Settings) -> tuple[Any, ...]:
    planes, degree = (s.near_plane, s.far_plane), -1 if s.sh_degree is None else s.sh_degree
    return (s.width, s.height, *planes, s.radius_clip, s.eps2d, s.antialiased, degree)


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
        ctx.size, ctx.absgrad = (settings.width, settings.height), absgrad
        views, (half, empty) = _each_image(splats), _half_for(splats[1])
        bins = half.bin_splats(views, ctx.size)
        shape = (len(views), settings.height, settings.width)
        images, alphas = empty(*shape, views[0].colors.shape[-1]), empty(*shape, 1)
        for i, view in enumerate(views):
            setup = (*ctx.size, bins[i], view.colors, _row(backgrounds, i))
            half.blend_forward(setup, images[i], alphas[i])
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
        splats, bins = Splats(*saved[:6]), _in_groups(saved[6:], 4)
        half, empty = _half_for(splats.means2d)
        if v_images is None:
            v_images = empty(*ctx.image_shape).zero_()
        v_means, v_footprints = empty(*splats.means2d.shape), empty(*splats.footprints.shape)
        v_opacities, v_colors = empty(*splats.opacities.shape), empty(*splats.colors.shape)
        magnitudes = empty(*v_means.shape) if ctx.absgrad else None
        for i, view in enumerate(_each_image(splats)):
            half.blend_backward(
                (*ctx.size, bins[i], view.colors, _row(backgrounds, i)),
                view,
                (_row(v_images, i), _row(v_alphas, i)),
                (v_means[i], None, v_footprints[i], v_opacities[i], v_colors[i]),
                _row(magnitudes, i),
            )
        if ctx.absgrad:
            ctx.absgrad(magnitudes)
        v_backgrounds = None if alphas is None else (v_images * (1 - alphas)).sum((1, 2))
        return None, None, v_backgrounds, None, v_means, None, v_footprints, v_opacities, v_colors
