"""The 3DGS loss, L1 blended with SSIM: as native kernels where they serve, or in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d

from lightsplat import _native
from lightsplat._native import cuda, dense
from lightsplat.errors import InputError, require_number


def photometric_loss(
    render: Tensor,  # [B, H, W, D]
    target: Tensor,  # [B, H, W, D], in [0, 1]
    ssim_weight: float = 0.2,
) -> Tensor:
    """`(1 - ssim_weight) * L1 + ssim_weight * (1 - SSIM)`, in float32 or better.

    SSIM has an 11x11 Gaussian window, and sees zeros beyond the image's edges.
    """
    require_number("ssim_weight", ssim_weight, 0, 1)
    if render.ndim != 4 or render.shape != target.shape or not render.numel():
        raise InputError(
            f"`render` has shape {list(render.shape)} and `target` {list(target.shape)}. "
            "Both must be the same [images, height, width, channels], and not empty."
        )
    if not target.is_floating_point():
        raise InputError(f"`target` is {target.dtype}. Convert it to floats in [0, 1].")
    dtype = torch.promote_types(render.dtype, torch.float32)
    render, target = render.to(dtype), target.to(dtype)
    if cuda.serves(render, target) and not target.requires_grad:
        return _CudaLoss.apply(render, target, float(ssim_weight))
    if _native.serves(render, target) and not target.requires_grad:
        return _CpuLoss.apply(render, target, float(ssim_weight))
    with torch.autocast(render.device.type, enabled=False):
        l1 = (render - target).abs().mean()
        return (1 - ssim_weight) * l1 + ssim_weight * (1 - _ssim(render, target))


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    window = torch.exp(-(torch.arange(-5, 6, dtype=x.dtype, device=x.device) ** 2) / (2 * 1.5**2))
    # Channels last would go to cuDNN, whose TF32 is too coarse for these variances.
    maps = torch.cat([x, y, x * x + y * y, x * y], -1).permute(0, 3, 1, 2).contiguous()
    groups = maps.shape[1]
    kernel = (window / window.sum()).expand(groups, 1, 1, -1)
    maps = conv2d(maps, kernel, padding=(0, 5), groups=groups)
    maps = conv2d(maps, kernel.transpose(2, 3), padding=(5, 0), groups=groups)
    mean_x, mean_y, squares, product = maps.chunk(4, 1)
    cross, power = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * cross + 0.01**2) / (power + 0.01**2)
    structure = (2 * (product - cross) + 0.03**2) / ((squares - power).clamp(min=0) + 0.03**2)
    return (luminance * structure).mean()


class _CpuLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, render: Tensor, target: Tensor, ssim_weight: float) -> Tensor:
        partials = _native.empty(3 * render.numel())
        loss = _native.call("loss_forward", dense(render), dense(target), partials, ssim_weight)
        ctx.ssim_weight = ssim_weight
        ctx.save_for_backward(render, target, partials)
        return render.new_tensor(loss)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v_loss: Tensor) -> tuple[Tensor, None, None]:
        render, target, partials = map(dense, ctx.saved_tensors)
        v_render = _native.empty(*render.shape)
        _native.call(
            "loss_backward", render, target, partials, ctx.ssim_weight, v_loss.item(), v_render
        )
        return v_render, None, None


class _CudaLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, render: Tensor, target: Tensor, ssim_weight: float) -> Tensor:
        device, ctx.ssim_weight = render.device, ssim_weight
        arrays = (dense(render), dense(target), cuda.empty(device, 3 * render.numel()))
        loss = cuda.empty(device, dtype=torch.float64)
        cuda.call("loss_forward", device, *arrays, ssim_weight, loss)
        ctx.save_for_backward(render, target, arrays[2])
        return loss.float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v_loss: Tensor) -> tuple[Tensor, None, None]:
        arrays, device = tuple(map(dense, ctx.saved_tensors)), v_loss.device
        v_render = cuda.empty(device, *arrays[0].shape)
        cuda.call("loss_backward", device, *arrays, ctx.ssim_weight, dense(v_loss), v_render)
        return v_render, None, None
