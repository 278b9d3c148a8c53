"""Any number of Gaussians that cover about the same area as a few."""

import math

import torch
from torch import Tensor


def crowd(few: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    generator, before = torch.Generator().manual_seed(0), len(few["means"])
    rows = torch.randint(before, (count,), generator=generator).sort().values
    splats = {name: tensor[rows] for name, tensor in few.items()}
    spread = splats["scales"].mean(-1, keepdim=True).exp()
    splats["means"] += torch.randn(count, 3, generator=generator) * spread
    splats["scales"] += math.log(before / count) / 2
    return splats
