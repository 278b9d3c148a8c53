"""Two runs that take turns step by step, so that both meet the same noise."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
import torch
from greenlet import greenlet


class TakeTurns(L.Callback):
    """Times each whole step, and then lets the other run take one."""

    def __init__(self, first: int, steps: int) -> None:
        self.first, self.steps = first, steps
        self.seconds: list[float] = []
        self._began = 0.0

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step > self.first:
            self.seconds.append(time.perf_counter() - self._began)
        trainer.should_stop = len(self.seconds) >= self.steps
        greenlet.getcurrent().parent.switch()
        self._began = time.perf_counter()


def print_difference(
    name: str, fits: Sequence[Callable[[L.Callback], Any]], first: int, steps: int
) -> None:
    """A table's row: the first run's mean step, what the second adds to it, and its share."""
    plain, other = TakeTurns(first, steps), TakeTurns(first, steps)
    runs = [greenlet(lambda: fits[0](plain)), greenlet(lambda: fits[1](other))]
    while runs := [run for run in runs if not run.dead]:
        for run in runs:
            with torch.enable_grad():
                run.switch()
    base = statistics.mean(plain.seconds)
    extra = [b - a for a, b in zip(plain.seconds, other.seconds, strict=True)]
    mean, error = statistics.mean(extra), statistics.stdev(extra) / len(extra) ** 0.5
    print(
        f"| {name} | {base * 1e3:,.1f} ms | {mean * 1e3:.2f} ± {error * 1e3:.2f} ms "
        f"| {mean / base:.1%} |",
        flush=True,
    )
