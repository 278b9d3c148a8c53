"""A short fit of changed Gaussians to the renders of the unchanged ones.

Renders serve better than the photos. They can be made between the cameras too, they agree with a
crop, and they hold none of the passers-by or changes of exposure that training saw through.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

from lightsplat.finishing.shots import Shot
from lightsplat.training.adam import FusedAdam
from lightsplat.viewing.model import Model


def default_steps(views: int) -> int:
    return max(1200, 8 * views)


@torch.enable_grad()
def refit(
    model: Model,
    target: Model,
    shots: Iterator[Shot],
    steps: int,
    rates: Mapping[str, float],
    loss: Callable[[Tensor, Tensor], Tensor],
) -> Model:
    """Trains the tensors that have `rates`, which fall evenly to zero."""
    rates = {name: rate for name, rate in rates.items() if model.splats[name].numel()}
    splats = {name: model.splats[name].clone().requires_grad_() for name in rates}
    optimizer = FusedAdam([{"params": [t], "lazy": True} for t in splats.values()], eps=1e-15)
    fitted = model.with_splats(**splats)
    counted = tqdm(islice(shots, steps), "Refitting", steps, leave=False, disable=None)
    for step, shot in enumerate(counted):
        for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
            group["lr"] = rate * (1 - step / steps)
        render, wanted = (shot.masked(each.colors(shot.cameras)) for each in (fitted, target))
        loss(render, wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    # No guards watch these few steps, so a value that went bad is put back as it was.
    return model.with_splats(
        **{name: t.detach().where(t.isfinite(), model.splats[name]) for name, t in splats.items()}
    )
