"""Scores for each image by itself. The field reports their mean, not a pooled error."""

import torch
from torch import Tensor


def image_scores(render: Tensor, target: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """`psnr` [B] and `ssim` [B] of images [B, H, W, 3] in [0, 1], where `mask` [B, H, W, 1] is."""
    from torchmetrics.functional.image import (
        peak_signal_noise_ratio,
        structural_similarity_index_measure,
    )

    if mask is not None:  # or what it hides would reach into the SSIM of the pixels beside it
        render, target = render.where(mask, 0), target.where(mask, 0)
    x, y = (image.float().permute(0, 3, 1, 2) for image in (render, target))
    with torch.autocast(render.device.type, enabled=False):
        psnr = peak_signal_noise_ratio(x, y, data_range=1.0, reduction="none", dim=(1, 2, 3))
        ssim, by_pixel = structural_similarity_index_measure(
            x, y, data_range=1.0, reduction="none", return_full_image=True
        )
    if mask is not None:
        share = mask.float().mean((1, 2, 3))
        psnr = psnr + 10 * share.log10()
        ssim = (by_pixel * mask.permute(0, 3, 1, 2)).mean((1, 2, 3)) / share
    return {"psnr": psnr.reshape(-1), "ssim": ssim.reshape(-1)}
