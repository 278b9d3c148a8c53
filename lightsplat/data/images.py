"""Photographs from disk to 8-bit RGB at the training size."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightsplat.errors import InputError


def scaled_size(width: int, height: int, downscale: float) -> tuple[int, int]:
    return max(1, int(width / downscale)), max(1, int(height / downscale))


def resize(image: Image.Image, downscale: float) -> Tensor:  # [H, W, 3], uint8
    size = scaled_size(*image.size, downscale)
    # Pillow's box filter is an exact area average only for whole ratios.
    whole = image.width % size[0] == 0 and image.height % size[1] == 0
    image = image.resize(size, Image.Resampling.BOX if whole else Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(image))


def read_photo(path: Path) -> Image.Image:
    """As RGB over black. EXIF rotation is not applied, because COLMAP does not apply it."""
    try:
        with Image.open(path) as image:
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            if image.has_transparency_data:
                black = Image.new("RGBA", image.size, "black")
                return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the photo {path}: {error}. Replace or remove it.") from error
