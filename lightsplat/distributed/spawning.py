"""Brings a fit's results back from the workers that "ddp_spawn" and "ddp_notebook" start.

Lightning returns only the weights, and loads them into a module that still has its first number of
Gaussians. It calls no hook in the main process, so two of its launcher's methods are wrapped. They
act only on a Trainer that has one of the callbacks below.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from lightsplat._run import callbacks_of

_KEY = "lightsplat_callbacks"


class ReturnsFromWorkers(Callback):
    """A callback whose state the main process gets back from rank 0."""

    def _before_results_return(self, module: LightningModule) -> Any:
        """Called in the main process before the weights load. May return a hook to remove after."""


def _ours(trainer: Trainer) -> list[ReturnsFromWorkers]:
    return [c for c in callbacks_of(trainer) if isinstance(c, ReturnsFromWorkers)]


_collect = _MultiProcessingLauncher.get_extra_results
_recover = _MultiProcessingLauncher._recover_results_in_main_process


def _collect_with_states(launcher: Any, trainer: Trainer) -> dict[str, Any]:
    extra = _collect(launcher, trainer)
    # The launcher passes on only each machine's first rank's results.
    if trainer.local_rank == 0 and (ours := _ours(trainer)):
        # Through a file: the launcher reads its pipe only once the workers have exited, so more
        # than the pipe holds would block for ever.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save({callback.state_key: callback.state_dict() for callback in ours}, file)
        extra[_KEY] = file.name
    return extra


def _recover_with_states(launcher: Any, output: Any, trainer: Trainer) -> None:
    ours = _ours(trainer)
    hooks = [callback._before_results_return(trainer.lightning_module) for callback in ours]
    _recover(launcher, output, trainer)
    for hook in filter(None, hooks):
        hook.remove()
    if ours and _KEY in output.extra:
        path = Path(output.extra[_KEY])
        states = torch.load(path, map_location="cpu", weights_only=True)
        path.unlink()
        for callback in ours:
            callback.load_state_dict(states[callback.state_key])


_MultiProcessingLauncher.get_extra_results = _collect_with_states  # type: ignore[method-assign,assignment]
_MultiProcessingLauncher._recover_results_in_main_process = _recover_with_states  # type: ignore[method-assign,assignment]
