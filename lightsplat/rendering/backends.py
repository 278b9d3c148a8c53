"""Which backend serves a call, and what each one takes."""

from functools import cache
from typing import NamedTuple

import torch

from lightsplat._log import log
from lightsplat._native import cuda
from lightsplat.errors import InputError, UnsupportedError, require_choice
from lightsplat.rendering import gsplat_adapter, native, reference
from lightsplat.rendering.stages import Backend


class Capabilities(NamedTuple):
    stages: Backend
    devices: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    options: tuple[str, ...] = ()  # those of gsplat's options that not every backend has


BACKENDS = {
    "native": Capabilities(native, ("cpu", "cuda"), (torch.float32,)),
    "gsplat": Capabilities(
        gsplat_adapter, ("cuda",), (torch.float32,), ("tile_size", "channel_chunk", "segmented")
    ),
    "reference": Capabilities(reference, ("cpu", "cuda"), (torch.float32, torch.float64)),
}


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto", and refuse a backend that cannot take `means` as it is."""
    require_choice("backend", name, ["auto", *BACKENDS])
    able = [key for key, b in BACKENDS.items() if device.type in b.devices and dtype in b.dtypes]
    if not able:
        raise UnsupportedError(
            f"`means` is on {device}, for which lightsplat has no renderer. Move the tensors to "
            'the CPU or to CUDA; with Lightning, pass `Trainer(accelerator="cpu")`.'
        )
    if name not in ("auto", *able):
        raise InputError(
            f"`means` is {dtype} on {device}, which backend={name!r} does not take. "
            f"Convert the tensors, or use backend={able[0]!r}."
        )
    if name != "auto":
        return name
    return _default_on_cuda() if device.type == "cuda" and "gsplat" in able else able[0]


@cache
def _default_on_cuda() -> str:
    """gsplat wherever it loads, because the native kernels have yet to be proven on a GPU."""
    if cuda.problem() is None:
        try:
            gsplat_adapter.load_gsplat()
        except UnsupportedError as error:
            log.warning(f"{error} Meanwhile lightsplat renders with its own CUDA kernels.")
            return "native"
    return "gsplat"


def usable_devices(name: str) -> list[str]:
    """Where the backend can run on this machine."""
    has_gpu = torch.cuda.is_available() and (name != "native" or cuda.problem() is None)
    return [device for device in BACKENDS[name].devices if device == "cpu" or has_gpu]
