"""Scores an exported file as an outsider would: from the capture's own poses."""

import torch

from lightsplat import load_splats, rasterization


def score_file(path, views):
    splats = load_splats(path)
    center = splats["means"].double().mean(0)  # float32 cannot render a geo-referenced scene as is
    scores = []
    for view in views:
        viewmat = view.viewmat.clone()
        viewmat[:3, 3] += viewmat[:3, :3] @ center
        height, width, _ = view.image.shape
        image, _, _ = rasterization(
            (splats["means"] - center).float(),
            splats["quats"],
            splats["scales"].exp(),
            splats["opacities"].sigmoid(),
            torch.cat([splats["sh0"], splats["shN"]], 1),
            viewmat[None].float(),
            view.K[None].float(),
            width,
            height,
            sh_degree=round((splats["shN"].shape[1] + 1) ** 0.5) - 1,
            near_plane=0.002 * float(viewmat[:3, 3].norm()),
        )
        scores.append(-10 * (image[0].clamp(0, 1) - view.image / 255).square().mean().log10())
    return float(torch.stack(scores).mean())
