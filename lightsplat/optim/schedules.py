"""What changes as a run goes on. All of it is a function of the step and the run's length."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_FULL_RUN = 30_000


class Rate(NamedTuple):
    """A rate moves geometrically from its first step to its last. In a run k times shorter than a
    full one, those are k^early and k^late times higher, so that it gets as far."""

    base: float  # at the start of a full run
    decay: float = 1  # the last step's share of that
    early: float = 0
    late: float = 0


# A full run has the rates of the 3DGS paper.
RATES = {
    "means": Rate(1.6e-4, decay=0.01, early=0.25, late=0.5),
    "quats": Rate(1e-3, early=0.5),
    "scales": Rate(5e-3, early=0.4),
    "opacities": Rate(5e-2),
    "sh0": Rate(2.5e-3, early=0.4),
    "shN": Rate(1.25e-4, early=0.5),
}
OTHER_RATE = Rate(1e-3)


def base_rate(name: str) -> float:
    return RATES.get(name, OTHER_RATE).base


def rate_factor(name: str, step: int, total_steps: int) -> float:
    """What multiplies a group's base rate."""
    rate = RATES.get(name, OTHER_RATE)
    progress = min(step / total_steps, 1)
    shortness = min(max(_FULL_RUN / total_steps, 1), 30)
    return shortness ** (rate.early + progress * (rate.late - rate.early)) * rate.decay**progress


def sh_degree_at(step: int, total_steps: int, max_degree: int) -> int:
    """One more degree after each tenth of the run, or each 1,000 steps if that is sooner."""
    return min(step // max(1, min(total_steps // 10, 1000)), max_degree)


def downscale_at(step: int, total_steps: int, shorter_side: int) -> int:
    """Coarse to fine: half size for the first part of a run, unless the images are small."""
    return 2 if step < 0.3 * total_steps and shorter_side >= 128 else 1


class RunSchedule(LRScheduler):
    """Applies `rate_factor` to each group, by its "name".

    `total_steps` is a function because a Trainer knows the length only once it has its data.
    """

    def __init__(self, optimizer: Optimizer, total_steps: Callable[[], int]) -> None:
        self._total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        total = self._total_steps()
        return [
            group["initial_lr"] * rate_factor(group["name"], self.last_epoch, total)
            for group in self.optimizer.param_groups
        ]

    def refresh(self) -> None:
        """Set the rates again, after the run's length has changed or become known."""
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}
