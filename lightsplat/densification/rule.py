"""What a densification rule is given, and what it answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightsplat.densification.gradients import ScreenGradients
from lightsplat.gaussians.table import RowEdit, Table


@dataclass(frozen=True)
class Situation:
    """The state of the run at a refinement."""

    budget: int  # the most Gaussians that the edit may leave
    scene_scale: float
    progress: float  # of the run, from 0 to 1
    after_reset: bool  # whether opacities have been reset yet
    generator: torch.Generator  # on the splats' device
    images_per_step: int = 1
    shortness: float = 1.0  # how many times shorter than 30,000 images the run is, from 1 to 30
    passes: float | None = None  # through the photos since the last refinement, if that is known
    detail: float = 1.0  # see `DensificationScheduler`


class Refinement(NamedTuple):
    edit: RowEdit
    counts: dict[str, int]  # how many Gaussians met each fate


class Rule(ABC):
    """Holds options only: all that changes during a run belongs to the scheduler."""

    uses_gradients: ClassVar[bool] = False
    resets_opacity: ClassVar[bool] = False
    # For a rule that always fills its budget, a default `max_gaussians` below what memory allows.
    default_max_gaussians: ClassVar[int | None] = None

    min_opacity: float = 0.005

    @abstractmethod
    def refine(self, splats: Table, gradients: ScreenGradients, situation: Situation) -> Refinement:
        """Plan one refinement. It changes nothing itself."""

    def nudge(self, splats: Table, situation: Situation) -> tuple[Tensor, Tensor] | None:
        """Rows [R] and their new means [R, 3], after every step."""
        return None
