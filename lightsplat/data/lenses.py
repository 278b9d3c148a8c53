"""From any of COLMAP's camera models to a pinhole."""

import copy
from typing import Any

import numpy as np
import pycolmap
import torch
from torch import Tensor

from lightsplat.errors import InputError


class Undistorter:
    """For the photos of one camera at one size, which need not be the size that the model says."""

    def __init__(self, camera: Any, width: int, height: int) -> None:
        if not camera.is_perspective():
            raise InputError(
                f"Camera {camera.camera_id} has the model {camera.model.name}, which has no "
                "pinhole equivalent. Cut the photos into perspective views and reconstruct again."
            )
        if not (np.isfinite(camera.params).all() and camera.mean_focal_length() > 0):
            raise InputError(
                f"Camera {camera.camera_id} has the parameters {camera.params_to_string()}. "
                "They must be finite, with a positive focal length: reconstruct again."
            )
        self._grid: Tensor | None = None
        zoom = np.array([width / camera.width, height / camera.height, 1.0])
        pinhole = camera
        if not _is_pinhole(camera):
            # The largest pinhole view that has no blank pixels.
            pinhole = pycolmap.undistort_camera(
                pycolmap.UndistortCameraOptions(), copy.copy(camera)
            )
            width, height = (max(1, round(n)) for n in zoom[:2] * (pinhole.width, pinhole.height))
            zoom = np.array([width / pinhole.width, height / pinhole.height, 1.0])
        K = zoom[:, None] * pinhole.calibration_matrix()
        self.K = torch.from_numpy(K)  # [3, 3]

        if pinhole is not camera:
            x, y = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
            rays = np.stack([x, y, np.ones_like(x)], -1).reshape(-1, 3) @ np.linalg.inv(K).T
            sources = camera.img_from_cam(rays) / (camera.width, camera.height) * 2 - 1
            self._grid = torch.from_numpy(sources).float().view(1, height, width, 2)

    def __call__(self, image: Tensor) -> Tensor:  # [H, W, 3], uint8, to the same
        if self._grid is None:
            return image
        warped = torch.nn.functional.grid_sample(
            image.permute(2, 0, 1)[None].float(),
            self._grid,
            mode="bicubic",
            padding_mode="border",
            align_corners=False,
        )
        return warped[0].permute(1, 2, 0).round().clamp(0, 255).to(torch.uint8).contiguous()


def _is_pinhole(camera: Any) -> bool:
    # A fisheye with no coefficients is still a fisheye.
    return not camera.is_perspective_fisheye() and camera.is_undistorted()
