"""Scores for each image by itself. The field reports their mean, not a pooled error."""

import torch
from torch import Tensor


def image_scores(render: Tensor, target: Tensor) -> dict[str, Tensor]:
    """`psnr` [B] and `ssim` [B] of images [B, H, W, 3] in [0, 1]."""
    from torchmetrics.functional.image import (
        peak_signal_noise_ratio,
        structural_similarity_index_measure,
    )

    x, y = (image.float().permute(0, 3, 1, 2) for image in (render, target))
    with torch.autocast(render.device.type, enabled=False):
        psnr = peak_signal_noise_ratio(x, y, data_range=1.0, reduction="none", dim=(1, 2, 3))
        ssim = structural_similarity_index_measure(x, y, data_range=1.0, reduction="none")
    assert isinstance(ssim, Tensor)
    return {"psnr": psnr.reshape(-1), "ssim": ssim.reshape(-1)}
