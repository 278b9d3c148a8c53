"""Adaptive density control (Kerbl et al. 2023), with AbsGS's gradients and under a budget."""

import math
from dataclasses import dataclass

import torch

from lightsplat.densification.gradients import ScreenGradients
from lightsplat.densification.pruning import find_casualties, living_logits
from lightsplat.densification.rule import Refinement, Rule, Situation
from lightsplat.errors import require_number
from lightsplat.gaussians.rows import RowEdit, Table
from lightsplat.rendering.geometry import rotation_matrices

_SPLIT_SHRINK = 1.6


def _default_threshold(gradients: ScreenGradients) -> float:
    if not gradients.absolute:
        return 2e-4
    # Magnitudes do not cancel, so in a small image even a one-pixel splat would pass the usual
    # threshold, and divide for ever.
    return 8e-4 * min(max(800 / gradients.image_size, 1), 3)


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    """Where the loss pulls hardest, clone small Gaussians and split large ones. Prune the useless.

    Args:
        threshold: The mean screen gradient above which a Gaussian grows. None gives 2e-4, or for
            renders with `absgrad` 8e-4, rising up to threefold for images under 800 pixels.
        split_scale: In scene sizes. Larger Gaussians are split, and smaller ones cloned.
        min_opacity: Fainter Gaussians are pruned.
        max_scale: In scene sizes. Larger Gaussians are pruned, once opacities have been reset.
            Until then they are often all that covers a plain wall.
    """

    threshold: float | None = None
    split_scale: float = 0.01
    min_opacity: float = 0.005
    max_scale: float = 0.1

    uses_gradients = True
    resets_opacity = True

    def __post_init__(self) -> None:
        if self.threshold is not None:
            require_number("threshold", self.threshold, 0)
        require_number("split_scale", self.split_scale, 0)
        require_number("min_opacity", self.min_opacity, 0, 0.05)
        require_number("max_scale", self.max_scale, 0)

    @torch.no_grad()
    def refine(self, splats: Table, gradients: ScreenGradients, situation: Situation) -> Refinement:
        size = situation.scene_scale
        casualties = find_casualties(
            splats, self.min_opacity, self.max_scale * size, situation.after_reset
        )
        alive = ~casualties.dead

        threshold = _default_threshold(gradients) if self.threshold is None else self.threshold
        pull = gradients.mean()
        growing = (casualties.fertile & (pull > threshold)).nonzero()[:, 0]
        room = max(0, situation.budget - int(alive.sum()))
        growing = growing[pull[growing].argsort(descending=True, stable=True)[:room]].sort().values

        large = splats["scales"][growing].amax(-1).exp() > self.split_scale * size
        cloned, halves = growing[~large], growing[large].repeat_interleave(2)
        revived = casualties.revived.index_fill(0, halves, False)
        kept = (alive & ~revived).index_fill(0, halves, False).nonzero()[:, 0]
        new = torch.cat([revived.nonzero()[:, 0], cloned, halves])

        # Each half is centred on a sample from its parent.
        means, log_scales = splats["means"][new], splats["scales"][new]
        at = slice(len(new) - len(halves), None)
        offsets = torch.empty_like(means[at]).normal_(generator=situation.generator)
        offsets *= log_scales[at].exp()
        means[at] += (rotation_matrices(splats["quats"][halves]) * offsets[:, None]).sum(-1)
        log_scales[at] -= math.log(_SPLIT_SHRINK)

        edit = RowEdit(
            source=torch.cat([kept, new]),
            fresh=len(kept) + torch.arange(len(new), device=new.device),
            values={
                "means": means,
                "scales": log_scales,
                "opacities": living_logits(splats, casualties)[new],
            },
        )
        counts = {"cloned": len(cloned), "split": len(halves) // 2}
        return Refinement(edit, casualties.counts | counts)
