"""The command line's own small callbacks."""

import logging
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from lightsplat._log import log
from lightsplat._run import callbacks_of
from lightsplat.callbacks import DensificationScheduler, LastCheckpoint, SplatExporter
from lightsplat.callbacks._guard import Guard
from lightsplat.cli import _results, show_warnings_plainly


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


class Results(Callback):
    """Scores the scene and writes `metrics.json`, on rank 0. List it after the exporter."""

    def __init__(self, out_dir: Path) -> None:
        self.out_dir = out_dir

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return

        def first(kind: type) -> Any:
            return next((c for c in callbacks_of(trainer) if isinstance(c, kind)), None)

        data, guard = trainer.datamodule, first(Guard)  # type: ignore[attr-defined]
        metrics = _results.score_and_preview(self.out_dir, pl_module, data) | {
            "num_gaussians": pl_module.num_gaussians,
            "steps": trainer.global_step,
            "train_seconds": first(Stopwatch).seconds,
            "densification": dict(getattr(first(DensificationScheduler), "counts", {})),
            "guards": dict(getattr(guard, "counts", {})),
            "export": first(SplatExporter).counts,
            "failed_checkpoints": first(LastCheckpoint).failures,
        }
        _results.write_metrics(self.out_dir, metrics)


class QuietWorkers(Callback):
    """A spawned worker starts with none of the command's settings for the console."""

    def __reduce__(self) -> Any:
        return (_quiet_workers, ())


def _quiet_workers() -> QuietWorkers:
    quieten()
    show_warnings_plainly()
    log.addFilter(
        lambda record: record.levelno > logging.INFO or not getattr(rank_zero_only, "rank", 0)
    )
    return QuietWorkers()


def quieten() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # between Lightning and torch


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
