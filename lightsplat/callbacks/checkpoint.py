"""`LastCheckpoint`: one whole checkpoint to go on from, whatever ends the run."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightsplat import _run
from lightsplat._checkpoints import write_atomically
from lightsplat._files import remove_partial_writes
from lightsplat._log import log
from lightsplat.callbacks._guard import supervisor_of
from lightsplat.distributed.ranks import Ranks
from lightsplat.errors import InputError, StorageError, require_number


class LastCheckpoint(Callback):
    """Saves after each epoch, and on Ctrl-C or SIGTERM once every rank has finished its step.

    A save that fails is reported, and training goes on. A second Ctrl-C stops at once.

    Args:
        path: None gives `checkpoints/last.ckpt` in the Trainer's `default_root_dir`.
        every_n_steps: Also save this often. 0 saves only after each epoch.

    Attributes:
        failures: How many saves have failed on this rank.
    """

    _saves_on_signal = True  # so the guards need not

    def __init__(self, path: str | os.PathLike[str] | None = None, every_n_steps: int = 0) -> None:
        require_number("every_n_steps", every_n_steps, 0, whole=True)
        self.path = None if path is None else Path(path).expanduser()
        self.every_n_steps = every_n_steps
        self.failures = 0
        self._signal = self._step = 0
        self._handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal, self._step = 0, _run.steps_done(trainer)
        if len(set(steps := Ranks(trainer.world_size).collect(self._step))) > 1:
            raise InputError(
                f"The ranks begin at different steps, {steps}. Put the checkpoint where every "
                "machine can read it."
            )
        write_atomically(trainer)
        if trainer.is_global_zero:
            remove_partial_writes(self._path(trainer))
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM)
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}

    def _note(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (step := _run.steps_done(trainer)) == self._step:  # gradients are being accumulated
            return
        self._step = step
        ranks = Ranks(trainer.world_size)
        number = int(ranks.table([self._signal]).max())
        if number or (self.every_n_steps and step % self.every_n_steps == 0):
            saved = self._save(trainer)
        if number:
            if saved and trainer.is_global_zero:
                name, path = signal.Signals(number).name, self._path(trainer)
                log.warning(f"Stopped by {name} after step {step:,}. Go on from {path}.")
            ranks.any(True)  # a launcher kills the others as soon as one rank has gone
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_train_end(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._handlers = {}

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _save(self, trainer: Trainer) -> bool:
        if (guards := supervisor_of(trainer)) is not None:  # wherever they are in the list
            guards.end_batch()
            guards.check_state()
        try:
            _run.save_checkpoint(trainer, self._path(trainer))
        except StorageError as error:
            self.failures += 1
            log.warning(f"No checkpoint was saved at step {self._step:,}. {error}")
            return False
        return True

    def _path(self, trainer: Trainer) -> Path:
        return self.path or Path(trainer.default_root_dir, "checkpoints", "last.ckpt")
