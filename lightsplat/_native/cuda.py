"""Loads the CUDA half of the core, if it was built, and runs it on torch's device and stream."""

import re
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lightsplat import _native
from lightsplat.errors import UnsupportedError

DEVICE_TYPE = "cuda"

_renders = False  # whether the latest render on a GPU was by these kernels


def build() -> str:
    """Whether this half was built, and why."""
    return _native.core().CUDA_BUILD


@cache
def problem() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    try:
        return _load().device_problem() or _too_old()
    except ImportError as error:
        if _native.available() and build().startswith("not"):
            return f"they were {build()}. To build them, reinstall with LIGHTSPLAT_CUDA=1"
        return f"they did not load ({error})"


def _too_old() -> str | None:
    """A build also runs on any newer GPU than it was made for."""
    built = [int(number) for number in re.findall(r"sm_(\d+)", build())]
    if built and torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor < min(built):
            return f"they were {build()}, and this GPU is sm_{major}{minor}. Reinstall here"
    return None


def _load() -> Any:
    return import_module(f"{__package__}._core_cuda")


@cache
def core() -> Any:
    if reason := problem():
        raise UnsupportedError(
            f"lightsplat's CUDA kernels cannot run: {reason}. Or use backend='gsplat'."
        )
    return _load()


def takes(*tensors: Tensor) -> bool:
    """Whether these are what the kernels are for."""
    device = tensors[0].device
    return device.type == DEVICE_TYPE and all(
        t.device == device and t.dtype == torch.float32 and t.layout == torch.strided
        for t in tensors
    )


def follow_renderer(native: bool) -> None:
    global _renders
    _renders = native


def serves(*tensors: Tensor) -> bool:
    """For the loss, Adam and the scans, which leave torch only for those who render natively."""
    return _renders and takes(*tensors)


def empty(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def call(kernel: str, device: torch.device, *arguments: Any) -> Any:
    """Queue a kernel. Its tensors must be dense."""
    return _on_current_stream(getattr(core(), kernel), device, _native.as_arrays(arguments))


def _on_current_stream(function: Any, device: torch.device, arguments: list[Any]) -> Any:
    with torch.cuda.device(device):
        return function((device.index, torch.cuda.current_stream().cuda_stream), *arguments)
