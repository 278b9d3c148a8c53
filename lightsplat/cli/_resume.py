"""Whether a checkpoint is one that this run can go on from."""

from pathlib import Path
from typing import Any

from lightsplat.data.datamodule import SceneDataModule
from lightsplat.errors import InputError
from lightsplat.module import SplatModule
from lightsplat.viewing.model import read_checkpoint


def read_settings(path: Path) -> dict[str, Any]:
    contents = read_checkpoint(path)
    if not {"optimizer_states", "lightsplat"} <= set(contents):
        raise InputError(f"{path} holds no run to go on with. Give `resume` a run's last.ckpt.")
    return contents["lightsplat"] | contents.get("hyper_parameters", {})


def check_same_run(saved: dict[str, Any], module: SplatModule, data: SceneDataModule) -> None:
    if saved.get("scene") not in (None, data.scene.fingerprint()):
        raise InputError(
            f"The checkpoint is of another capture than {data.path or 'the built-in scene'}. "
            "Give the `data.path` that is in its run's config.yaml."
        )
    for name in ("sh_degree", "lr", "compensate_exposure", "refine_poses"):
        if name in saved and saved[name] != module.hparams.get(name, saved[name]):
            raise InputError(
                f"The checkpoint has `model.{name}` = {saved[name]!r}, which cannot change on "
                "resuming. Give the same, or start a new run."
            )
