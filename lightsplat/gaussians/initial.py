"""The Gaussians that training starts from, in the training frame."""

import numpy as np
import torch
from torch import Tensor

from lightsplat._log import log, warn
from lightsplat.data.scene import Frame, Scene, View
from lightsplat.errors import InputError
from lightsplat.rendering.geometry import SH_CONSTANT

_NEIGHBOURS = 3
_OPACITY = 0.1
# In scene sizes. Nearer a camera than this, a point would fill its view or be culled.
_CAMERA_CLEARANCE = 0.02
_MIN_SCALE, _MAX_SCALE = 1e-5, 0.05


def usable_points(scene: Scene, frame: Frame) -> tuple[Tensor, Tensor]:
    """The capture's points [P, 3] and colours [P, 3], without those that cannot be trained."""
    points = frame.points_to_training(scene.points).float()
    usable = points.abs().amax(-1) < 1e6  # also false for NaN
    cameras = frame.points_to_training(scene.camera_positions()).numpy()
    clearance = _distances(cameras, points[usable].numpy(), ranks=[1])[:, 0]
    usable[usable.clone()] = clearance > _CAMERA_CLEARANCE
    if dropped := int((~usable).sum()):
        warn(
            f"Left out {dropped:,} of the capture's {len(points):,} points, which are not finite, "
            "absurdly far away or at a camera."
        )
    return points[usable], scene.colors[usable].float() / 255


def random_points(
    views: list[View], frame: Frame, depth: float, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Points [count, 3] on the rays of random pixels, around `depth`, in those pixels' colours."""
    points, colors = [], []
    for index, view in enumerate(views):
        share = len(range(index, count, len(views)))
        height, width, _ = view.image.shape
        x, y, z = torch.rand(3, share, generator=generator, dtype=torch.float64)
        pixels = torch.stack([x * width, y * height, torch.ones_like(x)], -1)
        in_camera = pixels @ view.K.inverse().T * (depth * 2 ** (2 * z - 1))[:, None]
        to_world = frame.viewmat_to_training(view.viewmat).inverse()
        points.append(in_camera @ to_world[:3, :3].T + to_world[:3, 3])
        colors.append(view.image[pixels[:, 1].long(), pixels[:, 0].long()])
    return torch.cat(points).float(), torch.cat(colors).float() / 255


def starting_points(
    scene: Scene,
    train_views: list[View],
    frame: Frame,
    *,
    at_random: bool,
    random_count: int,
    max_count: int | None,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Points [N, 3] and colours [N, 3]: the capture's if it has enough, and otherwise random."""
    if not at_random:
        points, colors = usable_points(scene, frame)
        if len(points.unique(dim=0)) > _NEIGHBOURS:
            if max_count is None or len(points) <= max_count:
                return points, colors
            log.info(
                f"Starting from {max_count:,} of {len(points):,} points, to fit max_gaussians."
            )
            chosen = torch.randperm(len(points), generator=generator)[:max_count].sort().values
            return points[chosen], colors[chosen]
        log.info("The capture has too few distinct points, so training starts from random ones.")
    count = random_count if max_count is None else min(random_count, max_count)
    return random_points(
        train_views, frame, scene.viewing_distance() / frame.scale, count, generator
    )


def checked_points(points: Tensor, colors: Tensor) -> tuple[Tensor, Tensor]:
    """The user's own points and colours, as float32 on the CPU."""
    points, colors = (
        torch.as_tensor(t).detach().to("cpu", torch.float32) for t in (points, colors)
    )
    if points.shape[1:] != (3,) or colors.shape != points.shape or not len(points):
        raise InputError(
            f"`points` has shape {list(points.shape)} and `colors` {list(colors.shape)}. "
            "Both must be [N, 3], with N above 0."
        )
    if not (points.isfinite().all() and ((colors >= 0) & (colors <= 1)).all()):
        raise InputError("`points` must be finite, and `colors` from 0 to 1. Filter or scale them.")
    return points, colors


def empty_splats(sh_degree: int) -> dict[str, Tensor]:
    return splats_from_points(torch.zeros(0, 3), torch.zeros(0, 3), sh_degree)


def splats_from_points(points: Tensor, colors: Tensor, sh_degree: int) -> dict[str, Tensor]:
    """Faint round Gaussians, each as wide as the gaps between it and its neighbours."""
    count = len(points)
    # Coincident points count once, or their gap would be zero. Rank 1 is the point itself.
    distinct = np.unique(points.numpy(), axis=0)
    gaps = _distances(distinct, points.numpy(), ranks=list(range(2, _NEIGHBOURS + 2)))
    scales = gaps.square().mean(-1).sqrt().clamp(_MIN_SCALE, _MAX_SCALE).float()
    return {
        "means": points.clone(),
        "quats": points.new_tensor([1, 0, 0, 0]).repeat(count, 1),
        "scales": scales.log()[:, None].repeat(1, 3),
        "opacities": points.new_full((count,), _OPACITY).logit(),
        # Pure black would sit on the clamp at zero, where colour has no gradient.
        "sh0": ((colors.clamp(min=0.01) - 0.5) / SH_CONSTANT)[:, None],
        "shN": points.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
    }


def _distances(targets: np.ndarray, queries: np.ndarray, ranks: list[int]) -> Tensor:
    """[queries, ranks]: to each query's nearest targets of these ranks; inf if there are none."""
    from scipy.spatial import KDTree

    distances, _ = KDTree(targets).query(queries, k=ranks, workers=torch.get_num_threads())
    return torch.from_numpy(distances)
