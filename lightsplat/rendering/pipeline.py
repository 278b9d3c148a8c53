"""`rasterization()`: checks the call, and hands it to a backend."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightsplat._compat.torch import uncompiled
from lightsplat.errors import InputError, UnsupportedError, require_choice, require_number
from lightsplat.kernels import Kernels, choose
from lightsplat.kernels import conventions as rules
from lightsplat.kernels.activation import Raw, activate
from lightsplat.kernels.conventions import NEAR_PLANE
from lightsplat.kernels.protocol import Settings
from lightsplat.rendering import recording
from lightsplat.rendering.arguments import (
    SeenOnly,
    asked_options,
    color_parts,
    full_precision,
    lens_of,
    matching,
    refuse_options,
)
from lightsplat.rendering.passes import Call, by_image, render_across_ranks, render_locally
from lightsplat.rendering.sparse import SparseGradients


@uncompiled
def rasterization(
    means: Tensor,  # [..., N, 3]
    quats: Tensor,  # [..., N, 4]
    scales: Tensor | Raw,  # [..., N, 3]
    opacities: Tensor | Raw,  # [..., N]
    colors: Tensor | Sequence[Tensor],  # [..., (C,) N, D], or SH [..., (C,) N, K, 3]
    viewmats: Tensor,  # [..., C, 4, 4]
    Ks: Tensor,  # [..., C, 3, 3]
    width: int,
    height: int,
    *,
    near_plane: float = NEAR_PLANE,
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
    global_z_order: bool = True,
    backend: str | Kernels = "auto",
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Render N Gaussians from C cameras, as gsplat 1.5.3's function of this name does.

    It also runs on the CPU, and culls what it cannot draw: such a row gets a zero gradient, and
    leaves all other results as if it were absent. SH coefficients may come as a pair
    `(sh0, shN)`, which saves joining them, and scales and opacities may both come as `Raw`. An
    option that the backend lacks is refused. With `distributed`, each rank gives its own slice of
    the Gaussians and its own cameras. Without `global_z_order`, a fisheye's depth is the distance
    from the camera, so that it sees beyond 90° from its axis.

    Returns:
        Colours [..., C, height, width, X], alphas [..., C, height, width, 1], and `info`. Beside
        gsplat's entries, that has `bad_rows` [..., N] and `bad_cameras` [..., C], which mark what
        was culled as bad, and `n_bad_rows`.
    """
    arguments = dict(locals())
    options = asked_options(arguments)
    means = full_precision("means", means)
    kernels = choose(backend, means.device, means.dtype, options)
    raw, sparse = False, SparseGradients() if sparse_grad else None
    if sparse is not None:
        means, quats, scales = sparse.follow(means, quats, scales)
    if isinstance(scales, Raw) and isinstance(opacities, Raw):
        scales = full_precision("scales", scales.values)
        opacities = full_precision("opacities", opacities.values)
        if not (raw := kernels.fuses_activation and not recording.is_heard()):
            scales, opacities = activate(scales, opacities)
    check_unseen = not isinstance(colors, SeenOnly)
    colors = colors if check_unseen else tuple(colors)
    arguments.update(scales=scales, opacities=opacities, colors=colors, backend=kernels.name)
    follow_outputs = recording.announce(arguments)
    refuse_options(kernels, options)

    for name, size in (("width", width), ("height", height)):
        require_number(name, size, 1, rules.MAX_SIDE, whole=True)
    require_number("tile_size", tile_size, 1, 32, whole=True)  # a CUDA block has 32^2 threads
    require_number("channel_chunk", channel_chunk, 1, whole=True)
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
        raw=raw,
        check_unseen=check_unseen,
        lens=lens_of(camera_model, global_z_order),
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
        call = Call(kernels, geometry, parts, viewmats, Ks, settings, backgrounds, render_mode)
        if distributed:
            rendered, alphas, info = render_across_ranks(call, absgrad)
        else:
            rendered, alphas, info = render_locally(call, absgrad, packed)
        if "ED" in render_mode:
            expected_depth = rendered[..., -1:] / alphas.clamp(min=1e-10)
            rendered = torch.cat([rendered[..., :-1], expected_depth], -1)
    if sparse is not None:
        sparse.note_drawn(info)
    info.update(
        width=settings.width,
        height=settings.height,
        n_batches=math.prod(batch),
        n_cameras=info.get("n_cameras", images[-1]),
        backend=kernels.name,
    )
    rendered, alphas = (by_image(output, images).to(means.dtype) for output in (rendered, alphas))
    if follow_outputs is not None:
        follow_outputs(rendered, alphas)
    return rendered, alphas, info
