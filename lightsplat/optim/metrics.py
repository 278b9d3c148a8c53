"""Scores for each image by itself. The field reports their mean, not a pooled error."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightsplat.errors import UnsupportedError


def image_scores(
    render: Tensor, target: Tensor, mask: Tensor | None = None, *, lpips: bool = False
) -> dict[str, Tensor]:
    """`psnr` [B] and `ssim` [B] of images [B, H, W, 3] in [0, 1], where `mask` [B, H, W, 1] is."""
    from torchmetrics.functional.image import (
        peak_signal_noise_ratio,
        structural_similarity_index_measure,
    )

    if mask is not None:  # or what it hides would reach into the SSIM of the pixels beside it
        render, target = render.where(mask, 0), target.where(mask, 0)
    x, y = (image.float().permute(0, 3, 1, 2).contiguous() for image in (render, target))
    with torch.autocast(render.device.type, enabled=False):
        psnr = peak_signal_noise_ratio(x, y, data_range=1.0, reduction="none", dim=(1, 2, 3))
        ssim, by_pixel = structural_similarity_index_measure(
            x, y, data_range=1.0, reduction="none", return_full_image=True
        )
    if mask is not None:
        share = mask.float().mean((1, 2, 3))
        psnr = psnr + 10 * share.log10()
        ssim = (by_pixel * mask.permute(0, 3, 1, 2)).mean((1, 2, 3)) / share
    scores = {"psnr": psnr.reshape(-1), "ssim": ssim.reshape(-1)}
    if lpips:
        network = load_lpips().to(x.device)
        scores["lpips"] = torch.stack(
            [network(a[None], b[None]) for a, b in zip(x, y, strict=True)]
        )
        network.reset()
    return scores


@cache
def load_lpips() -> Any:
    """With VGG, on images scaled to [-1, 1] as LPIPS defines it."""
    try:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        return LearnedPerceptualImagePatchSimilarity("vgg", normalize=True, sync_on_compute=False)
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"LPIPS needs a torchvision that suits your torch ({error}). Install lightsplat's "
            "`lpips` extra, or run `pip install torchvision`."
        ) from error
    except OSError as error:
        raise UnsupportedError(
            f"LPIPS could not download VGG's weights ({error}). Run it once with a connection, "
            "which leaves them in TORCH_HOME."
        ) from error
