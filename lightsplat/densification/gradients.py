"""How hard the loss has pulled on each Gaussian's position on screen."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightsplat import _native
from lightsplat._native import cuda, dense


class ScreenGradients:
    """A running mean over the views in which each Gaussian was drawn."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}  # "sum" and "views", each [N]
        self.absolute = False  # whether these are absgrad's magnitudes
        self.image_size = 1  # the longer side of the latest render
        self.held: Tensor | None = None  # [2, N]: to be added to `rows` if the step is kept

    def reset(self, count: int, device: torch.device) -> None:
        self.held = None
        self.rows = {
            name: torch.zeros(count, dtype=torch.float32, device=device)
            for name in ("sum", "views")
        }

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "ScreenGradients":
        """A copy with `change` applied to each per-Gaussian tensor [N]."""
        result = copy.copy(self)
        result.rows = {name: change(values) for name, values in self.rows.items()}
        result.held = None if self.held is None else torch.stack(list(map(change, self.held)))
        return result

    def state_dict(self) -> dict[str, Any]:
        return vars(self.mapped(Tensor.clone))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update(self.state_dict())  # copies, as they are added to in place

    def mean(self) -> Tensor:  # [N]
        return self.rows["sum"] / self.rows["views"].clamp(min=1)

    def add(self, info: Mapping[str, Any], loss_scale: float | Tensor = 1.0) -> Tensor | int | None:
        """Take in a render's gradients at once. Returns how many were not finite."""
        if (measured := self.measure(info, loss_scale)) is None:
            return None
        self.hold(measured[0])
        self.settle(keep=True)
        return measured[1]

    @torch.no_grad()
    def measure(
        self, info: Mapping[str, Any], loss_scale: float | Tensor = 1.0
    ) -> tuple[Tensor, Tensor | int] | None:
        """A render's part of the statistics, from our `info` or gsplat's, packed or not.

        Returns:
            The sums and views [2, N], and how many gradients were left out for not being finite.
            None if the render has no gradients.
        """
        means2d = info["means2d"]
        gradients = getattr(means2d, "absgrad", None)
        absolute = gradients is not None
        if gradients is None and (means2d.retains_grad or means2d.is_leaf):
            gradients = means2d.grad
        if gradients is None:
            return None
        sizes = info.get("image_sizes") or [(info["width"], info["height"])]
        self.absolute, self.image_size = absolute, int(max(map(max, sizes)))

        # In units of half the image, for the loss of one view.
        factor = info["n_cameras"] / 2 / loss_scale
        fused = cuda.serves(gradients) or (_native.serves(gradients) and _native.available())
        if fused and info.get("gaussian_ids") is None:
            return _measure_in_one_pass(gradients, info["radii"], sizes[0], factor)
        gradients = gradients.float() * factor
        parts = gradients.split(info["image_counts"]) if len(sizes) > 1 else [gradients]
        lengths = torch.cat(
            [
                torch.hypot(part[..., 0] * width, part[..., 1] * height)
                for part, (width, height) in zip(parts, sizes, strict=True)
            ]
        )
        drawn = info["radii"][..., 0] > 0
        usable = drawn & (lengths < 1e30)  # false for NaN, and leaves room to add up
        values = torch.stack([lengths.where(usable, 0), usable.float()])
        if (ids := info.get("gaussian_ids")) is None:
            totals = values.flatten(1, -2).sum(1)
        else:
            totals = values.new_zeros(2, len(self.rows["sum"]))
            for total, column in zip(totals, values, strict=True):
                total.index_add_(0, ids, column)
        return totals, (drawn ^ usable).count_nonzero()

    def hold(self, totals: Tensor) -> None:  # [2, N]
        fits = self.held is not None and self.held.shape == totals.shape
        self.held = self.held + totals if fits and self.held is not None else totals

    def settle(self, *, keep: bool) -> None:
        """What is held is dropped in any case if rows have come or gone since."""
        held, self.held = self.held, None
        if keep and held is not None and held.shape[1] == len(self.rows["sum"]):
            self.rows["sum"] += held[0]
            self.rows["views"] += held[1]


def _measure_in_one_pass(
    gradients: Tensor,  # [..., N, 2]
    radii: Tensor,  # [..., N, 2]
    size: tuple[int, int],
    factor: float | Tensor,
) -> tuple[Tensor, Tensor | int]:
    device, count = gradients.device, gradients.shape[-2]
    arrays = [dense(values.flatten(0, -3)) for values in (gradients, radii.int())]
    if not cuda.serves(gradients):
        totals, units = _native.empty(2, count), [float(factor) * side for side in size]
        return totals, _native.call("screen_statistics", *arrays, *units, totals)
    number, scale = (1.0, factor.float()) if isinstance(factor, Tensor) else (factor, None)
    totals, left_out = cuda.empty(device, 2, count), cuda.empty(device, dtype=torch.int64)
    units = [number * side for side in size]
    cuda.call("screen_statistics", device, *arrays, *units, scale, totals, left_out)
    return totals, left_out
