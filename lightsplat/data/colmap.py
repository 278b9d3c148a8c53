"""COLMAP captures: `images/` beside a model in `sparse/`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
import torch

from lightsplat._log import log, warn
from lightsplat.data.images import read_photo, resize
from lightsplat.data.lenses import Undistorter
from lightsplat.data.scene import Scene, View
from lightsplat.errors import InputError


def load_colmap(folder: Path, downscale: float) -> Scene:
    model = _largest_model(folder)
    photos = folder / "images"
    posed = sorted((i for i in model.images.values() if i.has_pose), key=lambda image: image.name)
    missing = [image.name for image in posed if not (photos / image.name).is_file()]
    if len(missing) == len(posed):
        raise InputError(
            f"None of the model's {len(posed)} photos, such as {missing[0]!r}, is in {photos}. "
            "Put them there, under the names that COLMAP saw."
        )
    if missing:
        names = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
        warn(f"Going on without {len(missing)} photos that are missing from {photos}: {names}")

    @cache
    def undistorter(camera_id: int, width: int, height: int) -> Undistorter:
        return Undistorter(model.cameras[camera_id], width, height)

    def load_view(image: Any) -> View:
        viewmat = torch.eye(4, dtype=torch.float64)
        viewmat[:3] = torch.from_numpy(image.cam_from_world().matrix())
        if not (viewmat.isfinite().all() and abs(viewmat.det() - 1) < 0.1):
            raise InputError(
                f"The pose of {image.name!r} in {folder} is not a finite rigid motion. "
                "Remove that image from the model, or reconstruct again."
            )
        photo = read_photo(photos / image.name)
        _check_aspect(photos / image.name, photo.size, model.cameras[image.camera_id])
        pixels = resize(photo, downscale)
        lens = undistorter(image.camera_id, pixels.shape[1], pixels.shape[0])
        return View(image.name, lens(pixels), viewmat, lens.K)

    absent = set(missing)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        views = list(pool.map(load_view, (image for image in posed if image.name not in absent)))

    points = [point for _, point in sorted(model.points3D.items())]
    return Scene(
        views,
        torch.from_numpy(np.array([p.xyz for p in points], np.float64).reshape(-1, 3)),
        torch.from_numpy(np.array([p.color for p in points], np.uint8).reshape(-1, 3)),
    )


def _check_aspect(path: Path, size: tuple[int, int], camera: Any) -> None:
    """A photo may have been scaled since the reconstruction, but not cropped or turned."""
    width, height = size
    if abs(width * camera.height - height * camera.width) > camera.width + camera.height:
        raise InputError(
            f"{path} is {width}x{height}, but its camera is {camera.width}x{camera.height}, which "
            "is another shape. Use the photos that COLMAP saw, neither cropped nor rotated."
        )


def _largest_model(folder: Path) -> Any:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the path of a COLMAP capture.")
    sparse = folder / "sparse"
    candidates = [
        path
        for path in (sparse, *sorted(sparse.glob("*")))
        if (path / "cameras.bin").is_file() or (path / "cameras.txt").is_file()
    ]
    if not candidates:
        raise InputError(
            f"There is no COLMAP model in {folder}. Give the folder that holds `images/` and "
            "`sparse/0/`, the latter with cameras, images and points3D as .bin or .txt files."
        )
    models = {path: _read_model(path) for path in candidates}
    path, model = max(models.items(), key=lambda item: item[1].num_reg_images())
    if not model.num_reg_images():
        raise InputError(f"The COLMAP model in {path} has no posed images. Reconstruct again.")
    if len(models) > 1:
        log.info(f"Using {path}, the largest of {len(models)} models.")
    return model


def _read_model(path: Path) -> Any:
    try:
        return pycolmap.Reconstruction(path)
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(
            f"Cannot read the COLMAP model in {path}: {error}. "
            "One of its files may be missing or cut short: copy or export it again."
        ) from error
