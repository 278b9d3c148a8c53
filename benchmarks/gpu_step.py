"""A training step on the native CUDA kernels, beside gsplat's with torch's fused Adam.

python benchmarks/gpu_step.py

Both start from the same random Gaussians, at SH degree 3 and with absgrad, and take turns. Stages
are timed with a wait after each, and whole steps without.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import gsplat
import torch
from torch import Tensor

from lightsplat import rasterization
from lightsplat._native import cuda
from lightsplat.densification.gradients import ScreenGradients
from lightsplat.optim import FusedAdam, photometric_loss
from lightsplat.rendering import Raw

WHOLE, MEMORY = "Whole step", "Peak memory, MB"
LAYERS = 30  # about this many Gaussians' 1-sigma discs cover a pixel, whatever their count


class Native:
    def __init__(self, count: int, width: int, height: int, device: str) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            depths = 2 + 6 * torch.rand(count, 1)
            # A third of them lie outside the view.
            slopes = 1.22 * (torch.rand(count, 2) - 0.5) * torch.tensor([1, height / width])
            sigma = math.sqrt(LAYERS * height / width / (math.pi * count))
            splats = {
                "means": torch.cat([slopes * depths, depths], 1),
                "quats": torch.randn(count, 4),
                "scales": (sigma * depths).log() + 0.7 * torch.randn(count, 3) - 0.5,
                "opacities": 2 * torch.randn(count) - 1,
                "sh0": torch.randn(count, 1, 3),
                "shN": 0.1 * torch.randn(count, 15, 3),
            }
            K = torch.tensor([[[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]])
            self.camera = (torch.eye(4)[None], K, width, height)
            self.target = torch.rand(1, height, width, 3)
        self.splats = {name: tensor.requires_grad_() for name, tensor in splats.items()}
        self.optimizer, self.statistics = self.adam(list(splats.values())), ScreenGradients()
        self.statistics.reset(count, torch.device(device))

    def adam(self, params: list[Tensor]) -> torch.optim.Optimizer:
        return FusedAdam(params, 1e-5, eps=1e-15)

    def render(self, s: dict[str, Tensor]) -> Any:
        return rasterization(
            *(s["means"], s["quats"], Raw(s["scales"]), Raw(s["opacities"]), (s["sh0"], s["shN"])),
            *self.camera,
            sh_degree=3,
            absgrad=True,
            backend="native",
        )

    def loss(self, image: Tensor) -> Tensor:
        return photometric_loss(image, self.target)

    def step(self, done: Callable[[str], None] | None = None) -> None:
        image, _, info = self.render(self.splats)
        if done:
            done("Render")
            image.register_hook(lambda _: done("Loss, forward and backward"))
            info["means2d"].register_hook(lambda _: done("Blend backward"))
        done = done or (lambda _: None)
        self.loss(image).backward()
        done("Projection backward")
        self.statistics.add(info)
        done("Statistics")
        self.optimizer.step()
        self.optimizer.zero_grad()
        done("Adam")


class Gsplat(Native):
    """gsplat's kernels with torch's fused Adam, and fused-ssim if that is installed."""

    fused_ssim = find_spec("fused_ssim") is not None

    def adam(self, params: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(params, 1e-5, eps=1e-15, fused=True)

    def render(self, s: dict[str, Tensor]) -> Any:
        cuda.follow_renderer(False)  # so that the loss and the statistics are torch's
        return gsplat.rasterization(
            *(s["means"], s["quats"], s["scales"].exp(), s["opacities"].sigmoid()),
            *(torch.cat([s["sh0"], s["shN"]], 1), *self.camera),
            sh_degree=3,
            absgrad=True,
            packed=False,
        )

    def loss(self, image: Tensor) -> Tensor:
        if not self.fused_ssim:
            return super().loss(image)
        from fused_ssim import fused_ssim

        ssim = fused_ssim(image.permute(0, 3, 1, 2), self.target.permute(0, 3, 1, 2))
        return 0.8 * (image - self.target).abs().mean() + 0.2 * (1 - ssim)


def measure(trainer: Native, steps: int) -> dict[str, float]:
    """Milliseconds for each stage and for a whole step, and the peak of memory."""
    result: dict[str, float] = defaultdict(float)
    last = 0.0

    def done(stage: str) -> None:
        nonlocal last
        torch.cuda.synchronize()
        before, last = last, time.perf_counter()
        result[stage] += 1e3 * (last - before) / steps

    for _ in range(max(1, steps // 4)):
        trainer.step()
    done("warming up")
    result.clear()
    for _ in range(steps):
        trainer.step(done)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        trainer.step()
    done(WHOLE)
    return result | {MEMORY: torch.cuda.max_memory_allocated() / 1e6}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gaussians", type=int, nargs="+", default=[100_000, 1_000_000, 3_000_000])
    parser.add_argument("--size", type=int, nargs=2, default=[1920, 1080])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    ssim = "fused-ssim" if Gsplat.fused_ssim else "SSIM in plain torch"
    print(f"{torch.cuda.get_device_name()}; gsplat {gsplat.__version__} with {ssim}. Times in ms.")
    for count in options.gaussians:
        rounds = [
            [
                measure(kind(count, *options.size, cuda.DEVICE_TYPE), options.steps)
                for kind in (Gsplat, Native)
            ]
            for _ in range(options.rounds)
        ]
        print(f"\n| {count:,} Gaussians | gsplat | lightsplat | Ratio |\n|---|---|---|---|")
        for row in rounds[0][1]:
            theirs, ours = (statistics.median(r[i][row] for r in rounds) for i in (0, 1))
            print(f"| {row} | {theirs:,.2f} | {ours:,.2f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
