"""What passes into, between and out of the two stages, on every backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightsplat._constants import MIN_QUAT_NORM
from lightsplat.rendering.conventions import in_range


@dataclass(frozen=True)
class Settings:
    width: int
    height: int
    near_plane: float
    far_plane: float
    radius_clip: float
    eps2d: float
    antialiased: bool
    sh_degree: int | None
    tile_size: int
    channel_chunk: int
    segmented: bool
    raw: bool = False  # scales are logarithms and opacities logits; only for native on CUDA


class Gaussians(NamedTuple):
    means: Tensor  # [N, 3]
    quats: Tensor  # [N, 4], wxyz, of any length
    scales: Tensor  # [N, 3]
    opacities: Tensor  # [N]
    sh_first: Tensor | None  # [N, K, 3]; None where the caller has its own colours
    sh_rest: Tensor | None  # [N, K', 3]; only after a first part with K = 1

    def coefficients(self, degree: int) -> Tensor:  # [N, (degree + 1)^2, 3]
        parts = [part for part in (self.sh_first, self.sh_rest) if part is not None]
        return torch.cat(parts, dim=1)[:, : (degree + 1) ** 2]

    def bad_rows(self, sh_degree: int | None) -> Tensor:  # [N]
        """The rows that no camera could draw."""
        sound = in_range(self.means) & in_range(self.quats) & in_range(self.scales)
        sound &= in_range(self.opacities) & (self.quats.detach().norm(dim=-1) >= MIN_QUAT_NORM)
        if sh_degree is not None:
            sound &= in_range(self.coefficients(sh_degree))
        return ~sound


class Camera(NamedTuple):
    viewmat: Tensor  # [4, 4], world to camera
    K: Tensor  # [3, 3]
    eye: Tensor  # [3], its position in the world


class Splats(NamedTuple):
    """Projected Gaussians: [N] from one camera, or [I, N] for I images. Rows not drawn are zero."""

    radii: Tensor  # [..., 2], int32
    means2d: Tensor  # [..., 2]
    depths: Tensor  # [...]
    footprints: Tensor  # [..., 3], the 2D covariance in the form that this backend blends
    opacities: Tensor  # [...]
    colors: Tensor  # [..., D]; D is 0 after projecting without SH


class Projected(NamedTuple):
    """One camera's projection, as the native kernels take it."""

    camera: tuple[Tensor, ...]
    settings: tuple[object, ...]
    raw: bool
    radii: Tensor  # [N, 2]
    colors: Tensor  # [N, 3 or 0]


# Called during the backward pass with the summed magnitudes of means2d's gradient, [I, N, 2].
AbsgradSink = Callable[[Tensor], None]


class Backend(Protocol):
    """A backend may also have `project_all`, for several cameras and their settings at once."""

    def project(
        self, gaussians: Gaussians, camera: Camera, settings: Settings
    ) -> tuple[Splats, Tensor]:
        """The splats, and which rows [N] were culled as bad."""

    def blend(
        self,
        splats: Splats,
        backgrounds: Tensor | None,  # [I, D]
        settings: Settings,
        absgrad: AbsgradSink | None,
    ) -> tuple[Tensor, Tensor]:
        """Colours [I, H, W, D] and alphas [I, H, W, 1]."""
