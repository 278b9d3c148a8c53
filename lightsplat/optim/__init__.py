"""The loss, the optimiser and the schedules."""

from lightsplat.optim.adam import FusedAdam
from lightsplat.optim.loss import photometric_loss

__all__ = ["FusedAdam", "photometric_loss"]
