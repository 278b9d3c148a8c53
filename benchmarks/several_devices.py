"""Memory, speed and traffic of two ranks under each strategy, beside one process.

python benchmarks/several_devices.py CAPTURE            # at 1M Gaussians; Linux only
python benchmarks/several_devices.py CAPTURE --quality  # N steps on two ranks, 2N on one

Every process has one thread, and the default guards.
"""

import argparse
import json
import logging
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import psutil
import torch
from quiet import quiet_trainer

from lightsplat import SceneDataModule, SplatModule
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, GradientClamp, NaNRepair

SETUPS = {"One process": (1, "auto"), "`ddp`": (2, "ddp"), "`sharded`": (2, "sharded")}
WARM_UP = 3


class Dense(SplatModule):
    """Full degree from the first step, on `count` Gaussians scattered about the points."""

    count = 0

    def initial_splats(self, points: torch.Tensor, colors: torch.Tensor) -> dict[str, torch.Tensor]:
        few, generator = super().initial_splats(points, colors), torch.Generator().manual_seed(0)
        rows = torch.randint(len(points), (self.count,), generator=generator).sort().values
        splats = {name: tensor[rows] for name, tensor in few.items()}
        splats["means"] += torch.randn(self.count, 3, generator=generator) * splats["scales"].exp()
        splats["scales"] += torch.tensor(len(points) / self.count).log() / 2  # the same cover
        return splats

    def render(self, *camera: Any, **options: Any) -> Any:
        return super().render(*camera, **options | {"sh_degree": self.sh_degree})


class Meter(L.Callback):
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []
        self.traffic: list[int] = []
        self.peak = 0

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.times.append(time.perf_counter())
        self.traffic.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        self.peak = memory("VmHWM")
        trainer.should_stop = trainer.global_step == WARM_UP + self.steps


def memory(name: str) -> int:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024


def work(rank: int, setup: str, options: argparse.Namespace, folder: Path, port: int) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    logging.getLogger("lightsplat").setLevel(logging.WARNING)
    size, strategy = SETUPS[setup]
    after_imports, data = memory("VmRSS"), SceneDataModule(options.capture, downscale=2)
    devices = {"devices": size, "strategy": strategy, "default_root_dir": folder}
    if options.quality:
        trainer = quiet_trainer(2 * options.steps // size, limit_val_batches=1.0, **devices)
        trainer.fit(SplatModule(seed=options.seed), data)
        result = {"psnr": float(trainer.callback_metrics["val/psnr"])}
    else:
        module, meter = Dense(default_callbacks=False, coarse_to_fine=False), Meter(options.steps)
        module.count = options.gaussians
        guards = [] if options.no_guards else [AnomalyDetector(), GradientClamp(), NaNRepair()]
        quiet_trainer(7000, *guards, DensificationScheduler(), meter, **devices).fit(module, data)
        result = {
            "bytes": meter.peak - after_imports,
            "images_per_second": size
            * options.steps
            / (meter.times[-1] - meter.times[WARM_UP - 1]),
            "traffic": (meter.traffic[-1] - meter.traffic[WARM_UP - 1]) / options.steps,
        }
    (folder / f"{rank}.json").write_text(json.dumps(result))


def measure(setup: str, options: argparse.Namespace) -> list[dict[str, float]]:
    """Each rank's figures, from fresh processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    size = SETUPS[setup][0]
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(work, (setup, options, Path(name), port), size)
        return [json.loads(Path(name, f"{rank}.json").read_text()) for rank in range(size)]


def costs(options: argparse.Namespace) -> None:
    print(
        "| | Peak memory of a rank | Images a second | Sent in a step, by all |\n|---|---|---|---|"
    )
    base = None
    for setup in SETUPS:
        ranks = measure(setup, options)
        peak, speed = max(rank["bytes"] for rank in ranks), ranks[0]["images_per_second"]
        base = base or (peak, speed)
        print(
            f"| {setup} | {peak / 1e6:,.0f} MB ({peak / base[0]:.0%}) "
            f"| {speed:.2f} ({speed / base[1]:.2f}x) | {ranks[0]['traffic'] / 1e6:.0f} MB |",
            flush=True,
        )


def quality(options: argparse.Namespace) -> None:
    print("| | Steps | PSNR by seed | Mean |\n|---|---|---|---|")
    for setup, (size, _) in SETUPS.items():
        scores = []
        for seed in range(options.seeds):
            options.seed = seed
            scores.append(measure(setup, options)[0]["psnr"])
        listed, steps = ", ".join(f"{score:.2f}" for score in scores), 2 * options.steps // size
        print(f"| {setup} | {steps:,} | {listed} | {statistics.mean(scores):.2f} dB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capture", type=Path)
    parser.add_argument("--gaussians", type=int, default=1_000_000)
    parser.add_argument("--no-guards", action="store_true")
    parser.add_argument("--quality", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="default: 20, or 500 with --quality")
    options = parser.parse_args()
    options.steps = options.steps or (500 if options.quality else 20)
    (quality if options.quality else costs)(options)


if __name__ == "__main__":
    main()
