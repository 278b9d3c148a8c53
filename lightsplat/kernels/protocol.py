"""`Kernels`, and what passes into, between and out of its two stages of rendering."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightsplat.kernels.conventions import NEAR_PLANE, in_range
from lightsplat.utils.constants import MIN_QUAT_NORM


@dataclass(frozen=True)
class Settings:
    width: int
    height: int
    near_plane: float = NEAR_PLANE
    far_plane: float = 1e10
    radius_clip: float = 0.0
    eps2d: float = 0.3
    antialiased: bool = False
    sh_degree: int | None = None
    tile_size: int = 16
    channel_chunk: int = 32
    segmented: bool = False
    raw: bool = False  # scales are logarithms and opacities logits: see `fuses_activation`
    check_unseen: bool = True  # without it, a backend may skip the higher SH of rows not drawn
    lens: str = "pinhole"  # one of `conventions.LENSES`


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


# Called during the backward pass with the summed magnitudes of means2d's gradient, [I, N, 2].
AbsgradSink = Callable[[Tensor], None]


class Kernels(Hashable, Protocol):
    """All the numerical work of a step, for one backend on one type of device.

    Rendering takes only `dtypes`. The other methods take any tensor that torch does.
    """

    name: str  # of the backend
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    options: tuple[str, ...] = ()  # those of gsplat's tuning options that it takes
    fuses_activation: bool = False  # whether `project` takes log-scales and logits if asked

    def problem(self, device: torch.device) -> str | None:
        """Why the kernels cannot be used at once, or None if they can. It compiles nothing."""

    def load(self, device: torch.device) -> None:
        """Make them ready, even if that takes a compile, or raise with the remedy."""

    def usable_cameras(self, viewmats: Tensor, Ks: Tensor) -> tuple[list[Camera], Tensor]:
        """The [I] cameras, each bad one replaced by one that sees nothing; and which those were."""

    def project(
        self, gaussians: Gaussians, cameras: Sequence[Camera], settings: Sequence[Settings]
    ) -> list[tuple[Splats, Tensor]]:
        """For each camera, the splats and which rows [N] were culled as bad. Differentiable."""

    def blend(
        self,
        splats: Splats,
        backgrounds: Tensor | None,  # [I, D]
        settings: Settings,
        absgrad: AbsgradSink | None,
    ) -> tuple[Tensor, Tensor]:
        """Colours [I, H, W, D] and alphas [I, H, W, 1]. Differentiable."""

    def photometric_loss(self, render: Tensor, target: Tensor, ssim_weight: float) -> Tensor:
        """L1 blended with SSIM, of images [B, H, W, D]. Differentiable."""

    def adam_update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        """One step in place. `state` and `group` are laid out as `torch.optim.Adam`'s.

        If the group is "lazy", a value whose gradient is zero stays as it is, as do its moments.
        """

    def norms(self, tensors: Sequence[Tensor]) -> Sequence[Tensor | float]:
        """The Euclidean norms of tensors of one device and dtype. They cannot overflow."""

    def clamp_rows(self, values: Tensor, limit: float) -> Tensor:
        """Scale each row of `values` [N, ...] down to a norm of `limit`. Counts those over it."""

    def screen_statistics(
        self,
        gradients: Tensor,  # [I, N, 2], of the splats' centres in pixels
        radii: Tensor,  # [I, N, 2]
        size: Sequence[int],
        factor: Tensor | float,
    ) -> tuple[Tensor, Tensor | int]:
        """Each Gaussian's summed lengths of `gradients * factor * size`, and the number of images
        that drew it, as [2, N]; and how many lengths were left out for not being finite."""
