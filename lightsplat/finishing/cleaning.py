"""Removes the haze and the huge Gaussians that hide much from elsewhere, and add little to the
photos."""

import math
from collections.abc import Sequence

from torch.nn.functional import mse_loss

from lightsplat.data.scene import View
from lightsplat.finishing.backdrop import is_backdrop
from lightsplat.finishing.contributions import coverage, removal_errors
from lightsplat.finishing.refitting import refit
from lightsplat.finishing.scores import mean_psnr, sample_of
from lightsplat.finishing.shots import Shot, nearby_shots, with_nearby
from lightsplat.viewing.model import Model

_MAX_COST = 0.04  # in dB, on the training photos
# What the removal errors may add up to, as shares of the photos' own error. Neighbours go together,
# so the true cost is far above that sum, and each share is checked.
_ALLOWANCES = (1e-3, 2e-4, 2e-5)
_RATES = {"opacities": 2e-2, "scales": 3e-3, "sh0": 2e-3}


def clean(model: Model, views: Sequence[View], shots: Sequence[Shot], steps: int) -> Model:
    """`views` and `shots` are those of training. Each refit that closes the gaps takes `steps`."""
    # What a photo one step past the edge of the capture would show is needed too.
    stream, views = nearby_shots(shots, away=1), sample_of(views)
    errors = removal_errors(model, with_nearby(shots, stream))
    errors[is_backdrop(model)] = math.inf
    order = (errors / coverage(model).clamp(min=1e-300)).argsort(stable=True)
    summed, before = errors[order].cumsum(0), mean_psnr(model, views)
    for allowance in _ALLOWANCES:
        needed = order[summed > allowance * 10 ** (-before / 10)].sort().values
        if not 0 < len(needed) < model.count:
            break
        cleaned = model.take(needed)
        for length in (0, steps):
            cleaned = refit(cleaned, model, stream, length, _RATES, mse_loss)
            if before - mean_psnr(cleaned, views) <= _MAX_COST:
                return cleaned
    return model.take(errors > 0) if errors.any() else model
