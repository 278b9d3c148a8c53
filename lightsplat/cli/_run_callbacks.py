"""The command line's own small callbacks."""

import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm


class Stopwatch(Callback):
    """Wall time from the first step to the last, carried across resumes. List it after the
    callbacks whose time it should include."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._origin: float | None = None

    def on_train_batch_start(self, *_: Any) -> None:
        if self._origin is None:
            self._origin = time.perf_counter() - self.seconds

    def on_train_batch_end(self, *_: Any) -> None:
        if self._origin is not None:
            self.seconds = time.perf_counter() - self._origin

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]


class LastCheckpoint(Callback):
    """Keeps one checkpoint, from the end of the latest epoch."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)


class RunProgressBar(ProgressBar):
    """One bar for the whole run, where Lightning's start again at each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            desc="Training",
            initial=trainer.global_step,
            total=trainer.max_steps,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step % 10 == 0:
            self._show_metrics(trainer)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_metrics(trainer)
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show_metrics(self, trainer: Trainer) -> None:
        formats = {
            "train/loss": "loss {:.4f}",
            "train/gaussians": "{:,.0f} Gaussians",
            "val/psnr": "{:.2f} dB",
        }
        metrics = trainer.progress_bar_metrics
        parts = [text.format(metrics[key]) for key, text in formats.items() if key in metrics]
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
