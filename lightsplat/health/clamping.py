"""Changing gradients in place. Counts stay on the device, so that none of this waits for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightsplat._native import cuda
from lightsplat.health import scan


def zero_non_finite(gradient: Tensor) -> Tensor:
    """Returns how many entries there were."""
    values = scan.local(gradient)
    bad = ~scan.measurable(values)
    values.masked_fill_(bad, 0)
    return bad.count_nonzero()


def clamp_values(gradient: Tensor, limit: float) -> Tensor:
    """Returns how many entries were over the limit."""
    values = scan.local(gradient)
    limit = min(limit, torch.finfo(values.dtype).max)
    over = (values.abs() > limit).count_nonzero()
    values.clamp_(-limit, limit)
    return over


def clamp_rows(gradient: Tensor, limit: float) -> Tensor:
    """Clamp the norm of each slice along the first dimension. Returns how many were over."""
    values = torch.atleast_1d(scan.local(gradient))
    if cuda.serves(values) and values.is_contiguous():
        over = cuda.empty(values.device, dtype=torch.int64)
        cuda.call("clamp_rows", values.device, values, limit, over)
        return over
    lengths = row_norms(values).view(-1, *[1] * (values.ndim - 1))
    values.copy_(values * (limit / lengths).nan_to_num(1).clamp(max=1))
    return (lengths > limit).count_nonzero()


def row_norms(values: Tensor) -> Tensor:  # [N, ...] to [N]
    wide = scan.widest_float(values.device)
    return torch.linalg.vector_norm(values.unsqueeze(-1).flatten(1), dim=1, dtype=wide)


def scale(gradients: Sequence[Tensor], factor: Tensor | float) -> None:
    for gradient in gradients:
        values = scan.local(gradient)
        if isinstance(factor, Tensor):
            values.mul_(factor.to(values.device, non_blocking=True))
        elif factor < torch.finfo(values.dtype).tiny:
            values.copy_(values.to(scan.widest_float(values.device)) * factor)
        elif factor != 1:
            values.mul_(factor)
