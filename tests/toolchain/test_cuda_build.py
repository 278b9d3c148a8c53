"""When the CUDA half is built, and what nvcc makes of it."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support.builds import attempt, configuration, needs, run
from support.scenes import ROOT

pytestmark = [pytest.mark.toolchain, needs("g++", "cmake", "ninja")]


def configure(folder, *, gpu=None, broken_nvcc=False, **settings):
    """On a machine whose nvidia-smi lists `gpu`. Returns whether it worked, and what it said."""
    scripts = {"nvidia-smi": f"echo {gpu}" if gpu else "exit 9"}
    scripts |= {"nvcc": "exit 1"} if broken_nvcc else {}
    (tools := folder / "tools").mkdir(parents=True, exist_ok=True)
    for name, line in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    environment = {k: v for k, v in os.environ.items() if "CUDA" not in k} | settings
    environment["PATH"] = f"{tools}{os.pathsep}{environment['PATH']}"
    worked, output = attempt(
        *configuration(ROOT, folder, "-DLIGHTSPLAT_WERROR=ON"), env=environment
    )
    return worked, " ".join(output.split())


@pytest.mark.parametrize(
    ("gpu", "choice", "works", "message"),
    [
        (None, "", True, "not built, as no GPU was found"),
        ("9.0", "", True, "not built, as a GPU was found but no working nvcc"),
        ("9.0", "0", True, "not built, as LIGHTSPLAT_CUDA was 0"),
        (None, "1", False, "The CUDA kernels did not compile"),
        (None, "yes", False, "Set it to 1 or 0"),
    ],
)
def test_a_stray_nvcc_fails_only_an_install_that_asks_for_it(tmp_path, gpu, choice, works, message):
    worked, output = configure(tmp_path, gpu=gpu, broken_nvcc=True, LIGHTSPLAT_CUDA=choice)
    assert message in output
    assert worked == works


@pytest.fixture(scope="module")
def compiled():
    folder = ROOT / "build" / "cuda"
    for stale in folder.glob("cuda/**/blend_*.o"):  # ptxas reports only on what it compiles
        stale.unlink()
    worked, output = configure(folder, LIGHTSPLAT_CUDA="1")
    assert worked, output[-6000:]
    assert "built for sm_80, sm_90, as LIGHTSPLAT_CUDA was 1" in output
    return folder


@needs("nvcc")
def test_the_blend_kernels_spill_no_registers(compiled):
    pattern = r"function '(\S*blend_\w+ward_kernel\S*)' for 'sm_90'\n.*\n(.*)"
    reports = dict(re.findall(pattern, (compiled / "cuda.log").read_text()))
    assert len(reports) == 6
    for name, report in reports.items():
        assert report.strip() == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", (
            name
        )


@needs("nvcc")
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_a_cuda_build_works_without_a_driver(compiled):
    script = f"""
from lightsplat import _native, cli
_native.__path__.insert(0, {str(compiled / "cuda")!r})
cli.main(["doctor"])
print(_native.cuda.problem())
"""
    report = run(sys.executable, "-c", script)
    assert re.search(r"native +ok on cpu", report)
    assert re.search(r"CUDA driver version is insufficient|no CUDA-capable device", report)


@needs("nvcc")
def test_a_found_gpu_gets_kernels_and_they_can_be_checked():
    folder = ROOT / "build" / "cuda-checked"
    worked, output = configure(folder, gpu="8.6", LIGHTSPLAT_CUDA_CHECKED="1")
    assert worked, output[-6000:]
    log = Path(folder / "cuda.log").read_text()
    assert "built for sm_86 with every index checked, as a GPU and a working" in output, log[-6000:]
