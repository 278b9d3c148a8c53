"""`replay_bundle`: runs the step that a guard saved, against your own module."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightsplat import _run
from lightsplat._bundles import NotStored, load_bundle
from lightsplat.errors import InputError
from lightsplat.guarding.reading import Turn
from lightsplat.guarding.rehearsal import Outcome, rehearse
from lightsplat.health.randomness import Randomness, own_generators
from lightsplat.health.state import TrainingState


def replay_bundle(
    path: str | os.PathLike[str], module: LightningModule, *, batch: Any = None
) -> Outcome:
    """Load the bundle's weights into `module`, and trace its step with the saved randomness.

    The step runs on the module's device, and a breakpoint in `training_step` works as usual.

    Args:
        batch: Takes the place of the saved batch, for one that held objects which only a pickle
            could have stored.

    Returns:
        `faulty`, `origin`, `losses` and `gradient_norm`; and `error`, if the step raised one.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"`module` is {module!r}. Give an instance of your LightningModule.")
    bundle = load_bundle(Path(path).expanduser())
    if "batch" not in bundle:
        raise InputError(f"{path} holds only a render. Run `lightsplat replay` on it.")
    if batch is None:
        batch = bundle["batch"]
        if isinstance(batch, NotStored):
            raise InputError(f"The batch was a {batch.type}, which was not stored. Pass `batch`.")
    if bundle["state_dict"] is not None:  # sharded weights are not stored
        try:
            module.load_state_dict(bundle["state_dict"])
        except RuntimeError as error:
            raise InputError(f"{path} is not from this {type(module).__name__}: {error}") from None

    with _run.stand_in_trainer(module, bundle["trainer"]) as trainer:
        randomness = Randomness(module.device, own_generators(module))
        randomness.load_state_dict(bundle["randomness"])
        batch = module.transfer_batch_to_device(batch, module.device, 0)
        turn = Turn(batch, bundle["batch_idx"], randomness, None)
        return rehearse(trainer, TrainingState(module, trainer.optimizers), turn, trace=True)
