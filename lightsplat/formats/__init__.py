"""Splat files in and out. The format follows the file's extension."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lightsplat._files import atomic_write
from lightsplat.errors import InputError
from lightsplat.formats import ply
from lightsplat.formats.mending import mend_for_export

__all__ = ["check_extension", "load_splats", "save_splats"]


def check_extension(path: Path) -> None:
    if path.suffix.lower() != ".ply" or path.name.lower().endswith(".compressed.ply"):
        raise InputError(f"{path} is not in a format that lightsplat knows. Use a plain .ply file.")


def load_splats(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read `means`, `quats`, `scales` (log), `opacities` (logit), `sh0` and `shN`.

    All are float32, except that `means` is float64 if the file records an origin.
    """
    path = Path(path)
    check_extension(path)
    try:
        with path.open("rb") as file:
            return ply.read(file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def save_splats(splats: Mapping[str, Tensor], path: str | os.PathLike[str]) -> dict[str, int]:
    """Write the tensors that `load_splats` returns. The file is never empty or non-finite.

    Returns:
        The counts of Gaussians `written`, `dropped` and `mended`. The last two also warn.
    """
    path = Path(path)
    check_extension(path)
    sound, counts = mend_for_export(splats)
    with atomic_write(path) as file:
        ply.write(file, sound)
    return counts
