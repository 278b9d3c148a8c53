"""Whether a checkpoint is one that this run can go on from."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from lightsplat.data.datamodule import SceneDataModule
from lightsplat.errors import InputError
from lightsplat.module import SplatModule


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The checkpoint's settings, without its tensors."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}. Give `resume` a run's last.ckpt.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, ValueError, UnpicklingError):
        contents = None
    if not isinstance(contents, dict) or not {"optimizer_states", "lightsplat"} <= set(contents):
        raise InputError(
            f"{path} is not a whole training checkpoint of plain tensors and values. "
            "Give `resume` a run's last.ckpt."
        )
    return contents["lightsplat"] | contents.get("hyper_parameters", {})


def check_same_run(saved: dict[str, Any], module: SplatModule, data: SceneDataModule) -> None:
    if saved.get("scene") not in (None, data.scene.fingerprint()):
        raise InputError(
            f"The checkpoint is of another capture than {data.path or 'the built-in scene'}. "
            "Give the `data.path` that is in its run's config.yaml."
        )
    for name in ("sh_degree", "lr"):
        if name in saved and saved[name] != module.hparams[name]:
            raise InputError(
                f"The checkpoint has `model.{name}` = {saved[name]!r}, which cannot change on "
                "resuming. Give the same, or start a new run."
            )
