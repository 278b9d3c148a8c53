"""`SceneDataModule`: a capture, split for training and validation."""

import os
from functools import cached_property
from pathlib import Path

from lightning.pytorch import LightningDataModule

from lightsplat._log import log
from lightsplat.data.builtin import builtin_scene
from lightsplat.data.loaders import TrainingLoader, ViewLoader
from lightsplat.data.scene import Frame, Scene, View
from lightsplat.errors import InputError, require_number

_MIN_SIDE = 6  # SSIM reflects five pixels at each edge


class SceneDataModule(LightningDataModule):
    """A COLMAP capture, undistorted and held in memory.

    Args:
        path: The folder with `images/` and `sparse/`. None gives the built-in scene.
        downscale: Divides the photos' size on disk.
        holdout_every: Holds out images 0, n, 2n... in name order for `validate` and `test`.
            0 trains on all.
        batch_size: Training images in a batch, on each device. They must all be of one size.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        downscale: float = 1,
        holdout_every: int = 8,
        batch_size: int = 1,
    ) -> None:
        super().__init__()
        require_number("downscale", downscale, 1)
        require_number("holdout_every", holdout_every, 0, whole=True)
        require_number("batch_size", batch_size, 1, whole=True)
        self.batch_size = batch_size
        self.path = None if path is None else Path(path).expanduser()
        self.downscale = downscale
        self.holdout_every = holdout_every

    @cached_property
    def scene(self) -> Scene:
        if self.path is None:
            log.info("No capture was given, so the built-in scene is in use.")
            return builtin_scene(self.downscale)

        from lightsplat.data.colmap import load_colmap

        scene = load_colmap(self.path, self.downscale)
        height, width, _ = scene.views[0].image.shape
        log.info(
            f"Read {self.path}: {len(scene.views)} photos, the first at {width}x{height}, "
            f"and {len(scene.points):,} points."
        )
        return scene

    @cached_property
    def frame(self) -> Frame:
        """The frame of the batches' cameras. A module that has been trained sets it to its own."""
        return self.scene.normalised_frame()

    @property
    def train_views(self) -> list[View]:
        every = self.holdout_every
        return [view for i, view in enumerate(self.scene.views) if not every or i % every]

    @property
    def held_out_views(self) -> list[View]:
        return self.scene.views[:: self.holdout_every] if self.holdout_every else []

    def setup(self, stage: str) -> None:
        if not self.train_views and stage == "fit":
            raise InputError(
                f"`holdout_every`={self.holdout_every} leaves none of the {len(self.scene.views)} "
                "photos to train on. Set it to 0 to train on all."
            )
        sizes = {view.image.shape for view in self.train_views}
        if self.batch_size > 1 and len(sizes) > 1 and stage == "fit":
            raise InputError(
                f"`batch_size` is {self.batch_size}, but the photos have {len(sizes)} sizes. Use "
                "the Trainer's `accumulate_grad_batches` instead."
            )
        for view in self.held_out_views or self.scene.views:
            if min(view.image.shape[:2]) < _MIN_SIDE:
                raise InputError(
                    f"{view.name} is too small to score, which needs {_MIN_SIDE} pixels a side. "
                    "Lower `downscale`."
                )
        if not self.held_out_views and stage in ("validate", "test"):
            raise InputError("No photos are held out to score. Set `holdout_every` above 0.")

    def train_dataloader(self) -> TrainingLoader:
        return TrainingLoader(self, self.train_views)

    def val_dataloader(self) -> ViewLoader | list[ViewLoader]:
        return ViewLoader(self, self.held_out_views) if self.held_out_views else []

    def test_dataloader(self) -> ViewLoader | list[ViewLoader]:
        return self.val_dataloader()

    def predict_dataloader(self) -> ViewLoader:
        """The held-out views, or all of them if none is held out."""
        return ViewLoader(self, self.held_out_views or self.scene.views)
