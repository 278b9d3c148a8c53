"""How hard the loss has pulled on each Gaussian's position on screen."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class ScreenGradients:
    """A running mean over the views in which each Gaussian was drawn."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}  # "sum" and "views", each [N]
        self.absolute = False  # whether these are absgrad's magnitudes
        self.image_size = 1  # the longer side of the latest render
        self._pending: list[tuple[str, Tensor | None, Tensor]] = []
        self._pending_count = 0  # of the Gaussians, when those were rendered

    def reset(self, count: int, device: torch.device) -> None:
        self._pending = []
        self.rows = {
            name: torch.zeros(count, dtype=torch.float32, device=device)
            for name in ("sum", "views")
        }

    def state_dict(self) -> dict[str, Any]:
        rows = {name: values.clone() for name, values in self.rows.items()}
        return {
            "rows": rows,
            "absolute": self.absolute,
            "image_size": self.image_size,
            "pending": list(self._pending),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows = {name: values.clone() for name, values in state["rows"].items()}
        self.absolute, self.image_size = state["absolute"], state["image_size"]
        self._pending = list(state.get("pending", ()))
        self._pending_count = len(self.rows.get("sum", ()))

    def mean(self) -> Tensor:  # [N]
        return self.rows["sum"] / self.rows["views"].clamp(min=1)

    @torch.no_grad()
    def add(
        self, info: Mapping[str, Any], loss_scale: float | Tensor = 1.0, *, hold: bool = False
    ) -> Tensor | None:
        """Take in a render's gradients, from our `info` or gsplat's, packed or not.

        With `hold`, they count only once `settle` keeps them.

        Returns:
            How many were left out for not being finite; None if the render has no gradients.
        """
        means2d = info["means2d"]
        gradients = getattr(means2d, "absgrad", None)
        absolute = gradients is not None
        if gradients is None and (means2d.retains_grad or means2d.is_leaf):
            gradients = means2d.grad
        if gradients is None:
            return None
        self.absolute, self.image_size = absolute, int(max(info["width"], info["height"]))

        # In units of half the image, for the loss of one view.
        x, y = (gradients.float() * (info["n_cameras"] / 2 / loss_scale)).unbind(-1)
        lengths = torch.hypot(x * info["width"], y * info["height"])
        drawn = info["radii"][..., 0] > 0
        usable = drawn & (lengths < 1e30)  # false for NaN, and leaves room to add up
        for name, values in (("sum", lengths.where(usable, 0)), ("views", usable.float())):
            ids = info.get("gaussian_ids")
            self._pending.append(
                (name, ids, values.flatten(0, -2).sum(0) if ids is None else values)
            )
        self._pending_count = len(self.rows["sum"])
        if not hold:
            self.settle(keep=True)
        return (drawn ^ usable).count_nonzero()

    def settle(self, *, keep: bool) -> None:
        same_rows = self._pending_count == len(self.rows["sum"])
        for name, ids, values in self._pending if keep and same_rows else ():
            total = self.rows[name]
            if ids is None:
                total += values.to(total.device)
            else:
                total.index_add_(0, ids.to(total.device), values.to(total.device))
        self._pending = []
