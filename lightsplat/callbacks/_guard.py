"""What the three guards have in common. The first in a Trainer's list acts for them all."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, XLAStrategy
from torch import Tensor
from torch.optim import Optimizer

from lightsplat._run import callbacks_of, steps_done
from lightsplat._versions import require_known_version, stamped
from lightsplat.distributed.spawning import ReturnsFromWorkers
from lightsplat.errors import UnsupportedError, require_choice, require_number
from lightsplat.guarding.memory import Memory
from lightsplat.guarding.policy import Policy
from lightsplat.guarding.supervisor import Supervisor
from lightsplat.health.incidents import Incident


class Guard(ReturnsFromWorkers):
    def __init__(
        self,
        *,
        dirpath: str | os.PathLike[str] | None,
        splats_attr: str | None,
        info_attr: str | None,
        snapshots: str | None = None,
        check_every_n_steps: int | None = None,
        **own: Any,
    ) -> None:
        require_choice("snapshots", snapshots, (None, "device", "cpu", "off"))
        if check_every_n_steps is not None:
            require_number("check_every_n_steps", check_every_n_steps, 1, whole=True)
        self._settings = own | {
            "dirpath": None if dirpath is None else Path(dirpath).expanduser(),
            "splats_attr": splats_attr,
            "info_attr": info_attr,
            "snapshots": snapshots,
            "check_every_n_steps": check_every_n_steps,
        }
        self._memory = Memory()
        self._supervisor: Supervisor | None = None  # only in the first guard, while it trains

    @property
    def incidents(self) -> list[Incident]:
        """The anomalies that the Trainer's guards met, oldest first."""
        return self._memory.log.incidents

    @property
    def counts(self) -> Counter[str]:
        """How often each kind of anomaly was met, and each action taken."""
        return self._memory.log.counts

    @property
    def stopped(self) -> bool:
        """Whether the guards ended the latest fit, because nothing helped."""
        return self._memory.stopped

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._memory = _guards(trainer)[0]._memory
        if stage != "fit":
            return
        _policy(trainer)
        if isinstance(trainer.strategy, DeepSpeedStrategy | XLAStrategy):
            raise UnsupportedError(
                f"{type(trainer.strategy).__name__} steps the optimiser where the guards cannot "
                "hold a step back. Use another strategy, or leave the guards out."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _guards(trainer)[0] is not self:
            return
        for optimizer in trainer.optimizers:
            _refuse_unsupported(optimizer)
        self._memory.stopped = False
        if not steps_done(trainer):
            self._memory.begin_afresh()
        self._supervisor = Supervisor(trainer, _policy(trainer), self._memory)
        self._supervisor.start()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._supervisor is not None:
            self._supervisor.begin_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._supervisor is not None:
            self._supervisor.before_backward(loss)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._supervisor is not None:
            self._supervisor.judge(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._supervisor is not None:
            self._supervisor.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._supervisor is not None:
            self._supervisor.check_state()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._supervisor is not None:
            self._supervisor.finish()
            self._supervisor = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._supervisor is not None:
            self._supervisor.on_exception(exception)
            self._supervisor = None

    def state_dict(self) -> dict[str, Any]:
        if self._supervisor is not None:
            self._supervisor.settle_counts()
        return stamped(self._memory.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_version(state_dict)
        self._memory.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_supervisor": None}


def supervisor_of(trainer: Trainer) -> Supervisor | None:
    return next((guard._supervisor for guard in _guards(trainer)), None)


def _guards(trainer: Trainer) -> list[Guard]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, Guard)]


def _policy(trainer: Trainer) -> Policy:
    policy = Policy()
    for guard in _guards(trainer):
        policy.include(guard._settings)
    return policy


def _refuse_unsupported(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS):
        reason = "changes its state even in a step that has no gradients"
    elif hasattr(optimizer, "consolidate_state_dict"):
        reason = "keeps its state where they cannot scan or save it"
    elif not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        reason = "does not call `torch.optim.Optimizer.__init__`, so it has no step hooks"
    else:
        return
    raise UnsupportedError(
        f"The guards cannot protect {name}, which {reason}. Use another optimiser, or "
        "leave the guards out."
    )
