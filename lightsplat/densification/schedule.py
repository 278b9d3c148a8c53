"""When refinements and opacity resets fall, and how many Gaussians each may leave."""

from dataclasses import dataclass

import torch

from lightsplat.errors import InputError, require_number
from lightsplat.gaussians.table import Table
from lightsplat.utils.memory import total_memory

_FULL_RUN = 30_000  # steps of one image, as in the 3DGS paper


def shortness(total_steps: int, images_per_step: int = 1) -> float:
    """How many times shorter than a full run this one is, from 1 to 30."""
    return min(max(_FULL_RUN / (total_steps * images_per_step), 1), 30)


@dataclass(frozen=True)
class RefinementSchedule:
    """See `DensificationScheduler` for the fields. Steps count from 1."""

    start: float
    stop: float
    interval: int | None
    opacity_reset_interval: int | None
    images_per_step: int = 1  # the default intervals count images
    photos: int | None = None  # that are trained on, if that is known
    detail: float = 1.0

    def __post_init__(self) -> None:
        for name, value in (("start", self.start), ("stop", self.stop)):
            require_number(name, value, 0)
            if isinstance(value, float) and value > 1:
                raise InputError(
                    f"`{name}` is {value}. Give a share of the run up to 1.0, or a step as an int."
                )
        if type(self.start) is type(self.stop) and self.start > self.stop:
            raise InputError(f"`start` ({self.start}) is after `stop` ({self.stop}). Swap them.")
        require_number("detail", self.detail, 0, 3)
        if self.interval is not None:
            require_number("interval", self.interval, 1, whole=True)
        if self.opacity_reset_interval is not None:
            require_number("opacity_reset_interval", self.opacity_reset_interval, 0, whole=True)

    def refinements(self, total_steps: int) -> range:
        start, stop = (
            round(at * total_steps) if isinstance(at, float) else at
            for at in (self.start, self.stop)
        )
        longest = max(100 // self.images_per_step, 10)
        interval = self.interval or min(max(total_steps // 20, 10), longest)
        first = max(1, -(-start // interval)) * interval
        # Never on the last step: what it added would stay untrained.
        return range(first, min(stop, total_steps - 1) + 1, interval)

    def passes_before(self, step: int, total_steps: int) -> float | None:
        """Through the photos, from the last refinement before `step` up to it."""
        if self.photos is None:
            return None
        due = self.refinements(total_steps)
        return (due.step if step > due.start else step) * self.images_per_step / self.photos

    def resets_opacity(self, step: int, total_steps: int) -> bool:
        """Only before the last refinement, which prunes what has not recovered."""
        interval = self.opacity_reset_interval
        if interval is None:
            interval = max(total_steps // 10, 3000 // self.images_per_step, 300)
        refinements = self.refinements(total_steps)
        return bool(interval and refinements) and step % interval == 0 and step < refinements[-1]

    def budget(self, step: int, total_steps: int, initial: int, maximum: int) -> int:
        """Rises evenly from `initial`, and is `maximum` at the last refinement."""
        refinements = self.refinements(total_steps)
        done = len(range(refinements.start, min(step + 1, refinements.stop), refinements.step))
        return min(maximum, initial - (initial - maximum) * done // max(1, len(refinements)))


def gaussians_that_fit(splats: Table, device: torch.device) -> int:
    """How many of these Gaussians can be trained in two thirds of the device's memory."""
    row_bytes = sum(t.shape[1:].numel() * t.element_size() for t in splats.values())
    # Values, gradients and two moments, all twice over during an edit; then the renderer's lists.
    return total_memory(device) * 2 // 3 // (8 * row_bytes + 1024)
