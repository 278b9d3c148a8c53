"""Small scenes for the renderer's tests: a 64x64 view, focal length 100, depth about 2."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from lightsplat import rasterization

ROOT = Path(__file__).resolve().parents[2]
CAPTURES = ROOT.parent / "shared" / "scenes"
ROW_FIELDS = ("means", "quats", "scales", "opacities", "colors")


def cameras(count=1, width=64, height=64, *, tilted=True):
    viewmats = torch.eye(4).repeat(count, 1, 1)
    for i in range(count if tilted else 0):
        a, b, c = 0.1 - 0.12 * i, 0.05 * i - 0.08, 0.3 + i
        viewmats[i, :3, :3] = torch.tensor([[0, -c, b], [c, 0, -a], [-b, a, 0]]).matrix_exp()
        viewmats[i, :3, 3] = torch.tensor([0.05, -0.1 * i, 0.1])
    shift = 1.7 if tilted else 0
    K = torch.tensor([[100, 0, width / 2 + shift], [0, 100 + shift, height / 2], [0, 0, 1]])
    return {"viewmats": viewmats, "Ks": K.repeat(count, 1, 1), "width": width, "height": height}


def random_scene(count=150, *, channels=3, sh_degree=None, views=1, size=(64, 64), seed=0):
    """Some Gaussians lie outside the view, and some are large enough to reach in from there."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(count, *shape, generator=generator)

    scene = {
        "means": uniform(-1, 1, 3) + torch.tensor([0, 0, 2.0]),
        "quats": uniform(-2, 2, 4),
        "scales": uniform(-5.5, -1.5, 3).exp(),
        "opacities": uniform(0, 1),
        "colors": uniform(0, 1, channels),
    }
    if sh_degree is not None:
        scene |= {"colors": uniform(-1, 1, 16, 3), "sh_degree": sh_degree}
    return scene | cameras(views, *size)


def round_splats(count=1, *, scale=0.05, opacity=0.8, size=(64, 64)):
    """White Gaussians one behind another on the axis of a straight camera, from depth 2."""
    return {
        "means": torch.tensor([0, 0, 2.0])
        + torch.arange(count)[:, None] * torch.tensor([0, 0, 1e-3]),
        "quats": torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        "scales": torch.full((count, 3), scale),
        "opacities": torch.full((count,), opacity),
        "colors": torch.ones(count, 3),
    } | cameras(1, *size, tilted=False)


def needle(sigma, angle):
    """One Gaussian `sigma` pixels long and nearly nothing wide, turned by `angle`."""
    scene = round_splats()
    scene["scales"][0] = torch.tensor([sigma / 50, 1e-4, 1e-4])
    scene["quats"][0] = torch.tensor([math.cos(angle / 2), 0, 0, math.sin(angle / 2)])
    return scene


def without_row(scene, row):
    keep = torch.arange(len(scene["means"])) != row
    return scene | {name: scene[name][keep] for name in ROW_FIELDS}


def relative_error(value, truth):
    value, truth = value.detach().cpu().double(), truth.detach().cpu().double()
    assert value.shape == truth.shape
    return float((value - truth).norm() / truth.norm().clamp(min=1e-30))


@dataclass
class Renderer:
    """Renders a scene, and takes the gradients of a fixed random weighting of the result."""

    backend: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def __call__(self, scene, **options):
        arguments = scene | options
        leaves = {}
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = value.detach().to(self.device, self.dtype, copy=True)
                if name != "Ks":
                    leaves[name] = arguments[name].requires_grad_()
        image, alpha, info = rasterization(**arguments, backend=self.backend)
        generator = torch.Generator().manual_seed(1)
        weighted = [
            (part * (torch.rand(part.shape, generator=generator) - 0.3).to(part)).sum()
            for part in (image, alpha)
        ]
        sum(weighted).backward()
        grads = {
            name: torch.zeros(leaf.shape) if leaf.grad is None else leaf.grad.cpu()
            for name, leaf in leaves.items()
        }
        return SimpleNamespace(
            image=image.detach().cpu(), alpha=alpha.detach().cpu(), info=info, grads=grads
        )


truth = Renderer("reference", dtype=torch.float64)


def assert_finite(result):
    for name, value in {"image": result.image, "alpha": result.alpha, **result.grads}.items():
        assert value.isfinite().all(), name


def assert_agrees(result, expected, *, images=1e-4, gradients=1e-3, skip=()):
    assert relative_error(result.image, expected.image) <= images
    assert relative_error(result.alpha, expected.alpha) <= images
    for name, gradient in expected.grads.items():
        if name not in skip:
            assert relative_error(result.grads[name], gradient) <= gradients, name


def random_splats(count=6, rest=15):
    """As `load_splats` gives them."""
    generator = torch.Generator().manual_seed(0)
    rows = {"means": [3], "quats": [4], "scales": [3], "opacities": [], "sh0": [1, 3]}
    rows["shN"] = [rest, 3]
    return {name: torch.randn(count, *row, generator=generator) for name, row in rows.items()}
