"""What a Trainer's settings mean for a run: its length, its epochs and its seed.

Every use of Lightning's internals is in this file.
"""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightsplat._log import log
from lightsplat._seeds import global_seed

DEFAULT_STEPS = 7000

# Lightning validates and checkpoints once an epoch. One pass through a capture takes about a
# second, which is too often for either.
STEPS_PER_EPOCH = 1000


def limit_unlimited_run(trainer: Trainer) -> None:
    """Give a Trainer with neither `max_steps` nor `max_epochs` the default length.

    Call it before `fit` has replaced a missing `max_epochs` with 1000.
    """
    if trainer.max_steps == -1 and trainer.max_epochs is None:
        steps = max(DEFAULT_STEPS, trainer.min_steps or 0)
        trainer.fit_loop.epoch_loop.max_steps = steps
        log.info(f"Training for {steps:,} steps. Set `Trainer(max_steps=...)` for another length.")


def steps_per_epoch(trainer: Trainer, views: int) -> int:
    """One pass through the views if the user counts epochs, and otherwise a fixed stretch."""
    if trainer.max_epochs not in (None, -1):
        return math.ceil(views / trainer.accumulate_grad_batches)
    return min(STEPS_PER_EPOCH, trainer.max_steps) if trainer.max_steps >= 0 else STEPS_PER_EPOCH


def steps_done(trainer: Trainer) -> int:
    """Updates of the model. Under manual optimisation that is batches, because `global_step`
    then counts once for each optimiser."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def total_steps(trainer: Trainer) -> int:
    """The run's length in the unit of `steps_done`. An endless run gets the default length."""
    limits: list[float] = []
    if trainer.max_steps >= 0:
        manual = not trainer.lightning_module.automatic_optimization
        done = steps_done(trainer)
        per_update = trainer.global_step / done if manual and done and trainer.global_step else 1
        limits.append(trainer.max_steps / per_update)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        batches = trainer.num_training_batches
        if math.isfinite(batches):
            limits.append(trainer.max_epochs * math.ceil(batches / trainer.accumulate_grad_batches))
    return max(1, round(min(limits, default=DEFAULT_STEPS)))


def run_seed(trainer: Trainer) -> int:
    """The module's `seed` if it has one, and otherwise the global seed."""
    seed = getattr(trainer.lightning_module, "seed", None)
    return seed if isinstance(seed, int) else global_seed()


def data_source(trainer: Trainer, stage: str) -> Any:
    """What the running entry point reads: a datamodule, the user's loaders, or the module."""
    return getattr(trainer, f"{getattr(stage, 'value', stage)}_loop")._data_source.instance
