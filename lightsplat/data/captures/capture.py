"""What a capture's model says, before any photo has been opened."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightsplat.data.lenses import Lens
from lightsplat.data.pixels import Size


class Cloud(NamedTuple):
    points: np.ndarray  # [P, 3], float64
    colors: np.ndarray  # [P, 3], uint8

    @classmethod
    def empty(cls) -> "Cloud":
        return cls(np.zeros((0, 3)), np.zeros((0, 3), np.uint8))

    def sample(self, count: int) -> "Cloud":
        """About so many of the finite points."""
        rows = np.flatnonzero(np.isfinite(self.points).all(-1))
        rows = rows[:: 1 + len(rows) // count]
        return Cloud(self.points[rows], self.colors[rows])


class Sightings(NamedTuple):
    """Where the reconstruction found some of its points in one photo."""

    pixels: np.ndarray  # [K, 2], at the lens's size
    rows: np.ndarray  # [K], of the cloud


@dataclass(frozen=True)
class Shot:
    name: str
    file: str  # from the capture's folder, as the model spells it
    viewmat: np.ndarray | None  # [4, 4]; None if the model's is no finite rigid motion
    lens: Callable[[Size], Lens]  # from the photo's original size, which some models leave out
    mask_file: str | None = None
    split: str | None = None  # "train", "val" or "test", if the capture has its own
    sightings: Sightings | None = None

    def in_camera(self, points: np.ndarray) -> np.ndarray:  # [P, 3]
        assert self.viewmat is not None
        return points @ self.viewmat[:3, :3].T + self.viewmat[:3, 3]


@dataclass(frozen=True)
class Capture:
    folder: Path
    description: str
    shots: list[Shot]  # in name order
    cloud: Cloud = field(default_factory=Cloud.empty)
    other_cloud: Cloud | None = None  # the same in other coordinates, which may be the cameras'
