"""`rasterization()`: checks the call, projects for each camera, then blends."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from lightsplat.errors import InputError, UnsupportedError, require_choice, require_number
from lightsplat.rendering import conventions as rules
from lightsplat.rendering import recording
from lightsplat.rendering.arguments import (
    NEUTRAL_OPTIONS,
    color_parts,
    full_precision,
    matching,
    refuse_options,
)
from lightsplat.rendering.backends import BACKENDS, choose_backend
from lightsplat.rendering.stages import AbsgradSink, Backend, Camera, Gaussians, Settings, Splats


def rasterization(
    means: Tensor,  # [..., N, 3]
    quats: Tensor,  # [..., N, 4]
    scales: Tensor,  # [..., N, 3]
    opacities: Tensor,  # [..., N]
    colors: Tensor | Sequence[Tensor],  # [..., (C,) N, D], or SH [..., (C,) N, K, 3]
    viewmats: Tensor,  # [..., C, 4, 4]
    Ks: Tensor,  # [..., C, 3, 3]
    width: int,
    height: int,
    *,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = False,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,  # [..., C, D]
    render_mode: Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"] = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: Literal["classic", "antialiased"] = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    covars: Tensor | None = None,
    with_ut: bool = False,
    with_eval3d: bool = False,
    radial_coeffs: Tensor | None = None,
    tangential_coeffs: Tensor | None = None,
    thin_prism_coeffs: Tensor | None = None,
    ftheta_coeffs: object = None,
    rolling_shutter: object = None,
    viewmats_rs: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Render N Gaussians from C cameras, as gsplat 1.5.3's function of this name does.

    It also runs on the CPU, and culls what it cannot draw: such a row gets a zero gradient, and
    leaves all other results as if it were absent. SH coefficients may come as a pair
    `(sh0, shN)`, which saves joining them. An option that the backend lacks is refused.

    Returns:
        Colours [..., C, height, width, X], alphas [..., C, height, width, 1], and `info`. Beside
        gsplat's entries, that has `bad_rows` [..., N] and `bad_cameras` [..., C], which mark what
        was culled as bad, and `n_bad_rows`.
    """
    arguments = dict(locals())
    follow_outputs = recording.announce(arguments)
    options = {name: value for name, value in arguments.items() if name in NEUTRAL_OPTIONS}
    means = full_precision("means", means)
    backend = choose_backend(backend, means.device, means.dtype)
    refuse_options(backend, BACKENDS[backend].options, options)

    for name, size in (("width", width), ("height", height)):
        require_number(name, size, 1, rules.MAX_SIDE, whole=True)
    for name, size in (("tile_size", tile_size), ("channel_chunk", channel_chunk)):
        require_number(name, size, 1, whole=True)
    far_plane = rules.MAX_MAGNITUDE if far_plane == math.inf else far_plane
    require_number("near_plane", near_plane, 0)
    require_number("far_plane", far_plane, near_plane)
    require_number("radius_clip", radius_clip, 0)
    require_number("eps2d", eps2d, 0, rules.MAX_MAGNITUDE)
    if sh_degree is not None:
        require_number("sh_degree", sh_degree, 0, rules.MAX_SH_DEGREE, whole=True)
    require_choice("render_mode", render_mode, ("RGB", "D", "ED", "RGB+D", "RGB+ED"))
    require_choice("rasterize_mode", rasterize_mode, ("classic", "antialiased"))
    settings = Settings(
        width=int(width),
        height=int(height),
        near_plane=max(float(near_plane), rules.MIN_DEPTH),
        far_plane=min(float(far_plane), rules.MAX_MAGNITUDE),
        radius_clip=float(radius_clip),
        eps2d=float(eps2d),
        antialiased=rasterize_mode == "antialiased",
        sh_degree=None if sh_degree is None else int(sh_degree),
        tile_size=int(tile_size),
        channel_chunk=int(channel_chunk),
        segmented=segmented,
    )

    *batch, count, _ = matching("means", means, means, (*means.shape[:-2], "N", 3)).shape
    geometry = (
        means,
        matching("quats", quats, means, (*batch, count, 4)),
        matching("scales", scales, means, (*batch, count, 3)),
        matching("opacities", opacities, means, (*batch, count)),
    )
    viewmats = matching("viewmats", viewmats, means, (*batch, "C", 4, 4))
    images = viewmats.shape[:-2]
    if not images.numel():
        raise InputError(f"`viewmats` has shape {list(viewmats.shape)}. Give at least one camera.")
    Ks = matching("Ks", Ks, means, (*images, 3, 3))
    if Ks.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("There is no gradient for `Ks`, as in gsplat. Pass `Ks.detach()`.")
    parts = color_parts(colors, sh_degree, means, cameras=images[-1])
    if backgrounds is not None:
        channels = parts[0].shape[-1] if "RGB" in render_mode else "D"
        backgrounds = matching("backgrounds", backgrounds, means, (*images, channels))

    with torch.autocast(means.device.type, enabled=False):
        stages = BACKENDS[backend].stages
        splats, info = _project(stages, geometry, parts, viewmats, Ks, settings)
        splats, backgrounds = _choose_channels(splats, backgrounds, render_mode)
        splats, sink = _publish(splats, info, images, packed)
        rendered, alphas = stages.blend(splats, backgrounds, settings, sink if absgrad else None)
        if "ED" in render_mode:
            expected_depth = rendered[..., -1:] / alphas.clamp(min=1e-10)
            rendered = torch.cat([rendered[..., :-1], expected_depth], -1)
    info.update(
        width=settings.width,
        height=settings.height,
        n_batches=math.prod(batch),
        n_cameras=images[-1],
        backend=backend,
    )
    rendered, alphas = (_split(output, images).to(means.dtype) for output in (rendered, alphas))
    if follow_outputs is not None:
        follow_outputs(rendered, alphas)
    return rendered, alphas, info


def _split(tensor: Tensor, images: torch.Size) -> Tensor:
    """[I, ...] to [*images, ...]."""
    return tensor if len(images) == 1 else tensor.unflatten(0, images)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _usable_cameras(viewmats: Tensor, Ks: Tensor) -> tuple[list[Camera], Tensor]:
    """The [I] cameras with each bad one replaced by one that sees nothing; and which those were."""
    identity = torch.eye(4, dtype=Ks.dtype, device=Ks.device)

    def eyes(poses: Tensor) -> Tensor:
        inverses = torch.linalg.inv_ex(poses[:, :3, :3]).inverse
        return -(inverses * poses[:, None, :3, 3]).sum(-1)

    with torch.no_grad():
        positions = eyes(viewmats)
        good = rules.in_range(torch.cat([viewmats.flatten(1), Ks.flatten(1), positions], 1))
        good &= (Ks[:, 0, 0] > 0) & (Ks[:, 1, 1] > 0)
    keep = good[:, None, None]
    if viewmats.requires_grad:
        positions = eyes(torch.where(keep, viewmats, identity))
    cameras = zip(
        torch.where(keep, viewmats, 0),  # puts everything at depth 0
        torch.where(keep, Ks, identity[:3, :3]),
        torch.where(good[:, None], positions, 0),
        strict=True,
    )
    return [Camera(*camera) for camera in cameras], ~good


def _project(
    stages: Backend,
    geometry: Sequence[Tensor],
    colors: Sequence[Tensor],
    viewmats: Tensor,
    Ks: Tensor,
    settings: Settings,
) -> tuple[Splats, dict[str, Any]]:
    """[I, N] splats for all the images, and the entries of `info` on what was culled as bad."""
    images = viewmats.shape[:-2]
    cameras, bad_cameras = _usable_cameras(viewmats.reshape(-1, 4, 4), Ks.reshape(-1, 3, 3))
    row_dims = colors[0].ndim - (1 if settings.sh_degree is None else 2)
    colors_per_camera = row_dims > len(images)

    views, bad_rows = [], []
    for camera, index in zip(cameras, product(*map(range, images)), strict=True):
        means, quats, scales, opacities = (_pick(field, index[:-1]) for field in geometry)
        first, *rest = (_pick(p, index if colors_per_camera else index[:-1]) for p in colors)
        if settings.sh_degree is None:
            # A NaN opacity makes every backend cull and count a row whose colour is bad.
            opacities = torch.where(rules.in_range(first), opacities, math.nan)
            gaussians = Gaussians(means, quats, scales, opacities, None, None)
            view, bad = stages.project(gaussians, camera, settings)
            view = view._replace(colors=torch.where(view.radii[:, :1] > 0, first, 0))
        else:
            gaussians = Gaussians(means, quats, scales, opacities, first, rest[0] if rest else None)
            view, bad = stages.project(gaussians, camera, settings)
        views.append(view)
        bad_rows.append(bad)

    bad = _split(_stack(bad_rows), images)
    bad = bad.squeeze(-2) if images[-1] == 1 else bad.any(-2)
    info = {
        "bad_rows": bad,
        "n_bad_rows": bad.count_nonzero(),
        "bad_cameras": bad_cameras.view(images),
    }
    return Splats(*map(_stack, zip(*views, strict=True))), info


def _pick(tensor: Tensor, index: tuple[int, ...]) -> Tensor:
    return tensor[index] if index else tensor


def _choose_channels(
    splats: Splats, backgrounds: Tensor | None, render_mode: str
) -> tuple[Splats, Tensor | None]:
    """Depth is blended as one more channel, over a background of zero."""
    if backgrounds is not None:
        backgrounds = backgrounds.flatten(0, -2)
    if render_mode == "RGB":
        return splats, backgrounds
    depths = splats.depths[..., None]
    if "RGB" not in render_mode:
        return splats._replace(colors=depths), None
    if backgrounds is not None:
        backgrounds = torch.nn.functional.pad(backgrounds, (0, 1))
    return splats._replace(colors=torch.cat([splats.colors, depths], -1)), backgrounds


def _publish(
    splats: Splats, info: dict[str, Any], images: torch.Size, packed: bool
) -> tuple[Splats, AbsgradSink]:
    """Put the splats in `info`, in gsplat's layout, and route the graph through its `means2d`."""
    info.update(batch_ids=None, camera_ids=None, gaussian_ids=None)
    if packed:
        drawn = (splats.radii[..., 0] > 0).nonzero(as_tuple=True)
        batch_ids, camera_ids = drawn[0] // images[-1], drawn[0] % images[-1]
        info.update(batch_ids=batch_ids, camera_ids=camera_ids, gaussian_ids=drawn[1])

    def lay_out(field: Tensor) -> Tensor:
        return field[drawn] if packed else _split(field, images)

    for name in ("radii", "means2d", "depths", "opacities"):
        info[name] = lay_out(getattr(splats, name))
    published = info["means2d"]
    if published.requires_grad:
        published.retain_grad()
    if packed:
        means2d = torch.zeros_like(splats.means2d).index_put(drawn, published)
    else:
        means2d = published.flatten(0, -3)

    def leave_absgrad(magnitudes: Tensor) -> None:
        published.absgrad = lay_out(magnitudes)

    return splats._replace(means2d=means2d), leave_absgrad
