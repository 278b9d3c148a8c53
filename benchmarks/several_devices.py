"""Memory, speed and traffic of two ranks under each strategy, beside one process.

python benchmarks/several_devices.py CAPTURE            # at 1M Gaussians; Linux only
python benchmarks/several_devices.py CAPTURE --quality  # N steps on two ranks, 2N on one

Every process has one thread, and the default guards. The setups take turns over the same images.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch
from crowds import crowd
from memory import memory
from quiet import FixedDegree, quiet_trainer

from lightsplat import SceneDataModule, SplatModule
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, GradientClamp, NaNRepair

SETUPS = {"One process": (1, "auto"), "`ddp`": (2, "ddp"), "`sharded`": (2, "sharded")}
WARM_UP = 5  # turns, by which the snapshot holds the moments too


class Dense(FixedDegree):
    """Full degree from the first step, on `count` Gaussians scattered about the points."""

    count = 0

    def initial_splats(self, points: torch.Tensor, colors: torch.Tensor) -> dict[str, torch.Tensor]:
        return crowd(super().initial_splats(points, colors), self.count)


class Meter(L.Callback):
    """Takes two images whenever it is given a turn, and answers with what they cost."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self._began = (0.0, 0)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step * trainer.world_size % 2:
            return
        seconds, sent = (now - before for now, before in zip(clock(), self._began, strict=True))
        self.pipe.send({"seconds": seconds, "sent": sent, "peak": memory("VmHWM")})
        self.pipe.recv()
        self._began = clock()


def clock() -> tuple[float, int]:
    return time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def work(rank: int, setup: str, options: argparse.Namespace, port: int, pipe: Connection) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    for name in ("lightsplat", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    size, strategy = SETUPS[setup]
    pipe.send(memory("VmRSS"))
    data = SceneDataModule(options.capture, downscale=2)
    devices = {"devices": size, "strategy": strategy, "num_sanity_val_steps": 0}
    if options.quality:
        for seed in range(options.seeds):
            trainer = quiet_trainer(2 * options.steps // size, limit_val_batches=1.0, **devices)
            trainer.fit(SplatModule(seed=seed), data)
            pipe.send(float(trainer.callback_metrics["val/psnr"]))
        return
    module = Dense(default_callbacks=False, coarse_to_fine=False)
    module.count = options.gaussians
    guards = [] if options.no_guards else [AnomalyDetector(), GradientClamp(), NaNRepair()]
    quiet_trainer(7000, Meter(pipe), *guards, DensificationScheduler(), **devices).fit(module, data)


class Run:
    """The fresh processes of one setup."""

    def __init__(self, setup: str, options: argparse.Namespace) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context, self.pipes = multiprocessing.get_context("spawn"), []
        for rank in range(SETUPS[setup][0]):
            ours, theirs = context.Pipe()
            context.Process(
                target=work, args=(rank, setup, options, port, theirs), daemon=True
            ).start()
            self.pipes.append(ours)
        self.after_imports = self.answers()

    def answers(self) -> list[Any]:
        return [pipe.recv() for pipe in self.pipes]

    def take_turn(self) -> list[dict[str, float]]:
        for pipe in self.pipes:
            pipe.send(None)
        return self.answers()


def costs(options: argparse.Namespace) -> None:
    runs = {setup: Run(setup, options) for setup in SETUPS}
    for run in runs.values():
        run.answers()
    turns = [
        {setup: run.take_turn() for setup, run in runs.items()}
        for _ in range(WARM_UP + options.steps)
    ][WARM_UP:]
    for worker in multiprocessing.active_children():
        worker.kill()
    print(
        "| | Peak memory of a rank | Images a second | Sent in a step, by all |\n|---|---|---|---|"
    )
    base = None
    for setup, run in runs.items():
        ranks = zip(turns[-1][setup], run.after_imports, strict=True)
        peak = max(answer["peak"] - imports for answer, imports in ranks)
        speed = 2 / statistics.mean(max(a["seconds"] for a in turn[setup]) for turn in turns)
        sent = statistics.mean(max(a["sent"] for a in turn[setup]) for turn in turns)
        base = base or (peak, speed)
        print(
            f"| {setup} | {peak / 1e6:,.0f} MB ({peak / base[0]:.0%}) "
            f"| {speed:.2f} ({speed / base[1]:.2f}x) | {sent / 1e6:.0f} MB |"
        )


def quality(options: argparse.Namespace) -> None:
    runs = {setup: Run(setup, options) for setup in SETUPS}
    print("| | Steps | PSNR by seed | Mean |\n|---|---|---|---|")
    for setup, run in runs.items():
        scores = [run.answers()[0] for _ in range(options.seeds)]
        listed = ", ".join(f"{score:.2f}" for score in scores)
        steps = 2 * options.steps // len(run.pipes)
        print(f"| {setup} | {steps:,} | {listed} | {statistics.mean(scores):.2f} dB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capture", type=Path)
    parser.add_argument("--gaussians", type=int, default=1_000_000)
    parser.add_argument("--no-guards", action="store_true")
    parser.add_argument("--quality", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="default: 12, or 500 with --quality")
    options = parser.parse_args()
    options.steps = options.steps or (500 if options.quality else 12)
    (quality if options.quality else costs)(options)


if __name__ == "__main__":
    main()
