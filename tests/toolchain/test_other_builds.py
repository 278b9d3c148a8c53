"""The kernels built again: under sanitizers, and for Arm."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.scenes import ROOT, ROW_FIELDS, random_scene, relative_error

from lightsplat import rasterization
from lightsplat.optim import photometric_loss

pytestmark = pytest.mark.toolchain


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@needs("g++", "cmake", "ninja")
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_the_native_tests_pass_under_asan_and_ubsan():
    build = ROOT / "build" / "sanitized"
    run(
        *("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_CXX_COMPILER=g++"),
        *(f"-DPython_EXECUTABLE={sys.executable}", "-DLIGHTSPLAT_SANITIZE=ON"),
    )
    run("cmake", "--build", build, "--parallel", torch.get_num_threads())

    runtimes = [
        run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        # Fresh memory is filled with NaN, so that reading it before writing it fails a test.
        "ASAN_OPTIONS": f"detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size={2**26}",
        "LIGHTSPLAT_TEST_CORES": str(build),
    }
    report = run(
        *(sys.executable, "-m", "pytest", "-v", "--capture=sys", "-p", "no:cacheprovider"),
        *(ROOT / "tests" / "rendering", ROOT / "tests" / "test_optim.py", "-k", "native-"),
        env=environment,
    )
    assert "[native-wide" in report  # only the sanitised build has this one


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm machines test NEON directly")
def test_neon_matches_the_reference_under_qemu():
    sources = [Path(__file__).with_name("driver.cpp"), *(ROOT / "csrc" / "cpu").glob("*.cpp")]
    flags = "-std=c++17 -O2 -fno-math-errno -Wall -Wextra -Werror -Wno-psabi -static -pthread"
    run("aarch64-linux-gnu-g++", *flags.split(), "-I", ROOT / "csrc", *sources, "-o", "driver")

    scene = random_scene(900, sh_degree=3, size=(70, 45))
    scene["opacities"] = (1.2 * scene["opacities"]).clamp(max=1)
    scene["means"][0, 0], scene["scales"][1, 1], scene["quats"][2] = torch.nan, torch.inf, 0
    target = torch.rand(1, 45, 70, 3, generator=torch.Generator().manual_seed(0))
    arrays = {name: value for name, value in scene.items() if torch.is_tensor(value)}
    for name, value in (
        arrays | {"eye": scene["viewmats"][0].inverse()[:3, 3], "target": target}
    ).items():
        value.numpy().tofile(name)
    run("qemu-aarch64", "driver", 70, 45)

    leaves = {name: value.double().requires_grad_(name != "Ks") for name, value in arrays.items()}
    image, _, info = rasterization(**scene | leaves, absgrad=True)
    loss = photometric_loss(image, target.double())
    loss.backward()
    torch.optim.Adam([leaves["means"]], lr=0.5, eps=1e-3).step()
    expected = {name: leaves[name].grad for name in ROW_FIELDS}
    expected |= {"image": image, "loss": loss, "absgrad": info["means2d"].absgrad}
    for name, value in (expected | {"stepped": leaves["means"]}).items():
        result = torch.from_numpy(np.fromfile(f"out_{name}", np.float32)).view(value.shape)
        tolerance = 1e-4 if name in ("image", "loss", "stepped") else 1e-3
        assert torch.equal(result.isnan(), value.isnan())
        assert relative_error(result.nan_to_num(), value.nan_to_num()) < tolerance, name
