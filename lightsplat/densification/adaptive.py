"""Adaptive density control (Kerbl et al. 2023), with AbsGS's gradients and under a budget."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightsplat.densification.gradients import ScreenGradients
from lightsplat.densification.pruning import find_rows_to_prune, revived_logits
from lightsplat.densification.rule import Refinement, Rule, Situation
from lightsplat.errors import require_choice, require_number
from lightsplat.gaussians.table import RowEdit, Table
from lightsplat.kernels.geometry import rotation_matrices

_SPLIT_SHRINK = 1.6
_FEW_PHOTOS, _MANY_PHOTOS, _MOST_PHOTOS = 6, 20, 100
# Halves along the longest axis that together look much like their parent (Deng et al. 2025).
_OFFSET, _LONG_SHRINK, _SHORT_SHRINK, _OPACITY_SHARE = 0.45, 0.6, 0.85, 0.6


def _default_threshold(gradients: ScreenGradients, shortness: float) -> float:
    if not gradients.absolute:
        return 2e-4
    # Magnitudes do not cancel, so in a small image even a one-pixel splat would pass the usual
    # threshold, and divide for ever. A short run has few refinements, so each must add more.
    return 8e-4 * min(max(800 / gradients.image_size, 1), 3) * shortness**-0.15


def _evidence(photos: Tensor, detail: float) -> Tensor:  # [N], both
    """What a gradient is worth, by how many photos it is the mean of.

    Detail that many photos ask for is in the scene. What only one asks for may be its noise.
    """
    plenty = (photos.clamp(_MANY_PHOTOS, _MOST_PHOTOS) / _MANY_PHOTOS) ** (0.75 * detail)
    return plenty * (photos / _FEW_PHOTOS).clamp(max=1)


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    """Where the screen gradient is largest, make two Gaussians of one. Prune the useless.

    Args:
        threshold: The mean screen gradient above which a Gaussian grows. None gives 2e-4, or for
            renders with `absgrad` 8e-4: up to three times that for images under 800 pixels, and
            down to 0.6 of it in short runs. With a `SceneDataModule` it is also lower for a
            Gaussian that over 20 photos show, and higher for one that under 6 do.
        long_axis: Halve each Gaussian along its longest axis, which hardly changes the picture.
            False is the paper's way: clone small ones, and split large ones at random.
        split_scale: In scene sizes. Without `long_axis`, smaller Gaussians are cloned.
        min_opacity: Fainter Gaussians are pruned.
        max_scale: In scene sizes. Larger Gaussians are pruned, once opacities have been reset.
            Until then they are often all that covers a plain wall.
    """

    threshold: float | None = None
    split_scale: float = 0.01
    min_opacity: float = 0.005
    max_scale: float = 0.1
    long_axis: bool = True

    uses_gradients = True
    resets_opacity = True

    def __post_init__(self) -> None:
        if self.threshold is not None:
            require_number("threshold", self.threshold, 0)
        require_number("split_scale", self.split_scale, 0)
        require_number("min_opacity", self.min_opacity, 0, 0.05)
        require_number("max_scale", self.max_scale, 0)
        require_choice("long_axis", self.long_axis, (True, False))

    @torch.no_grad()
    def refine(self, splats: Table, gradients: ScreenGradients, situation: Situation) -> Refinement:
        size = situation.scene_scale
        pruning = find_rows_to_prune(
            splats, self.min_opacity, self.max_scale * size, situation.after_reset
        )
        alive = ~pruning.dead

        threshold = (
            _default_threshold(gradients, situation.shortness)
            if self.threshold is None
            else self.threshold
        )
        strength = gradients.mean()
        if self.threshold is None and situation.passes:
            photos = gradients.rows["views"] / situation.passes
            strength = strength * _evidence(photos, situation.detail)
        growing = (pruning.can_grow & (strength > threshold)).nonzero()[:, 0]
        room = max(0, situation.budget - int(alive.sum()))
        growing = (
            growing[strength[growing].argsort(descending=True, stable=True)[:room]].sort().values
        )

        large = splats["scales"][growing].amax(-1).exp() > self.split_scale * size
        large |= self.long_axis
        cloned, halves = growing[~large], growing[large].repeat_interleave(2)
        revived = pruning.revived.index_fill(0, halves, False)
        kept = (alive & ~revived).index_fill(0, halves, False).nonzero()[:, 0]
        new = torch.cat([revived.nonzero()[:, 0], cloned, halves])

        values = {name: splats[name][new] for name in ("means", "scales")}
        values["opacities"] = revived_logits(splats, pruning)[new]
        parents = {name: rows[len(new) - len(halves) :] for name, rows in values.items()}
        rotations = rotation_matrices(splats["quats"][halves])
        if self.long_axis:
            _halve_along_long_axis(parents, rotations)
        else:
            _halve_at_random(parents, rotations, situation.generator)

        fresh = len(kept) + torch.arange(len(new), device=new.device)
        edit = RowEdit(source=torch.cat([kept, new]), fresh=fresh, values=values)
        counts = {"cloned": len(cloned), "split": len(halves) // 2}
        return Refinement(edit, pruning.counts | counts)


def _halve_along_long_axis(twins: dict[str, Tensor], rotations: Tensor) -> None:
    """In place, on rows [2 * S, ...] that hold each parent twice running."""
    log_scales = twins["scales"]
    longest = torch.arange(3, device=log_scales.device) == log_scales.argmax(-1, keepdim=True)
    offsets = _OFFSET * log_scales.exp().where(longest, 0)
    offsets[1::2] *= -1
    twins["means"] += (rotations * offsets[:, None]).sum(-1)
    log_scales += torch.where(longest, math.log(_LONG_SHRINK), math.log(_SHORT_SHRINK))
    twins["opacities"].copy_((_OPACITY_SHARE * twins["opacities"].sigmoid()).logit())


def _halve_at_random(
    twins: dict[str, Tensor], rotations: Tensor, generator: torch.Generator
) -> None:
    """In place: each half is centred on a sample from its parent."""
    offsets = torch.empty_like(twins["means"]).normal_(generator=generator) * twins["scales"].exp()
    twins["means"] += (rotations * offsets[:, None]).sum(-1)
    twins["scales"] -= math.log(_SPLIT_SHRINK)
