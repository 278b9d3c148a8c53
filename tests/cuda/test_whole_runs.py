"""Training on the CUDA kernels. These run on a GPU, and under tests/emulator."""

import math
import re
import runpy

import pytest
import torch
from support import fake_gsplat
from support.models import At, is_sound, put
from support.scenes import ROOT
from support.training import count, fit, psnr, small_data

from lightsplat import SplatModule
from lightsplat._native import cuda
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, GradientClamp


def train(device, steps, *callbacks, backend="native"):
    module = SplatModule(backend=backend)
    return fit(
        steps, *callbacks, module=module, data=small_data(200), accelerator=device, devices=1
    )


def test_a_short_run_uses_every_kernel_and_ends_as_on_the_cpu(gpu_kernels, monkeypatch):
    def callbacks():
        growth = DensificationScheduler(start=10, interval=10, max_gaussians=300)
        return growth, GradientClamp(max_norm=0.1, scope="row"), AnomalyDetector("raise")

    used, call = set(), cuda._on_current_stream

    def noting(function, *arguments):
        used.add(function.__name__)
        return call(function, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cuda, "_on_current_stream", noting)
        module = train(gpu_kernels.device, 40, *callbacks())
    functions = {name for name, value in vars(cuda.core()).items() if callable(value)}
    assert functions - used == {"device_problem", "sums_per_splat"}

    monkeypatch.setattr(cuda, "DEVICE_TYPE", "cuda")
    expected = train("cpu", 40, *callbacks())
    assert count(module) > 200
    assert psnr(module) > psnr(train("cpu", 1)) + 2
    # A GPU's generator draws other samples for a split, as another seed would.
    tolerance = 0.2 if str(gpu_kernels.device) == "cpu" else 0.7
    assert psnr(module) == pytest.approx(psnr(expected), abs=tolerance)


def test_the_guards_mend_a_run_on_these_kernels(gpu_kernels):
    detector = AnomalyDetector()
    faults = (
        At(3, put(lambda m: m.splats["means"].grad, 17, math.nan), "on_after_backward"),
        At(6, put(lambda m: m.splats["scales"], 5, 89.0)),
    )
    module = train(gpu_kernels.device, 10, *faults, detector, DensificationScheduler(start=100))
    assert [list(incident.actions) for incident in detector.incidents] == [
        ["dropped_rows"],
        ["repaired"],
    ]
    assert is_sound(module)
    assert module.splats["scales"].max() < 10


def test_the_gpu_benchmark_runs(gpu_kernels, monkeypatch, capsys):
    if gpu_kernels.device == "cpu":
        fake_gsplat.install(monkeypatch)
        for name in (
            "synchronize",
            "reset_peak_memory_stats",
            "max_memory_allocated",
            "get_device_name",
        ):
            monkeypatch.setattr(torch.cuda, name, lambda: 1)
    main = runpy.run_path(ROOT / "benchmarks" / "gpu_step.py")["main"]
    main(["--gaussians", "100", "--size", "32", "18", "--steps", "1", "--rounds", "1"])
    assert len(re.findall(r"\dx \|\n", capsys.readouterr().out)) == 8
