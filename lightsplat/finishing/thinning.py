"""Keeps the Gaussians that matter most, and fits them to look as all of them did."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightsplat.finishing.backdrop import is_backdrop
from lightsplat.finishing.contributions import coverage, removal_errors
from lightsplat.finishing.refitting import refit
from lightsplat.finishing.shots import Shot, nearby_shots, with_nearby
from lightsplat.training.losses import photometric_loss
from lightsplat.viewing.model import Model

_KEPT_EACH_ROUND, _MOST_ROUNDS = 0.7, 8
_SHARE_BETWEEN_ROUNDS = 0.4  # of the steps. The rest follow the last round.
_SHARE_FOR_BACKDROP = 0.1  # of the count, for the part of it that the photos hardly show
_RATES = {
    "means": 1e-4,
    "quats": 5e-3,
    "scales": 2e-2,
    "opacities": 5e-2,
    "sh0": 1.5e-2,
    "shN": 1.5e-3,
}


def thin(model: Model, target: Model, shots: Sequence[Shot], count: int, steps: int) -> Model:
    """`count` Gaussians of `model`, refitted to the renders of `target` in `steps` steps.

    Without shots, those that cover the most are kept as they are.
    """
    if count >= (total := model.count):
        return model
    if not shots:
        return _best(model, coverage(model), count)
    # Of two Gaussians that can stand in for each other, each looks needless. So they go in rounds.
    rounds = min(math.ceil(math.log(count / total, _KEPT_EACH_ROUND)), _MOST_ROUNDS)
    between = int(_SHARE_BETWEEN_ROUNDS * steps / max(1, rounds - 1))
    stream = nearby_shots(shots)
    for left in reversed(range(rounds)):
        errors = removal_errors(model, with_nearby(shots, stream))
        if left == rounds - 1:  # later rounds would find room for what is left of it, with holes
            keeps_backdrop = _has_room_for_backdrop(model, errors, count)
        if keeps_backdrop:
            errors[is_backdrop(model)] = math.inf
        model = _best(model, errors, round(count * (total / count) ** (left / rounds)))
        length = between if left else steps - between * (rounds - 1)
        model = refit(model, target, stream, length, _RATES, photometric_loss)
    return model


def _has_room_for_backdrop(model: Model, errors: Tensor, count: int) -> bool:  # [N]
    unseen = is_backdrop(model) & (errors <= errors.topk(count).values[-1])
    return int(unseen.sum()) <= _SHARE_FOR_BACKDROP * count


def _best(model: Model, scores: Tensor, count: int) -> Model:  # [N]
    return model.take(scores.topk(count).indices.sort().values)
