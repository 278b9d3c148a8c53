"""What the guards were asked to do, and what they remember from one step to the next."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightsplat.errors import InputError
from lightsplat.health.incidents import IncidentLog
from lightsplat.health.trends import GradientTrend, LossTrend

DEFAULT_OUTLIER_FACTOR = 100.0


@dataclass(frozen=True)
class Detection:
    action: str
    patience: int
    loss_spike_factor: float | None
    gradient_spike_factor: float | None
    max_bundles: int
    dump_renders: bool


@dataclass(frozen=True)
class Clamping:
    max_value: float | None
    max_norm: float | None
    scope: str
    adaptive: float | None
    outlier_factor: float | None

    @property
    def has_limits(self) -> bool:
        return (self.max_value, self.max_norm, self.adaptive) != (None, None, None)


@dataclass
class Policy:
    """The settings of a Trainer's guards together. None is a missing guard, or a default."""

    detection: Detection | None = None
    clamping: Clamping | None = None
    repair: bool | None = None
    snapshots: str | None = None
    check_every_n_steps: int | None = None
    dirpath: Path | None = None
    splats_attr: str | None = None
    info_attr: str | None = None

    def include(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if value is not None and getattr(self, name) not in (None, value):
                raise InputError(
                    f"The guards disagree on `{name}`: {getattr(self, name)!r} and {value!r}. "
                    "They share that setting, so give it once."
                )
            if value is not None:
                setattr(self, name, value)

    @property
    def action(self) -> str | None:
        return None if self.detection is None else self.detection.action

    @property
    def watches_state(self) -> bool:
        return self.detection is not None or bool(self.repair)

    @property
    def patience(self) -> int:
        return 25 if self.detection is None else self.detection.patience

    @property
    def gradient_spike_factor(self) -> float | None:
        """The stricter of the detector's and the clamp's."""
        factors = (
            self.detection and self.detection.gradient_spike_factor,
            self.clamping and self.clamping.outlier_factor,
        )
        return min((factor for factor in factors if factor), default=None)


class Memory:
    """What checkpoints keep. Trends are by optimiser. Snapshots are taken anew on resuming."""

    def __init__(self) -> None:
        self.log = IncidentLog()
        self.gradients: dict[int, GradientTrend] = defaultdict(GradientTrend)
        self.losses: dict[int, LossTrend] = defaultdict(LossTrend)
        self.scene_size: float | None = None
        self.peak_rates: dict[tuple[int, int], float] = {}  # by optimiser and group
        self.stopped = False

    def begin_afresh(self) -> None:
        self.gradients.clear()
        self.losses.clear()
        self.peak_rates.clear()
        self.scene_size = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "log": self.log.state_dict(),
            "gradients": {which: trend.state_dict() for which, trend in self.gradients.items()},
            "losses": {which: trend.state_dict() for which, trend in self.losses.items()},
            "scene_size": self.scene_size,
            "peak_rates": [[*key, rate] for key, rate in self.peak_rates.items()],
            "stopped": self.stopped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begin_afresh()
        self.log.load_state_dict(state["log"])
        for which, saved in state["gradients"].items():
            self.gradients[which].load_state_dict(saved)
        for which, saved in state["losses"].items():
            self.losses[which].load_state_dict(saved)
        self.scene_size, self.stopped = state["scene_size"], state["stopped"]
        self.peak_rates.update({(which, group): rate for which, group, rate in state["peak_rates"]})
