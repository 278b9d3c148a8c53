"""Which kernels a CUDA tensor gets."""

import pytest
import torch
from support import fake_gsplat
from support.scenes import random_scene

from lightsplat import rasterization
from lightsplat._native import cuda
from lightsplat.errors import UnsupportedError
from lightsplat.rendering import backends, gsplat_adapter


@pytest.mark.parametrize(
    ("gsplat_loads", "native_runs", "expected"),
    [
        (True, True, "gsplat"),
        (True, False, "gsplat"),
        (False, True, "native"),
        (False, False, "gsplat"),
    ],
)
def test_auto_takes_gsplat_wherever_it_loads(monkeypatch, gsplat_loads, native_runs, expected):
    def load():
        if not gsplat_loads:
            raise UnsupportedError("gsplat did not load.")

    monkeypatch.setattr(gsplat_adapter, "load_gsplat", load)
    monkeypatch.setattr(cuda, "problem", lambda: None if native_runs else "no driver")
    monkeypatch.setattr(backends, "_default_on_cuda", backends._default_on_cuda.__wrapped__)
    assert backends.choose_backend("auto", torch.device("cuda"), torch.float32) == expected
    assert backends.choose_backend("auto", torch.device("cuda"), torch.float64) == "reference"


def test_the_other_kernels_follow_the_renderer(gpu_kernels, monkeypatch):
    if gpu_kernels.device == "cpu":
        fake_gsplat.install(monkeypatch)
    scene = random_scene(5)
    scene |= {k: v.to(gpu_kernels.device) for k, v in scene.items() if torch.is_tensor(v)}
    for backend, served in (("gsplat", False), ("native", True), ("reference", True)):
        rasterization(**scene, backend=backend)
        assert cuda.serves(scene["means"]) == served


@pytest.mark.skipif(cuda.build().startswith("built"), reason="the CUDA kernels were built")
def test_kernels_that_were_not_built_say_why_and_how():
    with pytest.raises(UnsupportedError, match=r"were not built, as .*LIGHTSPLAT_CUDA=1.*'gsplat'"):
        cuda.core()
